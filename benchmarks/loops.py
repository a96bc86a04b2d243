"""Train loops that are more than one call of one model, within a budget halfway between eager and lowest.

    python -m benchmarks.loops [NAME ...]
    PYTHONPATH=tests/host_cuda/startup CUBLAS_WORKSPACE_CONFIG=:0:0 python -m benchmarks.loops --device cuda

fxmem is given the models, the optimizers and the budget, and learns the rest from the loop. The peak is the
allocator's, over every step but the first.
"""

import argparse
import random
import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from benchmarks.meter import true_peak

TOLERANCE = 1e-5  # of the largest gradient


@dataclass
class Loop:
    """`step(models, batch, optimizers)` trains on each of the `batches`, of which `largest` is one."""

    models: Any
    optimizers: Any
    step: Any
    batches: list
    largest: Any = None


def sgd(model):
    return torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def convolutions(first, width, depth):
    def block():
        halves = (nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU())
        return nn.Sequential(*halves, nn.Conv2d(width, width, 1), nn.SiLU())

    return [nn.Conv2d(first, width, 1), *(block() for _ in range(depth))]


def gan(device):
    generator = nn.Sequential(*convolutions(8, 16, 5), nn.Conv2d(16, 3, 1), nn.Tanh()).to(device)
    critic = nn.Sequential(*convolutions(3, 16, 5), nn.Conv2d(16, 1, 4, 4)).to(device)

    def step(models, batch, optimizers):
        (generator, critic), (first, second), (noise, real) = models, optimizers, batch
        fake = generator(noise)
        (F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
        update(second)
        F.softplus(-critic(fake)).mean().backward()
        update(first)
        second.zero_grad()

    batch = torch.randn(16, 8, 32, 32).to(device), torch.randn(16, 3, 32, 32).to(device)
    return Loop([generator, critic], [sgd(generator), sgd(critic)], step, [batch] * 4)


def clip(device):
    from transformers import CLIPConfig, CLIPModel

    tower = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 2}
    text = {**tower, "vocab_size": 500, "bos_token_id": 0, "eos_token_id": 1}
    config = CLIPConfig(text_config=text, vision_config={**tower, "image_size": 64, "patch_size": 8})
    model = CLIPModel(config).to(device)

    def step(model, batch, optimizer):
        images = F.normalize(model.get_image_features(batch[0]).pooler_output)
        texts = F.normalize(model.get_text_features(batch[1]).pooler_output)
        logits = images @ texts.T * model.logit_scale.exp()
        labels = torch.arange(len(logits), device=logits.device)
        (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)).backward()
        update(optimizer)

    batch = torch.randn(32, 3, 64, 64).to(device), torch.randint(500, (32, 48)).to(device)
    return Loop(model, sgd(model), step, [batch] * 4)


def simclr(device):
    from torchvision.models.resnet import BasicBlock, ResNet

    model = ResNet(BasicBlock, [2, 1, 1, 1], num_classes=64).to(device)

    def step(model, views, optimizer):
        features = F.normalize(torch.cat([model(view) for view in views]))
        rows = torch.arange(len(features), device=features.device)
        similarities = (features @ features.T / 0.1).masked_fill(rows == rows[:, None], -torch.inf)
        F.cross_entropy(similarities, rows.roll(len(rows) // 2)).backward()
        update(optimizer)

    return Loop(model, sgd(model), step, [[torch.randn(48, 3, 64, 64).to(device) for _ in range(2)]] * 4)


def distillation(device):
    from transformers import LlamaConfig, LlamaForCausalLM

    def llama(width):
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
        return LlamaForCausalLM(LlamaConfig(vocab_size=300, num_hidden_layers=4, **sizes)).to(device)

    student, teacher = llama(64), llama(128).requires_grad_(False).eval()

    def step(models, tokens, optimizer):
        student, teacher = models
        with torch.no_grad():
            wanted = teacher(tokens, use_cache=False).logits.softmax(-1)
        F.kl_div(student(tokens).logits.log_softmax(-1), wanted, reduction="batchmean").backward()
        update(optimizer)

    return Loop([student, teacher], sgd(student), step, [torch.randint(300, (8, 192)).to(device)] * 4)


def detector(device):
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn

    if lane := sys.modules.get("host_cuda.kernels"):
        lane.register_torchvision()
    sizes = {"min_size": 128, "max_size": 256, "box_batch_size_per_image": 16, "rpn_post_nms_top_n_train": 50}
    model = fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None, num_classes=5, **sizes).to(device)

    def step(model, shapes, optimizer):
        images = [torch.rand(3, *shape, device=device) for shape in shapes]
        box = {"boxes": torch.tensor([[10.0, 20, 90, 80]]).to(device), "labels": torch.tensor([1]).to(device)}
        sum(model(images, [dict(box) for _ in images]).values()).backward()
        update(optimizer)

    draw, shapes = random.Random(0), [(200, 200), (100, 200), (200, 100), (150, 200), (200, 150)]
    batches = [shapes[:1] * 2, shapes[1:3], *(draw.choices(shapes, k=2) for _ in range(18))]
    return Loop(model, sgd(model), step, batches, largest=shapes[1:3])


LOOPS = {loop.__name__: loop for loop in (gan, clip, simclr, distillation, detector)}


def train(make, device, budget=None):
    """Return the peak of every step but the first, and a summary of each update's gradients."""
    gradients = []

    def note(optimizer, *_):
        held = (p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
        gradients.append([x for g in held for x in (*g.flatten()[:8].tolist(), g.norm().item())])

    def build():
        torch.manual_seed(0)
        loop = make(device)
        for optimizer in loop.optimizers if isinstance(loop.optimizers, list) else [loop.optimizers]:
            optimizer.register_step_pre_hook(note)
        if budget is not None:
            fxmem.wrap(loop.models, budget=budget, optimizer=loop.optimizers)
        parts = iter([loop.batches[:1], loop.batches[1:]])
        return lambda: [loop.step(loop.models, batch, loop.optimizers) for batch in next(parts)]

    return true_peak(build, device), gradients


def run(make, device):
    """Return the eager peak, the lowest predicted, the budget, the peak under it and the gradients' error."""
    eager, expected = train(make, device)
    loop = make(device)
    step = {"step": loop.step, "optimizer": loop.optimizers, "device": device}
    lowest = fxmem.plan(loop.models, loop.largest or loop.batches[0], budget="min", **step).peak_bytes
    del loop, step
    budget = (eager + lowest) // 2
    peak, found = train(make, device, budget)
    pairs = [(torch.tensor(a), torch.tensor(b)) for a, b in zip(found, expected, strict=True)]
    return eager, lowest, budget, peak, max(float((a - b).abs().max() / b.abs().max()) for a, b in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(LOOPS))
    parser.add_argument("--device", default="cpu")
    arguments, holds = parser.parse_args(), True
    print("| Loop | Eager, MiB | Lowest | Budget | Peak | Gradient error |\n|---|---|---|---|---|---|")
    for name in arguments.names:
        *sizes, error = run(LOOPS[name], arguments.device)
        print(f"| {name} | {' | '.join(f'{size / 2**20:.1f}' for size in sizes)} | {error:.0e} |", flush=True)
        holds &= sizes[3] <= sizes[2] and error <= TOLERANCE
    return holds


if __name__ == "__main__":
    sys.exit(0 if main() else "A loop exceeded its budget, or its gradients are not eager's.")
