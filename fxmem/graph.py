"""The step graph: a `torch.fx.Graph` of ATen calls, and the facts that its nodes carry.

Every node holds an `Operation` in `meta["fxmem"]`, and every tensor node a meta tensor in `meta["val"]`.
Placeholders come first and stand for what is alive when the step starts: each such storage is in the
`allocates` of exactly one of them. A storage that no node releases outlives the step.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import fx

META_KEY = "fxmem"


class Phase(str, Enum):
    """The part of the step that an operation belongs to."""

    FORWARD = "forward"
    LOSS = "loss"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


class Category(str, Enum):
    """What a storage is for."""

    PARAMETERS = "parameters"
    BUFFERS = "buffers"
    GRADIENTS = "gradients"  # what ends up in a `.grad`
    OPTIMIZER = "optimizer"
    INPUTS = "inputs"
    ACTIVATIONS = "activations"  # made by forward, loss or recomputation
    TEMPORARIES = "temporaries"  # made by backward or the optimizer, and scratch space inside kernels
    OVERHEAD = "overhead"  # the allocator's rounding and library workspaces; no storage has it


@dataclass(frozen=True, slots=True)
class Site:
    """Where in the user's program something happens. Backward has the site of its forward."""

    module: str | None = None  # a path as in `named_modules()`: "" is the model, None is outside it
    file: str = ""
    line: int = 0

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""


def is_within(path: str | None, module: str) -> bool:
    """Say whether a module path, as a `Site` has it, is `module` or lies inside it."""
    return path is not None and (not module or f"{path}.".startswith(f"{module}."))


@dataclass(eq=False, slots=True)
class Storage:
    """One allocation, which all its views share. Compared by identity."""

    nbytes: int
    category: Category
    value: torch.Tensor  # the meta tensor that it was made for
    site: Site  # for a parameter, its gradient and its optimizer state: the module that owns the parameter
    name: str  # "fc.weight", "gradient of fc.weight", or the operation that made it
    counted: bool = True  # False for what stays on the host while the step runs on a GPU
    has_graph: bool = False  # a user's own step leaves it alive in a tensor that autograd tracks
    stream: int = 0  # the CUDA stream that it was allocated on; each has its own pools in the allocator


@dataclass(frozen=True, slots=True)
class Scratch:
    """What a kernel allocates inside, on top of all its outputs, and frees before it returns."""

    blocks: tuple[int, ...] = ()
    unknown: int = 0  # bytes more that it may take; they count towards the upper bound only
    reason: str = ""  # why `unknown` cannot be known
    workspaces: tuple[str, ...] = ()  # libraries, such as "cublas", that keep a workspace from now on


NO_SCRATCH = Scratch()


@dataclass(frozen=True, slots=True)
class Collective:
    """One exchange between ranks."""

    kind: str  # "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast", "send" or "recv"
    nbytes: int  # of the whole tensor: what an all-gather gives, or a reduce-scatter takes
    group: str  # the dimension of the mesh, by `Mesh`'s names
    ranks: int  # in the group
    stride: int = 1  # from one member's global rank to the next one's


@dataclass(eq=False, slots=True)
class Operation:
    """What one node does to memory, in this order: `allocates`, `scratch`, `releases`, `empties_cache`."""

    target: Any  # the ATen overload; None for placeholders, `getitem` and the output
    phase: Phase
    site: Site
    reads: tuple[Storage, ...] = ()
    writes: tuple[Storage, ...] = ()  # changed in place
    allocates: tuple[Storage, ...] = ()
    scratch: Scratch = NO_SCRATCH
    releases: tuple[Storage, ...] = ()  # freed between this operation and the next
    empties_cache: bool = False  # `torch.cuda.empty_cache()` follows
    recomputed: bool = False  # a forward operation that a checkpoint region recomputes during backward
    collective: Collective | None = None
    # Only for a user's own step:
    caller: Site | None = None  # the line of the loop, outside every module, that led here
    tracks: tuple[Storage, ...] = ()  # the arguments that autograd follows through this call
    differentiated: bool = False  # backward ran an operation for this call


def operation(node: fx.Node) -> Operation:
    """Return what a node of a step graph does to memory."""
    return node.meta[META_KEY]


class LazyGraph(fx.Graph):
    """A step graph that makes its nodes, and turns into a plain graph, when they are first needed.

    Most captures are only asked for their operations.
    """

    _TURN = threading.RLock()

    def __init__(self, operations: list[Operation], given: int, fill: Callable[[fx.Graph], None]) -> None:
        self.unmade = operations, given, fill

    def __getattr__(self, name: str) -> Any:
        with LazyGraph._TURN:
            if unmade := vars(self).get("unmade"):
                graph = fx.Graph()
                unmade[2](graph)
                self.__dict__, self.__class__ = vars(graph), fx.Graph  # type: ignore[assignment]
                for node in (*graph.nodes, next(iter(graph.nodes)).prev):  # the last is the list's head
                    node.graph = self
        return object.__getattribute__(self, name)


def operations_of(graph: fx.Graph) -> tuple[list[Operation], int]:
    """Return the operation of each node of a step graph, and how many of those are placeholders."""
    if unmade := vars(graph).get("unmade"):
        return list(unmade[0]), unmade[1]
    return [node.meta[META_KEY] for node in graph.nodes], len(graph.find_nodes(op="placeholder"))


@dataclass(eq=False, slots=True)
class Recording:
    """One captured step in its steady state, and what led up to it."""

    graph: fx.Graph
    warmup: list[Operation]  # from an empty device to the graph's start: loading, then the first step
    modules: dict[str, str]  # path to class name, in the order of `named_modules()`
    loss: str  # which loss was used, in words
    optimizer: str  # which optimizer was used, in words
    warnings: list[str] = field(default_factory=list)
    loss_source: str = ""  # the loss as Python in terms of `output`, if it was assumed
    premise: str = ""  # of a step that is not the example's: when it would happen
    is_compiled: bool = False  # some of it ran as `torch.compile` generates it
    has_real_sizes: bool = False  # a size depends on the weights, so the step was run with their values
    paged_bytes: int = 0  # optimizer state in managed memory, which no storage counts
    has_sparse_state: bool = False  # an optimizer's, which gains the rows of every batch
    optimized: frozenset[str] = frozenset()  # the names of the parameters that the loop's optimizers hold
    returned: frozenset[Storage] = frozenset()  # what the user's step returned the time before
    checkpointing: dict[str, bool] = field(default_factory=dict)  # modules with it on, to `training`
