"""Hold fxmem's workspace of cuDNN attention's backward against cuDNN's own heuristics, with no GPU.

    python -m benchmarks.cudnn_attention

This needs a CUDA build of torch for Linux and `nvidia-cudnn-frontend`. LD_LIBRARY_PATH must lead to torch's
cuDNN and NVRTC, and to a libcuda.so.1; the CUDA toolkit's stub will do.
"""

import random
import re
from types import SimpleNamespace

import cudnn
import torch
from tabulate import tabulate

from benchmarks.cudnn_workspace import CARDS, described
from fxmem.devices.catalogue import resolve_device
from fxmem.devices.registry import CUDA

GPUS = {**CARDS, "H200": CARDS["H100"], "B200": (227, 2048, 126), "RTX 5090": (99, 1536, 96)}
TYPES = {torch.float16: cudnn.data_type.HALF, torch.bfloat16: cudnn.data_type.BFLOAT16}
TYPES |= {torch.float32: cudnn.data_type.FLOAT, torch.int64: cudnn.data_type.INT64}


def meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def random_call(card, pick):
    batch, dtype, by_position = pick([1, 2, 16]), pick([torch.float16, torch.bfloat16]), pick([False, True])
    heads, key_heads = pick([(32, 8), (12, 12), (8, 1), (28, 4)])
    queries = pick([17, 197, 1024, 4096, 50001, 700001])
    keys = pick([queries, queries, 77, 2048])
    size, value_size = pick([(32, 32), (64, 64), (80, 80), (128, 128), (192, 128), (256, 256)])

    def operand(heads, length, size):
        if by_position:
            return meta(batch, length, heads, size, dtype=dtype).transpose(1, 2)
        return meta(batch, heads, length, size, dtype=dtype)

    call = SimpleNamespace(card=card, mask=pick(["causal", "bias", None]), dropout_p=pick([0, 0.125]))
    call.query, call.key = operand(heads, queries, size), operand(key_heads, keys, size)
    call.value = operand(key_heads, keys, value_size)
    call.out = call.grad_out = operand(heads, queries, value_size)
    return call


def workspace(call, device):
    """Return the frontend's two sums, by its source, and what the engine takes that cuDNN ranks first."""
    wide, (major, minor) = cudnn.data_type.FLOAT, call.card.capability
    graph = cudnn._compiled_module.backend_graph(
        io_data_type=TYPES[call.query.dtype],
        intermediate_data_type=wide,
        compute_data_type=wide,
        device_property=device,
        sm_version=10 * major + minor,
    )

    def tensor(like):
        return graph._make_tensor(dim=like.shape, stride=like.stride(), data_type=TYPES[like.dtype])

    (batch, heads, queries, size), inputs = call.query.shape, (call.query, call.key, call.value)
    sums = meta(batch, heads, queries, 1, dtype=torch.float32)
    options = {"attn_scale": 0.1, "use_causal_mask": call.mask == "causal"}
    if call.mask == "bias":
        options["bias"] = tensor(meta(batch, 1, queries, call.key.size(2), dtype=call.query.dtype))
    if call.dropout_p:
        options["dropout"] = call.dropout_p, *(tensor(meta(1, 1, 1, 1, dtype=torch.int64)) for _ in range(2))
    gradients = graph.sdpa_backward(*map(tensor, (*inputs, call.out, call.grad_out, sums)), **options)
    for gradient, like in zip(gradients, inputs, strict=True):
        gradient.set_output(True).set_dim(like.shape).set_stride(like.stride())
    try:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A])  # as torch does
        graph.deselect_workspace_greater_than(-1)  # building a plan takes a GPU, but a refusal names the size
        graph.check_support()
    except cudnn.cudnnGraphNotSupportedError as error:
        if found := re.search(r"workspace violation. Requires (\d+)", str(error)):
            return sums.nbytes * (1 + size) + int(found[1])
    return None


if __name__ == "__main__":
    rule, rows = CUDA.scratch["aten::_scaled_dot_product_cudnn_attention_backward"], []
    for name in [name for name in GPUS if name != "T4"]:
        card, pick = resolve_device(name), random.Random(name).choice
        device = cudnn.create_device_properties(described(card, *GPUS[name]))
        calls = (random_call(card, pick) for _ in range(300))
        pairs = [(size, rule(call)) for call in calls if (size := workspace(call, device))]
        exact = sum(abs(size - sum(ours.blocks)) <= 256 for size, ours in pairs)
        over = sum(size > sum(ours.blocks) + ours.unknown for size, ours in pairs)
        rows.append([name, len(pairs), exact, over])
    print(f"cuDNN {cudnn.backend_version()}")
    print(tabulate(rows, ["GPU", "Calls", "Within 256 bytes", "Over the bound"], "github"))
