"""Plans against the other ways to checkpoint, by true peak, FLOPs and step time.

    python -m benchmarks.budgets [WORKLOAD ...] [--rounds N] [--results FILE]
    python -m benchmarks.budgets --results FILE --plot docs/budgets.svg

Steps run on one thread and are timed in CPU seconds, which other work on the machine hardly moves. A
variant's time is the median, over the rounds, of its ratio to the eager steps just before and after it.
"""

import argparse
import copy
import functools
import json
import statistics
import sys
import time
from pathlib import Path

import torch
from tabulate import tabulate
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

import fxmem
from benchmarks.meter import true_peak
from benchmarks.workloads import MIB, WORKLOADS, build, trainer

NAMES = ("resnet50", "vit", "gpt2", "llama", "unet")


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return checkpoint(self.inner, *args, use_reentrant=False, **kwargs)


class Segments(nn.Module):
    def __init__(self, layers, count):
        super().__init__()
        self.layers, self.count = nn.Sequential(*layers), count

    def forward(self, x):
        return checkpoint_sequential(self.layers, self.count, x, use_reentrant=False)


def resnet_parts(model):
    stem = nn.Sequential(model.conv1, model.bn1, model.relu, model.maxpool)
    blocks = [stem, *model.layer1, *model.layer2, *model.layer3, *model.layer4]
    return blocks, nn.Sequential(model.avgpool, nn.Flatten(), model.fc)


def every_block(name, model):
    """Checkpoint each block by hand. For Hugging Face models that is their own switch."""
    if name in ("gpt2", "llama"):
        return hugging_face(model, 1)
    if name == "resnet50":
        blocks, head = resnet_parts(model)
        return nn.Sequential(*map(Checkpointed, blocks), head)
    for blocks in [model.blocks] if name == "vit" else [model.down, model.up]:
        for index, block in enumerate(blocks):
            blocks[index] = Checkpointed(block)
    return model


def hugging_face(model, every):
    model.activation_checkpointing_enable(every_n_layers=every)
    return model


def sequential(name, model):
    if name == "resnet50":
        blocks, head = resnet_parts(model)
        return Segments([*blocks, head], 4)
    model.blocks = Segments(model.blocks, 4)
    return model


@functools.cache
def backend(ratio):
    """Dynamo keeps compiled code by backend, so each ratio needs one of its own."""

    def compile_graph(graph, inputs):
        with torch._functorch.config.patch(activation_memory_budget=ratio):
            return torch._dynamo.lookup_backend("aot_eager_decomp_partition")(graph, inputs)

    return compile_graph


def rivals(name):
    """Return the other tools that apply to a workload, as functions of its case."""
    tools = {"every block": lambda case: every_block(name, case.model)}
    if name in ("resnet50", "vit"):
        tools["checkpoint_sequential, 4 segments"] = lambda case: sequential(name, case.model)
    if name in ("gpt2", "llama"):
        tools["Hugging Face, every 2 layers"] = lambda case: hugging_face(case.model, 2)
    for ratio in (0.5, 0.2):
        tools[f"torch.compile, budget {ratio}"] = lambda case, ratio=ratio: torch.compile(
            case.model, backend=backend(ratio)
        )
    return tools


def count_flops(make, prepare):
    """Count on one sample; every product grows with the batch."""
    case = build(make)
    model = prepare(case)
    case.inputs, case.target = tree_map_only(torch.Tensor, lambda t: t[:1], (case.inputs, case.target))
    with FlopCounterMode(display=False) as counter:
        case.loss_of(case.evaluate(model)).backward()
    return counter.get_total_flops()


def step_times(name, variants, rounds):
    """Time the variants in turn, on one set of weights, with an eager step after every third."""
    base = build(WORKLOADS[name])
    optimizer = torch.optim.AdamW(base.model.parameters())
    shared = {id(parameter): parameter for parameter in base.model.parameters()}
    turns = {}
    for label, prepare in variants.items():
        case = copy.deepcopy(base, dict(shared))
        turns[label] = case.loop(prepare(case), optimizer)

    def timed(label):
        start = time.process_time()
        turns[label]()
        return time.process_time() - start

    timed("eager")
    ratios = {label: [] for label in turns if label != "eager"}
    for _ in range(rounds):
        labels, before = list(ratios), timed("eager")
        while labels:
            group, labels = labels[:3], labels[3:]
            seconds, after = [timed(label) for label in group], timed("eager")
            for label, taken in zip(group, seconds, strict=True):
                ratios[label].append(2 * taken / (before + after))
            before = after
    return {"eager": 1.0, **{label: statistics.median(values) for label, values in ratios.items()}}


