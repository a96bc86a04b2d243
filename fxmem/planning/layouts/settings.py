"""A layout as the settings of torchrun with FSDP2, of Accelerate and of torchtitan.

The names are those of Accelerate's commands/config/cluster.py, and of torchtitan's config/parallelism.py and
config/training.py.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fxmem._utils.pytree import named_tensors
from fxmem.capture.parallel import parallel_layout, tensor
from fxmem.capture.parallel.fsdp_units import find_ignored, find_units, packed_as_integers
from fxmem.capture.train_loop import own_checkpointing
from fxmem.parallel import DDP, Mesh
from fxmem.planning.advice.source import START, call, with_imports
from fxmem.planning.advice.variants import CHECKPOINTING
from fxmem.step import Step

_STYLES = {
    **dict.fromkeys(tensor.COLWISE, "ColwiseParallel(output_layouts=Replicate())"),
    **dict.fromkeys(tensor.ROWWISE, "RowwiseParallel(input_layouts=Replicate())"),
    "colwise": "ColwiseParallel()",
    "rowwise": "RowwiseParallel()",
}
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_TITAN = {"replicate": "data_parallel_replicate", "shard": "data_parallel_shard"}
_TITAN |= {name: f"{name}_parallel" for name in ("tensor", "context", "pipeline", "expert")}


def settings_for(step: Step, mesh: Mesh, recomputes: bool, per_machine: int) -> dict[str, str]:
    return {
        "torchrun": _torchrun(step, mesh, recomputes, per_machine),
        "accelerate": "\n".join(_accelerate(step, mesh, recomputes, per_machine)),
        "torchtitan": "\n".join(_torchtitan(step, mesh, recomputes)),
    }


def _torchrun(step: Step, mesh: Mesh, recomputes: bool, per_machine: int) -> str:
    machines = mesh.world_size // per_machine
    command = f"# torchrun --nnodes {machines} --nproc-per-node {per_machine}"
    command += " --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR:29500" * (machines > 1) + " train.py"
    if max(mesh.pipeline, mesh.expert, mesh.context) > 1:
        return f"{command}\n# This layout needs a training loop of its own, such as torchtitan's."
    lines = [*START, *["model = fxmem.transform(model)"] * recomputes]
    if not mesh.is_sharded and mesh.tensor == 1:
        setup = parallel_layout(DDP(mesh.replicate)).setup_lines(step.model)
        lines += setup if mesh.replicate > 1 else setup[:1]
    else:
        sizes = {name: getattr(mesh, name) for name in ("replicate", "shard", "tensor")}
        sizes = {
            name: size for name, size in sizes.items() if size > 1 or (name == "shard" and mesh.is_sharded)
        }
        words = ['"cuda"', repr((*sizes.values(),)), f"mesh_dim_names={(*sizes,)!r}"]
        lines.append(call("mesh = torch.distributed.init_device_mesh", words))
        lines += _tensor_lines(step, mesh) if mesh.tensor > 1 else []
        lines += _shard_lines(step, mesh) if mesh.is_sharded else ["model.cuda()"]
    return f"{command}\n{with_imports([*lines, '# Make the optimizer after this.'])}"


def _tensor_lines(step: Step, mesh: Mesh) -> list[str]:
    model = step.model
    plan = tensor.own_plan(model, "tp_plan") if mesh.tp_plan is None else mesh.tp_plan
    plan = {key: style for key, style in plan.items() if tensor.expand(model, {key: style})}
    is_tied = len([*model.named_parameters(remove_duplicate=False)]) > len([*model.parameters()])
    is_special = mesh.parallelize or mesh.sequence_parallel or mesh.loss_parallel or is_tied
    is_special = is_special or hasattr(model, "peft_config")
    if is_special or not all(isinstance(style, str) and style in _STYLES for style in plan.values()):
        hint = f"# transformers splits a model that is loaded with DistributedConfig(tp_size={mesh.tensor})."
        own = 'parallelize(model, mesh["tensor"])  # your function, which splits the layers'
        return [*[hint] * (mesh.tp_plan is None and not mesh.parallelize), own]
    embeddings = {path for path, each in model.named_modules() if isinstance(each, torch.nn.Embedding)}
    plan |= {key: "embedding_rowwise" for key in embeddings if plan.get(key) == "rowwise"}
    return [
        "from torch.distributed.tensor import Replicate",
        "from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module",
        "plan = {",
        *(f"    {key!r}: {_STYLES[style]}," for key, style in plan.items()),
        "}",
        'parallelize_module(model, mesh["tensor"], plan)',
    ]


def _shard_lines(step: Step, mesh: Mesh) -> list[str]:
    words = ['mesh=mesh["replicate", "shard"]' if mesh.replicate > 1 else 'mesh=mesh["shard"]']
    if (policy := mesh.mp_policy) is not None:
        dtypes = policy.param_dtype, policy.reduce_dtype, *filter(None, [policy.output_dtype])
        words.append(f"mp_policy=fsdp.MixedPrecisionPolicy{dtypes}")
    if ignored := sorted(find_ignored(step.model, mesh)):
        words.append(f"ignored_params=set(map(model.get_parameter, {ignored}))")
    if mesh.reshard_after_forward is not None:
        words.append(f"reshard_after_forward={mesh.reshard_after_forward}")
    words += ["offload_policy=fsdp.CPUOffloadPolicy()"] * mesh.cpu_offload
    lines = parallel_layout(mesh).setup_lines(step.model)
    given = (f"{line[:-1]}, **options)" if "fsdp.fully_shard(" in line else line for line in lines)
    return [call("options = dict", words), *given]


def _compute_dtype(step: Step, mesh: Mesh) -> torch.dtype | None:
    arguments = step.trainer.arguments if step.trainer else {}
    asked = {"bf16-mixed": "bf16", "16-mixed": "fp16"}.get(str(arguments.get("precision")))
    trainers = next((_HALVES[name] for name in _HALVES if arguments.get(name) or name == asked), None)
    return (mesh.mp_policy and mesh.mp_policy.param_dtype) or step.options.autocast or trainers


def _weights_dtype(step: Step) -> torch.dtype:
    weights = sorted(step.model.parameters(), key=lambda weight: not weight.requires_grad)
    return step.options.dtype or weights[0].dtype


def _accelerate(step: Step, mesh: Mesh, recomputes: bool, per_machine: int) -> Iterator[str]:
    if mesh.pipeline * mesh.expert > 1:
        yield "# Accelerate's FSDP2 has no pipeline or expert parallelism."
        return
    if mesh.shard * mesh.context == 1 and (mesh.tensor > 1 or mesh.is_sharded):
        yield "# Accelerate's FSDP2 needs ranks to shard over, and this layout has none."
        return
    if mesh.tensor > 1 and (mesh.sequence_parallel or mesh.loss_parallel):
        yield "# Accelerate has no sequence_parallel or loss_parallel, so it would need more memory."
        return
    if mesh.is_sharded and packed_as_integers(step.model):
        yield "# Accelerate shards 4-bit weights only if bnb_4bit_quant_storage is a floating dtype."
        return
    machines, dtype = mesh.world_size // per_machine, _compute_dtype(step, mesh)
    if mesh.is_sharded and _weights_dtype(step) is not torch.float32:
        dtype = None  # or Accelerate would convert the weights to float32
    where = " --machine_rank $NODE_RANK --main_process_ip $MASTER_ADDR --main_process_port 29500"
    yield f"# accelerate launch --config_file layout.yaml{where * (machines > 1)} train.py"
    if mesh.tensor > 1:
        yield f"# Accelerate splits no layers: give it a model that is split over {mesh.tensor} ranks."
    if recomputes and not mesh.is_sharded:
        yield "# In train.py, before prepare: model = fxmem.transform(model)"
    if mesh.is_sharded and not mesh.no_sync and (step.trainer or step.options).accumulation > 1:
        yield "# Accumulate with sync_each_batch=True, or each rank holds whole gradients."
    yield "compute_environment: LOCAL_MACHINE"
    kind = "FSDP" if mesh.is_sharded else "MULTI_GPU" if mesh.replicate > 1 else "'NO'"
    yield f"distributed_type: {kind}"
    yield f"num_machines: {machines}"
    yield f"num_processes: {mesh.world_size}"
    names = {half: name for name, half in _HALVES.items()}
    yield f"mixed_precision: {names.get(dtype or torch.float32, repr('no'))}"
    if not mesh.is_sharded:
        return
    units = find_units(step.model, mesh)
    classes = ",".join(sorted({type(step.model.get_submodule(path)).__name__ for path in units}))
    yield "fsdp_config:"
    yield "  fsdp_version: 2"
    yield f"  fsdp_auto_wrap_policy: {'TRANSFORMER_BASED_WRAP' if classes else 'NO_WRAP'}"
    yield from [f"  fsdp_transformer_layer_cls_to_wrap: {classes}"] * bool(classes)
    yield f"  fsdp_reshard_after_forward: {str(mesh.reshard_after_forward is not False).lower()}"
    yield f"  fsdp_offload_params: {str(mesh.cpu_offload).lower()}"
    yield f"  fsdp_activation_checkpointing: {str(recomputes).lower()}"
    if mesh.shard < mesh.world_size:
        yield "parallelism_config:"
        sizes = {
            "dp_replicate": mesh.replicate,
            "dp_shard": mesh.shard,
            "tp": mesh.tensor,
            "cp": mesh.context,
        }
        yield from (f"  parallelism_config_{name}_size: {size}" for name, size in sizes.items())


def _torchtitan(step: Step, mesh: Mesh, recomputes: bool) -> Iterator[str]:
    yield "# In the function that returns your Trainer.Config. torchtitan has its own models and loop."
    settings: dict[str, object] = {
        f"parallelism.{_TITAN[name]}_degree": getattr(mesh, name) for name in _TITAN
    }
    parts = mesh.micro_batches or 1
    if mesh.pipeline > 1:
        settings["parallelism.pipeline_parallel_schedule"] = "1F1B" if mesh.schedule == "1f1b" else "GPipe"
        settings["parallelism.num_pp_microbatches"] = parts
    if mesh.reshard_after_forward is not None:
        settings["parallelism.fsdp_reshard_after_forward"] = (
            "always" if mesh.reshard_after_forward else "never"
        )
    if mesh.cpu_offload:
        settings["parallelism.fsdp_enable_cpu_offloading"] = True
    ids = next(iter(named_tensors(step.example_input).values()), None)
    if ids is not None and ids.dim() == 2 and not ids.is_floating_point():
        tokens, length = ids.numel(), ids.shape[1]
        settings["training.max_context_length"] = length
        settings["training.num_tokens_per_microbatch_per_dp_rank"] = tokens // parts
        accumulation = (step.trainer or step.options).accumulation
        settings["training.num_tokens_per_train_step"] = tokens * accumulation * mesh.data_ranks
    weights = _weights_dtype(step)
    for name, dtype in (("dtype", weights), ("mixed_precision_param", _compute_dtype(step, mesh) or weights)):
        settings[f"training.{name}"] = "bfloat16" if dtype.itemsize == 2 else "float32"
    yield from (f"config.{name} = {value!r}" for name, value in settings.items())
    switches = step.trainer.arguments if step.trainer else {}
    recomputes |= bool(own_checkpointing(step.model)) or any(map(switches.get, CHECKPOINTING))
    yield f"config.activation_checkpoint = {'FullAC.Config()' if recomputes else None}"
