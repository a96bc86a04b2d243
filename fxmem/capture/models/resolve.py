"""Tell what kind of model an argument names."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable

from fxmem._utils.display import as_path
from fxmem.capture.models import factories, huggingface, vision
from fxmem.capture.models.example import Example, Sizes
from fxmem.errors import InputError

_ZOOS = {
    "torchvision": (vision.torchvision_names, vision.from_torchvision),
    "timm": (vision.timm_names, vision.from_timm),
}


def load(name: str, sizes: Sizes) -> Example:
    prefix, _, rest = name.partition(":")
    if prefix == "hf":
        return huggingface.from_hub(rest, sizes)
    if prefix in _ZOOS:
        names, build = _ZOOS[prefix]
        if rest.lower() not in (known := names()):
            raise InputError(f"{prefix} has no model {rest!r}.{_suggestion(rest, known)}")
        return build(rest.lower(), sizes)
    if match := re.fullmatch(r"(.+\.py):(\w+)", name):
        return factories.from_factory(as_path(match[1]), match[2], sizes)
    if name.endswith(".py"):
        raise InputError(f"Name the function that builds the model, as in {name}:build.")
    path = as_path(name)
    if os.path.isfile(path / "config.json"):
        return huggingface.from_config(path / "config.json", sizes)
    if os.path.isfile(path) or name.lower().endswith(".json"):
        return huggingface.from_config(path, sizes)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"{name!r} is no model's name, no config.json and no folder that holds one.")
    return huggingface.from_hub(name, sizes) if "/" in name else _by_bare_name(name, sizes)


def _by_bare_name(name: str, sizes: Sizes) -> Example:
    known, absent = [], []
    for zoo, (names, build) in _ZOOS.items():
        try:
            known += names()
        except InputError:
            absent.append(zoo)
        if name.lower() in known:
            return build(name.lower(), sizes)
    if suggestion := _suggestion(name, known):
        raise InputError(f"No model is named {name!r}.{suggestion} For a Hugging Face id write hf:{name}.")
    try:
        return huggingface.from_hub(name, sizes)
    except InputError as error:
        if absent:
            raise InputError(f"{error} If it is a model of {' or '.join(absent)}, install that.") from error
        raise


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name.lower(), sorted(set(known)), n=3, cutoff=0.8)
    return f" Did you mean {' or '.join(close)}?" if close else ""
