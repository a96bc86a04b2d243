"""JSON files as people save them."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any

from fxmem.errors import FxmemError

_MOST_BYTES = 256 * 2**20  # a checkpoint named by mistake is not read whole


def read_json(file: Path, error_class: type[FxmemError]) -> Any:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte order mark. A key given twice is an error."""
    try:
        with file.open("rb") as stream:
            content = stream.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise ValueError("it is far too large")
        if not content.strip():
            raise ValueError("it is empty")
        return json.loads(content, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise error_class(f"Cannot read {str(file)!r}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise error_class(f"Cannot read {str(file)!r} as JSON: it is not Unicode text ({error}).") from error
    except (ValueError, RecursionError) as error:
        raise error_class(f"Cannot read {str(file)!r} as JSON: {error}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data = dict(pairs)
    if len(data) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"it gives {key!r} twice")
    return data
