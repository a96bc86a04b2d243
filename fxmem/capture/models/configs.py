"""A transformers config from a hub id, a folder, a config.json or a config object."""

from __future__ import annotations

import copy
import difflib
import os
import re
from pathlib import Path
from typing import Any

from fxmem._utils.display import as_path
from fxmem._utils.files import read_json
from fxmem.capture.models.example import library
from fxmem.capture.models.sizes import check_file, check_object
from fxmem.errors import InputError

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def read_config(source: Any, notes: list[str]) -> Any:
    """Return a config of one's own to build from, and add to `notes` what of it is not followed."""
    if isinstance(source, library("transformers").PretrainedConfig):
        try:
            check_object(source)
        except InputError as error:
            raise InputError(f"The config does not describe a model: {error}") from error
        return copy.deepcopy(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "The source must be a Hugging Face id, a folder, a config.json or a transformers config, "
            f"not {type(source).__name__}."
        )
    return _from_file(file_on_disk(source) or file_on_hub(source), notes)


def file_on_disk(name: str | os.PathLike[str]) -> Path | None:
    """Return the config file that `name` stands for, unless it may be a hub id."""
    path = as_path(name)
    if os.path.isfile(path / "config.json"):
        return path / "config.json"
    if os.path.isfile(path) or path.suffix.lower() == ".json":
        return path
    if not isinstance(name, str) or not HUB_ID.fullmatch(name):
        raise InputError(f"{str(name)!r} is no model's name, no config.json and no folder that holds one.")
    return None


def file_on_hub(name: Any) -> Path:
    library("transformers")
    try:
        return Path(library("huggingface_hub").hf_hub_download(name, "config.json"))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name!r} is no file, and Hugging Face gave no config.json for it: {cause} "
            "A gated model needs `hf auth login`; a config.json on disk works too."
        ) from error


def _from_file(file: Path, notes: list[str]) -> Any:
    transformers, data = library("transformers"), read_json(file, InputError)
    if not isinstance(data, dict) or not isinstance(kind := data.get("model_type"), str) or not kind:
        raise InputError(f'{file} is not a transformers config: it has no "model_type".')
    if kind not in transformers.CONFIG_MAPPING:
        close = difflib.get_close_matches(kind.lower(), transformers.CONFIG_MAPPING.keys(), n=1, cutoff=0.8)
        raise InputError(
            f"{file}: transformers {transformers.__version__} has no model type {kind!r}"
            f"{f' (it has {close[0]!r})' if close else ''}, and fxmem runs no remote code. "
            "Upgrade transformers, or build the model yourself (for the command, in a file.py:factory)."
        )
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(_local(data, notes))
        notes += check_file(config, data)
    except Exception as error:
        raise InputError(f"{file} does not describe a model: {error}") from error
    return config


def _local(data: Any, notes: list[str]) -> Any:
    """Return a config without the settings that would fetch weights or kernels."""
    if not isinstance(data, dict):
        return data
    kept = {}
    for key, value in data.items():
        if key.endswith(("_implementation", "_implementation_internal")):
            if value not in (None, "eager", "sdpa"):
                notes.append(f"The config's {key}, {value}, is not followed.")
                continue
        elif key == "auto_map":
            notes.append("The config names remote code, which is not run; this is transformers' own model.")
            continue
        kept[key] = False if key == "use_pretrained_backbone" else _local(value, notes)
    return kept
