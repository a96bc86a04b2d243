"""The names that `optimizer=` takes, read from the libraries' source, since importing them takes seconds."""

from __future__ import annotations

import difflib
import importlib.util
import re
from pathlib import Path

from fxmem.errors import InputError


def _source(package: str, file: str) -> str | None:
    """Return "" if the package is not installed, and None if it has no such file."""
    spec = importlib.util.find_spec(package)
    if spec is None:
        return ""
    path = Path(spec.origin or "").parent / file
    return path.read_text(encoding="utf-8") if path.is_file() else None


def _sources() -> tuple[str | None, str | None]:
    return _source("torch", "optim/__init__.py"), _source("transformers", "training_args.py")


def listed() -> tuple[list[str], list[str]]:
    """Return the classes of torch.optim, and the values of transformers' `OptimizerNames`."""
    torchs, trainers = (source or "" for source in _sources())
    members = trainers.partition("\nclass OptimizerNames")[2].partition("\n\n\n")[0]
    classes = re.findall(r"^from torch\.optim\.\w+ import (?!Optimizer\b)([A-Z]\w*)", torchs, re.MULTILINE)
    return sorted(classes), re.findall(r' = "(\w+)"', members)


def _bare(given: str) -> str:
    return given.strip().lower().removeprefix("torch.optim.").removeprefix("transformers.")


def unknown_optimizer(given: str) -> InputError:
    classes, known = listed()
    close = difflib.get_close_matches(_bare(given), [*map(str.lower, classes), *known], n=1)
    return InputError(
        f"optimizer={given!r} is not in torch.optim, which has: {', '.join(classes)}. "
        + ("Nor is it" if known else "With transformers installed, it may also be")
        + f" a name for TrainingArguments(optim=).{f' Did you mean {close[0]!r}?' if close else ''}"
    )


def check_optimizer(given: str) -> None:
    """Refuse a name that is no word of either file. So a valid one passes, however they are laid out."""
    torchs, trainers = _sources()
    if (
        torchs
        and trainers is not None
        and _bare(given) not in re.findall(r"\w+", (torchs + trainers).lower())
    ):
        raise unknown_optimizer(given)
