"""Read the entries of a DeepSpeed config that decide memory. DeepSpeed itself is not imported.

Names and defaults: runtime/config.py and runtime/zero/config.py of DeepSpeed 0.20. "auto":
integrations/deepspeed.py of transformers.
"""

from __future__ import annotations

import copy
import difflib
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fxmem.errors import InputError

ZERO = "zero_optimization"
SIZES = {  # in elements; DeepSpeed also takes those that start with stage3_ without it
    "reduce_bucket_size": 500_000_000,
    "sub_group_size": 1_000_000_000,
    "stage3_prefetch_bucket_size": 50_000_000,
    "stage3_param_persistence_threshold": 100_000,
    "stage3_model_persistence_threshold": 2**63,
    "stage3_max_live_parameters": 1_000_000_000,
    "stage3_max_reuse_distance": 1_000_000_000,
}
_OF_WIDTH = {  # what Accelerate and the Trainer put for "auto"
    "reduce_bucket_size": lambda width: width * width,
    "stage3_prefetch_bucket_size": lambda width: int(0.9 * width * width),
    "stage3_param_persistence_threshold": lambda width: 10 * width,
}
_SWITCHES = ("overlap_comm", "contiguous_gradients", "reduce_scatter", "round_robin_gradients")
_OFFLOADS = {"offload_optimizer": "cpu_offload", "offload_param": "cpu_offload_param"}  # with older names
_NOT_MODELLED = {  # with the values that leave each off
    **{
        f"{ZERO}.zero_quantized_{what}": (False,) for what in ("weights", "nontrainable_weights", "gradients")
    },
    f"{ZERO}.zero_hpz_partition_size": (0, 1),
    f"{ZERO}.mics_shard_size": (-1, 0),
    f"{ZERO}.stage3_module_granularity_threshold": (0,),
    f"{ZERO}.offload_optimizer.ratio": (1,),
    f"{ZERO}.offload_optimizer.super_offload": (False,),
    f"{ZERO}.zenflow": (),
    f"{ZERO}.reflow": (),
    "fp16.fp16_master_weights_and_grads": (False,),
    "bf16.bf16_master_weights_and_grads": (False,),
    "tensor_parallel.autotp_size": (0, 1),
    "sequence_parallel_size": (1,),
    "expert_parallel.enabled": (False,),
    "torch_autocast.enabled": (False,),
    "compile.deepcompile": (False,),
    "amp.enabled": (False,),
}
_DTYPES = {
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("bf16", "bfp16", "bfloat16"), torch.bfloat16),
}
_WORDS = {"true": True, "false": False}
_STRING = r'("(?:\\.|[^"\\\n])*")'
_COMMENTS = re.compile(rf"{_STRING}|(?://|#)[^\n]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMAS = re.compile(rf"{_STRING}|,(?=\s*[}}\]])")
_MOST_BYTES = 2**20


