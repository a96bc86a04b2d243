"""Gradient caching: the gradient of a loss that mixes samples, from one micro-batch's graph at a time.

A call that keeps samples apart runs on each micro-batch, and only its results are kept. The rest of the step
runs once on all of them. Backward then runs each micro-batch again, with its share of the results' gradient.

Source: Gao et al., 2021, arXiv:2101.06983.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fxmem._torch.autograd import hooks_of
from fxmem._torch.rewrite import uncompiled
from fxmem._utils.pytree import map_leaves, named_tensors
from fxmem.analysis.samples.cut import Cut, Method, Split, form_of, intercepted
from fxmem.errors import InputError
from fxmem.rewrite.state.kernel_flags import Settings
from fxmem.rewrite.state.region_state import RegionState

_Span = tuple[int, int]  # of samples
_DISTINCT = 2  # micro-batches before the last one: the later ones meet what the second met


class GradientCache:
    """One step on micro-batches of `sizes`. If it `is_simulated`, those that repeat another are left out."""

    def __init__(self, cut: Cut, sizes: Sequence[int], is_simulated: bool = False) -> None:
        self.size, self.is_simulated = sum(sizes), is_simulated
        self.spans = dict(enumerate(itertools.pairwise(itertools.accumulate(sizes, initial=0))))
        if is_simulated:
            self.spans = {i: span for i, span in self.spans.items() if i < _DISTINCT or i == len(sizes) - 1}
        self._cut = cut
        self._is_inside = False

    def whole_model(self, model: nn.Module, run: Callable[[int], Any]) -> Any:
        """Return the model's output for the whole batch. `run` calls it on the micro-batch of that index."""
        split = self._cut.whole_model
        assert split is not None
        return _CachedCall(self, split, model, lambda index, _: run(index), {}).forward()

    @contextlib.contextmanager
    def inside(self, model: nn.Module) -> Iterator[None]:
        """Cache the calls in a model that is given the whole batch. Backward belongs in this block too."""
        methods = [] if self._cut.whole_model else [method for method, _ in self._cut.splits]
        with intercepted(model, methods, uncompiled(lambda *call: self._call(*call))):
            yield

    def _call(
        self, method: Method, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        split = None if self._is_inside else self._cut.splits.get(form_of(method, (args, kwargs)))
        tensors = {} if split is None else named_tensors((args, kwargs))
        if split is None or any(
            tensors[name].shape[r.dim] % self.size for name, r in split.arguments.items()
        ):
            return run(*args, **kwargs)
        template = map_leaves(lambda leaf, name: _SLOT if name in tensors else leaf, (args, kwargs))

        def run_part(_: int, given: dict[str, torch.Tensor]) -> Any:
            args, kwargs = map_leaves(lambda leaf, name: given.get(name, leaf), template)
            self._is_inside = True
            try:
                return run(*args, **kwargs)
            finally:
                self._is_inside = False

        return _CachedCall(self, split, module, run_part, tensors).forward()


_SLOT = torch.empty(0)


class _CachedCall:
    def __init__(
        self,
        cache: GradientCache,
        split: Split,
        module: nn.Module,
        run: Callable[[int, dict[str, torch.Tensor]], Any],
        arguments: dict[str, torch.Tensor],
    ) -> None:
        self._cache, self._split, self._run = cache, split, run
        self._names = _first_names(arguments)
        self._arguments = {name: arguments[name] for name in self._names.values()}
        self._state = RegionState([module, *hooks_of(module.modules())])
        if self._state.obstacle is not None:
            raise InputError(f"{type(module).__name__} cannot be run a second time: {self._state.obstacle}.")
        self._draws = self._state.draws([*arguments.values(), *module.parameters()])
        self._settings = Settings.now()
        norms = (each for each in module.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm))
        self._statistics = [buffer for norm in norms for buffer in norm.buffers()]
        self._trained: list[str] = []  # the results that take a gradient

    def forward(self) -> Any:
        """Each micro-batch meets the state that the whole batch would have met, and the first advances it.

        Gradients stay on, so that the same kernels run as later, and each graph is dropped at once.
        """
        joined: dict[str, torch.Tensor] = {}
        for index, span in self._cache.spans.items():
            with self._as_before() if index else contextlib.nullcontext():
                result = self._run(index, self._given(self._arguments, span)[0])
            tensors = named_tensors(result)
            if not index:
                names = _first_names(tensors)
                template = map_leaves(lambda leaf, name: _SLOT if name in names else leaf, result)  # noqa: B023
                self._trained = [
                    name for name, t in tensors.items() if t.requires_grad and names[name] == name
                ]
            self._keep(joined, {name: tensors[name].detach() for name in names.values()}, span)
            del result, tensors
        if self._trained:
            arguments, self._arguments = self._arguments, dict.fromkeys(self._arguments, _SLOT)
            results = [joined[name] for name in self._trained]
            anchor = torch.empty(0, requires_grad=True)
            joined.update(
                zip(self._trained, _Rerun.apply(self, results, anchor, *arguments.values()), strict=True)
            )
        return map_leaves(lambda leaf, name: joined[names[name]] if name in names else leaf, template)

    @contextlib.contextmanager
    def _as_before(self) -> Iterator[None]:
        """BatchNorm's running statistics, which training does not read, take in every micro-batch."""
        with self._state.rolled_back() as fresh:
            pairs = [(own, fresh[id(own)]) for own in self._statistics if id(own) in fresh]
            for own, copy in pairs:
                copy.data.copy_(own)
            yield
        for own, copy in pairs:
            own.data.copy_(copy)

    def _given(
        self, arguments: dict[str, torch.Tensor], span: _Span
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return a micro-batch's tensors by all their names, and those of them that take a gradient."""
        parts = {}
        for name, whole in arguments.items():
            part = whole.detach()
            if rows := self._split.arguments.get(name):
                part = rows.part(part, self._cache.size, *span).flatten(rows.dim, rows.dim + 1)
                part = part.contiguous() if whole.is_contiguous() else part
            parts[name] = part.requires_grad_(whole.requires_grad)
        trained = {name: part for name, part in parts.items() if part.requires_grad}
        return {name: parts[first] for name, first in self._names.items()}, trained

    def _keep(self, joined: dict[str, torch.Tensor], results: dict[str, torch.Tensor], span: _Span) -> None:
        size, count = self._cache.size, span[1] - span[0]
        for name, part in results.items():
            if (rows := self._split.results.get(name)) is None:
                first = joined.setdefault(name, part.clone())
                if not self._cache.is_simulated and not torch.equal(first, part):
                    raise InputError(
                        f"The result{name} has no samples, yet it differs between micro-batches."
                    )
                continue
            shape = list(part.shape)
            shape[rows.dim] = shape[rows.dim] * size // count
            if name in self._split.unread:
                joined.setdefault(name, part.new_full((), torch.nan).expand(shape).detach())
                continue
            if name not in joined:
                joined[name] = part.new_empty(shape)
            if list(joined[name].shape) != shape:
                raise InputError(
                    f"The micro-batches' results{name} differ in shape, so they cannot be joined: "
                    "pad them to one length."
                )
            place = rows.part(joined[name], size, *span)
            place.copy_(part.reshape(place.shape))

    def backward(self, arguments: Sequence[torch.Tensor], gradients: Sequence[Any]) -> list[Any]:
        """Add to the parameters' gradients, and return those of the arguments."""
        if torch.is_grad_enabled():
            raise InputError("Gradient caching has no second derivatives: leave create_graph=True out.")
        wholes = dict(zip(self._arguments, arguments, strict=True))
        arrived = {
            name: each for name, each in zip(self._trained, gradients, strict=True) if each is not None
        }
        if unread := self._split.unread.intersection(arrived):
            raise InputError(f"The loss takes the result{min(unread)}, which it did not when it was checked.")
        found: dict[str, torch.Tensor] = {}
        draws, present = self._draws, self._draws.now()
        try:
            for index, span in self._cache.spans.items() if arrived else ():
                given, trained = self._given(wholes, span)
                with self._state.rolled_back():
                    draws.rewind()
                    with self._settings.applied():
                        results = named_tensors(self._run(index, given))
                    draws = draws.now()
                    results = {name: results[name] for name in arrived}
                    self._backward_of(results, arrived, span)
                for name, part in trained.items():
                    if part.grad is not None:
                        self._add(found, name, wholes[name], part.grad, span)
                del given, trained, results
        finally:
            present.rewind()
        return [found.get(name) for name in wholes]

    def _backward_of(self, results: dict[str, Any], arrived: dict[str, torch.Tensor], span: _Span) -> None:
        """A result that all samples share, such as a logit scale, takes its gradient once."""
        outputs, shares = [], []
        for name, result in results.items():
            rows, whole = self._split.results.get(name), arrived[name]
            if result.requires_grad and (rows or not span[0]):
                outputs.append(result)
                shares.append(
                    rows.part(whole, self._cache.size, *span).reshape(result.shape) if rows else whole
                )
        if outputs:
            torch.autograd.backward(outputs, shares)

    def _add(
        self, found: dict[str, Any], name: str, like: torch.Tensor, part: torch.Tensor, span: _Span
    ) -> None:
        if name not in found:
            found[name] = torch.zeros_like(like)
        rows = self._split.arguments.get(name)
        place = rows.part(found[name], self._cache.size, *span) if rows else found[name]
        place.add_(part.reshape(place.shape))


class _Rerun(torch.autograd.Function):
    """Ties cached results to the call's arguments. `anchor` stands for its parameters."""

    @staticmethod
    def forward(
        ctx: Any, call: _CachedCall, results: list[torch.Tensor], anchor: Any, *arguments: Any
    ) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arguments)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, None, None, *ctx.call.backward(ctx.saved_tensors, gradients)


def _first_names(tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    """A tensor that occurs twice stays one tensor."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}
