"""`accumulate` gives the whole batch's gradient, or refuses and leaves everything as it was."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import fxmem
from fxmem._utils.pytree import map_tensors
from fxmem.analysis.samples import Verdict, check_step, loss_of
from fxmem.capture.train_loop import as_call
from fxmem.step import Step
from fxmem.training import accumulation
from tests.training.test_accumulation import assert_whole, gradients


def assert_accepted(model, batch, device="cpu", **keywords):
    model.to(device, torch.double)
    batch, keywords = map_tensors(
        lambda tensor: tensor.to(device, torch.double if tensor.is_floating_point() else None),
        (batch, keywords),
    )
    args, kwargs = as_call(batch)
    whole = loss_of(model(*args, **kwargs), keywords.get("loss"), keywords.get("target"))
    assert_whole(model, whole, batch, 1e-6, **{"micro_batch": 2, **keywords})


def places(tensor):
    return torch.arange(len(tensor), device=tensor.device)


def written(out, y):
    made = out.new_zeros(len(out), 4)
    made[:, :2] = out[:, 2:]
    made[y > 0] += 1
    made[1:, 3] = out[:-1, 0]
    return made.square().mean()


def doubled(out, y):
    out[0] *= 2
    return out.square().mean()


def checked_branch(out, y):
    assert y.abs().max() < 1e4
    return (out if y.square().sum() > 20 else -out).mean()


MIXING = {
    "branch behind a check": checked_branch,
    "hardest quarter": lambda out, y: (out - y).square().sum(1).topk(len(y) // 4).values.mean(),
    "hardest hundredth": lambda out, y: out[:, 0].topk(len(y) // 100).values.sum(),
    "hardest by sorting": lambda out, y: (out - y).flatten().sort().values[: len(y)].mean(),
    "above the median": lambda out, y: (out * (out > out.median())).mean(),
    "Cox": lambda out, y: (out[:, 0].logcumsumexp(0) - out[:, 0]).mean(),
    "normalised advantages": lambda out, y: (out * (y - y.mean()) / y.std()).mean(),
    "centred by a number": lambda out, y: (out * (y - y.mean().item())).mean(),
    "scaled by a number of the output": lambda out, y: (out / (out.abs().max().item() + 1)).mean(),
    "centred by NumPy": lambda out, y: (out * (y - float(y.cpu().numpy().mean()))).mean(),
    "centred by NumPy's columns": lambda out, y: (out * out.new_tensor(y.cpu().numpy().mean(0))).mean(),
    "scaled by the largest in a list": lambda out, y: (out / max(y.flatten().tolist())).mean(),
    "scaled by the largest label": lambda out, y: (out / (100 * y).long().max().item()).mean(),
    "clipped at a number of the batch": lambda out, y: out.renorm(2, 0, y.abs().max().item()).mean(),
    "determinant": lambda out, y: torch.linalg.slogdet(out.T @ out)[1],
    "singular values": lambda out, y: torch.linalg.svdvals(out).sum(),
    "rotated": lambda out, y: (out.rot90(2) * y).mean(),
    "windows of samples": lambda out, y: out.unfold(0, 2, 1).prod(-1).mean(),
    "diagonal of samples": lambda out, y: out[:, 0].diag_embed().softmax(0).mean(),
    "scattered to other samples": lambda out, y: out.masked_scatter(y > 0, out).square().mean(),
    "bags across samples": lambda out, y: F.embedding_bag(
        (y > 0).long().flatten(),
        out.new_ones(2, 1),
        3 * places(y),
        per_sample_weights=out.flatten(),
        mode="sum",
    ).mean(),
    "centred in place": lambda out, y: (out * y.clone().sub_(y.mean(0))).mean(),
    "in-batch negatives": lambda out, y: F.cross_entropy(out @ y.T, places(out)),
    "shifted negatives": lambda out, y: F.triplet_margin_loss(out, y, y.roll(1, 0)),
    "pairs by broadcasting": lambda out, y: F.mse_loss(
        out[:, :1].expand(-1, len(y)), y[:, 0].expand(len(y), -1)
    ),
    "distances": lambda out, y: torch.cdist(out, out).mean(),
    "mixup": lambda out, y: F.mse_loss(out, y[torch.randperm(len(y))]),
    "neighbours": lambda out, y: (out[1:] - out[:-1]).square().mean(),
    "halves": lambda out, y: F.logsigmoid(out[: len(y) // 2] - out[-(len(y) // 2) :]).mean(),
    "first sample": lambda out, y: out[0].square().mean(),
    "all but the last": lambda out, y: out[:-1].square().mean(),
    "first sample zeroed": lambda out, y: out.index_fill(0, places(out)[:1], 0).square().mean(),
    "first sample doubled": doubled,
    "by place": lambda out, y: (out[:, 0] * places(out)).mean(),
    "by a whole place": lambda out, y: (out * (y.long() + places(out)[:, None])).mean(),
    "temperature by size": lambda out, y: (out / len(y)).softmax(1)[:, 0].mean(),
    "larger of two means": lambda out, y: max(F.mse_loss(out, y), F.l1_loss(out, y)),
    "branch on a mean": lambda out, y: out.mean() if F.mse_loss(out, y) > 2 else out.square().mean(),
    "branch on a number": lambda out, y: out.mean() if F.mse_loss(out, y).item() > 200 else out.abs().mean(),
    "branch on the targets": lambda out, y: (out if y.mean() > 0 else -out).mean(),
    "branch on the largest": lambda out, y: (out.clamp(-1, 1) if out.abs().max() > 3 else out).mean(),
    "larger of two numbers": lambda out, y: max(F.mse_loss(out, y), F.l1_loss(out, y), key=torch.Tensor.item),
    "length from the output": lambda out, y: out[:, : max(1, int(out.abs().mean().item() * 4))].mean(),
    "length from the targets": lambda out, y: out[:, : (y > 0).sum(1).max()].mean(),
    "loop over a number": lambda out, y: sum((out**k for k in range(int(y.std().item()))), out).mean(),
    "root of a mean": lambda out, y: F.mse_loss(out, y).sqrt(),
    "Dice": lambda out, y: (out * y).sum() / (out.square().sum() + y.square().sum()),
    "product of means": lambda out, y: (out.softmax(1).mean(0) * (y > 0).double().mean(0)).sum(),
    "view across samples": lambda out, y: out.reshape(4, -1).logsumexp(1).mean(),
    "write to a neighbour": written,
}


@pytest.mark.parametrize("name", MIXING)
def test_a_loss_that_mixes_samples_gets_the_whole_batchs_gradient(name, device):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh()).to(device, torch.double)
    x, y = (torch.randn(8, width, dtype=torch.double, device=device) for width in (3, 4))
    torch.manual_seed(1)
    whole = MIXING[name](model(x).clone(), y)
    torch.manual_seed(1)
    assert_whole(model, whole, x, micro_batch=3, loss=MIXING[name], target=y)


class Mixing(nn.Sequential):
    def forward(self, x):
        return super().forward(x - x.mean(0))


def test_a_model_that_mixes_samples_is_refused_and_nothing_changes(device):
    model = Mixing(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.1)).to(device)
    x, generator = torch.randn(8, 3, device=device), torch.cuda if device == "cuda" else torch
    before, step = generator.get_rng_state(), {"loss": torch.mean, "per_micro_batch": "batch_norm"}
    with pytest.raises(fxmem.InputError, match=r"gradient\. .* at .*test_proof\.py"):
        fxmem.accumulate(model, x, micro_batch=4, **step)
    assert model[0].weight.grad is None
    assert not model[1].num_batches_tracked
    assert torch.equal(before, generator.get_rng_state())


def squares(out):
    return out.view(-1, 2, 2) + 4 * torch.eye(2, device=out.device)


def among_tokens(out, y):
    mask = (places(y[0]) < 2).expand(y.shape)
    return y.masked_scatter(mask, out[:, :2].contiguous()) * y


APART = {
    "determinant": lambda out, y: torch.linalg.slogdet(squares(out))[1],
    "singular values": lambda out, y: torch.linalg.svdvals(squares(out)),
    "solve": lambda out, y: torch.linalg.solve(squares(out), squares(y)),
    "triangular solve": lambda out, y: torch.linalg.solve_triangular(squares(y), squares(out), upper=True),
    "rotated": lambda out, y: squares(out).rot90(1, (1, 2)) * squares(y),
    "cross product": lambda out, y: torch.linalg.cross(out[:, :3], y[:, :3]),
    "distances to prototypes": lambda out, y: torch.cdist(out, torch.eye(4).to(out)),
    "distances within a sample": lambda out, y: torch.cdist(squares(out), squares(y)),
    "diagonal": lambda out, y: out.diag_embed().softmax(1),
    "inverse STFT": lambda out, y: torch.istft(
        torch.complex(squares(out), squares(y)), 2, 1, window=y.new_ones(2)
    ),
    "as complex": lambda out, y: torch.view_as_complex(squares(out)).abs(),
    "fake quantization": lambda out, y: torch.fake_quantize_per_tensor_affine(
        out.float(), 0.1, 0, -9, 9
    ).double(),
    "several labels": lambda out, y: F.multilabel_margin_loss(out, (y > 0).long(), reduction="none"),
    "features among tokens": among_tokens,
    "bags": lambda out, y: F.embedding_bag(
        (y > 0).long(), torch.eye(2).to(out), per_sample_weights=out, mode="sum"
    ),
    "checked": lambda out, y: out if out.square().mean() >= 0 and (y > 0).sum() > 1 else None,
    "best so far": lambda out, y: (min(out.mean().item(), 1.0), int((out > y).sum()), out)[-1],
    "mask of the longest": lambda out, y: out * torch.arange(torch.ones_like(y).long().cumsum(1).max()),
    "logged": lambda out, y: (out.tolist(), y.max().item(), y.argmax(1).tolist(), out)[-1],
}


@pytest.mark.parametrize("name", APART)
def test_a_loss_that_keeps_samples_apart_is_accepted(name):
    def loss(out, y):
        return APART[name](out, y).square().mean()

    assert_accepted(nn.Linear(3, 4), torch.randn(5, 3), loss=loss, target=torch.randn(5, 4))


@pytest.mark.parametrize(
    "loss",
    [
        lambda out: out.mean(0).sum(),
        lambda out: out.sum(0).mean(),
        lambda out: out.mean() / len(out),
        lambda out: (out * len(out)).mean(),
        lambda out: out[out > 0].mean(),
    ],
)
def test_a_term_that_is_not_what_its_last_call_says_is_not_weighted_by_it(loss):
    with pytest.raises(fxmem.InputError, match="mean_over="):
        fxmem.accumulate(nn.Linear(3, 4), torch.randn(8, 3), micro_batch=4, loss=loss)


class Queue(nn.Linear):
    def __init__(self, is_read):
        super().__init__(3, 3)
        self.is_read = is_read
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, x):
        result = super().forward(x - self.centre if self.is_read else x)
        self.centre.copy_(x.mean(0))
        return result


def test_state_may_be_written_but_not_carried_to_the_next_micro_batch():
    model, x, loss = Queue(is_read=False), torch.randn(6, 3), lambda out: out.square().mean()
    assert_accepted(model, x, loss=loss)
    model.is_read = True
    with pytest.raises(fxmem.InputError, match=r"model\.centre carries samples"):
        fxmem.accumulate(model, x.double(), micro_batch=2, loss=loss)


class Warmed(nn.Linear):
    calls, table = 0, None

    def forward(self, x):
        self.calls += 1
        if self.table is None:
            self.table = torch.arange(3).to(x)
        return super().forward(x + self.table) * (self.calls if self.training else 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Warmed(3, 3),
        lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)),
    ],
)
def test_state_that_each_call_advances_and_reads_advances_once(build):
    model, x, loss = build().double(), torch.randn(6, 3).double(), lambda out: out.square().mean()
    eager = copy.deepcopy(model)
    loss(eager(x)).backward()
    fxmem.accumulate(model, x, micro_batch=2, loss=loss)
    torch.testing.assert_close(gradients(model), gradients(eager))
    torch.testing.assert_close(model(x), eager(x))
    assert_accepted(model.eval(), x, loss=loss)


def test_a_cache_that_the_first_call_fills_may_be_read():
    assert fxmem.accumulate(Warmed(3, 3).eval(), torch.randn(6, 3), micro_batch=2, loss=torch.mean).isfinite()


def test_an_embedding_that_counts_its_ids_in_the_batch_is_refused():
    model, ids = nn.Embedding(3, 4, scale_grad_by_freq=True), torch.randint(3, (6,))
    with pytest.raises(fxmem.InputError, match="how often"):
        fxmem.accumulate(model, ids, micro_batch=2, loss=torch.mean)


def test_the_proof_is_made_again_only_when_a_switch_changes(monkeypatch):
    proofs, check = [], accumulation.check_samples
    monkeypatch.setattr(accumulation, "check_samples", lambda *a, **k: proofs.append(1) or check(*a, **k))
    model = nn.Linear(3, 3)

    def step(length, weight, spread=0.0):
        def loss(out):
            return weight * out.mean() + (spread * out.std() if spread else 0)

        fxmem.accumulate(model, torch.randn(6, length, 3), micro_batch=2, loss=loss)

    for length in range(2, 6):
        step(length, weight=length / 10)
    assert len(proofs) == 1
    step(2, 0.2, spread=0.1)
    assert len(proofs) == 2


def test_nothing_offers_micro_batches_that_accumulate_would_refuse():
    model, x = Mixing(nn.Linear(4, 512), nn.GELU(), nn.Linear(512, 4)), torch.randn(256, 4)
    step = {"loss": F.mse_loss, "target": x, "device": "cpu"}
    with pytest.raises(fxmem.BudgetError, match="would not give the whole batch's gradient"):
        fxmem.fit(model, x, budget="1MiB", effective_batch=256, **step)
    with pytest.raises(fxmem.BudgetError, match=r"would fit \(.*\)\. Micro-batches would not"):
        fxmem.plan(model, x, budget="1MiB", **step)
    assert "accumulation" not in fxmem.analyze(model, x, **step).advice


# Each takes and returns [samples, 4, 4], along with two random dimensions.
STAGES = [
    lambda t, y, a, b: t.softmax(a),
    lambda t, y, a, b: t.cumsum(a),
    lambda t, y, a, b: t - t.mean(a, keepdim=True),
    lambda t, y, a, b: t * y.amax(list({a, b}), keepdim=True),
    lambda t, y, a, b: t + y.flip(a),
    lambda t, y, a, b: t * y.roll(1, a),
    lambda t, y, a, b: t.gather(a, y.argsort(a)),
    lambda t, y, a, b: t.transpose(a, b).flatten(0, 1).tanh().log_softmax(-1).view(t.shape) * y,
    lambda t, y, a, b: (t.movedim(a, -1) @ y.movedim(a, -1).mT @ y.movedim(a, -1)).movedim(-1, a) / 16,
    lambda t, y, a, b: torch.cat([t, y], a).sin().chunk(2, a)[0] * y,
    lambda t, y, a, b: torch.stack([*t.unbind(a)][::-1], a) * y,
    lambda t, y, a, b: F.layer_norm(t.movedim(a, -1), t.shape[a : a + 1]).movedim(-1, a),
    lambda t, y, a, b: F.avg_pool1d(t.movedim(a, -1), 3, 1, 1).movedim(-1, a),
    lambda t, y, a, b: F.scaled_dot_product_attention(*[t.movedim(a, 1)[:, None]] * 3)[:, 0].movedim(1, a),
    lambda t, y, a, b: t * torch.ones_like(t).cumsum(a),
    lambda t, y, a, b: t * t.shape[a],
    lambda t, y, a, b: t.index_select(a, torch.zeros(t.shape[a], dtype=torch.long)) + y,
    lambda t, y, a, b: t.clone().index_fill_(a, torch.tensor([0]), 1.0),
    lambda t, y, a, b: t.masked_fill(y > y.select(a, 0).unsqueeze(a), 0),
    lambda t, y, a, b: t.movedim(a, -1).tril().movedim(-1, a),
    lambda t, y, a, b: t.index_put((y > 0,), t[y > 0].cos()),
]
ENDS = [
    lambda t, y, a: F.mse_loss(t, y),
    lambda t, y, a: (t * y).sum(),
    lambda t, y, a: t.square().sum(a).mean(),
    lambda t, y, a: t.square().mean(a).sum(),
    lambda t, y, a: t.norm(dim=a).mean(),
    lambda t, y, a: F.cross_entropy(t.movedim(a, 1), y.argmax(a)),
    lambda t, y, a: (t * (y > 0)).sum() / (y > 0).sum(),
    lambda t, y, a: (t * y).mean() + t.narrow(a, 0, 1).square().mean(),
]


class Stage(nn.Linear):
    def __init__(self, stage, a, b):
        super().__init__(4, 4)
        self.stage, self.dims = stage, (a, b)

    def forward(self, t, y):
        return self.stage(super().forward(t), y, *self.dims)


class Staged(nn.ModuleList):
    def forward(self, t, y):
        for stage in self:
            t = stage(t, y)
        return t


def test_a_random_step_is_refused_or_gives_the_whole_batchs_gradient():
    rng, mixing, refused = random.Random(0), 0, 0
    for _ in range(50):
        stages = [(rng.choice(STAGES), rng.randrange(3), rng.randrange(3)) for _ in range(rng.randint(1, 3))]
        end, dim, size = rng.choice(ENDS), rng.randrange(3), rng.choice([4, 6, 7])
        inside = rng.randint(1, len(stages))

        def loss(out, y, stages=stages[inside:], end=end, dim=dim):
            for stage, a, b in stages:
                out = stage(out, y, a, b)
            return end(out, y, dim)

        model, (x, y) = Staged(Stage(*stage) for stage in stages[:inside]), torch.randn(2, size, 4, 4)
        y = y.clone()
        try:
            assert_accepted(model, (x.clone(), y), loss=loss, target=y, micro_batch=rng.randint(1, 3))
            mixing += any(verdict.mixing for verdict in accumulation._VERDICTS[model].values())
        except fxmem.InputError:
            assert model[0].weight.grad is None
            assert dim == 0 or any(0 in dims for _, *dims in stages), "nothing touches the samples"
            refused += 1
    assert min(mixing, refused) > 0


@pytest.mark.parametrize(
    ("head", "kind", "more"),
    [
        ("CausalLM", "gpt2", {}),
        ("CausalLM", "mixtral", {"num_key_value_heads": 1, "experts_implementation": "eager"}),
        ("SequenceClassification", "llama", {}),
        ("SequenceClassification", "deberta-v2", {"pooler_hidden_size": 16}),
        ("MaskedLM", "bert", {}),
        ("ImageClassification", "vit", {"image_size": 32}),
    ],
)
def test_transformers_models_are_accepted(head, kind, more, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, pad_token_id=0, **sizes, **more)
    mask = torch.arange(8) < torch.tensor([8, 5, 8, 8, 3])[:, None]
    ids = torch.randint(3, 50, (5, 8)) * mask
    batch = {"input_ids": ids, "attention_mask": mask.long()}
    batch = {"pixel_values": torch.randn(5, 3, 32, 32)} if kind == "vit" else batch
    batch["labels"] = ids.masked_fill(~mask, -100) if head.endswith("LM") else torch.randint(2, (5,))
    assert_accepted(getattr(transformers, f"AutoModelFor{head}").from_config(config).eval(), batch, device)


def test_convolutional_and_window_models_are_accepted(device):
    models = pytest.importorskip("torchvision.models")
    step = {"loss": F.cross_entropy, "target": torch.randint(3, (3,))}
    swin = models.SwinTransformer([4, 4], 8, [2], [2], [3, 3], num_classes=3)
    resnet = models.resnet.BasicBlock(3, 3)
    pooled = [nn.InstanceNorm2d(3), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    for model in (swin, nn.Sequential(resnet, nn.MaxPool2d(2), *pooled)):
        assert_accepted(model.eval(), torch.randn(3, 3, 16, 16), device, **step)


class Packed(nn.LSTM):
    def forward(self, x, lengths):
        packed, (last, _) = super().forward(rnn.pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False))
        return rnn.pad_packed_sequence(packed)[0].sum(0)[:, :4] + last[-1]


def test_packed_sequences_and_ctc_are_accepted():
    x, lengths = torch.randn(6, 5, 4), torch.tensor([4, 6, 3, 6, 5])
    step = {"loss": F.cross_entropy, "target": torch.randint(4, (5,)), "batch_dim": 1}
    assert_accepted(Packed(4, 4, 2, bidirectional=True), (x, lengths), **step)
    target = torch.randint(1, 4, (5, 2)), lengths, torch.tensor([2, 1, 1, 2, 2])
    step = {"loss": lambda out, y: F.ctc_loss(out.log_softmax(-1), *y), "target": target, "batch_dim": 1}
    assert_accepted(nn.Linear(4, 4), x, **step)


def test_the_samples_are_followed_through_cudnn():
    x, lengths = torch.randn(6, 5, 4), torch.tensor([4, 6, 3, 6, 5])
    options = {"loss": lambda out: (out[0] if isinstance(out, tuple) else out).square().mean()}
    for model, batch in ((Packed(4, 4, 2, bidirectional=True), (x, lengths)), (nn.GRU(4, 4), x)):
        assert check_step(Step.parse(model, batch, options), dim=1) == Verdict()
    assert "`cudnn_rnn`" in check_step(Step.parse(nn.GRU(4, 4), x, options)).mixing


def test_quantized_weights_are_shared_by_the_samples():
    pytest.importorskip("bitsandbytes")
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    config, ids = transformers.LlamaConfig(vocab_size=50, **sizes), torch.randint(50, (4, 8))
    for quantization in (transformers.GPTQConfig(4), transformers.BitsAndBytesConfig(load_in_4bit=True)):
        model = fxmem.build_model(config, quantization=quantization, lora=2)
        assert check_step(Step.parse(model, {"input_ids": ids, "labels": ids}, {})) == Verdict()
