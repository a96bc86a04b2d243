"""Choose which calls of a model's blocks are run and which are copied, and check that this was right.

A call is copied only if its `Likeness` equals that of a call that was run, and that changed no state, read no
value and drew no number in Python. Backward is copied from a later block, so the last of each kind is run.
Whatever cannot be known beforehand is checked when it happens. `Unlike` then ends the capture.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from fxmem._torch import dispatch
from fxmem._torch import rewrite as private
from fxmem._torch.cuda import no_function_modes
from fxmem._torch.distributed import is_unit
from fxmem.capture.compiled.session import Session
from fxmem.capture.recorder.data_dependent import Guesser
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.repeats import kv_cache
from fxmem.capture.repeats.calls import Books, Call, Group
from fxmem.capture.repeats.likeness import (
    Incomparable,
    Likeness,
    Surroundings,
    Unlike,
    UnlikeAtFirst,
    generators,
    handle_of,
    labels_of,
    modes_and_switches,
    trains_plainly,
)
from fxmem.capture.repeats.script import Mark
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.sandbox.reachable import ATOMS
from fxmem.graph import Operation, Phase, Storage
from fxmem.parallel import FSDP, Mesh
from fxmem.step import Step

FEWEST_BLOCKS = 6  # in a stack; three or four of them are run anyway
_MOST_GROUPS = 16  # in one turn of the loop; with more, few calls are alike
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

logger = logging.getLogger("fxmem")
_T = TypeVar("_T")
Install = Callable[[Recorder, Session | None], Callable[[], contextlib.AbstractContextManager[None]]]


def stacks_in(module: nn.Module) -> Iterator[list[nn.Module]]:
    """Yield the members of each outermost container in which one class of blocks stands many times."""
    members = list(module.children())
    classes = Counter(
        type(each) for each in members if private.children(each) or any(dispatch.own_tensors(each))
    )
    if isinstance(module, _CONTAINERS) and max(classes.values(), default=0) >= FEWEST_BLOCKS:
        yield members
    else:
        for member in members:
            yield from stacks_in(member)


def _suits(parallel: Any) -> bool:
    """DDP and ZeRO hook each gradient, and a pipeline's stage runs its blocks out of turn."""
    mesh = parallel.mesh if isinstance(parallel, FSDP) else parallel
    if not isinstance(mesh, Mesh):
        return parallel is None
    return mesh.pipeline == 1 and (
        isinstance(parallel, FSDP) or mesh.is_sharded or mesh.replicate < mesh.world_size
    )


def repeating(record: Callable[[Install], _T], step: Step, guesser: Guesser) -> _T:
    """Make a capture in which alike blocks are copied, or else a plain one.

    `record` gets a function to call with its recorder, and with what follows its compiled code, if anything.
    The result surrounds each turn of its loop.
    """

    def attempt(stacks: list[list[nn.Module]]) -> _T:
        if not stacks:
            return record(lambda *_: contextlib.nullcontext)
        return record(lambda recorder, compiler: Repeats(recorder, compiler, step.model, stacks).turn)

    return with_stacks(attempt, step, guesser)


def with_stacks(attempt: Callable[[list[list[nn.Module]]], _T], step: Step, guesser: Guesser) -> _T:
    """Attempt a capture with the stacks whose blocks may be copied, and with none if that raises `Unlike`."""
    model, options = step.model, step.options
    stacks = list(stacks_in(model)) if isinstance(model, nn.Module) else []
    for is_last in (False, True):
        if not stacks or guesser.real_values or not _suits(options.parallel):
            break
        forwards: list[Any] = [vars(module).get("forward") for module in model.modules()]
        ours = (each for each in forwards if type(each).__module__.startswith("fxmem."))
        found = (each.likeness() for each in ours if hasattr(each, "likeness"))
        saved = [(notes, dict(notes)) for each in found if each for notes in each[1]]
        try:
            return attempt(stacks)
        except Unlike as reason:
            if is_last or type(reason) is not UnlikeAtFirst:
                stacks = []
                logger.debug("Every block is run, since %s.", reason)
        for notes, before in saved:
            notes.clear()
            notes.update(before)
        vars(guesser).update(vars(Guesser(guesser.scenario, guesser.real_values)))
    return attempt([])


