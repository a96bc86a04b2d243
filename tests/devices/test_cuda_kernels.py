"""What CUDA's kernels return and allocate inside. Expected sizes are worked out from the kernels' sources."""

import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from fxmem._torch.cuda import TORCH_VERSION
from fxmem.devices.catalogue import resolve_device
from fxmem.devices.cuda import cuda_kernels
from fxmem.devices.cuda.attention_choice import CUDNN, EFFICIENT, FLASH, MATH, Attention, choose_attention

aten = torch.ops.aten
HALF, BFLOAT, FLOAT, LONG = torch.float16, torch.bfloat16, torch.float32, torch.int64


def meta(*shape, dtype=FLOAT):
    return torch.empty(shape, dtype=dtype, device="meta")


def call(op, *args, card="A100-80GB", **kwargs):
    kernels = cuda_kernels(resolve_device(card))
    outputs = kernels.outputs(op, args, kwargs)
    return outputs, kernels.scratch(op, args, kwargs, outputs)


def choice(card, dtype, size=64, keys=128, key_heads=8, mask=False, **settings):
    query, key = (
        meta(2, 8, 128, size, dtype=dtype).requires_grad_(),
        meta(2, key_heads, keys, size, dtype=dtype),
    )
    mask = meta(128, keys, dtype=torch.bool) if mask else None
    return choose_attention(resolve_device(card), Attention(query, key, key, mask, **settings))


@pytest.mark.parametrize(
    ("card", "dtype", "settings", "expected"),
    [
        ("T4", HALF, {}, EFFICIENT),
        ("T4", BFLOAT, {}, MATH),
        ("T4", FLOAT, {"size": 30}, EFFICIENT),
        ("A100-80GB", FLOAT, {"size": 30}, MATH),
        ("A100-80GB", torch.float64, {}, MATH),
        ("A100-80GB", BFLOAT, {"size": 256, "dropout": 0.1}, FLASH),
        ("RTX 4090", BFLOAT, {"size": 256, "dropout": 0.1}, EFFICIENT),
        ("A100-80GB", BFLOAT, {"size": 512}, EFFICIENT),
        ("A100-80GB", BFLOAT, {"causal": True, "keys": 256}, EFFICIENT),
        ("A100-80GB", BFLOAT, {"mask": True, "size": 36}, MATH),
        ("A100-80GB", BFLOAT, {"key_heads": 2, "grouped": True}, FLASH),
        (
            "A100-80GB",
            FLOAT,
            {"key_heads": 2, "grouped": True},
            EFFICIENT if TORCH_VERSION >= (2, 14) else MATH,
        ),
        ("H100", BFLOAT, {"mask": True}, CUDNN),
        ("H100", BFLOAT, {"size": 160}, FLASH),
        ("H100", BFLOAT, {"dropout": 0.1}, FLASH if TORCH_VERSION >= (2, 12) else CUDNN),
        ("RTX 5090", BFLOAT, {}, FLASH),
    ],
)
def test_attention_kernel_follows_card_dtype_and_arguments(card, dtype, settings, expected):
    assert choice(card, dtype, **settings) == expected


def test_attention_kernel_follows_the_users_flags_and_priority():
    both = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(both):
        assert (choice("H100", HALF), choice("T4", BFLOAT)) == (FLASH, None)
    with sdpa_kernel(both, set_priority=True):
        assert choice("H100", HALF) == EFFICIENT


def test_flash_backward_sums_query_gradients_in_fp32_and_ungroups_keys():
    query, key = meta(2, 200, 8, 80, dtype=HALF).transpose(1, 2), meta(2, 2, 200, 80, dtype=HALF)
    out, lse, *_, seed, offset, _ = call(aten._scaled_dot_product_flash_attention.default, query, key, key)[0]
    arguments = out, query, key, key, out, lse, None, None, 200, 200, 0.0, False, seed, offset
    scratch = call(aten._scaled_dot_product_flash_attention_backward.default, *arguments)[1]
    rows = 2 * 8 * 256
    assert scratch.blocks == (rows * 4, rows * 96 * 4, query.nbytes, query.nbytes)


