"""When stage 3 gathers a weight, and when it lets go of it.

The first pass notes the order of the modules. From then on, weights are fetched ahead, and one that will be
used again soon enough stays.

Sources: partitioned_param_coordinator.py, parameter_offload.py and partition_parameters.py in runtime/zero
of DeepSpeed.
"""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fxmem._torch.autograd import current_backward
from fxmem._torch.rewrite import PARAMETERS
from fxmem._utils.pytree import map_tensors, taking_gradients
from fxmem.capture.parallel.rank import GATHER_STREAM
from fxmem.capture.parallel.zero.engine import EngineRank
from fxmem.graph import Category


@dataclass(eq=False)
class _Weight:
    parameter: nn.Parameter
    absent: torch.Tensor  # its data between uses: the shape, and no bytes
    is_persistent: bool = False
    whole: torch.Tensor | None = None
    coming: _Gather | None = None
    users: set[nn.Module] = field(default_factory=set)
    fetched_for: int = -1  # the latest place in the order


@dataclass(eq=False)
class _Gather:
    buffer: torch.Tensor
    weights: list[_Weight]  # empty once they are copied out


class Fetcher:
    def __init__(self, rank: EngineRank) -> None:
        self._rank = rank
        self._stream = GATHER_STREAM * rank.is_on("overlap_comm", True)
        self._prefetch, self._most_live, self._reuse_distance, small, room = (
            rank.size(f"stage3_{name}")
            for name in (
                *("prefetch_bucket_size", "max_live_parameters", "max_reuse_distance"),
                *("param_persistence_threshold", "model_persistence_threshold"),
            )
        )
        self.shard_sizes = {parameter: -(-parameter.numel() // rank.ranks) for parameter in rank.names}
        self._weights = {parameter: self._shard(parameter) for parameter in rank.names}
        for parameter, weight in self._weights.items():
            weight.is_persistent = parameter.numel() <= min(small, room)
            room -= parameter.numel() * weight.is_persistent
        self._needs: dict[nn.Module, list[_Weight]] = {}
        self._unfinished: dict[nn.Module, int] = defaultdict(int)  # inputs that await their gradient
        self._calls: list[nn.Module] = []  # the forwards that are running
        self._order: list[nn.Module] = []  # of the longest pass so far, forward and backward
        self._seen: list[nn.Module] = []  # of this pass
        self._is_as_before = False
        self._queue: deque[tuple[int, _Weight]] = deque()
        self._places: dict[_Weight, list[int]] = {}
        self._distances = [0]  # the elements that are used before each place
        self._live = 0
        for module in rank.model.modules():
            self._needs[module] = [self._weights[p] for p in module.parameters(recurse=False)]
            module.register_forward_pre_hook(self._before_forward)
            module.register_forward_hook(self._after_forward)
            if self._needs[module]:
                vars(module)[PARAMETERS] = _Parameters(vars(module)[PARAMETERS], self._on_access)

    def end_backward(self) -> None:
        for weight in self._weights.values():
            if weight.users and not weight.is_persistent:
                weight.users.clear()
                self._release(weight)
        self._restart()

    def release_all(self) -> None:
        for weight in self._weights.values():
            weight.users.clear()
            self._release(weight)

    def gather_persistent(self) -> None:
        for weight in self._weights.values():
            if weight.is_persistent:
                self._gather([weight])

    def _shard(self, parameter: nn.Parameter) -> _Weight:
        rank, on_host = self._rank, bool(self._rank.options.offload_param)
        rank.storage_of(parameter).nbytes = 0  # the model is built in shards
        size, name, owner = self.shard_sizes[parameter], rank.names[parameter], rank.owner(parameter)
        rank.held.append(
            rank.buffer(
                size, parameter.dtype, f"shard of {name}", Category.PARAMETERS, module=owner, on_host=on_host
            )
        )
        return _Weight(parameter, parameter.detach())

    def _restart(self) -> None:
        if len(self._seen) > len(self._order):
            self._order, self._places, self._distances = self._seen, defaultdict(list), [0]
            for place, module in enumerate(self._order):
                self._distances.append(
                    self._distances[-1] + sum(w.absent.numel() for w in self._needs[module])
                )
                for weight in self._needs[module]:
                    self._places[weight].append(place)
        self._seen, self._is_as_before, self._live = [], bool(self._order), 0
        self._queue = deque(
            (place, w) for place, module in enumerate(self._order) for w in self._needs[module]
        )
        self._unfinished.clear()
        for weight in self._weights.values():
            weight.fetched_for = -1

    def _before_forward(self, module: nn.Module, args: Any) -> Any:
        if current_backward() == -1:
            if module is self._rank.model:
                self._calls.clear()
                self._restart()
            self._calls.append(module)
        self._fetch(module)
        if not (self._needs[module] and torch.is_grad_enabled()):
            return None
        self._unfinished[module] = len(taking_gradients(args))
        done = functools.partial(self._after_backward, module)
        return map_tensors(lambda t: _Input.apply(done, t) if t.requires_grad else t, args)

    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        if current_backward() == -1:
            del self._calls[-1:]
        self._leave(module)
        if not torch.is_grad_enabled():
            return
        once = [module]

        def before_backward(gradient: torch.Tensor) -> None:
            self._rank.watch_backward()
            if once:
                self._fetch(once.pop())

        for tensor in taking_gradients(output):
            tensor.register_hook(before_backward)

    def _after_backward(self, module: nn.Module) -> None:
        self._unfinished[module] -= 1
        if not self._unfinished[module]:
            self._leave(module)

    def _on_access(self, parameter: nn.Parameter) -> None:
        """A module that reads another's weight is fetched with it from then on."""
        weight = self._weights.get(parameter)
        if weight and self._calls and weight.whole is None and weight.coming is None:
            self._needs[self._calls[-1]].append(weight)
            self._gather([weight])

    @torch.no_grad()
    def _fetch(self, module: nn.Module) -> None:
        needs, place = self._needs[module], len(self._seen)
        self._seen.append(module)
        self._is_as_before &= self._order[place : place + 1] == [module]
        self._gather(needs)
        for weight in needs:
            weight.users.add(module)
            self._wait(weight)
            # DeepSpeed's own linear saves the parameter. Any other view that is saved keeps the whole alive.
            if not isinstance(module, nn.Linear) and weight.whole is not None:
                weight.parameter.data = weight.whole[: weight.absent.numel()].view(weight.absent.shape)
        if not self._is_as_before:
            return
        ahead: dict[_Weight, None] = {}
        room = min(self._most_live - self._live, self._prefetch)
        while self._queue and (room > 0 or self._queue[0][0] <= place):
            use, weight = self._queue.popleft()
            weight.fetched_for = use
            if weight.whole is None and weight.coming is None and weight not in ahead:
                ahead[weight] = None
                room -= weight.absent.numel()
        self._gather(ahead)

    def _leave(self, module: nn.Module) -> None:
        now = len(self._seen)
        for weight in self._needs[module]:
            weight.users.discard(module)
            if self._is_as_before:
                places = self._places.get(weight, [])
                later = places[bisect.bisect_left(places, now) :][:1]
                is_near = later and self._distances[later[0]] - self._distances[now] < self._reuse_distance
                if weight.is_persistent or weight.fetched_for > now or is_near:
                    continue
            self._release(weight)

    @torch.no_grad()
    def _gather(self, weights: Iterable[_Weight]) -> None:
        """One weight is gathered into its place. Several share a buffer, out of which they are copied."""
        rank = self._rank
        absent = [weight for weight in weights if weight.whole is None and weight.coming is None]
        self._live += sum(weight.absent.numel() for weight in absent)
        for dtype in dict.fromkeys(weight.absent.dtype for weight in absent):
            alike = [weight for weight in absent if weight.absent.dtype is dtype]
            size = sum(self.shard_sizes[weight.parameter] for weight in alike)
            if len(absent) == 1 or rank.ranks == 1:
                for weight in alike:
                    weight.whole = self._whole(weight, self.shard_sizes[weight.parameter] * rank.ranks)
            else:
                buffer = rank.buffer(
                    size * rank.ranks, dtype, "ZeRO's all-gather buffer", stream=self._stream
                )
                gather = _Gather(buffer, alike)
                for weight in alike:
                    weight.coming = gather
            if rank.options.offload_param and not rank.on_cpu:
                rank.buffer(size, dtype, "shards on their way from the host", stream=self._stream)
            rank.gloos_copy(size * rank.ranks, dtype)

    def _wait(self, weight: _Weight) -> None:
        gather, weight.coming = weight.coming, None
        while gather and gather.weights:
            each = gather.weights.pop(0)
            each.whole = self._whole(each, each.absent.numel())

    def _whole(self, weight: _Weight, size: int) -> torch.Tensor:
        rank, parameter = self._rank, weight.parameter
        name, owner = f"gathered {rank.names[parameter]}", rank.owner(parameter)
        whole = rank.buffer(
            size, parameter.dtype, name, Category.PARAMETERS, module=owner, stream=self._stream
        )
        if rank.ranks == 1 and not rank.options.offload_param:  # the shard is the whole
            rank.storage_of(whole).nbytes = 0
        return whole

    def _release(self, weight: _Weight) -> None:
        if not weight.users and (weight.whole is not None or weight.coming is not None):
            self._wait(weight)
            self._live -= weight.absent.numel()
            if self._rank.storage_of(weight.parameter) is not self._rank.storage_of(weight.absent):
                weight.parameter.data = weight.absent
            weight.whole = None


class _Parameters(dict[str, Any]):
    """A module's parameters, which tell when one is read."""

    def __init__(self, parameters: dict[str, Any], on_access: Callable[[Any], None]) -> None:
        super().__init__(parameters)
        self._on_access = on_access

    def __getitem__(self, name: str) -> Any:
        self._on_access(parameter := super().__getitem__(name))
        return parameter


class _Input(torch.autograd.Function):
    """Tells when a module's backward has made the gradient of this input."""

    @staticmethod
    def forward(ctx: Any, done: Callable[[], None], tensor: torch.Tensor) -> torch.Tensor:
        ctx.done = done
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        ctx.done()
        return None, gradient
