"""The chunked loss against eager autograd, on one head and whatever code follows it."""

import copy
import logging
import random
import types
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fxmem.devices.cpu.machine import Machine
from fxmem.errors import RewriteError
from fxmem.recipes import Recipe
from fxmem.rewrite import apply
from fxmem.rewrite.techniques.chunked_loss.technique import ChunkedLoss
from tests.truth import assert_exact

CLASSES, WIDTH = 23, 6


def flat(model, logits, labels, **settings):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1), **settings)


class Headed(nn.Module):
    def __init__(self, finish=flat, bias=True, tied=False, classes=CLASSES, width=WIDTH):
        super().__init__()
        self.finish = finish
        self.embed = nn.Embedding(classes, width)
        self.mix = nn.Linear(width, width)
        self.head = nn.Linear(width, classes, bias=bias)
        self.shift = nn.Parameter(torch.randn(1, classes))
        self.gain = nn.Parameter(torch.tensor(1.5))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens, labels=None, **settings):
        logits = self.head(self.mix(self.embed(tokens)))
        return (None if labels is None else self.finish(self, logits, labels, **settings)), logits


def chunked(model, rows=4):
    return apply(model, Recipe(techniques=(ChunkedLoss(("head",), model.embed.num_embeddings, rows),)))


def batch(ignored=-100, shape=(3, 5)):
    tokens, labels = torch.randint(CLASSES - 3, (2, *shape))
    labels[0, 1] = labels[-1, 2] = ignored
    return tokens, labels


def gradients(model, loss, **settings):
    weights = torch.linspace(0.5, 2, loss.numel(), dtype=loss.dtype).view(loss.shape)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.autograd.grad(loss, trained, weights, materialize_grads=True, **settings)


def compare(model, inputs, rows=4, **settings):
    """Assert eager's loss and gradients, in float64, and return the logits that the call gave."""
    model.double()
    expected, _ = model(*inputs, **settings)
    loss, logits = chunked(model, rows)(*inputs, **settings)
    torch.testing.assert_close(
        (loss, gradients(model, loss)), (expected, gradients(model, expected)), equal_nan=True
    )
    return logits


def test_every_setting_of_cross_entropy_gives_eagers_loss_and_gradients():
    rng = random.Random(0)
    for _ in range(120):
        model = Headed(bias=rng.random() < 0.5, tied=rng.random() < 0.3)
        for module in rng.choice([(), (), (model.head,), (model.embed, model.mix)]):
            module.requires_grad_(False)
        settings = {
            "ignore_index": rng.choice([-100, -1, 0, 7]),
            "reduction": rng.choice(["mean", "sum", "none"]),
            "label_smoothing": rng.choice([0.0, 0.1, 1.0]),
            "weight": rng.choice([None, torch.rand(CLASSES, dtype=torch.float64)]),
        }
        if model.head.weight.requires_grad or model.mix.weight.requires_grad:
            assert (
                compare(model, batch(settings["ignore_index"]), rng.choice([1, 4, 15, 99]), **settings)
                is None
            )


@pytest.mark.parametrize(
    "settings", [{}, {"label_smoothing": 0.1}, {"reduction": "sum"}, {"reduction": "none"}]
)
def test_a_batch_with_every_label_ignored_has_zero_gradients(settings):
    tokens, labels = batch()
    assert compare(Headed(), (tokens, labels.fill_(-100)), **settings) is None


def test_dividing_by_a_count_of_no_items_leaves_gradients_zero():
    model = Headed(lambda m, z, y: flat(m, z, y, reduction="sum") / (y != -100).sum())
    tokens, labels = batch()
    assert compare(model, (tokens, labels.fill_(-100))) is None


def scaled_in_place(model, logits, labels):
    logits /= 3
    logits.mul_(2).tanh_()
    return flat(model, logits, labels)