def run(name, rounds):
    variants = {"eager": lambda case: case.model, **rivals(name)}
    rows = {
        label: {"peak": true_peak(trainer(WORKLOADS[name], prepare))} for label, prepare in variants.items()
    }
    eager, blocks = rows["eager"]["peak"], rows["every block"]["peak"]
    budgets = {
        f"fxmem, {share:.0%} of the way": int(eager - share * (eager - blocks)) for share in (0.25, 0.5, 0.75)
    }
    budgets |= {"fxmem, every block's peak": blocks, "fxmem, min": "min"}
    case = build(WORKLOADS[name])
    for label, budget in budgets.items():
        plan = fxmem.plan(case.model, case.inputs, budget=budget, device="cpu", **case.step)
        variants[label] = lambda case, plan=plan: fxmem.transform(case.model, plan=plan)
        peak = true_peak(trainer(WORKLOADS[name], variants[label]))
        rows[label] = {"budget": plan.budget_bytes, "peak": peak, "predicted": plan.peak_bytes}
        rows[label]["estimated"] = 1 + plan.slowdown
        rows[label]["curve"] = [(point.peak_bytes, 1 + point.slowdown) for point in plan.curve]
    flops = {
        label: count_flops(WORKLOADS[name], tool)
        for label, tool in variants.items()
        if "compile" not in label
    }
    for label, ratio in step_times(name, variants, rounds).items():
        rows[label] |= {"time": ratio, "flops": flops[label] / flops["eager"] - 1 if label in flops else None}
    return rows


def misses(rows):
    ours = {label: row for label, row in rows.items() if label.startswith("fxmem")}
    half = ours["fxmem, 50% of the way"]
    for label, row in ours.items():
        if row["budget"] is not None and row["peak"] > row["budget"]:
            yield f"{label} is over its budget"
        for rival, other in rows.items():
            if rival not in ours and other["peak"] < row["peak"] and other["time"] < row["time"]:
                yield f"{rival} beats {label} in both memory and time"
    if half["flops"] > 0.05 or half["time"] > 1.12:
        yield "halfway costs more than 5% in FLOPs or 12% in time"
    if ours["fxmem, every block's peak"]["flops"] > rows["every block"]["flops"]:
        yield "at every block's peak it costs more FLOPs than every block"


def table(results):
    def cell(row, key, form, scale=1):
        return "" if row.get(key) is None else format(row[key] / scale, form)

    lines = [
        [
            name if label == "eager" else "",
            label,
            *(cell(row, key, ".1f", MIB) for key in ("budget", "peak")),
            cell(row, "flops", "+.1%"),
            *(cell(row, key, ".2f") for key in ("time", "estimated")),
        ]
        for name, rows in results.items()
        for label, row in rows.items()
    ]
    headers = ["Workload", "Variant", "Budget (MiB)", "Peak (MiB)", "FLOPs", "Time", "Estimated time"]
    return tabulate(lines, headers, tablefmt="github", disable_numparse=True)


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.2 * len(results), 3.8), layout="constrained")
    marks = {"fxmem": "o", "eager": "P", "every": "s", "checkpoint": "D", "Hugging": "v", "torch": "^"}
    legend = {}
    for axes, (name, rows) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        peaks, times = zip(*rows["fxmem, min"]["curve"], strict=True)
        (legend["fxmem's estimated curve"],) = axes.plot([peak / MIB for peak in peaks], times, color="0.7")
        for label, row in rows.items():
            index, mark = next((i, m) for i, (word, m) in enumerate(marks.items()) if label.startswith(word))
            (legend[label.split(",")[0]],) = axes.plot(
                row["peak"] / MIB, row["time"], mark, color=f"C{index}"
            )
        axes.set(title=name, xlabel="true peak (MiB)")
    figure.supylabel("step time over eager's", fontsize="medium")
    figure.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False
    )
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="JSON file to add to; workloads in it run only if named")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    file = arguments.results
    results = json.loads(file.read_text()) if file and file.exists() else {}
    for name in arguments.names or [name for name in NAMES if name not in results]:
        results[name] = run(name, arguments.rounds)
        if file:
            file.write_text(json.dumps(results))
    results = {name: results[name] for name in NAMES if name in results}
    print(table(results))
    if arguments.plot:
        plot(results, arguments.plot)
    missed = [f"{name}: {miss}" for name, rows in results.items() for miss in misses(rows)]
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
