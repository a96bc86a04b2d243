"""The six reference workloads, with random weights, and the loop that trains them."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

MIB = 2**20


@dataclass
class Case:
    """A model and a batch. With no `loss`, the model's output carries its own."""

    model: nn.Module
    inputs: Any
    target: torch.Tensor | None = None
    loss: Callable[..., torch.Tensor] | None = None
    autocast: torch.dtype | None = None  # around forward and loss
    device: str = "cpu"

    def to(self, device):
        """Move the model and the batch. A tensor that is in the batch twice stays one tensor."""
        move = functools.cache(lambda tensor: tensor.to(device))
        self.inputs, self.target = tree_map_only(torch.Tensor, move, (self.inputs, self.target))
        self.model, self.device = self.model.to(device), device
        return self

    @property
    def step(self):
        """The keywords that describe this case's loop to fxmem."""
        step = {"loss": self.loss, "target": self.target}
        return {**step, "autocast": self.autocast} if self.autocast else step

    def evaluate(self, model):
        if isinstance(self.inputs, dict):
            return model(**self.inputs)
        return model(*(self.inputs if isinstance(self.inputs, tuple) else (self.inputs,)))

    def loss_of(self, output):
        if self.loss is None:
            return output.loss
        return self.loss(output) if self.target is None else self.loss(output, self.target)

    def loop(self, model=None, optimizer=None):
        """Return one turn of the usual loop with AdamW. Its output and loss live until the next turn's."""
        model = self.model if model is None else model
        optimizer = optimizer or torch.optim.AdamW(model.parameters())
        held, kind = {}, torch.device(self.device).type

        def turn():
            with torch.autocast(kind, self.autocast) if self.autocast else contextlib.nullcontext():
                held["output"] = self.evaluate(model)
                held["loss"] = self.loss_of(held["output"])
            held["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            return held["loss"]

        return turn


def build(make):
    torch.manual_seed(0)
    case = make()
    case.model.train()
    return case


def trainer(make, prepare=lambda case: case.model):
    """Return what `meter.true_peak` takes: the loop over `prepare(case)`."""

    def start():
        case = build(make)
        return case.loop(prepare(case))

    return start


def classifier(model, batch, side=224):
    return Case(model, torch.randn(batch, 3, side, side), torch.randint(10, (batch,)), F.cross_entropy)


def language_model(model, batch, length):
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    return Case(model, {"input_ids": tokens, "labels": tokens})


def double_convolution(before, after):
    layers = []
    for width in (before, after):
        layers += [nn.Conv2d(width, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()
        self.down = nn.ModuleList(double_convolution(*pair) for pair in itertools.pairwise((3, *widths)))
        self.up = nn.ModuleList(
            double_convolution(wide + narrow, narrow) for wide, narrow in itertools.pairwise(reversed(widths))
        )
        self.head = nn.Conv2d(widths[0], 10, 1)

    def forward(self, x):
        *encoder, bottom = self.down
        skips = []
        for stage in encoder:
            skips.append(stage(x))
            x = F.max_pool2d(skips[-1], 2)
        x = bottom(x)
        for stage in self.up:
            x = stage(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], dim=1))
        return self.head(x)


class LstmLanguageModel(nn.Module):
    def __init__(self, vocabulary=2000, width=512):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.rnn = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0]).flatten(0, 1)


def resnet50():
    import torchvision

    return classifier(torchvision.models.resnet50(), 16)


def vit():
    import timm

    return classifier(timm.create_model("vit_small_patch16_224"), 16)


def gpt2():
    import transformers

    return language_model(transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)), 2, 256)


def llama_model(hidden, intermediate, layers, heads, kv_heads, vocabulary, **config):
    import transformers

    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            hidden_size=hidden,
            intermediate_size=intermediate,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            vocab_size=vocabulary,
            **config,
        )
    )


def llama():
    return language_model(llama_model(256, 688, 12, 4, 2, 16000, use_cache=False), 8, 512)


def llama3_shape(size):
    """Llama 3's "8B", "70B" or "405B" shape in bf16 on the meta device, with a batch of 1 x 4096."""
    shape = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64), "405B": (16384, 53248, 126, 128)}[
        size
    ]
    with torch.device("meta"):
        model = llama_model(*shape, 8, 128256, max_position_embeddings=8192, use_cache=False)
    return language_model(model.to(torch.bfloat16), 1, 4096)


def unet():
    return Case(UNet(), torch.randn(8, 3, 128, 128), torch.randint(10, (8, 128, 128)), F.cross_entropy)


def lstm():
    tokens = torch.randint(2000, (32, 128))
    return Case(LstmLanguageModel(), tokens, tokens.flatten(), F.cross_entropy)


WORKLOADS = {make.__name__: make for make in (resnet50, vit, gpt2, llama, unet, lstm)}