COVERED = {
    "shift": lambda m, z, y: flat(m, z[..., :-1, :].contiguous(), y[:, 1:].contiguous()),
    "reshape": lambda m, z, y: F.cross_entropy(z[:, 1:].reshape(-1, CLASSES), y[:, 1:].flatten()),
    "last": lambda m, z, y: F.cross_entropy(z[:, -1], y[:, -1]),
    "transpose": lambda m, z, y: F.cross_entropy(z.transpose(1, 2), y, reduction="none"),
    "permute, slice": lambda m, z, y: F.cross_entropy(z.permute(1, 2, 0)[1:, :, :2], y.t()[1:, :2]),
    "mask": lambda m, z, y: F.cross_entropy(z[y > 4], y[y > 4]),
    "indices": lambda m, z, y: F.cross_entropy(z[torch.arange(3), torch.tensor([0, 4, 4])], y[:, 0]),
    "padded classes": lambda m, z, y: flat(m, (z + m.shift)[..., :-2].contiguous(), y),
    "soft cap": lambda m, z, y: flat(m, torch.tanh(z / 2.0) * 2.0, y),
    "sigmoid cap": lambda m, z, y: flat(m, 30 * torch.sigmoid((z + 5) / 7.5), y),
    "squashed twice": lambda m, z, y: flat(m, z.tanh().tanh(), y),
    "in place": scaled_in_place,
    "learnt scale and bias": lambda m, z, y: flat(m, (m.shift + z * m.gain).tanh() / m.gain, y),
    "sum of logits": lambda m, z, y: flat(m, z.tanh() + z * 0.5, y),
    "moved nowhere": lambda m, z, y: flat(m, z.to(z.device).to(z.dtype), y),
    "likelihood": lambda m, z, y: F.nll_loss(F.log_softmax(z, dim=-1).flatten(0, 1), y.view(-1)),
    "module": lambda m, z, y: nn.NLLLoss(reduction="sum")(z.log_softmax(2).transpose(1, 2), y),
    "two losses": lambda m, z, y: flat(m, z, y) + flat(m, z * 2, y.flip(0)),
}


@pytest.mark.parametrize("name", COVERED)
def test_what_lies_between_the_head_and_the_loss_is_followed(name):
    assert compare(Headed(COVERED[name]), batch()) is None


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def written_through_a_view(model, logits, labels):
    before = logits * 2
    logits[:, 0].mul_(3)
    return flat(model, logits, labels) + flat(model, before, labels)


def written_under_a_view(model, logits, labels):
    view = logits.view(-1, CLASSES)
    logits *= 3
    return flat(model, view, labels)


def assigned(model, logits, labels):
    logits[1, 2] = -50.0
    return flat(model, logits, labels)


def measured_first(model, logits, labels):
    with torch.no_grad():
        accuracy = (logits.argmax(-1) == labels).double().mean()
    return flat(model, logits, labels) + accuracy


READS_ROWS = {
    "z loss": lambda m, z, y: flat(m, z, y) + z.logsumexp(-1).square().mean(),
    "accuracy": measured_first,
    "soft labels": lambda m, z, y: F.cross_entropy(z.view(-1, CLASSES), m.shift.softmax(1).expand(15, -1)),
    "scaled likelihood": lambda m, z, y: F.nll_loss((z.log_softmax(2) * 2).transpose(1, 2), y),
    "no softmax": lambda m, z, y: F.nll_loss(z.transpose(1, 2), y),
    "rounding": lambda m, z, y: flat(m, z + z.div(0.1, rounding_mode="floor"), y),
    "reciprocal": lambda m, z, y: flat(m, 1 / (z + 20), y),
}


@pytest.mark.parametrize("name", READS_ROWS)
def test_logits_that_other_reductions_read_are_still_returned(name, caplog):
    assert type(compare(Headed(READS_ROWS[name], tied=True), batch())) is torch.Tensor
    assert not caplog.text


NEEDS_LOGITS = {
    "other classes": lambda m, z, y: F.cross_entropy(z, y.new_ones(3, CLASSES)),
    "softmax over rows": lambda m, z, y: F.nll_loss(z.log_softmax(1).transpose(1, 2), y),
    "concatenated": lambda m, z, y: flat(m, torch.cat([z, z]), torch.cat([y, y])),
    "autograd function": lambda m, z, y: F.cross_entropy(Doubled.apply(z.tanh().transpose(1, 2)), y),
    "checkpoint": lambda m, z, y: checkpoint(flat, m, z, y, use_reentrant=False),
    "write to a view": written_through_a_view,
    "write to a base": written_under_a_view,
    "assignment": assigned,
}


@pytest.mark.parametrize("name", NEEDS_LOGITS)
def test_any_other_use_makes_the_logits_and_says_so(name, caplog):
    with caplog.at_level(logging.WARNING, "fxmem"):
        logits = compare(Headed(NEEDS_LOGITS[name], tied=True), batch())
    assert type(logits) is torch.Tensor
    assert "All logits were made" in caplog.text


