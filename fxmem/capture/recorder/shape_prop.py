"""The outputs of an operation as meta tensors, cached by the layouts of its arguments."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fxmem._torch.dispatch import storage_id, untraced
from fxmem.capture.recorder.kernel_checks import check_layouts
from fxmem.capture.tensors import sparse
from fxmem.capture.tensors.lazy_values import run_on_cpu
from fxmem.capture.tensors.op_schema import Invocation, Operator, map_arguments, map_tensors, tensors_in
from fxmem.capture.tensors.strides import META, Layout
from fxmem.devices.registry import Kernels
from fxmem.errors import CaptureError
from fxmem.graph import Scratch

# What goes to LAPACK or cuSOLVER, or iterates on matrices of its own.
_SOLVERS = re.compile(
    r"_?linalg_(?!vector_norm|cross|check_errors).*|cholesky.*|triangular_solve|geqrf|ormqr"
)
_LARGEST_TRIAL = 2**28  # bytes of zeros on which an operation with no meta kernel may be tried
_EACH_ALONE = {f"_foreach_{name}" for name in ("sqrt", "neg", "add", "sub", "mul", "div", "norm")}
_POINTWISE: dict[Any, Layout] = {}  # of the whole process
_MOST_REMEMBERED = 4096


class Outcome(NamedTuple):
    """What one call returns and allocates."""

    form: Any  # meta tensors, as the operation returns them
    tensors: tuple[
        tuple[Layout, int | None], ...
    ]  # each one, and the tensor argument whose storage it shares
    scratch: Scratch

    def filled_with(self, tensors: Sequence[torch.Tensor]) -> Any:
        if type(self.form) is torch.Tensor:
            return tensors[0]
        remaining = iter(tensors)
        return map_tensors(self.form, lambda _: next(remaining))


class Shapes:
    """Asks a device's kernels about each distinct call once."""

    def __init__(self, kernels: Kernels, warn: Callable[[str], None]) -> None:
        self.kernels = kernels
        self._outcomes: dict[Any, Outcome] = {}
        self.seen: set[str] = set()  # the distinct layouts of results so far
        self._views: dict[Any, Any] = {}
        self._warn = warn

    def of_call(self, invocation: Invocation, arguments: tuple[Any, ...]) -> Outcome:
        """Return the outcome of a call. `arguments` is equal for calls that have the same."""
        key = (invocation.operator, arguments, torch.is_grad_enabled(), *invocation.kwargs)
        outcome = self._outcomes.get(key)
        if outcome is None:
            if invocation.operator.name.startswith("_foreach_"):  # they neither reshape nor return views
                metas = [handle.meta for handle in invocation.handles]
            else:
                metas = [handle.layout.fresh() for handle in invocation.handles]
            outcome = self._outcomes[key] = self.infer(invocation, metas, key)
            self.seen.update(layout.key for layout, _ in outcome.tensors)
        return outcome

    def of_view(self, invocation: Invocation, arguments: tuple[Any, ...]) -> Any:
        """Return the layout that a view operation gives, or a sequence of them."""
        key = (invocation.operator, invocation.handles[0].layout.exact, arguments, *invocation.kwargs)
        layouts = self._views.get(key)
        if layouts is None:
            args, kwargs = _with_tensors(invocation, [handle.meta for handle in invocation.handles])
            layouts = self._views[key] = map_tensors(invocation.operator.op(*args, **kwargs), Layout)
        return layouts

    def of_data(self, real: torch.Tensor) -> Layout:
        """Return the layout of a copy of a tensor."""
        key = real.shape, real.stride(), real.dtype
        if key not in self._views:
            self._views[key] = Layout(torch.empty_like(real, device=META))
        return self._views[key]

    def infer(self, invocation: Invocation, metas: list[torch.Tensor], key: Any = None) -> Outcome:
        """Run a call with `metas` in place of its tensors. `key` is equal for calls that have the same."""
        operator = invocation.operator
        args, kwargs = _with_tensors(invocation, metas)
        kwargs.pop("pin_memory", None)
        if kwargs.get("generator") is not None:
            kwargs["generator"] = None
        if operator.takes_device:
            kwargs["device"] = META
        if kwargs.get("layout") not in (None, torch.strided):
            raise sparse.refusal(operator.op)
        with untraced():
            try:
                check_layouts(operator, args, metas)
                results = self._outputs(operator, args, kwargs, key)
            except RuntimeError as error:
                if not _lacks_meta_kernel(error):
                    shapes = ", ".join(f"{str(m.dtype)[6:]}{list(m.shape)}" for m in metas[:8])
                    raise RuntimeError(f"{error} [{operator.name} got {shapes}]") from None
                results = self._try_on_zeros(operator, args, kwargs, metas)
            tensors = tensors_in(results)
            if any(tensor.layout is not torch.strided for tensor in tensors):
                raise sparse.refusal(operator.op)
            scratch = self.kernels.scratch(operator.op, args, kwargs, results)
        if _SOLVERS.fullmatch(operator.name):
            self._warn(
                f"calls {operator.name}, whose workspace is not counted; it can be several times its input."
            )
        owners = {storage_id(meta): index for index, meta in enumerate(metas)} if tensors else {}
        found = {id(t): (Layout(t), owners.get(storage_id(t))) for t in {id(t): t for t in tensors}.values()}
        return Outcome(results, tuple([found[id(t)] for t in tensors]), scratch)

    def _outputs(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], key: Any) -> Any:
        """torch's meta kernels for elementwise operations are slow Python, so they are asked sparingly."""
        op, kernels = operator.op, self.kernels
        if key is None or operator.written or operator.namespace != "aten" or kernels.has_output_rule(op):
            return kernels.outputs(op, args, kwargs)
        lists = [item for item in args if type(item) is list]
        if operator.name in _EACH_ALONE and len(set(map(len, lists))) == 1 and not kwargs:
            rows = list(zip(*(map(id, each) for each in lists), strict=True))
            distinct = {row: index for index, row in enumerate(rows)}
            few = [[item[i] for i in distinct.values()] if type(item) is list else item for item in args]
            results = dict(zip(distinct, op(*few), strict=True))
            return [results[row] for row in rows]
        if torch.Tag.pointwise not in op.tags:
            return op(*args, **kwargs)
        key = key, torch.get_default_dtype(), torch.is_inference_mode_enabled()
        if (layout := _POINTWISE.get(key)) is not None:
            return layout.fresh()
        result = op(*args, **kwargs)
        given = map(storage_id, tensors_in([args, *kwargs.values()]))
        if type(result) is torch.Tensor and not result.is_conj() and storage_id(result) not in given:
            if len(_POINTWISE) >= _MOST_REMEMBERED:
                _POINTWISE.clear()
            _POINTWISE[key] = Layout(result)
        return result

    def _try_on_zeros(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], metas: list[torch.Tensor]
    ) -> Any:
        if sum(meta.numel() * meta.element_size() for meta in metas) > _LARGEST_TRIAL:
            raise CaptureError(
                f"{operator.op} has no meta kernel, so its output sizes are unknown. "
                "Register one with torch.library.register_fake."
            )
        stand_for: dict[int, torch.Tensor] = {}

        def zeros(meta: torch.Tensor) -> torch.Tensor:
            tensor = torch.zeros_like(meta, device="cpu")
            stand_for[id(tensor)] = meta
            return tensor

        real_args, real_kwargs = map_arguments(args, kwargs, zeros)
        results = run_on_cpu(operator, real_args, real_kwargs)
        self._warn(f"calls {operator.op}, which has no meta kernel; took its sizes from a CPU run on zeros.")
        return map_tensors(results, lambda t: stand_for[id(t)] if id(t) in stand_for else t.to(META))


def _lacks_meta_kernel(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or "no fake impl" in str(error)


def _with_tensors(invocation: Invocation, tensors: list[torch.Tensor]) -> tuple[Any, dict[str, Any]]:
    remaining = iter(tensors)
    return map_arguments(invocation.args, invocation.kwargs, lambda _: next(remaining))
