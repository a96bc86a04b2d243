"""The GPUs that fxmem knows, and how a `device` argument becomes one. A name needs no torch."""

from __future__ import annotations

import difflib
import math
import re
from dataclasses import dataclass, field, replace

from fxmem._utils.units import MIB
from fxmem.errors import InputError

_TERA, _GIGA = 1e12, 1e9
_PCIE_3_BANDWIDTH = 16 * 8 * _GIGA * 128 / 130 / 8  # 16 lanes at 8 GT/s, 128 bits of data in each 130


@dataclass(frozen=True, kw_only=True)
class Card:
    """An NVIDIA GPU. Pass one as `device` to describe a GPU that the catalogue lacks.

    The first three fields decide what fits. The rates only weigh one plan's time against another's.

    >>> Card(name="RTX A6000", memory_bytes=47 * 2**30, capability=(8, 6)).capability
    (8, 6)
    """

    name: str
    memory_bytes: int  # `torch.cuda.get_device_properties().total_memory`, less than the size on the box
    capability: tuple[int, int]
    multiprocessors: int = 108
    fp32_flops: float = 19.5 * _TERA  # per second and without sparsity, as are the next two
    tf32_flops: float = 156 * _TERA  # the fp32 rate on a GPU with no TF32
    half_flops: float = 312 * _TERA  # fp16 or bf16 products with fp32 sums
    bandwidth: float = 1555 * _GIGA  # bytes per second
    link_bandwidth: float | None = None  # to the host; None: 16 lanes of the PCIe of its generation
    context_bytes: int = 512 * MIB  # what CUDA takes outside PyTorch's allocator
    source: str = field(default="given by the user", compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise InputError(f"A Card's name must be text, not {self.name!r}.")
        capability = self.capability
        if not (
            isinstance(capability, tuple | list)
            and len(capability) == 2
            and all(type(part) is int and part >= 0 for part in capability)
        ):
            raise InputError(f"capability={capability!r} must be two integers, such as (8, 6).")
        object.__setattr__(self, "capability", tuple(capability))
        if self.link_bandwidth is None:
            generation = 3 if capability[0] < 8 else 4 if capability[0] < 9 else 5
            object.__setattr__(self, "link_bandwidth", _PCIE_3_BANDWIDTH * 2 ** (generation - 3))
        for keyword in ("fp32_flops", "tf32_flops", "half_flops", "bandwidth", "link_bandwidth"):
            self._require_number(keyword, least=1)
        for keyword, least in (("memory_bytes", 1), ("multiprocessors", 1), ("context_bytes", 0)):
            object.__setattr__(self, keyword, int(self._require_number(keyword, least)))
        if self.memory_bytes <= self.context_bytes:
            raise InputError(
                f"memory_bytes={self.memory_bytes} leaves nothing beside context_bytes={self.context_bytes}. "
                "Both are in bytes: 24 GiB is 24 * 2**30."
            )

    def _require_number(self, keyword: str, least: int) -> float:
        value = getattr(self, keyword)
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < math.inf:
            raise InputError(f"{keyword}={value!r} must be a number, at least {least}.")
        return value


def _context_bytes(capability: tuple[int, int], multiprocessors: int) -> int:
    """Return the context's size, which grows with the threads that the GPU can hold at once.

    The line lies just above what out-of-memory messages show on six GPUs; docs/reference/gpus.md lists them.
    """
    threads = 1024 if capability == (7, 5) else 2048 if capability[1] == 0 and capability[0] < 11 else 1536
    return (64 + math.ceil(2.3 * threads * multiprocessors / 1024)) * MIB


# Where the figures come from. "Logs" are printouts of `total_memory` in public repositories, by
# `get_device_properties` or by Ultralytics' start-up line; the lowest one found is taken.
_LOGS = "public logs of total_memory"
_LIGHTNING = "github.com/Lightning-AI/pytorch-lightning src/lightning/fabric/utilities/throughput.py"
_BOOK = "github.com/stas00/ml-engineering compute/accelerator/README.md"
_HUGGING_FACE = "github.com/huggingface/huggingface.js packages/tasks/src/hardware-nvidia.ts"
_GEFORCE_TABLE = (
    "github.com/CYBIRD-D/How-to-Choose-your-LLM-Model-for-translation Nvidia_GPU_Specification.md"
)
_MEASURED = "github.com/zzc0721/torch-performance-test-data database.md"
_A100_AND_T4 = "sysrqmts.com/gpus/compare/nvidia-a100-sxm4-40-gb-vs-nvidia-tesla-t4"
_V100 = "pmc.ncbi.nlm.nih.gov/articles/PMC10448217/table/t0015"
_A10 = "sysrqmts.com/ru/gpus/compare/nvidia-a10-pcie-vs-nvidia-quadro-rtx-4000"
_A10G = "baseten.co/blog/nvidia-a10-vs-a10g-for-ml-model-inference"
_L4 = "fpsbench.com/compare/gpu/nvidia-l4-vs-nvidia-tesla-m40"
_T4_MEMORY = "github.com/facebookresearch/tribev2/issues/28"
_H100_MEMORY = "github.com/vllm-project/vllm/issues/27508"
_L40_MEMORY = "the L40's, which is below the one log found, github.com/QwenLM/Qwen3-VL/issues/2097"
_B200_RATES = f"{_BOOK}, fp32 as measured in {_MEASURED}"

# fmt: off
_DATA_CENTRE = (
    # name, other words, MiB, capability, multiprocessors, TFLOP/s in fp32, TF32 and 16 bits, GB/s,
    #     sources of the memory, of the rates, and of the bandwidth and cores
    ("T4", "16gb pcie", 14909, (7, 5), 40, (8.1, 8.1, 65), 320, _T4_MEMORY, _LIGHTNING, _A100_AND_T4),
    ("V100", "16gb sxm pcie", 16130, (7, 0), 80, (15.7, 15.7, 125), 900, _LOGS, _LIGHTNING, _V100),
    ("V100-32GB", "sxm pcie", 32510, (7, 0), 80, (15.7, 15.7, 125), 900, _LOGS, _LIGHTNING, _V100),
    ("A10", "24gb pcie", 22513, (8, 6), 72, (31.2, 62.5, 125), 600, _LOGS, _LIGHTNING, _A10),
    ("A10G", "24gb pcie", 22587, (8, 6), 80, (31.2, 62.5, 125), 600, _LOGS, "the A10's", _A10G),
    ("A100-40GB", "sxm pcie", 40326, (8, 0), 108, (19.5, 156, 312), 1555, _LOGS, _LIGHTNING, _A100_AND_T4),
    ("A100-80GB", "sxm pcie", 81038, (8, 0), 108, (19.5, 156, 312), 2000, _LOGS, _LIGHTNING, _BOOK),
    ("L4", "24gb pcie", 22563, (8, 9), 58, (30.3, 60, 121), 300, _LOGS, _LIGHTNING, _L4),
    ("L40S", "48gb pcie", 45465, (8, 9), 142, (91.6, 183, 362), 860, _L40_MEMORY, _BOOK, _BOOK),
    ("H100", "80gb sxm", 81008, (9, 0), 132, (67, 494.5, 989), 3350, _H100_MEMORY, _BOOK, _BOOK),
    ("H100 PCIe", "80gb", 81008, (9, 0), 114, (51, 378, 756), 2000, _LOGS, _BOOK, _BOOK),
    ("H200", "141gb sxm", 143156, (9, 0), 132, (67, 494.5, 989), 4800, _LOGS, _BOOK, _BOOK),
    ("B200", "180gb 192gb sxm", 182631, (10, 0), 148, (66.2, 1125, 2250), 8000, _LOGS, _B200_RATES, _BOOK),
)

_GEFORCE = (
    # name, GB on the box, MiB in logs, CUDA cores, TFLOP/s in fp32, GB/s
    ("RTX 3060", 12, 11931, 3584, 12.74, 360),
    ("RTX 3060 8GB", 8, None, 3584, 12.74, 240),
    ("RTX 3060 Ti", 8, None, 4864, 16.2, 448),
    ("RTX 3070", 8, 7753, 5888, 20.31, 448),
    ("RTX 3070 Ti", 8, None, 6144, 21.75, 608),
    ("RTX 3080", 10, None, 8704, 29.8, 760),
    ("RTX 3080 12GB", 12, None, 8960, 30.6, 912),
    ("RTX 3080 Ti", 12, None, 10240, 34.1, 912),
    ("RTX 3090", 24, 24139, 10496, 35.58, 936),
    ("RTX 3090 Ti", 24, None, 10752, 40, 1008),
    ("RTX 4060", 8, None, 3072, 15.11, 272),
    ("RTX 4060 Ti 8GB", 8, None, 4352, 22.06, 288),
    ("RTX 4060 Ti 16GB", 16, None, 4352, 22.06, 288),
    ("RTX 4070", 12, None, 5888, 29.15, 504),
    ("RTX 4070 Super", 12, None, 7168, 35.48, 504),
    ("RTX 4070 Ti", 12, None, 7680, 40.09, 504),
    ("RTX 4070 Ti Super", 16, None, 8448, 44.1, 672),
    ("RTX 4080", 16, None, 9728, 48.7, 716.8),
    ("RTX 4080 Super", 16, None, 10240, 52.2, 736),
    ("RTX 4090", 24, 24081, 16384, 82.58, 1008),
    ("RTX 5060", 8, None, 3840, 19.18, 448),
    ("RTX 5060 Ti 8GB", 8, None, 4608, 23.7, 448),
    ("RTX 5060 Ti 16GB", 16, None, 4608, 23.7, 448),
    ("RTX 5070", 12, None, 6144, 30.84, 672),
    ("RTX 5070 Ti", 16, None, 8960, 43.94, 896),
    ("RTX 5080", 16, 15840, 10752, 56.28, 960),
    ("RTX 5090", 32, 32102, 21760, 104.8, 1792),
)
# fmt: on

_GEFORCE_CAPABILITIES = {"RTX 30": (8, 6), "RTX 40": (8, 9), "RTX 50": (12, 0)}


def _row(
    name: str,
    other_words: str,
    mib: int,
    capability: tuple[int, int],
    multiprocessors: int,
    teraflops: tuple[float, float, float],
    gigabytes_per_second: float,
    *sources: str,
) -> tuple[Card, str]:
    fp32, tf32, half = (rate * _TERA for rate in teraflops)
    card = Card(
        name=name,
        memory_bytes=mib * MIB,
        capability=capability,
        multiprocessors=multiprocessors,
        fp32_flops=fp32,
        tf32_flops=tf32,
        half_flops=half,
        bandwidth=gigabytes_per_second * _GIGA,
        context_bytes=_context_bytes(capability, multiprocessors),
        source="memory: {}; rates: {}; bandwidth and cores: {}; capability: {}".format(
            *sources, _HUGGING_FACE
        ),
    )
    return card, other_words


def _geforce_row(
    name: str, size: int, logged: int | None, cores: int, fp32: float, bandwidth: float
) -> tuple[Card, str]:
    # The driver keeps no more than this on any of the six GPUs with a log.
    mib = logged or size * 1024 - (384 + 10 * size)
    memory = _LOGS if logged else "derived, the size on the box less 384 MiB and 10 MiB per GB"
    rates = f"fp32 from {_HUGGING_FACE} or {_LIGHTNING}, TF32 the same, 16 bits twice that as in {_MEASURED}"
    shape = (mib, _GEFORCE_CAPABILITIES[name[:6]], cores // 128, (fp32, fp32, 2 * fp32), bandwidth)
    return _row(name, f"{size}gb", *shape, memory, rates, _GEFORCE_TABLE)


# Each GPU with the other words that may stand in its name.
_ROWS = (*(_row(*row) for row in _DATA_CENTRE), *(_geforce_row(*row) for row in _GEFORCE))

CARDS: dict[str, Card] = {card.name: card for card, _ in _ROWS}

# Equal to its row but a distinct object, so that a report can say that nobody chose it.
DEFAULT_CARD = replace(CARDS["A100-80GB"])

_WORD = re.compile(
    r"(?:nvidia|tesla|geforce|rtx|gpu|hbm\d?e?)"
    r"|(?P<form>sxm)\d?"
    r"|(?P<word>pcie|nvl|super|ti|a10g|l40s|[abhv][12]00|a10|[lt]4|[345]0[5-9]0)"
    r"|(?P<size>\d+)\s*(?:gib|gb|g)?"
    r"|(?P<other>[^\W_]+)"
)


def _words(name: str) -> frozenset[str]:
    """Return the words that tell GPUs apart: "NVIDIA A100-SXM4-80G" has "a100", "sxm" and "80gb"."""
    found = (match for match in _WORD.finditer(name.lower()) if match.lastgroup)
    return frozenset(f"{m['size']}gb" if m["size"] else m[str(m.lastgroup)] for m in found)


def _candidates(name: str) -> list[Card]:
    """Return the GPUs that `name` can mean. Of a GPU's own name it may leave out only the size."""
    typed = _words(name)
    matches = []
    for card, others in _ROWS:
        own = _words(card.name)
        if typed <= own | _words(others) and all(word.endswith("gb") for word in own - typed):
            matches.append(card)
    return [card for card in matches if _words(card.name) <= typed] or matches


def _named(name: str) -> Card:
    candidates = _candidates(name)
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise InputError(f"device={name!r} is ambiguous. Use one of {_listed([c.name for c in candidates])}.")
    models = {word for word in _words(name) if not word.endswith("gb") and not word.isalpha()}
    near = [known for known in CARDS if models & _words(known)]
    near = near or difflib.get_close_matches(name.upper(), CARDS, cutoff=0.7)
    hint = f" The nearest: {_listed(near)}." if near else ""
    raise InputError(
        f"device={name!r} is not a device that fxmem knows.{hint} Use 'cpu', 'cuda', {_listed(list(CARDS))}, "
        "or describe the GPU with fxmem.Card(name=..., memory_bytes=..., capability=...)."
    )


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))


