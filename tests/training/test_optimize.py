import copy
import inspect
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from benchmarks.meter import true_peak
from tests.training.loops import (
    HALF,
    IN_BACKWARD,
    LOWEST,
    adamw,
    assert_trains_alike,
    batch,
    holding_step,
    mlp,
    steps,
    turn,
)
from tests.truth import SCALARS, assert_exact, without_absent_workspaces

AGGRESSIVE = fxmem.Config(mode="aggressive")


def attributes(model, optimizer):
    return [dict(vars(module)) for module in model.modules()], set(vars(optimizer))


def peak_of(enter, rows, width, device="cpu"):
    """The true peak of the usual loop, after `enter(model, optimizer, inputs, target)`."""

    def build():
        model, (inputs, target), held = mlp(width, 4).to(device), batch(rows, width, device), {}
        optimizer = adamw(model)
        held["block"] = enter(model, optimizer, inputs, target)
        return holding_step(model, optimizer, inputs, target, held)

    return true_peak(build, device)


@pytest.mark.parametrize(
    ("config", "rows", "width"), [(AGGRESSIVE, 1024, 32), (None, 2, 512), (LOWEST, 2, 512)]
)
@pytest.mark.slow(after=2)
def test_the_true_peak_is_the_planned_one_inside_the_block_and_eagers_after_it(config, rows, width):
    plans = []

    def inside(model, optimizer, inputs, target):
        handle = fxmem.optimize(model, optimizer, config, inputs, loss=F.cross_entropy, target=target)
        plans.append(handle.__enter__().plan)
        return handle

    def after(*arguments):
        inside(*arguments).__exit__(None)

    assert abs(peak_of(inside, rows, width) - plans[0].peak_bytes) <= SCALARS
    assert abs(peak_of(after, rows, width) - plans[0].baseline_peak_bytes) <= SCALARS
    assert plans[0].peak_bytes < 0.96 * plans[0].baseline_peak_bytes


@pytest.mark.parametrize(
    "gpu", [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("cuda:1", marks=pytest.mark.gpus(2))]
)
@pytest.mark.parametrize(
    ("config", "rows", "width"),
    [(AGGRESSIVE, 4096, 32), (None, 2, 512), (LOWEST, 2, 512), (HALF, 4096, 32)],
    ids=["offloading", "pieces", "in backward", "float16"],
)
def test_a_gpus_allocator_keeps_to_the_plan(config, rows, width, gpu, monkeypatch):
    without_absent_workspaces(monkeypatch)
    handles = []

    def inside(model, optimizer, inputs, target):
        handles.append(fxmem.optimize(model, optimizer, config, inputs, loss=F.cross_entropy, target=target))
        return handles[0].__enter__()

    plain, peak = peak_of(lambda *_: None, rows, width, gpu), peak_of(inside, rows, width, gpu)
    plan = handles[0].plan
    handles[0].__exit__(None)
    assert peak <= plan.upper_bound_bytes < plain == pytest.approx(plan.baseline_peak_bytes, rel=0.01)
    assert bool(plan.host_bytes) == (config is AGGRESSIVE)


@pytest.mark.parametrize("config", [None, LOWEST, HALF], ids=["pieces", "in backward", "float16"])
@pytest.mark.slow(after=1)
def test_analyze_inside_the_block_predicts_the_step_on_the_cpu_and_on_a_card(config):
    model, (inputs, target) = mlp(384, 2), batch(4, 384)
    optimizer, step = adamw(model), {"loss": F.cross_entropy, "target": target}
    plain = fxmem.analyze(model, inputs, optimizer=optimizer, device="T4", **step).peak_bytes
    with fxmem.optimize(model, optimizer, config, inputs, **step) as handle:
        turn(model, optimizer, inputs, target)
        report = assert_exact(model, inputs, optimizer=optimizer, **step)
        assert (report.peak_bytes, report.warnings) == (handle.plan.peak_bytes, [])
        turn(model, optimizer, inputs, target)
    with fxmem.optimize(model, optimizer, config, inputs, device="T4", **step) as handle:
        predicted = fxmem.analyze(model, inputs, optimizer=optimizer, device="T4", **step).peak_bytes
    assert predicted == handle.plan.peak_bytes < handle.plan.baseline_peak_bytes == plain


@pytest.mark.slow
def test_analyze_before_the_first_batch_sees_its_plan_and_does_not_settle_it():
    model, (inputs, target) = mlp(), batch(512)
    optimizer = adamw(model)
    with fxmem.optimize(model, optimizer, LOWEST) as handle:
        step = {"loss": F.cross_entropy, "target": target, "device": "cpu"}
        before = fxmem.analyze(model, inputs, optimizer=optimizer, **step).peak_bytes
        with_another_optimizer = fxmem.analyze(model, inputs, **step).peak_bytes
        assert handle.plan is None
        turn(model, optimizer, inputs, target)
    assert before == handle.plan.peak_bytes <= with_another_optimizer


@pytest.mark.parametrize("config", [AGGRESSIVE, LOWEST, HALF])
def test_an_exception_leaves_everything_as_it_was(config):
    model, engine = mlp(), torch.autograd._engine_run_backward
    model[1].forward = lambda x, own=model[1].forward: own(x)
    optimizer = adamw(model)
    before, signature = attributes(model, optimizer), inspect.signature(model.forward)
    with pytest.raises(KeyboardInterrupt), fxmem.optimize(model, optimizer, config):
        model(batch(256)[0]).mean().backward()
        assert type(model) is nn.Sequential and inspect.signature(model.forward) == signature
        raise KeyboardInterrupt
    assert attributes(model, optimizer) == before and torch.autograd._engine_run_backward is engine
    assert not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())
    assert all(p.grad is None or type(p.grad) is torch.Tensor for p in model.parameters())


