"""The dispatch mode that runs a step on stand-ins and writes down what it allocates."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import torch

from fxmem._torch import dispatch
from fxmem._torch.cuda import as_on_entry, no_function_modes
from fxmem._torch.distributed import is_distributed_tensor
from fxmem.capture.recorder import custom_ops, kernel_checks, mutation, value_prop
from fxmem.capture.recorder.autograd_info import AutogradInfo
from fxmem.capture.recorder.data_dependent import Guesser
from fxmem.capture.recorder.graph_builder import Entry, GraphBuilder
from fxmem.capture.recorder.shape_prop import Shapes
from fxmem.capture.recorder.storage_tracker import Reuse, StorageTracker
from fxmem.capture.recorder.to_standins import Loader
from fxmem.capture.sandbox.interrupts import Interrupts
from fxmem.capture.sandbox.watchdog import Limits
from fxmem.capture.stack_trace import CallStack, user_line
from fxmem.capture.tensors import lazy_values, sparse, subclasses
from fxmem.capture.tensors.op_schema import Invocation, Kind, operator_of
from fxmem.capture.tensors.standin import GPU, HOST, Allocation, Handle, StandIn, alias_of, laid_out
from fxmem.capture.tensors.strides import Layout
from fxmem.devices.registry import Kernels
from fxmem.graph import Category, Operation, Phase, Storage

aten = torch.ops.aten
_CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default  # tagged random, draws nothing
_FORWARD = (Phase.FORWARD, Phase.LOSS)


class Recorder(dispatch.Mode):
    """Answers every operation of the thread with stand-ins, and keeps the books."""

    def __init__(
        self, kernels: Kernels, guesser: Guesser, limits: Limits, interrupts: Interrupts, *, on_gpu: bool
    ) -> None:
        super().__init__()
        self.device = GPU if on_gpu else HOST
        self.guesser = guesser
        self.tracker = StorageTracker()
        self.call_stack = stack = CallStack()
        guesser.is_before_backward = lambda: bool(stack.stack) or stack.outside is not Phase.OPTIMIZER
        self.loader = Loader(self)
        self.shapes = Shapes(kernels, self.warn)
        self.builder: GraphBuilder | None = None
        self.autograd_info: AutogradInfo | None = None
        self.warnings: list[str] = []
        self.fused: set[Any] = set()  # composite on the CPU, but one kernel on the target device
        self.opened: dict[str, Any] = {}  # by namespace: runs the inside of an operation, which is recorded
        self.distributed: Any = None  # runs a call on DTensors, or leaves it to them
        self.exits = contextlib.ExitStack()  # closed when the capture ends
        self.device_names: Any = contextlib.nullcontext  # lets Python inside an operation see the device
        self.draws = 0  # operations so far that would have advanced a random generator
        self.first_uses = 0  # work that only a first call does: tuning a kernel, or compiling
        self.generated: set[Operation] = set()  # those of code that Inductor wrote
        self.active = True
        self.busy = False  # at work on the step's behalf, not in the user's code
        self._limits = limits
        self._interrupts = interrupts

    def warn(self, text: str) -> None:
        """Add a warning that continues the user's current source line."""
        self.warnings.append(f"{user_line()} {text}")

    def start_step(self, *, build_graph: bool) -> None:
        self.tracker.settle()
        self._limits.start_step(len(self.tracker.operations))
        self.call_stack.outside = Phase.FORWARD
        if build_graph:
            self.builder = GraphBuilder(self.tracker.alive, self.handle_of)
            self.tracker.last = self.builder.start

    def handle_of(self, tensor: Any) -> Handle:
        if type(tensor) is StandIn and tensor._fxmem.allocation.recorder is self:
            return tensor._fxmem
        return self.loader.foreign(tensor)

    def allocate(self, storage: Storage, device: torch.device, value: lazy_values.Value | None) -> Allocation:
        storage.counted = device is self.device
        allocation = Allocation(self, storage, device, value)
        self.tracker.track(allocation)
        return allocation

    def new_tensor(self, layout: Layout, device: torch.device, invocation: Invocation) -> StandIn:
        """Return a stand-in with a storage of its own, which `invocation` allocates."""
        call = invocation.call
        category = Category.ACTIVATIONS if call.phase in _FORWARD or call.recomputed else Category.TEMPORARIES
        storage = Storage(layout.nbytes, category, layout.meta, call.site, invocation.operator.name)
        allocation = self.allocate(storage, device, None)
        allocation.origin = call
        invocation.operation.allocates += (storage,)
        return laid_out(allocation, layout)

    def device_of(self, invocation: Invocation) -> torch.device:
        """Return where a call runs and its results live."""
        if self.device is HOST:
            return HOST
        asked, handles = invocation.kwargs.get("device"), invocation.handles
        if asked is not None:
            return HOST if asked == HOST else GPU
        hosted = [handle for handle in handles if not handle.allocation.storage.counted]
        if len(hosted) == len(handles):
            return HOST
        if hosted and invocation.operator.mixes_devices:
            return handles[0].allocation.device
        for handle in hosted:
            if handle.layout.shape and 0 not in handle.layout.shape:
                handle.allocation.storage.counted = True
                self.warn("uses a host tensor together with GPU tensors; counted it on the GPU.")
        return GPU

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = operator_of(op), kwargs or {}
        if operator.namespace == "profiler":
            return op(*args, **kwargs)
        if self.distributed is not None and any(map(is_distributed_tensor, types)):
            with self:
                return self.distributed(op, args, kwargs)
        if operator.namespace in self.opened:
            with self:
                return self.opened[operator.namespace](op, args, kwargs)
        if any(kind is not StandIn for kind in types) and (
            cls := subclasses.wrapper_of_stand_ins(args, kwargs)
        ):
            with self:
                return cls.__torch_dispatch__(op, types, args, kwargs)
        if make := sparse.made_by(op, args):
            with self:
                return make(*args, **kwargs)
        if operator.namespace != "aten" and self.device is HOST and op.name() in subclasses.PYTHON_ON_THE_CPU:
            with self:
                return dispatch.run_cpu_kernel(op, args, kwargs)
        if operator.is_composite and op not in self.fused:
            # Only in inference mode, where no autograd kernel has taken it apart. Its parts need routing too.
            with self, as_on_entry():
                return dispatch.decompose(op, args, kwargs)
        unruled = operator.namespace != "aten" and custom_ops.lacks_rule(self, op)
        if unruled and (result := custom_ops.try_kernel(self, op, args, kwargs)) is not NotImplemented:
            return result
        if self._interrupts.pending:
            self._interrupts.deliver()
        tracker = self.tracker
        tracker.settle()
        if len(tracker.operations) >= self._limits.next_check:
            self._limits.check(len(tracker.operations), (len(tracker.alive), len(self.shapes.seen)))
        self.busy = True
        try:
            with no_function_modes():
                call = self.call_stack.locate(op, sys._getframe(1))
                operation = Operation(op, call.phase, call.site, recomputed=call.recomputed)
                invocation = Invocation(operator, args, kwargs, call, operation)
                result = self._record(invocation)
                if unruled and operator.kind is not Kind.VIEW:
                    custom_ops.allow_for_scratch(self, invocation, result)
                return result
        finally:
            self.busy = False

    def _record(self, invocation: Invocation) -> Any:
        operator, operation, kwargs = invocation.operator, invocation.operation, invocation.kwargs
        kind = operator.kind
        if kind is Kind.LIFT:
            result = self._lift(invocation)
        else:
            key = self._key((*invocation.args, *kwargs.values()) if kwargs else invocation.args, invocation)
            operation.reads = tuple([handle.allocation.storage for handle in invocation.handles])
            if kind is Kind.VIEW:
                result = self._view(invocation, key)
            elif kind is Kind.RESHAPE:
                result = mutation.reshape(self, invocation)
            elif kind is Kind.READ and operator.reads_values(invocation.args):
                result = value_prop.answer(self, invocation)
                if operator.namespace != "aten":
                    operation.scratch = custom_ops.ruled_scratch(self, invocation)
            else:
                result = self._compute(invocation, key)
        self.tracker.append(operation)
        if self.autograd_info is not None:
            self.autograd_info.note(invocation, result)
        node = self.builder.call(invocation, result) if self.builder else None
        if kind is Kind.COMPUTE and operator.op in mutation.RULES:
            self._offer_reuse(invocation, result, node)
        return result

    def _key(self, items: Any, invocation: Invocation) -> tuple[Any, ...]:
        """Return all that can decide a call's output layouts, and give `invocation` its tensors."""
        key: list[Any] = []
        for item in items:
            kind = type(item)
            if kind is int:
                key.append(item)
            elif kind is list or kind is tuple:
                key.append(self._key(item, invocation))
            elif kind is StandIn or isinstance(item, torch.Tensor):
                handle = self.handle_of(item)
                invocation.tensors.append(item)
                invocation.handles.append(handle)
                key.append(handle.layout.key)
            elif kind is float and invocation.operator.is_arithmetic:
                key.append(float)
            else:
                key.append((kind, item))  # True, 1 and 1.0 are equal, and promote differently
        return tuple(key)

    def _lift(self, invocation: Invocation) -> torch.Tensor:
        """Take in a tensor that `torch.tensor` or `torch.from_numpy` has just filled."""
        (real,) = invocation.args
        made = type(real) is StandIn
        layout = real._fxmem.layout if made else self.shapes.of_data(real)
        result = self.new_tensor(layout, HOST if real.is_cpu else self.device, invocation)
        if made:
            result._fxmem.allocation.value = real._fxmem.allocation.value
        elif not real.is_meta:
            result._fxmem.allocation.value = lazy_values.constant(lambda: real, layout.meta)
        invocation.operation.target = aten.empty_strided.default
        invocation.args = list(layout.shape), list(layout.stride)
        invocation.kwargs = {"dtype": layout.dtype, "device": HOST}
        return result

    def _view(self, invocation: Invocation, key: tuple[Any, ...]) -> Any:
        base, allocation = invocation.args[0], invocation.handles[0].allocation
        layouts = self.shapes.of_view(invocation, key)
        if isinstance(layouts, Layout):
            return alias_of(base, allocation, layouts)
        return type(layouts)(alias_of(base, allocation, layout) for layout in layouts)

    def _compute(self, invocation: Invocation, key: tuple[Any, ...]) -> Any:
        operator = invocation.operator
        outcome = self.shapes.of_call(invocation, key)
        if operator.name in kernel_checks.INDICES and invocation.call.phase in _FORWARD:
            kernel_checks.check_indices(invocation)
        self.draws += operator.is_random and operator.op is not _CPU_ATTENTION
        device = self.device_of(invocation)
        if device is self.device:
            invocation.operation.scratch = outcome.scratch
        written = operator.written_tensors(invocation.args, invocation.kwargs)
        results: list[torch.Tensor] = []
        made: list[tuple[int, Handle]] = []
        for layout, source in outcome.tensors:
            if source is None:
                tensor = self.new_tensor(layout, device, invocation)
                made.append((len(results), tensor._fxmem))
                results.append(tensor)
            elif written:
                results.append(invocation.tensors[source])
            else:  # a view that the schema does not declare, whose offset the cache does not know
                base = invocation.handles[source]
                view = Layout(base.meta.as_strided(layout.shape, layout.stride))
                results.append(alias_of(invocation.tensors[source], base.allocation, view))
        value_prop.follow(self, invocation, written, made)
        return outcome.filled_with(results)

    def _offer_reuse(self, invocation: Invocation, result: Any, node: Entry | None) -> None:
        """Let the tracker make the call an in-place one, if a real run does and its operand dies at once."""
        first = invocation.args[0]
        if not invocation.tensors or invocation.tensors[0] is not first:
            return
        operand, made = invocation.handles[0], result._fxmem
        old, new, storage = operand.layout, made.layout, operand.allocation.storage
        fits = (old.shape, storage.nbytes) == (new.shape, new.nbytes)
        if not fits or {old.dtype, storage.value.dtype} != {new.dtype}:
            return
        target, applies = mutation.RULES[invocation.operator.op]
        # A transform's wrappers keep a real run out of place too.
        if applies(invocation.call, first, operand.allocation.origin) and not dispatch.in_transform(
            sys._getframe()
        ):
            self.tracker.reuse = Reuse(storage, made, target, node)
