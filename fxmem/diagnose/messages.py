"""Out-of-memory messages, out of the logs and issue pages that they are pasted from.

The wordings are those of c10/cuda/CUDACachingAllocator.cpp and CUDAMallocAsyncAllocator.cpp. They are matched
in lower case with no white space, so it does not matter where a line was wrapped.
"""

from __future__ import annotations

import html
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fxmem.diagnose.failure import Failure
from fxmem.diagnose.wording import PLACES

_ESCAPE = re.compile(r"\\{1,4}(?:x([0-9a-f]{2})|u([0-9a-f]{4})|(033)|([nr])|(t))")  # in a repr or in JSON
_COLOUR = re.compile(r"(?:\x1b|\ufffd|\u241b|\^\[)\[[0-9;?]{0,40}[A-Za-z]|\[[0-9;]{1,20}m")
# Which process wrote a line: torchrun, mpirun, Ray and vLLM, srun, pdsh and docker compose.
_TORCHRUN = r"\[(?:rank|default) ?\d{1,6}\]:"
_WRITER = (
    rf"{_TORCHRUN}|\[\d+,\d+\]<std\w+>:|\([\w.-]{{1,80}} pid=\d[^)]{{0,80}}\)|\d{{1,5}}:(?= )|"
    r"[a-z0-9][\w.-]{0,60}\d {0,20}[:|](?= )"
)
# What loggers, pytest and quoting put before every line.
_DATE, _TIME = r"(?:\d{4}-)?\d\d-\d\d", r"\d\d:\d\d:\d\d(?:[.,]\d+)?Z?"
_STAMP = rf"\[?(?:{_DATE}[ T])?{_TIME}\]?|\[?(?:ERROR|WARNING|INFO)\]?|\[[\w./-]+:\d+\]|E(?=  )|[>#|\u2502]"
_PREFIX = re.compile(rf"\s*(?:{_STAMP}|(?P<writer>{_WRITER}))")
_NOISE = re.compile(r"[\s*`\\\"'|\x00\u200b\ufeff\u2500-\u257f]+|<br ?/?>")

_SIZE = r"(\d{1,3}(?:,\d{3}){1,6}(?:\.\d\d)?|\d{1,20}(?:[.,]\d\d?)?)(bytes?|[kmgte]i?b|b)"
_STARTS = "triedtoallocate|allocationondevice|preemptivelyrejectingallocation|allocationfailedwithoom"
_FIGURES = {
    "requested": (r"(?:triedto|tryingto)allocate(?:morethan)?{}", "requested(?:size)?:?{}"),
    "capacity": ("totalcapaci?tyof{}", "{}totalcapacity", "devicelimit:{}", "%of{}"),
    "free": ("{}(?:is)?free(?![(:])", r"free\(accordingtocuda\):{}"),
    "allocated": ("{}(?:isallocatedby|alreadyallocated)", "currentlyallocated:{}", r"allocated_memory\({}"),
    "cached": ("{}isreservedby",),
    "reserved": ("{}(?:reservedintotal|cached)",),
    "in_private_pools": ("{}allocatedinprivate",),
    "process": ("thisprocesshas{}",),
    "allowed": ("{}allowed", r"memoryfraction\):{}", r"memorylimit\({}"),
}
_PATTERNS = [(name, re.compile(form.format(_SIZE))) for name, forms in _FIGURES.items() for form in forms]
_PROCESS = re.compile(rf"process(\d{{1,10}})has{_SIZE}")
# torch 2.3 prints the index as a character. Index 0 then ends the message.
_GPU = re.compile(r"(?:[bs][.(]gpu|ondevice|gpu(?=.{1,2}hasatotal))(\d{1,2}|[\x01-\x08])(?!\d)")
_DRIVERS_FIGURES = re.compile(r"bytes\(free:(\d{1,20}),total:(\d{1,20})\)")
_PROGRESS = re.compile(r"(?<!\d)(\d{1,9})/(\d{1,9})\[\d{1,4}:\d\d")
_LONGEST_MESSAGE, _TRACEBACK = 2000, 6000  # characters


