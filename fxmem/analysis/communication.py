"""How long GPUs take to exchange tensors, and a parallel step with those exchanges."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from fxmem.analysis.roofline import bubble, costs
from fxmem.devices.catalogue import Card
from fxmem.errors import InputError
from fxmem.graph import Collective, Phase, Recording, operations_of
from fxmem.parallel import Mesh

# GB/s each way for one GPU: NVLink, and the InfiniBand port that clusters of its generation give it
# (alpha-one-index.github.io/ai-infra-index/specs/networking-interconnects.html). The V100's port is assumed.
_NVLINKED = {"V100": (150, 12.5), "A100": (300, 25), "H100": (450, 50), "H200": (450, 50), "B200": (900, 100)}
_SHARED_PORT = 12.5e9  # assumed for all other GPUs: 100 Gb/s for a whole machine
# A ring's start, and a hop inside and between machines (github.com/NVIDIA/nccl, src/graph/tuning.cc, LL).
_START_SECONDS, _NEAR_SECONDS, _FAR_SECONDS = 6.6e-6, 0.6e-6, 2.7e-6
_PREFETCHED = ("shard", "replicate")  # FSDP and DDP exchange on streams of their own


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """How GPUs are linked. Rates are bytes a second, each way, for one GPU; None is usual for the GPU.

    >>> Cluster(gpus_per_machine=4, network_bandwidth=25e9).gpus_per_machine
    4
    """

    gpus_per_machine: int = 8
    peer_bandwidth: float | None = None  # inside a machine
    network_bandwidth: float | None = None  # between machines

    def __post_init__(self) -> None:
        if type(self.gpus_per_machine) is not int or self.gpus_per_machine < 1:
            raise InputError(f"gpus_per_machine={self.gpus_per_machine!r} must be a whole number, 1 or more.")
        for name in ("peer_bandwidth", "network_bandwidth"):
            rate = getattr(self, name)
            if rate is not None and not (type(rate) in (int, float) and 1e6 <= rate < math.inf):
                raise InputError(f"{name}={rate!r} must be in bytes a second: 400 Gb/s is 50e9.")


class Links:
    """A cluster of so many GPUs of one kind. Every machine runs the same number of ranks."""

    def __init__(self, cluster: Cluster, card: Card, count: int) -> None:
        known = re.search("|".join(_NVLINKED), card.name) if "pcie" not in card.name.lower() else None
        peer, network = (
            (rate * 1e9 for rate in _NVLINKED[known[0]])
            if known
            else (card.link_bandwidth or 1, _SHARED_PORT / cluster.gpus_per_machine)
        )
        self.peer, self.network = cluster.peer_bandwidth or peer, cluster.network_bandwidth or network
        self.per_machine = max(n for n in range(1, min(cluster.gpus_per_machine, count) + 1) if not count % n)

    def seconds(self, collective: Collective) -> float:
        """Return the time of a ring. Between machines, it uses the ports of all its members."""
        ranks, kind = collective.ranks, collective.kind
        if ranks == 1:
            return 0.0
        is_near = not self.per_machine % (ranks * collective.stride)
        neighbours = max(self.per_machine // collective.stride, 1)
        ports = neighbours if kind in ("all_gather", "reduce_scatter", "all_reduce") else 1
        rate = self.peer if is_near else min(self.peer, ports * self.network)
        hop = _NEAR_SECONDS if is_near else _FAR_SECONDS
        if kind in ("send", "recv"):
            return _START_SECONDS + hop + collective.nbytes / rate
        hops = (ranks - 1) * (2 if kind == "all_reduce" else 1)
        return _START_SECONDS + hops * (hop + collective.nbytes / ranks / rate)

    def step_seconds(
        self, mesh: Mesh, compute: float, update: float, exchanges: Iterable[Collective], turns: float = 1
    ) -> tuple[float, float]:
        """Return the time of a step of `turns` such passes, and how much of it is spent in communication."""
        hidden = blocking = 0.0
        for each in exchanges:
            if each.group in _PREFETCHED:
                hidden += self.seconds(each)
            else:
                blocking += self.seconds(each)
        busy = (compute + blocking) * (1 + bubble(mesh))
        return update + turns * max(busy, hidden), turns * (blocking + max(hidden - busy, 0))


def split_seconds(recording: Recording, card: Card) -> tuple[list[float], float, int]:
    """Return each operation's seconds outside the optimizer, those inside it, and the backward passes."""
    operations = [op for op in operations_of(recording.graph)[0] if op.target is not None]
    pairs = list(zip(operations, costs(recording.graph, card), strict=True))
    seconds = [cost.seconds * (op.phase is not Phase.OPTIMIZER and not op.collective) for op, cost in pairs]
    update = sum(cost.seconds for op, cost in pairs if op.phase is Phase.OPTIMIZER)
    phases = itertools.groupby(op.phase for op in operations)
    return seconds, update, max(sum(phase is Phase.BACKWARD for phase, _ in phases), 1)
