"""See which means and sums a loss is made of, without changing how it is computed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fxmem.capture.batch_counts import Formula, Formulas

_CLASS_LOSSES = (F.cross_entropy, F.nll_loss)
_PER_SAMPLE = (F.ctc_loss,)  # its mean is over samples, however long they are
_WEIGHTED_MEANS = (F.mse_loss, F.l1_loss)  # these divide by the sum of their `weight`
_REDUCTIONS = {torch.mean: "mean", torch.Tensor.mean: "mean", torch.sum: "sum", torch.Tensor.sum: "sum"}
_DIVISIONS = (torch.div, torch.true_divide, torch.Tensor.div, torch.Tensor.__truediv__)
RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)

# Autograd nodes, by the start of their names, that hand a gradient on as it is; and those that scale it.
_PASSING = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "View", "Alias", "Squeeze", "Unsqueeze", "Stack")
_SCALING = ("Mul", "Div")
_ONE_TO_ONE = ("_DDPSink",)  # each output is one of the inputs


@dataclass
class Term:
    """One call that reduced a tensor to a number."""

    node: Any
    value: torch.Tensor
    is_sum: bool
    shape: torch.Size  # of what was reduced
    elements: int | None  # None: one for each sample
    labels: torch.Tensor | None = None  # class indices, if it is a mean over those that are not ignored
    ignore_index: int = -100
    class_weights: torch.Tensor | None = None
    divisor: torch.Tensor | None = None  # if it is a sum that is divided by a count of the batch
    formula: Formula | None = None  # of the labels, or of the divisor

    def count(self, labels: torch.Tensor) -> float:
        """Return what this loss divides by for these labels."""
        kept = labels != self.ignore_index
        if self.class_weights is None:
            return float(kept.sum())
        weights = self.class_weights.detach().cpu().double()
        return float(weights[labels[kept].long().cpu()].sum())


class LossWatcher(TorchFunctionMode):
    """Notes the reductions in a forward and its loss, and the sequences that layers are given."""

    def __init__(self, batch: Mapping[str, torch.Tensor] | None = None) -> None:
        super().__init__()
        self._formulas = Formulas(batch or {})
        self._terms: dict[Any, Term] = {}
        self.sequences: set[tuple[int, int]] = set()  # the length and the number of them

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        self._formulas.note(func, args, kwargs, result)
        if func in _DIVISIONS and len(args) == 2 and (formula := self._formulas.get(args[1])):
            above = self._terms.get(getattr(args[0], "grad_fn", None))
            if above is not None and above.is_sum and not result.dim():
                term = Term(result.grad_fn, result.detach().clone(), False, above.shape, None)
                self.note(replace(term, divisor=args[1], formula=formula), result, args)
        elif func in _REDUCTIONS or "reduction" in kwargs:
            is_number = isinstance(result, torch.Tensor) and not result.dim() and result.grad_fn is not None
            if is_number and args and (found := _term(func, args, kwargs, result)):
                self.note(replace(found, formula=self._formulas.get(found.labels)), result, args)
        elif func is F.multi_head_attention_forward and args[0].dim() == 3:
            self.sequences.add(tuple(args[0].shape[:2]))
        elif func in RECURRENT and args[0].dim() == 3:
            self.sequences.add(tuple(args[0].shape[:2])[:: -1 if args[-1] else 1])
        return result

    def note(self, term: Term, result: torch.Tensor, args: Any) -> None:
        self._terms[term.node] = term

    def terms_of(self, loss: torch.Tensor) -> list[Term] | None:
        """Return the terms that the loss adds up, or None if it is anything else.

        A sum that is scaled counts as something else: it may have been divided by its own count.
        """
        found = self._below(loss.grad_fn, loss.output_nr, scaled=False)
        self._terms.clear()
        return found and list({id(term): term for term in found}.values())

    def _below(self, node: Any, output: int, scaled: bool) -> list[Term] | None:
        name = type(node).__name__.partition("Backward")[0]
        inputs = [edge for edge in getattr(node, "next_functions", ()) if edge[0] is not None]
        if (term := self._terms.get(node)) is not None:
            # The mean of a few losses is a weighted sum of them.
            inner = self._all_below(inputs, scaled or not term.is_sum) if name in ("Mean", "Sum") else None
            return inner or (None if term.is_sum and scaled else [term])
        if name in _ONE_TO_ONE:
            return self._all_below([node.next_functions[output]], scaled)
        if name in _SCALING and len(inputs) == 1 and (name == "Mul" or node.next_functions[0][0] is not None):
            return self._all_below(inputs, True)
        return self._all_below(inputs, scaled) if name in _PASSING else None

    def _all_below(self, edges: list[Any], scaled: bool) -> list[Term] | None:
        terms = []
        for node, output in edges:
            if (found := self._below(node, output, scaled)) is None:
                return None
            terms += found
        return terms


def _term(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> Term | None:
    reduction = _REDUCTIONS.get(func) or kwargs["reduction"]
    is_legacy = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
    is_known = func in _REDUCTIONS or (func.__module__ == F.__name__ and "linear" not in func.__name__)
    if reduction == "none" or is_legacy or not is_known:
        return None
    if func in _WEIGHTED_MEANS and kwargs.get("weight") is not None and reduction == "mean":
        return None
    elements = None if func in _PER_SAMPLE or reduction == "batchmean" else args[0].numel()
    term = Term(result.grad_fn, result.detach().clone(), reduction == "sum", args[0].shape, elements)
    if func in _CLASS_LOSSES and not args[1].is_floating_point():
        term.labels, term.ignore_index, term.class_weights = args[1], kwargs["ignore_index"], kwargs["weight"]
    return term
