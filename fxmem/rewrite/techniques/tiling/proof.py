"""Prove from its operations that one kind of call acts on each token alone.

The call is captured on a prime number of tokens, which are followed as samples are. At its own length and
at those of its tiles it must then run the same operations, with the same numbers and shapes in proportion.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from fxmem._torch import dispatch
from fxmem._torch import rewrite as private
from fxmem._torch.operators import gradient_types
from fxmem.analysis.samples.owners import Mixed, Owned, Shared, Total
from fxmem.analysis.samples.proof import prime_beside
from fxmem.analysis.samples.statistics import Statistics
from fxmem.analysis.samples.tracker import SampleTracker
from fxmem.capture import CaptureContext, capture_context
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.tensors.op_schema import operator_of
from fxmem.capture.tensors.standin import StandIn
from fxmem.devices.catalogue import Card
from fxmem.errors import FxmemError
from fxmem.rewrite.state.arg_spec import is_constant, leaves, map_leaves, tensors_in
from fxmem.rewrite.state.effects import EffectWatch, without_output
from fxmem.rewrite.state.region_state import RegionState
from fxmem.rewrite.state.rng import Draws, global_sources
from fxmem.rewrite.techniques.tiling.forms import Form, NotTiled, settings_of, state_of
from fxmem.rewrite.techniques.tiling.masks import DROPOUTS
from fxmem.step import Step, StepOptions

aten = torch.ops.aten
_FEWEST, _MOST = 23, 256  # tokens to follow
_READS = "it reads a tensor's value"
_HOOKS = ("register_hook", "retain_grad", "grad_fn")
# The arguments that an operation adds to a sum, or sets beside it. Each tile would bring them in again.
_TERMS = {
    **dict.fromkeys(("add", "sub", "rsub", "maximum"), ("self", "other")),
    **dict.fromkeys(("cat", "stack"), ("tensors",)),
    **dict.fromkeys(("clamp", "clamp_min"), ("min", "max")),
    **dict.fromkeys(("addmm", "addmv", "addr", "addbmm", "baddbmm"), ("self",)),
}


class Proof(NamedTuple):
    """What the whole call does."""

    draws: bool  # dropout masks
    saved_bytes: int  # for backward, beside its arguments and weights
    made_bytes: int
    result_bytes: int


def prove(
    module: nn.Module, form: Form, tiles: Sequence[int], card: Card | None, dtype: torch.dtype | None = None
) -> Proof:
    """Return the proof for tiles of these lengths, or raise NotTiled. The module stays as it is."""
    twin = object.__new__(type(module))  # without its own hooks and its wrappers
    vars(twin).update({**vars(module), **{key: {} for key in private.CALL_HOOKS}})
    vars(twin).pop("forward", None)
    shapes = [tuple(tensor.shape) for tensor in (*module.parameters(), *module.buffers())]
    shapes += [shape[: form.dim] + shape[form.dim + 1 :] for shape, _, _ in form.tensors]
    prime = prime_beside(
        max(min(tiles[0], _MOST), _FEWEST), {size for shape in shapes for size in shape} - {0}
    )
    lengths = [prime, *set(tiles), form.length]
    given = [
        [
            torch.empty(*shape[: form.dim], n, *shape[form.dim + 1 :], dtype=kind, device="meta")
            for shape, kind, _ in form.tensors
        ]
        for n in lengths
    ]
    step = Step(twin, given, StepOptions(dtype=dtype), card, keeps_mode=True)
    caches = RegionState(*state_of(module), copy_small=False).rolled_back()  # or they would keep stand-ins
    try:
        with caches, capture_context(step) as run, without_output(), _autocast(form, card):
            tracker = SampleTracker(run.recorder, prime, None, False, Statistics())
            first, *others = (
                _Run(run, form, tensors, None if index else tracker)
                for index, tensors in enumerate(run.loop.example_input)
            )
            if not all(other.repeats(first) for other in others):
                raise NotTiled("what it runs depends on the number of tokens, or on an earlier call")
            return others[-1].proof
    except FxmemError as error:
        cause = error.__cause__
        raise cause if isinstance(cause, NotTiled) else NotTiled(f"a slice fails ({error})") from None


def _autocast(form: Form, card: Card | None) -> Any:
    if form.autocast is None:
        return contextlib.nullcontext()
    return torch.autocast("cuda" if card else "cpu", form.autocast, cache_enabled=False)


def _refuse(reason: str, *_: Any) -> NoReturn:
    raise NotTiled(reason)


class _NoTensorHooks(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
        if getattr(named, "__name__", "") in _HOOKS:
            raise NotTiled("it hooks a gradient")
        return func(*args, **(kwargs or {}))


class _Run(private.DispatchMode):
    """One call, written down. With a tracker, its tokens are followed."""

    def __init__(
        self, run: CaptureContext, form: Form, given: list[torch.Tensor], tracker: SampleTracker | None
    ) -> None:
        super().__init__()
        self._run, self._form, self._tracker = run, form, tracker
        self.length = given[0].shape[form.dim]
        self.lines: list[Any] = []
        self.sizes: list[int] = []
        self._draws = self._is_backward = False
        tensors = [
            tensor.to(dtype).requires_grad_(wanted)
            for tensor, (_, dtype, wanted) in zip(given, form.tensors, strict=True)
        ]
        self._tensors = list(tensors)  # alive, so that their ids stay theirs
        self._numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        self._own(tensors)
        start, saved = len(run.operations), set()

        def pack(tensor: torch.Tensor) -> torch.Tensor:
            saved.add(run.storage_of(tensor))
            return tensor

        self._made = lambda: {storage for op in run.operations[start:] for storage in op.allocates}
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            result = self._forward(tensors)
        made, results = self._made(), tensors_in(result)
        self.lines.append(map_leaves(self._written, result))
        if not results or not all(torch.is_tensor(leaf) or is_constant(leaf) for leaf in leaves(result)):
            raise NotTiled("it returns other things than tensors")
        storages = set(map(run.storage_of, results))
        if len(storages & made) < len(results) or not all(tensor.is_contiguous() for tensor in results):
            raise NotTiled("it returns a view")
        for tensor in results:
            if tensor.shape[: form.dim + 1] != tensors[0].shape[: form.dim + 1]:
                raise NotTiled("it returns a tensor that has not one entry for each token")
            self._require_apart(tensor)
        sizes = (sum(storage.nbytes for storage in each) for each in (saved & made, made, storages))
        self.proof = Proof(self._draws, *sizes)
        for node in _custom_nodes(tensor.grad_fn for tensor in results):
            self._backward(node)

    def repeats(self, first: _Run) -> bool:
        prime = first.length
        expected = [size if size % prime else size // prime * self.length for size in first.sizes]
        return self.lines == first.lines and self.sizes == expected

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        unread = for_this_thread(StandIn, "_contents", functools.partial(_refuse, _READS))
        with self._tracker or contextlib.nullcontext(), self, unread:
            yield

    def _forward(self, tensors: list[torch.Tensor]) -> Any:
        module, effects = self._run.loop.model, EffectWatch()
        args, kwargs = self._form.arguments(tensors)
        state = RegionState(*state_of(module), copy_small=False)
        draws = Draws([*global_sources((), beyond_torch=True)[1:], *state.generators])
        before = _without_flags(settings_of(module))
        with self._watched(), _NoTensorHooks():
            result = effects.run(module.forward, *args, **kwargs)
        if effects.effect or draws.moved():
            raise NotTiled(f"it calls {effects.effect or 'a random generator'}")
        # A quantized layer notes its dtype in its first call.
        if state.changed() and (self._tracker is None or _without_flags(settings_of(module)) != before):
            raise NotTiled("it changes its state")
        return result

    def _backward(self, node: Any) -> None:
        """Autograd's own nodes differentiate what forward did. An `autograd.Function` may do anything."""
        like, self._is_backward = self._tensors[0], True
        gradients = [like.new_empty(shape, dtype=dtype) for shape, dtype in gradient_types(node)]
        self._own(gradients)
        self._tensors += gradients
        self._numbers.update({id(each): -1 - index for index, each in enumerate(gradients)})
        with self._watched(), torch.no_grad():
            results = node.apply(*gradients)
        self.lines.append(map_leaves(self._written, results))
        for tensor in tensors_in(results) if self._tracker else ():
            state = self._tracker.state_of(tensor)  # type: ignore[union-attr]
            is_sum = isinstance(state, Total) and state.degree == 1 and not state.is_divided
            if not is_sum or self._has_tokens(tensor):
                self._require_apart(tensor, may_be_summed=True)

    def _has_tokens(self, tensor: torch.Tensor) -> bool:
        return any(size and not size % self.length for size in tensor.shape)

    def _by_token(self, tensor: torch.Tensor, may_be_summed: bool = False) -> torch.Tensor:
        # A bias's gradient may be summed over the sequences alone, which leaves the rest to autograd.
        sequences = 1 if tensor.shape[:1] == (self.length,) and may_be_summed else self._form.sequences
        if not self._has_tokens(tensor) or tensor.numel() % (sequences * self.length):
            raise NotTiled("it makes a tensor that its tokens share")
        return tensor.view(sequences, self.length, -1)

    def _own(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors if self._tracker else ():
            self._tracker.assign(self._by_token(tensor), Owned(1, 1, self._tracker.everyone))  # type: ignore[union-attr]

    def _require_apart(self, tensor: torch.Tensor, may_be_summed: bool = False) -> None:
        if (tracker := self._tracker) is None:
            return
        state = tracker.state_of(tensor)
        if isinstance(state, Owned):
            state = tracker.state_of(self._by_token(tensor, may_be_summed))
        if tracker.batch_norms or state != Owned(1, 1, tracker.everyone):
            cause = state.cause.replace("sample", "token") if isinstance(state, Mixed) else ""
            raise NotTiled(cause or "it mixes tokens")

    def _is_total(self, term: Any) -> bool:
        assert self._tracker is not None
        return term is None or (torch.is_tensor(term) and isinstance(self._tracker.state_of(term), Total))

    def _follow_mask(self, op: Any, tensor: torch.Tensor) -> None:
        """A tile's part of a mask is eager's only if the tokens lie one after another."""
        if not tensor.is_contiguous():
            raise NotTiled("it applies dropout to a transposed tensor")
        self._by_token(tensor)
        if op is aten.native_dropout.default:  # the CPU's mask is followed into its product
            self._require_apart(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, operator_of(op)
        if op is aten._local_scalar_dense.default:
            raise NotTiled(_READS)
        if any(self._run.storage_of(t) not in self._made() for t in operator.written_tensors(args, kwargs)):
            raise NotTiled("it writes to its input, a weight or a buffer")
        if torch.Tag.nondeterministic_seeded in op.tags:
            if op not in DROPOUTS or kwargs.get("generator") is not None:
                raise NotTiled(f"it draws random numbers in `{operator.name}`")
            self._draws = True
            if self._tracker:
                self._follow_mask(op, args[0])
        names = [argument.name for argument in dispatch.schema(op).arguments]
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        for name in ("size", "shape", *["end"] * (operator.name == "arange")):  # the result's shape has them
            given.pop(name, None)
        terms = _TERMS.get(operator.name.rstrip("_"), ()) if self._tracker and self._is_backward else ()
        has_a_constant = not all(map(self._is_total, leaves([given.get(name) for name in terms])))
        result = op(*args, **kwargs)
        if has_a_constant and self._is_total(result):
            raise NotTiled("its backward adds to a gradient, or bounds it, once for all tokens")
        if self._tracker and op is aten.bernoulli_.float:
            self._own([result])
        if op is aten.lift_fresh.default:
            with dispatch.untraced():
                given = {"self": self._run.recorder.guesser.read(result._fxmem).tolist()}
        self.lines.append((op, map_leaves(self._written, given)))
        for tensor in tensors_in(result):
            self._numbers[id(tensor)] = len(self._tensors)
            self._tensors.append(tensor)
            self.sizes += tensor.shape
            if self._tracker and tensor.numel() and not tensor.numel() % self.length**2:
                raise NotTiled("it makes a tensor with an entry for each pair of tokens")
        if (
            self._tracker
            and not operator.ignores_values
            and not all(map(self._has_tokens, tensors_in(result)))
        ):
            positions = (self._tracker.state_of(t) for t in tensors_in(given) if self._has_tokens(t))
            if any(isinstance(state, Shared) for state in positions):
                raise NotTiled("it computes with the number of tokens")
        return result

    def _written(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf)
        if id(leaf) in self._numbers:
            return self._numbers[id(leaf)]
        return self._run.storage_of(leaf), leaf.shape, leaf.stride(), leaf.storage_offset()


def _without_flags(summary: Any) -> Any:
    if isinstance(summary, tuple):
        return tuple(map(_without_flags, summary))
    return None if isinstance(summary, (bool, torch.dtype)) else summary


def _custom_nodes(roots: Iterable[Any]) -> list[Any]:
    nodes = list(dict.fromkeys(filter(None, roots)))
    for node in nodes:
        nodes += dict.fromkeys(
            each for each, _ in node.next_functions if each is not None and each not in nodes
        )
    return [node for node in nodes if isinstance(node, BackwardCFunction)]
