"""Copy the parts of a step that repeat inside or after its blocks: tiled calls, and the chunks of a loss.

Unlike a block, such a call may lie under any region or offload, since all that it saves is its input.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from fxmem._torch import dispatch
from fxmem._torch.cuda import no_function_modes
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.repeats.likeness import Incomparable, Likeness, Surroundings
from fxmem.capture.repeats.script import Mark, Script, Table
from fxmem.capture.tensors.standin import Allocation, StandIn, laid_out
from fxmem.capture.tensors.strides import Layout
from fxmem.graph import Operation, Storage

_T = TypeVar("_T")


class _NoOriginal(BaseException):
    """Backward came to a copied call before it had been through a like one."""


class _Result(NamedTuple):
    storage: int  # by its position in the call's tables, as is the entry
    entry: int | None
    layout: Layout


class _Backward(NamedTuple):
    forward: Script
    scripts: list[Script]  # up to where the input is asked for, and from there
    forms: list[Any]  # of the output's gradient, and of the input as it comes back
    gradients: list[_Result | None]
    ends: dict[int, int]  # after which operation of the second script each of those two is let go


@dataclass(eq=False)
class _Group:
    key: Any
    forward: Script
    output: _Result
    backward: _Backward | None = None


@dataclass
class _Known:
    around: Surroundings = field(default_factory=lambda: Surroundings(nn.Module(), is_parallel=False))
    groups: list[_Group] = field(default_factory=list)


_KNOWN: contextvars.ContextVar[_Known | None] = contextvars.ContextVar("copied parts", default=None)


def copying_parts(capture: Callable[[], _T]) -> _T:
    """Make captures in which parts are copied, or else plain ones."""
    token = _KNOWN.set(_Known())
    try:
        with contextlib.suppress(_NoOriginal):
            return capture()
    finally:
        _KNOWN.reset(token)
    return capture()


def _recorder_of(tensor: Any) -> Recorder | None:
    """Return the recorder, if it alone would see the operations that a copy leaves out."""
    if _KNOWN.get() is None or type(tensor) is not StandIn or dispatch.count_modes() != 1:
        return None
    recorder = tensor._fxmem.allocation.recorder
    return None if recorder.guesser.real_values or recorder.distributed is not None else recorder


def for_each_alike(work: Callable[[_T], None], items: Sequence[_T], tensor: torch.Tensor) -> None:
    """Call `work` for each item. All but the first and the last must run the same operations."""
    recorder = _recorder_of(tensor) if len(items) > 3 else None
    if recorder is not None:
        work(items[0])
        mark, tables = Mark(recorder), (Table[Storage](), Table[Any]())
        work(items[1])
        items = items[2:]
        operations = recorder.tracker.operations[mark.operations :]
        entries = recorder.builder.entries[mark.entries :] if recorder.builder else []
        made, own = {s for op in operations for s in op.allocates}, set(entries)
        tables[0].extend(s for op in operations for s in op.reads if s not in made)
        tables[1].extend(source for entry in entries for source in entry.sources if source not in own)
        given = [list(table.items) for table in tables]
        with contextlib.suppress(Incomparable):
            script = Script(recorder, mark, "", tables, set())
            if script.released.keys() == set(script.made):
                for _ in items[:-1]:
                    script.write(recorder, "", *map(list, given))
                items = items[-1:]
    for item in items:
        work(item)


class Part:
    """One call of a module on one tensor. It holds no tensor.

    The call must change no state, and ask for its input once in backward, through `fetching`.
    """

    def __init__(
        self, recorder: Recorder, like: Likeness, key: Any, describe: Callable[..., Likeness]
    ) -> None:
        self._recorder, self._describe, self._likeness = recorder, describe, like.key
        self._path: str = recorder.call_stack.stack[-1]
        self._tables = Table[Storage](), Table[Any]()
        self._add(like.tensors)
        missing = [entry is None for entry in self._tables[1].items]
        self._key = (
            key,
            recorder,
            recorder.builder,
            dispatch.current_autograd_node() is None,
            missing,
            like.key,
        )
        self._mark: Mark | None = None
        self._scripts: list[Script] = []
        self._forms: list[Any] = []
        self._arrived: list[int] = []
        self._ends: dict[Storage, Operation] = {}
        self._left: dict[int, Allocation] = {}  # by a copy's forward, for its backward

    @classmethod
    def of(cls, module: nn.Module, tensor: torch.Tensor, key: Hashable) -> Part | None:
        """Return the call, if it can be compared. `key` is all that decides it but the module and tensor."""
        if (recorder := _recorder_of(tensor)) is None or (known := _KNOWN.get()) is None:
            return None

        def describe(*given: torch.Tensor) -> Likeness:
            known.around.paths = {part: path for path, part in module.named_modules(prefix="part")}
            return Likeness(known.around, module, given)

        if any(len(dispatch.gradient_hooks(each)) > 1 for each in module.parameters()):  # they would run late
            return None
        try:
            return cls(recorder, describe(tensor), key, describe)
        except Incomparable:
            return None

    def call(
        self, run: Callable[..., Any], given: list[Any], fetch: Callable[[], Any], may_copy: bool
    ) -> tuple[Any, bool]:
        """Return `run(*given)`, and whether it was copied. After the tensor come those that take the
        weights' gradients.
        """
        known = _KNOWN.get()
        assert known is not None
        group = next((each for each in known.groups if each.key == self._key), None)
        tensor, wanted = given[0], [each for each in given if each.requires_grad]
        entered = _Entrance.apply(self._end, *wanted) if wanted else ()
        given = [*given[: len(given) - len(entered)], *entered]
        self._add(given)
        if group is not None and may_copy:
            self._group, self._fetch = group, fetch
            return (_Copied.apply(self, *entered) if entered else self.copy_forward()), True
        mark, asked = Mark(self._recorder), self._recorder.guesser.asked
        self._given = len(self._tables[0].items)
        result = run(*given)
        with contextlib.suppress(Incomparable):
            self._forward, output = self._script(mark), self._result(result)
            is_pure = asked == self._recorder.guesser.asked and self._describe(tensor).key == self._likeness
            if is_pure and output.storage in self._forward.made and result.requires_grad == bool(wanted):
                if group is None:
                    known.groups.append(group := _Group(self._key, self._forward, output))
                if wanted and self._forward.is_like(group.forward):
                    self._group = group
                    result.grad_fn.register_prehook(self._begin)
        return result, False

    def _add(self, tensors: Sequence[Any]) -> None:
        self._recorder.tracker.settle()  # a sum may yet turn out to be in place
        builder = self._recorder.builder
        self._tables[0].extend(tensor._fxmem.allocation.storage for tensor in tensors)
        self._tables[1].extend(builder and builder.known_source(tensor._fxmem) for tensor in tensors)

    def _arrive(self, tensor: Any) -> None:
        if type(tensor) is not StandIn:
            raise Incomparable
        self._arrived.append(len(self._tables[0].items))
        self._add([tensor])
        storages = self._tables[0]
        # In one block it is the input itself, and in another one that was recomputed or fetched.
        storages.positions[storages.items[-1]] = self._arrived[-1]
        self._forms.append((tensor._fxmem.layout.exact, torch.is_grad_enabled() and not self._forms))

    # A call that is run.

    def _script(self, mark: Mark) -> Script:
        shared = {*range(self._given), *self._arrived}
        script = Script(self._recorder, mark, self._path, self._tables, shared)
        if not script.written.isdisjoint(shared):
            raise Incomparable
        return script

    def _result(self, tensor: Any) -> _Result:
        if type(tensor) is not StandIn or tensor._fxmem.allocation.value is not None:
            raise Incomparable
        handle, builder = tensor._fxmem, self._recorder.builder
        entry = self._tables[1].find([builder.known_source(handle)])[0] if builder else None
        return _Result(self._tables[0].find([handle.allocation.storage])[0], entry, handle.layout)

    def _begin(self, gradients: Any) -> None:
        if not self._arrived and not torch.is_grad_enabled():
            with contextlib.suppress(Incomparable):
                self._arrive(gradients[0])
                self._mark = Mark(self._recorder)

    def fetching(self, fetch: Callable[[], list[Any]]) -> list[Any]:
        """Return the input. What it takes to get that is no part of the call."""
        mark, self._mark, fetched = self._mark, None, None
        if mark is not None:
            with contextlib.suppress(Incomparable):
                self._scripts.append(self._script(mark))
                self._arrive((fetched := fetch())[0])
                self._mark = Mark(self._recorder)
        return fetched or fetch()

    def _end(self, gradients: Any) -> None:
        tracker, mark, self._mark = self._recorder.tracker, self._mark, None
        tracker.settle()
        for storage, op in self._ends.items():  # only now has the engine let go of a copy's gradient
            if storage in tracker.last.releases:
                tracker.last.releases = tuple([each for each in tracker.last.releases if each is not storage])
                op.releases += (storage,)
        if mark is None or len(self._scripts) != 1:
            return
        with contextlib.suppress(Incomparable):
            scripts = [*self._scripts, self._script(mark)]
            results = [None if each is None else self._result(each) for each in gradients]
            left = [result.storage for result in results if result]
            made = {at for script in scripts for at in script.made}
            if sorted(made.difference(*(script.released for script in scripts))) == sorted(left):
                ends = {s: index for index, op in enumerate(scripts[1].operations) for s in op.releases}
                storages = self._tables[0].items
                known = {at: ends[storages[at]] for at in self._arrived if storages[at] in ends}
                self._group.backward = _Backward(self._forward, scripts, self._forms, results, known)

    # A call that is copied.

    def _write(self, script: Script) -> Sequence[Operation]:
        self._recorder.tracker.settle()
        return script.write(self._recorder, self._path, *(table.items for table in self._tables))

    def _allocation(self, at: int) -> Allocation:
        return self._recorder.allocate(self._tables[0].items[at], self._recorder.device, None)

    def _tensor(self, result: _Result) -> StandIn:
        tensor = laid_out(self._allocation(result.storage), result.layout)
        if (builder := self._recorder.builder) is not None and result.entry is not None:
            tensor._fxmem.node = self._tables[1].items[result.entry]
            builder.first.setdefault(tensor._fxmem.allocation.storage, tensor._fxmem.node)
        return tensor

    def copy_forward(self) -> StandIn:
        script, output = self._group.forward, self._group.output
        self._operations = self._write(script)
        self._recorder.call_stack.remember(self._operations[-1].site)
        left = set(script.made) - {*script.released, output.storage}
        self._left = {at: self._allocation(at) for at in sorted(left)}
        return self._tensor(output)

    def copy_backward(self, gradient: Any) -> list[StandIn | None]:
        backward, storages = self._group.backward, self._tables[0].items
        if backward is None or self._arrived:
            raise _NoOriginal
        for copy, op in zip(self._operations, backward.forward.operations, strict=True):
            copy.differentiated = op.differentiated
        held = []
        for index, script in enumerate(backward.scripts):
            held.append(self._fetch()[0] if index else gradient)
            with contextlib.suppress(Incomparable):
                self._arrive(held[-1])
            if self._forms != backward.forms[: index + 1]:
                raise _NoOriginal
            operations = self._write(script)
            for at in self._left.keys() & script.released:
                del self._recorder.tracker.alive[storages[at]]
        self._ends = {storages[at]: operations[index] for at, index in backward.ends.items()}
        self._left = {}
        del self._fetch
        return [result and self._tensor(result) for result in backward.gradients]


class _Entrance(torch.autograd.Function):
    """Its backward comes right after all of the call's."""

    @staticmethod
    def forward(ctx: Any, end: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.end = end
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        with no_function_modes():
            ctx.end(gradients)
        return None, *gradients


class _Copied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Part, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.part = part
        return part.copy_forward()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        return None, *ctx.part.copy_backward(gradient)
