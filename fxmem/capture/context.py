"""Run a model on stand-ins: the setting in which every capture takes place."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from fxmem._torch import dispatch, flex
from fxmem._utils.pytree import named_tensors
from fxmem.capture.cuda import as_cuda
from fxmem.capture.cuda.flash_attention import flash_attention
from fxmem.capture.cuda.flex_attention import flex_attention
from fxmem.capture.cuda.triton import triton_launches
from fxmem.capture.paths.driver import LoopDriver
from fxmem.capture.quantized_ops import bitsandbytes_ops
from fxmem.capture.recorder import composites
from fxmem.capture.recorder.data_dependent import Guesser, Scenario
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.sandbox import rng, wrapped_models
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.sandbox.process_state import explained, isolated
from fxmem.capture.sandbox.swap import Role, Sandbox
from fxmem.capture.sandbox.watchdog import Endless, Limits
from fxmem.capture.stack_trace import is_users
from fxmem.capture.tensors import quantized, subclasses
from fxmem.capture.tensors.standin import StandIn
from fxmem.capture.train_loop import Loop, as_call, check_model
from fxmem.devices.cpu import cpu_kernels
from fxmem.devices.cuda import cuda_kernels
from fxmem.graph import Category, Operation, Phase, Site, Storage
from fxmem.step import Step

_COMPILED = "Compiled code was analysed as eager code; torch.compile changes its memory."


class CaptureContext:
    """A model whose tensors are stand-ins, and the record of what has run on them."""

    def __init__(self, recorder: Recorder, sandbox: Sandbox, loop: Loop) -> None:
        self.recorder = recorder
        self.loop = loop
        self.args, self.kwargs = as_call(loop.example_input)
        self.operations: list[Operation] = recorder.tracker.operations
        self.guesses = recorder.guesser.guesses
        self.turn: Callable[[], Any] = contextlib.nullcontext  # surrounds each call of the driver's
        self._sandbox = sandbox
        self._named: set[Storage] = set()

    @property
    def optimizers(self) -> tuple[Any, ...]:
        return (*self._sandbox.optimizers, self.loop.optimizer)

    def storage_of(self, tensor: torch.Tensor) -> Storage:
        self.recorder.tracker.settle()
        return self.recorder.handle_of(tensor).allocation.storage

    def optimized(self) -> frozenset[str]:
        """Return the names of the parameters in the user's optimizers, and in ours if it has stepped."""
        ours, roles = self.loop.optimizer, self._sandbox.roles
        used = [*self._sandbox.optimizers, *([ours] if getattr(ours, "state", None) else [])]
        groups = (group for optimizer in used for group in getattr(optimizer, "param_groups", ()))
        return frozenset(roles[id(p)].name for group in groups for p in group["params"] if id(p) in roles)

    def returned(self) -> frozenset[Storage]:
        """Return the storages of what the user's step returned last."""
        tensors = named_tensors(self.loop.output).values() if self.loop.options.step else ()
        return frozenset(self.storage_of(tensor) for tensor in tensors if type(tensor) is StandIn)

    def forward(self, model: nn.Module | None = None) -> Any:
        """Call the model, or another one made of its tensors, as the step does."""
        with torch.set_grad_enabled(self.loop.options.training), self.loop.autocast():
            return self.loop.forward(model)

    def driver(self, call: Callable[[], Any] | None = None) -> contextlib.AbstractContextManager[LoopDriver]:
        """Return the loop's driver. `call` stands for one call of the loop."""

        def costed_call() -> int:
            self.recorder.start_step(build_graph=False)
            first = len(self.operations)
            with self.turn(), self.recorder.call_stack.above(sys._getframe()):
                (call or self.loop.step)()
            forward = (op for op in self.operations[first:] if op.phase in (Phase.FORWARD, Phase.LOSS))
            return sum(storage.nbytes for op in forward for storage in op.allocates)

        def held() -> int:
            self.recorder.tracker.settle()
            return sum(storage.nbytes for storage in self.recorder.tracker.alive)

        return LoopDriver(self.loop, costed_call, self.recorder.guesser.draws, held).watching()

    def name_optimizer_state(self) -> None:
        """Label what the optimizers hold now with the parameter that it belongs to."""
        for optimizer in self.optimizers:
            for parameter, entry in getattr(optimizer, "state", {}).items():
                role = self._sandbox.roles.get(id(parameter), Role(Category.PARAMETERS, "a parameter"))
                for key, item in entry.items() if isinstance(entry, dict) else ():
                    if type(item) is StandIn and item._fxmem.allocation.storage in self._named:
                        continue
                    entries = item if isinstance(item, list) else [item]
                    for tensor in (inner for entry in entries for inner in subclasses.inner_tensors(entry)):
                        if isinstance(tensor, torch.Tensor):
                            self._name_state(tensor, f"{type(optimizer).__name__} {key}", role)

    def _name_state(self, tensor: torch.Tensor, name: str, owner: Role) -> None:
        self._named.add(storage := self.storage_of(tensor))
        if storage.category is not Category.PARAMETERS:
            storage.category, storage.name = Category.OPTIMIZER, f"{name} of {owner.name}"
            storage.site = Site(owner.module)


