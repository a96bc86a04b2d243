"""Remedies for a transformers model or a trainer. Each edits the script, and `built` then follows it."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import importlib.util
from typing import Any

import torch

from fxmem.capture.models.build import DECODERS, base_of, lora_keywords
from fxmem.capture.models.example import library
from fxmem.capture.sandbox.process_state import explained, isolated
from fxmem.errors import InputError
from fxmem.planning.advice import remedies, script
from fxmem.planning.advice.variants import CHECKPOINTING, Variant
from fxmem.planning.weightless_copy import weightless

_RANK = 16
_STOCK = ("adamw_torch", "adamw_torch_fused")
_EIGHT_BIT = {"bitsandbytes": "adamw_8bit", "torchao": "adamw_torch_8bit"}


def attention(base: Variant) -> Variant | None:
    if base.script is None or base.script.attention != "eager" or not base_of(base.step.model)._supports_sdpa:
        return None
    cost = "None, unless you read the attention weights or the model caps them, which only eager code does."
    return _edited(base, "Fused attention (sdpa)", cost, attention="sdpa")


def liger(base: Variant) -> Variant | None:
    arguments = _arguments(base)
    if base.script is None or base.step.card is None or not base.step.options.training:
        return None
    is_patched = any("Liger" in module._get_name() for module in base.step.model.modules())
    if is_patched or arguments.get("use_liger_kernel"):
        return None
    if importlib.util.find_spec("liger_kernel") is None:
        raise InputError("It is not simulated until liger-kernel is installed.")
    title = "Liger's kernels"
    cost = "The same loss and gradients within rounding. A training call returns no logits."
    if "use_liger_kernel" in arguments:
        return _argued(base, title, cost, use_liger_kernel=True)
    return _edited(base, title, cost, liger=True)


def checkpointing(base: Variant) -> Variant | None:
    if not (base.script and base.has_own_switch) or base.script.recomputes or not base.step.options.training:
        return None
    title = "Gradient checkpointing"
    cost = "The same gradients; each layer's forward runs twice. fxmem.plan finds the least that is enough."
    for name in _arguments(base).keys() & CHECKPOINTING:
        return _argued(base, title, cost, **{name: True})
    return _edited(base, title, cost, recomputes=True)


def lora(base: Variant) -> Variant | None:
    if base.script is None or base.script.adapters is not None or not base.step.options.training:
        return None
    model = base.step.model
    keywords = lora_keywords(model, r=_RANK, lora_alpha=2 * _RANK)
    if type(model).__name__.endswith(DECODERS):
        keywords["task_type"] = "CAUSAL_LM"
    cost = "The pretrained weights are frozen and small adapters are trained, which can learn less."
    cost += " They usually need a higher learning rate."
    return _edited(base, f"LoRA of rank {_RANK}", cost, adapters=library("peft").LoraConfig(**keywords))


def float16(base: Variant) -> Variant | None:
    if not base.facts.lacks_bfloat16:
        return None
    if base.script is None:
        return None if base.step.trainer else remedies.float16(base)
    dtype = torch.float16 if _is_frozen(base) else torch.float32  # a loss is scaled for float32 gradients
    reloads = base.script.dtype != dtype or base.script.adapters is not None
    if (reloads and base.script.checkpoint is None) or not _can_autocast(base):
        return None
    edited = _edited(base, *remedies.FLOAT16, dtype=dtype, reloads=reloads)
    return _autocast(edited, torch.float16)


def half_weights(base: Variant) -> Variant | None:
    now = base.script
    if now is None or now.dtype != torch.float32 or now.checkpoint is None or not _is_frozen(base):
        return None
    card, arguments = base.step.card, _arguments(base)
    is_float16 = arguments.get("fp16") or base.step.options.autocast is torch.float16
    dtype = torch.float16 if is_float16 or (card and card.capability < (8, 0)) else torch.bfloat16
    title = f"Frozen weights in {str(dtype).removeprefix('torch.')}"
    cost = "They are rounded to 16 bits, as most checkpoints are stored."
    cost += " Leave out prepare_model_for_kbit_training, which converts them back." * bool(now.quantization)
    edited = _edited(base, title, cost, dtype=dtype, reloads=True)
    return _autocast(edited, dtype) if dtype is torch.float16 and _can_autocast(base) else edited


def quantization(base: Variant) -> Variant | None:
    now = base.script
    if now is None or now.quantization.get("load_in_4bit") or now.checkpoint is None or not _is_frozen(base):
        return None
    library("bitsandbytes")
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    cost = "The frozen weights are rounded to 4 bits, and dequantized for each matmul, which is slower."
    return _edited(
        half_weights(base) or base, "4-bit weights (NF4)", cost, quantization=settings, reloads=True
    )


def fused_optimizer(base: Variant) -> Variant | None:
    if _arguments(base).get("optim") != "adamw_torch" or base.facts.optimizer != "AdamW":
        return None
    return _argued(base, "A fused AdamW", remedies.FUSED_COST, optim="adamw_torch_fused")


def eight_bit_optimizer(base: Variant) -> Variant | None:
    if _arguments(base).get("optim") not in _STOCK or base.facts.optimizer != "AdamW":
        return None
    name = _EIGHT_BIT[remedies.eight_bit_library()]
    return _argued(base, "An 8-bit AdamW", remedies.EIGHT_BIT_COST, optim=name)


def mixed_precision(base: Variant) -> Variant | None:
    card, arguments = base.step.card, _arguments(base)
    is_mixed = arguments.get("bf16") or arguments.get("fp16") or "16" in str(arguments.get("precision"))
    dtypes = {base.script.dtype} if base.script else {p.dtype for p in base.step.model.parameters()}
    if card is None or is_mixed or torch.float32 not in dtypes:
        return None
    dtype = torch.bfloat16 if card.capability >= (8, 0) else torch.float16
    return _autocast(base.changed(*remedies.about_mixed_precision(dtype)), dtype)


def accumulation(base: Variant, least: bool = False) -> Variant | None:
    trainer = base.step.trainer
    assert trainer is not None
    effective = trainer.batch_size * trainer.accumulation
    cost = "The same effective batch from smaller kernels, which may run slower."
    is_loaders = "per_device_train_batch_size" not in trainer.arguments
    cost += " BatchNorm, and a loss that mixes samples, see only a micro-batch." * is_loaders

    @functools.cache
    def variant(size: int) -> Variant:
        steps = effective // size
        lines = [f"# Set batch_size={size} in your DataLoader."] * is_loaders
        changed = base.changed(f"Accumulate {steps} micro-batches of {size}", cost, *lines)
        return dataclasses.replace(changed, step=trainer.resized(base.step, size, steps))

    sizes = [size for size in range(1, trainer.batch_size) if effective % size == 0]
    if not sizes:
        return None
    if base.facts.fits:
        return variant(max(size for size in sizes if 2 * size <= trainer.batch_size))
    if least or not variant(1).figures.fits:
        return variant(1)
    return variant(
        sizes[bisect.bisect(sizes, False, lo=1, key=lambda size: not variant(size).figures.fits) - 1]
    )


def built(base: Variant) -> Variant:
    """Return the variant with the step and the lines that its edited script and arguments give."""
    old, new, step, trainer = base.facts.script, base.script, base.step, base.step.trainer
    if new is old and not base.arguments:
        return base
    if old is None or new is None:
        assert trainer is not None
        return dataclasses.replace(base, step=trainer.with_arguments(step, **base.arguments))
    if new.quantization.get("load_in_4bit"):
        compute = {"bnb_4bit_compute_dtype": new.dtype}
        new = dataclasses.replace(new, quantization={**new.quantization, **compute})
    if new.reloads and any(_arguments(base).get(name) for name in CHECKPOINTING):
        new = dataclasses.replace(new, recomputes=False)  # the trainer switches it on
    adapts = trainer is not None and trainer.library == "trl"
    lines = script.lines_for(step.model, old, new, adapts)
    with isolated(), torch.random.fork_rng(devices=[]), explained():
        copy = weightless(step)
        model, patches = script.made(copy, old, new)
    copy, are_new = copy.replace(dtype=None), new.reloads or new.adapters is not old.adapters
    if trainer is not None:
        step = trainer.with_arguments(step.replace(dtype=None), model=model, **base.arguments)
    else:
        step = copy.replace(model=model)
        if are_new:
            step = step.replace(optimizer=remedies.like_the_old_optimizer(copy))
            lines += remedies.rebuilt_optimizer(base)
    passed = ("model",) * new.reloads + ("peft_config",) * (adapts and script.has_new_adapters(old, new))
    return dataclasses.replace(base, step=step, setup=(*lines, *base.setup), patches=patches, passed=passed)


def _arguments(base: Variant) -> dict[str, Any]:
    return {**base.step.trainer.arguments, **base.arguments} if base.step.trainer else {}


def _edited(base: Variant, title: str, cost: str, **changes: Any) -> Variant:
    assert base.script is not None
    return base.changed(title, cost, script=dataclasses.replace(base.script, **changes))


def _argued(base: Variant, title: str, cost: str, **arguments: Any) -> Variant:
    return base.changed(title, cost, arguments={**base.arguments, **arguments})


def _is_frozen(base: Variant) -> bool:
    return base.script is not None and (base.script.adapters is not None or not base.step.options.training)


def _can_autocast(base: Variant) -> bool:
    return base.step.trainer is not None or base.step.options.step is None


def _autocast(base: Variant, dtype: torch.dtype) -> Variant:
    is_bfloat16, arguments = dtype is torch.bfloat16, _arguments(base)
    if "precision" in arguments:
        return _argued(base, base.title, base.cost, precision="bf16-mixed" if is_bfloat16 else "16-mixed")
    if arguments:
        return _argued(base, base.title, base.cost, bf16=is_bfloat16, fp16=not is_bfloat16)
    return remedies.with_autocast(base, base.title, base.cost, dtype)
