"""Each saving is held against real runs of the loop as written and as fixed."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxmem
from benchmarks.meter import true_peak
from fxmem.devices.catalogue import resolve_device
from tests.analysis.waste.test_waste import OUTPUT, Net, batch, clean, measured, update, waste_of


def only(waste, kind):
    (finding,) = [each for each in waste if each.kind == kind]
    return finding


def kinds(waste):
    return {each.kind for each in waste}


def clips(model, data, optimizer):
    F.cross_entropy(model(data[0]), data[1]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    model.zero_grad()


@pytest.mark.parametrize("step", [None, clean, clips])
@pytest.mark.parametrize("trained", [slice(6, None), slice(0, 1)], ids=["head", "stem"])
def test_parameters_in_no_optimizer(step, trained):
    def run(how, frozen):
        model, (x, y) = Net().requires_grad_(not frozen), batch()
        optimizer = torch.optim.AdamW(model.layers[trained].requires_grad_().parameters())
        if step is None:
            return how(model, x, loss=F.cross_entropy, target=y, optimizer=optimizer, device="cpu")
        return how(model, (x, y), step=step, optimizer=optimizer, device="cpu")

    finding = only(run(fxmem.analyze, False).waste, "no_optimizer")
    assert "`layers.2`, `layers.4`" in finding.message and "requires_grad_(False)" in finding.message
    written, fixed = (run(fxmem.measure, frozen).peak_bytes for frozen in (False, True))
    assert written - finding.saving_bytes == pytest.approx(fixed, rel=0.03)
    assert "no_optimizer" not in kinds(run(fxmem.analyze, True).waste)


def test_other_ways_to_update_are_no_missing_optimizer():
    model = Net()
    first, rest = (
        torch.optim.SGD(model.layers[0].parameters()),
        torch.optim.SGD(model.layers[1:].parameters()),
    )

    def two_optimizers_of_which_one_waits(model, data, _):
        clean(model, data, first)
        rest.zero_grad()

    def by_hand(model, data, _):
        clean(model, data, first)
        for at, p in enumerate(model.layers[1:].parameters()):
            p.data = p.data - p.grad if at % 2 else p.data.sub_(p.grad)

    def nothing_trains(model, data, _):
        F.cross_entropy(model(data[0]), data[1]).backward()

    for step in (two_optimizers_of_which_one_waits, by_hand, nothing_trains):
        assert "no_optimizer" not in kinds(waste_of(step, model=lambda: model)), step
    for keywords in ({"parallel": fxmem.FSDP(2)}, {"parallel": fxmem.DDP(2)}, {"optimizer": "muon"}):
        assert not fxmem.analyze(model, batch()[0], device="T4", **keywords).waste


def losses(model, data):
    return (F.cross_entropy(model(x), y) for x, y in zip(data[0].chunk(4), data[1].chunk(4), strict=True))


def in_place(terms):
    total = torch.zeros(())
    for term in terms:
        total += term / 4
    return total


@pytest.mark.parametrize("total", [sum, in_place, lambda terms: torch.stack([*terms]).mean()])
@pytest.mark.parametrize("casts", [False, True])
def test_losses_summed_before_one_backward(total, casts):
    def summed(model, data, optimizer):
        with torch.autocast("cpu", enabled=casts):
            loss = total(losses(model, data))
        loss.backward()
        update(optimizer)

    def one_by_one(model, data, optimizer):
        for loss in losses(model, data):
            loss.backward()
        update(optimizer)

    data = tuple(torch.cat([each] * 8) for each in batch())
    finding = only(fxmem.analyze(Net(), data, step=summed, device="cpu").waste, "summed_losses")
    assert "4 forwards" in finding.message and finding.file == __file__
    if not casts:
        written, fixed = (
            fxmem.measure(Net(), data, step=s, device="cpu").peak_bytes for s in (summed, one_by_one)
        )
        assert finding.saving_bytes == pytest.approx(written - fixed, rel=0.05)


def recurrent(model, x):
    total = 0
    for _ in range(3):
        x = model(x)
        total = total + x.square().mean()
    return total


@pytest.mark.parametrize(
    "loss",
    [
        recurrent,
        lambda model, x: F.mse_loss(model(x), model(x.flip(0))),
        lambda model, x: model(x).square().mean() * model(x + 1).square().mean(),
        lambda model, x: (model(x).square().mean() + model(x + 1).square().mean()).sqrt(),
        lambda model, x: torch.cat([model(x), model(x + 1)]).logsumexp(0).mean(),
        lambda model, x: (y := model(x)).square().mean() + y.abs().mean(),
        lambda model, x: model(x).square().mean() + sum((2 * p).square().sum() for p in model.parameters()),
    ],
)
def test_terms_that_need_each_other_are_no_summed_losses(loss):
    def step(model, data, optimizer):
        loss(model, data[0]).backward()
        update(optimizer)

    assert "summed_losses" not in kinds(waste_of(step))


@pytest.mark.parametrize("way", ["cat", "cat from none", "list", "list and cat"])
def test_the_step_at_which_growth_fills_the_gpu_follows_a_real_runs_slope(way):
    def make_step():
        kept = {"all": torch.empty(0, 64)} if way == "cat" else {}
        parts = []

        def step(model, data, optimizer):
            clean(model, data, optimizer)
            new = data[0].repeat(8, 1)
            if way.startswith("cat"):
                kept["all"] = torch.cat([kept["all"].to(new.device), new]) if kept else new
            else:
                parts.append(new)
                if "cat" in way:
                    torch.cat(parts).mean()

        return step

    def peak_after(steps):
        def build():
            model, data, step = Net(), batch(), make_step()
            optimizer = torch.optim.AdamW(model.parameters())
            return lambda: [step(model, data, optimizer) for _ in range(steps)]

        return true_peak(build)

    slope = (peak_after(3) - peak_after(2)) / 2  # true_peak calls the function twice
    report, card = fxmem.analyze(Net(), batch(), step=make_step(), device="T4"), resolve_device("T4")
    for text in (only(report.waste, "growth").message, " ".join(report.warnings)):
        steps = int(re.search(r"within ([\d,]+) steps", text)[1].replace(",", ""))
        assert steps == pytest.approx((card.memory_bytes - card.context_bytes) / slope, rel=0.01)


class Checkpointed(Net):
    def __init__(self):
        super().__init__()
        self.gradient_checkpointing = True

    def forward(self, x):
        for block in (self.layers[at : at + 2] for at in (0, 2, 4, 6)):
            x = checkpoint(block, x, use_reentrant=False) if self.training else block(x)
        return x


def test_checkpointing_that_does_nothing():
    def in_eval_mode(model, data, optimizer):
        clean(model.eval(), data, optimizer)

    def around_everything(reentrant):
        def step(model, data, optimizer):
            x = data[0].detach().requires_grad_(reentrant)
            checkpoint(model, x, use_reentrant=reentrant).square().mean().backward()
            update(optimizer)

        return step

    def never_read():
        model = Net()
        model.gradient_checkpointing = True
        return model

    assert not waste_of(clean, model=Checkpointed)
    finding = only(waste_of(in_eval_mode, model=Checkpointed), "idle_checkpointing")
    assert "train()" in finding.message and finding.bytes == 6 * OUTPUT
    assert "own method" in only(waste_of(clean, model=never_read), "idle_checkpointing").message
    for reentrant in (False, True):
        assert "each block" in only(waste_of(around_everything(reentrant)), "idle_checkpointing").message
    assert "nothing in eval mode" in " ".join(fxmem.analyze(Checkpointed().eval(), batch()[0]).warnings)
    assert not fxmem.analyze(Checkpointed(), batch()[0], training=False).waste


@pytest.mark.parametrize("start", ["eval", "sample", "train"])
@pytest.mark.slow(after=1)
def test_a_budget_holds_in_eval_mode_where_the_models_checkpointing_is_off(start):
    x = torch.randn(4096, 64)
    budget = fxmem.analyze(Checkpointed(), x, device="cpu").peak_bytes + 3 * 2**19
    assert fxmem.analyze(Net(), x, device="cpu").peak_bytes > budget

    def build():
        model = Checkpointed().train(start == "train")
        optimizer = torch.optim.AdamW(model.parameters())
        sample = x if start == "sample" else None
        fxmem.wrap(model, sample_input=sample, budget=budget, optimizer=optimizer, loss=torch.sum)

        def step():
            model(x).sum().backward()
            update(optimizer)
            model.eval()

        return step

    assert true_peak(build) + x.nbytes <= budget


def test_a_returned_output_that_sets_the_peak_is_said_to():
    def returns(model, data, optimizer):
        output = model(data[0])
        F.cross_entropy(output, data[1]).backward()
        update(optimizer)
        return {"logits": output}

    def drops(*parts):
        returns(*parts)

    message = only(waste_of(returns), "last_output").message
    assert (
        f"sets the peak: a loop that drops it at once peaks at {measured(drops) / 2**20:.1f} MiB" in message
    )
    assert "sets the peak" not in str(waste_of(drops))
