"""Run transformers' `generate()` for its first token and its last two, which meet the full KV cache."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxmem._utils.pytree import is_kv_cache
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.errors import CaptureError

_TOKENS = 3  # the second runs beside what the first left, the third beside what any later one leaves
_KEPT_FOR_EACH_TOKEN = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_SHORTENED: set[nn.Module] = set()  # captures take turns


def can_generate(module: nn.Module) -> bool:
    return hasattr(type(module), "_has_unfinished_sequences")


@contextlib.contextmanager
def shortened_generation(root: nn.Module, position: Callable[[], int] = int) -> Iterator[list[slice]]:
    """Shorten every call of `generate()` in the block. Yield the range of `position()` that each took."""
    spans: list[slice] = []

    def generate(model: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        start = position()
        try:
            return _Generation(model).run(original, args, kwargs)
        finally:
            spans.append(slice(start, position()))

    with contextlib.ExitStack() as stack:
        for module in root.modules():
            if can_generate(module) and module not in _SHORTENED:
                _SHORTENED.add(module)
                stack.callback(_SHORTENED.remove, module)
                stack.enter_context(for_this_thread(module, "generate", functools.partial(generate, module)))
        yield spans


class _Generation:
    """One call, in which no sequence ends before the limit."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._side = "decoder_" if model.config.is_encoder_decoder else ""
        self._most = self._done = self._calls = self._prompt = 0

    @property
    def _skipped(self) -> int:
        return max(self._most - self._prompt - _TOKENS, 0)

    def run(self, generate: Any, args: Any, kwargs: Any) -> Any:
        model = self._model
        with (
            for_this_thread(model, "_get_stopping_criteria", self._note_limit),
            for_this_thread(model, "_has_unfinished_sequences", self._goes_on),
            for_this_thread(model, "_valid_auto_compile_criteria", lambda *_, **__: False),
            model.register_forward_pre_hook(self._before_forward, with_kwargs=True),
        ):
            result = generate(*args, **kwargs)
        tokens = result["sequences"] if isinstance(result, Mapping) else result
        tokens = _extended(tokens, max(self._most - tokens.shape[-1], 0))
        if not isinstance(result, Mapping):
            return tokens
        return type(result)(**{**result, "sequences": tokens})

    def _note_limit(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("generation_config") or args[0]
        for name in _KEPT_FOR_EACH_TOKEN if config.return_dict_in_generate else ():
            if getattr(config, name, None):
                raise CaptureError(f"{name}=True keeps tensors for every token.")
        self._most, self._done, self._calls = config.max_length, 0, 0
        return original(*args, **kwargs)

    def _goes_on(self, *_: Any, **__: Any) -> bool:
        self._done += 1
        return self._done <= min(_TOKENS, self._most - self._prompt)

    def _before_forward(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        side = self._side
        ids = kwargs.get(f"{side}input_ids")
        length = (kwargs[f"{side}inputs_embeds"] if ids is None else ids).shape[1]
        if self._done <= 1:  # the prompt, perhaps in chunks
            self._prompt = length + (self._prompt if self._calls else 0)
            self._calls += 1
            return None
        cache = next(filter(is_kv_cache, kwargs.values()), None)
        if self._done == 2 and self._skipped:
            for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
                _fill(layer, self._skipped)
        names = ("attention_mask", *(("input_ids", "position_ids", "token_type_ids") if length > 1 else ()))
        for name in (side + name for name in names):
            if (
                isinstance(kwargs.get(name), torch.Tensor) and kwargs[name].dim() < 4
            ):  # a static cache's has 4
                kwargs[name] = _extended(kwargs[name], self._skipped)
        return args, kwargs


def _fill(layer: Any, count: int) -> None:
    """Add tokens to a layer of the cache, as one at a time would. A static or recurrent one has its size."""
    keys = getattr(layer, "keys", None)
    if not isinstance(keys, torch.Tensor) or keys.dim() < 3 or layer.is_compileable:
        return
    room = count
    if layer.is_sliding:
        room = min(count, max(layer.sliding_window - keys.shape[-2], 1))
        layer.cumulative_length += count - room
    shapes = [(*states.shape[:-2], room, states.shape[-1]) for states in (keys, layer.values)]
    layer.update(*(keys.new_zeros(()).expand(shape) for shape in shapes))


def _extended(tokens: torch.Tensor, count: int) -> torch.Tensor:
    return torch.cat([tokens, tokens[..., -1:].expand(*tokens.shape[:-1], count)], -1) if count else tokens