def _present(index: int | None) -> Card:
    import torch

    if not torch.cuda.is_available():
        return DEFAULT_CARD
    count = torch.cuda.device_count()
    if index is not None and index >= count:
        raise InputError(f"device='cuda:{index}' does not exist: this machine has {count} GPU(s).")
    # Reading the properties starts the driver but creates no context, so it takes no memory on the GPU.
    properties = torch.cuda.get_device_properties(index)
    reported = Card(
        name=properties.name,
        memory_bytes=properties.total_memory,
        capability=(properties.major, properties.minor),
        multiprocessors=properties.multi_processor_count,
        context_bytes=_context_bytes((properties.major, properties.minor), properties.multi_processor_count),
        source="reported by this machine's driver; default rates",
    )
    for known in _candidates(properties.name):
        if known.capability == reported.capability:
            return replace(
                known,
                name=reported.name,
                memory_bytes=reported.memory_bytes,
                multiprocessors=reported.multiprocessors,
                source=f"reported by this machine's driver; rates of the {known.name}",
            )
    return reported


def is_present_at(card: Card, index: int) -> bool:
    """Say whether this machine's GPU `index` is `card`, by the catalogue's name or the driver's."""
    import torch

    name = torch.cuda.get_device_name(index)
    return card.name == name or card in _candidates(name)


_KIND_OF_DEVICE = re.compile(r"(cpu|cuda|gpu)(?::(\d+))?")


def names_a_card(device: object) -> bool:
    """Say whether `device` names a GPU, and not just a kind of device or a slot in this machine."""
    return device is not None and not _KIND_OF_DEVICE.fullmatch(str(device).strip().lower())


def _is_torch_device(device: object) -> bool:
    import torch

    return isinstance(device, torch.device)


def resolve_device(device: object) -> Card | None:
    """Return the GPU that `device` names, or None for the CPU.

    "cuda" is the GPU present, and `DEFAULT_CARD` on a machine with none.

    >>> resolve_device("NVIDIA A100-SXM4-80GB").name
    'A100-80GB'
    """
    if isinstance(device, Card):
        return device
    if not isinstance(device, str) and not _is_torch_device(device):
        raise InputError(
            f"device={device!r} must be 'cpu', 'cuda', a torch.device, a fxmem.Card or a name such as 'T4'."
        )
    name = str(device).strip()
    if match := _KIND_OF_DEVICE.fullmatch(name.lower()):
        return None if match[1] == "cpu" else _present(int(match[2]) if match[2] else None)
    return _named(name)
