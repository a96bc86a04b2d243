"""What repeated analyses leave behind, and how the cost grows with the graph.

python -m benchmarks.endurance [leaks] [growth]
"""

import gc
import itertools
import resource
import sys
import time

import torch
from tabulate import tabulate
from torch import nn

import fxmem
from benchmarks.workloads import MIB, language_model, llama_model


def leaks():
    """A thousand analyses, each of a new model with new shapes, on the CPU and on a GPU in turn."""
    rows = []
    for index in range(1, 1001):
        width = 8 + index
        model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Linear(width, width), nn.Dropout())
        step = {"device": "T4", "autocast": "fp16"} if index % 2 else {"device": "cpu"}
        str(fxmem.analyze(model.to("meta"), torch.empty(4, 2, width + 2, device="meta"), **step))
        if index in (100, 400, 700, 1000):
            gc.collect()
            most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            rows.append([index, len(gc.get_objects()), f"{most / MIB:.1f}"])
    return rows, ["Analyses", "Python objects", "Most resident (MiB)"]


def llama(layers):
    with torch.device("meta"):
        model = llama_model(256, 688, layers, 4, 2, 1000, use_cache=False)
    return model, language_model(model, 8, 512).inputs


def chain(layers):
    """Layers that all differ, so that nothing is folded or solved once."""
    with torch.device("meta"):
        blocks = [nn.Sequential(nn.Linear(64 + i, 65 + i), nn.GELU(), nn.Dropout()) for i in range(layers)]
        return nn.Sequential(*blocks), torch.empty(65536, 64)


def growth():
    """CPU seconds for a graph, and for one ten times as large."""
    rows = []
    for build, size in ((llama, 12), (chain, 40)):
        seconds = []
        for layers in (2, size, 10 * size):  # the first warms up
            model, example_input = build(layers)
            report = None
            gc.collect()  # or the last model's garbage is on this one's clock
            marks = [time.process_time()]
            report = fxmem.analyze(model, example_input)
            marks.append(time.process_time())
            report.heatmap().pipe(format="svg")
            report.timeline()
            marks.append(time.process_time())
            fxmem.plan(model, example_input, budget="min")
            marks.append(time.process_time())
            seconds.append([after - before for before, after in itertools.pairwise(marks)])
        cells = [f"{a:.2f} s, {b:.2f} s ({b / a:.1f}x)" for a, b in zip(*seconds[1:], strict=True)]
        rows.append([f"{build.__name__}, {size} and {10 * size} layers", *cells])
    return rows, ["Model", "analyze", "Both pictures", "plan"]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (leaks, growth)}
    for name in sys.argv[1:] or parts:
        print(parts[name].__doc__, tabulate(*parts[name](), "github", disable_numparse=True), "", sep="\n\n")
