"""Which case a failed allocation is, by who holds the memory that it lacked."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from fxmem._utils.units import GIB, MIB
from fxmem._utils.units import format_bytes as size
from fxmem.diagnose.failure import Failure

# Rules of thumb. A cause that frees less than its share of the GPU gets one allocation through, not a run.
_CACHED_SHARE, _OUTSIDE_SHARE, _LEAKED_SHARE = 0.05, 0.1, 0.1
_HUGE_SHARE, _HUGE_ANYWHERE = 0.25, 8 * GIB
_CONTEXT = GIB  # what the driver and one CUDA context may hold between them
_ROUNDING = 20 * MIB  # the allocator asks the driver for up to this much more
_MANY_ITERATIONS = 50


class Cause(NamedTuple):
    """`case` is a key of `wording.CASES`."""

    case: str
    evidence: str
    bytes: int = 0  # what removing it would free


def causes(failure: Failure) -> list[Cause]:
    """Return what explains the failure, the main cause first."""
    leaks, requested = list(_leaks(failure)), failure.requested
    if failure.is_snapshot and requested is None:
        return leaks or [Cause("no failure", _no_failure(failure))]
    # A snapshot does not know the GPU's size, only how much of it PyTorch could reach.
    room = failure.capacity or (failure.is_snapshot and (failure.reserved or 0) + (failure.free or 0))
    huge = list(_huge(failure, room))
    if huge and room and (requested or 0) > room:
        return [*huge, *leaks]
    held = sorted([*_outside(failure), *_fragmentation(failure, room)], key=lambda cause: -cause.bytes)
    lacking = (requested or 0) - (failure.free or 0)
    if limit := _limit(failure):
        return [limit, *leaks, *held]
    if requested and failure.free and failure.free > 1.1 * requested + 3 * _ROUNDING:
        return [
            Cause("refused", f"{size(requested)} was asked for, and {size(failure.free)} was free."),
            *leaks,
        ]
    if held and sum(cause.bytes for cause in held) >= lacking:
        leads = leaks and leaks[0].bytes > held[0].bytes
        return [*leaks, *held, *huge] if leads else [*held, *leaks, *huge]
    return [*leaks, *huge, *([] if leaks or huge else [_too_big(failure, room)]), *held]


def _no_failure(failure: Failure) -> str:
    if any(holder.source for holder in failure.holders):
        return "No line holds more and more from one round of the loop to the next."
    return "The snapshot has no stacks, so a leak would not show."


def _leaks(failure: Failure) -> Iterator[Cause]:
    growing = [holder for holder in failure.holders if holder.rounds]
    leaked = sum(holder.bytes for holder in growing)
    if growing and leaked >= _LEAKED_SHARE * (failure.allocated or 0):
        first = growing[0]
        yield Cause(
            "leak",
            f"{size(leaked)} is held by lines that keep more each time the loop comes round. The most, "
            f"{size(first.bytes)}, was made at {first.source} over {first.rounds:,} rounds.",
            leaked,
        )
    levels = [*failure.earlier, failure.allocated or 0]
    growth = levels[-1] - levels[0]
    if len(levels) > 2 and all(a < b for a, b in pairwise(levels)) and growth >= _CACHED_SHARE * levels[-1]:
        evidence = f"The same request failed with more allocated each time: {', '.join(map(size, levels))}."
        yield Cause("leak", evidence, growth)


def _huge(failure: Failure, room: int) -> Iterator[Cause]:
    requested = failure.requested or 0
    if requested < (_HUGE_SHARE * room if room else _HUGE_ANYWHERE):
        return
    whole = "the GPU" if failure.capacity else "what PyTorch could reach"
    share = ""
    if room:
        share = f", {'more than all' if requested > room else format(requested / room, '.0%')} of {whole}"
    yield Cause("huge tensor", f"A single allocation asked for {size(requested)}{share}.")


def _limit(failure: Failure) -> Cause | None:
    allowed, requested, free = failure.allowed, failure.requested or 0, failure.free
    reaches = allowed is not None and (failure.reserved or 0) + requested + _ROUNDING > allowed
    if not failure.is_limited and not (reaches and (free is None or requested <= free)):
        return None
    most = f"at most {size(allowed)}" if allowed else "only a part"
    left = f", although {size(free)} is free" if free else ""
    return Cause("memory fraction", f"PyTorch is allowed {most} of the GPU{left}.")


def _own_id(failure: Failure) -> int | None:
    """In a container a process does not know its id. It is the smallest that holds the reserve."""
    if failure.process is not None or failure.reserved is None:
        return None
    able = [pid for pid, held in failure.processes.items() if held + _ROUNDING >= failure.reserved]
    return min(
        able or failure.processes,
        key=lambda pid: abs(failure.processes[pid] - (failure.reserved or 0)),
        default=None,
    )


def _outside(failure: Failure) -> Iterator[Cause]:
    """Yield what holds the memory that is neither free nor PyTorch's."""
    capacity, free, reserved, own_id = failure.capacity, failure.free, failure.reserved, _own_id(failure)
    if capacity is None or free is None:
        return
    own = failure.process if own_id is None else failure.processes[own_id]
    least = _OUTSIDE_SHARE * capacity
    if own is None:
        is_whole = failure.cached is not None or failure.is_async
        if is_whole and reserved is not None and (rest := capacity - free - reserved) >= _CONTEXT + least:
            perhaps = "another library in this one" if failure.cached is not None else "CUDA's memory pool"
            evidence = f"{size(rest)} of the GPU's {size(capacity)} is neither free nor PyTorch's."
            yield Cause("another process", f"{evidence} Other processes hold it, or perhaps {perhaps}.", rest)
        return
    others = sorted(((held, pid) for pid, held in failure.processes.items() if pid != own_id), reverse=True)
    listed, unlisted = sum(held for held, _ in others), capacity - free - own
    if listed >= least or unlisted >= _CONTEXT + least:
        named = ", ".join(f"{pid} has {size(held)}" for held, pid in others[:4])
        rest = max(listed, unlisted)
        evidence = (
            f"Other processes hold {size(rest)} of the GPU's {size(capacity)}, and this one {size(own)}."
        )
        yield Cause("another process", evidence + (f" Process {named}." if named else ""), rest)
    if reserved is not None and failure.cached is not None and (rest := own - reserved) >= _CONTEXT + least:
        yield Cause("outside pytorch", f"Of this process's {size(own)}, {size(rest)} is not PyTorch's.", rest)


