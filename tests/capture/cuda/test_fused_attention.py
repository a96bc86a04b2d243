"""FlashAttention without its package, and flex attention."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxmem
from fxmem.graph import operation

GPU = "A100-80GB"
IDS = torch.zeros(2, 2048, dtype=torch.int64)
PADDING = (torch.arange(2048) < torch.tensor([[2048], [1000]])).long()
BATCHES = {
    "full": {"input_ids": IDS},
    "padded": {"input_ids": IDS, "attention_mask": PADDING},
    "packed": {"input_ids": IDS.view(1, -1), "position_ids": torch.arange(2048).repeat(1, 2)},
}


def llama(attention, dtype=torch.bfloat16):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=8, use_cache=False, **sizes)
    with torch.device("meta"):
        model = transformers.LlamaModel(config).to(dtype)
    model.config._attn_implementation = attention
    return model


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("attention", ["flash_attention_2", "flex_attention"])
@pytest.mark.slow(after=1)
def test_transformers_needs_no_more_than_with_sdpas_flash_kernel(attention, batch):
    sdpa = fxmem.analyze(llama("sdpa"), BATCHES["full"], device=GPU)
    report = fxmem.analyze(llama(attention), BATCHES[batch], device=GPU)
    assert report.peak_bytes == pytest.approx(sdpa.peak_bytes, rel=0.05) and not report.warnings


@pytest.mark.parametrize(("batch", "rows"), [("full", 4096), ("padded", 3048 + 256), ("packed", 4096 + 256)])
def test_flash_backward_allocates_what_flash_attn_does(batch, rows):
    """flash_api.cpp: softmax_d, dq_accum and the gradients of ungrouped keys and values."""
    graph = fxmem.analyze(llama("flash_attention_2"), BATCHES[batch], device=GPU).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten._flash_attention_backward.default)
    tokens = 3048 if batch == "padded" else 4096
    assert operation(node).scratch.blocks == (rows * 4 * 4, rows * 256 * 4, *[tokens * 256 * 2] * 2)
    from transformers import modeling_flash_attention_utils

    assert modeling_flash_attention_utils._flash_fn is None


@pytest.mark.parametrize(
    ("device", "dtype", "cause"),
    [
        ("T4", torch.float16, "on the T4"),
        ("cpu", torch.bfloat16, "needs a GPU"),
        (GPU, torch.float32, "bf16"),
    ],
)
def test_flash_attention_fails_where_it_would(device, dtype, cause):
    with pytest.raises(fxmem.CaptureError, match=cause):
        fxmem.analyze(llama("flash_attention_2", dtype), BATCHES["full"], device=device)


def causal(batch, head, query, key):
    return query >= key


class Flex(nn.Module):
    def __init__(self, attend, make_mask):
        super().__init__()
        self.qkv, self.slopes = nn.Linear(64, 3 * 64), nn.Parameter(torch.ones(2))
        self.attend, self.make_mask = attend, make_mask

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        mask = self.make_mask(causal, None, None, x.size(1), x.size(1), x.device)
        return self.attend(q, k, v, lambda score, b, h, m, n: score + self.slopes[h] * (m - n), mask)


def test_flex_attention_holds_no_matrix_of_scores_once_compiled():
    x, matrix = torch.ones(1, 8192, 64), 8192**2
    compiled, masks = torch.compile(flex_attention), torch.compile(create_block_mask)
    report = fxmem.analyze(Flex(compiled, masks), x, device=GPU)
    assert report.upper_bound_bytes < matrix and not report.warnings
    names = {storage.name for node in report.graph.nodes for storage in operation(node).allocates}
    assert "gradient of slopes" in names
    assert fxmem.analyze(Flex(compiled, create_block_mask), x, device=GPU).peak_bytes > matrix

    eager = fxmem.analyze(Flex(flex_attention, masks), x, device=GPU)
    assert eager.peak_bytes == report.peak_bytes and eager.upper_bound_bytes > 2 * 4 * matrix
    assert "outside torch.compile" in eager.warnings[0]


def test_a_block_mask_that_the_model_holds(device):
    mask = create_block_mask(causal, None, None, 256, 256, device)
    model = Flex(torch.compile(flex_attention), lambda *args: mask.to(args[-1])).to(device)
    assert not fxmem.analyze(model, torch.ones(1, 256, 64, device=device), device=GPU).warnings
