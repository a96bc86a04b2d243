"""Hold fxmem's estimate and bound of convolution workspaces against cuDNN's own heuristics, with no GPU.

    python -m benchmarks.cudnn_workspace

From version 9.8, cuDNN ranks engines for a device that is only described to it. PyTorch runs the first of
that ranking that works, unless `cudnn.benchmark` is on. This needs a CUDA build of torch for Linux.
"""

from __future__ import annotations

import ctypes
import importlib.util
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torchvision
from tabulate import tabulate
from torch import nn

from fxmem.devices.catalogue import Card, resolve_device
from fxmem.devices.cuda.convolution import (
    FORWARD,
    INPUT_GRADIENT,
    WEIGHT_GRADIENT,
    Convolution,
    cudnn_workspace,
)

# Card: shared memory of a block in KiB, threads of a multiprocessor, L2 cache in MiB.
CARDS = {
    "T4": (64, 1024, 4),
    "A100-80GB": (163, 2048, 40),
    "RTX 4090": (99, 1536, 72),
    "H100": (227, 2048, 50),
}

# torchvision model, batch, image size.
MODELS = [
    ("resnet34", 64, 224),
    ("wide_resnet50_2", 16, 320),
    ("regnet_y_800mf", 64, 224),
    ("efficientnet_b0", 32, 224),
    ("squeezenet1_0", 128, 224),
    ("vgg13", 8, 384),
]

_PRODUCTS = {
    FORWARD: ("FORWARD", "FORWARD", ("X", "W", "Y")),
    INPUT_GRADIENT: ("BACKWARD_DATA", "BWD_DATA", ("DX", "W", "DY")),
    WEIGHT_GRADIENT: ("BACKWARD_FILTER", "BWD_FILTER", ("X", "DW", "DY")),
}
_HANDLE = "BACKEND_DESCRIPTOR"
_C_TYPES = {"INT64": ctypes.c_int64, "FLOAT": ctypes.c_float, "CHAR": ctypes.c_char, _HANDLE: ctypes.c_void_p}


def described(card: Card, shared_kib: int, threads: int, l2_mib: int) -> str:
    """Return a GPU as cuDNN takes it in place of a device."""
    major, minor = card.capability
    properties = {
        "deviceName": card.name,
        "deviceVer": 100 * major + 10 * minor,
        "multiProcessorCount": card.multiprocessors,
        "totalGlobalMem": card.memory_bytes,
        "maxSharedMemoryPerBlock": 48 * 1024,
        "maxSharedMemoryPerBlockOptin": shared_kib * 1024,
        "reservedSharedMemoryPerBlock": 1024 if major >= 8 else 0,
        "maxThreadsPerSM": threads,
        "maxCtasPerSM": threads // 64,
        "l2CacheSize": l2_mib * 2**20,
        "maxRegistersPerSM": 65536,
        "regsPerBlock": 65536,
        "maxThreadsPerBlock": 1024,
        "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "warpSize": 32,
        "smClockRateKHz": 1_500_000,
        "memClockRateKHz": 5_000_000,
        "supportCoopLaunch": 1,
        "driverVer": 13000,
        **dict.fromkeys(("pciDeviceId", "isTccDriver", "cudaDeviceId"), 0),
    }
    return json.dumps(properties)


