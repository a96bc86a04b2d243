"""Predict compiled steps that others measured on real GPUs.

    python -m benchmarks.compiled_published [NAME ...]

Each step is written again from its description. Grade A sources specify it fully; B ones leave some to infer.
"""

import functools
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fxmem
from benchmarks import published_cases

aten = torch.ops.aten


def tokens(*shape):
    return torch.zeros(shape, dtype=torch.int64, device="cpu")


class Summed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids):
        return self.inner(ids).last_hidden_state.sum()


def small_llama(backend, budget):
    """github.com/siddddd17/ackaudit results/measured_backward @29d506f8 and @7dfeca00: a GTX 1650."""

    def step(model, ids, _):
        model(ids).backward()
        model.zero_grad(set_to_none=False)

    with torch.device("meta"):
        model, ids, _ = published_cases.llama()
    keywords = {"step": step, "optimizer": None, "compile": {"backend": backend, "dynamic": False}}
    with torch._functorch.config.patch(activation_memory_budget=budget):
        return fxmem.analyze(Summed(model), ids, device="T4", **keywords).peak_bytes


class GptBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.dropout = nn.LayerNorm(768), nn.LayerNorm(768), nn.Dropout(0.1)
        self.qkv, self.out = nn.Linear(768, 3 * 768, bias=False), nn.Linear(768, 768)
        self.mlp = nn.Sequential(nn.Linear(768, 3072), nn.GELU("tanh"), nn.Linear(3072, 768))

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(self.second(x)))


def book_gpt():
    """github.com/rasbt/LLMs-from-scratch ch05/10_llm-training-speed @28c65cdf: an A100's reserve."""

    def step(model, batch, optimizer):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten()).backward()
        optimizer.step()

    with torch.device("meta"):
        model = published_cases._Decoder(50304, GptBlock, nn.LayerNorm(768), dropout=0.1).bfloat16()
    keywords = {"step": step, "optimizer": functools.partial(torch.optim.AdamW, fused=True), "compile": True}
    batch = tokens(32, 1024), tokens(32, 1024)
    return fxmem.analyze(model, batch, device="A100-80GB", **keywords).reserved_bytes


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x) * self.weight


def turned_as_complex(x, angles):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * angles[:, None]).flatten(3).type_as(x)


def turned(x, angles):
    (a, b), (cos, sin) = x.float().unflatten(-1, (-1, 2)).unbind(-1), angles[:, None].unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(3).type_as(x)


class Layer(nn.Module):
    def __init__(self, width, inner, turn):
        super().__init__()
        self.first, self.second, self.turn = Norm(width), Norm(width), turn
        sizes = (
            (width, width),
            (width, 1024),
            (width, 1024),
            (width, width),
            *[(width, inner)] * 2,
            (inner, width),
        )
        self.q, self.k, self.v, self.out, self.gate, self.up, self.down = (
            nn.Linear(*each, bias=False) for each in sizes
        )

    def forward(self, x, angles, mask):
        normed = self.first(x)
        q, k, v = (layer(normed).unflatten(-1, (-1, 128)) for layer in (self.q, self.k, self.v))
        q, k = self.turn(q, angles), self.turn(k, angles)
        k, v = (each[:, :, :, None].expand(-1, -1, -1, q.size(2) // 8, -1).flatten(2, 3) for each in (k, v))
        heads = [each.transpose(1, 2) for each in (q, k, v)]
        if mask is None:
            mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        else:
            mixed = flex_attention(*heads, block_mask=mask)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.second(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def every_other_matmul():
    counts = {False: 0, True: 0}

    def policy(context, op, *args, **kwargs):
        counts[context.is_recompute] += op is aten.mm.default
        saves = counts[context.is_recompute] % 2 if op is aten.mm.default else "scaled_dot_product" in str(op)
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


class CheckpointedLayer(Layer):
    def forward(self, *args):
        keywords = {"use_reentrant": False, "context_fn": every_other_matmul, "preserve_rng_state": False}
        return checkpoint(super().forward, *args, **keywords)


class Llama(nn.Module):
    def __init__(self, layers, width, angles):
        super().__init__()
        self.embed, self.layers = nn.Embedding(128256, width), nn.ModuleList(layers)
        self.norm, self.head = Norm(width), nn.Linear(width, 128256, bias=False)
        self.register_buffer("angles", angles)
        for layer in self.layers:
            layer.compile()

    def forward(self, ids, mask=None):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, self.angles, mask)
        return self.head(self.norm(x))


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def titan():
    """github.com/pytorch/torchtitan benchmarks/llama3_h100_202412_torchtitan.md @b5bcd76c: a reserve."""

    def step(model, ids, optimizer):
        optimizer.zero_grad()
        cross_entropy(model(ids), ids).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    with torch.device("meta"):
        layers = [CheckpointedLayer(4096, 14336, turned_as_complex) for _ in range(32)]
        model = Llama(layers, 4096, torch.empty(8192, 64, dtype=torch.complex64))
    parallel = fxmem.FSDP(8, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    card = fxmem.Card(name="H100", memory_bytes=95 * 2**30, capability=(9, 0), multiprocessors=132)
    keywords = {"step": step, "parallel": parallel, "expandable_segments": True}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):  # that torch's choice
        return fxmem.analyze(model, tokens(2, 8192), device=card, **keywords).reserved_bytes


def torchtune():
    """github.com/pytorch/torchtune README.md @1814feb1, the table of optimization flags: an A100's peak."""
    loss = torch.compile(cross_entropy)

    def step(model, ids, optimizer):
        mask = torch.compile(create_block_mask)(lambda b, h, q, k: q >= k, 2, None, 4096, 4096, ids.device)
        loss(model(ids, mask).float(), ids).backward()
        optimizer.step()
        optimizer.zero_grad()

    with torch.device("meta"):
        model = Llama(
            [Layer(3072, 8192, turned) for _ in range(28)], 3072, torch.empty(4096, 64, 2)
        ).bfloat16()
    model.head.weight = model.embed.weight
    keywords = {"step": step, "optimizer": functools.partial(torch.optim.AdamW, fused=True)}
    return fxmem.analyze(model, tokens(2, 4096), device="A100-80GB", **keywords).peak_bytes


CASES = {  # the grade, the published bytes and the prediction
    "llama-aot-eager": ("A", 1_335_940_096, functools.partial(small_llama, "aot_eager", 1.0)),
    "llama-budget-0.3": ("A", 695_347_200, functools.partial(small_llama, "inductor", 0.3)),
    "gpt-124m": ("B", 24_167_579_648, book_gpt),
    "torchtitan-8b": ("B", 82_678_120_448, titan),
    "torchtune-3b": ("B", 54_760_833_024, torchtune),
}


def main(names):
    print("| Case | Grade | Published | Predicted | Error |\n|---|---|--:|--:|--:|")
    for name in names or CASES:
        grade, published, predict = CASES[name]
        found = predict()
        print(f"| {name} | {grade} | {published:,} | {found:,} | {found / published - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