def test_a_budget_that_cannot_be_met_leaves_everything_as_it_was():
    model = mlp()
    optimizer = adamw(model)
    before = attributes(model, optimizer)
    with pytest.raises(fxmem.BudgetError), fxmem.optimize(model, optimizer, None, batch(1)[0], budget="1%"):
        pass
    assert attributes(model, optimizer) == before


def test_the_first_training_batch_is_planned_for_with_warnings_about_what_was_assumed():
    model = mlp()
    with fxmem.optimize(model, config=AGGRESSIVE) as handle:
        with torch.no_grad():
            model(batch(4)[0])
        assert handle.plan is None and "first training batch" in repr(handle)
        with torch.autocast("cpu"):
            model(batch(512)[0])
    inputs, target = batch(512)
    step = {"loss": F.cross_entropy, "target": target, "autocast": "bf16", "device": "cpu"}
    assert handle.plan.baseline_peak_bytes == fxmem.analyze(model, inputs, **step).peak_bytes
    assert all(word in " ".join(handle.warnings) for word in ("AdamW", "cross-entropy"))
    assert all(
        word in text for word in ("Saving", "Peak after") for text in (repr(handle), handle._repr_html_())
    )


@pytest.mark.slow
def test_a_larger_batch_is_planned_for_before_it_runs():
    model, (inputs, target) = mlp(16, 6), batch(256)
    optimizer, step = adamw(model), {"loss": F.cross_entropy, "target": target}
    with fxmem.optimize(model, optimizer, None, inputs, budget="105%", **step) as handle:
        first = handle.plan
        turn(model, optimizer, *batch(100))
        assert handle.plan is first and not first.regions
        inputs, target = batch(400)
        turn(model, optimizer, inputs, target)
        measured = fxmem.measure(model, inputs, optimizer=optimizer, loss=F.cross_entropy, target=target)
        assert handle.plan.regions and measured.peak_bytes <= first.budget_bytes
        assert not any("assumed" in text for text in handle.warnings)
        with pytest.raises(fxmem.BudgetError):
            model(batch(4096)[0])
        turn(model, optimizer, inputs, target)


@pytest.mark.parametrize("named", [True, False])
def test_a_call_with_positional_and_keyword_arguments_is_planned_for(named):
    class Named(nn.Sequential):
        def forward(self, x, scale=1):
            return super().forward(x) * scale

    class Unnamed(nn.Sequential):
        def forward(self, *args, scale=1):
            return super().forward(*args) * scale

    def loop(model, optimizer):
        model(torch.randn(512, 16), scale=2).sum().backward()
        optimizer.step()

    assert assert_trains_alike((Named if named else Unnamed)(*mlp()), adamw, loop, LOWEST).plan.regions


def test_copies_and_saved_files_made_inside_the_block_are_of_the_plain_model():
    model, (inputs, target) = mlp(), batch(256)
    optimizer, file = adamw(model), io.BytesIO()
    with fxmem.optimize(model, optimizer, LOWEST, inputs) as handle:
        F.cross_entropy(model(inputs), target).backward()
        optimizer.step()
        torch.save((model, optimizer), file)
        twins = [
            copy.deepcopy((model, optimizer)),
            torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        ]
        transformed = pickle.loads(pickle.dumps(fxmem.transform(model)))
        expected = model(inputs)
    assert handle.plan.regions and b"fxmem" not in file.getvalue()
    assert torch.equal(transformed(inputs), expected) and "checkpoint" in transformed.code
    for twin, its_optimizer in twins:
        assert not any("forward" in vars(module) for module in twin.modules())
        assert torch.equal(twin(inputs), expected)
        turn(twin, its_optimizer, inputs, target)


@pytest.mark.slow
def test_an_inner_block_takes_over_and_hands_back():
    def loop(model, optimizer):
        steps(1, 256)(model, optimizer)
        forward = vars(model).get("forward")
        with fxmem.optimize(model, optimizer, IN_BACKWARD):
            steps(1, 256)(model, optimizer)
        assert vars(model).get("forward") is forward
        steps(1, 256)(model, optimizer)

    assert_trains_alike(mlp(), adamw, loop, AGGRESSIVE)


def test_a_hugging_face_model_trains_alike_and_keeps_its_methods(tmp_path, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 300, "bos_token_id": 0, "eos_token_id": 0}

    def loop(model, optimizer):
        for length in (48, 40):
            tokens = torch.randint(300, (4, length)).to(device)
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.eval().save_pretrained(tmp_path)
        assert model.generate(tokens[:1, :2], min_new_tokens=2, max_new_tokens=2).shape == (1, 4)

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).to(device)
    handle = assert_trains_alike(model, lambda m: torch.optim.SGD(m.parameters(), 0.1), loop, LOWEST)
    assert handle.plan.regions and not any("assumed" in text for text in handle.warnings)


def test_bad_arguments_are_named():
    model = mlp()
    for arguments, keywords, text in [
        ((AGGRESSIVE,), {}, "second argument"),
        ((None, "aggressive"), {}, "config="),
        ((adamw(mlp()),), {}, "none of this model's"),
        ((), {"training": False}, "training=False"),
        ((), {"step": print}, "sample_input"),
    ]:
        with pytest.raises(fxmem.InputError, match=text):
            fxmem.optimize(model, *arguments, **keywords)
    with pytest.raises(fxmem.InputError, match="already rewritten"), fxmem.optimize(fxmem.transform(model)):
        pass
    with (
        fxmem.optimize(model[0]),
        pytest.raises(fxmem.InputError, match="0 is already"),
        fxmem.optimize(model),
    ):
        pass
