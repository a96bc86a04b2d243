"""Put networks that were wrapped one by one under one plan, once their calls show them in one loop."""

from __future__ import annotations

import threading
import weakref

from typing_extensions import Self

from fxmem.budgets import Budget
from fxmem.rewrite.techniques.mixed_precision import Casts
from fxmem.training.loop.checks import Checks
from fxmem.training.model_patch import Watcher
from fxmem.training.planning_copy import device_of, networks_of


class _Last(threading.local):
    scope: weakref.ref[Joining] | None = None  # the one whose network this thread called last


_last = _Last()


class Joining(Checks):
    _watcher: Watcher
    _was_called = False

    def _joined(self) -> Self | None:
        """Return a new scope for this one's networks and another's, if their calls show them in one loop."""
        if not self._has_limit or self.policy.scaled or self._options.parallel is not None:
            return None
        other, before = _last.scope() if _last.scope else None, self._was_called
        _last.scope, self._was_called = weakref.ref(self), True
        if other is self or other is None or other._log is None or not other._is_whole():
            return None
        assert self._log is not None
        if not (before or other._log.is_open()) or device_of(other.model) != device_of(self.model):
            return None
        logs = other._log, self._log
        members = tuple(member for scope in (other, self) for member in scope._members or [scope])
        for scope in (other, self):
            if scope._members:
                scope.stop(quietly=False)
        budgets = [member._budget for member in members if member._budget is not None]
        sizes, shares = (
            [getattr(b, name) for b in budgets if getattr(b, name)] for name in ("nbytes", "share")
        )
        first, networks = members[0], [network for member in members for network in networks_of(member.model)]
        optimizers = [optimizer for member in members for optimizer in member.optimizers]
        settings = {
            "device": first._options.device,
            "accumulation": max(m._options.accumulation for m in members),
        }
        joint = type(self)(
            networks, optimizers or None, first._planning_config(casts=False), None, None, settings
        )
        joint._budget = Budget(nbytes=min(sizes)) if sizes else Budget(share=min(shares)) if shares else None
        joint._casts = tuple(c for member in members for c in member._casts or [Casts.of(member._recipe)])
        joint._members, joint._has_limit, joint.name = members, True, first.name
        joint.notes = list(dict.fromkeys(note for member in members for note in member.notes))
        joint._watcher.sees_compiled = True
        joint._distrust()
        joint.start()
        assert joint._log is not None
        joint._log.take_over(logs)
        for member in members:
            member.joint = joint
        _last.scope = weakref.ref(joint)
        return joint
