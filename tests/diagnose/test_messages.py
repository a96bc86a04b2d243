"""The figures are from the public issues named beside them; the wordings are torch's."""

import json
import random
import textwrap

import pytest

from fxmem import InputError
from fxmem.diagnose.explain import MOST_TEXT_BYTES, explain

MIB, GIB = 2**20, 2**30
HINT = " If reserved but unallocated memory is large try setting max_split_size_mb to avoid fragmentation."


def old(requested, total, allocated, free, reserved, allowed=""):
    """torch 2.0."""
    return (
        f"RuntimeError: CUDA out of memory. Tried to allocate {requested} (GPU 0; {total} total capacity; "
        f"{allocated} already allocated; {free} free; {allowed}{reserved} reserved in total by PyTorch)"
    )


def new(requested, total, free, allocated, cached, between="", gpu="0", pools=""):
    """torch 2.2 on."""
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested}. GPU {gpu} has a total "
        f"capacity of {total} of which {free} is free. {between}Of the allocated memory {allocated} is "
        f"allocated by PyTorch, {pools}and {cached} is reserved by PyTorch but unallocated.{HINT}"
    )


def own(size):
    return f"Including non-PyTorch memory, this process has {size} memory in use. "


def listed(*sizes):
    return "".join(f"Process {4100 + at} has {size} memory in use. " for at, size in enumerate(sizes))


def asynchronous(allocated, requested, total, free):
    return (
        "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
        f"Currently allocated     : {allocated}\nRequested               : {requested}\n"
        f"Device limit            : {total}\nFree (according to CUDA): {free}\n"
        "PyTorch limit (set by user-supplied memory fraction)\n                        : 17179869184.00 GiB"
    )


# pytorch/pytorch 16417
FULL = new("22.00 MiB", "23.65 GiB", "11.06 MiB", "22.90 GiB", "194.87 MiB", own("23.60 GiB"))
# carolchenyx/MGFN. 35, in torch 2.1's spelling
FRAGMENTED = new("1.70 GiB", "6.00 GiB", "0 bytes", "2.93 GiB", "2.30 GiB").replace("capacity", "capacty")
SHARED = new("2.00 GiB", "79.15 GiB", "1.10 GiB", "16.80 GiB", "100.00 MiB", listed("60.50 GiB", "17.50 GiB"))
POOLS = "with 982.17 MiB allocated in private pools (e.g., CUDA Graphs), "
MESSAGES = [
    (FULL, "too big"),
    (FRAGMENTED, "fragmentation"),
    (SHARED, "another process"),
    # kerrj/lerf 73
    (new("3.00 GiB", "23.65 GiB", "1.66 GiB", "12.09 GiB", "4.84 GiB", own("20.81 GiB")), "fragmentation"),
    # wxian3/NeuroLens 2
    (new("55.57 GiB", "12.00 GiB", "9.02 GiB", "984.52 MiB", "463.48 MiB"), "huge tensor"),
    # murong-xu/CADS 4: the cache is large, and would not have been enough
    (new("22.78 GiB", "31.47 GiB", "12.73 GiB", "9.08 GiB", "9.35 GiB", own("18.73 GiB")), "huge tensor"),
    # Mukosame/AODA 9
    (old("20.00 MiB", "31.75 GiB", "612.33 MiB", "14.75 MiB", "622.00 MiB"), "another process"),
    # Morizeyao/GPT2-Chinese 215
    (old("384.00 MiB", "14.76 GiB", "11.04 GiB", "259.75 MiB", "11.10 GiB"), "another process"),
    # eps696/aphantasia 22
    (old("60.00 MiB", "6.00 GiB", "4.11 GiB", "34.82 MiB", "4.42 GiB"), "fragmentation"),
    # JDAI-CV/centerX 51
    (old("130.00 MiB", "7.80 GiB", "5.91 GiB", "33.56 MiB", "6.09 GiB"), "too big"),
    # pytorch/pytorch 175431
    (new("2.00 MiB", "287.98 GiB", "203.49 GiB", "68.63 GiB", "14.93 GiB").replace("CUDA", "HIP"), "refused"),
    # JettHu/ComfyUI_TGate 10, and AIFSH/ComfyUI-ChatTTS 9
    (asynchronous("13.74 GiB", "640.00 MiB", "14.75 GiB", "27.06 MiB"), "too big"),
    (asynchronous("6.89 GiB", "320.00 MiB", "23.69 GiB", "2.94 MiB"), "another process"),
    # In a container, the one process that is listed is this one.
    (
        new(
            "200.00 MiB", "47.53 GiB", "896.00 KiB", "47.14 GiB", "19.85 MiB", listed("47.50 GiB"), "0", POOLS
        ),
        "too big",
    ),
    (new("64.00 MiB", "15.77 GiB", "9.00 MiB", "1.20 GiB", "20.00 MiB", own("15.70 GiB")), "outside pytorch"),
    (
        old("512 bytes", "16.00 GiB", "3.99 GiB", "11.20 GiB", "4.00 GiB", "4.00 GiB allowed; "),
        "memory fraction",
    ),
    ("CUDA out of memory. Tried to allocate 3725.29 GiB. GPU \0", "huge tensor"),  # pytorch/pytorch 126766
    ("CUDA out of memory. Tried to allocate 20.00 MiB. GPU", "unknown"),
    ("CUDA out of memory. Tried to allocate more than 1EB memory.", "huge tensor"),
    (
        "RuntimeError: CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
        "library",
    ),
    ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "library"),
    ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "library"),
    ("ncclUnhandledCudaError: Call to CUDA function failed. Cuda failure 2 'out of memory'", "library"),
    ("RuntimeError: Triton Error [CUDA]: out of memory", "library"),
    ("RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED", "perhaps memory"),
    ("torch.OutOfMemoryError: Allocation on device ", "unknown"),
    ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 68719476736 bytes.", "host"),
]


