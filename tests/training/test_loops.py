"""Loops that are more than one call of one model keep their budgets, with eager's gradients."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from benchmarks.meter import true_peak
from fxmem.training import model_patch
from fxmem.training.loop.calls import least_padded, look_at
from fxmem.training.replan import is_covered
from fxmem.training.scope import arranging
from tests.truth import without_absent_workspaces

ROWS = 512


def tower(depth=3):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(depth))
    )


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def gan(models, x, optimizers):
    (generator, critic), (first, second) = models, optimizers
    fake = generator(x)
    (F.softplus(-critic(x)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
    update(second)
    F.softplus(-critic(fake)).mean().backward()
    update(first)
    second.zero_grad()


def penalised_gan(models, x, optimizers):
    """It freezes the network that rests, and takes a gradient of a gradient."""
    (generator, critic), (first, second) = models, optimizers
    generator.requires_grad_(False), critic.requires_grad_(True)
    fake = generator(x).requires_grad_()
    (slope,) = torch.autograd.grad(critic(fake).sum(), fake, create_graph=True)
    (slope.square().mean() - critic(x).mean()).backward()
    update(second)
    generator.requires_grad_(True), critic.requires_grad_(False)
    critic(generator(x)).mean().backward()
    update(first)


def distillation(models, x, optimizers):
    student, teacher = models
    with torch.no_grad():
        wanted = teacher(x)
    F.mse_loss(student(x), wanted).backward()
    update(optimizers[0])


def towers(model, x, optimizer):
    (model["image"](x) - model["text"](x)).square().mean().backward()
    update(optimizer)


def views(model, x, optimizer):
    """The loss's matrix takes a good part of the peak."""
    logits = model(x)[::2] @ model(-x)[::4].T
    F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long, device=x.device)).backward()
    update(optimizer)


def pair():
    return [tower(), tower()]


def towers_by_name():
    return nn.ModuleDict({"image": tower(), "text": tower()})


def train(make, step, enter, device="cpu", rows=(ROWS, ROWS)):
    """Return the peak of the last step, and the weights after it. None in `rows` is no step."""
    kept = []

    def build():
        torch.manual_seed(0)
        models, sizes = make(), iter(rows)
        networks = nn.ModuleList(models if isinstance(models, list) else [models]).to(device)
        optimizers = [sgd(each) for each in models] if isinstance(models, list) else sgd(models)
        kept.append(networks)
        enter(models, optimizers)

        def turn():
            if (size := next(sizes)) is not None:
                step(models, torch.linspace(-1, 1, 8 * size, device=device).view(-1, 8), optimizers)

        for _ in rows[2:]:
            turn()
        return turn

    peak = true_peak(build, device)
    return peak, fxmem.detach(kept[0]).state_dict()


def assert_kept(make, step, share, enter=None, device="cpu", rows=(ROWS, ROWS)):
    def together(models, optimizers, budget):
        fxmem.wrap(models, budget=budget, optimizer=optimizers)

    eager, expected = train(make, step, lambda *_: None, device, rows)
    budget = int(share * eager)
    peak, weights = train(make, step, lambda *pair: (enter or together)(*pair, budget), device, rows)
    assert peak <= budget
    torch.testing.assert_close(weights, expected)


@pytest.fixture
def plannings(monkeypatch):
    seen, arrange = [], arranging.arrange
    monkeypatch.setattr(arranging, "arrange", lambda *given: seen.append(1) or arrange(*given))
    return seen