class Cudnn:
    """cuDNN's backend API, as far as asking for a workspace size takes."""

    def __init__(self, card: Card, shared_kib: int, threads: int, l2_mib: int) -> None:
        spec = importlib.util.find_spec("nvidia")
        root = Path(next(iter(spec.submodule_search_locations or ()), "") if spec else "") / "cudnn"
        if not (root / "lib" / "libcudnn.so.9").exists():
            raise SystemExit(
                "This benchmark needs the cuDNN that comes with a CUDA build of torch for Linux."
            )
        self._library = ctypes.CDLL(str(root / "lib" / "libcudnn.so.9"))
        self._names = dict(_enumerators((root / "include" / "cudnn_graph.h").read_text()))
        text = list(described(card, shared_kib, threads, l2_mib).encode() + b"\0")
        self._made: list[ctypes.c_void_p] = []
        self._device = self._describe("DEVICEPROP", JSON_REPRESENTATION=("CHAR", text))
        self._made.clear()

    def workspace(self, layer: nn.Conv2d, conv: Convolution, product: str) -> int:
        """Return the workspace of the engine that cuDNN ranks first."""
        geometry = self._describe(
            "CONVOLUTION",
            COMP_TYPE=("DATA_TYPE", [self._names["DATA_FLOAT"]]),
            CONV_MODE=("CONVOLUTION_MODE", [self._names["CROSS_CORRELATION"]]),
            SPATIAL_DIMS=("INT64", [2]),
            DILATIONS=("INT64", layer.dilation),
            FILTER_STRIDES=("INT64", layer.stride),
            PRE_PADDINGS=("INT64", layer.padding),
            POST_PADDINGS=("INT64", layer.padding),
        )
        kind, prefix, roles = _PRODUCTS[product]
        tensors = zip(roles, (conv.input, conv.weight, conv.output), strict=True)
        operation = self._describe(
            f"OPERATION_CONVOLUTION_{kind}",
            f"OPERATION_CONVOLUTION_{prefix}",
            ALPHA=("FLOAT", [1]),
            BETA=("FLOAT", [0]),
            CONV_DESC=(_HANDLE, [geometry]),
            **{role: (_HANDLE, [self._tensor(tensor, uid)]) for uid, (role, tensor) in enumerate(tensors)},
        )
        ranking = self._describe(
            "ENGINEHEUR",
            OPERATION_GRAPH=(_HANDLE, [self._describe("OPERATIONGRAPH", OPS=(_HANDLE, [operation]))]),
            MODE=("HEUR_MODE", [self._names["HEUR_MODE_INSTANT"]]),
            DEVICEPROP=(_HANDLE, [self._device]),
        )
        first, size = self._create("ENGINECFG"), ctypes.c_int64()
        self._read(ranking, "ENGINEHEUR_RESULTS", _HANDLE, first)
        self._read(first, "ENGINECFG_WORKSPACE_SIZE", "INT64", size)
        while self._made:
            self._call("DestroyDescriptor", self._made.pop())
        return size.value

    def _tensor(self, tensor: torch.Tensor, uid: int) -> ctypes.c_void_p:
        return self._describe(
            "TENSOR",
            DATA_TYPE=(
                "DATA_TYPE",
                [self._names["DATA_FLOAT" if tensor.element_size() == 4 else "DATA_HALF"]],
            ),
            DIMENSIONS=("INT64", tensor.shape),
            STRIDES=("INT64", tensor.stride()),
            UNIQUE_ID=("INT64", [uid + 1]),
            BYTE_ALIGNMENT=("INT64", [32]),
        )

    def _call(self, function: str, *args: Any) -> None:
        if status := getattr(self._library, f"cudnnBackend{function}")(*args):
            raise RuntimeError(f"cudnnBackend{function} returned {status}")

    def _create(self, kind: str) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        self._call("CreateDescriptor", self._names[f"BACKEND_{kind}_DESCRIPTOR"], ctypes.byref(handle))
        self._made.append(handle)
        return handle

    def _describe(self, kind: str, prefix: str = "", **attributes: tuple[str, Any]) -> ctypes.c_void_p:
        handle = self._create(kind)
        for name, (type_, values) in attributes.items():
            array = (_C_TYPES.get(type_, ctypes.c_int) * len(values))(*values)
            codes = self._names[f"ATTR_{prefix or kind}_{name}"], self._names[f"TYPE_{type_}"]
            self._call("SetAttribute", handle, *codes, ctypes.c_int64(len(values)), array)
        self._call("Finalize", handle)
        return handle

    def _read(self, handle: ctypes.c_void_p, name: str, type_: str, into: Any) -> None:
        codes, count = (self._names[f"ATTR_{name}"], self._names[f"TYPE_{type_}"]), ctypes.c_int64()
        self._call("GetAttribute", handle, *codes, ctypes.c_int64(1), ctypes.byref(count), ctypes.byref(into))


def _enumerators(header: str) -> Iterator[tuple[str, int]]:
    for body in re.findall(r"enum\s*\{(.*?)\}", re.sub(r"/\*.*?\*/", "", header, flags=re.S), flags=re.S):
        value = -1
        for name, given in re.findall(r"(?:^|,)\s*CUDNN_(\w+)[\w\s]*(?:=\s*(\d+))?", body):
            value = int(given) if given else value + 1
            yield name, value


def layers() -> list[tuple[nn.Conv2d, torch.Size, torch.Size]]:
    """Return the models' distinct convolutions, with the shapes of their inputs and outputs."""
    found = {}

    def note(layer: nn.Module, args: Any, output: torch.Tensor) -> None:
        found[repr(layer), args[0].shape] = (layer, args[0].shape, output.shape)

    with torch.device("meta"):
        for name, batch, size in MODELS:
            model = _build(name)
            for layer in model.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.register_forward_hook(note)
            model(torch.empty(batch, 3, size, size))
    return list(found.values())  # type: ignore[arg-type]


def _build(name: str) -> nn.Module:
    with torch.device("cpu"):  # RegNet computes its widths with tensors
        return torchvision.models.get_model(name).to("meta")


def compare(name: str, dtype: torch.dtype, channels_last: bool, found: Any) -> list[Any]:
    card = resolve_device(name)
    assert isinstance(card, Card)
    cudnn, answers = Cudnn(card, *CARDS[name]), []
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for layer, before, after in found:
        if 1 < layer.groups == layer.in_channels and not channels_last:
            continue  # torch's own kernel takes these
        shapes = before, layer.weight.shape, after
        tensors = [torch.empty(shape, dtype=dtype, device="meta", memory_format=layout) for shape in shapes]
        conv = Convolution(*tensors, strided=max(layer.stride) > 1, channels_last=channels_last)
        for product in _PRODUCTS:
            if product != INPUT_GRADIENT or layer.in_channels > 3:  # images need no gradient
                answers.append((cudnn.workspace(layer, conv, product), *cudnn_workspace(card, conv, product)))
    actual, estimate, bound = torch.tensor(answers, dtype=torch.float64).T / 2**20
    error = (estimate - actual).abs()
    row = [name, str(dtype).removeprefix("torch."), "NHWC" if channels_last else "NCHW", len(answers)]
    return [*row, actual.mean(), error.median(), error.mean(), int((actual > bound).sum())]


def main() -> None:
    found = layers()
    rows = [
        compare(name, dtype, channels_last, found)
        for name in CARDS
        for dtype in (torch.float32, torch.float16)
        for channels_last in (False, True)
    ]
    headers = [
        "Card",
        "dtype",
        "Layout",
        "Products",
        "Mean MiB",
        "Median error",
        "Mean error",
        "Over the bound",
    ]
    print(f"cuDNN {torch.backends.cudnn.version()}\n")
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
