"""Keep a step from writing to the files that were open before it, while other threads still may."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import itertools
import os
import stat
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from typing import Any

from fxmem.capture.sandbox.overlay import Overlay
from fxmem.capture.sandbox.patches import where
from fxmem.capture.sandbox.threads import refuse, unconfined

_BUFFERED = (io.BufferedWriter, io.BufferedRandom)
_PLAIN = (io.FileIO, *_BUFFERED)
_READS = ("read", "read1", "readinto", "readline")
_FILE_METHODS = ("write", "truncate", "seek", "tell", "flush", "fileno", *_READS)
_ARCHIVE_METHODS: dict[type, tuple[str, ...]] = {
    zipfile.ZipFile: ("open", "write", "writestr", "close"),
    tarfile.TarFile: ("addfile", "close"),
}


class OpenFiles:
    """Gives each file object that is open for writing a twin in the overlay, which takes the step's calls.

    The layers of a file call each other by name, so this also holds for a `csv.writer` or a `Pickler`.
    """

    def __init__(self, overlay: Overlay, applies: Callable[[], bool]) -> None:
        self._overlay, self._applies = overlay, applies
        self._identities = _open_for_writing()
        self._twins: dict[int, Any] = {}
        self._buffers: list[Any] = []

    def has(self, descriptor: int) -> bool:
        return _identity(descriptor) in self._identities

    def divert(self, known: Iterable[Any], stack: contextlib.ExitStack) -> None:
        """Patch the file objects until `stack` closes. `known` are some that `gc.freeze` may hide."""
        if not self._identities:
            return
        layers = {id(file): file for file in (*known, *_all_files())}
        for file in list(layers.values()):
            for name in ("buffer", "raw"):
                with contextlib.suppress(ValueError):  # detached
                    file = getattr(file, name, file)
                    layers[id(file)] = file
        stack.callback(self._close_twins)
        files = []
        for file in layers.values():
            if methods := _archive(type(file)):
                if self.has(_descriptor_of(getattr(file, "fp", None) or getattr(file, "fileobj", None))):
                    refusing = functools.partial(refuse, "changes an archive that was open before the call")
                    for name in methods:
                        stack.enter_context(where(self._applies, file, name, refusing))
            elif self.has(_descriptor_of(file)) and hasattr(file, "__dict__") and file.writable():
                files.append(file)
        # Data that waits in a layer belongs to no thread, so none may wait: neither now nor until the end.
        texts = [file for file in files if isinstance(file, io.TextIOWrapper)]
        self._buffers = [file for file in files if type(file) in _BUFFERED]
        for file in texts:
            stack.callback(_write_through, file, file.write_through)
            _write_through(file, True)
        for file in self._buffers:
            _flush(file)
            stack.callback(_find_position, file)
            stack.enter_context(where(lambda: True, file, "write", functools.partial(_write_now, file)))
        for file in files:
            if not isinstance(file, io.TextIOWrapper):
                for name in _FILE_METHODS:
                    forward = functools.partial(self._forward, file, name)
                    if hasattr(file, name):
                        stack.enter_context(where(self._applies, file, name, forward))
                stack.enter_context(where(self._applies, file, "close", lambda _: None))

    def drain(self) -> None:
        """End the step's writing. A `write` that was looked up before it has filled a real buffer."""
        for file in self._buffers:
            _flush(file)

    def _forward(self, file: Any, name: str, _: Any, *args: Any) -> Any:
        with unconfined():
            return getattr(self._twin(file), name.removesuffix("1"))(*args)

    def _twin(self, file: Any) -> Any:
        is_plain = type(file) in _PLAIN
        key = file.fileno() if is_plain else id(file)
        if key not in self._twins:
            is_named = is_plain and not isinstance(file.name, int) and os.path.exists(file.name)
            place = self._overlay.writable(file.name) if is_named else self._overlay.new_place()
            mode = "a+b" if is_plain and "a" in file.mode else "r+b" if os.path.exists(place) else "w+b"
            self._twins[key] = open(place, mode, 0)  # noqa: SIM115
            self._twins[key].seek(file.tell())
        return self._twins[key]

    def _close_twins(self) -> None:
        for twin in self._twins.values():
            twin.close()


def _identity(descriptor: int) -> tuple[int, int] | None:
    """Return what tells a stored file from all others. A pipe or a deleted file has nothing."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) and status.st_nlink else None


def _descriptor_of(file: Any) -> int:
    try:
        return file.fileno()
    except (OSError, ValueError, AttributeError):  # in memory, closed, or half built
        return -1


def _open_for_writing() -> set[tuple[int, int] | None]:
    """Return the files that the process has open for writing, besides those that it prints to."""
    if sys.platform == "win32":
        descriptors = [_descriptor_of(file) for file in _all_files() if not file.closed and file.writable()]
    else:
        import fcntl

        descriptors = []
        for name in os.listdir("/dev/fd"):
            with contextlib.suppress(OSError):
                if fcntl.fcntl(int(name), fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                    descriptors.append(int(name))
    printed = (1, 2, _descriptor_of(sys.stdout), _descriptor_of(sys.stderr))
    return set(map(_identity, descriptors)) - set(map(_identity, printed)) - {None}


def _all_files() -> list[Any]:
    kinds: list[Any] = [io.IOBase.__base__, *_ARCHIVE_METHODS]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    objects = gc.get_objects()
    return list(itertools.compress(objects, map(set(kinds).__contains__, map(type, objects))))


def _archive(kind: type) -> tuple[str, ...]:
    """Return the methods that change an archive of this class, which keeps an index in memory."""
    return next((names for base, names in _ARCHIVE_METHODS.items() if issubclass(kind, base)), ())


def _flush(file: Any) -> None:
    with contextlib.suppress(ValueError):  # another thread has closed it
        type(file).flush(file)


def _find_position(file: Any) -> None:
    with contextlib.suppress(ValueError):
        file.tell()  # a buffer remembers where its raw file is, and may have learnt that from the twin


def _write_now(file: Any, write: Any, data: Any) -> int:
    count = write(data)
    _flush(file)
    return count


def _write_through(file: io.TextIOWrapper, on: bool) -> None:
    with contextlib.suppress(ValueError):  # another thread has closed it
        file.reconfigure(write_through=on)
