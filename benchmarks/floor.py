"""Below the checkpointing floor: the chunked loss measured, and casts and large models predicted.

python -m benchmarks.floor [llama] [half] [casts] [cards] [speed]
"""

import copy
import sys
import time

import torch
from tabulate import tabulate

import fxmem
from benchmarks.budgets import NAMES, count_flops, every_block, step_times
from benchmarks.meter import true_peak
from benchmarks.workloads import MIB, WORKLOADS, build, language_model, llama3_shape, llama_model, trainer

AGGRESSIVE = fxmem.Config(mode=fxmem.OptimizationMode.AGGRESSIVE)


def llama():
    """AGGRESSIVE against eager and Hugging Face's checkpointing, really run."""
    torch.set_num_threads(1)
    case = build(WORKLOADS["llama"])
    plan = fxmem.plan(case.model, case.inputs, config=AGGRESSIVE, device="cpu")
    chunked = fxmem.Config(use_chunked_loss=True)
    looser = fxmem.plan(case.model, case.inputs, config=chunked, budget="340MiB", device="cpu")
    variants = {
        "eager": lambda case: case.model,
        "Hugging Face's checkpointing": lambda case: every_block("llama", case.model),
        "AGGRESSIVE": lambda case: fxmem.transform(case.model, plan=plan),
        "Chunked loss, budget 340 MiB": lambda case: fxmem.transform(case.model, plan=looser),
    }
    times = step_times("llama", variants, rounds=5)
    rows, reference = [], None
    for label, prepare in variants.items():
        twin = copy.deepcopy(case)
        loss = twin.evaluate(prepare(twin)).loss
        loss.backward()
        results = [loss.detach(), *(parameter.grad for parameter in twin.model.parameters())]
        reference = reference or results
        errors = [float((a - b).norm() / b.norm()) for a, b in zip(results, reference, strict=True)]
        peak = true_peak(trainer(WORKLOADS["llama"], prepare)) / MIB
        rows.append(
            [label, f"{peak:.1f}", f"{times[label]:.2f}", f"{errors[0]:.0e}", f"{max(errors[1:]):.0e}"]
        )
    return rows, ["Variant", "Peak (MiB)", "Time", "Loss error", "Worst gradient error"]


def half():
    """Half of the saving that regions can make on the llama, really run."""
    import peft

    def adapted():
        case = WORKLOADS["llama"]()
        case.model = peft.get_peft_model(case.model, peft.LoraConfig(target_modules="all-linear"))
        return case

    rows = []
    for label, make in (("All weights", WORKLOADS["llama"]), ("LoRA", adapted)):
        case = build(make)
        lowest = fxmem.plan(case.model, case.inputs, budget="min", device="cpu")
        budget = (lowest.baseline_peak_bytes + lowest.peak_bytes) // 2
        plan = fxmem.plan(case.model, case.inputs, budget=budget, device="cpu")

        def lean(case, plan=plan):
            return fxmem.transform(case.model, plan=plan)

        extra = count_flops(make, lean) / count_flops(make, lambda case: case.model) - 1
        sizes = lowest.baseline_peak_bytes, lowest.peak_bytes, budget, true_peak(trainer(make, lean))
        rows.append(
            [label, *(f"{size / MIB:.1f}" for size in sizes), f"{plan.extra_flops:.1%}", f"{extra:.1%}"]
        )
    return rows, ["Trained", "Eager", "Lowest", "Budget", "Peak", "FLOPs, predicted", "Counted"]


def casts():
    """Inserted casts against the loop's own autocast, predicted for an A100."""
    rows, config = [], fxmem.Config(use_mixed_precision=True)
    for name in NAMES:
        case = build(WORKLOADS[name])
        step = {"device": "A100-80GB", **case.step}
        autocast = fxmem.analyze(case.model, case.inputs, autocast="bf16", **step).peak_bytes
        alone = fxmem.plan(case.model, case.inputs, config=config, budget="1TB", **step)
        free = min(point.peak_bytes for point in alone.curve if not point.extra_flops)
        with torch.no_grad():
            output = case.evaluate(case.model)
        sizes = autocast, alone.peak_bytes, getattr(output, "logits", output).nbytes, free
        rows.append([name, *(f"{size / MIB:.1f}" for size in sizes)])
    return rows, ["Workload", "Autocast", "Casts", "The output in float32", "Casts, with nearly free regions"]


def shapes():
    import transformers

    with torch.device("meta"):
        config = transformers.GPT2Config(n_embd=1600, n_layer=48, n_head=25, use_cache=False)
        models = [("GPT-2 XL", transformers.GPT2LMHeadModel(config), 8, 1024)]
        for label, shape in (("Llama 1B", (2048, 8192, 16, 32)), ("Llama 3B", (3072, 8192, 28, 24))):
            model = llama_model(*shape, 8, 128256, tie_word_embeddings=True, use_cache=False)
            models.append((label, model, 4, 4096))
    models.append(("Llama 8B", llama3_shape("8B").model, 4, 4096))
    return [(label, language_model(model, batch, length)) for label, model, batch, length in models]


def cards():
    """What fits before and after, with bf16 weights and AdamW, predicted."""
    rows, config = [], fxmem.Config(use_chunked_loss=True)
    for label, case in shapes():
        for card in ("RTX 4090", "A100-80GB"):
            step = {"device": card, "dtype": "bf16", "expandable_segments": True}
            before = fxmem.analyze(case.model, case.inputs, **step)
            batch = " x ".join(map(str, case.inputs["input_ids"].shape))
            row = [label, batch, card, f"{before.peak_bytes / 2**30:.1f}, {'fits' if before.fits else 'no'}"]
            try:
                plan = fxmem.plan(case.model, case.inputs, config=config, **step)
                row += [f"{plan.peak_bytes / 2**30:.1f}, fits", f"{plan.extra_flops:+.1%}"]
            except fxmem.BudgetError as error:
                row += [f"{error.lowest_peak_bytes / 2**30:.1f}, no", ""]
            rows.append(row)
    return rows, ["Shape", "Batch", "Card", "Before (GiB)", "After (GiB)", "FLOPs"]


def speed():
    """Planning a Llama-3-8B shape against analysing it, in CPU seconds."""
    case, rows = llama3_shape("8B"), []

    def seconds(function, **keywords):
        start = time.process_time()
        function(case.model, case.inputs, **keywords)
        return time.process_time() - start

    seconds(fxmem.analyze)
    for keywords in (
        {"device": "cpu", "budget": "90%"},
        {"device": "cuda", "budget": "70%", "optimizer": "sgd"},
        {"device": "cuda", "budget": "min"},
        {"device": "A100-40GB", "optimizer": "sgd"},
        {"device": "A100-80GB"},
    ):
        step = {name: value for name, value in keywords.items() if name != "budget"}
        analysis, planning = seconds(fxmem.analyze, **step), seconds(fxmem.plan, **keywords)
        arguments = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
        rows.append([f"`{arguments}`", f"{analysis:.2f}", f"{planning:.2f}", f"{planning / analysis:.1f}"])
    return rows, ["Target", "analyze (s)", "plan (s)", "Ratio"]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (llama, half, casts, cards, speed)}
    for name in sys.argv[1:] or parts:
        print(parts[name].__doc__, tabulate(*parts[name](), "github", disable_numparse=True), "", sep="\n\n")