def _without_workers(original: Any, loader: Any) -> Any:
    """Load in this process, since a worker would inherit the recorder and cannot send a stand-in back."""
    alone = copy.copy(loader)
    vars(alone).update(num_workers=0, persistent_workers=False, timeout=0, pin_memory=False)
    return original(alone)


@contextlib.contextmanager
def capture_context(step: Step, guesser: Guesser | None = None, *others: Any) -> Iterator[CaptureContext]:
    """Put stand-ins in the model and record this thread's operations; undo all of it on exit.

    `others` is code of the user's that will run although the step does not lead to it.
    """
    model, options, card = step.model, step.options, step.card
    check_model(model)
    wrapped_models.announce(step)
    dynamo_switch = dispatch.dynamo_switch()
    limits = Limits(options.max_operations, sum(1 for _ in model.parameters()))
    kernels = cpu_kernels() if card is None else cuda_kernels(card)
    guesser = guesser or Guesser(Scenario(), options.real_values)
    gpus = step.gpus()
    device = gpus[0] if gpus else step.named_gpu()
    with contextlib.ExitStack() as stack:
        interrupts = stack.enter_context(isolated())
        recorder = Recorder(kernels, guesser, limits, interrupts, on_gpu=card is not None)
        loader = recorder.loader

        def stay_eager(original: Any, callback: Any) -> None:
            if callback and not flex.compiles_flex_alone():
                recorder.warnings.append(_COMPILED)

        def saved_state(state: torch.Tensor) -> torch.Tensor:
            return loader.count(rng.advanced(state, recorder.draws))

        def progress() -> int | None:
            return None if recorder.busy else len(recorder.tracker.operations)

        sandbox = Sandbox(
            lambda tensor, role: loader.load(tensor, role, options.dtype if role.takes_dtype else None),
            lambda generator: rng.counted_copy(generator, saved_state),
        )
        stack.enter_context(explained(recorder.call_stack.module_of))
        stack.callback(setattr, recorder, "active", False)
        stack.callback(sandbox.restore)
        stack.callback(loader.close)
        loop = Loop(sandbox, step, *others)
        for path, module in model.named_modules():
            recorder.warnings += vars(module).get(quantized.NOTES, ())
            vars(module)[dispatch.CALL_OVERRIDE] = recorder.call_stack.watched(module, path)
        vars(model)[dispatch.CALL_OVERRIDE] = loop.twins.around(vars(model)[dispatch.CALL_OVERRIDE])
        stack.enter_context(for_this_thread(*dynamo_switch, stay_eager))
        for counter in dispatch.compiled_frame_counters():
            stack.enter_context(for_this_thread(*counter, lambda *_: 1))
        stack.enter_context(for_this_thread(DataLoader, "__iter__", _without_workers))
        stack.enter_context(rng.global_generator(saved_state))
        stack.enter_context(dispatch.routing())
        stack.enter_context(dispatch.routes(composites.KERNELS))
        stack.enter_context(bitsandbytes_ops(on_gpu=card is not None))
        stack.enter_context(triton_launches(recorder, card))
        stack.enter_context(flash_attention(recorder, card))
        stack.enter_context(flex_attention(recorder))
        if len(gpus) > 1:
            recorder.warnings.append(
                f"The tensors are on {', '.join(map(str, gpus))}; all were counted on one."
            )
        if card is not None:
            stack.enter_context(as_cuda(recorder, card, device))
        stack.enter_context(limits.watching(progress, lambda: interrupts.throw(Endless)))
        # In torch's own code a Ctrl-C could leave a mode or a guard on; it waits for the next operation.
        with recorder.exits, recorder, interrupts.allowed(is_users):
            yield CaptureContext(recorder, sandbox, loop)