class DeepSpeedConfig:
    """A checked config. An entry that is absent, null or "auto" has no value.

    >>> config = DeepSpeedConfig({"zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"}})
    >>> config.count("zero_optimization.stage"), config.size("reduce_bucket_size", width=4096)
    (3, 16777216)
    """

    def __init__(self, source: Any) -> None:
        self.entries = _entries(source)
        zero = self.entries.get(ZERO)
        if isinstance(zero, bool):  # the first releases' way to ask for stage 1
            zero = self.entries[ZERO] = {"stage": int(zero)}
        for path, off in _NOT_MODELLED.items():
            if (value := self.value(path)) not in (None, *off):
                raise InputError(f"The DeepSpeed config has {path}={value!r}, which fxmem does not model.")
        known = [*SIZES, *(name.removeprefix("stage3_") for name in SIZES), *_SWITCHES, *_OFFLOADS, "stage"]
        for name in zero if isinstance(zero, dict) else ():
            if name not in known and (close := difflib.get_close_matches(str(name), known, 1, 0.88)):
                raise InputError(f"The DeepSpeed config has {ZERO}.{name}. Did you mean {close[0]}?")
        if self.switch("fp16.enabled") and self._bf16():
            raise InputError("The DeepSpeed config enables both fp16 and bf16.")
        for name in SIZES:
            self.size(name, None)
        for name in _SWITCHES:
            self.switch(f"{ZERO}.{name}")

    def _raw(self, path: str) -> Any:
        value: Any = self.entries
        for name in path.split("."):
            if not isinstance(value, dict) and value not in (None, "auto"):
                section = path.partition(f".{name}")[0]
                raise InputError(f"In the DeepSpeed config, {section} must be an object, not {value!r}.")
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def value(self, path: str) -> Any:
        value = self._raw(path)
        return None if value == "auto" else _WORDS.get(value.lower(), value) if type(value) is str else value

    def switch(self, path: str) -> bool | None:
        if (value := self.value(path)) not in (None, True, False):
            raise _wrong(path, value, "true or false")
        return None if value is None else bool(value)

    def count(self, path: str, least: int = 0) -> int | None:
        if (value := self.value(path)) is None:
            return None
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not least <= number < math.inf:
            raise _wrong(path, value, f"a number, {least} or more")
        return int(number)

    def choice(self, path: str, choices: Mapping[str, Any]) -> Any:
        if (value := self.value(path)) is None:
            return None
        if (name := str(value).lower().removeprefix("torch.")) not in choices:
            raise _wrong(path, value, f"one of {', '.join(choices)}")
        return choices[name]

    def dtype(self, path: str) -> torch.dtype | None:
        return self.choice(path, _DTYPES)

    def size(self, name: str, width: int | None) -> int:
        """`width` is the model's hidden size, if it has one."""
        for path in (f"{ZERO}.{name}", f"{ZERO}.{name.removeprefix('stage3_')}"):
            if (given := self.count(path, int(name == "reduce_bucket_size"))) is not None:
                return given
        return _OF_WIDTH[name](width) if width and name in self.sizes_of_width else SIZES[name]

    @property
    def sizes_of_width(self) -> list[str]:
        return [name for name in _OF_WIDTH if self._raw(f"{ZERO}.{name}") == "auto"]

    def offload(self, name: str) -> str | None:
        """Return "cpu" or "nvme" if the optimizer, or the parameters, are offloaded."""
        device = self.choice(f"{ZERO}.{name}.device", {"none": None, "cpu": "cpu", "nvme": "nvme"})
        return device or ("cpu" if self.switch(f"{ZERO}.{_OFFLOADS[name]}") else None)

    def _bf16(self) -> bool | None:
        return self.switch("bf16.enabled" if "bf16" in self.entries else "bfloat16.enabled")

    def precision(self, asked: torch.dtype | None) -> torch.dtype | None:
        """Return the weights' 16-bit dtype. What is `asked` for fills in an entry with no value."""
        enabled = {torch.float16: self.switch("fp16.enabled"), torch.bfloat16: self._bf16()}
        filled = asked if asked in enabled and enabled[asked] is None else None
        return next((dtype for dtype, on in enabled.items() if on), filled)

    def accumulation(self, ranks: int) -> int | None:
        names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        whole, micro, steps = (self.count(name, 1) for name in names)
        return steps or (max(whole // (micro * ranks), 1) if whole and micro else None)


def _wrong(path: str, value: Any, wanted: str) -> InputError:
    return InputError(f"The DeepSpeed config has {path}={value!r}, which must be {wanted}.")


def _entries(source: Any) -> dict[str, Any]:
    if isinstance(source, Mapping):
        return {key: _entries(v) if isinstance(v, Mapping) else copy.copy(v) for key, v in source.items()}
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"config= must be a DeepSpeed config's path or a dict, not {type(source).__name__}.")
    is_text = isinstance(source, str) and source.lstrip().startswith("{")
    name, text = ("config=", str(source)) if is_text else (os.fspath(source), read_text(source))
    # DeepSpeed reads Hjson, of which users write the comments and the trailing commas.
    text = _COMMENTS.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    try:
        entries = json.loads(_LAST_COMMAS.sub(lambda found: found[1] or "", text), object_pairs_hook=_once)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not a DeepSpeed config in JSON: {error}.") from None
    if not isinstance(entries, dict):
        raise InputError(f"{name} holds a {type(entries).__name__}, and a DeepSpeed config is an object.")
    return entries


def read_text(path: str | os.PathLike[str]) -> str:
    """Return a small file of settings, in any encoding that an editor or a shell saves."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if len(data) > _MOST_BYTES:
        raise InputError(f"{path} is over 1 MiB, which no config is.")
    return data.decode(json.detect_encoding(data), errors="replace")


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"it has {key!r} twice")
        entries[key] = value
    return entries