def test_a_reentrant_checkpoint_around_the_loss_gets_its_gradients():
    model = Headed(lambda m, z, y: checkpoint(flat, m, z, y, use_reentrant=True), tied=True).double()
    reference, inputs = copy.deepcopy(model), batch()
    for each in (chunked(model), reference):
        each(*inputs)[0].backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, reference)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_whole_model_can_be_inside_a_checkpoint(reentrant):
    model = Headed().double()
    reference, inputs = copy.deepcopy(model), batch()
    for each in (chunked(model), reference):
        one = torch.ones((), requires_grad=True)
        checkpoint(lambda x, each=each: each(*inputs)[0] * x, one, use_reentrant=reentrant).backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, reference)))


def test_evaluation_and_calls_without_labels_return_the_same_logits(caplog):
    model, (tokens, labels) = Headed(), batch()
    lean, expected = chunked(model), model(tokens)[1]
    results = [lean(tokens)[1]]
    with torch.no_grad():
        results.append(lean(tokens, labels)[1])
    results.append(lean.eval()(tokens, labels)[1])
    assert all(type(logits) is torch.Tensor and torch.equal(logits, expected) for logits in results)
    torch.testing.assert_close(gradients(model, results[0]), gradients(model, expected), rtol=0, atol=0)
    assert not caplog.text


@dataclass(frozen=True)
class Output:
    loss: torch.Tensor
    logits: torch.Tensor


@pytest.mark.parametrize("kind", [dict, Output, types.SimpleNamespace])
def test_logits_that_were_never_made_are_none_in_any_output(kind):
    model = Headed(lambda m, z, y: [kind(loss=flat(m, z, y), logits=z)])
    (output,), _ = chunked(model)(*batch())
    assert (output if kind is dict else vars(output))["logits"] is None


def test_logits_that_a_hook_keeps_outlive_the_weights():
    model, inputs, kept = Headed(), batch(), []
    model.head.register_forward_hook(lambda module, args, output: kept.append(output))
    model(*inputs)
    chunked(model)(*inputs)
    nn.init.zeros_(model.head.weight)
    assert torch.equal(kept[1], kept[0])


def test_hooks_that_change_the_head_fire_once_and_keep_the_saving():
    model, calls = Headed(), []
    model.head.register_forward_pre_hook(lambda module, args: args[0] * 2)
    model.head.register_forward_hook(lambda module, args, output: calls.append(output.shape) or output / 3)
    assert compare(model, batch()) is None
    assert calls == [(3, 5, CLASSES)] * 2


def test_a_backward_hook_on_the_head_sees_the_logits_gradient():
    model, seen = Headed(), []
    model.head.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    assert compare(model, batch()) is not None
    assert torch.equal(*seen)


def test_a_hook_on_the_logits_gradient_acts_before_the_loss_and_is_an_error_after_it():
    def before(model, logits, labels):
        logits.register_hook(torch.neg)
        return flat(model, logits, labels)

    def after(model, logits, labels):
        loss = flat(model, logits, labels)
        logits.register_hook(torch.neg)
        return loss

    assert compare(Headed(before), batch()) is not None
    with pytest.raises(RewriteError, match="register_hook"):
        chunked(Headed(after))(*batch())


def test_a_parametrized_head_is_chunked():
    model = Headed()
    nn.utils.parametrizations.weight_norm(model.head)
    assert compare(model, batch()) is None


def test_overwriting_the_heads_input_before_the_loss_is_an_error():
    model = Headed()
    model.head.register_forward_hook(lambda module, args, output: (args[0].mul_(2), output)[1])
    with pytest.raises(RewriteError, match="overwritten"):
        chunked(model)(*batch())


@pytest.mark.parametrize("label", [CLASSES, -2])
def test_a_label_out_of_range_is_an_error(label):
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        chunked(Headed())(*batch(label))


def test_a_bad_view_raises_what_it_does_in_eager_mode():
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        chunked(Headed(lambda m, z, y: flat(m, z[:, 1:], y[:, 1:].contiguous())))(*batch())


