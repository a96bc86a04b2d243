"""Tiling as a technique: its settings, and the wrapper that proves each new kind of call first."""

from __future__ import annotations

import logging
import re
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxmem._torch import rewrite as private
from fxmem.capture.sandbox.wrapped_models import is_on_other_tensors
from fxmem.config import OptimizationMode
from fxmem.devices.catalogue import resolve_device
from fxmem.recipes import Recipe, all_of, require
from fxmem.rewrite.checkpoint.regions import Site, checkpoint
from fxmem.rewrite.techniques.base import Call, Context, Label, Technique, Wrapper, label
from fxmem.rewrite.techniques.tiling.forms import Form, NotTiled, settings_of, state_of
from fxmem.rewrite.techniques.tiling.proof import Proof, prove
from fxmem.rewrite.techniques.tiling.propose import tiled_modules
from fxmem.rewrite.techniques.tiling.tiles import TiledCall

logger = logging.getLogger("fxmem")
_MOST_VERDICTS = 1024


@label
def tiles_in(model: nn.Module, path: str, tiles: int) -> None:
    """A label: the module at `path` runs on a slice of the tokens at a time."""


@dataclass(frozen=True)
class Tiling(Technique):
    """Position-wise modules run, and are recomputed, a slice of the tokens at a time."""

    key = "tiling"

    paths: tuple[str, ...]
    tiles: tuple[int, ...]  # for each path; a short call has fewer, and one tile is a plain region

    def __post_init__(self) -> None:
        require(all_of(self.paths, str) and all(self.paths), f"the tiled modules are {self.paths!r}")
        is_valid = all_of(self.tiles, int) and len(self.tiles) == len(self.paths)
        require(is_valid and all(count > 0 for count in self.tiles), f"the tiles are {self.tiles!r}")

    @classmethod
    def propose(cls, context: Context) -> Tiling | None:
        step, chosen = context.step, {}
        if not context.config.tiles or not step.options.training:
            return None
        why = "no module is position-wise and has enough tokens to gain by it"
        if step.example_input is None:
            why = "that takes an example input"
        elif context.config.mode is OptimizationMode.CONSERVATIVE:
            why = "CONSERVATIVE recomputes no matmul"
        else:
            model = context.apply(step.model, Recipe(techniques=context.techniques))
            taken = [path for technique in context.techniques for path in technique.modules]
            chosen = tiled_modules(step.replace(model=model), context.blocks, taken)
        if not chosen and context.config.use_tiling:
            context.warnings.append(f"Nothing is tiled: {why}.")
        return cls(tuple(chosen), tuple(chosen.values())) if chosen else None

    @property
    def modules(self) -> tuple[str, ...]:
        return self.paths

    def wrappers(self, model: nn.Module) -> list[tuple[str, Wrapper]]:
        verdicts: dict[Hashable, Proof | str] = {}
        last = {_kind(path, model.get_submodule(path)): path for path in self.paths}.values()
        pairs = zip(self.paths, self.tiles, strict=True)
        return [(path, _Tiled(path, tiles, verdicts, path in last)) for path, tiles in pairs]

    def labels(self) -> list[Label]:
        return [(tiles_in, (path,), {"tiles": n}) for path, n in zip(self.paths, self.tiles, strict=True)]

    def describe(self) -> list[tuple[str, str]]:
        return [("Tiled", f"{len(self.paths)} modules, in up to {max(self.tiles, default=0)} tiles")]


def _place(path: str) -> str:
    return re.sub(r"\d+", "", path)


def _kind(path: str, module: nn.Module) -> Hashable:
    """What the modules in the same place of like blocks share."""
    return _place(path), tuple((each.shape, each.requires_grad) for each in module.parameters())


class _Tiled(Wrapper):
    """A call that is not tiled is one region."""

    def __init__(self, path: str, tiles: int, verdicts: dict[Hashable, Proof | str], is_last: bool) -> None:
        self._site, self._tiles, self._verdicts = Site(path), tiles, verdicts
        self._is_last, self._warned = is_last, False  # of its kind

    def likeness(self) -> tuple[Any, Site]:
        return (_Tiled, self._tiles), self._site

    def for_copy(self) -> _Tiled:
        return _Tiled(self._site.name, self._tiles, self._verdicts, self._is_last)

    def run(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        tiled = None if torch.compiler.is_compiling() else _prepared(self, module, call, args, kwargs)
        if tiled is not None:
            return _run(tiled[0], module, tiled[1], _place(self._site.name), self._is_last)
        return checkpoint(self._site, state_of(module), lambda *a, **k: call(a, k), *args, **kwargs)

    def prepare(
        self, module: nn.Module, call: Call, args: Any, kwargs: Any
    ) -> tuple[TiledCall, list[torch.Tensor]] | None:
        if self._tiles == 1 or not private.saved_tensor_hooks_allowed() or private.is_batching_or_dual():
            return None
        try:
            form, tensors = Form.of(args, kwargs)
            if len(lengths := form.lengths(self._tiles)) < 2:
                return None
            draws = self._draws(module, form, lengths, tensors[0].device)
        except NotTiled as reason:
            if not (self._warned or is_on_other_tensors()):
                self._warned = True
                text = "%s is not tiled in this call, so the planned memory may not hold: %s."
                logger.warning(text, self._site.name, reason)
            return None
        return TiledCall(self._site, call, form, lengths, draws), tensors

    def _draws(self, module: nn.Module, form: Form, lengths: list[int], device: torch.device) -> bool:
        """Say whether the call has dropout, or raise NotTiled if it is not proved position-wise."""
        key = form, len(lengths), device, settings_of(module)
        if is_on_other_tensors():  # captures do not nest, and their gradients are not used
            return True
        if (verdict := self._verdicts.get(key)) is None:
            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts.clear()
            # Another thread has none of this one's modes, hooks and profilers.
            with ThreadPoolExecutor(1) as pool:
                try:
                    verdict = pool.submit(prove, module, form, lengths, resolve_device(device)).result()
                except NotTiled as reason:
                    verdict = str(reason)
            self._verdicts[key] = verdict
        if isinstance(verdict, str):
            raise NotTiled(verdict)
        return verdict.draws


_prepared, _run = private.uncompiled(_Tiled.prepare), private.uncompiled(TiledCall.run)
