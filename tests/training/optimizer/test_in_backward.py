import contextlib
import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, StepLR
from torch.utils.checkpoint import checkpoint

import fxmem
from tests.training.loops import IN_BACKWARD, LOWEST, adamw, assert_trains_alike, batch, mlp, sgd, steps, turn
from tests.truth import assert_exact


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.unused = (nn.Linear(16, 16) for _ in range(3))
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def test_groups_tied_weights_and_unused_parameters_train_alike(device):
    model = Custom(lambda m, x: m.second(m.first(x).tanh())).to(device)
    model.second.weight = model.first.weight

    def grouped(model):
        vectors, matrices = ([p for p in model.parameters() if p.dim() == dim] for dim in (1, 2))
        return torch.optim.AdamW([{"params": vectors, "weight_decay": 0, "lr": 0.1}, {"params": matrices}])

    assert_trains_alike(model, grouped, steps(5), IN_BACKWARD, tolerance=0)


@pytest.mark.parametrize("made_before", [True, False])
def test_schedulers_work_inside_the_block_and_after_it(made_before):
    model = mlp()
    plain = copy.deepcopy(model)
    for subject in (plain, model):
        optimizer = adamw(subject)
        make = functools.partial(OneCycleLR, optimizer, 0.1, 10)
        scheduler = make() if made_before else None
        torch.manual_seed(1)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for config in (IN_BACKWARD, None, IN_BACKWARD) if subject is model else (None,) * 3:
                with fxmem.optimize(subject, optimizer, config) if config else torch.enable_grad():
                    scheduler = scheduler or make()
                    turn(subject, optimizer, *batch())
                    scheduler.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_step_hooks_fire_once_and_the_state_loads_and_parameters_can_join():
    def loop(model, optimizer):
        model[0].requires_grad_(False)
        steps(1)(model, optimizer)
        calls = []
        optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        optimizer.register_step_post_hook(lambda *_: calls.append("after"))
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.1})
        optimizer.param_groups[0]["lr"] = 0.05
        steps(2)(model, optimizer)
        assert calls == ["before", "after"] * 2

    assert_trains_alike(mlp(), lambda model: adamw(model[1:]), loop, IN_BACKWARD, tolerance=0)