def streams(text: str) -> dict[str, str]:
    """Return what each process wrote, in the form that the wordings are matched in."""

    def character(match: re.Match[str]) -> str:
        code = match[1] or match[2]
        return chr(int(code, 16)) if code else "\x1b" if match[3] else "\n" if match[4] else " "

    text = _COLOUR.sub("", _ESCAPE.sub(character, html.unescape(text.replace("\0", ""))))
    parts, writer = defaultdict(list), ""
    for line in re.split(rf"[\r\n]+|(?<=[^\s:)])(?={_TORCHRUN})|(?<=[.)] )(?={_TORCHRUN})", text):
        at, writers = 0, []
        while match := _PREFIX.match(line, at):
            at = match.end()
            writers += [match["writer"].strip("[]():| ")] if match["writer"] else []
        writer = " ".join(writers[:4]) or writer  # a wrapped line belongs to the one above it
        parts[writer].append(line[at:])
    return {writer: _NOISE.sub("", "".join(lines)).lower() for writer, lines in parts.items()}


def _bytes(number: str, unit: str) -> int:
    number = re.sub(r",(?=\d{3})", "", number).replace(",", ".")
    return round(float(number) * 1024 ** "bkmgtpe".index(unit[0]))


def read_messages(by_writer: dict[str, str]) -> list[Failure]:
    """Return each message that has figures."""
    errors: list[Failure] = []
    warnings: list[Failure] = []  # the allocator logs each refusal, also one that it recovers from
    for writer, text in by_writer.items():
        earlier: dict[tuple[int | None, int | None], list[int]] = defaultdict(list)
        for before, message in _messages(text):
            if (failure := _read(message)) is None:
                continue
            failure.rank = writer
            _read_traceback(failure, before)
            if failure.allocated is not None:
                levels = earlier[failure.gpu, failure.requested]
                failure.earlier = levels[-8:]
                levels += [failure.allocated] * (levels[-1:] != [failure.allocated])
            (warnings if message.startswith("allocationfailed") else errors).append(failure)
    return errors or warnings


def _messages(text: str) -> Iterator[tuple[str, str]]:
    """Yield what led up to each message, and the message. The first may have lost its start."""
    starts = [match.start() for match in re.finditer(_STARTS, text)]
    if not starts and (rest := re.search("totalcapac|isallocatedby|alreadyallocated|requestedsize", text)):
        starts = [max(0, rest.start() - 200)]
    for last, start, end in zip([0, *starts], starts, [*starts[1:], len(text)], strict=False):
        before, message = text[last:start], text[start : min(end, start + _LONGEST_MESSAGE)]
        if not re.search(r"(?:memory:you|maxallowed:[\d.]+\w+\)\.)$", before[-40:]):  # the CPU's, and MPS's
            yield before, message


def _read(message: str) -> Failure | None:
    figures: dict[str, Any] = {}
    for name, pattern in _PATTERNS:
        if name not in figures and (match := pattern.search(message)):
            figures[name] = _bytes(*match.groups())
    if message.startswith("allocationfailed") and (match := _DRIVERS_FIGURES.search(message)):
        figures |= {"free": int(match[1]), "capacity": int(match[2])}
    if (reserved := figures.pop("reserved", None)) is not None and "allocated" in figures:
        # Before torch 1.4 the last figure, "cached", left out what was allocated.
        figures["cached"] = reserved - figures["allocated"] * (reserved >= figures["allocated"])
    if not figures:
        return None
    failure = Failure(**figures, is_limited="preemptivelyreject" in message or "fractionlimit" in message)
    failure.is_async = message.startswith("allocationondevice")
    if failure.allowed and failure.capacity and failure.allowed >= failure.capacity:
        failure.allowed = None
    if match := _GPU.search(message):
        failure.gpu = int(match[1]) if match[1].isdigit() else ord(match[1])
    failure.processes = {int(pid): _bytes(*size) for pid, *size in _PROCESS.findall(message)}
    return failure


def _read_traceback(failure: Failure, before: str) -> None:
    traceback = before[-_TRACEBACK:].rpartition("traceback(most")[2]
    failure.place = next((name for name, (frames, _) in PLACES.items() if re.search(frames, traceback)), "")
    bars = _PROGRESS.findall(before[-4 * _TRACEBACK :])
    if bars and int(bars[-1][0]) < int(bars[-1][1]):
        failure.iteration = int(bars[-1][0])
