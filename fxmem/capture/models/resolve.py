"""Tell what kind of model an argument names."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from typing import Any

from fxmem._utils.display import as_path
from fxmem.capture.models import factories, huggingface, vision
from fxmem.capture.models.configs import file_on_disk, file_on_hub
from fxmem.capture.models.example import Example, Sizes
from fxmem.errors import InputError

_ZOOS = {
    "torchvision": (vision.torchvision_names, vision.from_torchvision),
    "timm": (vision.timm_names, vision.from_timm),
}


def load(name: str, sizes: Sizes, flag: str | None = None, **building: Any) -> Example:
    """`building` are the keywords of `build_model`, and `flag` one that only a model from a config takes."""
    prefix, _, rest = name.partition(":")
    if prefix == "hf":
        return huggingface.from_config(file_on_hub(rest), sizes, rest, **building)
    if prefix in _ZOOS:
        names, build = _ZOOS[prefix]
        if rest.lower() not in (known := names()):
            raise InputError(f"{prefix} has no model {rest!r}.{_suggestion(rest, known)}")
        _refuse(flag)
        return build(rest.lower(), sizes)
    if match := re.fullmatch(r"(.+\.py):(\w+)", name):
        _refuse(flag)
        return factories.from_factory(as_path(match[1]), match[2], sizes)
    if name.endswith(".py"):
        raise InputError(f"Name the function that builds the model, as in {name}:build.")
    file = file_on_disk(name)
    if file is None and "/" not in name:
        return _by_bare_name(name, sizes, flag, building)
    return huggingface.from_config(file or file_on_hub(name), sizes, None if file else name, **building)


def _by_bare_name(name: str, sizes: Sizes, flag: str | None, building: dict[str, Any]) -> Example:
    known, absent = [], []
    for zoo, (names, build) in _ZOOS.items():
        try:
            known += names()
        except InputError:
            absent.append(zoo)
        if name.lower() in known:
            _refuse(flag)
            return build(name.lower(), sizes)
    if suggestion := _suggestion(name, known):
        raise InputError(f"No model is named {name!r}.{suggestion} For a Hugging Face id write hf:{name}.")
    try:
        file = file_on_hub(name)
    except InputError as error:
        if absent:
            raise InputError(f"{error} If it is a model of {' or '.join(absent)}, install that.") from error
        raise
    return huggingface.from_config(file, sizes, name, **building)


def _refuse(flag: str | None) -> None:
    if flag is not None:
        raise InputError(f"{flag} applies only to a Hugging Face id or a config.json.")


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name.lower(), sorted(set(known)), n=3, cutoff=0.8)
    return f" Did you mean {' or '.join(close)}?" if close else ""