@pytest.mark.parametrize(
    ("card", "queries", "keys", "dropout", "engine"),
    [
        ("H100", 4096, 4096, 0.0, 67109120),
        ("A100-80GB", 4096, 77, 0.0, 68370560),
        ("B200", 50001, 50001, 0.125, 10838425728),
    ],
)
def test_cudnn_attention_takes_what_cudnn_asks_for(card, queries, keys, dropout, engine):
    """The engine's bytes are cuDNN 9.24's answers, by `benchmarks/cudnn_attention.py`."""
    query, key = meta(1, 32, queries, 128, dtype=HALF), meta(1, 8, keys, 128, dtype=HALF)
    sums, seed = meta(1, 32, queries, 1), meta(dtype=torch.int64)
    arguments = (
        query,
        query,
        key,
        key,
        query,
        sums,
        seed,
        seed,
        None,
        None,
        None,
        queries,
        keys,
        dropout,
        True,
    )
    scratch = call(aten._scaled_dot_product_cudnn_attention_backward.default, *arguments, card=card)[1]
    assert sum(scratch.blocks) - 256 <= sums.nbytes * 129 + engine <= sum(scratch.blocks) + scratch.unknown
    assert (scratch.unknown == 0) == (card == "H100")


def test_a_bias_gradient_stages_partial_sums_and_a_sum_along_rows_does_not():
    # 32 x 4 threads with 4 columns each: 24 blocks across, and 72 down to fill 108 x 16 places.
    assert call(aten.sum.dim_IntList, meta(8192, 3072), [0])[1].blocks == (4 * 3072 * 72 * 32 * 4, 4 * 24)
    assert call(aten.sum.dim_IntList, meta(8192, 3072), [1])[1].blocks == ()


def test_counting_a_mask_converts_it_first():
    assert call(aten.sum.default, meta(1000, dtype=torch.bool))[1].blocks == (8000,)
    assert call(aten.sum.default, meta(1000, dtype=HALF), dtype=FLOAT)[1].blocks == ()


def test_products_copy_only_what_cublas_cannot_read():
    weight = meta(32, 64)
    for left, copied in (
        (meta(16, 128)[:, :64], ()),
        (meta(64, 16).t(), ()),
        (meta().expand(16, 64), (4096,)),
    ):
        scratch = call(aten.mm.default, left, weight.t())[1]
        assert (scratch.blocks, scratch.workspaces) == (copied, ("cublas",))


def test_softmax_backward_holds_a_product_and_log_softmax_backward_does_not():
    x = meta(64, 100)
    assert call(aten._softmax_backward_data.default, x, x, 1, FLOAT)[1].blocks == (x.nbytes,)
    assert call(aten._log_softmax_backward_data.default, x, x, 1, FLOAT)[1].blocks == ()


