"""What is known of one failed allocation, from a message or from a snapshot."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Holder:
    """The live tensors that one line made."""

    source: str
    bytes: int
    count: int
    rounds: int = 0  # if it grows: over how many rounds of the loop around it


@dataclass
class Failure:
    """Sizes are bytes, and None is what the source does not say."""

    gpu: int | None = None
    requested: int | None = None
    capacity: int | None = None
    free: int | None = None  # according to the driver
    allocated: int | None = None
    cached: int | None = None  # reserved by PyTorch, and unallocated
    in_private_pools: int | None = None  # a part of `allocated`
    process: int | None = None  # all that this process holds, PyTorch's reserve included
    allowed: int | None = None  # by the per-process memory fraction
    processes: dict[int, int] = field(default_factory=dict)  # by id; in a container this one is among them
    is_limited: bool = False  # the message itself blames the memory fraction
    is_async: bool = False  # the cudaMallocAsync backend, which does not say what it has cached
    is_snapshot: bool = False
    is_expandable: bool = False
    rank: str = ""
    place: str = ""  # a key of `wording.PLACES`
    source: str = ""  # the line that asked
    iteration: int | None = None  # what an unfinished progress bar had reached
    earlier: list[int] = field(default_factory=list)  # `allocated` when the same request failed before
    holders: list[Holder] = field(default_factory=list)

    @property
    def reserved(self) -> int | None:
        return None if self.allocated is None else self.allocated + (self.cached or 0)
