import copy
import gc
import inspect
import io
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxmem
from benchmarks.meter import true_peak
from fxmem.devices.catalogue import resolve_device
from fxmem.rewrite.techniques.mixed_precision import Casts
from fxmem.training import example_inputs
from fxmem.training.replan import Coverage, is_within
from fxmem.training.scope import arranging
from tests.training.loops import IN_BACKWARD, adamw, batch, holding_step, mlp, turn
from tests.truth import SCALARS

AGGRESSIVE = fxmem.Config(mode="aggressive")
BF16 = fxmem.Config(use_mixed_precision=True)


def attributes(model):
    return [dict(vars(module)) for module in model.modules()]


def plan_of(model):
    return fxmem.handle_of(model).plan


def assert_same_gradients(model, plain, loss_of):
    for subject in (model, plain):
        subject.zero_grad()
        torch.manual_seed(2)
        loss_of(subject).backward()
    torch.testing.assert_close(*([p.grad for p in subject.parameters()] for subject in (model, plain)))
    model.zero_grad()


@pytest.fixture
def plannings(monkeypatch):
    """The shapes of each batch that is planned for or proven."""
    seen, arrange = [], arranging.arrange

    def noting(step, *rest):
        seen.append(example_inputs.shapes_of(step.example_input))
        return arrange(step, *rest)

    monkeypatch.setattr(arranging, "arrange", noting)
    return seen


def test_the_true_peak_is_the_planned_one_while_wrapped_and_eagers_after_detach():
    plans = []

    def peak(finish):
        def build():
            model, (inputs, target) = mlp(32), batch(1024, 32)
            optimizer = adamw(model)
            fxmem.wrap(model, AGGRESSIVE)(inputs)
            plans.append(plan_of(model))
            finish(model)
            return holding_step(model, optimizer, inputs, target, {})

        return true_peak(build)

    assert abs(peak(lambda model: None) - plans[0].peak_bytes) <= SCALARS
    assert abs(peak(fxmem.detach) - plans[0].baseline_peak_bytes) <= SCALARS
    assert plans[0].peak_bytes < 0.9 * plans[0].baseline_peak_bytes


def test_wrapping_twice_replaces_and_one_detach_leaves_the_model_as_it_was():
    model, inputs = mlp(), batch(512)[0]
    model.forward = lambda x, own=model.forward: own(x)
    before, signature = attributes(model), inspect.signature(model.forward)
    assert fxmem.wrap(model, BF16) is model and plan_of(model) is None
    assert fxmem.wrap(model, AGGRESSIVE, inputs) is model
    plan = plan_of(model)
    assert plan.peak_bytes < plan.baseline_peak_bytes and Casts.of(plan.recipe) is None
    with pytest.raises(fxmem.BudgetError):
        fxmem.wrap(model, None, inputs[:1], budget="1%")
    assert plan_of(model) is plan and "wrap(Sequential)" in repr(fxmem.handle_of(model))
    assert type(model) is nn.Sequential and inspect.signature(model.forward) == signature
    assert fxmem.detach(model) is model and attributes(model) == before
    assert fxmem.detach(model) is model and attributes(model) == before


def test_blocks_and_wraps_may_end_in_any_order():
    model, inputs = mlp(), batch()[0]
    before = attributes(model)

    def has_casts():
        with torch.no_grad():
            return not torch.equal(model(inputs), copy.deepcopy(model)(inputs))

    fxmem.wrap(model, BF16)
    with fxmem.optimize(model):
        assert not has_casts()
    assert has_casts()
    with fxmem.optimize(model):
        fxmem.detach(model)
    assert attributes(model) == before
    with fxmem.optimize(model):
        fxmem.wrap(model, BF16)
    assert has_casts() and attributes(fxmem.detach(model)) == before


def test_copies_and_files_are_plain_and_a_dropped_model_is_freed_at_once():
    model, inputs, file = mlp(), batch(512)[0], io.BytesIO()
    expected = fxmem.wrap(model, AGGRESSIVE)(inputs).detach()
    torch.save(model, file)
    assert plan_of(model).regions and b"fxmem" not in file.getvalue()
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    twins.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert not any(
        key == "forward" or "fxmem" in key for twin in twins for own in attributes(twin) for key in own
    )
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model[0][0].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()
    assert all(torch.equal(twin(inputs), expected) for twin in twins)


def test_growing_lengths_keep_the_budget_and_are_planned_for_a_few_times(plannings):
    model = mlp()
    optimizer = adamw(model)
    fxmem.wrap(model, budget="130%", optimizer=optimizer)
    for rows in range(256, 388, 12):
        turn(model, optimizer, *batch(rows))
    assert [shapes[0][0] for shapes in plannings] == [256, 268, 400, 268]
    inputs, target = batch(400)
    measured = fxmem.measure(model, inputs, optimizer=optimizer, loss=F.cross_entropy, target=target)
    assert plan_of(model).regions and measured.peak_bytes <= plan_of(model).budget_bytes


def test_with_no_budget_a_larger_batch_or_a_thawed_layer_is_planned_for_too(plannings):
    model = fxmem.wrap(mlp(128, 2), AGGRESSIVE)
    model[0].requires_grad_(False)
    for rows in (2, 1, 2, 800, *range(801, 1200, 40), 3):
        model(batch(rows, 128)[0])
    frozen = plan_of(model)
    assert plannings == [((2, 128),), ((800, 128),)]
    model.requires_grad_()(batch(800, 128)[0])
    assert len(plannings) == 3 and plan_of(model).baseline_peak_bytes > frozen.baseline_peak_bytes


