"""`analyze(compile=True)` against real compiled CPU steps. Run `python -m benchmarks.compiled [NAME ...]`.

A true peak costs minutes of compilation, so each is kept in compiled.json: `--measure` adds the missing ones.
It prints a Markdown table, and exits with 1 if a case is more than 2% off.
"""

import argparse
import functools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import fxmem
from benchmarks.meter import true_peak
from benchmarks.workloads import MIB, WORKLOADS, build, llama3_shape, llama_model, trainer
from benchmarks.zoo.catalogue import models

STORED = Path(__file__).with_suffix(".json")
LIMIT = 0.02
ZOO = (
    *(
        "torch/autoencoder",
        "transformers/llama",
        "torch/gru",
        "transformers/gpt2_autocast",
        "transformers/opt",
    ),
    *("timm/convmixer", "timm/mlpmixer", "transformers/bert", "torchvision/vit", "torch/transformer"),
    *("transformers/bloom", "peft/lora_llama", "transformers/mixtral", "torchvision/squeezenet"),
    "transformers/t5",
)


def maker(name):
    return WORKLOADS[name] if name in WORKLOADS else models([name.split("/")[0]])[name]


def measure(name):
    torch.compiler.reset()
    peak = true_peak(trainer(maker(name), lambda case: torch.compile(case.model)))
    return {"peak": peak, "torch": torch.__version__, "threads": torch.get_num_threads()}


def within_budget(name, budget, how):
    """Return a row of the table: a plan, its compiled step's true peak, and its gradients' error."""

    def make():  # compiled dropout draws other numbers than eager's
        case = maker(name)()
        for module in case.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        return case

    def lean(case):
        made.append(fxmem.transform(case.model, plan=plan, compile=how))
        return made[0]

    def gradients(model):
        model.zero_grad()
        case.loss_of(case.evaluate(model)).backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).double()

    case, made = build(make), []
    step = {"device": "cpu", "compile": how, **case.step}
    try:
        plan = fxmem.plan(case.model, case.inputs, budget=budget, **step)
    except fxmem.BudgetError as error:
        plan = fxmem.plan(case.model, case.inputs, budget=error.lowest_peak_bytes, **step)
    print(plan, file=sys.stderr, flush=True)
    torch.compiler.reset()
    peak = true_peak(trainer(make, lean))
    made[0].load_state_dict(case.model.state_dict())
    ours, theirs = gradients(made[0]), gradients(case.model)
    sizes = (
        f"{each / MIB:.2f}" for each in (plan.baseline_peak_bytes, plan.budget_bytes, plan.peak_bytes, peak)
    )
    return f"| {name} | {' | '.join(sizes)} | {(ours - theirs).norm() / theirs.norm():.0e} |"


def cpu_seconds(run):
    start = sum(os.times()[:4])  # with the C++ compiler's
    run()
    return sum(os.times()[:4]) - start


def analysis_seconds(how):
    case = llama3_shape("8B")
    run = functools.partial(fxmem.analyze, case.model, case.inputs, device="H100", compile=how)
    return cpu_seconds(run), cpu_seconds(run)


def compilation_seconds():
    """Return by how much the first pass through two compiled 8B blocks, on 16 tokens, outlasts the second."""
    with torch.device("meta"):
        model = llama_model(4096, 14336, 2, 32, 8, 256, use_cache=False).model.bfloat16()
    for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
        tensor.detach().zero_()
    for block in model.layers:
        block.compile()

    def run():
        model(torch.zeros(1, 16, dtype=torch.int64)).last_hidden_state.sum().backward()
        model.zero_grad()

    return (cpu_seconds(run) - cpu_seconds(run),)


def speed():
    """Time each in a process of its own."""
    runs = {
        "eager analysis": functools.partial(analysis_seconds, False),
        "block by block, empty cache": functools.partial(analysis_seconds, {"blocks": True}),
        "block by block, from the cache": functools.partial(analysis_seconds, {"blocks": True}),
        "really compiling two blocks": compilation_seconds,
    }
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            FXMEM_CACHE_DIR=folder, TORCHINDUCTOR_CACHE_DIR=folder, TORCHINDUCTOR_COMPILE_THREADS="1"
        )
        for name, run in runs.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(name, *(f"{each:.2f} s" for each in pool.submit(run).result()), sep=", ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a workload, or library/name of the zoo")
    parser.add_argument("--measure", action="store_true", help="only run the real steps that are not stored")
    parser.add_argument("--budget", metavar="SHARE", help="plan for one such as 80%%, and really run that")
    parser.add_argument("--blocks", action="store_true", help="with --budget, compile block by block")
    parser.add_argument("--speed", action="store_true", help="time an 8B shape: a first and a second call")
    arguments = parser.parse_args()
    names = arguments.names or [*WORKLOADS, *ZOO]
    stored = json.loads(STORED.read_text()) if STORED.exists() else {}
    if arguments.speed:
        return speed()
    if arguments.budget:
        print("| Case | Before (MiB) | Budget | Predicted | True peak | Gradients' error |")
        print("|---|--:|--:|--:|--:|--:|")
        for name in arguments.names or WORKLOADS:
            print(within_budget(name, arguments.budget, {"blocks": arguments.blocks}), flush=True)
        return
    if arguments.measure:
        for name in (name for name in names if name not in stored):
            start, stored[name] = time.process_time(), measure(name)
            STORED.write_text(json.dumps(stored, indent=1) + "\n")
            print(name, stored[name], f"{time.process_time() - start:.0f} s", flush=True)
        return
    print("| Case | Graphs | True peak (MiB) | Error (bytes) | Eager's error |\n|---|--:|--:|--:|--:|")
    missed = []
    for name in names:
        case, true = build(maker(name)), stored[name]["peak"]
        torch.set_num_threads(stored[name]["threads"])
        counts = torch._dynamo.utils.counters["stats"]
        counts.clear()
        predicted, eager = (
            fxmem.analyze(case.model, case.inputs, device="cpu", compile=on, **case.step).peak_bytes
            for on in (True, False)
        )
        errors = f"{predicted - true:,} | {eager / true - 1:+.0%}"
        print(f"| {name} | {counts['unique_graphs']} | {true / MIB:.2f} | {errors} |", flush=True)
        if abs(predicted / true - 1) > LIMIT:
            missed.append(name)
    if missed:
        sys.exit(f"More than {LIMIT:.0%} off: {', '.join(missed)}")


if __name__ == "__main__":
    main()
