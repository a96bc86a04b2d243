"""Keep a step from changing any file.

Python's file functions, and the native writers listed here, lead to an `Overlay`. Beneath them an audit
hook refuses what got past, such as a function that was imported by name, or another process.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from fxmem._torch import dispatch
from fxmem._torch import sandbox as private
from fxmem.capture.sandbox import threads
from fxmem.capture.sandbox.open_files import OpenFiles
from fxmem.capture.sandbox.overlay import WRITING, Overlay, is_stream
from fxmem.capture.sandbox.patches import where
from fxmem.capture.sandbox.threads import refuse, unconfined
from fxmem.capture.stack_trace import is_installed, is_users
from fxmem.capture.tensors.standin import StandIn

# The functions of `os` that each method of the overlay stands in for.
_OS = {
    "inspect": ("stat", "lstat", "access", "readlink", "listxattr", "getxattr"),
    "change": ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr"),
    "remove": ("remove", "unlink", "rmdir"),
    "rename": ("rename", "replace"),
    **{name: (name,) for name in ("open", "mkdir", "symlink", "link", "listdir", "scandir")},
}
_ACCESSOR = "_normal_accessor"  # where the pathlib of Python 3.10 keeps those functions
_DESCRIPTOR_WRITERS = ("write", "writev", "pwrite", "pwritev", "ftruncate", "sendfile", "copy_file_range")
# Native code that opens a path by itself: module, attribute, and the path's position and keyword.
_NATIVE_WRITERS = [
    *((f"safetensors{part}", "serialize_file", 1, "filename") for part in ("", ".torch", ".numpy")),
    ("pyarrow.feather", "write_feather", 1, "dest"),
    ("pyarrow", "output_stream", 0, "source"),
    ("pyarrow.csv", "write_csv", 1, "output_file"),
    *(("pyarrow.ipc", name, 0, "sink") for name in ("new_file", "new_stream")),
    ("tokenizers", "Tokenizer.save", 1, "path"),
    ("torch._C", "ScriptModule.save", 1, "filename"),
    ("torch._C", "PyTorchFileWriter.__init__", 1, "name"),
    ("torch.autograd.profiler", "profile.export_chrome_trace", 1, "path"),
    *((module, "connect", 0, "database") for module in ("sqlite3", "sqlite3.dbapi2")),
]
_NATIVE_READERS = [(f"safetensors.{part}", "safe_open", 0, "filename") for part in ("torch", "numpy")]
# Logs that keep their file open, or write it from a thread of their own.
_DROPPED = [
    ("logging", "FileHandler.emit"),
    ("logging.handlers", "BaseRotatingHandler.emit"),
    ("logging.handlers", "WatchedFileHandler.emit"),
    ("logging.handlers", "QueueHandler.emit"),
    ("torch.utils.tensorboard.writer", "FileWriter.add_event"),
    ("tensorboardX.writer", "FileWriter.add_event"),
]
_OTHER_PROCESS = "hands work to another process"
_REFUSED = [
    ("multiprocessing.process", "BaseProcess.start", _OTHER_PROCESS),
    ("multiprocessing.queues", "Queue.put", _OTHER_PROCESS),
    ("multiprocessing.pool", "Pool._check_running", _OTHER_PROCESS),
    ("concurrent.futures.process", "ProcessPoolExecutor.submit", _OTHER_PROCESS),
    ("cv2", "imwrite", "writes an image through OpenCV"),
    ("h5py", "Group.__setitem__", "writes to an HDF5 file"),
    ("h5py", "Group.create_dataset", "writes to an HDF5 file"),
    ("h5py", "Dataset.__setitem__", "writes to an HDF5 file"),
    ("pyarrow.parquet", "ParquetWriter.__init__", "writes a Parquet file"),
    ("torchvision.io.image", "write_file", "writes a file through torchvision"),
    ("torchvision.io", "write_file", "writes a file through torchvision"),
]
# From the audit events table in Python's documentation.
_CHANGES = {
    f"os.{name}"
    for names in (
        "chflags chmod chown link mkdir remove removexattr",
        "rename rmdir setxattr symlink truncate utime",
    )
    for name in names.split()
}
_PROCESSES = {
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.spawn",
    "os.posix_spawn",
    "os.fork",
    "os.forkpty",
}
_SENDS = {"socket.connect", "http.client.send"}
_EVENTS = frozenset({"open", "sqlite3.connect", *_CHANGES, *_PROCESSES, *_SENDS})
# Code that fills caches, asks about the machine or runs a loader's workers. Its effects are real.
_HOUSEKEEPING = tuple(
    os.sep + name.replace("/", os.sep)
    for name in (
        *("torch/_inductor/", "torch/_dynamo/convert_frame.py", "_aot_autograd/autograd_cache"),
        *("torch/utils/cpp_extension.py", "torch/utils/data/dataloader.py", "torch/hub.py", "triton/"),
        *("huggingface_hub/file_download.py", "platform.py", "ctypes/util.py"),
    )
)


def _imports(frame: FrameType | None) -> set[FrameType]:
    found = set()
    while frame is not None:
        if private.is_importing(frame.f_code):
            found.add(frame)
        frame = frame.f_back
    return found


class _Step:
    """What one run of a step has done to files."""

    def __init__(self) -> None:
        self.overlay = Overlay()
        self.open_files = OpenFiles(self.overlay, self.applies)
        self._savers: list[int] = []  # the threads that are in `torch.save`
        self.ended = False
        self._outer_imports = _imports(sys._getframe())

    def applies(self) -> bool:
        """Say whether the running code is the step's own."""
        if threads.current_step() is not self or threads.is_unconfined():
            return False
        frame: FrameType | None = sys._getframe()
        if _imports(frame) - self._outer_imports:  # a module is imported once, and stays
            return False
        while frame is not None:
            file = frame.f_code.co_filename
            if is_users(file) and not is_installed(file):
                break
            if any(name in file for name in _HOUSEKEEPING):
                return False
            frame = frame.f_back
        return True

    def check(self, event: str, args: tuple[Any, ...]) -> None:
        """Refuse an audited call that would change something outside the overlay."""
        if event in _PROCESSES:
            if event != "subprocess.Popen" or os.path.basename(os.fsdecode(args[0])) != "nvidia-smi":
                refuse("starts another process")
        elif event in _SENDS:
            if self.overlay.has_changes:  # a checkpoint of stand-ins could replace a remote one
                refuse("uses the network after writing files")
        elif isinstance(args[0], int):
            if event != "open" or args[2] & WRITING:
                self.check_descriptor(args[0])
        elif event == "sqlite3.connect":
            if _is_database_file(args[0]):
                refuse(f"opens the database {args[0]!r} for writing")
        elif event != "open" or (args[2] & WRITING and not is_stream(args[0])):
            refuse(f"changes {os.fsdecode(args[0])!r} ({event})")

    def check_descriptor(self, descriptor: Any) -> None:
        if isinstance(descriptor, int) and self.open_files.has(descriptor):
            refuse("writes to a file descriptor that was open before the call")

    def open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Open through `os.open`, so that the file keeps its name."""
        if isinstance(file, int):
            return original(file, mode, *args, **kwargs)
        given = kwargs.pop("opener", None) or (args[5] if len(args) > 5 else None)

        def opener(path: Any, flags: int) -> int:
            with unconfined(False):
                return given(path, flags) if given else os.open(path, flags, 0o666)

        with unconfined():
            return original(file, mode, *args[:5], opener=opener, **kwargs)

    def by_path(self, method: Callable[..., Any], original: Any, *args: Any, **kwargs: Any) -> Any:
        if method.__name__ == "change" and args and isinstance(args[0], int):
            return original(*args, **kwargs)  # the audit hook judges descriptors
        with unconfined():
            return method(original, *args, **kwargs)

    def by_descriptor(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.check_descriptor(args[original.__name__ == "copy_file_range"] if args else None)
        return original(*args, **kwargs)

    def native(
        self, locate: Any, position: int, keyword: str, original: Any, *args: Any, **kwargs: Any
    ) -> Any:
        path = args[position] if position < len(args) else kwargs.get(keyword)
        is_path = isinstance(path, (str, os.PathLike)) and path
        if not is_path or str(path).startswith((":memory:", "file:")):
            return original(*args, **kwargs)
        with unconfined():
            if position < len(args):
                return original(*args[:position], locate(path), *args[position + 1 :], **kwargs)
            return original(*args, **{**kwargs, keyword: locate(path)})

    def from_file(self, original: Any, filename: Any, shared: Any = None, *args: Any, **kwargs: Any) -> Any:
        locate = self.overlay.writable if shared else self.overlay.readable
        return self.native(locate, 0, "filename", original, filename, shared, *args, **kwargs)

    def by_mode(self, original: Any, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        locate = self.overlay.readable if mode in ("r", "rb", "rt") else self.overlay.writable
        return self.native(locate, 0, "path", original, path, mode, *args, **kwargs)

    @contextlib.contextmanager
    def torch_save(self, original: Any, file: Any) -> Iterator[Any]:
        """Save stand-ins as meta tensors, but only to a file: bytes in memory could go anywhere."""
        with contextlib.ExitStack() as stack:
            if isinstance(file, (str, os.PathLike)):
                file = stack.enter_context(open(file, "wb"))
            if not isinstance(file, io.BytesIO) and self.overlay.has_changes:
                self._savers.append(threading.get_ident())
                stack.callback(self._savers.remove, threading.get_ident())
            yield stack.enter_context(original(file))

    def reduce(self, original: Any, tensor: StandIn, protocol: int) -> Any:
        if threading.get_ident() not in self._savers:
            return original(tensor, protocol)
        with dispatch.untraced():
            return tensor._fxmem.meta.__reduce_ex__(protocol)


def _is_database_file(name: Any) -> bool:
    text = os.fsdecode(name)
    return bool(text) and not any(
        word in text for word in (":memory:", "mode=memory", "mode=ro", "immutable=1")
    )


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if (step := threads.current_step()) is not None and step.applies():
        if step.ended:  # a thread that outlived the step
            raise SystemExit
        with unconfined():
            step.check(event, args)


@functools.cache
def _install_audit_hook() -> None:
    """Python cannot remove a hook, and calls it even after it has cleared this module's globals."""
    events, is_finalizing = _EVENTS, sys.is_finalizing

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in events and not is_finalizing():
            _audit(event, args)

    sys.addaudithook(hook)