class Repeats:
    """Stands between the blocks of a model, whose tensors are stand-ins, and their callers."""

    _MODES = 1  # the recorder; another dispatch mode would miss what is copied

    def __init__(
        self,
        recorder: Recorder,
        compiler: Session | None,
        model: nn.Module,
        stacks: list[list[nn.Module]],
    ) -> None:
        self._recorder, self._thread = recorder, threading.get_ident()
        self._compiler, self._modules = compiler, len(sys.modules)
        self._around = Surroundings(model, is_parallel=recorder.distributed is not None)
        self._copiable: dict[nn.Module, bool] = {}  # of the blocks that are followed
        self._owners: dict[Storage, nn.Module] = {}
        self._books: Books | None = None  # during a turn
        self._groups: list[Group] = []
        self._last_output: Storage | None = None
        self._is_inside = self._was_called = self.has_intervened = False
        compiled = self._around.compiled = compiler.modules if compiler else {}
        for stack in stacks:
            if compiled and self._around.is_parallel:  # the hooks that are followed would be compiled
                continue
            if any(stack[0] in module.modules() for module in compiled if module is not stack[0]):
                continue
            self._around.hooked.update(filter(is_unit, stack))
            self._around.labels |= labels_of(stack)
            self._choose(stack)
        self._install(recorder.exits)

    def _choose(self, stack: list[nn.Module]) -> None:
        kinds: list[Any] = []
        later: list[Any] = []  # the kinds whose backward will have been seen between two blocks
        for block in stack:
            try:
                kinds.append(Likeness(self._around, block).key)
            except Incomparable:
                kinds.append(None)
        copiable, classes = {}, Counter(map(type, stack))
        # A head or a last norm in the stack hands back a gradient of another form than a block does.
        blocks = [kind if classes[type(each)] > 2 else None for each, kind in zip(stack, kinds, strict=True)]
        for block, kind, following in reversed(list(zip(stack, blocks, [*blocks[1:], None], strict=True))):
            if kind is not None:
                copiable[block] = following is not None and kind in later
                if following is not None and not copiable[block]:
                    later.append(kind)
        if sum(copiable.values()) > 1:
            self._copiable |= copiable

    def _install(self, exits: contextlib.ExitStack) -> None:
        """transformers' checkpointing lies around a block's usual call, in its class's own `__call__`."""
        blocks = [block for block in self._copiable if block not in self._around.hooked]
        outer = {type(block) for block in blocks if vars(block).get("gradient_checkpointing")}
        outer = {cls for cls in outer if cls.__call__ is not nn.Module.__call__}
        for cls in outer:
            exits.enter_context(for_this_thread(cls, "__call__", self._of_class))
        for block in self._copiable:
            attributes = vars(block)
            if block in self._around.hooked or type(block) not in outer:
                follow = self._inside_hooks if block in self._around.hooked else self._call
                attributes[dispatch.CALL_OVERRIDE] = functools.partial(
                    follow, block, attributes[dispatch.CALL_OVERRIDE]
                )

    def _inside_hooks(self, block: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Let FSDP gather and free as it does, and follow only the block's forward."""
        attributes, forward = vars(block), block.forward
        own = attributes.get("forward")

        def restore() -> None:
            if attributes.get("forward") is followed:
                attributes.pop("forward") if own is None else attributes.update(forward=own)

        def followed(*args: Any, **kwargs: Any) -> Any:
            restore()
            return self._call(block, forward, *args, **kwargs)

        attributes["forward"] = followed
        try:
            return call(*args, **kwargs)
        finally:
            restore()

    def _of_class(self, original: Any, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(block, functools.partial(original, block), *args, **kwargs)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Surround one call of the loop."""
        tracker = self._recorder.tracker
        first, readings = len(tracker.operations), tracker.readings
        self._books, self._groups = Books(self._recorder), []
        try:
            yield
            if self._copiable and self._compiles_across_blocks():
                raise Unlike("the step compiles more than single blocks")
            if any(group.copied for group in self._groups):
                if tracker.readings != readings:
                    raise Unlike("the step reads how much memory is in use")
                tracker.settle()
                self._finish(tracker.operations[first:], self._books.moved)
        except (Exception, SystemExit) as error:
            if self.has_intervened:
                raise Unlike("the step fails") from error
            raise
        finally:
            for group in self._groups:  # in a cycle, the weights' hooks would outlast a collection
                group.run, group.copied = [], []
            self._books, self._groups, self._last_output = None, [], None

    def _compiles_across_blocks(self) -> bool:
        if self._compiler is None or not self._compiler.is_used:
            return False
        return self._around.is_parallel or not self._was_called or __file__ in self._compiler.skipped

    def _call(self, block: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return run(*args, **kwargs)
        self._was_called = True
        if not self._may_follow(block):
            return run(*args, **kwargs)
        previous, self._last_output = self._last_output, None
        try:
            like = Likeness(self._around, block, args, kwargs)
            settings = modes_and_switches()
            with no_function_modes():
                group, chained = self._group(like, (*args, *kwargs.values()), settings)
        except Incomparable:
            like = group = None  # type: ignore[assignment]
        if group is None or (group.run and group.forward is None):
            del like
            return run(*args, **kwargs)
        assert self._books is not None
        call, given = (
            Call(self._books, group, self._around.paths[block], like, chained),
            like.tensors[chained],
        )
        if group.run and self._copiable[block] and call.storages[chained] is previous:
            return self._copy(block, call, like)
        self._is_inside = True
        try:
            return self._run(block, call, like, given, functools.partial(run, *args, **kwargs), args, kwargs)
        finally:
            self._is_inside = False

    def _may_follow(self, block: nn.Module) -> bool:
        return bool(
            self._books is not None
            and block in self._copiable
            and not self._is_inside
            and threading.get_ident() == self._thread
            and self._recorder.call_stack.stack
            and dispatch.current_autograd_node() is None
            and dispatch.count_modes() == self._MODES
            and private.saved_tensor_hooks_allowed()
            and all(map(_only_observes, private.saved_tensor_hooks() or ()))
            and not private.has_global_call_hooks()
        )

    def _group(self, like: Likeness, arguments: tuple[Any, ...], settings: Any) -> tuple[Group, int]:
        """Return the group of a call, and the position of the argument that one block hands to the next."""
        given, builder = like.tensors[: like.arguments], self._recorder.builder
        tracked = [index for index, tensor in enumerate(given) if tensor.requires_grad] or [0]
        own = (tensor for tensor in like.tensors[like.arguments :] if tensor.requires_grad)
        if len(tracked) > 1 or not given or not any(each is given[tracked[0]] for each in arguments):
            raise Incomparable
        if not all(map(trains_plainly, own)):
            raise Incomparable
        shared = like.storages()[: like.arguments]
        del shared[tracked[0]]
        missing = builder and [builder.known_source(handle_of(tensor)) is None for tensor in like.tensors]
        layer = like.cache_layer()
        if not ATOMS.issuperset(map(type, layer.values())):  # it is filled already
            raise Incomparable
        key = shared, missing, like.learnt(), settings, like.layer_class, dict(layer), like.key
        for group in self._groups:
            if group.is_open and group.key == key:
                return group, tracked[0]
        if len(self._groups) >= _MOST_GROUPS:
            raise Incomparable
        self._groups.append(Group(key))
        return self._groups[-1], tracked[0]

    def _copy(self, block: nn.Module, call: Call, like: Likeness, backward: Any = None) -> Any:
        group = call.group
        if block in self._around.hooked:
            call.weights = []  # FSDP alone reaches them outside the call
        for storage in call.weights:
            if self._owners.setdefault(storage, block) is not block:
                raise Unlike("blocks share a weight")
        self.has_intervened = group.has_copies = True
        group.copied.append(call)
        for notes, learnt in zip(like.notes, group.learns, strict=True):
            notes.update(learnt)
        output = call.copy(like.tensors, like.cache_layer(), backward)
        self._last_output = output._fxmem.allocation.storage
        wrapping = group.output[1]
        return output if wrapping is None else wrapping[0](output if is_it else None for is_it in wrapping[1])

    def _run(
        self, block: nn.Module, call: Call, like: Likeness, given: Any, run: Any, *arguments: Any
    ) -> Any:
        recorder, group = self._recorder, call.group
        is_first, storages, settings = not group.run, like.storages(), modes_and_switches()
        group.run.append(call)
        like.tensors.clear()  # the block may let go of some
        labels, traced = call.labels, self._compiler and self._compiler.traced
        self.has_intervened |= bool(like.labels)
        mark, outside, learnt = Mark(recorder), (recorder.guesser.asked, generators()), like.learnt()
        with contextlib.ExitStack() as stack:
            if is_first:
                labels.hide()
                stack.callback(labels.show)
                if like.cache is not None:
                    stack.enter_context(kv_cache.taking(like.cache, labels.unread[int], *like.index))
            result = run()
        try:
            output, wrapping = _unwrapped(result)
            script, made, cached = call.take_down(mark, given, output, like.cache_layer())
            after = Likeness(self._around, block, *arguments)
            if (
                (after.key, after.storages()) != (like.key, storages)
                or outside != (recorder.guesser.asked, generators())
                or settings != modes_and_switches()
                or labels.have_changed()
                # Dynamo tells these calls apart, and gives up on a function after a few.
                or (not is_first and self._compiler and self._compiler.traced != traced)
            ):
                raise Incomparable
            if is_first:
                group.forward, group.output, group.cached = script, (made, wrapping), cached
                group.learns = [
                    {key: item for key, item in now.items() if key not in old or old[key] is not item}
                    for old, now in zip(learnt, after.learnt(), strict=True)
                ]
            elif group.forward is None or not script.is_like(group.forward):
                raise Incomparable
            self._last_output = output._fxmem.allocation.storage
        except Incomparable:
            if group.copied:
                # A block that imports, as Liger's first does, may hold tensors in an ImportError's frames.
                kind = Unlike if len(sys.modules) == self._modules else UnlikeAtFirst
                raise kind("blocks that looked alike ran differently") from None
            group.forward = None
        return result

    def _finish(self, operations: list[Operation], moved: dict[Storage, Operation]) -> None:
        """Check that the rest of the step kept out of the blocks, and release what their passes have not."""
        groups = [group for group in self._groups if group.copied]
        inside = {op for group in groups for call in (*group.run, *group.copied) for op in call.operations}
        copied = {op for group in groups for call in group.copied for op in call.operations}
        weights = {storage for group in groups for call in group.copied for storage in call.weights}
        inner = {call.storages[at] for group in groups for call in group.copied for at in call.edges[2:]}
        views = {call.storages[call.edges[1]] for g in groups if g.output[0].is_view for call in g.copied}
        waiting: list[tuple[list[Storage], list[Storage]]] = []
        for group in groups:
            assert group.forward is not None
            if any(call.owes_backward for call in (*group.run, *group.copied)):
                raise Unlike("backward does not pass through all blocks")
            made = set(group.forward.made) - {group.output[0].storage}
            inner.update(call.storages[at] for call in group.run for at in made)
            for at in sorted(made - {*group.forward.released, *group.run[0].edges}):
                if unseen := [call.storages[at] for call in group.copied if at not in call.released]:
                    waiting.append(([call.storages[at] for call in group.run], unseen))
        ends: dict[Storage, Operation] = {}
        for op in operations:
            if op not in copied:
                if op.phase is not Phase.OPTIMIZER and not weights.isdisjoint(op.reads):
                    raise Unlike("a block's weight is used outside it")
                if op not in inside and not inner.isdisjoint(op.reads):
                    raise Unlike("a block's activation is used outside it")
                if not views.isdisjoint(op.writes):  # autograd treats that apart, and a copy returns no view
                    raise Unlike("a view that a block returns is changed in place")
                if waiting:
                    ends.update(dict.fromkeys(op.releases, op))
            if not moved.keys().isdisjoint(op.releases):
                op.releases = tuple([s for s in op.releases if moved.get(s, op) is op])
        for seen, unseen in waiting:  # such as the weights in autocast's cache
            (end, *others) = set(map(ends.get, seen))
            if end is None or others:
                raise Unlike("blocks leave tensors behind")
            end.releases += tuple(unseen)


def _only_observes(hook: Any) -> bool:
    """Such a hook writes all that it learns into the record, so a copy leaves nothing out."""
    return hasattr(getattr(hook, "__self__", None), "fxmem_only_observes")


def _unwrapped(result: Any) -> tuple[Any, Any]:
    """Return a block's output, and the class and form of the sequence that it stands in, if any."""
    if type(result) not in (tuple, list):
        return result, None
    parts = [part for part in result if part is not None]
    if len(parts) != 1:
        raise Incomparable
    return parts[0], (type(result), [part is not None for part in result])
