import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem


def gradients(model):
    found = [parameter.grad.clone() for parameter in model.parameters() if parameter.grad is not None]
    model.zero_grad()
    return found


def assert_whole(model, whole_loss, batch, tolerance=1e-10, **keywords):
    """Assert that accumulating gives the loss and the gradients of one backward over the whole batch."""
    whole_loss.backward()
    expected = gradients(model)
    loss = fxmem.accumulate(model, batch, **keywords)
    close = {"rtol": 100 * tolerance, "atol": tolerance}
    torch.testing.assert_close(gradients(model), expected, **close)
    torch.testing.assert_close(loss, whole_loss.detach(), **close)


def tagger():
    return nn.Sequential(nn.Embedding(11, 8), nn.Tanh(), nn.Linear(8, 11)).double()


def labelled(rng, size, length=6):
    """Ids, and labels of which some tokens and whole rows are ignored."""
    ids = torch.randint(11, (size, length))
    labels = ids.masked_fill(torch.rand(size, length) < rng.choice([0, 0.3, 0.7]), -100)
    labels[: rng.randrange(size)] = -100
    labels[-1, -1] = 1
    return ids, labels


def each(output, labels):
    return F.cross_entropy(output.mT, labels, reduction="none")


WEIGHTS = torch.linspace(0.1, 3, 11).double()
LOSSES = {
    "flat": lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten()),
    "classes second": lambda out, y: nn.CrossEntropyLoss(WEIGHTS.to(out), label_smoothing=0.1)(out.mT, y),
    "shifted": lambda out, y: F.cross_entropy(out[:, :-1].mT, y[:, 1:]),
    "padded shift": lambda out, y: F.nll_loss(out.log_softmax(-1).mT, F.pad(y, (0, 1), value=-100)[:, 1:]),
    "labels all kept": lambda out, y: F.cross_entropy(out.mT, y.clamp(min=0)),
    "sum": lambda out, y: F.cross_entropy(out.mT, y, reduction="sum"),
    "two terms": lambda out, y: 3 + F.cross_entropy(out.mT, y) / 2 + 0.1 * out.logsumexp(-1).square().mean(),
    "one less a mean": lambda out, y: 1 - out.softmax(-1)[..., 0].mean(),
    "labels changed": lambda out, y: F.cross_entropy(out.mT, torch.where(y < 0, y, 10 - y)),
    "divided by hand": lambda out, y: each(out, y).sum() / (y != -100).sum(),
    "masked": lambda out, y: (out[..., 0] * (mask := (y[:, :1] >= 0).to(out))).sum() / (mask.sum() + 0.5),
    "count kept above zero": lambda out, y: each(out, y)[:, 1:].sum() / (y[:, 1:] >= 0).sum().clamp(min=1),
    "stacked": lambda out, y: torch.stack(
        [F.cross_entropy(out.mT, y), F.l1_loss(out, out.detach() * 2)]
    ).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_is_the_whole_batchs(name, device):
    rng, model, loss = random.Random(name), tagger().to(device), LOSSES[name]
    for _ in range(12):
        size = rng.randint(2, 11)
        ids, labels = labelled(rng, size)
        step = {"micro_batch": rng.randint(1, size), "loss": loss, "target": labels}
        assert_whole(model, loss(model(ids.to(device)), labels.to(device)), ids, **step)


def test_padding_as_the_ignored_index_and_a_flattened_target():
    model, ids = tagger(), torch.randint(3, (7, 6))

    def loss(output, target):
        return F.cross_entropy(output.flatten(0, 1), target, ignore_index=0)

    assert_whole(model, loss(model(ids), ids.flatten()), ids, micro_batch=3, loss=loss, target=ids.flatten())


def test_ready_micro_batches_of_different_lengths():
    model, loss = tagger(), LOSSES["shifted"]
    ids, labels = labelled(random.Random(1), 5)
    labels[:2, 4:] = -100
    parts = {"batch": [ids[:2, :4], ids[2:]], "target": [labels[:2, :4], labels[2:]]}
    assert_whole(model, loss(model(ids), labels), loss=loss, **parts)


