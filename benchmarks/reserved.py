"""Hold `reserved_bytes` to torch's own allocator over real runs, from loading on. It fails on any difference.

    PYTHONPATH=tests/host_cuda/startup CUBLAS_WORKSPACE_CONFIG=:0:0 python -m benchmarks.reserved [NAME ...]

That is the CUDA lane, whose kernels are the CPU's: they take their scratch and workspaces from the host. So
the comparison leaves those out of the replay. Names are the zoo's, by default those of its sample.
"""

import copy
import dataclasses
import gc
import sys
import warnings

import torch
from tabulate import tabulate
from torch import nn
from torch.distributed._composable import checkpoint

from benchmarks.workloads import MIB, build
from benchmarks.zoo import catalogue
from fxmem.analysis import predict, simulate
from fxmem.graph import META_KEY, NO_SCRATCH
from fxmem.step import Step

STEPS = 8


def blocks_of(module):
    """Yield the outermost members of a list or a sequence that have layers inside."""
    for child in module.children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        if is_member and any(child.children()):
            yield child
        else:
            yield from blocks_of(child)


def prepared(make, checkpointed):
    case = build(make)
    if checkpointed and hasattr(case.model, "activation_checkpointing_enable"):
        case.model.activation_checkpointing_enable()
    elif checkpointed:
        for block in list(blocks_of(case.model)) or case.model.children():
            checkpoint(block)
    return case


def really_reserved(case):
    """Load the model, then the batch, and train. A stream of its own has pools that nothing else has used."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        case.model.to("cuda")
        turn = case.to("cuda").loop()
        for _ in range(STEPS):
            turn()
    return torch.cuda.max_memory_reserved() - before


def without_scratch(timeline):
    recording = timeline.recording
    graph = copy.deepcopy(recording.graph)
    for node in graph.nodes:
        node.meta[META_KEY] = dataclasses.replace(node.meta[META_KEY], scratch=NO_SCRATCH)
    warmup = [dataclasses.replace(op, scratch=NO_SCRATCH) for op in recording.warmup]
    return simulate(dataclasses.replace(recording, graph=graph, warmup=warmup), timeline.card)


def compare(make, checkpointed):
    """Return the real reserve, the replay's with no scratch, and the report's reserve and bound."""
    case = prepared(make, checkpointed)
    found = predict(Step.parse(case.model, case.inputs, {**case.step, "device": "cuda"}))
    assert any(op.recomputed for op in found.timeline.operations) == checkpointed
    bare = without_scratch(found.timeline).reserved_bytes
    return really_reserved(case), bare, found.timeline.reserved_bytes, found.reserved_upper_bound_bytes


def main(names):
    warnings.simplefilter("ignore")
    models = catalogue.models(dict.fromkeys(name.partition("/")[0] for name in names))
    gc.freeze()
    rows = [
        [name, "yes" * checkpointed, *(size / MIB for size in compare(models[name], checkpointed))]
        for name in names
        for checkpointed in (False, True)
    ]
    print(tabulate(rows, ["Model", "Checkpointed", "Real (MiB)", "Replay", "With scratch", "Bound"], "pipe"))
    equal = sum(real == bare for _, _, real, bare, *_ in rows)
    print(f"\n{equal} of {len(rows)} are equal.")
    return 0 if equal == len(rows) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or catalogue.SAMPLE))
