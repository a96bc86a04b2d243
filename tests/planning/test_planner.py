import copy
import logging
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fxmem
from benchmarks.workloads import UNet
from fxmem import Config, OptimizationMode
from fxmem.capture.repeats import stacks
from fxmem.rewrite.techniques.chunked_loss.technique import ChunkedLoss
from tests.planning.models import Block, stack
from tests.random_models import assert_trains_alike, loss_of, random_model
from tests.truth import SCALARS, without_absent_workspaces

MIB = 2**20


def measured(model, x, **step):
    return fxmem.measure(model, x, device="cpu", **step).peak_bytes


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("seed", range(4, 9))
@pytest.mark.slow(after=2)
def test_random_graphs_keep_to_random_budgets_and_train_alike(seed):
    model, x = random_model(seed, batch=512)
    step = {"loss": loss_of, "device": "cpu"}
    lowest = fxmem.plan(model, x, budget="min", **step)
    rng = random.Random(seed)
    budgets = sorted(rng.randint(lowest.peak_bytes, lowest.baseline_peak_bytes) + SCALARS for _ in range(2))
    plans = [lowest, *(fxmem.plan(model, x, budget=budget, **step) for budget in budgets)]
    assert [plan.peak_bytes for plan in plans] == sorted(plan.peak_bytes for plan in plans)
    for plan, budget in zip(plans[1:], budgets, strict=True):
        assert measured(fxmem.transform(model, plan=plan), x, loss=loss_of) <= budget
    for plan in plans[:2]:
        batches = [x[:7], x[:32], x[:7]]
        assert_trains_alike(fxmem.transform(copy.deepcopy(model), plan=plan), copy.deepcopy(model), batches)


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_on_a_gpu_keep_to_their_plans_and_train_alike(seed, monkeypatch):
    without_absent_workspaces(monkeypatch)
    model, x = (part.cuda() for part in random_model(seed, batch=4096))
    plan = fxmem.plan(model, x, budget="min", loss=loss_of)
    peak = fxmem.measure(fxmem.transform(model, plan=plan), x, loss=loss_of).peak_bytes
    assert plan.device != "cpu" and plan.regions and peak <= plan.upper_bound_bytes
    assert peak < fxmem.measure(model, x, loss=loss_of).peak_bytes
    assert_trains_alike(fxmem.transform(copy.deepcopy(model), plan=plan), model, [x[:7], x[:32]])


@pytest.mark.parametrize("device", ["cpu", "T4"])
def test_a_tighter_budget_never_gives_a_higher_peak(device):
    model, x = stack(batch=8192)
    plans = [fxmem.plan(model, x, budget=f"{share}%", device=device) for share in (95, 85, 80, 79, 70)]
    assert all(plan.peak_bytes <= plan.budget_bytes for plan in plans)
    assert [plan.peak_bytes for plan in plans] == sorted((plan.peak_bytes for plan in plans), reverse=True)
    assert [plan.slowdown for plan in plans] == sorted(plan.slowdown for plan in plans)


@pytest.mark.parametrize("budget", ["75%", "min"])
def test_the_plan_says_what_the_transformed_model_does(budget):
    model, x = stack(batch=8192)
    lean = fxmem.transform(model, x, budget=budget, device="cpu")
    assert lean.plan.peak_bytes == fxmem.analyze(lean, x, device="cpu").peak_bytes
    assert lean.plan.baseline_peak_bytes == fxmem.analyze(model, x, device="cpu").peak_bytes
    assert lean.plan.extra_flops == pytest.approx(flops(lean, x) / flops(model, x) - 1)


def test_a_budget_that_holds_inserts_nothing():
    model, x = stack()
    peak = fxmem.analyze(model, x, device="cpu").peak_bytes
    assert fxmem.plan(model, x, budget=peak, device="cpu").regions == ()
    assert fxmem.plan(model, x, budget=peak - 1, device="cpu").regions