def test_embedding_backward_sorts_only_many_indices():
    def blocks(count):
        arguments = meta(count, 256, dtype=HALF), meta(count, dtype=LONG), 1000, -1, False
        return call(aten.embedding_dense_backward.default, *arguments)[1].blocks

    assert blocks(3072) == ()
    assert max(blocks(5000)) == (5000 // 10 + 1000) * 256 * 4


def test_temporaries_of_composed_operations_come_from_their_own_source():
    x = meta(64, 1000)
    assert x.nbytes <= sum(call(aten.logsumexp.default, x, [1])[1].blocks) < 1.01 * x.nbytes
    assert x.numel() <= sum(call(aten._safe_softmax.default, x, 1)[1].blocks) < 1.01 * x.numel()
    assert call(aten.constant_pad_nd.default, x, [0, 8])[1].blocks == ()


@pytest.mark.parametrize(("mode", "published"), [(2, 736_000_000), (3, 864_000_000)])
def test_recurrent_reserve_matches_the_sizes_that_cudnn_printed(mode, published):
    # pytorch/pytorch#2895: its parameter counts give 4 layers of 320. The 25,000 tokens are inferred.
    state = meta(4, 25, 320)
    arguments = meta(1000, 25, 123), [], 4, None, state, state if mode == 2 else None, mode, 320, 0, 4
    outputs, scratch = call(aten._cudnn_rnn.default, *arguments, False, 0.0, True, False, [], None)
    assert outputs[3].nbytes == published
    assert scratch.unknown and "cuDNN" in scratch.reason


def test_convolutions_transpose_for_tensor_cores_and_keep_channels_last():
    def convolve(card, dtype, layout, groups=1):
        x = meta(8, 64, 32, 32, dtype=dtype).to(memory_format=layout)
        weight = meta(64, 64 // groups, 5, 5, dtype=dtype).to(memory_format=layout)
        out, scratch = call(
            aten.convolution.default,
            x,
            weight,
            None,
            [1, 1],
            [2, 2],
            [1, 1],
            False,
            [0, 0],
            groups,
            card=card,
        )
        assert out.is_contiguous(memory_format=layout)
        return sum(scratch.blocks), bool(scratch.unknown)

    assert convolve("T4", HALF, torch.contiguous_format) == (2 * (2 * 8 * 64 * 32 * 32 + 64 * 64 * 25), True)
    assert convolve("T4", HALF, torch.channels_last) == (0, True)
    assert convolve("T4", FLOAT, torch.contiguous_format) == (0, True)
    assert convolve("A100-80GB", FLOAT, torch.contiguous_format, groups=64) == (0, False)


def test_grouped_products_take_fp32():
    offsets = meta(4, dtype=torch.int32)
    assert call(aten._grouped_mm.default, meta(50, 16), meta(4, 16, 32), offsets)[0].shape == (50, 32)
    assert call(aten._grouped_mm.default, meta(16, 50), meta(50, 32), offsets)[0].shape == (4, 16, 32)


def test_a_reduced_loss_keeps_the_storage_that_the_real_kernel_keeps():
    real = aten.mse_loss.default(torch.ones(8, 50), torch.ones(8, 50))
    predicted = call(aten.mse_loss.default, meta(8, 50), meta(8, 50))[0]
    assert (predicted.shape, predicted.untyped_storage().nbytes()) == (
        real.shape,
        real.untyped_storage().nbytes(),
    )


def test_rules_give_the_real_kernels_shapes_for_any_layout():
    chance = random.Random(0)
    for _ in range(40):
        shape, order = [chance.randint(1, 5) for _ in range(4)], chance.sample(range(4), 4)
        x = torch.empty_permuted(shape, order).normal_()
        dim, scale, row = chance.randrange(-4, 4), torch.ones(shape[1]), torch.ones(shape[3])
        kernel, stats = torch.ones(2, shape[1], 1, 1), torch.ones(*shape[:3], 1)
        geometry = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
        grad = torch.ones(shape[0], 2, *shape[2:])
        for op, *args in [
            (aten._softmax.default, x, dim, False),
            (aten._softmax_backward_data.default, x, x, dim, FLOAT),
            (aten.native_dropout.default, x, 0.5, True),
            (aten.native_layer_norm.default, x, shape[3:], row, row, 1e-5),
            (aten.native_layer_norm_backward.default, x, x, shape[3:], stats, stats, row, row, [True] * 3),
            (aten.native_batch_norm.default, x, scale, scale, None, None, True, 0.1, 1e-5),
            (
                aten.native_batch_norm_backward.default,
                x,
                x,
                scale,
                None,
                None,
                scale,
                scale,
                True,
                1e-5,
                [True] * 3,
            ),
            (aten.convolution_backward.default, grad, x, kernel, [2], *geometry, [True] * 3),
            (aten.sort.default, x, dim),
            (aten.topk.default, x, 1, dim),
            (aten.max.dim, x, dim),
            (aten.cumsum.default, x, dim),
            (aten.var.correction, x.repeat(2, 2, 2, 2), [dim]),
        ]:
            outputs, scratch = call(
                op, *(arg.to("meta") if isinstance(arg, torch.Tensor) else arg for arg in args)
            )
            found, real = ([(t.shape, t.dtype) for t in tree_leaves(each)] for each in (outputs, op(*args)))
            assert found == real, op
            assert all(type(block) is int and block > 0 for block in scratch.blocks), op


@pytest.mark.parametrize(
    ("rows", "torch_mib", "liger_mib"), [(2048, 12371.359375, 12360.125), (4096, 12401.40625, 12384.125)]
)
def test_embedding_backward_takes_what_it_took_on_an_a100(rows, torch_mib, liger_mib):
    # Peaks from linkedin/Liger-Kernel, benchmark/data/all_benchmark_data.csv @0400d313. Liger's kernel has
    # no scratch space, so the difference is that of torch's.
    arguments = meta(32, 512, 768), meta(32, 512, dtype=LONG), rows, -1, False
    blocks = call(aten.embedding_dense_backward.default, *arguments)[1].blocks
    assert sum(-(-block // 512) * 512 for block in blocks) == (torch_mib - liger_mib) * 2**20
