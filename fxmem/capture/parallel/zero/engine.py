"""What all stages share: 16-bit weights, and an optimizer that steps on flat fp32 partitions of them.

Source: runtime/engine.py of DeepSpeed.
"""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import nn

from fxmem._torch.autograd import after_backward
from fxmem._utils.deepspeed_config import ZERO
from fxmem._utils.pytree import map_tensors
from fxmem.capture.parallel.limits import batch_size
from fxmem.capture.parallel.rank import Rank
from fxmem.capture.tensors.quantized import is_quantized
from fxmem.capture.tensors.standin import HOST
from fxmem.errors import InputError
from fxmem.graph import Category
from fxmem.parallel import ZeRO

NORM_DTYPE = torch.float64
_DISTINCT_MICRO_BATCHES = 3  # the first, one between, and the last
_ADAM_STATES = ("exp_avg", "exp_avg_sq")


class EngineRank(Rank):
    """The engine's own buffers are stand-ins that nothing computes with."""

    def __init__(self, model: nn.Module, options: ZeRO, recorder: Any, warnings: list[str]) -> None:
        super().__init__(recorder, warnings)
        self.model, self.options = model, options
        self.config, self.ranks = options.settings, options.world_size
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        self.dtype = self.config.precision(None) or self._own_dtype()
        self.accumulation_dtype = self.config.dtype("data_types.grad_accum_dtype") or self.dtype
        self.wire_dtype = self.config.dtype("communication_data_type") or self.dtype
        self.offloads = bool(options.offload_optimizer)
        self.masters: list[tuple[dict[str, Any], torch.Tensor]] = []  # each with its optimizer's group
        self.held: list[torch.Tensor] = []  # for the whole run
        self._width = _hidden_size(model)
        self._optimizer: Any = None
        self._in_backward, self._micro_batch = False, 0
        self._backwards = self._backwards_before = 0  # in this step, and in the last
        self._describe()
        if self.dtype.itemsize == 2:
            model.register_forward_pre_hook(self._cast_inputs, prepend=True, with_kwargs=True)
        for parameter in self.names:
            self._convert(parameter)
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def set_up(self, loop: Any) -> None:
        written = self.config.count("train_micro_batch_size_per_gpu", 1)
        if written and (size := batch_size(loop.example_input)) and size < written:
            self.warnings.append(
                f"The figures are for the example's batch of {size}, and the DeepSpeed config has "
                f"train_micro_batch_size_per_gpu={written}. Pass an example of that size."
            )

    def prepare(self, groups: list[tuple[dict[str, Any], list[nn.Parameter]]]) -> None:
        """Make the partitions, given the optimizer's groups with their trainable parameters."""
        raise NotImplementedError

    def take_gradient(self, parameter: nn.Parameter) -> None:
        raise NotImplementedError

    def end_backward(self) -> None:
        raise NotImplementedError

    def before_update(self) -> None:
        raise NotImplementedError

    def gradient_of(self, index: int) -> torch.Tensor:
        """Return the flat fp32 gradient of a master that is on the device."""
        raise NotImplementedError

    def after_update(self) -> None:
        raise NotImplementedError

    def size(self, name: str) -> int:
        return self.config.size(name, self._width)

    def is_on(self, name: str, default: bool) -> bool:
        given = self.config.switch(f"{ZERO}.{name}")
        return default if given is None else given

    def buffer(
        self,
        size: int,
        dtype: torch.dtype,
        name: str,
        category: Category = Category.TEMPORARIES,
        *,
        module: str | None = "",
        on_host: bool = False,
        stream: int = 0,
    ) -> torch.Tensor:
        first = next(iter(self.names))
        tensor = first.new_empty(size, dtype=dtype, device=HOST if on_host else None)
        return self.label(tensor, category, name, module, stream)

    def gloos_copy(self, size: int, dtype: torch.dtype) -> None:
        if self.on_cpu and self.ranks > 1:
            self.buffer(size, dtype, "gloo's copy of a collective's buffer")

    def owner(self, parameter: nn.Parameter) -> str:
        return self.names[parameter].rpartition(".")[0]

    def add_master(self, group: dict[str, Any], size: int, *, is_alias: bool = False) -> None:
        """An alias is the shards themselves, which are fp32 already."""
        name, on_host = "ZeRO's fp32 partition of the weights", self.offloads
        master = self.buffer(size, torch.float32, name, Category.OPTIMIZER, on_host=on_host)
        if is_alias:
            self.storage_of(master).nbytes = 0
        self.masters.append((group, master.requires_grad_()))
        if on_host:  # DeepSpeedCPUAdam takes the optimizer's place, and allocates nothing in its step
            kinds = {"gradient": Category.GRADIENTS, **dict.fromkeys(_ADAM_STATES, Category.OPTIMIZER)}
            for part, category in kinds.items():
                self.held.append(
                    self.buffer(size, torch.float32, f"{part} of {name}", category, on_host=True)
                )

    def methods(self) -> dict[str, Any]:
        count = min(self.config.accumulation(self.ranks) or 1, _DISTINCT_MICRO_BATCHES)

        def backward(loss: torch.Tensor) -> None:
            self._micro_batch += 1
            self.syncs = self._micro_batch % count == 0
            loss.backward()

        def step() -> None:
            if self.syncs:
                self._optimizer.step()

        stage = self.options.stage
        offered = {"backward": backward, "step": step, "zero_optimization_stage": lambda: stage}
        return {"no_sync": self.no_sync, **{k: v for k, v in offered.items() if not hasattr(self.model, k)}}

    def adopt(self, optimizer: Any) -> None:
        if self._optimizer is not None or not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError("DeepSpeed's engine takes one optimizer, a torch.optim.Optimizer.")
        if "Muon" in type(optimizer).__name__:
            raise InputError("ZeRO steps on flat partitions, and fxmem does not model DeepSpeed's own Muon.")
        self._optimizer, step = optimizer, optimizer.step
        optimizer.state.clear()
        groups = [
            (group, [p for p in group["params"] if p.requires_grad and p in self.names])
            for group in optimizer.param_groups
        ]
        self.prepare([(group, members) for group, members in groups if members])
        # A scheduler wraps a method, and looks for its own mark on it.
        vars(optimizer)["step"] = types.MethodType(
            lambda _, closure=None: self._step(step, closure), optimizer
        )
        vars(optimizer.step).update(getattr(step, "__dict__", {}))

    @property
    def is_last(self) -> bool:
        """Is this the backward before an update? A loop that does not say takes as many as last time."""
        return self.syncs and self._backwards >= self._backwards_before

    def _step(self, step: Any, closure: Any) -> Any:
        loss = closure and closure()
        self._update(step)
        return loss

    @torch.no_grad()
    def _update(self, step: Any) -> None:
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        came_early, self._backwards_before = not self.is_last, self._backwards
        if came_early:
            self.end_backward()
        self._backwards = 0
        self.before_update()
        try:
            optimizer.param_groups = []
            if self.offloads:
                step()
            for index, (group, master) in enumerate(() if self.offloads else self.masters):
                master.grad = self.gradient_of(index)
                optimizer.param_groups = [{**group, "params": [master]}]
                step()
                master.grad = None
        finally:
            optimizer.param_groups = groups
        self.after_update()

    def watch_backward(self) -> None:
        if not self._in_backward:
            self._in_backward = True
            self._backwards += 1
            after_backward(self._end_backward)

    @torch.no_grad()
    def _on_gradient(self, parameter: Any) -> None:
        self.watch_backward()
        self.take_gradient(parameter)

    @torch.no_grad()
    def _end_backward(self) -> None:
        self.as_backward(self.end_backward)
        self._in_backward = False

    def _own_dtype(self) -> torch.dtype:
        """Where the config leaves it open, the engine is taken to keep the dtype of most weights."""
        counts: dict[torch.dtype, int] = {}
        for parameter in filter(_is_converted, self.names):
            counts[parameter.dtype] = counts.get(parameter.dtype, 0) + parameter.numel()
        most = max(counts, key=counts.__getitem__, default=torch.float32)
        return self.config.precision(most) or torch.float32

    def _convert(self, parameter: nn.Parameter) -> None:
        if parameter.dtype is not self.dtype and _is_converted(parameter):
            original = self.storage_of(parameter)
            parameter.data = parameter.detach().to(self.dtype)
            self.label(parameter, Category.PARAMETERS, self.names[parameter], self.owner(parameter))
            original.nbytes = 0  # it is converted before it is moved

    def _cast_inputs(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        return map_tensors(lambda t: t.to(self.dtype) if t.is_floating_point() else t, (args, kwargs))

    def _describe(self) -> None:
        config, options = self.config, self.options
        self.warnings.append(
            f"ZeRO stage {options.stage} is modelled from the source of DeepSpeed 0.20, not run, with "
            f"weights in {str(self.dtype).removeprefix('torch.')}."
        )
        if config.sizes_of_width and not self._width:
            self.warnings.append(
                f'The model has no config.hidden_size, so "auto" for {", ".join(config.sizes_of_width)} is '
                "taken as DeepSpeed's default."
            )
        if "nvme" in (config.offload("offload_optimizer"), config.offload("offload_param")):
            self.warnings.append("What is offloaded to NVMe is counted in host_bytes.")


def _is_converted(parameter: nn.Parameter) -> bool:
    return parameter.is_floating_point() and not is_quantized(parameter)


def _hidden_size(model: nn.Module) -> int | None:
    config = getattr(model, "config", None)
    for each in (config, getattr(config, "text_config", None)):
        if width := getattr(each, "hidden_size", None) or max(getattr(each, "hidden_sizes", None) or [0]):
            return width
    return None