def _owner(module: str, attribute: str) -> tuple[Any, str] | None:
    """Return the owner and name of a function, if its library is loaded and has it."""
    owner: Any = sys.modules.get(module)
    *path, name = attribute.split(".")
    for part in path:
        owner = getattr(owner, part, None)
    return (owner, name) if owner is not None and hasattr(owner, name) else None


def _replacements(step: _Step) -> Iterator[tuple[str, str, Callable[..., Any]]]:
    """Yield the module, the attribute and the replacement of each function that could change a file."""
    overlay = step.overlay
    for method, names in _OS.items():
        replacement = functools.partial(step.by_path, getattr(overlay, method))
        for name in names:
            yield "os", name, replacement
            yield "pathlib", f"{_ACCESSOR}.{name}", step.open if name == "open" else replacement
    yield from ((module, "open", step.open) for module in ("builtins", "io"))
    yield from (("tarfile", "bltn_open", step.open), ("bz2", "_builtin_open", step.open))
    yield from (("os", name, step.by_descriptor) for name in _DESCRIPTOR_WRITERS)
    for rows, locate in ((_NATIVE_WRITERS, overlay.writable), (_NATIVE_READERS, overlay.readable)):
        for module, name, position, keyword in rows:
            yield module, name, functools.partial(step.native, locate, position, keyword)
    yield from ((module, name, lambda *_, **__: None) for module, name in _DROPPED)
    yield from ((module, name, functools.partial(refuse, action)) for module, name, action in _REFUSED)
    yield from (("safetensors.torch", name, _without_stand_ins) for name in private.SAFETENSORS_READERS)
    yield "logging", "FileHandler.__init__", _opening_late
    yield "transformers.modeling_utils", "PreTrainedModel.save_pretrained", _save_pretrained
    yield "torch", "from_file", step.from_file
    yield from (("pyarrow", name, step.by_mode) for name in ("OSFile", "memory_map"))
    yield "numpy.lib._datasource", "open", step.by_mode
    yield *private.ZIP_WRITER, step.torch_save
    yield StandIn.__module__, "StandIn.__reduce_ex__", step.reduce


