"""Logits that leave the model, through the public functions."""

import copy
import io
import json

import pytest
import torch
import torch.nn.functional as F

import fxmem
from benchmarks.meter import true_peak
from fxmem.rewrite.techniques import load_recipe
from fxmem.rewrite.techniques.chunked_loss.technique import DeferredLoss
from tests.rewrite.techniques.chunked_loss.test_heads import Gpt
from tests.rewrite.techniques.chunked_loss.test_row_rules import is_unmade, picked
from tests.truth import without_absent_workspaces

CHUNKED = fxmem.Config(mode="conservative", use_chunked_loss=True)
CLASSES, SHAPE = 600, (8, 96)
LOGITS = CLASSES * SHAPE[0] * SHAPE[1] * 4


def small(device="cpu"):
    model = Gpt(CLASSES)
    model.blocks = torch.nn.Identity()
    return model.to(device)


def tokens(device="cpu"):
    return torch.randint(CLASSES, SHAPE, generator=torch.Generator().manual_seed(0)).to(device)


def likelihood(output, ids):
    return -picked(output["logits"][:, :-1].log_softmax(-1), ids[:, 1:]).mean()


def distil(models, ids, optimizer):
    with torch.no_grad():
        wanted = models[1](ids, ids)["logits"].softmax(-1)
    output = models[0](ids, ids)
    (output["loss"] + F.kl_div(output["logits"].log_softmax(-1), wanted, reduction="batchmean")).backward()
    optimizer.step()
    optimizer.zero_grad()


def test_transform_lets_them_leave_without_knowing_the_loss():
    model, ids = small(), tokens()
    lean = fxmem.transform(model, config=CHUNKED)
    outputs = lean(ids), model(ids)
    torch.testing.assert_close(
        *(torch.autograd.grad(likelihood(o, ids), [*model.parameters()]) for o in outputs)
    )
    assert is_unmade(outputs[0]["logits"])
    assert type(lean.eval()(ids)["logits"]) is torch.Tensor


def test_a_stored_recipe_has_a_version_that_the_first_release_refuses():
    lean, file = fxmem.transform(small().eval(), config=CHUNKED), io.BytesIO()
    data = json.loads(json.dumps(lean.recipe.to_dict()))
    assert (data["version"], data["loss"], load_recipe(data)) == (2, None, lean.recipe)
    torch.save(lean, file)
    for twin in (copy.deepcopy(lean), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        with torch.no_grad():
            assert is_unmade(twin(tokens())["logits"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_distillation_step_holds_neither_models_logits_and_has_its_planned_peak(device, monkeypatch):
    without_absent_workspaces(monkeypatch)
    plans, weights = [], []

    def build(is_lean=True):
        torch.manual_seed(0)
        models, ids = [small(device), small(device).eval()], tokens(device)
        optimizer = torch.optim.SGD(models[0].parameters(), lr=0.1)
        if is_lean:
            handle = fxmem.optimize(models, optimizer, CHUNKED, ids, budget=LOGITS, step=distil).__enter__()
            plans.append((handle, handle.plan))
        weights.append(models[0].state_dict())
        return lambda: distil(models, ids, optimizer)

    peak, eager = true_peak(build, device), build(False)
    eager(), eager()
    handle, plan = plans[0]
    handle.__exit__(None, None, None)
    assert peak < LOGITS and peak == pytest.approx(plan.peak_bytes, rel=0.02)
    assert (DeferredLoss.of(plan.recipe).teachers, DeferredLoss.of(plan.recipe).beside_loss) == (("1",), True)
    torch.testing.assert_close(*weights)


def sorts(output, ids):
    return output["logits"].sort().values[..., -3:].mean()


def test_a_known_loss_that_needs_all_logits_is_planned_with_them():
    with pytest.raises(fxmem.BudgetError, match="they go into `sort`"):
        fxmem.plan(
            small(), tokens(), config=CHUNKED, budget=LOGITS, loss=sorts, target=tokens(), device="cpu"
        )


def test_a_loop_whose_loss_turns_out_to_need_all_logits_is_refused(caplog):
    model, ids = fxmem.wrap(small(), CHUNKED, budget=LOGITS, optimizer="sgd"), tokens()
    with pytest.raises(fxmem.BudgetError):
        sorts(model(ids), ids).backward()
    assert "they go into `sort`" in caplog.text


def test_a_plain_cross_entropy_outside_the_model_keeps_the_exact_plan():
    model, ids = small(), tokens()
    with fxmem.optimize(model, torch.optim.SGD(model.parameters()), CHUNKED, budget=LOGITS // 3) as handle:
        for _ in range(2):
            F.cross_entropy(model(ids)["logits"].flatten(0, 1), ids.flatten()).backward()
            model.zero_grad()
        assert "assumed cross-entropy" in str(handle.plan)


def test_a_teacher_that_a_loop_calls_first_is_deferred_from_the_first_step():
    models = [small(), small().eval()]
    with fxmem.optimize(models, torch.optim.SGD(models[0].parameters()), CHUNKED), torch.no_grad():
        assert is_unmade(models[1](tokens())["logits"])


def test_accumulate_sees_through_the_chunks(caplog):
    model, ids = small(), tokens()
    expected = torch.autograd.grad(likelihood(model(ids), ids), [*model.parameters()])
    fxmem.accumulate(fxmem.transform(model, config=CHUNKED), ids, loss=likelihood, target=ids, micro_batch=5)
    torch.testing.assert_close(tuple(parameter.grad for parameter in model.parameters()), expected)
    assert "All logits" not in caplog.text


@pytest.mark.parametrize("labels", [True, False])
def test_inserted_casts_take_no_more_than_autocast(labels):
    model, ids = small(), tokens()
    example, step = (ids, ids)[: 1 + labels], {"device": "A100-80GB", "optimizer": "sgd"}
    config = fxmem.Config(mode="conservative", use_mixed_precision=True)
    lean = fxmem.transform(model, config=config)
    autocast = fxmem.analyze(model, example, autocast="bf16", **step)
    assert fxmem.analyze(lean, example, **step).peak_bytes <= autocast.peak_bytes
    logits = lean(*example)["logits"]
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(*example)["logits"].float()
    assert logits.dtype is torch.float32 and torch.equal(logits, expected)
