"""The training steps behind published.json, written again from their descriptions.

Each builder returns `(model, example_input, step keywords)` for `fxmem.analyze`. Tensors that the original
held in a local variable are held as long here, since that decides when their blocks are free again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fxmem

Case = tuple[nn.Module, Any, dict[str, Any]]


def _ids(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int64, device="cpu")


def llama() -> Case:
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(
        num_hidden_layers=32,
        hidden_size=256,
        intermediate_size=688,
        num_attention_heads=8,
        num_key_value_heads=8,
        vocab_size=1000,
        use_cache=False,
    )

    def step(model: nn.Module, ids: Tensor, _: None) -> None:
        model(ids).last_hidden_state.sum().backward()
        model.zero_grad(set_to_none=False)
        torch.cuda.empty_cache()

    return LlamaModel(config), _ids(2, 1024), {"step": step, "optimizer": None}


class _Recomputed(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.inner, x, use_reentrant=False)


def resnet50(stages: tuple[int, ...] = (), blocks_of: tuple[int, ...] = ()) -> Case:
    """`stages` are checkpointed whole, and the stages `blocks_of` block by block."""
    import torchvision

    model = torchvision.models.resnet50()
    for number in (*stages, *blocks_of):
        stage = model.get_submodule(f"layer{number}")
        wrapped = _Recomputed(stage) if number in stages else nn.Sequential(*map(_Recomputed, stage))
        setattr(model, f"layer{number}", wrapped)
    step = {"loss": F.cross_entropy, "target": _ids(32), "optimizer": None}
    return model, torch.empty(32, 3, 224, 224), step


class _Projection(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(after, before))

    def forward(self, x: Tensor) -> Tensor:
        return torch.einsum("...i,oi->...o", x, self.weight)


class _RootMeanSquare(nn.Module):
    def __init__(self, width: int, narrow_first: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.narrow_first = narrow_first  # Llama converts back before it applies the weight

    def forward(self, x: Tensor) -> Tensor:
        dtype, x = x.dtype, x.float()
        squares = x.pow(2).mean(-1, keepdim=True)
        x = x * (squares + 1e-5).rsqrt()
        return self.weight * x.to(dtype) if self.narrow_first else (self.weight * x).to(dtype)


def _plain_softmax(scores: Tensor) -> Tensor:
    shifted = scores - scores.max(-1, keepdim=True).values
    powers = shifted.exp()
    return powers / powers.sum(-1, keepdim=True)


def _plain_log_softmax(scores: Tensor) -> Tensor:
    largest = scores.max(-1, keepdim=True).values
    shifted = scores - largest
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def _rotated(x: Tensor, table: Tensor) -> Tensor:
    even, odd = x.unflatten(-1, (-1, 2)).movedim(-1, 0)
    cos, sin = table
    return torch.cat((cos * even - sin * odd, sin * even + cos * odd), dim=-1)


def _gated(x: Tensor) -> Tensor:
    return x * x.sigmoid()


class _CourseBlock(nn.Module):
    def __init__(self, width: int, inner: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention = nn.ModuleList(_Projection(width, width) for _ in range(4))
        self.gate, self.down, self.up = (
            _Projection(width, inner),
            _Projection(inner, width),
            _Projection(width, inner),
        )
        self.first, self.second = _RootMeanSquare(width), _RootMeanSquare(width)

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        attended = self._attend(self.first(x), table)
        middle = x + attended
        mixed = self._mix(self.second(middle))
        return middle + mixed

    def _attend(self, x: Tensor, table: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for layer in self.attention[:3])
        q = _rotated(q, table)
        k = _rotated(k, table)
        positions = torch.arange(x.size(1), device=x.device)
        merged = self._weigh(q, k, v, positions[:, None] >= positions).transpose(1, 2).flatten(2).contiguous()
        return self.attention[3](merged)

    @staticmethod
    def _weigh(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        scores = torch.einsum("...qd,...kd->...qk", q, k) / math.sqrt(q.size(-1))
        scores = torch.where(visible, scores, -math.inf)
        return torch.einsum("...qk,...kd->...qd", _plain_softmax(scores), v)

    def _mix(self, x: Tensor) -> Tensor:
        return self.down(_gated(self.gate(x)) * self.up(x))


class _CourseModel(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.empty(10_000, 1024))
        self.register_buffer("table", torch.empty(2, length, 32))
        self.blocks = nn.ModuleList(_CourseBlock(1024, 4096, 16) for _ in range(24))
        self.norm, self.head = _RootMeanSquare(1024), _Projection(1024, 10_000)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding[ids, :]
        for block in self.blocks:
            x = block(x, self.table)
        return self.head(self.norm(x))


class _ReplacingAdam(torch.optim.Optimizer):
    """AdamW, one parameter at a time, with new tensors for the moments at each step."""

    def __init__(self, parameters: Any) -> None:
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for parameter in self.param_groups[0]["params"]:
            grad, state = parameter.grad, self.state[parameter]
            mean, spread = (state.get(name, torch.zeros_like(grad)) for name in ("mean", "spread"))
            state["mean"] = 0.9 * mean + 0.1 * grad
            state["spread"] = 0.999 * spread + 0.001 * grad.square()
            parameter -= 1e-3 * state["mean"] / (state["spread"].sqrt() + 1e-8)
            parameter -= 1e-5 * parameter


def cs336(length: int, bf16: bool = False) -> Case:
    def step(model: nn.Module, batches: tuple[Tensor, Tensor], optimizer: Any) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
            logits = model(batches[0][0])
            loss = (-_plain_log_softmax(logits)).gather(-1, batches[1][0, ..., None]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    batches = _ids(6, 4, length), _ids(6, 4, length)
    return _CourseModel(length), batches, {"step": step, "optimizer": _ReplacingAdam}


def cross_entropy(rows: int, classes: int, dtype: str, accumulates: bool) -> Case:
    def step(_: nn.Module, batch: tuple[Tensor, Tensor], __: None) -> None:
        F.cross_entropy(*batch).backward()
        if not accumulates:
            batch[0].grad = None

    logits = torch.empty(rows, classes, dtype=getattr(torch, dtype), requires_grad=True)
    return nn.Identity(), (logits, _ids(rows)), {"step": step, "optimizer": None}


def _norm(build: Callable[[], nn.Module], rows: int, width: int, dtype: torch.dtype) -> Case:
    def step(pair: nn.ModuleList, batch: tuple[Tensor, Tensor], _: None) -> None:
        pair[1](batch[0]).backward(batch[1], retain_graph=True)

    x = torch.empty(rows, width, dtype=dtype, requires_grad=True)
    return nn.ModuleList([build(), build()]), (x, torch.empty_like(x)), {"step": step, "optimizer": None}


def layer_norm(width: int) -> Case:
    return _norm(lambda: nn.LayerNorm(width), 4096, width, torch.float32)


def rms_norm(width: int) -> Case:
    return _norm(lambda: _RootMeanSquare(width, narrow_first=True), 2048, width, torch.bfloat16)


def liger_cross_entropy(classes: int) -> Case:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    batch = torch.empty(16384, classes, requires_grad=True), _ids(16384)
    step = {"step": lambda loss, batch, _: loss(*batch).backward(), "optimizer": None}
    return LigerCrossEntropyLoss(), batch, step


def liger_swiglu(length: int) -> Case:
    from liger_kernel.transformers import LigerSwiGLUMLP

    def step(mlp: nn.Module, x: Tensor, _: None) -> None:
        y = mlp(x)
        y.backward(torch.randn_like(y), retain_graph=True)

    config = SimpleNamespace(hidden_size=4096, intermediate_size=11008, hidden_act="silu")
    x = torch.empty(4, length, 4096, dtype=torch.bfloat16, requires_grad=True)
    return LigerSwiGLUMLP(config).bfloat16(), x, {"step": step, "optimizer": None}


# The next two need old releases of Liger, whose `transformers` package no longer imports.
def liger_linear_cross_entropy(rows: int) -> Case:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    def step(pair: nn.ModuleList, batch: tuple[Tensor, Tensor], _: None) -> None:
        LigerFusedLinearCrossEntropyFunction.apply(batch[0], pair[1].weight, batch[1]).backward()

    pair = nn.ModuleList(nn.Linear(4096, 128256, bias=False, dtype=torch.bfloat16) for _ in range(2))
    x = torch.empty(rows, 4096, dtype=torch.bfloat16, requires_grad=True)
    return pair, (x, _ids(rows)), {"step": step, "optimizer": None}


def liger_rms_norm(width: int) -> Case:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    class Norm(_RootMeanSquare):
        def forward(self, x: Tensor) -> Tensor:
            return LigerRMSNormFunction.apply(x, self.weight, 1e-6, 0.0, "llama")

    return _norm(lambda: Norm(width), 2048, width, torch.bfloat16)


def two_by_two() -> Case:
    kept: list[Tensor] = []

    def step(*_: Any) -> None:
        kept.clear()
        matrix = torch.randn(2, 2, requires_grad=True).cuda()
        matrix.retain_grad()
        square, upstream = matrix.mm(matrix), torch.randn(2, 2).cuda()
        square.backward(upstream)
        kept.extend((matrix, square, upstream))

    return nn.Identity(), (), {"step": step, "optimizer": None}


class _NanoBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.LayerNorm(768, bias=False)
        self.qkv, self.out = nn.Linear(768, 3 * 768, bias=False), nn.Linear(768, 768, bias=False)
        self.register_buffer("visible", torch.empty(1024, 1024))
        self.second = nn.LayerNorm(768, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(768, 3072, bias=False), nn.GELU(), nn.Linear(3072, 768, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self._attend(self.first(x))
        return x + self.mlp(self.second(x))

    def _attend(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (12, 64)).transpose(1, 2) for part in self.qkv(x).chunk(3, dim=-1))
        weights = (q @ k.mT / 8).masked_fill(self.visible == 0, -math.inf).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class _Decoder(nn.Module):
    def __init__(self, words: int, block: Callable[[], nn.Module], norm: nn.Module, dropout: float) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, 768), nn.Embedding(1024, 768)
        self.body = nn.Sequential(nn.Dropout(dropout), *(block() for _ in range(12)), norm)
        self.head = nn.Linear(768, words, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        words, places = self.words(ids), self.places(torch.arange(ids.size(1), device=ids.device))
        return self.head(self.body(words + places))


def nanogpt() -> Case:
    def step(model: nn.Module, batch: tuple[Tensor, Tensor], optimizer: Any) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(batch[0])
            loss = F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    model = _Decoder(50304, _NanoBlock, nn.LayerNorm(768, bias=False), dropout=0.0)
    model.head.weight = model.words.weight
    fused = {"step": step, "optimizer": lambda parameters: torch.optim.AdamW(parameters, fused=True)}
    return model, (_ids(12, 1024), _ids(12, 1024)), fused


class _PlainLayerNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain, self.offset = nn.Parameter(torch.empty(768)), nn.Parameter(torch.empty(768))

    def forward(self, x: Tensor) -> Tensor:
        centre, spread = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, correction=0)
        standard = (x - centre) / (spread + 1e-5).sqrt()
        return self.gain * standard + self.offset


class _PlainGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


class _BookBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.ModuleList(nn.Linear(768, 768, bias=False) for _ in range(3))
        self.out = nn.Linear(768, 768)
        self.register_buffer("hidden", torch.empty(1024, 1024))
        self.mlp = nn.Sequential(nn.Linear(768, 3072), _PlainGelu(), nn.Linear(3072, 768))
        self.first, self.second, self.dropout = _PlainLayerNorm(), _PlainLayerNorm(), nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.dropout(self._attend(self.first(x))) + x
        return self.dropout(self.mlp(self.second(x))) + x

    def _attend(self, x: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (12, 64)).transpose(1, 2) for layer in self.qkv)
        scores = (q @ k.mT).masked_fill_(self.hidden.bool(), -math.inf)
        weights = self.dropout((scores / 8).softmax(-1))
        return self.out((weights @ v).transpose(1, 2).flatten(2))


def book_gpt() -> Case:
    def step(model: nn.Module, batch: tuple[Tensor, Tensor], optimizer: Any) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten()).backward()
        optimizer.step()

    model = _Decoder(50257, _BookBlock, _PlainLayerNorm(), dropout=0.1)
    return model, (_ids(8, 1024), _ids(8, 1024)), {"step": step}


def vit(fp16: bool = False) -> Case:
    import torchvision

    def step(model: nn.Module, batch: tuple[Tensor, Tensor], optimizer: Any) -> Tensor:
        with torch.autocast("cuda", torch.float16, enabled=fp16):
            logits = model(batch[0])
        loss = F.cross_entropy(logits.float(), batch[1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return logits

    model = torchvision.models.vit_l_16(num_classes=10)
    return model, (torch.empty(64, 3, 224, 224), _ids(64)), {"step": step, "optimizer": "adam"}


# Family, layers, width, inner width, heads, key-value heads, vocabulary, and whether the head is tied.
_FINE_TUNED = {
    "Qwen2.5-1.5B": ("qwen2", 28, 1536, 8960, 12, 2, 151936, True),
    "SmolLM2-1.7B": ("llama", 24, 2048, 8192, 32, 32, 49152, True),
    "SmolLM2-360M": ("llama", 32, 960, 2560, 15, 5, 49152, True),
    "SmolLM2-135M": ("llama", 30, 576, 1536, 9, 3, 49152, True),
    "TinyLlama-1.1B": ("llama", 22, 2048, 5632, 32, 4, 32000, False),
}


def _repeated_sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    groups = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling)
    return output.transpose(1, 2).contiguous(), None


def lora(model: str, batch: int, length: int, sdpa: bool = False, quantization: str | None = None) -> Case:
    import peft
    from transformers import AttentionInterface, AutoConfig

    family, layers, width, inner, heads, key_value_heads, vocabulary, is_tied = _FINE_TUNED[model]
    config = AutoConfig.for_model(
        family,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=key_value_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=is_tied,
        use_cache=False,
    )
    AttentionInterface.register("repeated_heads", _repeated_sdpa)
    with torch.device("cpu"):
        attention = "repeated_heads" if sdpa else "eager"
        base = fxmem.build_model(config, dtype="float16", quantization=quantization, attention=attention)
        base = peft.prepare_model_for_kbit_training(base) if quantization else base
        base.activation_checkpointing_enable()
        base.enable_input_require_grads()
        ranks = peft.LoraConfig(r=32, lora_alpha=64, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
        adapted = peft.get_peft_model(base, ranks, low_cpu_mem_usage=True)

    def step(model: nn.Module, ids: Tensor, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        output = model(input_ids=ids, labels=ids)
        output.loss.backward()
        optimizer.step()

    return adapted, _ids(batch, length), {"step": step}


# Family, layers, inner width, heads, key-value heads, head size and vocabulary. Both are 2048 wide, and tied.
_PRETRAINED = {
    "Llama-3.2-1B": ("llama", 16, 8192, 32, 8, 64, 128256),
    "Gemma-2B": ("gemma", 18, 16384, 8, 1, 256, 256000),
}


def _loss_of_2024(logits: Tensor, labels: Tensor, **_: Any) -> Tensor:
    """transformers 4.46 shifted the logits, with a copy. Later releases shift the labels."""
    logits = logits.float()
    return F.cross_entropy(logits[:, :-1].contiguous().flatten(0, 1), labels[:, 1:].flatten())


def pretraining(
    model: str, batch: int, length: int, precision: str = "fp32", recomputed: bool = False
) -> Case:
    """`precision` is "fp32", "fp16" or "autocast". `recomputed` checkpoints each MLP and each norm."""
    from torch.distributed._composable import checkpoint as checkpoint_in_place
    from transformers import AttentionInterface, AutoConfig

    family, layers, inner, heads, key_value_heads, head_size, vocabulary = _PRETRAINED[model]
    config = AutoConfig.for_model(
        family,
        num_hidden_layers=layers,
        hidden_size=2048,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=key_value_heads,
        head_dim=head_size,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )
    AttentionInterface.register("repeated_heads", _repeated_sdpa)
    with torch.device("cpu"):
        dtype = "float16" if precision == "fp16" else "float32"
        built = fxmem.build_model(config, dtype=dtype, attention="repeated_heads")
    built.loss_function = _loss_of_2024
    for module in built.modules() if recomputed else ():
        if type(module).__name__.endswith(("MLP", "RMSNorm")):
            checkpoint_in_place(module, preserve_rng_state=False)

    def step(model: nn.Module, _: tuple[()], optimizer: torch.optim.Optimizer) -> None:
        ids, labels = (torch.randint(vocabulary, (batch, length), device="cuda") for _ in range(2))
        with torch.autocast("cuda", enabled=precision == "autocast"):
            loss = model(input_ids=ids, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return (
        built,
        (),
        {"step": step, "optimizer": lambda weights: torch.optim.Adam(weights, weight_decay=1e-4)},
    )


def gpt2_zero3() -> Case:
    from transformers import GPT2Config

    config = GPT2Config(n_embd=1600, n_layer=48, n_head=25, use_cache=False)
    with torch.device("cpu"):
        built = fxmem.build_model(config, attention="eager")
    built.gradient_checkpointing_enable({"use_reentrant": True})

    def step(engine: Any, batch: tuple[Tensor, Tensor], _: Any) -> None:
        def loss(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits[:, :-1].contiguous().flatten(0, 1), batch[0][:, 1:].flatten())

        engine.backward(loss(engine(input_ids=batch[0], attention_mask=batch[1]).logits))
        engine.step()

    lightnings = {"overlap_comm": True, "reduce_bucket_size": 2e8, "sub_group_size": 1e12}
    settings = {"fp16": {"enabled": True}, "optimizer": {"type": "Adam"}, "zero_optimization": lightnings}
    batch = _ids(40, 1024), torch.ones(40, 1024, dtype=torch.int64, device="cpu")
    return built, batch, {"step": step, "parallel": fxmem.ZeRO(4, stage=3, config=settings)}
