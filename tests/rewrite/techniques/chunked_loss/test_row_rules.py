"""Hand-written losses on logits that have left the model, against eager autograd."""

import copy
import io
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, kl_divergence
from torch.utils.checkpoint import checkpoint

from fxmem.errors import RewriteError
from fxmem.recipes import Recipe
from fxmem.rewrite import apply
from fxmem.rewrite.techniques.chunked_loss.lazy_logits import DeferredLogits
from fxmem.rewrite.techniques.chunked_loss.technique import DeferredLoss
from tests.rewrite.techniques.chunked_loss.test_lazy_logits import CLASSES, Doubled, Headed, batch, gradients


def leaving(model, rows=6, **settings):
    return apply(model, Recipe(techniques=(DeferredLoss(("head",), CLASSES, rows, ("",), **settings),)))


@pytest.fixture(scope="module")
def pairs():
    """A student and a teacher, plain and rewritten."""
    plain = Headed(tied=True).double(), Headed(width=9).double().eval()
    return plain, tuple(map(leaving, plain))


def picked(logp, y):
    return logp.gather(-1, y.unsqueeze(-1)).squeeze(-1)


def dpo(z, t, y):
    def score(logits, y):
        return (picked(logits[:, :-1].float().log_softmax(-1), y[:, 1:]) * (y[:, 1:] > 3)).sum(-1)

    (chosen, rejected), (first, second) = (
        map(score, z.chunk(2), y.chunk(2)),
        map(score, t.split(2), y.split(2)),
    )
    return -F.logsigmoid(0.1 * (chosen - rejected - first + second))


def generalized_jsd(z, t, y, beta=0.3):
    ours, theirs = F.log_softmax(z / 2, dim=-1), F.log_softmax(t / 2, dim=-1)
    weight = torch.tensor(beta, dtype=ours.dtype)
    mixture = torch.logsumexp(torch.stack([ours + torch.log(1 - weight), theirs + torch.log(weight)]), dim=0)
    each = (F.kl_div(mixture, other, reduction="none", log_target=True) for other in (theirs, ours))
    return (beta * next(each) + (1 - beta) * next(each))[y > 3].sum() / (y > 3).sum()


def plain_jsd(z, t, y):
    p, q = z.softmax(-1), t.softmax(-1)
    mixture = (0.5 * (p + q)).log()
    return F.kl_div(mixture, p, reduction="batchmean") + F.kl_div(mixture, q, reduction="sum")


def masked_kl(z, t, y):
    products = F.softmax(t, dim=-1, dtype=torch.float64) * F.log_softmax(z, dim=-1, dtype=torch.float64)
    return -torch.sum(torch.masked_fill(products, torch.isinf(z), 0), dim=-1).view(-1) * (y > 3).view(-1)


def in_place(z, t, y):
    z = (z * 1)[:, :-1]
    z.div_(0.7)
    z -= z.detach().amax(-1, keepdim=True)
    z.masked_fill_(torch.arange(CLASSES) > 21, -math.inf)
    z[..., [20, 21]] = -math.inf
    return picked(z.log_softmax(-1), y[:, 1:]).masked_fill_(y[:, 1:] < 3, 0)


def smoothed(z, t, y):
    target = torch.full_like(z, 0.1 / CLASSES).scatter_(-1, y.unsqueeze(-1), 0.9)
    return -(target * z.log_softmax(-1)).sum(-1) - z.log_softmax(-1).mean(-1)


def top(z, t, y):
    values, indices = t.topk(4)
    return F.kl_div(z.log_softmax(-1).gather(-1, indices), values.softmax(-1), reduction="batchmean")


def metrics(z, t, y):
    with torch.no_grad():
        entropy = -(z.softmax(-1) * z.log_softmax(-1)).sum(-1)
    others = (z.argmax(-1) == t.argmax(dim=2)).sum() + z.data.max(2)[1] + z.detach().abs().max()
    return z.max(-1).values + entropy + others + torch.isfinite(z).all() + z.std(-1) + z.norm(dim=-1)


