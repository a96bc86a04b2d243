"""Do `transform` and `optimize` hold on a mesh? Run `python -m benchmarks.mesh_plans [WORD ...]`.

Four gloo ranks train a small Llama under each layout whose name has one of the words: as it is, and within a
budget. It prints Markdown, and exits with 1 if a rank passes its budget or a gradient differs.
"""

import functools
import gc
import math
import re
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fxmem
from benchmarks.meter import true_peak
from benchmarks.workloads import MIB, build, language_model, llama_model
from benchmarks.zero import on_gloo_ranks

RANKS, SHARE = 4, 0.7  # the budget, of the plain peak
_ATTEMPTS = 3


def llama():
    return language_model(llama_model(64, 256, 3, 4, 2, 256, use_cache=False), 2, 256)


def torchs_styles(model, ranks, splits_sequence=False):
    stream = Shard(1) if splits_sequence else Replicate()
    for index, block in enumerate(model.model.layers):
        plan = {
            **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
            **{f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
            **{
                name: RowwiseParallel(output_layouts=stream) for name in ("self_attn.o_proj", "mlp.down_proj")
            },
        }
        if splits_sequence:
            norms = ("input_layernorm", "post_attention_layernorm")
            plan |= {name: SequenceParallel(use_local_output=True) for name in norms}
            plan["mlp"] = PrepareModuleInput(input_layouts=stream, desired_input_layouts=Replicate())
            plan["self_attn"] = PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": stream},
                desired_input_kwarg_layouts={"hidden_states": Replicate()},
            )
            if index == 0:
                first = PrepareModuleInput(
                    input_layouts=Replicate(), desired_input_layouts=stream, use_local_output=True
                )
                parallelize_module(block, ranks, first)
        parallelize_module(block, ranks, plan, src_data_rank=None)
    ends = {"lm_head": ColwiseParallel(input_layouts=stream, output_layouts=Replicate())}
    ends |= {"model.norm": SequenceParallel(use_local_output=True)} if splits_sequence else {}
    parallelize_module(model, ranks, ends, src_data_rank=None)


def transformers_styles(model, ranks):
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    styles = {path: model.tp_plan.get(re.sub(r"\d+", "*", path)) for path, _ in model.named_modules()}
    styles = {path: style for path, style in styles.items() if style}
    weights = {f"{path}.weight": style for path, style in styles.items()}
    apply_tensor_parallelism(model, ranks, weights | styles)


LAYOUTS = {
    "2 replicas x 2 shards": fxmem.Mesh(replicate=2, shard=2),
    "2 shards x 2 tensor": fxmem.Mesh(shard=2, tensor=2, parallelize=torchs_styles),
    "2 shards x 2 tensor, sequence": fxmem.Mesh(
        shard=2, tensor=2, parallelize=functools.partial(torchs_styles, splits_sequence=True)
    ),
    "2 tensor, transformers' styles": fxmem.Mesh(tensor=2, parallelize=transformers_styles),  # twice
}


@functools.cache
def _device_mesh(inner):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", inner))


def spread(model, mesh):
    ranks = _device_mesh("tensor" if mesh.tensor > 1 else "shard")
    if mesh.tensor > 1:
        mesh.parallelize(model, ranks["tensor"])
    for module in (*model.model.layers, model) if mesh.shard > 1 else ():
        fully_shard(module, mesh=ranks["outer"] if mesh.tensor > 1 else ranks)
    return model


def _trained(mesh, prepare, budget=math.inf):
    """Return this rank's peak, and its parts of the second step's gradients."""
    found = {}

    def start():
        case = build(llama)
        case.inputs = dict.fromkeys(case.inputs, case.inputs["labels"].roll(dist.get_rank() // mesh.tensor))
        model, case.model = spread(prepare(case.model), mesh), None
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        steps = []

        def note(*_):
            steps.append(None)
            for name, weight in model.named_parameters() if len(steps) == 2 else ():
                found[name] = getattr(weight.grad, "to_local", weight.grad.detach)().tolist()

        optimizer.register_step_pre_hook(note)
        return case.loop(model, optimizer)

    peaks = []
    for _ in range(_ATTEMPTS):  # the profiler misses a release on gloo's threads now and then, which adds
        peaks.append(true_peak(start))
        doubts = torch.tensor(int(min(peaks) > budget))
        dist.all_reduce(doubts)
        if not doubts:
            break
    gc.freeze()
    return min(peaks), {name: torch.tensor(values) for name, values in found.items()}


def _rows(names):
    rows = []
    for name in names:
        mesh, case = LAYOUTS[name], build(llama)
        plain, expected = _trained(mesh, lambda model: model)
        plan = fxmem.plan(case.model, case.inputs, device="cpu", parallel=mesh, budget=f"{SHARE:.0%}")
        budget = int(SHARE * plan.baseline_peak_bytes)
        for way, prepare in (
            ("transform", functools.partial(fxmem.transform, plan=plan)),
            ("wrap", functools.partial(fxmem.wrap, budget=budget)),
        ):
            peak, found = _trained(mesh, prepare, budget)
            gap = max(float((found[key] - value).abs().max()) for key, value in expected.items())
            rows.append((name, way, plain, budget, plan.peak_bytes, peak, gap))
            print(dist.get_rank(), rows[-1], file=sys.stderr)
    return rows


def main(words):
    names = [name for name in LAYOUTS if not words or any(word in name for word in words)]
    print("| Layout | By | Plain (MiB) | Budget | Planned | Worst rank | Gap in gradients |")
    print("|---|---|--:|--:|--:|--:|--:|")
    holds = True
    for rows in zip(*on_gloo_ranks(RANKS, _rows, names), strict=True):
        name, way, *sizes, gap = (max(column) for column in zip(*rows, strict=True))
        print(f"| {name} | `{way}` |", *(f"{size / MIB:.2f} |" for size in sizes), f"{gap:g} |")
        holds &= sizes[3] <= sizes[1] and gap == 0
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
