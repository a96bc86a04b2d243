"""Run one call in tiles. Each is a region, so backward recomputes and differentiates one at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from fxmem._torch import rewrite as private
from fxmem.capture.repeats.parts import Part
from fxmem.capture.tensors.standin import StandIn
from fxmem.errors import RewriteError
from fxmem.rewrite.checkpoint.held_tensors import Input
from fxmem.rewrite.checkpoint.regions import Site, checkpoint, snapshot_of
from fxmem.rewrite.state.arg_spec import map_leaves, tensors_in
from fxmem.rewrite.techniques.base import Call
from fxmem.rewrite.techniques.tiling.forms import Form, state_of
from fxmem.rewrite.techniques.tiling.masks import Masking, Masks


class TiledCall:
    """Alive for as long as autograd holds one of its tiles."""

    def __init__(self, site: Site, call: Call, form: Form, lengths: list[int], draws: bool) -> None:
        self._site, self._call, self._form, self._lengths = site, call, form, lengths
        self._masks = Masks(form) if draws else None
        self._fetched: list[torch.Tensor] = []
        self._done: set[int] = set()
        self._part: Part | None = None

    def run(self, module: nn.Module, tensors: Sequence[torch.Tensor], kind: Hashable, is_last: bool) -> Any:
        """A capture may copy the call from another module of its kind. Backward comes to the last first."""
        # First, so that an enclosing region's recomputation can stop here.
        self._inputs = [Input(tensor, False, private.saved_tensor_hooks()) for tensor in tensors]
        if len(tensors) == 1:
            site = self._site
            self._part = Part.of(module, tensors[0], (kind, self._form, *self._lengths, site.proven))
        weights = _Weights(module, narrow_only=self._part is None)
        run = functools.partial(self._run_tiles, module, weights, len(tensors))
        if self._part is None:
            return run(*tensors, *weights.totals)
        part = self._part
        result, is_copy = part.call(run, [*tensors, *weights.totals], self._get_inputs, not is_last)
        if is_copy:
            self._part, site.proven = None, True
        return result

    def _run_tiles(self, module: nn.Module, weights: _Weights, count: int, *given: torch.Tensor) -> Any:
        dim, tensors, totals, results = self._form.dim, given[:count], given[count:], []
        tiles = zip(*(tensor.split(self._lengths, dim) for tensor in tensors), strict=True)
        spans = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(self._lengths, initial=0)))
        state = None
        for span, tile in zip(spans, tiles, strict=True):
            hooks = saved_tensors_hooks(_numbering(), functools.partial(self._fetch, span))
            with weights.shared(totals), hooks:
                if state is None or weights.differ_by_tile:  # by its proof, a tile changes no state
                    state = snapshot_of(self._site, state_of(module))
                results.append(checkpoint(self._site, state, functools.partial(self._tile, span), *tile))
        parts = zip(*map(tensors_in, results), strict=True)
        return map_leaves(
            lambda leaf: torch.cat(next(parts), dim) if torch.is_tensor(leaf) else leaf, results[0]
        )

    def _fetch(self, span: slice, index: int) -> torch.Tensor:
        """The enclosing hooks give each tensor back only once."""
        if not self._fetched:
            self._fetched = self._part.fetching(self._get_inputs) if self._part else self._get_inputs()
        return self._fetched[index].narrow(self._form.dim, span.start, span.stop - span.start)

    def _get_inputs(self) -> list[torch.Tensor]:
        if any(held.is_overwritten() for held in self._inputs):
            raise RewriteError(
                f"An input of {self._site.name} was modified by an inplace operation after it, so "
                "backward cannot recompute its tiles. Make that operation out of place."
            )
        return [held.get().detach() for held in self._inputs]

    def _tile(self, span: slice, *tensors: torch.Tensor) -> Any:
        # Autocast's cache would make the tiles' gradients add up in 16 bits.
        caches = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)
            with Masking(self._masks, span) if self._masks else contextlib.nullcontext():
                return self._call(*self._form.arguments(tensor.contiguous() for tensor in tensors))
        finally:
            torch.set_autocast_cache_enabled(caches)
            self._done.add(span.start)
            if len(self._done) == len(self._lengths):
                self._done, self._fetched = set(), []
                if self._masks:
                    self._masks.drawn.clear()


def _numbering() -> Any:
    numbers = itertools.count()
    return lambda _: next(numbers)


class _Weights:
    """The tiles' gradients of a 16-bit weight add up in float32, and reach it once.

    A call that may be copied treats wider weights alike, so that all its gradients leave it together.
    """

    def __init__(self, module: nn.Module, narrow_only: bool) -> None:
        def is_summed(weight: Any) -> bool:
            is_trained = type(weight) in (nn.Parameter, torch.Tensor, StandIn) and weight.requires_grad
            return is_trained and (weight.element_size() < 4 or not narrow_only)

        tables = [vars(part)[private.PARAMETERS] for part in module.modules()]
        self._places = [
            (table, name, each) for table in tables for name, each in table.items() if is_summed(each)
        ]
        self._weights = {id(weight): weight for _, _, weight in self._places}
        self.differ_by_tile = any(weight.element_size() < 4 for weight in self._weights.values())
        self.totals = [_Total.apply(weight) for weight in self._weights.values()]

    @contextlib.contextmanager
    def shared(self, given: Sequence[torch.Tensor]) -> Iterator[None]:
        totals = dict(zip(self._weights, given, strict=True))
        try:
            for table, name, weight in self._places:
                share = totals[id(weight)]
                table[name] = share = (
                    share if share.dtype == weight.dtype else _Share.apply(share, weight.detach())
                )
                vars(share).update({**vars(weight), **vars(share)})  # code may read a weight's attributes
            yield
        finally:
            for table, name, weight in self._places:
                table[name] = weight


class _Total(torch.autograd.Function):
    """A float32 tensor of a weight's shape, for its gradient alone. Autograd casts gradients by itself."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        if weight.element_size() >= 4:
            return weight.detach()
        return weight.new_empty((), dtype=torch.float32).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:  # type: ignore[override]
        return gradient


class _Share(torch.autograd.Function):
    """The weight, with its gradient going to the total."""

    @staticmethod
    def forward(ctx: Any, total: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:  # type: ignore[override]
        return gradient, None
