"""`analyze(compile=True)` against real compiled CPU steps. Run `python -m benchmarks.compiled [NAME ...]`.

A true peak costs minutes of compilation, so each is kept in compiled.json: `--measure` adds the missing ones.
It prints a Markdown table, and exits with 1 if a case is more than 2% off.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import torch

import fxmem
from benchmarks.meter import true_peak
from benchmarks.workloads import MIB, WORKLOADS, build, trainer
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
    *("transformers/t5", "transformers/whisper", "transformers/clip"),
)


def maker(name):
    return WORKLOADS[name] if name in WORKLOADS else models([name.split("/")[0]])[name]


def measure(name):
    torch.compiler.reset()
    peak = true_peak(trainer(maker(name), lambda case: torch.compile(case.model)))
    return {"peak": peak, "torch": torch.__version__, "threads": torch.get_num_threads()}


def within_budget(name, share):
    """Return the budget, the transformed and compiled step's true peak, and its gradients' largest error."""

    def make():  # compiled dropout draws other numbers than eager's
        case = maker(name)()
        for module in case.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        return case

    def lean(case):
        return fxmem.transform(case.model, plan=plan, compile=True)

    case, plain = build(make), build(make)
    plan = fxmem.plan(case.model, case.inputs, budget=share, device="cpu", compile=True, **case.step)
    torch.compiler.reset()
    peak = true_peak(trainer(make, lean))
    case.loss_of(case.evaluate(lean(case))).backward()
    plain.loss_of(plain.evaluate(plain.model)).backward()
    ours, theirs = (torch.cat([p.grad.flatten() for p in each.model.parameters()]) for each in (case, plain))
    return plan.budget_bytes, peak, float((ours - theirs).norm() / theirs.norm())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a workload, or library/name of the zoo")
    parser.add_argument("--measure", action="store_true", help="only run the real steps that are not stored")
    parser.add_argument("--budget", metavar="SHARE", help="plan for one such as 80%%, and really run that")
    arguments = parser.parse_args()
    names = arguments.names or [*WORKLOADS, *ZOO]
    stored = json.loads(STORED.read_text()) if STORED.exists() else {}
    if arguments.budget:
        for name in arguments.names or WORKLOADS:
            budget, peak, error = within_budget(name, arguments.budget)
            print(
                f"{name}: {peak / MIB:.2f} of {budget / MIB:.2f} MiB, gradients within {error:.1e}",
                flush=True,
            )
        return
    if arguments.measure:
        for name in (name for name in names if name not in stored):
            start, stored[name] = time.process_time(), measure(name)
            STORED.write_text(json.dumps(stored, indent=1) + "\n")
            print(name, stored[name], f"{time.process_time() - start:.0f} s", flush=True)
        return
    print("| Case | True peak (MiB) | Predicted (MiB) | Error | Eager's error |\n|---|--:|--:|--:|--:|")
    missed = []
    for name in names:
        case, true = build(maker(name)), stored[name]["peak"]
        torch.set_num_threads(stored[name]["threads"])
        predicted, eager = (
            fxmem.analyze(case.model, case.inputs, device="cpu", compile=on, **case.step).peak_bytes
            for on in (True, False)
        )
        errors = f"{predicted / true - 1:+.3%} | {eager / true - 1:+.0%}"
        print(f"| {name} | {true / MIB:.2f} | {predicted / MIB:.2f} | {errors} |", flush=True)
        if abs(predicted / true - 1) > LIMIT:
            missed.append(name)
    if missed:
        sys.exit(f"More than {LIMIT:.0%} off: {', '.join(missed)}")


if __name__ == "__main__":
    main()
