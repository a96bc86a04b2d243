"""`accumulate` with a loss that mixes samples, against one backward over the whole batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import fxmem
from benchmarks.meter import true_peak
from tests.training.test_accumulation import assert_whole, gradients


def tower(*between, width=32):
    return nn.Sequential(nn.Linear(4, width), nn.GELU(), *between, nn.Linear(width, 4))


def contrastive(images, texts, scale=1.0):
    return F.cross_entropy(scale * images @ texts.T, torch.arange(len(images), device=images.device))


class Clip(nn.Module):
    def __init__(self, make=tower):
        super().__init__()
        self.image, self.text, self.logit_scale = make(), make(), nn.Parameter(torch.tensor(0.5))
        self.register_buffer("steps", torch.zeros(()))

    def encode_image(self, images):
        for layer in self.image:
            images = layer(images)
        return F.normalize(images)

    def encode(self, images, texts):
        self.steps += 1
        return self.encode_image(images), F.normalize(self.text(texts)), self.logit_scale.exp()

    def forward(self, images, texts):
        first, second = self.encode_image(images), F.normalize(self.text(texts))
        self.steps += 1
        logits = self.logit_scale.exp() * first @ second.T
        return F.cross_entropy(logits, torch.arange(images.shape[0], device=images.device))


class OpenClip(Clip):
    forward = Clip.encode


def pairs(size=10, device="cpu"):
    return tuple(torch.randn(size, 4, dtype=torch.double, device=device) for _ in range(2))


class Activations(TorchDispatchMode):
    most_rows = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.gelu_backward.default:
            self.most_rows = max(self.most_rows, len(args[0]))
        return op(*args, **kwargs or {})


def assert_cached(model, batch, loss=None):
    """The loss, the gradients and the buffers are the whole batch's, from the graphs of fewer samples."""
    eager = copy.deepcopy(model)
    whole = eager(*batch) if loss is None else loss(eager(*batch))
    whole.backward()
    seen = Activations()
    found = fxmem.accumulate(model, batch, micro_batch=4, loss=loss, backward=lambda x: in_mode(seen, x))
    torch.testing.assert_close(found, whole.detach())
    torch.testing.assert_close(gradients(model), gradients(eager))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert 0 < seen.most_rows < len(batch[0])


def in_mode(mode, loss):
    with mode:
        loss.backward()


def test_a_forward_that_computes_the_loss_is_cut_inside(device):
    model, batch = Clip().to(device, torch.double), pairs(device=device)
    before = {name: set(vars(module)) for name, module in model.named_modules()}
    assert_cached(model, batch)
    assert before == {name: set(vars(module)) for name, module in model.named_modules()}


def test_a_logit_scale_among_the_outputs_gets_its_gradient_once():
    assert_cached(OpenClip().double(), pairs(), loss=lambda output: contrastive(*output))


def test_state_that_each_call_advances_and_reads_advances_once():
    model = Clip(lambda: tower(nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32))))
    assert_cached(model.double(), pairs())


class Views(Clip):
    def forward(self, first, second):
        return contrastive(*self.image(torch.cat([first, second])).chunk(2))


class Momentum(Clip):
    """Its own call keeps samples apart, but changes weights and a queue."""

    def __init__(self):
        super().__init__()
        self.text.requires_grad_(False)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, images, texts):
        with torch.no_grad():
            for key, query in zip(self.text.parameters(), self.image.parameters(), strict=True):
                key.data = 0.5 * (key.data + query.data)
            keys = self.text(texts)
        output = self.image(images), keys - self.centre
        self.centre.lerp_(keys.mean(0), 0.1)
        return output


class Tapped(Clip):
    """A hook hands a hidden layer to the loss."""

    def __init__(self):
        super().__init__()
        self.taps = []

    def forward(self, images, texts):
        handle = self.image[0].register_forward_hook(lambda _, __, output: self.taps.append(output))
        loss = contrastive(self.image(images), self.text(texts))
        handle.remove()
        return loss + self.taps.pop().square().mean()


class Prompted(Clip):
    """A trained tensor that all samples share enters a call, after a step that is trained too."""

    def encode_text(self, texts, prompt):
        return self.image(texts + prompt)

    def forward(self, images, texts):
        return contrastive(self.image(images), self.encode_text(self.text(texts) * 2, self.logit_scale.exp()))


class Steered(Clip):
    """Its methods read statistics of the batch: to branch, to leave a count behind, and only to check."""

    def branching(self, x):
        return self.image(x if x.square().sum() > 20 else -x)

    def counting(self, x):
        self.count = int((x > 0).sum())
        return self.checked(x)

    def checked(self, x):
        assert x.abs().max() < 1e4
        return self.text(x)

    def forward(self, images, texts):
        return contrastive(self.branching(images), self.counting(texts)) * self.count