def test_backward_can_run_twice():
    model, inputs = Headed(COVERED["soft cap"], tied=True).double(), batch()
    loss, expected = chunked(model)(*inputs)[0], gradients(model, model(*inputs)[0])
    for _ in range(2):
        torch.testing.assert_close(gradients(model, loss, retain_graph=True), expected)


@pytest.mark.parametrize("name", ["learnt scale and bias", "transpose", "sum of logits"])
def test_double_backward_is_eagers(name):
    model, inputs = Headed(COVERED[name], tied=True).double(), batch()

    def second(loss):
        return gradients(model, sum(g.square().sum() for g in gradients(model, loss, create_graph=True)))

    torch.testing.assert_close(second(chunked(model)(*inputs)[0]), second(model(*inputs)[0]))


def test_function_transforms_get_the_plain_loss():
    model, inputs = Headed(), batch()
    lean, weights = chunked(model), dict(model.named_parameters())
    found, expected = (
        torch.func.grad(lambda w, each=each: torch.func.functional_call(each, w, inputs)[0])(weights)
        for each in (lean, model)
    )
    torch.testing.assert_close(found, expected)


def test_a_scalar_loss_costs_no_extra_flops():
    model, inputs, counts = Headed(), batch(), []
    for each in (model, chunked(model)):
        with FlopCounterMode(display=False) as counter:
            (each(*inputs)[0] / 4).backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


def upcast(model, logits, labels):
    return flat(model, logits.float(), labels)


def errors(model, exact, inputs, autocast, scale=1.0):
    """Return the loss, and how far the head's and the body's gradients are from the exact ones."""
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        loss, _ = model(*inputs)
    found = torch.autograd.grad(loss * scale, [model.head.weight, model.mix.weight])
    assert all(g.dtype == model.head.weight.dtype for g in found)
    return loss, torch.stack(
        [(g.double() / scale - e).norm() / e.norm() for g, e in zip(found, exact, strict=True)]
    )


@pytest.mark.parametrize("finish", [flat, upcast, COVERED["soft cap"]])
@pytest.mark.parametrize("weights, autocast", [(torch.float32, torch.bfloat16), (torch.bfloat16, None)])
def test_many_16_bit_chunks_are_as_accurate_as_one_product(finish, weights, autocast):
    model, inputs = Headed(finish, width=16).to(weights), batch(shape=(8, 128))
    precise = copy.deepcopy(model).double()
    exact = torch.autograd.grad(precise(*inputs)[0], [precise.head.weight, precise.mix.weight])
    (expected, eager), (loss, ours) = (errors(m, exact, inputs, autocast) for m in (model, chunked(model, 8)))
    assert loss.dtype == expected.dtype
    assert abs(loss - precise(*inputs)[0]) <= torch.finfo(torch.bfloat16).eps * loss
    assert (ours <= 1.5 * eager).all()  # each chunk's product is rounded once more than eager's


def test_the_loss_scale_keeps_float16_gradients_from_underflowing():
    model, inputs = Headed(lambda m, z, y: upcast(m, z, y) * 1e-3, classes=2000), batch(shape=(4, 64))
    exact = torch.autograd.grad(model(*inputs)[0], [model.head.weight, model.mix.weight])
    (_, eager), (_, ours) = (
        errors(m, exact, inputs, torch.float16, 2.0**20) for m in (model, chunked(model, 32))
    )
    assert (ours <= 1.5 * eager).all()


@pytest.mark.parametrize(
    "finish, tied, step",
    [
        (flat, False, {}),
        (flat, True, {"accumulation": 2}),
        (COVERED["learnt scale and bias"], False, {}),
        (COVERED["mask"], False, {}),
        (lambda m, z, y: flat(m, z, y, reduction="none", label_smoothing=0.1).mean(), True, {}),
        (upcast, True, {"autocast": "bf16"}),
        (upcast, False, {"dtype": "bf16"}),
        (READS_ROWS["z loss"], False, {}),
    ],
)
def test_analyze_predicts_the_peak_to_the_byte(finish, tied, step):
    model = chunked(Headed(finish, tied=tied, classes=CLASSES if finish is COVERED["mask"] else 700), 96)
    report = assert_exact(model, batch(shape=(4, 64)), loss=lambda output: output[0], optimizer="sgd", **step)
    reduced = "bf16" in step.values() and torch.bfloat16 in Machine.current().onednn
    assert ["oneDNN's cost model" in warning for warning in report.warnings] == [True] * reduced