def one(text):
    (found,) = explain(text.encode(), "The text")
    return found


def wrapped(text, rng, prefix=""):
    width = rng.randrange(20, 120)
    return "\n".join(prefix + line for line in textwrap.wrap(text, width))


def cut_anywhere(text, rng):
    width = rng.randrange(20, 120)
    return "\r\n".join(text[at : at + width] for at in range(0, len(text), width))


PASTES = [
    wrapped,
    cut_anywhere,
    lambda text, rng: wrapped(text, rng, "[rank3]: "),
    lambda text, rng: wrapped(text, rng, "> "),
    lambda text, rng: wrapped(text, rng, "E       "),
    lambda text, rng: wrapped(text, rng, "node12: [rank11]: "),
    lambda text, rng: wrapped(text, rng, "2025-01-31T10:00:59.123Z 7: "),
    lambda text, rng: wrapped(text, rng, "\x1b[36m(Worker pid=77)\x1b[0m ERROR 01-31 10:00:59 [core.py:5] "),
    lambda text, rng: "\n".join(f"│ {line} │" for line in wrapped(text, rng).split("\n")),
    lambda text, rng: f'Traceback (most recent call last):\n  File "a.py", line 3\n```\n**{text}**\n```',
    lambda text, rng: json.dumps({"error": f"\x1b[0;31m{wrapped(text, rng)}\x1b[0m"}),
    lambda text, rng: text.replace(" ", rng.choice(["\xa0", "&nbsp;", "  "])).replace("_", "\\_"),
]


@pytest.mark.parametrize(("text", "case"), MESSAGES)
def test_a_message_says_the_same_however_it_is_pasted(text, case):
    clean, rng = one(text).to_dict(), random.Random(0)
    assert clean["case"] == case and clean["remedies"]
    for pasted in (paste(text, rng) for paste in PASTES for _ in range(3)):
        found = one(pasted).to_dict()
        assert (found["case"], found["figures"]) == (case, clean["figures"]), pasted
    assert explain(text.encode("utf-16"), "The text")[0].to_dict() == clean


def test_the_figures():
    failure = one(new("512 bytes", "1024.00 MiB", "1.50 KiB", "1.00 GiB", "0 bytes", gpu="12")).failure
    assert (failure.requested, failure.capacity, failure.free, failure.cached) == (512, GIB, 1536, 0)
    assert failure.gpu == 12 and one(old(*["1.00 GiB"] * 4, "1.50 GiB")).failure.cached == 512 * MIB
    assert "4100 has 60.50 GiB" in one(SHARED).causes[0].evidence


@pytest.mark.parametrize(("index", "gpu"), [("\x01", 1), ("\\x07", 7), ("\0", None), ("", None)])
def test_torch_2_3_prints_the_gpu_as_a_character(index, gpu):
    found = one(FULL.replace("GPU 0", f"GPU {index}"))
    assert (found.case, found.failure.gpu) == ("too big", gpu)


@pytest.mark.parametrize("text", [FULL, FRAGMENTED, SHARED])
def test_a_message_that_is_cut_short_gets_no_wrong_figure(text):
    whole = one(text).to_dict()
    for end in range(text.index("Tried"), len(text)):
        found = one(text[:end]).to_dict()
        assert all(value in (None, whole["figures"][key]) for key, value in found["figures"].items())
        assert found["case"] in (whole["case"], "unknown", "huge tensor"), text[:end]
    assert one(text[text.index("GPU 0") :]).case == whole["case"]


def test_interleaved_ranks_are_read_apart():
    rng = random.Random(0)
    ranks = [wrapped(text, rng, f"[rank{at}]: ").split("\n") for at, text in enumerate((FULL, SHARED, FULL))]
    order = [at for at, lines in enumerate(ranks) for _ in lines]
    rng.shuffle(order)
    log = "".join(ranks[at].pop(0) + rng.choice(["\n", ""]) for at in order)
    found = {each.case: sorted(each.seen_on) for each in explain(log.encode(), "The log")}
    assert found == {"too big": ["rank0, GPU 0", "rank2, GPU 0"], "another process": ["rank1, GPU 0"]}


def test_a_log_shows_growth_and_where_it_failed():
    rising = [new("3.00 GiB", "24.00 GiB", "0 bytes", f"{held}.00 GiB", "1.00 MiB") for held in (21, 22, 23)]
    assert explain("\n".join(rising).encode(), "The log")[0].case == "leak"
    traceback = 'Traceback (most recent call last):\n  File "torch/optim/adam.py", line 1, in _init_group\n'
    assert "in the optimizer's step" in one(traceback + FULL).remedies()[0]
    assert "812 iterations" in one(f" 8%|#   | 812/9000 [10:03<1:40:00, 1.3it/s]\n{FULL}").causes[0].evidence


def test_other_text_and_too_much_are_refused():
    with pytest.raises(InputError, match="no out-of-memory message"):
        one("RuntimeError: CUDA error: device-side assert triggered")
    with pytest.raises(InputError, match="MiB of text"):
        one("x" * (MOST_TEXT_BYTES + 1))
