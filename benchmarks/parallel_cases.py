"""Models that are small enough for the tests, and the layouts under which real ranks have trained them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import fxmem
from benchmarks.workloads import Case, build, classifier, language_model, llama_model
from fxmem import DDP, FSDP, FSDP1, Mesh


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class Transformer(nn.Module):
    def __init__(self, width=64, depth=4, vocabulary=301, tied=True):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(2))

    def forward(self, x):
        return F.relu(x + self.norms[1](self.second(F.relu(self.norms[0](self.first(x))))))


class Cnn(nn.Module):
    def __init__(self, width=45, depth=4):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.Sequential(*(Residual(width) for _ in range(depth)))
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


def token_loss(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def transformer(length=64):
    tokens = torch.randint(301, (2, length))
    return Case(Transformer(), tokens, tokens, token_loss)


def short_transformer():
    """Its weights outweigh its activations."""
    return transformer(4)


def cnn(batch=4, side=16):
    return classifier(Cnn(), batch, side)


def narrow_cnn():
    """Its weights outweigh its activations."""
    return cnn(2, 4)


def untied(batch=2, length=32, depth=2):
    tokens = torch.randint(301, (batch, length))
    return Case(Transformer(depth=depth, tied=False), tokens, tokens, token_loss)


def deep():
    return untied(8, depth=4)


def llama():
    return language_model(llama_model(64, 176, 2, 4, 4, 500, use_cache=False), 2, 32)


def experts():
    """Each token goes to all four experts, so that the routing does not depend on the weights."""
    import transformers

    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 500}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
    config = transformers.Qwen3MoeConfig(
        **sizes, **heads, num_experts=4, num_experts_per_tok=4, use_cache=False
    )
    return language_model(transformers.Qwen3MoeForCausalLM(config), 2, 32)


@dataclass(frozen=True)
class Run:
    """A case, and how four ranks train it. `make` must be a function at the top of a module."""

    make: Callable[[], Case]
    parallel: Any
    accumulation: int = 1
    plan: fxmem.Plan | None = None

    def step(self, case):
        return {**case.step, "parallel": self.parallel, "accumulation": self.accumulation, "device": "cpu"}

    def model(self, case):
        return case.model if self.plan is None else fxmem.transform(case.model, plan=self.plan)

    def planned(self, budget):
        case = build(self.make)
        return replace(self, plan=fxmem.plan(case.model, case.inputs, budget=budget, **self.step(case)))

    def predicted_peak(self, rank):
        case, mesh = build(self.make), getattr(self.parallel, "mesh", self.parallel)
        step = {**self.step(case), "parallel": replace(mesh, rank=rank) if isinstance(mesh, Mesh) else mesh}
        return fxmem.analyze(self.model(case), case.inputs, **step).peak_bytes


RANKS = 4
MEASURED = Path(__file__).parents[1] / "tests" / "capture" / "parallel" / "gloo-ranks.json"
PLAN = {"embedding": "embedding_rowwise", "head": "colwise_gather_output"}
PLAN |= {f"blocks.*.{name}": "colwise" for name in ("qkv", "up")}
PLAN |= {f"blocks.*.{name}": "rowwise" for name in ("out", "down")}
_BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
_VIEWS = {"gradient_as_bucket_view": True}
RUNS = {
    "DDP": Run(short_transformer, DDP(4)),
    "DDP, CNN": Run(narrow_cnn, DDP(4)),
    "DDP, bucket views, no_sync": Run(short_transformer, DDP(4, **_VIEWS, no_sync=True), 4),
    "DDP, unused parameters": Run(short_transformer, DDP(4, find_unused_parameters=True)),
    "FSDP": Run(short_transformer, FSDP(4)),
    "FSDP, CNN": Run(narrow_cnn, FSDP(4)),
    "FSDP, root alone": Run(short_transformer, FSDP(4, units=[])),
    "FSDP, kept whole": Run(short_transformer, FSDP(4, reshard_after_forward=False)),
    "FSDP, resharded to 2": Run(short_transformer, FSDP(4, reshard_after_forward=2)),
    "FSDP, bf16, no_sync": Run(short_transformer, FSDP(4, mp_policy=_BF16, no_sync=True), 4),
    "FSDP1": Run(short_transformer, FSDP1(4, use_orig_params=True)),
    "hybrid sharding": Run(untied, Mesh(replicate=2, shard=2), 2),
    "tensor": Run(untied, Mesh(tensor=4, tp_plan=PLAN)),
    "tensor, sequence and loss": Run(
        untied, Mesh(tensor=4, tp_plan=PLAN, sequence_parallel=True, loss_parallel=True)
    ),
    "shard x tensor": Run(untied, Mesh(shard=2, tensor=2, tp_plan=PLAN)),
    "1F1B": Run(deep, Mesh(pipeline=4, micro_batches=8)),
    "GPipe": Run(deep, Mesh(pipeline=4, schedule="gpipe")),
    "pipeline x shard": Run(deep, Mesh(shard=2, pipeline=2, micro_batches=4)),
    "pipeline x tensor": Run(deep, Mesh(tensor=2, pipeline=2, tp_plan=PLAN)),
    "Llama, tensor": Run(llama, Mesh(tensor=4)),
    "Llama, shard x tensor": Run(llama, Mesh(shard=2, tensor=2)),
    "Qwen3-MoE, shard and expert": Run(experts, Mesh(shard=4, expert=2)),
}
