"""Capture the forward and the loss on two batches, and say what stands against cutting them up."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from fxmem._utils.pytree import named_tensors, taking_gradients
from fxmem.analysis.logits import whole_logits
from fxmem.analysis.samples.backwards import OwnBackwards, own_hooks
from fxmem.analysis.samples.calls import CallTracker, cut_of, methods_of
from fxmem.analysis.samples.cut import Cut, intercepted
from fxmem.analysis.samples.owners import Mixed, Owned, State, Total
from fxmem.analysis.samples.statistics import LongerStep, Statistics
from fxmem.analysis.samples.tracker import FROM_BATCH, Numbers, SampleTracker
from fxmem.capture import Guesser, capture_context, past_checks
from fxmem.capture.batch import Batch
from fxmem.capture.loss_reduction import RECURRENT, LossWatcher, Term
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.tensors.op_schema import tensors_in
from fxmem.capture.tensors.standin import StandIn
from fxmem.capture.train_loop import Loop
from fxmem.errors import CaptureError, InputError
from fxmem.parallel import DDP
from fxmem.step import Step

_Found = TypeVar("_Found")
_ADVANCES = "changes with each micro-batch, and the next one reads it"
_CACHING = (
    "The step mixes samples, so fxmem.accumulate caches the outputs and runs each forward twice, for about a "
    "third more FLOPs."
)
_FEWEST = 23  # smaller primes are the sides of common feature maps
_MOST = 128  # a loop over the samples takes long to capture
_MOST_ELEMENTS = 2**24  # and indices into a large batch take long to follow


@dataclass(frozen=True)
class Verdict:
    """The strings are sentences about the step, or empty."""

    mixing: str = ""  # why no weights for the micro-batches give the whole batch's gradient
    batch_norm: str = ""  # the same, of BatchNorm alone
    weighting: str = ""  # why the weights cannot be read from the loss
    cut: Cut | None = None  # where gradient caching gives the gradient of a step that mixes samples

    @property
    def is_refused(self) -> bool:
        return bool(self.mixing and self.cut is None)

    @property
    def warning(self) -> str:
        """What an offer of micro-batches has to say, or why there is none."""
        if self.is_refused:
            return f"Micro-batches would not give the whole batch's gradient: {self.mixing}"
        batch_norm = (
            f"Micro-batches may not give the whole batch's gradient: {self.batch_norm} "
            'fxmem.accumulate refuses them without per_micro_batch="batch_norm".'
        )
        return " ".join([_CACHING] * bool(self.cut) + [batch_norm] * bool(self.batch_norm))


def loss_of(output: Any, function: Callable[..., Any] | None, target: Any) -> torch.Tensor:
    if function is not None:
        value = function(output) if target is None else function(output, target)
    else:
        value = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        cause = "loss= must return" if function else "With no loss=, the output or its `loss` must be"
        raise InputError(f"{cause} a tensor with one element.")
    if not value.requires_grad:
        raise InputError("The loss does not depend on any trainable parameter.")
    return value


@whole_logits()
def check_samples(step: Step, batch: Batch, size: int, *, as_it_is: bool = False) -> Verdict:
    """Judge a step on `size` samples like those of `batch`. `as_it_is` keeps modules in eval mode there."""
    proof = _Proof(step, batch, size, as_it_is)
    verdict = proof.verdict()
    if not verdict.mixing or (step.options.parallel and not isinstance(step.options.parallel, DDP)):
        return verdict
    try:
        cut, norms = proof.cut()
    except CaptureError:
        return verdict
    return Verdict(verdict.mixing, _batch_norm(norms), cut=cut)


class _Proof:
    def __init__(self, step: Step, batch: Batch, size: int, as_it_is: bool) -> None:
        model, sample = step.model, named_tensors(batch.part(0, 1)).values()
        most = min(size, _MOST, _MOST_ELEMENTS // max(1, sum(tensor.numel() for tensor in sample)))
        tensors = [*model.parameters(), *model.buffers(), *sample]
        taken = {length + step for tensor in tensors for length in tensor.shape for step in (-1, 0, 1)} - {0}
        first = prime_beside(_FEWEST, taken)
        self._step, self._batch, self._counts = (
            step,
            batch,
            (first, prime_beside(max(first + 1, most), taken)),
        )
        self._modes = [(module, module.training) for module in model.modules()] if as_it_is else []

    def verdict(self) -> Verdict:
        numbers: Numbers | None = None
        for count in self._counts:
            try:
                verdict, tracker = self._run(_judge, self._batch, count, numbers)
            except CaptureError as error:
                return Verdict(f"The step could not be analysed on a batch of {count}: {error}")
            if verdict.mixing:
                return verdict
            read, is_first, numbers = tracker.statistics, numbers is None, tracker.numbers
            if is_first and read.lines and self._is_steered(_judge, tracker):
                lines = " or ".join(dict.fromkeys(read.lines))
                return Verdict(
                    f"What runs depends on a statistic of the whole batch that is read at {lines}."
                )
        alone = (each for each in self._alone(_judge, tracker) if FROM_BATCH in each.mixing)
        return next(alone, verdict)

    def cut(self) -> tuple[Cut | None, list[str]]:
        """Return the cut, and the BatchNorms that take statistics of the batch."""
        first, tracker = self._run(_watch_calls, self._batch, self._counts[0], None)
        readers = [call for call in first.all if call.is_apart and call.reads_statistic]
        if readers and self._is_steered(_watch_calls, first):
            for call in readers:
                call.is_apart = False
        if cut_of([first]) is None:
            return None, []
        second, tracker = self._run(_watch_calls, self._batch, self._counts[1], tracker.numbers)
        cut = cut_of([first, second, *self._alone(_watch_calls, tracker)])
        # Graphs differ in size and number their own nodes, so only a row for each graph can be joined.
        if cut and self._batch.graphs and not (cut.whole_model and first.has_one_row_each(cut.whole_model)):
            return None, []
        return cut, tracker.batch_norms

    def _is_steered(self, judge: Callable[..., Any], usual: Any) -> bool:
        """Does what runs depend on the statistics that were read in the run of the tracker `usual`?"""
        operations, lines = usual.statistics.operations, dict.fromkeys(usual.statistics.lines)

        def differs(sign: int, line: str | None) -> bool:
            try:
                moved = Statistics(sign, len(operations), line)
                _, tracker = self._run(judge, self._batch, self._counts[0], None, moved)
                if not (isinstance(tracker, CallTracker) and tracker.has_other_rows(usual)):
                    return tracker.statistics.operations != operations
            except LongerStep:
                return True
            except (CaptureError, InputError):
                pass
            # A value is checked, or must agree with a shape. That must not hide what another one does.
            return line is None and len(lines) > 1 and any(differs(sign, each) for each in lines)

        return differs(-1, None) or differs(1, None)

    def _alone(self, judge: Callable[..., _Found], last: SampleTracker) -> Iterator[_Found]:
        """Both batches had the same largest label, say. One sample alone brings no new number."""
        batch, count = self._batch, self._counts[1]
        for index in sorted({0, batch.size // 2, batch.size - 1}) if last.has_read_integers else ():
            with contextlib.suppress(CaptureError, InputError):
                same = Batch(*batch.resized(count, in_order=True), batch.dim)
                at = -(-index * count // batch.size) % count
                yield self._run(judge, Batch(*same.part(at, at + 1), batch.dim), count, last.numbers)[0]

    def _run(
        self,
        judge: Callable[..., _Found],
        samples: Batch,
        count: int,
        earlier: Numbers | None,
        moved: Statistics | None = None,
    ) -> tuple[_Found, SampleTracker]:
        inputs, target = samples.resized(count, in_order=True)
        resized = self._step.replace(example_input=inputs, target=target, parallel=None)
        owners = Batch(inputs, target, samples.dim).owners()
        hooks = [(name, hook) for name, p in resized.model.named_parameters() for hook in own_hooks(p)]

        def attempt(guesser: Guesser) -> tuple[_Found, SampleTracker]:
            with capture_context(resized, guesser, hooks) as run:
                for name, hook in hooks:  # stand-ins come without them
                    if (weight := resized.model.get_parameter(name)).requires_grad:
                        weight.register_hook(hook)
                for module, mode in self._modes:
                    module.training = mode
                for module in resized.model.modules():
                    if isinstance(module, nn.SyncBatchNorm):  # no other rank takes part
                        vars(module)["forward"] = functools.partial(nn.BatchNorm2d.forward, module)
                statistics = (
                    Statistics(moved.sign, moved.most_operations, moved.line) if moved else Statistics()
                )
                kind = CallTracker if judge is _watch_calls else SampleTracker
                tracker = kind(run.recorder, count, earlier, self._batch.has_lists, statistics)
                loop = run.loop
                tensors = named_tensors(loop.example_input, "inputs") | named_tensors(loop.target, "target")
                for name, (dim, number) in owners.items():
                    rows = Owned(None, 1, (number,)) if dim is None else Owned(dim, number, tracker.everyone)
                    tracker.assign(tensors[name], rows)
                with for_this_thread(StandIn, "_contents", tracker.contents):
                    return judge(loop, tracker, tensors, earlier is not None), tracker

        return past_checks(attempt, resized)


def check_step(step: Step, dim: int = 0) -> Verdict:
    """Judge the built-in loop's step, which with no loss may take the sum of the outputs."""

    def own_or_sum(output: Any) -> torch.Tensor:
        try:
            return loss_of(output, None, None)
        except InputError:
            return torch.stack([tensor.sum().real for tensor in taking_gradients(output)]).sum()

    if step.options.loss is None:
        step = step.replace(loss=own_or_sum, target=None)
    try:
        batch = Batch(step.example_input, step.options.target, dim)
        return check_samples(step, batch, batch.size)
    except InputError as error:
        return Verdict(str(error))


