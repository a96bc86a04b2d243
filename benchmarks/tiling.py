"""Tiling, the chunked loss and offloading together, really run on small models of many families.

python -m benchmarks.tiling [--device cuda] [NAME ...]

For the CUDA lane, set PYTHONPATH=tests/host_cuda/startup and CUBLAS_WORKSPACE_CONFIG=:0:0.
"""

import argparse
import math
import re
import tempfile
from functools import partial

import torch

import fxmem
from benchmarks.workloads import MIB, Case, language_model
from benchmarks.zoo import transformers_models as zoo
from benchmarks.zoo.trial import Run, built, differences
from fxmem.planning.recapture import prove
from fxmem.rewrite.techniques.tiling.technique import Tiling
from fxmem.step import Step

CONFIG = fxmem.Config(mode="aggressive", offload_limit_bytes=2**32)
SIZES = {
    **{"vocab_size": 500, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "use_cache": False, **zoo.SPECIAL_TOKENS},
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {**GROUPED, "num_experts_per_tok": 2}


def decoder(kind, **sizes):
    sizes = {name: size for name, size in {**SIZES, **sizes}.items() if size is not None}
    return language_model(zoo.built("ForCausalLM", kind, **sizes), 8, 160)


def vit():
    sizes = {name: SIZES[name] for name in zoo.BODY}
    model = zoo.built("ForImageClassification", "vit", image_size=96, patch_size=8, **sizes)
    return Case(model, {**zoo.images(side=96), "labels": torch.randint(2, (8,))})


def adapted(quantized=False, autocast=None):
    import peft

    case = decoder("llama", **GROUPED)
    if quantized:
        import bitsandbytes as bnb

        for parent in list(case.model.model.layers.modules()):
            for name, layer in parent.named_children():
                if isinstance(layer, torch.nn.Linear):
                    packed = bnb.nn.Linear4bit(
                        *layer.weight.shape[::-1], False, torch.float32, quant_type="nf4"
                    )
                    packed.load_state_dict(layer.state_dict())
                    setattr(parent, name, packed.to("cpu"))
        case.model.is_loaded_in_4bit = True
    lora = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1, task_type="CAUSAL_LM")
    case.model, case.autocast = peft.get_peft_model(case.model, lora), autocast
    return case


MODELS = {
    **{
        kind: partial(decoder, kind, **GROUPED)
        for kind in ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "glm4", "starcoder2")
    },
    **{kind: partial(decoder, kind) for kind in ("phi3", "olmo2", "cohere", "granite", "gpt_neox", "gpt2")},
    "falcon": partial(decoder, "falcon", intermediate_size=None),
    "mixtral": partial(decoder, "mixtral", num_local_experts=4, **EXPERTS),
    "qwen3_moe": partial(decoder, "qwen3_moe", num_experts=4, moe_intermediate_size=128, **EXPERTS),
    "gpt_oss": partial(decoder, "gpt_oss", num_local_experts=4, **EXPERTS),
    "vit": vit,
    "lora": adapted,
    "lora_autocast": partial(adapted, autocast=torch.bfloat16),
    "qlora": partial(adapted, quantized=True),
}


def trial(make, device):
    """Plan on other weights and another batch, and train two steps beside eager."""
    case = built(make, 1, device)
    plan = fxmem.plan(case.model, case.inputs, config=CONFIG, device=device, **case.step)
    del case
    plain = Run(make, device)
    lean = Run(make, device, plan, plain)
    return plan, plain.peak, lean.peak, differences(lean, plain)


def sft():
    """TRL's stock SFTTrainer, plain and wrapped, on the CPU: on a GPU its head needs Triton.

    The MLP is wide, since that head takes 270 MiB at any size. With SGD, the weights' change is the gradient.
    """
    from tests.training.adapters import trainers

    model = partial(trainers.llama, intermediate_size=16384)
    settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "bf16": False}

    def make():
        return trainers.trainer_of("sft", folder, (2047,), model(), max_length=2048, **settings)

    def run(make):
        trainer, peak = trainers.trained(make)
        pairs = zip(trainer.model.parameters(), model().parameters(), strict=True)
        return trainer, peak, torch.cat([(after - before).detach().flatten() for after, before in pairs])

    with tempfile.TemporaryDirectory() as folder:
        _, plain, wanted = run(make)
        trainer, peak, found = run(lambda: fxmem.wrap(make(), CONFIG))
        error = float((found - wanted).norm() / wanted.norm())
        print(fxmem.handle_of(trainer).plan)
        print(f"{plain / MIB:.1f} MiB, wrapped {peak / MIB:.1f}; gradients differ by {error:.0e}", flush=True)
        print(fxmem.plan(make(), config=CONFIG, device="H100"), flush=True)


def without_scratch(make, plan, device):
    """Return the predicted peak if kernels allocated nothing inside, as the lane's do not."""
    case = built(make, 1, device)
    step = Step.parse(case.model, case.inputs, {"device": device, **case.step})
    timeline = prove(step, plan.recipe).timeline
    levels = zip(timeline.bytes_at, timeline.operations, strict=True)
    return max(level - sum(operation.scratch.blocks) for level, operation in levels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("names", nargs="*", default=[*MODELS, "sft"])
    options = parser.parse_args()
    print("| Model | Eager MiB | Peak | Predicted | No scratch | Host | Loss | Gradients | RNG | Tiled |")
    for name in options.names:
        if name == "sft":
            sft()
            continue
        plan, eager, peak, found = trial(MODELS[name], options.device)
        tiling = Tiling.of(plan.recipe)
        tiled = dict.fromkeys(re.split(r"\d+\.", path)[-1] for path in (tiling.paths if tiling else ()))
        bare = without_scratch(MODELS[name], plan, options.device) if options.device != "cpu" else math.nan
        sizes = (f"{size / MIB:.2f}" for size in (eager, peak, plan.peak_bytes, bare, plan.host_bytes))
        errors = (f"{found[kind]:.0e}" for kind in ("loss", "gradients", "random state"))
        print("|", " | ".join([name, *sizes, *errors, ", ".join(tiled)]), "|", flush=True)