def test_a_peak_in_the_optimizer_gets_no_region_and_an_explanation():
    model, x = stack(width=256, batch=1)
    plan = fxmem.plan(model, x, budget="min", device="cpu")
    assert plan.regions == () and plan.extra_flops == 0
    assert any("optimizer's step" in warning for warning in plan.warnings)


@pytest.mark.slow
def test_an_impossible_budget_names_what_can_be_met():
    model, x = stack()
    step = {"loss": F.mse_loss, "target": torch.randn_like(x), "device": "cpu"}
    with pytest.raises(fxmem.BudgetError, match=r"(?s)The peak is in.*Batch \d+ would fit") as raised:
        fxmem.plan(model, x, budget="25%", **step)
    lowest = raised.value.lowest_peak_bytes
    assert fxmem.measure(fxmem.transform(model, x, budget=lowest, **step), x, **step).peak_bytes <= lowest
    with pytest.raises(fxmem.BudgetError, match="No smaller batch"):
        fxmem.plan(model, x, budget="10 kB", **step)


def test_the_three_modes():
    model, x = stack()
    careful, balanced, aggressive = (
        fxmem.transform(model, x, config=Config(mode=mode), device="cpu") for mode in OptimizationMode
    )
    assert flops(careful, x) == flops(model, x) < flops(balanced, x)
    assert aggressive.plan.peak_bytes <= balanced.plan.peak_bytes < careful.plan.peak_bytes
    assert careful.plan.peak_bytes < careful.plan.baseline_peak_bytes
    assert balanced.plan.peak_bytes <= fxmem.analyze(fxmem.transform(model), x, device="cpu").peak_bytes
    with pytest.raises(fxmem.BudgetError, match="BALANCED may go lower"):
        fxmem.plan(model, x, budget="40%", config=Config(mode="conservative"), device="cpu")


@pytest.mark.slow
def test_a_named_card_is_the_target_when_there_is_no_budget():
    with torch.device("meta"):
        model, x = stack(depth=6, width=1024, batch=65536)
    assert fxmem.plan(model, x, device="H100").regions == ()
    assert not fxmem.analyze(model, x, device="T4").fits
    lean = fxmem.transform(model, x, device="T4")
    assert fxmem.analyze(lean, x, device="T4").fits and lean.plan.extra_flops == 0
    small = fxmem.Card(name="small", memory_bytes=2048 * MIB, capability=(8, 0))
    with pytest.raises(fxmem.BudgetError, match="smallest known GPU"):
        fxmem.plan(model, x, device=small)


def test_long_skips_and_nested_regions_go_below_every_block():
    model, x = UNet((8, 16, 32)), torch.randn(4, 3, 32, 32)
    lean = fxmem.transform(model, x, budget="min", device="cpu")
    assert measured(lean, x) < 0.9 * measured(fxmem.transform(model), x)


@pytest.mark.slow
def test_regions_span_several_blocks_in_a_deep_stack():
    model, x = stack(depth=24, batch=8192)
    lean = fxmem.transform(model, x, budget="min", device="cpu")
    assert any(r.module == "" and r.nodes[1] - r.nodes[0] > 1 for r in lean.plan.recipe.regions)
    assert lean.plan.peak_bytes < 0.8 * fxmem.analyze(fxmem.transform(model), x, device="cpu").peak_bytes


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block(32)

    def forward(self, x):
        for _ in range(5):
            x = self.block(x)
        return x


def two_passes(model, x, optimizer):
    model[:2](x).sum().backward()
    model[2:](x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(
    "make, step",
    [(Shared, {}), (lambda: stack()[0], {"accumulation": 4}), (lambda: stack()[0], {"step": two_passes})],
    ids=["shared block", "accumulation", "own step"],
)
def test_modules_and_passes_that_repeat(make, step):
    lean = fxmem.transform(make(), x := torch.randn(512, 32), budget="80%", device="cpu", **step)
    assert measured(lean, x, **step) <= lean.plan.budget_bytes


@pytest.mark.slow
def test_an_encoder_decoder_with_its_default_config():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        d_model=32, d_ff=128, d_kv=8, num_heads=4, num_layers=2, vocab_size=64, decoder_start_token_id=0
    )
    model, ids = transformers.T5ForConditionalGeneration(config), torch.randint(1, 64, (4, 64))
    batch = {"input_ids": ids, "labels": ids}
    lean = fxmem.transform(model, batch, budget="60%", device="cpu")
    assert measured(lean, batch) <= lean.plan.budget_bytes


