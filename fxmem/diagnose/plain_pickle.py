"""Load a pickle from anywhere, if it holds nothing but dicts, lists, text and numbers.

Refusing imports keeps code from running, but is not enough: a few bytes can also ask for a memo of 64 GiB, or
for a key of nested tuples whose hash overflows the stack. So the opcodes are checked first.
"""

from __future__ import annotations

import pickle
import re
from typing import Any

# The opcodes are described in `pickletools`, whose reader is too slow for a snapshot's millions of them.
_FRAME = rb"\x95.{8}"
_LONG = b"|".join(rb"\x8a\x%02x.{%d}" % (count, count) for count in range(9))
_NUMBER = rb"(?:K.|M..|J....|G.{8}|[N\x88\x89]|%s)" % _LONG
_NEXT = rb"(?:%s)?%s" % (_FRAME, _NUMBER)
_NUMBERS = rb"%s(?:\x85|%s(?:\x86|%s\x87))?" % (_NUMBER, _NEXT, _NEXT)  # one, or a tuple of up to three
_HARMLESS = re.compile(rb"(?:h.|j....|[\x94(}\])aesu]|q.|%s|%s){0,4096}" % (_NUMBERS, _FRAME), re.DOTALL)
_LENGTH_BYTES = {ord("X"): 4, 0x8C: 1, 0x8D: 8, ord("B"): 4, ord("C"): 1}  # of text, and of bytes
_CODE = frozenset(b"cibRo\x81\x82\x83\x84\x92\x93PQ")


def is_pickle(content: bytes) -> bool:
    return content[:1] == pickle.PROTO and 2 <= content[1:2].ljust(1, b"\0")[0] <= pickle.HIGHEST_PROTOCOL


def load_plain(content: bytes) -> Any:
    """Return the data, or raise ValueError with the reason."""
    at = 2
    while at < len(content):
        opcode = content[at]
        if width := _LENGTH_BYTES.get(opcode):
            at += 1 + width + int.from_bytes(content[at + 1 : at + 1 + width], "little")
        elif opcode == pickle.LONG_BINPUT[0] and int.from_bytes(content[at + 1 : at + 5], "little") <= at:
            at += 5
        elif opcode == pickle.STOP[0]:
            try:
                return pickle.loads(content)
            except (pickle.UnpicklingError, AttributeError, LookupError, OverflowError, TypeError) as error:
                raise ValueError(f"its pickle is damaged ({error})") from None
            except (EOFError, MemoryError):
                raise ValueError("its pickle is cut short, or takes more memory than there is") from None
        elif (end := _HARMLESS.match(content, at).end()) > at:  # type: ignore[union-attr]
            at = end
        elif opcode in _CODE:
            raise ValueError("it holds Python objects, and loading those could run code. Nothing was run")
        elif at + 9 < len(content) or content.endswith(pickle.STOP):
            raise ValueError(f"at byte {at:,} it holds something other than dicts, lists, text and numbers")
        else:
            break
    raise ValueError("its pickle is cut short, as when a process is killed while it writes")