def prime_beside(least: int, taken: set[int]) -> int:
    primes = (n for n in itertools.count(least) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return next(prime for prime in primes if all(length % prime for length in taken))


def _watch_calls(loop: Loop, tracker: CallTracker, *_: Any) -> CallTracker:
    model, function = loop.model, loop.options.loss
    tracker.note_state(item for _, item in _kept(model, None))
    backwards = OwnBackwards(tracker)
    with tracker, backwards, torch.enable_grad(), loop.autocast(), _Watcher(tracker, {}):
        with intercepted(model, methods_of(model), tracker.around):
            loss = loss_of(loop.forward(), function, loop.target)
        tracker.finish([loss, *(t for _, item in _kept(model, function) for t in tensors_in(item))])
    tracker.keep_whole(lambda: [tensor for _, tensors in backwards.faults(loss) for tensor in tensors])
    return tracker


def _batch_norm(norms: list[str]) -> str:
    return f"{norms[0]} takes statistics of the whole batch." if norms else ""


def _judge(
    loop: Loop, tracker: SampleTracker, tensors: dict[str, torch.Tensor], has_earlier: bool
) -> Verdict:
    backwards = OwnBackwards(tracker)

    def evaluate() -> tuple[torch.Tensor, _Watcher]:
        tracker.written.clear()
        with tracker, backwards, torch.enable_grad(), loop.autocast(), _Watcher(tracker, tensors) as watcher:
            return loss_of(loop.forward(), loop.options.loss, loop.target), watcher

    def changed() -> list[tuple[str, torch.Tensor]]:
        kept = ((name, t) for name, item in _kept(loop.model, loop.options.loss) for t in tensors_in(item))
        others = ((name, t) for name, t in kept if not any(t is each for each in tensors.values()))
        others = (pair for pair in others if not pair[0].endswith(".num_batches_tracked"))  # saves a call
        return [(name, t) for name, t in others if tracker.depends_on_samples(t) or tracker.was_written(t)]

    def counters() -> set[tuple[str, Any]]:
        return {pair for pair in _kept(loop.model, loop.options.loss) if type(pair[1]) in (int, float)}

    before = counters()
    loss, watcher = evaluate()
    advanced = sorted(counters() - before)
    # What a counter makes of the next call must stay out of the numbers that the second batch is held to.
    turns = () if advanced and not has_earlier else (True, False)
    # Does the next micro-batch read what this one left? A cache, which only the first one fills, may be read.
    for is_first in turns:
        kept = [(name, t) for name, t in changed() if is_first or not tracker.depends_on_samples(t)]
        if isinstance(tracker.state_of(loss), Mixed) or not (kept or (advanced and is_first)):
            break
        for name, tensor in kept:
            if tracker.depends_on_samples(tensor):
                tracker.assign(tensor, Mixed(f"{name} carries samples from one micro-batch to the next"))
            elif not is_first:
                tracker.assign(tensor, Mixed(f"{name} {_ADVANCES}"))
        loss, watcher = evaluate()
        if advanced and FROM_BATCH in getattr(tracker.state_of(loss), "cause", ""):
            return Verdict(f"{advanced[0][0]} {_ADVANCES}.")
    tracker.note("loss", [loss])
    state = tracker.state_of(loss)
    if isinstance(state, Mixed):
        return Verdict(f"{state.cause}.")
    if isinstance(state, (Owned, Total)) and len(state.ids) < len(tracker.everyone):
        return Verdict(
            "The loss takes some of the samples and leaves out others, by their place in the batch."
        )
    if fault := next(backwards.faults(loss), None):
        return Verdict(fault[0])
    return Verdict("", _batch_norm(tracker.batch_norms), watcher.doubt(loss, state))


def _kept(model: nn.Module, loss: Any) -> Iterator[tuple[str, Any]]:
    """Yield what modules hold beside their parameters."""
    for prefix, root in (("model", model), ("loss", loss)):
        for path, module in root.named_modules(prefix=prefix) if isinstance(root, nn.Module) else ():
            held = {k: item for k, item in vars(module).items() if k not in ("_parameters", "_buffers")}
            held.update(module.named_buffers(recurse=False))
            yield from ((f"{path}.{key}", item) for key, item in held.items())


class _Watcher(LossWatcher):
    """Holds the terms that `accumulate` will weight against what the operations do."""

    def __init__(self, tracker: SampleTracker, batch: Mapping[str, torch.Tensor]) -> None:
        super().__init__(batch)
        self._tracker = tracker

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in RECURRENT and args[0].dim() == 2:
            for start in tensors_in(args[2]):
                self._tracker.order_like(start, args[0])
        return super().__torch_function__(func, types, args, kwargs)

    def note(self, term: Term, result: torch.Tensor, args: Any) -> None:
        """A loss function may divide by a count, where the term knows that count."""
        tracker = self._tracker
        state, given = tracker.state_of(result), [tracker.state_of(t) for t in args if type(t) is StandIn]

        def is_plain(each: State) -> bool:
            if isinstance(each, Owned) and each.is_selected and term.divisor is None:
                is_counted = term.labels is not None and each.ids == tracker.everyone
                return (term.is_sum or is_counted) and not each.is_divided
            if isinstance(each, Total):
                return term.divisor is not None and each.degree == 1 and not each.is_divided
            return not (isinstance(each, Owned) and each.is_divided)

        if isinstance(state, Total) and all(map(is_plain, given)):
            tracker.assign(result, dataclasses.replace(state, degree=int(term.is_sum), is_divided=False))
        term.value = result.detach().clone()
        super().note(term, result, args)

    def doubt(self, loss: torch.Tensor, state: State) -> str:
        terms = self.terms_of(loss)
        if not terms:
            return "The loss is not a plain sum of means or sums that fxmem can see."
        if getattr(state, "is_divided", False):
            return "What the loss is a mean over does not follow from the batch or its labels."
        for term in terms:
            own = self._tracker.state_of(term.value)
            if isinstance(own, Owned):
                return "The loss seems to loop over the samples."
            if (own.degree if isinstance(own, Total) else 0) != term.is_sum:
                return "A term of the loss is neither a plain mean nor a plain sum over the samples."
        return ""