def test_a_transformed_model_is_planned_afresh():
    model, x = stack()
    again = fxmem.transform(fxmem.transform(model), x, budget="75%", device="cpu")
    assert again.recipe == fxmem.plan(model, x, budget="75%", device="cpu").recipe


def test_inference_has_nothing_to_recompute():
    assert fxmem.plan(*stack(), training=False, device="cpu").regions == ()


def test_progress_is_logged_and_shown_only_when_wanted(capsys, caplog):
    with caplog.at_level(logging.INFO, "fxmem"):
        fxmem.plan(*stack(depth=2), device="cpu")
    assert "proving" in caplog.text and capsys.readouterr() == ("", "")
    fxmem.plan(*stack(depth=2), device="cpu", progress=True)
    assert "fxmem is planning" in capsys.readouterr().err


@pytest.mark.parametrize(
    "cause, keywords",
    [
        ("needs an example input", {"budget": "1GB"}),
        ("fxmem.Config", {"config": {"mode": "balanced"}}),
        ("either it or them", {"plan": "plan.json", "budget": "1GB"}),
        ("needs fxmem.optimize", {"config": Config(use_optimizer_in_backward=True)}),
        ("loss is scaled", {"config": Config(use_mixed_precision=True, mixed_precision_dtype="fp16")}),
        ("T4 has no bfloat16", {"config": Config(use_mixed_precision=True), "device": "T4"}),
    ],
)
def test_requests_that_cannot_be_honoured(cause, keywords):
    with pytest.raises(fxmem.FxmemError, match=cause):
        fxmem.transform(stack()[0], **keywords)


@pytest.mark.slow
def test_a_model_that_checks_values_of_its_weights_is_planned_and_advised_on():
    class Checked(nn.Module):
        def __init__(self):
            super().__init__()
            layers = (nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(2))
            self.body, self.head = nn.Sequential(*layers), nn.Linear(16, 64)

        def forward(self, x, labels):
            hidden = self.body(x)
            if hidden.abs().max() > 1e4:
                raise ValueError("It has diverged.")
            return nn.functional.cross_entropy(self.head(hidden), labels)

    model, batch = Checked(), (torch.randn(2048, 16), torch.randint(64, (2048,)))
    config = fxmem.Config(mode="aggressive", use_tiling=False)
    lean = fxmem.transform(model, batch, config=config, device="cpu")
    assert lean.recipe.regions and ChunkedLoss.of(lean.recipe)
    assert fxmem.measure(lean, batch, device="cpu").peak_bytes == pytest.approx(
        lean.plan.peak_bytes, rel=0.001
    )
    assert "checkpointing" in fxmem.analyze(model, batch, device="cpu").advice


@pytest.mark.slow
def test_a_budget_for_a_padded_example_holds_for_a_batch_with_no_padding(caplog):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 32}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes)
    )
    ids = torch.ones(2, 128, dtype=torch.long)
    full = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    padded = {**full, "attention_mask": torch.ones_like(ids).tril(126)}
    with pytest.raises(fxmem.BudgetError) as refusal:
        fxmem.plan(model, padded, budget="100KiB", device="cpu")
    assert "not called as it was" not in caplog.text
    budget = refusal.value.lowest_peak_bytes
    lean = fxmem.transform(model, padded, budget=budget)
    assert max(measured(lean, padded), measured(lean, full)) <= budget


def test_a_plan_is_the_same_whether_alike_blocks_are_copied_or_run(monkeypatch):
    model, x = stack(depth=stacks.FEWEST_BLOCKS)
    fast = fxmem.plan(model, x, device="cpu")
    monkeypatch.setattr(stacks, "FEWEST_BLOCKS", 10**6)
    assert fast.regions and fast == fxmem.plan(model, x, device="cpu")
