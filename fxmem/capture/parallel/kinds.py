"""Which ranks of a mesh differ enough to be captured one by one."""

from __future__ import annotations

from torch import nn

from fxmem.capture.parallel import tensor
from fxmem.capture.parallel.limits import why_impossible
from fxmem.capture.parallel.pipeline import stage_blocks
from fxmem.errors import InputError
from fxmem.parallel import Mesh

_ALIKE = 0.02  # of the first rank's weights


def stage_ranks(model: nn.Module, mesh: Mesh) -> list[int]:
    """Return the first rank of each stage that may need most.

    A middle stage with the same weights as an earlier one has no more micro-batches under way.
    """
    if reason := why_impossible(model, mesh):
        raise InputError(reason)
    stages: dict[object, int] = {}
    for stage, paths in enumerate(stage_blocks(model, mesh.pipeline)):
        shapes = tuple(
            (p.shape, p.requires_grad) for path in paths for p in model.get_submodule(path).parameters()
        )
        stages.setdefault(shapes if 0 < stage < mesh.pipeline - 1 else stage, stage)
    return [stage * mesh.world_size // mesh.pipeline for stage in stages.values()]


def has_uneven_shards(model: nn.Module, mesh: Mesh) -> bool:
    """Say whether the last rank of a stage holds notably fewer weights than the first."""
    styles = tensor.tensor_plan(model, mesh) if mesh.tensor > 1 else {}
    first = last = 0.0
    for name, weight in model.named_parameters():
        rows = len(weight) if weight.dim() else 1
        most, least, row = rows, rows, weight.numel() / max(rows, 1)
        style = styles.get(name.rpartition(".")[0])
        by_rows = style in (*tensor.COLWISE[:3], "embedding_rowwise")
        row /= mesh.tensor if style in tensor.ROWWISE[:3] else 1
        for ranks in (mesh.tensor if by_rows else 1, mesh.shard * mesh.context):
            most, least = -(-most // ranks), max(0, least - -(-least // ranks) * (ranks - 1))
        first, last = first + most * row, last + least * row
    return last < (1 - _ALIKE) * first
