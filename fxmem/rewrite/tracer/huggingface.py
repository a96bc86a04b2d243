"""The tracer's adapter for transformers: what its models have in common that their code does not show."""

from __future__ import annotations

import contextvars
import sys
import types
from typing import Any

_LEAF_METHODS = ("warn_if_padding_and_no_attention_mask",)
_RESULT_FLAGS = (
    *("output_hidden_states", "output_attentions", "output_router_logits"),
    *("return_dict", "use_cache", "tie_last_hidden_states"),
)


def _is_a(cls: type, module_name: str, name: str) -> bool:
    return issubclass(cls, getattr(sys.modules.get(f"transformers.{module_name}"), name, ()))


def builds_mask(function: types.FunctionType) -> bool:
    return function.__module__ == "transformers.masking_utils"


def is_leaf(function: types.FunctionType) -> bool:
    """Does this function build a mask, compute a loss or warn? These read values, take the config, and
    change nothing that a forward reads afterwards."""
    home = function.__module__ or ""
    is_method = home == "transformers.modeling_utils" and function.__name__ in _LEAF_METHODS
    return is_method or builds_mask(function) or home.startswith("transformers.loss.")


def is_output_base(cls: type) -> bool:
    return (cls.__module__, cls.__name__) == ("transformers.utils.generic", "ModelOutput")


def is_output(cls: type) -> bool:
    return _is_a(cls, "utils.generic", "ModelOutput")


def is_cache(cls: type, field: str) -> bool:
    """Is this the field in which a model's result holds its key-value cache? A graph only hands it on."""
    return is_output(cls) and field in ("cache", "past_key_values", "cache_params")


def is_registry(value: Any) -> bool:
    """Is this the table of what each class can record? It grows with every model that the process builds,
    and a class's entry stays the same."""
    return _is_a(type(value), "utils.output_capturing", "_CanRecordRegistry")


def is_bookkeeping(frame: types.FrameType) -> bool:
    """Is this a method of that table, or one that ModelOutput gives its subclasses? Their results follow
    from their arguments, though they name tables of all the classes that were ever loaded."""
    code = frame.f_code
    if not code.co_argcount or code.co_varnames[0] != "self":
        return False
    owner = frame.f_locals.get("self")
    is_inherited = frame.f_globals.get("__name__") == "transformers.utils.generic"
    return is_registry(owner) or (is_inherited and is_output(type(owner)))


def is_idle(variable: contextvars.ContextVar[Any], value: Any) -> bool:
    """Is this the collector of hidden states and attentions, with nothing to collect? A backbone sets it
    in every call, and the hooks that read it treat an empty one as none."""
    return variable.name == "output_collector" and type(value) in (dict, type(None)) and not value


def is_config(value: Any) -> bool:
    return _is_a(type(value), "configuration_utils", "PretrainedConfig")


def result_flags(model: Any, passed: tuple[str, ...]) -> str:
    """Return the settings that decide which fields a model's result has, but for those that a call passes."""
    flags = _config_flags(model.config, passed)
    # Its own gradient checkpointing, which a trainer may switch on later, takes the cache out of the result.
    if "use_cache" in flags and any(vars(part).get("gradient_checkpointing") for part in model.modules()):
        return f"{flags} gradient_checkpointing"
    return flags


def _config_flags(config: Any, passed: tuple[str, ...]) -> str:
    flags = [
        f"{name}={getattr(config, name)}"
        for name in _RESULT_FLAGS
        if name not in passed and getattr(config, name, None)
    ]
    parts = [getattr(config, name, None) for name in config.sub_configs]
    return " ".join(flags + [f"({_config_flags(part, passed)})" for part in parts if part is not None])


def is_inferred(config: Any, name: str) -> bool:
    """Is this a setting that the first call infers and stores, and does it hold no other choice?"""
    if name != "problem_type" or not is_config(config):
        return False
    return config.problem_type is None or (config.problem_type == "regression") == (config.num_labels == 1)