@contextlib.contextmanager
def unchanged(known_files: Iterable[Any] = ()) -> Iterator[None]:
    """Let this thread, and those that it starts, change a private view of the file system only."""
    _install_audit_hook()
    step, patches = _Step(), contextlib.ExitStack()
    waiting = list(_replacements(step))

    def patch_what_is_loaded() -> None:
        for row in list(waiting):
            if found := _owner(*row[:2]):
                waiting.remove(row)
                patches.enter_context(where(step.applies, *found, row[2]))

    def load(original: Any, *args: Any) -> Any:
        """A step may import a library just before it saves."""
        module = original(*args)
        patch_what_is_loaded()
        return module

    with contextlib.ExitStack() as stack:
        stack.callback(step.overlay.close)
        stack.callback(setattr, step, "ended", True)
        step.open_files.divert(known_files, stack)
        stack.enter_context(patches)
        patch_what_is_loaded()
        stack.enter_context(where(step.applies, *private.IMPORTER, load))
        stack.enter_context(threads.following(step, step.applies))
        stack.callback(step.open_files.drain)
        yield


def _opening_late(
    original: Any,
    handler: Any,
    filename: Any,
    mode: str = "a",
    encoding: Any = None,
    delay: Any = None,
    errors: Any = None,
) -> None:
    """A handler that the step adds to a logger stays, and then has to write to the real file."""
    original(handler, filename, mode, encoding, True, errors)


def _without_stand_ins(original: Any, tensors: dict[str, torch.Tensor], *args: Any) -> Any:
    """safetensors reads through the data pointer."""
    return original({name: item for name, item in tensors.items() if not isinstance(item, StandIn)}, *args)


def _save_pretrained(original: Any, model: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
    """transformers compares data pointers to find tied weights."""
    tensors = _without_stand_ins(dict, model.state_dict() if state_dict is None else state_dict)
    return original(model, *args, state_dict=tensors, **kwargs)
