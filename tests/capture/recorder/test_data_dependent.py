"""Values that depend on the weights are assumed, and never in silence."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from tests.capture.on_device import assert_exact_on
from tests.spy import Spy


class Experts(nn.Module):
    def __init__(self, select):
        super().__init__()
        self.router = nn.Linear(32, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in range(4)
        )
        self.select = select

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, slots = self.select(chosen, index)
            result.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return result


class Steered(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(32, 32), function

    def forward(self, x):
        return self.function(self.linear(x))


X = torch.randn(1024, 32, generator=torch.Generator().manual_seed(0))
SELECTIONS = [
    lambda chosen, index: torch.where(chosen == index),
    lambda chosen, index: F.one_hot(chosen, 4)[..., index].nonzero().unbind(1),
]


@pytest.mark.parametrize("select", SELECTIONS)
def test_experts_get_an_even_share_and_the_bound_covers_the_real_run(select):
    model = Experts(select)
    report = fxmem.analyze(model, X, device="cpu")
    measured = fxmem.measure(model, X, device="cpu").peak_bytes
    assert report.peak_bytes == pytest.approx(measured, rel=0.05)
    assert report.upper_bound_bytes >= max(measured, report.peak_bytes + 1)
    assert any("even spread" in warning and __file__ in warning for warning in report.warnings)


def test_real_values_need_no_guess(device):
    frozen = {"optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0)}
    assert assert_exact_on(device, Experts(SELECTIONS[0]), X, real_values=True, **frozen).warnings == []


def test_attention_without_dropout_draws_no_random_numbers():
    def attends(y):
        heads = y.view(4, 4, -1, 32)
        return y * F.scaled_dot_product_attention(heads, heads, heads).mean().item()

    assert fxmem.analyze(Steered(attends), X, device="cpu", real_values=True).warnings == []


def test_a_mask_from_the_weights_selects_everything():
    guessed = fxmem.analyze(Steered(lambda y: y[y[:, 0] > 0].repeat(1, 8).exp()), X, device="cpu")
    whole = fxmem.measure(Steered(lambda y: y[y[:, 0] > -1e9].repeat(1, 8).exp()), X, device="cpu")
    assert guessed.peak_bytes == pytest.approx(whole.peak_bytes, rel=0.001)
    assert any("assumed all" in warning for warning in guessed.warnings)


@pytest.mark.parametrize("costly_if", [True, False])
def test_a_branch_on_the_weights_takes_the_costlier_way(costly_if):
    def branching(y):
        return y.repeat(1, 16).exp() if bool(y.mean() > 0) == costly_if else y

    report = fxmem.analyze(Steered(branching), X, device="cpu")
    costly = fxmem.analyze(Steered(lambda y: y.repeat(1, 16).exp()), X, device="cpu")
    assert report.peak_bytes == costly.peak_bytes
    assert any("branches" in warning for warning in report.warnings)


def test_checks_that_raise_are_passed():
    def checked(y):
        assert torch.isfinite(y).all() and not y.isnan().any()
        if (y.abs() > 1e6).any():
            raise ValueError("diverged")
        return y

    assert fxmem.analyze(Steered(checked), X, device="cpu").warnings


def test_a_layer_that_is_dropped_at_random_is_counted():
    def dropping(y):
        return y if torch.rand([]) < 0.49 else y.repeat(1, 16).exp()

    report = fxmem.analyze(Steered(dropping), X, device="cpu")
    assert report.peak_bytes > 2 * 16 * X.nbytes
    assert any("random" in warning for warning in report.warnings)


def test_logging_a_loss_works_and_is_reported():
    def step(model, x, optimizer):
        loss = model(x).mean()
        loss.backward()
        return f"{loss:.3f} {loss.item()} {loss.detach().numpy()} {loss}"

    (warning,) = fxmem.analyze(nn.Linear(32, 32), X, step=step, device="cpu").warnings
    assert "assumed 1" in warning


def test_eval_mode_is_overridden_with_a_warning():
    model = nn.Sequential(nn.Linear(32, 32), nn.Dropout())
    training = fxmem.analyze(model, X, device="cpu")
    report = fxmem.analyze(model.eval(), X, device="cpu")
    assert report.peak_bytes == training.peak_bytes
    assert "eval mode" in report.warnings[0] and not model.training


def test_a_solvers_uncounted_workspace_is_reported():
    model = nn.utils.parametrizations.orthogonal(nn.Linear(32, 32))
    assert any("linalg_matrix_exp" in warning for warning in fxmem.analyze(model, X, device="cpu").warnings)


def put(y, rows):
    mask = y.new_zeros(len(y), dtype=torch.uint8)
    mask[rows] = 1
    return mask


SAMPLERS = {
    "put": lambda y, rows: y[put(y, rows).bool()],
    "either": lambda y, rows: y[torch.where(put(y, rows[:40]) | put(y, rows[40:]))[0]],
    "both": lambda y, rows: y[put(y, rows).bool() & (y[:, 0] > -1e9)],
    "scatter": lambda y, rows: y[y.new_zeros(len(y)).scatter(0, rows, 1.0) > 0],
    "whole rows": lambda y, rows: y[torch.zeros_like(y).index_fill_(0, rows, 1) != 0].view(-1, 32),
    "broadcast": lambda y, rows: y[put(y, rows).bool()[:, None].expand_as(y) & (y > -1e9)].view(-1, 32),
    "overwritten": lambda y, rows: y[put(y, rows).add_(1).bool()],
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_mask_selects_at_least_what_a_sampler_marked_and_no_more_where_that_is_known(name, device):
    sizes = Spy()

    def sampled(y):
        chosen = SAMPLERS[name](y, torch.where(y[:, 0] > 0)[0][:64])
        sizes.append(len(chosen))
        return chosen

    model, x = Steered(sampled).to(device), X.to(device)
    model(x)
    fxmem.analyze(model, x, device=device)
    assert set(sizes[1:]) == {len(X) if name == "broadcast" else sizes[0]}


def test_an_integer_tensor_in_a_format_string_gives_its_number():
    class Keyed(nn.ModuleDict):
        def forward(self, x, choice):
            return self[f"expert_{choice[0]}"](x)

    def build():
        experts = {f"expert_{index}": nn.Linear(8, 8 * 4**index) for index in range(3)}
        return Keyed(experts), (torch.randn(64, 8), torch.tensor([2]))

    predicted = fxmem.analyze(*build(), device="cpu").peak_bytes
    assert predicted == pytest.approx(fxmem.measure(*build(), device="cpu").peak_bytes, rel=0.001)


@pytest.mark.parametrize("device", ["cpu", "T4"])
@pytest.mark.parametrize(
    "gather",
    [
        lambda n: torch.tensor([n, n], device=n.device).sum(),
        lambda n: torch.as_tensor([[n * 1.5, n / 2]]).sum(),
        lambda n: n.new_tensor([n, n]).sum(),
        lambda n: torch.LongTensor([2 * n]),
        lambda n: torch.tensor([n > 0] * 200).sum(),
    ],
)
def test_a_tensor_made_from_a_list_of_scalar_tensors_has_their_values(gather, device):
    class Repeated(nn.Linear):
        def forward(self, x, n):
            return super().forward(x).repeat(int(gather(n)), 1)

    report = fxmem.analyze(Repeated(8, 8), (torch.randn(64, 8), torch.tensor(100)), device=device)
    assert [64 * 200, 8] in [tensor["shape"] for tensor in report.to_dict()["largest_tensors"]]
    assert not any("assumed" in warning for warning in report.warnings)


def durations(y):
    return (y[:, 0].detach() + 6).round().long()


SIZED = {
    "repeats": lambda y: y.repeat_interleave(durations(y), dim=0),
    "a total": lambda y: y.new_ones(max(int(durations(y).sum()), 16), 1) * y[0],
    "a float": lambda y: y.new_ones(int(y.abs().sum().item() / 4), 1) * y[0],
    "a list": lambda y: torch.cat([y.repeat(count, 1) for count in durations(y)[:2].tolist()]),
    "too short at 1": lambda y: F.avg_pool1d(y.new_ones(1, int(durations(y).sum())) * y[0, 0], 500),
}


@pytest.mark.parametrize("name", SIZED)
def test_a_size_that_the_weights_set_is_worked_out_or_refused(name):
    model = Steered(lambda y: SIZED[name](y).exp().mean())
    step = {"optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0), "device": "cpu"}
    measured = fxmem.measure(model, X, **step).peak_bytes
    assert fxmem.analyze(model, X, **step).peak_bytes == pytest.approx(measured, rel=0.01)
    with pytest.raises(fxmem.CaptureError, match=r"size in the step depends|guess may be the cause"):
        fxmem.plan(model.to("meta"), X, budget="1GiB", **step)


def test_a_number_that_sets_no_size_needs_no_weights():
    def logged(y):
        return y.repeat(1, 16).exp() if y.mean().item() > 2 else y * y.abs().max().item()

    report = fxmem.analyze(Steered(logged).to("meta"), X, device="cpu")
    assert report.peak_bytes > 16 * X.nbytes