def centred(z, t, y):
    """DINO moves its centre between the teacher's softmax and the loss."""
    centre, rows = torch.linspace(0, 1, CLASSES), torch.tensor([0, 2])
    wanted = (t - centre).softmax(-1)[rows]
    centre.data.mul_(3), rows.add_(1)
    return (wanted * z[:2].log_softmax(-1)).sum(-1)


ROW_WISE = {
    "operands that are written to later": centred,
    "a narrow divisor": lambda z, t, y: (z / torch.tensor(0.7, dtype=torch.bfloat16)).logsumexp(-1),
    "dpo": dpo,
    "gather minus logsumexp": lambda z, t, y: picked(z, y) - torch.stack([torch.logsumexp(r, -1) for r in z]),
    "index of fewer rows": lambda z, t, y: torch.gather(z.log_softmax(2), dim=2, index=y[:, 1:, None]),
    "take": lambda z, t, y: torch.take_along_dim(z.log_softmax(-1), y[..., None], dim=-1),
    "rows and labels": lambda z, t, y: z.flatten(0, 1).log_softmax(1)[torch.arange(20), y.view(-1) - 5],
    "one class": lambda z, t, y: z.softmax(-1)[..., 3] + z[:, :, -1],
    "entropy": lambda z, t, y: -(F.softmax(z, -1) * F.log_softmax(z, -1)).sum(-1),
    "entropy by logsumexp": lambda z, t, y: z.logsumexp(-1) - torch.sum(z.softmax(-1) * z, axis=-1),
    "entropy by exp": lambda z, t, y: -((p := z - z.logsumexp(-1, keepdim=True)).exp() * p).sum(-1).mean(),
    "entropy by log": lambda z, t, y: -((p := z.softmax(-1)) * torch.log(p + 1e-9)).sum(dim=(1, 2)),
    "entr": lambda z, t, y: torch.special.entr(nn.Softmax(-1)(z)).sum(-1),
    "einsum": lambda z, t, y: torch.einsum("btv,btv->bt", z.softmax(-1), z.log_softmax(-1)),
    "categorical": lambda z, t, y: (d := Categorical(logits=z)).entropy() + d.log_prob(y),
    "kl": lambda z, t, y: nn.KLDivLoss(reduction="batchmean")(F.log_softmax(z / 2, -1), F.softmax(t / 2, -1)),
    "reverse kl": lambda z, t, y: (z.softmax(-1) * (z.log_softmax(-1) - t.log_softmax(-1))).sum(-1),
    "categorical kl": lambda z, t, y: kl_divergence(Categorical(logits=t), Categorical(logits=z)),
    "masked kl": masked_kl,
    "generalized jsd": generalized_jsd,
    "plain jsd": plain_jsd,
    "a stack's other uses": lambda z, t, y: torch.stack([z, t, -z], 1).softmax(-1).amax(-1),
    "fewer classes": lambda z, t, y: (z.log_softmax(-1)[..., :9] * t.narrow(-1, 2, 9).softmax(-1)).mean(),
    "top": top,
    "soft labels": lambda z, t, y: F.cross_entropy(z.transpose(1, 2), t.softmax(-1).mT),
    "mse": lambda z, t, y: F.mse_loss(z, t) + F.smooth_l1_loss(z, t, beta=0.5) + ((z - t) ** 2).mean(),
    "smoothed": smoothed,
    "capped, with a z-loss": lambda z, t, y: (
        F.cross_entropy((z := 3 * torch.tanh(z / 3)).flatten(0, 1), y.view(-1), label_smoothing=0.1)
        + z.logsumexp(-1).pow(2).mean()
    ),
    "clamped": lambda z, t, y: F.cross_entropy(
        z.clamp(-1, 1).transpose(1, 2), y, torch.linspace(1, 2, CLASSES).double(), ignore_index=int(y[0, 0])
    ),
    "temperature for each row": lambda z, t, y: (z / (1 + y[..., None]) + y[:, :1, None]).logsumexp(-1),
    "where": lambda z, t, y: torch.where((z > 0) & (t < 1), z, 0.1 * z).sum(-1) + ((z > 0) * 0.5).sum(-1),
    "no rows": lambda z, t, y: (z.softmax(-1) * t)[y < 0].sum(),
    "in place": in_place,
    "metrics": metrics,
}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def written_under_a_view(z, t, y):
    view = z[:, 1:]
    z /= 3
    return view.logsumexp(-1)


