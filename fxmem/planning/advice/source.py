"""Write the Python that users paste."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

_IMPORTS = {"nn": "from torch import nn", "fsdp": "from torch.distributed import fsdp"}
_IMPORTS |= {"torchao": "import torchao.optim", "liger_kernel": "import liger_kernel.transformers"}
_IMPORTS |= {name: f"import {name}" for name in ("bitsandbytes", "dataclasses", "fxmem", "lightning", "os")}
_IMPORTS |= {name: f"import {name}" for name in ("peft", "torch", "transformers", "trl")}
START = (
    "if not torch.distributed.is_initialized():",
    "    torch.distributed.init_process_group()",
    "if torch.cuda.is_available():",
    '    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
)


def with_imports(lines: Sequence[str]) -> str:
    body = "\n".join(lines)
    imports = [line for name, line in _IMPORTS.items() if re.search(rf"(?<![\w./'\"-]){name}\.\w", body)]
    return "\n".join([*sorted(imports, key=lambda line: (line[0] == "f", line)), *[""] * bool(imports), body])


def call(function: str, arguments: list[str]) -> str:
    line = f"{function}({', '.join(arguments)})"
    return (
        line if len(line) <= 96 else "\n".join([f"{function}(", *(f"    {word}," for word in arguments), ")"])
    )


def literal(value: Any) -> str:
    """Return source for a setting.

    >>> print(literal({"v_proj", "q_proj"}))
    ["q_proj", "v_proj"]
    """
    value = getattr(value, "value", value)  # an enum's
    if isinstance(value, set | list):
        return f"[{', '.join(map(literal, sorted(value) if isinstance(value, set) else value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
