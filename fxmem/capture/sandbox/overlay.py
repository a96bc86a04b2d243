"""A private view of the file system: changes go to a scratch folder, and reads see them."""

from __future__ import annotations

import errno
import itertools
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_MOST_LINKS = 40  # Linux's limit for one path
_Function = Callable[..., Any]


@dataclass(eq=False)
class _Entry:
    """A name in the view, which exists if `place` does. Only a place in the scratch folder is changed."""

    place: str
    children: dict[str, _Entry] = field(default_factory=dict)  # those looked up so far

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.place) and not os.path.islink(self.place)

    def holds(self, other: _Entry) -> bool:
        return any(child is other or child.holds(other) for child in self.children.values())


def _error(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), path)


def is_stream(path: Any) -> bool:
    """Say whether a path names a device, a pipe or the terminal, where nothing is stored."""
    name = os.path.abspath(os.fsdecode(path))
    if name in ("/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/fd/2"):
        return True
    try:
        mode = os.stat(name).st_mode
    except OSError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


class Overlay:
    """The methods that take `original` stand in for the function of `os` that they are given."""

    def __init__(self) -> None:
        self._scratch: str | None = None
        self._numbers = itertools.count()
        self._roots: dict[str, _Entry] = {}
        self._folders: dict[int, str] = {}  # the path of each descriptor that `open` gave

    @property
    def has_changes(self) -> bool:
        return self._scratch is not None

    def close(self) -> None:
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def new_place(self) -> str:
        if self._scratch is None:
            self._scratch = os.path.realpath(tempfile.mkdtemp(prefix="fxmem-"))
        return os.path.join(self._scratch, str(next(self._numbers)))

    def is_scratch(self, place: str) -> bool:
        return self._scratch is not None and place.startswith(self._scratch + os.sep)

    def readable(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        """Return where to read `path` from."""
        if isinstance(path, int) or (dir_fd is None and (not self.has_changes or is_stream(path))):
            return path
        return self._find(path, dir_fd, follow).place

    def writable(self, path: Any, dir_fd: int | None = None, follow: bool = True, keep: bool = True) -> str:
        """Return a place that stands for `path` from now on, with its contents if `keep`."""
        entry = self._find(path, dir_fd, follow)
        if self.is_scratch(entry.place):
            return entry.place
        place = self.new_place()
        if os.path.isdir(entry.place):  # its children stay where they are
            os.mkdir(place)
            return place
        if keep and os.path.lexists(entry.place):
            shutil.copy2(entry.place, place, follow_symlinks=False)
        elif os.path.lexists(entry.place):
            Path(place).touch()
        entry.place = place
        return place

    def open(
        self, original: _Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None
    ) -> int:
        if dir_fd is None and is_stream(path):
            return original(path, flags, mode)
        if flags & WRITING:
            return original(self.writable(path, dir_fd, keep=not flags & os.O_TRUNC), flags, mode)
        descriptor = original(self.readable(path, dir_fd), flags, mode)
        self._folders[descriptor] = self._absolute(path, dir_fd)
        return descriptor

    def inspect(self, original: _Function, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> Any:
        follow = kwargs.get("follow_symlinks", original.__name__ not in ("lstat", "readlink"))
        try:
            return original(self.readable(path, dir_fd, follow), *args, **kwargs)
        except OSError as error:
            if original.__name__ == "access":
                return False
            error.filename = path
            raise

    def change(self, original: _Function, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> Any:
        return original(self.writable(path, dir_fd, kwargs.get("follow_symlinks", True)), *args, **kwargs)

    def mkdir(self, original: _Function, path: Any, mode: int = 0o777, *, dir_fd: Any = None) -> None:
        original(self._vacant(path, dir_fd), mode)

    def symlink(
        self, original: _Function, src: Any, dst: Any, *args: Any, dir_fd: Any = None, **kw: Any
    ) -> None:
        original(src, self._vacant(dst, dir_fd), *args, **kw)

    def link(
        self,
        original: _Function,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: Any = None,
        dst_dir_fd: Any = None,
        **kw: Any,
    ) -> None:
        original(self.writable(src, src_dir_fd), self._vacant(dst, dst_dir_fd), **kw)

    def remove(self, original: _Function, path: Any, *, dir_fd: Any = None) -> None:
        entry = self._existing(path, dir_fd)
        if entry.is_folder != (original.__name__ == "rmdir"):
            raise _error(errno.EISDIR if entry.is_folder else errno.ENOTDIR, path)
        self._discard(entry, path)

    def rename(
        self, _: _Function, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None
    ) -> None:
        source, target = self._existing(src, src_dir_fd), self._find(dst, dst_dir_fd, False)
        if source is not target:
            if os.path.lexists(target.place) and source.is_folder != target.is_folder:
                raise _error(errno.ENOTDIR if source.is_folder else errno.EISDIR, dst)
            if source.holds(target):
                raise _error(errno.EINVAL, dst)
            self._discard(target, dst)
            source.place, target.place = target.place, source.place
            source.children, target.children = target.children, source.children

    def listdir(self, original: _Function, path: Any = None) -> list[Any]:
        if not self.has_changes:
            return original(path)
        names = self._names(self._find("." if path is None else path, None, True))
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, original: _Function, path: Any = None) -> Any:
        if not self.has_changes:
            return original(path)
        path = "." if path is None else path
        folder, prefix = self._absolute(path, None), "" if isinstance(path, int) else os.fsdecode(path)
        return _Listing(_Listed(folder, prefix, name) for name in self._names(self._find(path, None, True)))

    def _absolute(self, path: Any, dir_fd: int | None) -> str:
        if isinstance(path, int):
            path, dir_fd = "", path
        if dir_fd is not None and dir_fd not in self._folders:
            raise OSError(errno.EBADF, "fxmem cannot follow a folder that was opened before the step")
        return os.path.join(os.getcwd() if dir_fd is None else self._folders[dir_fd], os.fsdecode(path))

    def _find(self, path: Any, dir_fd: int | None, follow: bool) -> _Entry:
        """Look a path up name by name, as the kernel does. Its last name need not exist."""
        names, links = list(reversed(Path(self._absolute(path, dir_fd)).parts)), 0
        trail: list[_Entry] = []
        while names:
            name = names.pop()
            if os.path.isabs(name):
                trail = [self._roots.setdefault(name, _Entry(name))]
            elif not os.path.isdir(trail[-1].place):
                raise _error(errno.ENOTDIR if os.path.lexists(trail[-1].place) else errno.ENOENT, path)
            elif name == os.pardir:
                trail = trail[:-1] or trail
            else:
                entry = trail[-1].children.setdefault(name, _Entry(os.path.join(trail[-1].place, name)))
                if not ((follow or names) and os.path.islink(entry.place)):
                    trail.append(entry)
                elif (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                else:
                    names += reversed(Path(os.readlink(entry.place)).parts)
        return trail[-1]

    def _existing(self, path: Any, dir_fd: int | None) -> _Entry:
        entry = self._find(path, dir_fd, False)
        if not os.path.lexists(entry.place):
            raise _error(errno.ENOENT, path)
        return entry

    def _vacant(self, path: Any, dir_fd: int | None) -> str:
        entry = self._find(path, dir_fd, False)
        if os.path.lexists(entry.place):
            raise _error(errno.EEXIST, path)
        entry.place, entry.children = self.new_place(), {}
        return entry.place

    def _discard(self, entry: _Entry, path: Any) -> None:
        if entry.is_folder:
            if self._names(entry):
                raise _error(errno.ENOTEMPTY, path)
        elif self.is_scratch(entry.place) and os.path.lexists(entry.place):
            os.unlink(entry.place)
        entry.place, entry.children = self.new_place(), {}

    def _names(self, folder: _Entry) -> list[str]:
        known = dict(folder.children)
        untouched = [name for name in os.listdir(folder.place) if name not in known]
        return untouched + [name for name, entry in known.items() if os.path.lexists(entry.place)]


class _Listed:
    """An `os.DirEntry` of the view. Its methods run in the step, where `os` leads to the view."""

    def __init__(self, folder: str, prefix: str, name: str) -> None:
        self.name, self.path = name, os.path.join(prefix, name)
        self._whole = os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._whole).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._whole) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._whole) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self._whole)

    def is_junction(self) -> bool:
        return False


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Listed]) -> None:
        self._entries = entries

    def __iter__(self) -> _Listing:
        return self

    def __next__(self) -> _Listed:
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close