class Borrowing(Clip):
    """One method reads a large buffer that changes after it, the other a tensor with a graph."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.randn(5000, 4))

    def banked(self, x):
        return self.image(x + self.bank[0])

    def scaled(self, x):
        return self.text(x * self.scale)

    def forward(self, images, texts):
        self.scale = self.logit_scale.exp()
        loss = contrastive(self.banked(images), self.scaled(texts))
        self.bank.neg_()
        return loss


@pytest.mark.parametrize("kind", [Views, Momentum, Tapped, Prompted, Steered, Borrowing])
def test_the_cut_follows_what_the_step_does(kind):
    loss = (lambda output: contrastive(*output)) if kind is Momentum else None
    assert_cached(kind().double(), pairs(), loss=loss)


def test_the_second_forward_draws_what_the_first_drew(device):
    model, batch = Clip(lambda: tower(nn.Dropout(0.5))).to(device, torch.double), pairs(device=device)
    torch.manual_seed(1)
    images = torch.cat([model.encode_image(part) for part in batch[0].split(4)])
    texts = F.normalize(torch.cat([model.text(part) for part in batch[1].split(4)]))
    whole, later = contrastive(images, texts, model.logit_scale.exp()), torch.rand(3, device=device)
    torch.manual_seed(1)
    assert_whole(model, whole, batch, micro_batch=4)
    assert torch.equal(torch.rand(3, device=device), later)


def test_batch_norm_needs_leave_and_then_takes_each_micro_batch_once():
    model, batch = Clip(lambda: tower(nn.BatchNorm1d(32))).double(), pairs(12)
    with pytest.raises(fxmem.InputError, match='per_micro_batch="batch_norm"'):
        fxmem.accumulate(model, batch, micro_batch=4)
    eager = copy.deepcopy(model)
    parts = [eager.encode(*part) for part in zip(*(tensor.split(4) for tensor in batch), strict=True)]
    images, texts, scales = zip(*parts, strict=True)
    contrastive(torch.cat(images), torch.cat(texts), scales[0]).backward()
    fxmem.accumulate(model, batch, micro_batch=4, per_micro_batch="batch_norm")
    torch.testing.assert_close(gradients(model), gradients(eager))
    torch.testing.assert_close(model.text.state_dict(), eager.text.state_dict())


def test_autocast_and_a_scaler(device):
    model, batch = Clip().to(device), tuple(tensor.float() for tensor in pairs(device=device))
    scaler = torch.amp.GradScaler(device, init_scale=64)
    with torch.autocast(device, torch.bfloat16):
        whole = model(*batch)
    scaler.scale(whole).backward()
    expected = torch.cat([gradient.flatten() for gradient in gradients(model)])
    step = {"autocast": torch.bfloat16, "backward": lambda loss: scaler.scale(loss).backward()}
    torch.testing.assert_close(fxmem.accumulate(model, batch, micro_batch=4, **step), whole.detach())
    found = torch.cat([gradient.flatten() for gradient in gradients(model)])
    assert (found - expected).norm() < 2**-7 * expected.norm()  # bfloat16 rounds each micro-batch's


@pytest.mark.parametrize("kind", [Clip, OpenClip])
def test_transformed_and_wrapped_models(kind):
    model, batch = kind(lambda: tower(*(nn.Tanh() for _ in range(3)), width=512)).double(), pairs(40)
    step = {"loss": (lambda output: contrastive(*output)) if kind is OpenClip else None}

    def whole():
        return (step["loss"] or (lambda loss: loss))(plain(*batch))

    plain = model
    lean = fxmem.transform(model, batch, budget="min", device="cpu", **step)
    assert_whole(lean, whole(), batch, micro_batch=16, **step)
    plain, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters())
    whole().backward()
    with fxmem.optimize(model, optimizer, budget="min", device="cpu", **step) as handle:
        fxmem.accumulate(model, batch, micro_batch=16, **step)
        assert handle.plan is not None
    torch.testing.assert_close(gradients(model), gradients(plain))


def test_a_list_of_micro_batches():
    model, batch = Clip().double(), pairs()
    parts = list(zip(*(tensor.split([3, 5, 2]) for tensor in batch), strict=True))
    assert_whole(model, model(*batch), parts)
    inputs, target = zip(*parts, strict=True)
    whole = contrastive(model.image(batch[0]), batch[1])
    assert_whole(model.image, whole, list(inputs), loss=contrastive, target=list(target))


def test_graphs_of_different_sizes():
    geometric = pytest.importorskip("torch_geometric")

    class Pooled(geometric.nn.GCNConv):
        def forward(self, graphs):
            return geometric.nn.global_mean_pool(super().forward(graphs.x, graphs.edge_index), graphs.batch)

    graphs = [geometric.data.Data(torch.randn(n, 4).double(), torch.randint(n, (2, n))) for n in range(3, 9)]
    model, batch, target = Pooled(4, 4).double(), geometric.data.Batch.from_data_list(graphs), pairs(6)[0]
    whole = contrastive(model(batch), target)
    assert_whole(model, whole, batch, micro_batch=4, loss=contrastive, target=target)


def test_transformers_clip_with_its_own_loss():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.CLIPConfig(
        text_config={**sizes, "vocab_size": 50, "bos_token_id": 1, "eos_token_id": 49},
        vision_config={**sizes, "image_size": 8, "patch_size": 4},
        projection_dim=8,
    )
    model, mask = transformers.CLIPModel(config).double(), torch.arange(6) < torch.randint(3, 7, (10, 1))
    ids = torch.randint(2, 49, (10, 6)).scatter(1, mask.sum(1, keepdim=True) - 1, 49)
    images = torch.randn(10, 3, 8, 8, dtype=torch.double)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "pixel_values": images, "return_loss": True}
    assert_whole(model, model(**batch).loss, batch, 1e-7, micro_batch=4)
    with FlopCounterMode(display=False) as eager:
        model(**batch).loss.backward()
    with FlopCounterMode(display=False) as cached:
        fxmem.accumulate(model, batch, micro_batch=4)
    assert 1.25 < cached.get_total_flops() / eager.get_total_flops() < 1.4


class Encoder(nn.Sequential):
    def forward(self, x):
        hidden = self[1](self[0](x))
        return {"hidden": hidden, "pooled": self[2](hidden).mean(1)}


@pytest.mark.slow
def test_fit_counts_the_cache_and_the_loss_but_no_output_that_is_not_read():
    def example():
        return Encoder(*tower(width=256)), torch.randn(250, 16, 4), torch.randn(250, 4)

    def loss(output, target):
        return contrastive(output["pooled"], target)

    def build():
        model, x, y = example()
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            fxmem.accumulate(model, x, micro_batch=found.batch_size, loss=loss, target=y)
            optimizer.step()
            optimizer.zero_grad()

        return step

    model, x, y = example()
    step = {"loss": loss, "target": y, "device": "cpu"}
    found = fxmem.fit(model, x, budget="2MiB", effective_batch=250, **step)  # `hidden` alone has 3.9 MiB
    assert found.accumulation > 3 and "more FLOPs" in found.warnings[0]
    assert true_peak(build) == pytest.approx(found.peak_bytes, rel=0.01)
    with fxmem.optimize(model, torch.optim.AdamW(model.parameters()), budget="1MiB"):
        fxmem.accumulate(model, x[:50], micro_batch=4, loss=loss, target=y[:50])
        with pytest.raises(fxmem.BudgetError, match="with gradient caching"):  # for the loss alone
            fxmem.accumulate(model, x.repeat(2, 1, 1), micro_batch=4, loss=loss, target=y.repeat(2, 1))
    with pytest.raises(fxmem.BudgetError, match="smaller effective batch"):
        fxmem.fit(model, x, budget="2MiB", effective_batch=1000, **step)
    with pytest.raises(fxmem.BudgetError, match="Accumulation would not"):
        fxmem.plan(model, x, budget="0.5MiB", **step)


def on_one_rank(rank):
    """One of `rank_cases`. As without micro-batches, DDP averages the gradients of the ranks' own losses."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    for kind, loss in ((Clip, None), (OpenClip, lambda output: contrastive(*output))):
        model, batches, reductions = kind().double(), [pairs(10), pairs(4)], []
        for batch in batches:
            ((loss or (lambda own: own))(model(*batch)) / 2).backward()
        if kind is OpenClip:
            fxmem.wrap(model, budget="1MiB")
        expected, ddp = gradients(model), nn.parallel.DistributedDataParallel(model)
        ddp.register_comm_hook(reductions, lambda log, bucket: log.append(1) or allreduce_hook(None, bucket))
        for step in (1, 2):
            fxmem.accumulate(ddp, batches[rank], micro_batch=4, loss=loss)
            torch.testing.assert_close(gradients(model), expected)
            assert len(reductions) == step
