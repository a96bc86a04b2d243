"""The weight of each micro-batch's loss in the whole batch's."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from fxmem._utils.pytree import named_tensors
from fxmem.capture.batch_counts import Formula
from fxmem.capture.graph_batch import graphs_in
from fxmem.capture.loss_reduction import LossWatcher, Term
from fxmem.errors import InputError

Part = tuple[Any, Any]  # a micro-batch's input and target
SAY_HOW = (
    'Say what the loss is a mean over: mean_over="samples", mean_over=lambda inputs, target: (how many '
    'tokens count), or mean_over="nothing" for a sum.'
)
_INCOMPLETE = "The gradients so far are not the batch's: zero them."
_UNKNOWN_COUNT = "What the loss is a mean over does not follow from the batch or its labels"


def tensors_by_name(part: Part) -> dict[str, torch.Tensor]:
    return named_tensors(part[1], "target") | named_tensors(part[0], "inputs")


class Ranks:
    """The processes whose gradients DistributedDataParallel or `fully_shard` averages with this one's."""

    def __init__(self, model: nn.Module, device: torch.device, count: int) -> None:
        self._device, self._no_sync = device, getattr(model, "no_sync", None)
        self.groups: list[Any] = []
        if not (dist.is_available() and dist.is_initialized()):
            return
        mesh = next((p.device_mesh for p in model.parameters() if hasattr(p, "device_mesh")), None)
        if mesh is None and self._no_sync is not None:
            self.groups = [getattr(model, "process_group", None)]
        elif mesh is not None:
            self.groups = mesh.get_all_groups()
        if mesh is not None or hasattr(model, "sharding_strategy"):
            self._no_sync = None  # it would hold every gradient whole
            mean, square = self.mean([count, count**2])
            if not math.isclose(square, mean**2, rel_tol=1e-9):
                raise InputError("A sharded model needs the same number of micro-batches on every rank.")

    @property
    def count(self) -> int:
        return math.prod(dist.get_world_size(group) for group in self.groups)

    def mean(self, values: Sequence[float]) -> list[float]:
        if not self.groups:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self._device)
        for group in self.groups:
            dist.all_reduce(tensor, group=group)
            tensor /= dist.get_world_size(group)
        return tensor.tolist()

    def syncing(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if is_last or self._no_sync is None else self._no_sync()


def _widened(value: torch.Tensor) -> torch.Tensor:
    return value.detach().reshape(()).to(torch.promote_types(value.dtype, torch.float32))


class Declared:
    """Weights each micro-batch's loss as `mean_over` says."""

    def __init__(self, parts: list[Part], sizes: list[int], mean_over: Any, ranks: Ranks) -> None:
        self.order = range(len(parts))
        self._losses: list[torch.Tensor] = []
        if mean_over == "nothing":
            self._shares = [1.0] * len(parts)
            return
        counts = sizes if mean_over == "samples" else [_as_count(mean_over(*part)) for part in parts]
        (total,) = ranks.mean([sum(counts)])
        self._shares = [count and count / total for count in counts]

    def weighted(self, index: int, loss: torch.Tensor, watcher: LossWatcher) -> torch.Tensor:
        share = self._shares[index]
        self._losses.append(_widened(loss) * share if share else torch.zeros_like(_widened(loss)))
        if not share:
            # A mean over nothing has gradients of 0/0. Backward still runs, since other ranks wait for it.
            _without_gradients(loss)
        return loss * share

    def total(self) -> torch.Tensor:
        return torch.stack(self._losses).sum()


def _as_count(count: Any) -> float:
    count = count.item() if isinstance(count, torch.Tensor) and count.numel() == 1 else count
    if not isinstance(count, numbers.Real) or not 0 <= float(count) < math.inf:
        raise InputError(f"mean_over= must return a number, 0 or more, not {count!r}.")
    return float(count)


def _zeros(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    return tuple(None if each is None else torch.zeros_like(each) for each in gradients)


def _without_gradients(loss: torch.Tensor) -> None:
    """Make every node of the loss's graph hand on zeros, whatever it divides by."""
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and not hasattr(node, "variable"):
            seen.add(node)
            waiting += [below for below, _ in node.next_functions]
            if type(node).__name__.startswith(("Div", "Mul", "NllLoss")):
                node.register_hook(_zeros)


class Observed:
    """Weights each term of the loss by its own count, known ahead from the batch and checked as it comes."""

    def __init__(self, parts: list[Part], sizes: list[int], ranks: Ranks) -> None:
        self._sizes, self._ranks = sizes, ranks
        self._tensors = [tensors_by_name(part) for part in parts]
        self._has_graphs = bool(graphs_in(parts[0]))
        self._labels = [_labels_in(tensors) for tensors in self._tensors]
        # Labels that are all ignored do not show whether the model shifts them, so such a part does not lead.
        lead = next((index for index, labels in enumerate(self._labels) if _vary(labels)), 0)
        self.order = [lead, *(index for index in range(len(parts)) if index != lead)]
        self._counts: list[list[float]] = []  # of each term in each micro-batch
        self._totals: list[float] = []
        self._elements: list[float] = []  # of each term in the leading micro-batch
        self._samples = 0.0
        self._turns: list[_Turn] = []

    def weighted(self, index: int, loss: torch.Tensor, watcher: LossWatcher) -> torch.Tensor:
        terms = watcher.terms_of(loss)
        if not terms or (self._turns and len(terms) != len(self._counts)):
            raise self._refusal("The loss is not a plain sum of means or sums that fxmem can see")
        if not self._turns:
            self._counts = [self._expected(term, index) for term in terms]
            self._elements = [term.elements or 0 for term in terms]
            self._samples, *self._totals = self._ranks.mean([sum(self._sizes), *map(sum, self._counts)])
            for position, term in enumerate(terms):
                if term.divisor is not None and term.formula is not None:
                    self._totals[position] = float(term.formula.of_sums(self._sum)) / self._ranks.count
        shares = []
        for position, term in enumerate(terms):
            count = self._counts[position][index]
            if not term.is_sum and not self._agrees(term, position, index):
                raise self._refusal(_UNKNOWN_COUNT)
            if term.divisor is not None and not count:
                term.node.register_hook(_zeros)  # in place of 0/0
            shares.append(1.0 if term.is_sum else count and count / self._totals[position])
        self._turns.append(_Turn(loss, terms, shares))
        return loss

    def _expected(self, term: Term, index: int) -> list[float]:
        """Return a term's count in each micro-batch, from the labels that it was given in this one."""
        if term.divisor is not None:
            return [float(count) for count in self._each(term.formula)]
        if term.labels is None or term.is_sum:
            return [float(count) for count in self._rows(term, index)]
        seen = term.labels.flatten()
        for name, tensor in self._labels[index].items():
            for way, candidate in enumerate(_as_read(tensor, term.ignore_index)):
                if candidate.numel() == len(seen) and torch.equal(candidate.flatten().to(seen), seen):
                    if any(name not in labels for labels in self._labels):
                        continue
                    ways = (list(_as_read(labels[name], term.ignore_index)) for labels in self._labels)
                    return [term.count(each[way]) for each in ways]
        with contextlib.suppress(InputError):
            if term.formula is not None:
                return [term.count(labels) for labels in self._each(term.formula)]
        return [size * len(seen) / self._sizes[index] for size in self._sizes]

    def _rows(self, term: Term, index: int) -> list[int]:
        """Return each micro-batch's samples, or for a mean over the nodes or edges of graphs, those."""
        if self._has_graphs and term.elements and term.shape and term.shape[0] != self._sizes[index]:
            for dim, (name, tensor) in itertools.product((0, -1), self._tensors[index].items()):
                if tensor.dim() and tensor.shape[dim] == term.shape[0]:
                    return [each[name].shape[dim] for each in self._tensors]
        return self._sizes

    def _each(self, formula: Any) -> list[torch.Tensor]:
        try:
            return [formula.of(tensors) for tensors in self._tensors]
        except (RuntimeError, LookupError):  # it holds one micro-batch's own shape
            raise self._refusal(_UNKNOWN_COUNT) from None

    def _sum(self, formula: Formula) -> torch.Tensor:
        (mean,) = self._ranks.mean([sum(map(float, self._each(formula)))])
        return torch.tensor(mean * self._ranks.count, dtype=torch.float64)

    def _agrees(self, term: Term, position: int, index: int) -> bool:
        if term.divisor is not None:
            return math.isclose(float(term.divisor), self._counts[position][index], rel_tol=1e-5)
        if term.labels is not None:
            return math.isclose(term.count(term.labels), self._counts[position][index], rel_tol=1e-9)
        first, rows = self._elements[position], self._counts[position]
        # A mean over weights has the same elements each time, and any shares that add up to one suit it.
        count = term.elements
        return count is None or count == first or count * rows[self.order[0]] == first * rows[index]

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"{cause}. {SAY_HOW}" + (f" {_INCOMPLETE}" if self._turns else ""))

    def total(self) -> torch.Tensor:
        factors = torch.stack([turn.factors() for turn in self._turns])
        known = factors.isfinite().all(dim=1)  # a loss scale may overflow, and its scaler then skips the step
        if not torch.allclose(factors[known], factors[known][:1], rtol=1e-3, atol=0):
            raise self._refusal("The loss scales one of its terms differently in each micro-batch")
        weighted, rests = zip(*(turn.losses() for turn in self._turns), strict=True)
        constant = torch.stack(rests).nanmean().nan_to_num(0.0)  # a mean over no labels is NaN
        return torch.stack(weighted).sum() + constant * sum(self._sizes) / self._samples


class _Turn:
    """One micro-batch's backward, in which each term's gradient is scaled by its share."""

    def __init__(self, loss: torch.Tensor, terms: list[Term], shares: list[float]) -> None:
        self._loss, self._shares = _widened(loss), shares
        self._values = [_widened(term.value).to(self._loss) for term in terms]
        self._arrived: dict[int | None, torch.Tensor] = {}  # the gradient of each term; None: of the loss
        loss.register_hook(lambda gradient: self._arrived.update({None: _widened(gradient)}))
        for position, term in enumerate(terms):
            term.node.register_prehook(self._scaler(position))

    def _scaler(self, position: int) -> Callable[..., Any]:
        def scale(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
            self._arrived[position] = _widened(gradients[0]).to(self._loss)
            return gradients[0] * self._shares[position], *gradients[1:]

        return scale

    def factors(self) -> torch.Tensor:
        """Return what the loss multiplies each term by."""
        if None not in self._arrived:
            raise InputError("backward= did not run the backward of the loss that it was given.")
        return torch.stack([self._arrived[at] for at in range(len(self._shares))]) / self._arrived[None]

    def losses(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return this micro-batch's part of the batch's terms, and what the loss adds to its terms."""
        terms = self.factors() * torch.stack(self._values)
        shares = terms.new_tensor(self._shares)
        return torch.where(shares == 0, 0, terms * shares).sum(), self._loss - terms.sum()


def _labels_in(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the tensors that may be labels, the likeliest first."""
    names = [name for name, t in tensors.items() if t.dtype in (torch.int64, torch.int32, torch.uint8)]
    # Labels that equal the ids in one micro-batch may ignore tokens in the next, and come later in a call.
    inputs = [name for name in reversed(names) if name.startswith("inputs")]
    ranked = [name for name in names if name not in inputs] + sorted(inputs, key=lambda n: "label" not in n)
    return {name: tensors[name] for name in ranked}


def _vary(labels: dict[str, torch.Tensor]) -> bool:
    likeliest = next(iter(labels.values()), None)
    if likeliest is None or likeliest.dim() < 2:
        return True
    later = likeliest[..., 1:].flatten()
    return bool((later != later[:1]).any())


def _as_read(labels: torch.Tensor, ignore_index: int) -> Iterator[torch.Tensor]:
    """Yield labels as losses read them: whole, or moved by one token as a causal model's are."""
    labels = labels.long()
    yield labels
    if labels.dim() > 1:
        yield labels[..., 1:]
        yield F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        yield labels[1:]  # where the sequence comes first
