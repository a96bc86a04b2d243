"""Saved files get shared, so they hold neither text from the batch nor the folders of the user's machine."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import types
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

HIDDEN = "<text>"
_COLLECTIONS = (list, tuple, set, frozenset)
_TABLES, _WORDLESS = {dict, OrderedDict, set}, {bool, int, float, type(None)}
_DEPTH = 6
_SHORTEST_UNQUOTED = 3

_ROOT = r"(?<![\w/\\.<>*\])}-])(?:(?:file://)?/(?![/\s])|[A-Za-z]:[/\\]+(?!\s)|\\\\+(?=\w)|~[/\\])"
# A folder's name may hold spaces. It ends before a line number, a colon in prose or the next path.
_FOLDER = r"(?:(?!\.\w+:\d|: |[\s'\"(](?:[/\\~]|[A-Za-z]+:[/\\]))[^/\\\n`])+[/\\]+"
_FOLDERS = re.compile(f"{_ROOT}(?:{_FOLDER})+")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]+")


def without_folders(text: str) -> str:
    """Cut each absolute path to the file's name, or for an installed package to the path from the package.

    >>> without_folders("/home/ada/my work/net.py:3 calls /venv/site-packages/timm/layers.py:9")
    'net.py:3 calls timm/layers.py:9'
    """
    if "/" not in text and "\\" not in text:
        return text

    def cut(match: re.Match[str]) -> str:
        installed = _INSTALLED.match(match[0])
        return match[0][installed.end() :] if installed else ""

    home = os.path.expanduser("~").rstrip("/\\")
    if home:  # its last part is the user's name
        text = re.sub(rf"(?<![\w/\\]){re.escape(home)}(?![\w/\\-])", "~", text)
    return _FOLDERS.sub(cut, text)


def words_of(*owners: Any, sought: Collection[str] = ()) -> frozenset[str]:
    """Return the strings in the code and settings of models and functions. Those are not the batch's own.

    The search ends once it has met all of `sought`.
    """
    words: set[str] = set()
    seen: dict[int, Any] = {}
    queue = deque((owner, 0) for owner in owners)
    modules: deque[tuple[Any, int]] = deque()  # last, as the outermost mostly names all that is sought
    while queue or modules:
        item, depth = (queue or modules).popleft()
        if isinstance(item, str):
            words.add(item)
            if item in sought and words.issuperset(sought):
                break
        elif type(item) in _WORDLESS or (type(item) in _TABLES and not item):
            continue
        elif id(item) not in seen and depth <= _DEPTH:
            seen[id(item)] = item
            depth = 1 if isinstance(item, nn.Module) else depth + 1
            for part in _parts(item):
                (modules if isinstance(part, nn.Module) else queue).append((part, depth))
    return frozenset(words)


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, types.CodeType):
        return (*item.co_consts, *item.co_names, *item.co_varnames)
    if isinstance(item, types.FunctionType):
        named = map(item.__globals__.get, item.__code__.co_names)
        helpers = [each for each in named if isinstance(each, str | tuple | types.FunctionType)]
        inner = getattr(item, "__wrapped__", None)
        return item.__code__, item.__defaults__, item.__kwdefaults__, inner, *helpers
    if isinstance(item, type):
        bases = (base for base in item.__mro__ if base not in nn.Module.__mro__)
        return [member for base in bases for member in vars(base).values()]
    if isinstance(item, dict):
        return (*item, *item.values())
    if isinstance(item, _COLLECTIONS):
        return item
    if isinstance(item, nn.Module):
        settings = (vars(each) for each in vars(item).values() if type(each).__name__.endswith("Config"))
        return type(item), vars(item), *settings
    return ()


def _texts_in(item: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(item, str):
        yield item
    elif isinstance(item, bytes | bytearray):
        yield from (repr(bytes(item))[2:-1], item.decode(errors="replace"))
    elif isinstance(item, os.PathLike):
        yield from (os.fsdecode(item), os.path.basename(os.fsdecode(item)))
    elif depth < 2 * _DEPTH and not isinstance(item, torch.Tensor | nn.Module):
        if isinstance(item, Mapping):
            parts: Iterable[Any] = (*item, *item.values())
        elif isinstance(item, _COLLECTIONS):
            parts = item
        elif dataclasses.is_dataclass(item):
            parts = [getattr(item, field.name, None) for field in dataclasses.fields(item)]
        elif getattr(getattr(item, "dtype", None), "kind", "") in ("U", "S", "O"):  # NumPy's text
            parts = [item.tolist()]
        else:
            parts = () if callable(item) else getattr(item, "__dict__", {}).values()
        for part in parts:
            yield from _texts_in(part, depth + 1)


class Redactor:
    """Takes folders, and the text of some batches, out of what is to be saved.

    `code` are the model and the step's functions. A string that they hold too, such as a key that they look
    up, stays.
    """

    def __init__(self, batches: Any = None, code: Iterable[Any] = ()) -> None:
        texts = {text for text in _texts_in(batches) if text.strip()}
        code = tuple(code)
        forwards = [type(each).forward for each in code if isinstance(each, nn.Module)]
        for owners in (forwards, code):  # the first is quick, and mostly names all keys
            texts -= words_of(*owners, sought=texts) if texts else set()
        self.texts = texts

    @functools.cached_property
    def _spellings(self) -> list[str]:
        spellings = {form for text in self.texts for form in (text, repr(text)[1:-1])}
        return sorted(spellings, key=len, reverse=True)

    def text(self, text: str, *, quotes_errors: bool = False) -> str:
        """A word of the batch may be one of fxmem's too, so only names and quotes lose plain words."""
        for secret in self._spellings:
            if secret in text:
                escaped = re.escape(secret)
                is_word = secret.isalpha() and secret.islower()
                if len(secret) >= _SHORTEST_UNQUOTED and (quotes_errors or not is_word):
                    text = re.sub(rf"(?<![^\W_]){escaped}(?![^\W_])", HIDDEN, text)
                else:
                    text = re.sub(rf"(?:(?<=['\"])|(?<=[a-z>]\.)){escaped}(?=['\".\s]|$)", HIDDEN, text)
        return without_folders(text)

    def each(self, texts: Iterable[str], *, quotes_errors: bool = False) -> list[str]:
        return [self.text(text, quotes_errors=quotes_errors) for text in texts]


def data_without_folders(data: Any) -> Any:
    """Return JSON-ready data with `without_folders` applied to its strings."""
    if isinstance(data, dict):
        return {key: data_without_folders(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(map(data_without_folders, data))
    return without_folders(data) if isinstance(data, str) else data