@pytest.mark.parametrize("seed", range(20))
def test_any_run_of_lengths_is_covered_after_few_attempts(seed):
    draw, coverage, attempts = random.Random(seed), Coverage(has_limit=True), 0
    most = draw.randint(50, 4000)
    lengths = [draw.randint(8, most) for _ in range(500)]
    for length in sorted(lengths) if seed % 2 else lengths:
        shapes = roomy = ((4, length), (4, length), ())
        if not coverage.holds_for(shapes):
            for ahead in coverage.ahead_of(shapes):
                attempts += 1
                if ahead[0][1] <= most:
                    roomy = ahead
                    break
                coverage.refuse(ahead)
            attempts += 1
            coverage.add(shapes, roomy, same_plan=False)
        assert is_within(shapes, roomy) and coverage.holds_for(shapes)
    assert attempts <= 5 * most.bit_length() and not coverage.holds_for(((4, most + 1),))


def test_a_graph_outlives_a_new_plan_and_detach(device):
    plain = nn.Sequential(*mlp(16, 2), nn.Dropout()).to(device)
    model, small, large = fxmem.wrap(copy.deepcopy(plain), AGGRESSIVE), batch(100)[0], batch(8192)[0]
    small, large = small.to(device), large.to(device)

    def loss_of(subject):
        loss = subject(small).square().mean() + subject(large).square().mean()
        return fxmem.detach(subject) and loss

    assert_same_gradients(model, plain, loss_of)


@pytest.mark.gpus(2)
def test_a_wrapped_model_that_moves_is_planned_for_each_device_that_it_trains_on():
    plain = mlp()
    model = fxmem.wrap(copy.deepcopy(plain), AGGRESSIVE)
    for device in ("cpu", "cuda:1", "cuda:0", "cpu"):
        inputs = batch(4096, device=device)[0]
        assert_same_gradients(model.to(device), plain.to(device), lambda m, x=inputs: m(x).square().mean())
        card = "cpu" if device == "cpu" else resolve_device(device).name
        assert (plan_of(model).device, bool(plan_of(model).host_bytes)) == (card, device != "cpu")


def test_planning_is_not_noticed_by_hooks_or_by_a_checkpoint_around_the_call():
    plain, inputs, seen = mlp(), batch(512)[0], []
    plain.register_forward_pre_hook(lambda _, args: args[0].flatten(1))
    plain[1].register_forward_hook(lambda _, __, output: seen.append(type(output)))
    model = fxmem.wrap(copy.deepcopy(plain), AGGRESSIVE)
    assert_same_gradients(
        model, plain, lambda m: checkpoint(m, inputs.view(-1, 4, 4), use_reentrant=False).sum()
    )
    assert plan_of(model).regions and seen == [torch.Tensor] * 4  # the checkpoint repeats each call


def test_code_that_wraps_a_forward_later_keeps_working_through_plans_and_detach():
    plain, inputs = mlp(), batch(512)[0]
    model = fxmem.wrap(copy.deepcopy(plain), BF16)
    model.forward = outer = lambda x, inner=model.forward: inner(x).clone()
    model(inputs)
    assert model.forward is outer and plan_of(model).regions
    for module in model.modules():
        module.forward = lambda x, inner=module.forward: inner(x)
    assert_same_gradients(fxmem.detach(model), plain, lambda m: m(inputs).sum())


def test_a_step_that_cannot_be_followed_trains_with_its_blocks_unless_there_is_a_budget(caplog):
    class Sparse(nn.Sequential):
        def forward(self, x):
            return super().forward(x.to_dense())

    plain, inputs = Sparse(*mlp()), batch()[0].to_sparse()
    model = fxmem.wrap(copy.deepcopy(plain))
    for _ in range(3):
        assert_same_gradients(model, plain, lambda m: m(inputs).sum())
    assert plan_of(model) is None and "forward" in vars(model[0])
    assert caplog.text.count("repeated blocks") == 1 and "sparse" in " ".join(fxmem.handle_of(model).warnings)
    with pytest.raises(fxmem.CaptureError, match="sparse"):
        fxmem.wrap(model, budget="90%")(inputs)


def test_a_bad_first_batch_fails_as_it_would_and_the_next_is_planned_for():
    model = fxmem.wrap(mlp(16, 1))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.randn(4, 5))
    model(batch()[0]).sum().backward()
    assert plan_of(model) and not any("no plan" in text for text in fxmem.handle_of(model).warnings)
    model(batch()[0])
    assert any("accumulation=2" in text for text in fxmem.handle_of(model).warnings)


def test_bad_arguments_are_named_and_change_nothing():
    model = mlp()
    before = attributes(model)
    for call, text in [
        (lambda: fxmem.wrap([model, 3]), "not int"),
        (lambda: fxmem.detach(None), "not a NoneType"),
        (lambda: fxmem.wrap(model, adamw(model)), "optimizer="),
        (lambda: fxmem.wrap(model, IN_BACKWARD, optimizer=adamw(model)), "optimize\\(model"),
        (lambda: fxmem.wrap(model, budjet="1GB"), "budjet"),
        (lambda: fxmem.wrap(fxmem.transform(model)), "already rewritten"),
        (lambda: fxmem.handle_of(model), "not wrapped"),
        (lambda: fxmem.handle_of(fxmem.wrap(mlp())).__enter__(), "no block"),
        (lambda: fxmem.wrap(mlp())._replicate_for_data_parallel(), "DistributedDataParallel"),
    ]:
        with pytest.raises(fxmem.FxmemError, match=text):
            call()
    assert attributes(model) == before
