"""Forward hooks inside a region fire once: in forward, and not again when the region is recomputed."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import is_
from typing import Any

import torch
from torch import nn

from fxmem._torch import rewrite as private
from fxmem._torch.distributed import is_fsdps
from fxmem.rewrite.state.arg_spec import leaves, tensors_in
from fxmem.rewrite.state.rng import Draws
from fxmem.rewrite.state.snapshots import Snapshot
from fxmem.rewrite.state.uncounted import BypassWatch, originals_of

# These hooks are part of the computation (weight norm, pruning, tensor parallelism), and their state is
# the module's; or they are a profiler's, which is to see the recomputation.
_RECOMPUTED = ("torch.nn.utils.", "torch.distributed.", "torch.ao.", "torch.utils.")


class Hooks:
    """The forward hooks that a region's modules had when it was entered."""

    def __init__(self, snapshot: Snapshot, compares: bool) -> None:
        """With `compares`, a hook's tensors are read before and after it, which shows any write."""
        self._compares = compares
        self.bypassed = False  # such a comparison showed one
        self.assigned: list[torch.Tensor] = []  # the tensors whose `.data` a hook has set
        self.interfered = False  # a hook did more than look, so the region cannot be recomputed without it
        self._snapshot = snapshot
        self._at_entry = {
            (id(module), key): dict(vars(module)[key])
            for module in snapshot.hooked
            for key in private.FORWARD_HOOKS
        }
        tables = [vars(module)[key] for module in snapshot.hooked for key in private.FORWARD_HOOKS]
        self.tables = [*tables, *private.global_forward_hooks()] if has_global_hooks() else tables

    def watched(self, draws: Draws) -> AbstractContextManager[None]:
        """Notice hooks that interfere, and leave what hooks save for backward out of the region."""
        return _replaced(self.tables, lambda hook: self._watch(hook, draws))

    def silenced(self) -> AbstractContextManager[None]:
        """Replace the hooks, inside `Snapshot.rolled_back`. A silent one stays in each place, so that
        guards decide as they did in forward."""
        for module in self._snapshot.modules:
            attributes = vars(module)
            for key in private.FORWARD_HOOKS:
                hooks = self._at_entry.get((id(module), key), {})
                if hooks or attributes[key]:
                    attributes[key] = OrderedDict(  # forward may add one, whose handle refers to this weakly
                        (h, hook if _is_recomputed(hook) else _silent) for h, hook in hooks.items()
                    )
        return _replaced(private.global_forward_hooks(), lambda _: _silent)

    def _watch(self, hook: Callable[..., Any], draws: Draws) -> Callable[..., Any]:
        def watched_hook(module: nn.Module, *given: Any) -> Any:
            before, mark, drawn = leaves(given), self._snapshot.mark(), draws.now()
            versions = _versions(before)
            originals = originals_of(tensors_in(given) if self._compares else ())
            saving = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
            with saving, BypassWatch() as watch:
                result = hook(module, *given)
            wrote = watch.saw_a_write()
            self.assigned += watch.assigned
            self.bypassed |= not wrote and any(original.was_bypassed() for original in originals)
            after = leaves(given)
            self.interfered |= (
                wrote
                or self.bypassed
                or not (result is None or result is given[-1])
                or len(before) != len(after)
                or not all(map(is_, before, after))
                or versions != _versions(before)
                or self._snapshot.changed(mark)
                or bool(drawn.moved())
            )
            return result

        return watched_hook


def has_global_hooks() -> bool:
    """Has the user a hook on all modules? Those of torch's own profilers only look."""
    return any(
        not _is_recomputed(hook) for table in private.global_forward_hooks() for hook in table.values()
    )


def has_users_hooks(module: nn.Module) -> bool:
    hooks = (hook for key in private.CALL_HOOKS for hook in vars(module).get(key, {}).values())
    return any(not str(getattr(hook, "__module__", "")).startswith(("torch.", "fxmem.")) for hook in hooks)


def is_sharded(module: nn.Module) -> bool:
    return any(map(is_fsdps, vars(module)[private.FORWARD_HOOKS[0]].values()))


@contextmanager
def _replaced(tables: Iterable[dict[int, Any]], replace: Callable[[Any], Any]) -> Iterator[None]:
    """Replace the user's hooks in place, so that their handles still work, and for this thread alone."""
    thread = threading.get_ident()

    def either(replacement: Any, hook: Any) -> Any:
        return lambda *given: (replacement if threading.get_ident() == thread else hook)(*given)

    entries = [(t, handle, hook) for t in tables for handle, hook in t.items() if not _is_recomputed(hook)]
    try:
        for table, handle, hook in entries:
            table[handle] = either(replace(hook), hook)
        yield
    finally:
        for table, handle, hook in entries:
            if handle in table:
                table[handle] = hook


def _versions(values: list[Any]) -> list[int]:
    return [private.version(value) for value in values if isinstance(value, torch.Tensor)]


def _is_recomputed(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_RECOMPUTED)


def _silent(*_: Any) -> None:
    return None
