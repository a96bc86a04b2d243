"""The adapter for transformers: its models fill a key-value cache in training unless told not to."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass
from typing import Any

from torch import nn

_SWITCH = "use_cache"
_CACHES = ("cache", "past_key_values", "cache_params")

WARNING = (
    "Training calls no longer fill a key-value cache, which regions could not repeat; the config's use_cache "
    "is unchanged. A call with use_cache=True gets its cache, and saves no memory where that is written."
)


@dataclass(frozen=True, slots=True)
class CacheSwitch:
    """Turns off the cache of a call that neither asks for one nor passes one."""

    names: tuple[str, ...]  # of the forward's positional parameters

    def turn_off(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        if any(given.get(name) is not None for name in (_SWITCH, *_CACHES)):
            return args, kwargs
        if _SWITCH in self.names[: len(args)]:
            position = self.names.index(_SWITCH)
            return (*args[:position], False, *args[position + 1 :]), kwargs
        return args, {**kwargs, _SWITCH: False}


def cache_switch(module: nn.Module, cls: Any) -> CacheSwitch | None:
    """Return the switch of a model of class `cls` that fills a cache by default; None for other modules."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(module, library.PreTrainedModel):
        return None
    config: Any = module.config
    if not (getattr(config, _SWITCH, False) or getattr(config.get_text_config(), _SWITCH, False)):
        return None
    parameters = list(inspect.signature(cls.forward).parameters.values())[1:]
    if not any(parameter.name == _SWITCH for parameter in parameters):
        return None
    return CacheSwitch(tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD))
