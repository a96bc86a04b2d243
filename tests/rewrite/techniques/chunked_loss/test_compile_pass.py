"""The chunked loss under torch.compile."""

import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from benchmarks.meter import true_peak
from fxmem.recipes import Recipe
from fxmem.rewrite import apply
from fxmem.rewrite.techniques.chunked_loss.technique import ChunkedLoss
from tests.rewrite import architectures
from tests.rewrite.engine_models import CLASSES, Model, Steady, gradients, logged, rewritten, tokens


def compiled(model, backend="aot_eager", fullgraph=True):
    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=fullgraph)


def chunked(model, head="head"):
    return apply(model, Recipe(techniques=(ChunkedLoss((head,), CLASSES, 8),)))


def outcome(model, rewrite=chunked, prepare=compiled, batches=None):
    """Assert the plain model's loss and gradients; return whether logits came back, and the warnings."""
    plain, lean = copy.deepcopy(model), rewrite(model)
    subject = prepare(lean)
    with logged() as warnings:
        for batch in batches or [tokens()]:
            (loss, logits), (expected, _) = subject(batch), plain(batch)
            (3 * (loss + expected)).backward()
            torch.testing.assert_close((loss, gradients(lean)), (expected, gradients(plain)))
    return logits is not None, warnings


def ending_with(finish):
    return type("Ending", (Model,), {"finish": finish})(depth=0)


def capped(self, logits, labels):
    logits = 5 * torch.tanh(logits.float() / 5)
    logits /= 2
    return F.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=0.1), logits


def per_row(self, logits, labels):
    rows = F.log_softmax(logits.view(-1, logits.size(-1)) * self.norm.weight[0], dim=-1)
    return F.nll_loss(rows, labels.flatten(), None, None, 7, None, "none").square().mean(), logits


def overwritten_operand(self, logits, labels):
    shift = torch.linspace(0, 1, CLASSES)
    logits = logits + shift
    shift.zero_()
    return Model.finish(self, logits, labels)


@pytest.mark.parametrize("finish", [capped, per_row, overwritten_operand])
def test_what_lies_between_the_head_and_the_loss_is_chunked_too(finish):
    assert outcome(ending_with(finish)) == (False, [])


def z_loss(self, logits, labels):
    return Model.finish(self, logits, labels)[0] + logits.logsumexp(-1).mean(), logits


def written_through_a_view(self, logits, labels):
    logits[:, 0].mul_(2)
    return Model.finish(self, logits, labels)


def kept(self, logits, labels):
    self.last = logits
    return Model.finish(self, logits, labels)


@pytest.mark.parametrize(
    ("finish", "reason"), [(z_loss, "`logsumexp`"), (written_through_a_view, "`mul_`"), (kept, "keeps them")]
)
def test_logits_that_are_needed_are_made_with_a_warning(finish, reason):
    _, (warning,) = outcome(ending_with(finish))
    assert reason in warning


@pytest.mark.slow
def test_tied_weights_and_sizes_that_vary():
    batches = [tokens(), tokens(5, 7), tokens(3, 11)]
    assert outcome(Model(depth=0, tied=True), batches=batches) == (False, [])


def broken(self, logits, labels):
    torch._dynamo.graph_break()
    return Model.finish(self, logits, labels)


class OwnProduct(Model):
    def forward(self, tokens):
        hidden = self.norm(self.embed(tokens))
        torch._dynamo.graph_break()
        return self.finish(hidden @ self.embed.weight.T, tokens)


@pytest.mark.parametrize(
    ("build", "head"), [(lambda: ending_with(broken), "head"), (lambda: OwnProduct(depth=0), "")]
)
@pytest.mark.slow(after=1)
def test_a_model_with_a_graph_break_of_its_own_stays_chunked(build, head):
    found = outcome(build(), lambda model: chunked(model, head), lambda m: compiled(m, fullgraph=False))
    assert found == (False, [])


@pytest.mark.parametrize(("part", "fullgraph"), [("norm", True), ("head", False), ("head", True)])
def test_parts_can_be_compiled(part, fullgraph):
    if part == "norm" and torch.__version__ < "2.14":
        pytest.skip("this torch compiles none of its own layers alone")

    def prepare(model):
        torch.compiler.reset()
        getattr(model, part).compile(backend="aot_eager", fullgraph=fullgraph)
        return model

    has_logits, warnings = outcome(Model(depth=0), prepare=prepare)
    assert has_logits == bool(warnings) == (part == "head" and fullgraph)


@pytest.mark.slow
def test_the_savings_of_the_loss_and_of_regions_are_kept():
    def peak(rewrite):
        def build():
            return lambda: model(batch)[0].backward()

        model, batch = compiled(rewrite(Model(Steady))), tokens(16, 64)
        build()()
        return true_peak(build)

    peaks = [peak(rewrite) for rewrite in (lambda model: model, chunked, rewritten)]
    assert peaks[1] < peaks[0] - 2 * 16 * 63 * CLASSES * 4
    assert peaks[2] < 0.7 * peaks[1]


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler on the CPU")
def test_inductor():
    model = Model(lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), depth=1)
    assert outcome(model, rewritten, lambda lean: compiled(lean, "inductor")) == (False, [])


@pytest.mark.slow
def test_a_hugging_face_model_is_one_graph_with_regions_and_no_logits():
    pytest.importorskip("transformers")
    # Compiled, it makes a mask for any batch. The blocks' graphs hold if the example had one too.
    model, inputs = architectures.llama()[0], architectures.tokens(padded=True)
    del model.model.layers[2]
    plain = copy.deepcopy(model)
    lean = fxmem.transform(model, inputs, budget="min", config=fxmem.Config(use_chunked_loss=True))
    assert lean.recipe.regions and ChunkedLoss.of(lean.recipe)
    with logged() as warnings:
        output = compiled(lean)(**inputs)
    (output.loss + plain(**inputs).loss).backward()
    torch.testing.assert_close(gradients(lean), gradients(plain))
    assert output.logits is None and not warnings
