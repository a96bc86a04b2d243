"""Refuse a config whose sizes transformers would replace with those of another model.

transformers gives an absent field its class's default, and keeps a misspelt one as a spare attribute. It
writes every field of a config.json's top level. Some releases wrote a nested config as its differences from
the defaults (CLIP, LLaVA, Gemma 3), so only there may a size be left out.
"""

from __future__ import annotations

import difflib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fxmem.errors import InputError

_WIDTH = r"hidden_sizes?|d_model|n_embd|dim|emb(ed)?_dims?"
_MLP = r"(moe_|shared_expert_)?intermediate_size|(encoder_|decoder_)?ffn_dim|d_ff|n_inner|hidden_dim"
_SIZE = re.compile(
    rf"{_WIDTH}|{_MLP}|vocab_size|image_size|patch_size|head_dim|d_kv|(kv|q)_lora_rank|state_size|depths?"
    r"|(num|n|encoder|decoder)_(hidden_|decoder_)?layers?"
    r"|(num|n|encoder|decoder)_(attention_|key_value_)?heads?"
    r"|(num|n)_(local_|routed_)?experts(_per_tok)?"
)
_MOST_DEFAULTS_IN_A_DIFF = 3  # a diff states none, but defaults have changed since some were written


def check_file(config: Any, data: Mapping[str, Any], path: str = "") -> list[str]:
    """Hold `config` against the JSON that it came from. Return a note for each part that is a diff."""
    defaults = _defaults(config)
    given = {config.attribute_map.get(key, key): value for key, value in data.items()}
    left_out = {name: value for name, value in _at_default(config).items() if name not in given}
    _check_spelling(config, given, left_out, path)
    for name, value in given.items():
        if _SIZE.fullmatch(name) and name in defaults and isinstance(value, int) and value < 0:
            raise InputError(f"its {path}{name} is {value}.")

    notes = []
    if taken := {name: value for name, value in left_out.items() if value}:
        listed = ", ".join(f"{path}{name}={value}" for name, value in taken.items())
        if not path or not _is_diff(given, defaults, taken):
            raise InputError(
                f"it gives no {', '.join(path + name for name in taken)}, and transformers would put another "
                f"model's in its place ({listed}). Write each size into the file."
            )
        notes.append(f"The config leaves these at transformers' defaults: {listed}.")
    for name, part in _parts(config):
        if isinstance(data.get(name), Mapping):
            notes += check_file(part, data[name], f"{path}{name}.")
        elif not path:  # older multimodal files hold the language model's sizes at the top level
            try:
                notes += check_file(part, data)
            except InputError as error:
                raise InputError(f"it has no {name}, and {error}") from error
    return notes


def check_object(config: Any, path: str = "") -> None:
    """Refuse a misspelt size. What a config object was not given is no longer known."""
    _check_spelling(config, vars(config), _at_default(config), path)
    for name, part in _parts(config):
        check_object(part, f"{path}{name}.")


def _defaults(config: Any) -> dict[str, Any]:
    return {name: each.default for name, each in inspect.signature(type(config)).parameters.items()}


def _at_default(config: Any) -> dict[str, Any]:
    """Return the sizes that may be their class's default. None is for one that follows from the others."""
    return {
        name: default
        for name, default in _defaults(config).items()
        if _SIZE.fullmatch(name) and (default is None or _same(vars(config).get(name), default))
    }


def _parts(config: Any) -> Iterator[tuple[str, Any]]:
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            yield name, part


def _check_spelling(config: Any, given: Mapping[str, Any], sizes: Mapping[str, Any], path: str) -> None:
    spellings = {_letters(name): name for name in sizes}
    spellings |= {_letters(alias): name for alias, name in config.attribute_map.items() if name in sizes}
    for key in sorted(given.keys() - _defaults(config).keys()):
        for close in difflib.get_close_matches(_letters(key), spellings, n=1, cutoff=0.85):
            name = spellings[close]
            is_another_setting = f"_{name}" in key or f"{name}_" in key  # such as mm_hidden_size
            if not is_another_setting and not _same(given[key], vars(config).get(name)):
                raise InputError(
                    f"transformers ignores its {path + key!r} for a {config.model_type}. "
                    f"Did you mean {path}{name}?"
                )


def _is_diff(given: Mapping[str, Any], defaults: Mapping[str, Any], taken: Mapping[str, Any]) -> bool:
    """A part that spells out its defaults is no diff, nor one with an MLP narrower than the default."""
    stated = sum(bool(value) and _same(value, defaults.get(name)) for name, value in given.items())
    widths = [value for name, value in taken.items() if re.fullmatch(_WIDTH, name) and type(value) is int]
    mlp = given.get("intermediate_size")
    return stated <= _MOST_DEFAULTS_IN_A_DIFF and not (type(mlp) is int and any(w > mlp for w in widths))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower()).replace("kv", "keyvalue")


def _same(first: Any, second: Any) -> bool:
    """JSON has no tuples."""
    first, second = (list(value) if isinstance(value, tuple) else value for value in (first, second))
    return bool(first == second)