@pytest.mark.parametrize(
    ("make", "step", "share"),
    [
        (pair, gan, 0.6),
        (pair, penalised_gan, 0.95),
        (pair, distillation, 0.8),
        (towers_by_name, towers, 0.6),
        (tower, views, 0.7),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_the_first_step_shows_later_steps_are_planned_for(make, step, share, device, monkeypatch):
    without_absent_workspaces(monkeypatch)
    assert_kept(make, step, share, device=device)


@pytest.mark.parametrize(
    "loss",
    [lambda logits: F.cross_entropy(logits, torch.arange(ROWS)), lambda logits: logits.abs().mean()],
    ids=["cross-entropy", "element-wise"],
)
def test_logits_that_a_variable_holds_and_their_temporaries_are_counted(loss):
    def contrastive(model, x, optimizer):
        z = model(x)
        logits = z @ z.T
        loss(logits).backward()
        update(optimizer)

    assert_kept(lambda: tower(3), contrastive, 0.92)


def test_one_of_several_networks_gets_regions_for_a_gradient_cached_step():
    def cached(models, x, optimizers):
        fxmem.accumulate(models[0], x, micro_batch=ROWS // 2, loss=lambda z: (z.T @ z).square().mean() / ROWS)
        update(optimizers[0])

    assert_kept(lambda: [tower(2), tower(1)], cached, 0.9)


@pytest.mark.parametrize(
    "loss", [F.mse_loss, lambda z, y: (z @ y.T).logsumexp(1).mean()], ids=["mean", "mixing"]
)
def test_accumulate_passes_the_gradient_on_to_what_made_the_batch(loss):
    stem, model, x = tower(1), tower(1), torch.randn(7, 8)
    weights = [*stem.parameters(), *model.parameters()]
    expected = torch.autograd.grad(loss(model(stem(x)), stem(-x)), weights)
    fxmem.accumulate(model, stem(x), micro_batch=3, loss=loss, target=stem(-x))
    torch.testing.assert_close([weight.grad for weight in weights], list(expected))


@pytest.mark.parametrize(
    "limit", [{"budget": "1MiB", "device": "cpu"}, {"device": "T4"}], ids=["budget", "gpu"]
)
def test_no_batch_keeps_a_limit_with_the_momentum_of_a_sparse_gradient(limit):
    model = nn.EmbeddingBag(64, 4, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    with pytest.raises(fxmem.BudgetError, match="momentum"):
        fxmem.fit(model, torch.randint(64, (4, 2)), optimizer=optimizer, **limit)


def test_networks_that_are_wrapped_one_by_one_count_each_other():
    def one_by_one(models, optimizers, budget):
        for model, optimizer in zip(models, optimizers, strict=True):
            fxmem.wrap(model, budget=budget, optimizer=optimizer)

    assert_kept(pair, gan, 0.6, one_by_one)


def test_with_a_step_the_first_one_keeps_the_budget_and_nothing_is_planned_again(plannings):
    def with_step(models, optimizers, budget):
        fxmem.wrap(models, None, torch.zeros(ROWS, 8), budget=budget, optimizer=optimizers, step=gan)

    assert_kept(pair, gan, 0.65, with_step, rows=(None, ROWS))
    assert len(plannings) == 1


def test_with_a_sample_the_first_step_leaves_room_for_a_second_view():
    def with_sample(model, optimizer, budget):
        fxmem.wrap(model, None, torch.zeros(ROWS, 8), budget=budget, optimizer=optimizer)

    def two_views(model, x, optimizer):
        F.mse_loss(model(x), model(-x)).backward()
        update(optimizer)

    assert_kept(tower, two_views, 0.6, with_sample, rows=(None, ROWS))


def test_a_larger_batch_is_planned_for_in_the_whole_loop_before_it_runs(plannings):
    assert_kept(towers_by_name, towers, 0.6, rows=(ROWS // 2, ROWS // 4, ROWS // 2, ROWS))
    assert len(plannings) == 2


def test_gradients_that_are_zeroed_late_are_counted():
    def late(model, x, optimizer):
        loss = model(x).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    model, x = tower(2), torch.randn(64, 8)
    with fxmem.optimize(model, optimizer := sgd(model), budget="1GiB") as handle:
        late(model, x, optimizer)
        late(model, x, optimizer)
    report = fxmem.analyze(model, x, optimizer=optimizer, accumulation=2, device="cpu")
    assert handle.plan.baseline_peak_bytes == report.peak_bytes


def test_a_loop_that_cannot_keep_its_budget_raises_and_a_block_leaves_no_trace():
    models, engine = [tower(1), tower(1)], torch.autograd._engine_run_backward
    before = [dict(vars(module)) for model in models for module in model.modules()]
    optimizers = [sgd(model) for model in models]
    with pytest.raises(fxmem.BudgetError, match="step="), fxmem.optimize(models, optimizers, budget="100KiB"):
        gan(models, torch.randn(ROWS, 8), optimizers)
    assert [dict(vars(module)) for model in models for module in model.modules()] == before
    assert torch.autograd._engine_run_backward is engine and "step" not in vars(optimizers[0])


def test_analyze_takes_lists_and_names_what_is_wrong_with_them():
    models, x = [tower(1), tower(1)], torch.randn(64, 8)
    step = {"step": gan, "optimizer": [sgd(model) for model in models], "device": "cpu"}
    assert fxmem.analyze(models, x, **step).peak_bytes == pytest.approx(
        fxmem.measure(models, x, **step).peak_bytes, abs=512
    )
    for call, text in [
        (lambda: fxmem.analyze(models, x), "needs step="),
        (lambda: fxmem.wrap(models, None, x), "needs step="),
        (lambda: fxmem.wrap([]), "not nothing"),
        (lambda: fxmem.wrap(models[:1] * 2), "twice"),
        (lambda: fxmem.wrap(models, optimizer=["adam", "sgd"]), "instances"),
    ]:
        with pytest.raises(fxmem.InputError, match=text):
            call()


def test_a_copy_of_a_watched_recurrent_layer_is_its_own():
    model = fxmem.wrap(nn.ModuleDict({"rnn": nn.GRU(4, 4)}))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin["rnn"](torch.randn(2, 4))[0].sum().backward()
        assert twin["rnn"].weight_hh_l0.grad is not None and model["rnn"].weight_hh_l0.grad is None
    fxmem.detach(model)


class Masked(nn.Module):
    """Its layers are regions only in its own graph."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))

    def forward(self, batch):
        x = batch["x"]
        for layer in self.layers:
            x = F.gelu(layer(x))
        return x.sum()


@pytest.mark.slow
def test_kinds_of_call_that_alternate_are_planned_for_and_traced_once(plannings, monkeypatch, caplog):
    model, x, mask = fxmem.wrap(Masked(), budget="80%"), torch.randn(ROWS, 8), torch.ones(2, 4)
    batches = [{"x": x, "attention_mask": mask}, {"x": x, "attention_mask": mask.tril()}, {"x": x}]
    for _ in range(2):
        for batch in batches:
            model(batch).backward()
            model.zero_grad()
        monkeypatch.setattr(model_patch, "install", None)
    assert len(plannings) == 3 and not caplog.text
    monkeypatch.undo()
    before = fxmem.handle_of(model).plan
    model.layers[3].register_forward_hook(lambda _, __, output: output.exp().exp())
    model(batches[0])
    assert fxmem.handle_of(model).plan.baseline_peak_bytes > before.baseline_peak_bytes


def test_a_field_that_forward_never_reads_keeps_the_budget_and_is_soon_taken_for_data(plannings):
    class Indexed(nn.Module):
        def __init__(self):
            super().__init__()
            self.image, self.text = tower(1), tower(2)

        def forward(self, batch):
            return self.text(self.image(batch["x"])).mean()

    indices = iter(range(100))

    def step(model, x, optimizer):
        model({"x": x, "index": next(indices)}).backward()
        update(optimizer)

    assert_kept(Indexed, step, 0.8, rows=[ROWS] * 8)
    assert len(plannings) <= 4


def test_a_detectors_smaller_images_may_be_a_larger_batch():
    class Detector(nn.Sequential):
        def forward(self, images):
            scaled = [F.interpolate(i[None], scale_factor=16 / min(i.shape[1:]))[0] for i in images]
            height, width = (max(image.shape[dim] for image in scaled) for dim in (1, 2))
            padded = [F.pad(i, (0, width - i.shape[2], 0, height - i.shape[1])) for i in scaled]
            return super().forward(torch.stack(padded).movedim(1, -1)).sum()

    model = fxmem.wrap(Detector(*tower(1)), budget="150%")
    model([torch.rand(8, 32, 32), torch.rand(8, 32, 32)])
    with pytest.raises(fxmem.BudgetError):
        model([torch.rand(8, 16, 32), torch.rand(8, 32, 16)])
    mixed = ((3, 20, 40), (3, 40, 20))
    assert is_covered(((3, 20, 10), (3, 20, 30)), mixed, True) and not is_covered(mixed[::-1], mixed, False)


def test_flash_attention_is_planned_for_the_fullest_padded_batch():
    model = nn.Identity()
    model.config = type("Config", (), {"_attn_implementation": "flash_attention_2"})
    batch = {"attention_mask": torch.ones(4, 4).tril()}
    fullest = least_padded(model, batch)
    assert fullest["attention_mask"].sum() == 15 and look_at(fullest).kind == look_at(batch).kind