def test_earlier_gradients_stay_and_a_scaler_can_run_backward():
    model, loss = tagger(), LOSSES["two terms"]
    ids, labels = labelled(random.Random(2), 5)
    (1025 * loss(model(ids), labels)).backward()
    expected = gradients(model)
    step, scaler = {"micro_batch": 2, "loss": loss, "target": labels}, torch.amp.GradScaler("cpu", 1024.0)
    plain = fxmem.accumulate(model, ids, **step)
    scaled = fxmem.accumulate(model, ids, backward=lambda loss: scaler.scale(loss).backward(), **step)
    torch.testing.assert_close([*gradients(model), scaled], [*expected, plain])


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("ignored", ["first", "later"])
def test_a_causal_language_model(chunked, ignored, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).to(device)
    ids = torch.randint(50, (5, 8), device=device)
    labels = ids.clone()
    labels[slice(0, 2) if ignored == "first" else slice(2, 4)] = -100
    labels[4, 3:] = -100
    batch = transformers.BatchEncoding({"labels": labels, "input_ids": ids})
    whole = model(**batch).loss
    if chunked:
        model = fxmem.transform(model, config=fxmem.Config(use_chunked_loss=True))
    assert_whole(model, whole, batch, tolerance=1e-6, micro_batch=2)


UNREADABLE = {
    "weights that add up to one": lambda out, y: (each(out, y) / (y >= 0).sum()).sum(),
    "count as a number": lambda out, y: each(out, y).sum() / (y >= 0).sum().item(),
    "mean over a mask": lambda out, y: F.cross_entropy(out.mT, y, reduction="none")[y != -100].mean(),
    "two means": lambda out, y: (
        F.cross_entropy(out.mT, y, reduction="none").mean() / (y >= 0).double().mean()
    ),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_count_that_cannot_be_known_is_refused_until_it_is_given(name):
    model, loss, ids = tagger(), UNREADABLE[name], torch.randint(11, (6, 6))
    labels = ids.clone()
    labels[2, 1:] = labels[4:] = -100
    step = {"micro_batch": 2, "loss": loss, "target": labels}
    with pytest.raises(fxmem.InputError, match="mean_over="):
        fxmem.accumulate(model, ids, **step)
    assert not gradients(model)
    assert_whole(model, loss(model(ids), labels), ids, mean_over=lambda _, y: (y != -100).sum(), **step)


def test_a_sum_over_samples_is_never_taken_for_a_mean():
    model, x = nn.Linear(4, 5).double(), torch.randn(6, 4).double()
    assert_whole(model, model(x).mean(-1).sum(), x, micro_batch=1, loss=lambda out: out.mean(-1).sum())
    step = {"micro_batch": 3, "loss": lambda out: sum(row.square().mean() for row in out)}
    with pytest.raises(fxmem.InputError, match="loop over the samples"):
        fxmem.accumulate(model, x, **step)
    assert_whole(model, step["loss"](model(x)), x, mean_over="nothing", **step)


def test_batch_norm_sees_micro_batches_only_on_request(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device, torch.double)
    x = torch.randn(6, 4, dtype=torch.double, device=device)
    step = {"micro_batch": 4, "loss": F.mse_loss, "target": x}
    assert_whole(model, F.mse_loss(model.eval()(x), x), x, **step)
    with pytest.raises(fxmem.InputError, match=r'module 1 .*\n.*per_micro_batch="batch_norm"'):
        fxmem.accumulate(model.train(), x, **step)
    assert not model[1].num_batches_tracked
    in_parts = F.mse_loss(torch.cat([model(x[:4]), model(x[4:])]), x)
    assert_whole(model, in_parts, x, per_micro_batch="batch_norm", **step)
    in_parts = F.mse_loss(torch.cat([model(x[:4]), model(x[4:])]).softmax(0), x)
    assert_whole(model.append(nn.Softmax(0)), in_parts, x, per_micro_batch="batch_norm", **step)
    in_parts = F.mse_loss(torch.cat([model(x[:4]), model(x[4:])]), x)
    assert_whole(model, in_parts, x, per_micro_batch="anything", **step)


def test_a_model_that_optimize_has_changed(device):
    model, loss = tagger().to(device), LOSSES["flat"]
    ids, labels = (tensor.to(device) for tensor in labelled(random.Random(3), 5))
    whole = loss(model(ids), labels)
    fxmem.optimize(model, torch.optim.SGD(model.parameters()))
    assert_whole(model, whole, ids, micro_batch=2, loss=loss, target=labels)


@pytest.mark.parametrize("build", [lambda: nn.GRU(4, 4), lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0)])
def test_a_sequence_is_not_cut_in_place_of_the_batch(build):
    model, x = build().double(), torch.randn(7, 5, 4).double()

    def loss(output, target):
        return F.mse_loss(output[0] if isinstance(output, tuple) else output, target)

    with pytest.raises(fxmem.InputError, match="batch_dim=1"):
        fxmem.accumulate(model, x, micro_batch=2, loss=loss, target=x)
    assert_whole(model, loss(model(x), x), x, micro_batch=2, loss=loss, target=x, batch_dim=1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "Pass micro_batch="),
        ({"micro_batch": 0}, "whole number"),
        ({"micro_batch": 2}, "one element"),
        ({"micro_batch": 2, "target": torch.ones(4)}, "needs the loss"),
        ({"micro_batch": 2, "loss": torch.mean, "mean_over": "tokens"}, "not known"),
        ({"micro_batch": 2, "loss": torch.mean, "per_micro_batch": True}, '"batch_norm", "anything"'),
        ({"micro_batch": 2, "loss": torch.mean, "backward": id}, "did not run"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(fxmem.InputError, match=message):
        fxmem.accumulate(nn.Linear(4, 4), torch.randn(4, 4), **keywords)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = tagger()

    def forward(self, ids, labels):
        return {"logits": (logits := self.net(ids)), "loss": LOSSES["shifted"](logits, labels)}


def on_one_rank(rank):
    """One of `rank_cases`."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from torch.distributed.fsdp import fully_shard

    model, ids = Tagger(), torch.randint(11, (8, 6))
    labels = ids.masked_fill(torch.rand(8, 6) < 0.4, -100)
    model(ids, labels)["loss"].backward()
    expected, reductions = gradients(model), []
    own = tuple(tensor[:3] if rank else tensor[3:] for tensor in (ids, labels))

    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(model), find_unused_parameters=True)
    ddp.register_comm_hook(None, lambda state, bucket: reductions.append(1) or allreduce_hook(state, bucket))
    fxmem.accumulate(ddp, own, micro_batch=2)
    torch.testing.assert_close(gradients(ddp), expected)
    assert len(reductions) == 1

    def masked(output, labels):
        return each(output, labels)[:, 1:].sum() / ((labels[:, 1:] >= 0).sum() + 3)

    masked(model.net(ids), labels).backward()
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(model.net))
    ddp.zero_grad()
    fxmem.accumulate(ddp, own[0], micro_batch=2, loss=masked, target=own[1])
    torch.testing.assert_close(gradients(ddp), gradients(model))

    fully_shard(model)
    with pytest.raises(fxmem.InputError, match="same number of micro-batches"):
        fxmem.accumulate(model, own, micro_batch=2)
    fxmem.accumulate(model, own, micro_batch=2 if rank else 3)
    torch.testing.assert_close([gradient.full_tensor() for gradient in gradients(model)], expected)


def test_a_refused_tuple_is_judged_anew_as_a_list():
    class Paired(nn.Linear):
        def forward(self, pair):
            return F.cross_entropy(super().forward(pair[0]), pair[1])

    model, pair = Paired(4, 4), [torch.randn(50, 4), torch.randint(4, (50,))]
    with pytest.raises(fxmem.InputError, match="positional arguments"):
        fxmem.accumulate(model, tuple(pair), micro_batch=20)
    torch.testing.assert_close(fxmem.accumulate(model, pair, micro_batch=20), model(pair))
