"""A block's own layer of transformers' KV cache, which a training step fills once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


def is_cache(item: Any) -> bool:
    kind = type(item)
    return (kind.__module__, kind.__name__) == ("transformers.cache_utils", "DynamicCache")


def layer_of(cache: Any, numbers: set[int]) -> Any:
    """Return the layer, if any, that a block with these numbers writes to."""
    layers = vars(cache).get("layers", ())
    if len(numbers) != 1 or min(numbers) not in range(len(layers)) or vars(cache).get("offloading"):
        return None
    return layers[min(numbers)]


@contextlib.contextmanager
def taking(cache: Any, mark: Any, number: int) -> Iterator[None]:
    """Let `cache.update` take `mark` for the number of a layer."""

    def update(*args: Any, **kwargs: Any) -> Any:
        named = {name: number if item is mark else item for name, item in kwargs.items()}
        return type(cache).update(cache, *[number if item is mark else item for item in args], **named)

    vars(cache)["update"] = update
    try:
        yield
    finally:
        del vars(cache)["update"]