def written_after_a_mixture(z, t, y):
    mixture = z + t
    z[0] = 0
    return mixture.logsumexp(-1) + (z * t).sum(-1)


def written_through_a_class(z, t, y):
    z[..., 7].fill_(-9)
    z[:, :, 2] -= 3
    return z.logsumexp(-1)


NEEDS_LOGITS = {
    "write to one class": written_through_a_class,
    "a list of rows": lambda z, t, y: z[[0, 1], :, 3],
    "sort": lambda z, t, y: (z.softmax(-1).sort().values - t.softmax(-1).sort().values).abs().sum(),
    "over rows": lambda z, t, y: z.softmax(-1).mean(0).square().sum() + z.softmax(1).amax(-1).sum(),
    "function": lambda z, t, y: Doubled.apply(z.softmax(-1) * t).logsumexp(-1),
    "function that returns a view": lambda z, t, y: Reversed.apply(z).logsumexp(-1),
    "checkpoint": lambda z, t, y: checkpoint(plain_jsd, z, t, y, use_reentrant=False),
    "write to a base": written_under_a_view,
    "assignment": written_after_a_mixture,
    "dropout": lambda z, t, y: F.dropout(z, 0.5).logsumexp(-1),
}


def run(models, loss, context=torch.no_grad):
    torch.manual_seed(0)
    tokens, labels = batch(0, (4, 5))
    with context():
        theirs = models[1](tokens)[1]
    ours = models[0](tokens)[1]
    return loss(ours, theirs, labels), ours, theirs


def is_unmade(logits):
    return type(logits) is DeferredLogits and logits.holder[0].real is None


def compare(pairs, loss, **settings):
    (expected, *_), (found, *logits) = (run(models, loss, **settings) for models in pairs)
    assert type(found) is torch.Tensor
    student = pairs[0][0]
    torch.testing.assert_close((found, gradients(student, found)), (expected, gradients(student, expected)))
    return list(map(is_unmade, logits))


@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_losses_make_no_logits(pairs, name):
    assert compare(pairs, ROW_WISE[name]) == [True, True]


@pytest.mark.parametrize("name", NEEDS_LOGITS)
def test_anything_else_gets_real_logits_and_a_warning(pairs, name, caplog):
    assert not compare((pairs[0], tuple(map(leaving, pairs[0]))), NEEDS_LOGITS[name])[0]
    assert "All logits were made" in caplog.text


def test_a_write_that_cannot_reach_the_logits_is_refused(pairs):
    with pytest.raises(RewriteError, match="One class of a view"):
        run(pairs[1], lambda z, t, y: (z[:, 1:][..., 7].zero_(), z.logsumexp(-1)))


@pytest.mark.parametrize("context", [torch.inference_mode, torch.enable_grad])
def test_the_teacher_may_run_in_any_mode(pairs, context):
    assert compare(pairs, ROW_WISE["kl"], context=context) == [True, True]


def test_a_teacher_with_real_logits_leaves_the_students_deferred(pairs):
    assert compare((pairs[0], (pairs[1][0], pairs[0][1])), generalized_jsd) == [True, False]