@pytest.mark.parametrize("owner", ["model", "optimizer"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_parameter_that_is_used_now_and_then_trains_alike_however_gradients_are_zeroed(owner, set_to_none):
    def loop(model, optimizer):
        for rows in (8, 7, 8, 7):
            (model if owner == "model" else optimizer).zero_grad(set_to_none)
            model(batch(rows)[0]).sum().backward()
            optimizer.step()

    model = Custom(lambda m, x: m.first(x) if len(x) % 2 else m.second(m.first(x)))
    assert_trains_alike(model, sgd, loop, IN_BACKWARD, tolerance=0)


def detached(m, x):
    return m.second(m.first(x).tanh() @ m.second.weight.detach())


def through_data(m, x):
    return m.second(m.first(x).tanh() @ m.second.weight.data)


def recomputed(m, x):
    return m.second(checkpoint(lambda x: (m.first(x) @ m.second.weight.data).tanh(), x, use_reentrant=False))


def on_other_batches_only(m, x):
    return through_data(m, x) if len(x) == 8 else m.second(m.first(x))


def reentrant(m, x):
    return checkpoint(m.second, m.first(x), use_reentrant=True)


@pytest.mark.parametrize("function", [detached, through_data, recomputed, on_other_batches_only, reentrant])
def test_a_weight_that_backward_still_needs_waits_for_the_step(function, device):
    model, sample = Custom(function).to(device), batch(4, device=device)[0]
    assert_trains_alike(model, sgd, steps(), IN_BACKWARD, tolerance=0, sample_input=sample)


def test_a_region_may_end_in_a_weight_that_saves_nothing(device):
    class Block(nn.Sequential):
        def __init__(self):
            super().__init__(*mlp(16, 2))
            self.offset = nn.Parameter(torch.ones(1, 16))

        def forward(self, x):
            return super().forward(x) + self.offset

    model = nn.Sequential(Block(), Block(), Block()).to(device)
    assert assert_trains_alike(
        model, sgd, steps(2, 8192 if device == "cuda" else 512), LOWEST, tolerance=0
    ).plan.regions


class Tied(nn.Module):
    def __init__(self, head=True, in_checkpoint=False, **embedding):
        super().__init__()
        self.embed = nn.Embedding(4096, 32, **embedding)
        self.head, self.in_checkpoint = head, in_checkpoint

    def forward(self, tokens):
        look_up = functools.partial(checkpoint, self.embed, use_reentrant=False)
        hidden = (look_up if self.in_checkpoint else self.embed)(tokens).tanh() + self.embed(tokens[:1])
        return nn.functional.linear(hidden, self.embed.weight) / 32 if self.head else hidden


@pytest.mark.parametrize(
    "keywords",
    [{}, {"padding_idx": 1}, {"scale_grad_by_freq": True}, {"head": False}, {"in_checkpoint": True}],
)
def test_an_embedding_trains_alike(keywords, device):
    def loop(model, optimizer):
        for _ in range(3):
            turn(model, optimizer, torch.randint(4, (8,)).to(device), torch.randint(32, (8,)).to(device))

    assert_trains_alike(Tied(**keywords).to(device), sgd, loop, IN_BACKWARD)


def test_a_tied_embedding_has_one_whole_gradient():
    model, tokens = Tied(), torch.randint(4096, (2,))
    optimizer = torch.optim.SGD(model.parameters())
    with fxmem.optimize(model, optimizer, IN_BACKWARD, tokens):
        on_card = fxmem.analyze(model, tokens, optimizer=optimizer, device="T4")
        reports = assert_exact(model, tokens, optimizer=optimizer), on_card
    for report in reports:
        assert report.peak_bytes - report.breakdown["overhead"] < 2.5 * model.embed.weight.nbytes


def test_waiting_weights_are_predicted():
    model, (inputs, _) = Custom(recomputed), batch()
    optimizer = adamw(model)
    with fxmem.optimize(model, optimizer, IN_BACKWARD, inputs):
        assert_exact(model, inputs, optimizer=optimizer)


def test_weights_move_during_backward_also_while_a_state_dict_is_kept(device):
    model = mlp().to(device)
    with fxmem.optimize(model, optimizer := sgd(model), IN_BACKWARD):
        turn(model, optimizer, *batch(device=device))
        kept = model.state_dict()
        before = copy.deepcopy(kept)
        model(batch(device=device)[0]).sum().backward()
        assert not any(torch.equal(kept[name], before[name]) for name in kept)
        optimizer.step()


def backward(model, **keywords):
    loss = model(batch()[0]).sum()
    loss.backward(**keywords)
    return loss


def with_a_scaler(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(batch()[0]).sum()).backward()
    scaler.step(optimizer)


def on_other_weights(model, _):
    losses = [block(batch()[0]).sum() for block in model[:2]]
    for loss in losses:
        loss.backward()


def in_two_reentrant_checkpoints(model, _):
    x = batch()[0].requires_grad_()
    checkpoint(model[0], checkpoint(model[0], x, use_reentrant=True), use_reentrant=True).sum().backward()


REFUSED = [
    (lambda m, o: (backward(m), backward(m)), "accumulation"),
    (lambda m, o: (backward(m), o.step(), backward(m)), "accumulation over steps"),
    (lambda m, o: backward(m, retain_graph=True).backward(), "second backward"),
    (on_other_weights, "second backward"),
    (lambda m, o: (backward(m), nn.utils.clip_grad_norm_(m.parameters(), 1)), "clipping"),
    (lambda m, o: (backward(m), nn.utils.clip_grad_value_(m.parameters(), 1)), "`.grad`"),
    (lambda m, o: (backward(m), o.step(), m[0][0].bias.grad.data.tolist()), "`.grad`"),
    (with_a_scaler, "GradScaler"),
    (lambda m, o: o.step(lambda: backward(m)), "closure"),
    (in_two_reentrant_checkpoints, "reentrant"),
    (lambda m, o: (backward(m), o.param_groups[0].update(lr=1), o.step()), "learning rate"),
    (lambda m, o: (backward(m), o.zero_grad()), "skipped"),
    (lambda m, o: (backward(m), m.zero_grad(), o.step()), "dropping"),
    (lambda m, o: (backward(m), m[0][0].bias.detach().mul_(2), o.step()), "changing a weight"),
    (lambda m, o: (backward(m), m[0][0].bias.data.mul_(2), o.step()), "through `.data`"),
    (lambda m, o: (backward(m), m[0][0].weight.detach().numpy().fill(0), o.step()), "NumPy"),
    (
        lambda m, o: (backward(m), setattr(m[0][0].bias, "data", torch.ones_like(m[0][0].bias)), o.step()),
        "storage",
    ),
    (lambda m, o: (backward(m), o.step(), o.step()), "second optimizer.step"),
    (lambda m, o: backward(m, create_graph=True), "create_graph"),
    (lambda m, o: backward(m), "no optimizer.step"),
]


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(("loop", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_loop_that_would_train_differently_is_refused(loop, cause):
    model = mlp(16, 2)
    optimizer = adamw(model)
    with pytest.raises(fxmem.RewriteError, match=cause), fxmem.optimize(model, optimizer, IN_BACKWARD):
        loop(model, optimizer)
    optimizer.zero_grad()
    turn(model, optimizer, *batch())


@pytest.mark.parametrize("when", ["before backward", "in backward", "before the step", "after the step"])
def test_weight_decay_through_data_trains_alike_or_is_refused(when, device):
    def loop(model, optimizer):
        def decay(now):
            if now == when:
                model[-1][0].weight.data.mul_(0.5)

        for _ in range(2):
            x = batch()[0].to(device).requires_grad_()
            x.register_hook(lambda _: decay("in backward"))
            loss = model(x).sum()
            decay("before backward")
            loss.backward()
            decay("before the step")
            optimizer.step()
            decay("after the step")
            optimizer.zero_grad()

    is_refused = when in ("in backward", "before the step")
    with pytest.raises(fxmem.RewriteError, match="NumPy") if is_refused else contextlib.nullcontext():
        assert_trains_alike(mlp().to(device), adamw, loop, IN_BACKWARD, tolerance=0)


def test_a_scheduler_that_fills_a_tensor_before_the_step_is_refused():
    model = mlp(16, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.1))
    scheduler = StepLR(optimizer, 1)
    with (
        pytest.raises(fxmem.RewriteError, match="learning rate"),
        fxmem.optimize(model, optimizer, IN_BACKWARD),
    ):
        turn(model, optimizer, *batch())
        backward(model)
        scheduler.step()
        optimizer.step()


def test_what_is_known_in_advance_is_refused_in_advance():
    model = mlp()
    for optimizer, keywords, cause in [
        (None, {}, "needs the optimizer"),
        (torch.optim.LBFGS(model.parameters()), {}, "LBFGS"),
        (adamw(model), {"accumulation": 2}, "accumulation"),
    ]:
        with pytest.raises(fxmem.InputError, match=cause):
            fxmem.optimize(model, optimizer, IN_BACKWARD, **keywords)
