"""One stage of a pipeline: its share of the blocks, run by torch's own schedules."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import nn

from fxmem._torch import distributed as private
from fxmem._torch.rewrite import children
from fxmem._utils.pytree import map_leaves, named_tensors
from fxmem.capture.blocks import find_blocks
from fxmem.capture.parallel.job import unrecorded
from fxmem.capture.parallel.limits import batch_size
from fxmem.capture.parallel.rank import Rank
from fxmem.capture.parallel.tensor import on_hidden_states
from fxmem.capture.tensors.subclasses import inner_tensors
from fxmem.errors import InputError
from fxmem.parallel import Mesh

_SAME_SHAPE = "A pipeline needs blocks that run once and keep their input's shape, unlike {}."


def stage_blocks(model: nn.Module, stages: int) -> list[list[str]]:
    """Return the paths of each stage's blocks. The first stages take those that are left over."""
    blocks = find_blocks(model)
    each, extra = divmod(len(blocks), stages)
    ends = [index * each + min(index, extra) for index in range(stages + 1)]
    return [blocks[start:end] for start, end in itertools.pairwise(ends)]


class _Done(BaseException):
    """Leaves the model's forward with the output of the stage's last block."""


class Stage(nn.Module):
    """The model with only some of its blocks.

    The first stage has the weights that are used before the blocks, and the last those that are used after.
    Others run that first part on weights that take no memory, for the masks and positions that it makes.
    """

    def __init__(self, rank: Rank, loop: Any, mesh: Mesh) -> None:
        super().__init__()
        if loop.options.step is not None:
            raise InputError(
                "A pipeline runs its own schedule, so it takes no step=, trainer, evaluate= or generate=."
            )
        self.model, self._rank, self._loop, self._mesh = loop.model, rank, loop, mesh
        self._is_first, self._is_last = mesh.stage == 0, mesh.stage == mesh.pipeline - 1
        self._count, self._turns = mesh.micro_batches or mesh.pipeline, itertools.count()
        self._received: torch.Tensor | None = None
        shares = stage_blocks(loop.model, mesh.pipeline)
        self._blocks = {path: loop.model.get_submodule(path) for share in shares for path in share}
        self._own = shares[mesh.stage]
        self._stack = children(loop.model.get_submodule(self._own[0].rpartition(".")[0]))
        self._members = dict(self._stack)
        before, after = self._probe()
        kept = (before if self._is_first else set()) | (after if self._is_last else set())
        kept |= set().union(*(self._storages(self._blocks[path]) for path in self._own))
        gone = before | after | set().union(*map(self._storages, self._blocks.values()))
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            is_shared = not isinstance(tensor, nn.Parameter) and self._storages(tensor) <= before | after
            if not is_shared and self._storages(tensor) <= gone and self._storages(tensor).isdisjoint(kept):
                tensor.requires_grad_(False)
                for part in inner_tensors(tensor):
                    rank.never_loaded(part)

    def _storages(self, owner: Any) -> set[Any]:
        tensors = (*owner.parameters(), *owner.buffers()) if isinstance(owner, nn.Module) else (owner,)
        return {self._rank.storage_of(part) for tensor in tensors for part in inner_tensors(tensor)}

    def keep_blocks(self, paths: list[str] | None = None) -> None:
        """Take all other blocks out of the stack. By default the stage's own stay."""
        others = {id(block) for path, block in self._blocks.items() if path not in (paths or self._own)}
        self._stack.clear()
        self._stack.update({name: each for name, each in self._members.items() if id(each) not in others})

    def _probe(self) -> tuple[set[Any], set[Any]]:
        """Run a micro-batch through two blocks, off the record. Return what is read before, and after."""
        (path, second, *_), tracker = self._blocks, self._rank.recorder.tracker
        block, marks, shapes = self._blocks[path], [len(tracker.operations)], []
        others: list[torch.Tensor] = []

        def mark(hidden: torch.Tensor) -> torch.Tensor:
            marks.append(len(tracker.operations))
            shapes.append(list(hidden.shape))
            self._dtype = hidden.dtype
            return hidden

        def leave(_: nn.Module, __: Any, output: Any) -> None:
            hidden, *others[:] = named_tensors(output).values()
            mark(hidden)

        def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
            given = named_tensors((args, kwargs)).values()
            if any(each is other and each.is_floating_point() for each in given for other in others):
                raise InputError(f"A pipeline sends one tensor between stages, and {path} hands on more.")

        self.keep_blocks([path, second])
        with (
            on_hidden_states(block, mark),
            block.register_forward_hook(leave),
            self._blocks[second].register_forward_pre_hook(enter, with_kwargs=True),
            self._blocks[second].register_forward_hook(leave),
        ):
            try:
                self._whole_forward(0)
            finally:
                others.clear()
        self.keep_blocks(list(self._blocks))
        if len(shapes) != 3 or shapes[0] != shapes[1]:
            raise InputError(_SAME_SHAPE.format(path))
        self._shape = shapes[0]
        parts = tracker.operations[marks[0] : marks[1]], tracker.operations[marks[3] :]
        tracker.forget(marks[0])
        before, after = ({storage for op in part for storage in op.reads} for part in parts)
        return before, after

    def _whole_forward(self, index: int) -> tuple[Any, Any]:
        loop, size = self._loop, batch_size(self._loop.example_input) or 0

        def part(leaf: Any, _: str) -> Any:
            is_batched = isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (size,)
            return leaf.narrow(0, index * size // self._count, size // self._count) if is_batched else leaf

        batch, target = map_leaves(part, (loop.example_input, loop.target), "")
        with loop.autocast():
            try:
                output = loop.forward(batch=batch)
            except LookupError as error:
                raise InputError(
                    "A pipeline's stage has only some of the blocks, so forward must loop over them and "
                    f"not index them. It raised {error!r}."
                ) from error
            return output, loop.loss_of(output, target) if loop.options.training else None

    def forward(self, received: torch.Tensor) -> torch.Tensor:
        self._received = received
        try:
            output, loss = self._whole_forward(next(self._turns) % self._count)
        except _Done as done:
            return done.args[0]
        finally:
            self._received = None
        result = received.new_zeros((), dtype=torch.float32) if loss is None else loss.float().sum()
        vars(result)["output"] = output  # a stage keeps its output until the micro-batch's backward
        return result

    def connect(self, group: Any) -> Any:
        """Return what runs all micro-batches. This comes after sharding, whose hooks lie inside these."""
        mesh, rank, training = self._mesh, self._rank, self._loop.options.training

        def receive(made: torch.Tensor) -> Any:
            if rank.recorder.handle_of(made).allocation.origin is not None:
                rank.storage_of(made).nbytes = 0
            return self._received

        def send(_: nn.Module, __: Any, output: Any) -> None:
            if list(_hidden(output).shape) != shape:
                raise InputError(_SAME_SHAPE.format(f"those up to {self._own[-1]}"))
            raise _Done(_hidden(output))

        if not self._is_first:
            on_hidden_states(self._blocks[self._own[0]], receive, first=True)
        if not self._is_last:
            self._blocks[self._own[-1]].register_forward_hook(send)
        policy, shape = mesh.mp_policy, self._shape
        dtype = (policy and (policy.output_dtype or policy.param_dtype)) or self._dtype
        shape[1:2] = [size // mesh.tensor if mesh.sequence_parallel else size for size in shape[1:2]]
        library, turns = (
            private.module("pipelining"),
            torch.empty(self._count, 0, device=rank.recorder.device),
        )
        with unrecorded():
            hidden = torch.empty(shape, dtype=dtype, device="meta", requires_grad=training)
            given = torch.empty(1, 0, device="meta") if self._is_first else hidden
            result = torch.empty((), device="meta", requires_grad=training) if self._is_last else hidden
        stage = library.PipelineStage(
            self, mesh.stage, mesh.pipeline, rank.recorder.device, (given,), (result,), group=group
        )
        kind = library.Schedule1F1B if mesh.schedule == "1f1b" and training else library.ScheduleGPipe
        schedule = kind(stage, self._count, loss_fn=(lambda result, _: result + 0) if training else None)

        def run() -> None:
            try:
                schedule.step(
                    *[turns] * self._is_first, target=turns if self._is_last else None, return_outputs=False
                )
            except RuntimeError as error:  # torch's own message only lists the stage's arguments
                raise error.__cause__ or error from None

        return run


def _hidden(output: Any) -> torch.Tensor:
    return next(iter(named_tensors(output).values()))