def _fragmentation(failure: Failure, room: int) -> Iterator[Cause]:
    cached, requested = failure.cached or 0, failure.requested
    if not cached or cached < _CACHED_SHARE * (room or failure.reserved or 0):
        return
    evidence = f"PyTorch has {size(cached)} reserved and unused"
    if requested:
        evidence += f", but no piece of it can take {size(requested)}"
    if failure.is_expandable or failure.in_private_pools:
        evidence += ". Free blocks of other streams and of CUDA graphs' pools cannot serve it either"
    yield Cause("fragmentation", f"{evidence}.", cached)


def _too_big(failure: Failure, room: int) -> Cause:
    allocated, free = failure.allocated, failure.free
    in_use = failure.process or (room - (free or 0))
    if (
        allocated is None
        or not room
        or (failure.cached is None and in_use - allocated > _CONTEXT + room / 10)
    ):
        cut = " torch 2.3 cuts the message off after 'GPU'; 2.4 does not." if not room else ""
        return Cause("unknown", f"The text does not say who holds the GPU's memory.{cut}")
    whole = f"the GPU's {size(room)}" if failure.capacity else f"the {size(room)} that PyTorch could reach"
    evidence = f"Live tensors hold {size(allocated)} of {whole}"
    if failure.requested:
        evidence += f", and {size(failure.requested)} more was needed"
    evidence += ". That is only what the run had reached, so it may need far more."
    if not failure.is_snapshot:
        if (failure.iteration or 0) >= _MANY_ITERATIONS:
            evidence += f" It got through {failure.iteration:,} iterations first, which suggests"
        else:
            evidence += " One message cannot show growth: if many steps ran first, suspect"
        evidence += " a leak, or a batch longer than the others."
    return Cause("too big", evidence)