def test_random_expressions_in_random_layouts(pairs):
    unary = [torch.tanh, torch.neg, torch.sigmoid, torch.Tensor.detach, torch.Tensor.contiguous, torch.abs]
    binary = [torch.add, torch.sub, torch.mul, torch.maximum, torch.logaddexp]
    for seed in range(25):

        def loss(z, t, y, seed=seed):
            rng, axis, values = random.Random(seed), 2, [z, t]
            for _ in range(6):
                first, second, kind = rng.choice(values), rng.choice(values), rng.randrange(6)
                if kind == 0:
                    order = rng.sample(range(3), 3)
                    axis, values = order.index(axis), [each.permute(order) for each in values]
                elif kind == 1:
                    shape = [rng.choice([1, size]) for size in first.shape][rng.randrange(3) :]
                    values.append(rng.choice(binary)(torch.randn(shape).double(), first))
                elif kind == 2:
                    values.append(rng.choice([torch.softmax, torch.log_softmax])(first, axis))
                else:
                    values.append(
                        rng.choice(unary)(first) if kind == 3 else rng.choice(binary)(first, second)
                    )
            reduce = rng.choice([torch.sum, torch.mean, torch.logsumexp])
            result = Doubled.apply(values[-1] * values[0]) if seed % 3 == 0 else values[-1] * values[0]
            return reduce(result, rng.choice([axis, (axis, axis - 1)]), rng.random() < 0.5)

        assert compare(pairs, loss)[0] == bool(seed % 3), seed


def test_a_learnt_temperature_and_double_backward(pairs):
    student = pairs[0][0]

    def second(models):
        loss = run(models, lambda z, t, y: plain_jsd(z / student.gain + student.shift, t, y))[0]
        first = gradients(student, loss, retain_graph=True)
        return first, gradients(
            student, sum(g.square().sum() for g in gradients(student, loss, create_graph=True))
        )

    torch.testing.assert_close(*map(second, pairs))


def test_logits_that_have_left_outlast_the_weights():
    model, (tokens, _) = Headed(), batch()
    expected, logits = model(tokens)[1], leaving(model)(tokens)[1]
    model.head.weight.data.zero_()
    assert torch.equal(logits.argmax(-1), expected.argmax(-1)) and is_unmade(logits)
    file = io.BytesIO()
    torch.save(logits, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), expected)


def test_backward_for_the_logits_themselves_is_refused(pairs):
    loss, logits, _ = run(pairs[1], ROW_WISE["kl"])
    with pytest.raises(RewriteError, match="retain_grad"):
        loss.backward(inputs=[logits])


def test_a_large_operand_that_is_overwritten_before_the_reduction_is_an_error(pairs):
    scale = torch.ones(4, 5, CLASSES)
    scaled = run(pairs[1], lambda z, t, y: z * scale)[0]
    scale.zero_()
    with pytest.raises(RewriteError, match="overwritten"):
        scaled.sum(-1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_logits_do_not_leave_a_checkpoint_deferred(reentrant):
    model = Headed().double()
    reference, (tokens, _) = copy.deepcopy(model), batch()
    for each in (leaving(model), reference):
        one = torch.ones((), requires_grad=True)
        logits = checkpoint(lambda x, each=each: each(tokens)[1] * x, one, use_reentrant=reentrant)
        logits.logsumexp(-1).sum().backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, reference)))


@pytest.mark.parametrize("name", ["generalized jsd", "entropy by exp", "mse"])
def test_16_bit_chunks_are_as_accurate_as_eager_mode(name):
    """One model's rounding errors can be half or twice another order's, so those of 20 are added up."""
    errors = torch.zeros(2, dtype=torch.float64)
    for seed in range(20):
        torch.manual_seed(seed)
        plain = Headed(tied=True), Headed(width=9).eval()
        wide = tuple(copy.deepcopy(model).double() for model in plain)
        exact = gradients(wide[0], run(wide, ROW_WISE[name])[0])
        with torch.autocast("cpu", torch.bfloat16):
            losses = [run(models, ROW_WISE[name])[0] for models in (plain, tuple(map(leaving, plain)))]
        assert losses[0].dtype == losses[1].dtype
        for place, loss in enumerate(losses):
            found = zip(gradients(plain[0], loss), exact, strict=True)
            errors[place] += sum((g - e).square().sum() for g, e in found).sqrt()
    eager, ours = errors
    assert ours <= 1.25 * eager
