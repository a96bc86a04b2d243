import gc
import json
import linecache
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.checkpoint import checkpoint_sequential

import fxmem
from fxmem.analysis import Prediction, simulate
from fxmem.analysis.waste import find_waste
from fxmem.devices.catalogue import resolve_device
from tests.recordings import random_recording
from tests.truth import SCALARS

ROWS, WIDTH = 512, 64
OUTPUT = ROWS * WIDTH * 4
GRADIENTS = 4 * (WIDTH + 1) * WIDTH * 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = (layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU()))
        self.layers = nn.Sequential(*hidden, nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return self.layers(x)


def batch():
    return torch.randn(ROWS, WIDTH), torch.randint(WIDTH, (ROWS,))


def waste_of(step, device="cpu", model=Net):
    return fxmem.analyze(model(), batch(), step=step, device=device).waste


def measured(step):
    return fxmem.measure(Net(), batch(), step=step, device="cpu").peak_bytes


def code_at(finding):
    return linecache.getline(finding.file, finding.line).strip()


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def clean(model, data, optimizer):
    loss = F.cross_entropy(model(data[0]), data[1])
    loss.backward()
    update(optimizer)
    return loss


def holds_the_output(model, data, optimizer):
    output = model(data[0])
    loss = F.cross_entropy(output, data[1])
    loss.backward()
    update(optimizer)


def holds_a_scratch_tensor(model, data, optimizer):
    distances = data[0] @ data[0].T
    scale = distances.mean()
    (F.cross_entropy(model(data[0]), data[1]) * scale).backward()
    update(optimizer)


def returns_the_output(model, data, optimizer):
    output = model(data[0])
    F.cross_entropy(output, data[1]).backward()
    update(optimizer)
    return output


def clears_late(model, data, optimizer):
    loss = F.cross_entropy(model(data[0]), data[1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def keeps_zeros(model, data, optimizer):
    F.cross_entropy(model(data[0]), data[1]).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def evaluates(model, data, optimizer):
    clean(model, data, optimizer)
    model.eval()
    guesses = model(data[0].repeat(4, 1)).argmax(1)
    model.train()
    return guesses.sum().item()


def evaluates_without_gradients(model, data, optimizer):
    clean(model, data, optimizer)
    with torch.no_grad():
        return model(data[0].repeat(4, 1)).argmax(1).sum().item()


def retains(model, data, optimizer):
    loss = F.cross_entropy(model(data[0]), data[1])
    loss.backward(retain_graph=True)
    update(optimizer)
    return loss


@pytest.mark.parametrize(
    ("step", "kind", "code", "size", "fixed"),
    [
        (holds_the_output, "held", "output = model(", OUTPUT, clean),
        (holds_a_scratch_tensor, "held", "distances =", ROWS * ROWS * 4, clean),
        (returns_the_output, "last_output", "output = model(", OUTPUT, clean),
        (clears_late, "last_gradients", "loss = F.cross_entropy(model(", GRADIENTS, clean),
        (keeps_zeros, "last_gradients", "optimizer.zero_grad(set_to_none=False)", GRADIENTS, clean),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_finding_has_its_line_its_bytes_and_the_saving_of_a_real_run(step, kind, code, size, fixed):
    (finding,) = waste_of(step)
    assert (finding.kind, finding.file, finding.bytes) == (kind, __file__, size)
    assert code_at(finding).startswith(code)
    assert finding.saving_bytes == pytest.approx(measured(step) - measured(fixed), abs=SCALARS)
    (on_a_card,) = waste_of(step, "T4")
    assert (on_a_card.kind, on_a_card.line, on_a_card.bytes) == (kind, finding.line, size)


def test_evaluation_without_no_grad_is_named_at_the_loops_line_and_not_the_models():
    (finding,) = waste_of(evaluates)
    assert finding.kind == "missing_no_grad" and code_at(finding).startswith("guesses = model(")
    assert finding.bytes == 7 * 4 * OUTPUT  # the input, and the results of all layers but the last
    real = measured(evaluates) - measured(evaluates_without_gradients)
    assert finding.saving_bytes == pytest.approx(real, abs=SCALARS)


def test_an_evaluation_loop_with_in_place_activations_is_one_finding():
    def model():
        blocks = ((nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Hardswish(True)) for _ in range(3))
        return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(WIDTH, 2))

    def evaluate(model, data, optimizer):
        model.eval()
        for x in data[0].chunk(2):
            output = model(x)
            output.argmax(1).sum().item()

    (finding,) = waste_of(evaluate, model=model)
    steps = evaluate, torch.no_grad()(evaluate)
    real = [fxmem.measure(model(), batch(), step=step, device="cpu").peak_bytes for step in steps]
    assert finding.kind == "missing_no_grad"
    assert finding.saving_bytes == pytest.approx(real[0] - real[1], rel=0.01)


def test_outputs_kept_beside_losses_are_not_laid_to_the_losses_graphs():
    losses, outputs = [], []

    def step(model, data, optimizer):
        output = model(data[0])
        loss = F.cross_entropy(output, data[1])
        loss.backward()
        update(optimizer)
        losses.append(loss)
        outputs.append(output)

    assert [(finding.kind, finding.bytes, code_at(finding)) for finding in waste_of(step)] == [
        ("growth", OUTPUT, "outputs.append(output)"),
        ("loss_graph", 4, "losses.append(loss)"),
    ]


def test_a_teacher_on_the_students_line_is_found():
    teacher = Net()

    def distils(model, data, optimizer):
        (model(data[0]) - teacher(data[0]).detach()).square().mean().backward()
        update(optimizer)

    (finding,) = waste_of(distils)
    assert finding.kind == "missing_no_grad" and "teacher(data[0])" in code_at(finding)
    teacher.requires_grad_(False)
    assert not waste_of(distils)


def test_a_retained_graph_is_found_with_all_that_it_saved():
    waste = waste_of(retains)
    assert {finding.kind for finding in waste} == {"last_output"}
    assert "retain_graph" in waste[0].message
    assert waste.saving_bytes == pytest.approx(measured(retains) - measured(clean), abs=SCALARS)


def clears_first(model, data, optimizer):
    optimizer.zero_grad()
    F.cross_entropy(model(data[0]), data[1]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def accumulates(model, data, optimizer):
    for x, y in zip(data[0].chunk(4), data[1].chunk(4), strict=True):
        F.cross_entropy(model(x), y).backward()
    update(optimizer)


def only_accumulates(model, data, optimizer):
    F.cross_entropy(model(data[0]), data[1]).backward()


def autocasts(model, data, optimizer):
    with torch.autocast(data[0].device.type, torch.bfloat16):
        loss = F.cross_entropy(model(data[0]), data[1])
    loss.backward()
    update(optimizer)


def checkpoints(reentrant):
    def step(model, data, optimizer):
        x = data[0].clone().requires_grad_() if reentrant else data[0]
        loss = F.cross_entropy(checkpoint_sequential(model.layers, 3, x, use_reentrant=reentrant), data[1])
        del x
        loss.backward()
        update(optimizer)

    return step


def penalises_gradients(model, data, optimizer):
    loss = F.cross_entropy(model(data[0]), data[1])
    loss = loss + sum(
        g.square().sum() for g in torch.autograd.grad(loss, model.parameters(), create_graph=True)
    )
    loss.backward()
    update(optimizer)


def carries_state():
    state = {"hidden": 0}

    def step(model, data, optimizer):
        hidden = model(data[0] + state.pop("hidden"))
        state["hidden"] = hidden.detach()
        F.cross_entropy(hidden, data[1]).backward()
        update(optimizer)

    return step


def logs_numbers():
    log, totals = [], {"loss": 0}

    def step(model, data, optimizer):
        loss = clean(model, data, optimizer)
        log.append(loss.detach())
        totals["loss"] += loss.detach()

    return step


@pytest.mark.parametrize("device", ["cpu", "T4"])
def test_clean_loops_have_no_findings(device):
    steps = [clean, clears_first, accumulates, only_accumulates, autocasts, evaluates_without_gradients]
    steps += [checkpoints(False), checkpoints(True), penalises_gradients, carries_state(), logs_numbers()]
    assert [(step, list(waste)) for step in steps if (waste := waste_of(step, device))] == []


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_librarys_own_variables_are_not_the_loops_waste(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(name, vocab_size=512, use_cache=False, **sizes)
    auto = transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    model, ids = auto.from_config(config), torch.randint(512, (4, 32))

    def tidy(model, ids, optimizer):
        model(ids, labels=ids).loss.backward()
        update(optimizer)

    def tidier(model, ids, optimizer):
        loss = model(ids, labels=ids).loss
        loss.backward()
        update(optimizer)

    def careless(model, ids, optimizer):
        outputs = model(ids, labels=ids)
        outputs.loss.backward()
        update(optimizer)
        return outputs

    assert not fxmem.analyze(model, ids, step=tidy, device="T4").waste
    assert not fxmem.analyze(model, ids, step=tidier, device="cpu").waste
    (finding,) = fxmem.analyze(model, ids, step=careless, device="cpu").waste
    assert (finding.kind, code_at(finding)) == ("last_output", "outputs = model(ids, labels=ids)")
    real = [fxmem.measure(model, ids, step=step, device="cpu").peak_bytes for step in (careless, tidier)]
    assert finding.saving_bytes == pytest.approx(real[0] - real[1], abs=SCALARS)


def really_added_by_a_step(make_step):
    """Return the bytes that the fourth step of a real loop allocates and does not free."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        model, data, step = Net(), batch(), make_step()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            step(model, data, optimizer)
        with record_function("fourth"):
            step(model, data, optimizer)
        del model, data, step, optimizer
        gc.collect()
    events = profiler.profiler.kineto_results.events()
    (window,) = (event for event in events if event.name() == "fourth")
    inside = (event for event in events if window.start_ns() <= event.start_ns() <= window.end_ns())
    return sum(event.nbytes() for event in inside if event.name() == "[memory]")


def collects_losses():
    losses = []

    def step(model, data, optimizer):
        loss = F.cross_entropy(model(data[0]), data[1])
        loss.backward()
        update(optimizer)
        losses.append(loss)

    return step


def sums_validation_losses():
    totals = {"validation": 0}

    def step(model, data, optimizer):
        clean(model, data, optimizer)
        loss = F.cross_entropy(model(data[0]), data[1])
        totals["validation"] += loss

    return step


def collects_outputs():
    outputs = []

    def step(model, data, optimizer):
        output = model(data[0])
        F.cross_entropy(output, data[1]).backward()
        update(optimizer)
        outputs.append(output.detach())

    return step


def concatenates():
    kept = {}

    def step(model, data, optimizer):
        clean(model, data, optimizer)
        kept["inputs"] = torch.cat([kept.get("inputs", data[0][:0]), data[0]])

    return step


@pytest.mark.parametrize(
    ("make_step", "kinds", "code"),
    [
        (collects_losses, ["loss_graph"], "losses.append(loss)"),
        (sums_validation_losses, ["loss_graph", "missing_no_grad"], 'totals["validation"] += loss'),
        (collects_outputs, ["growth"], "outputs.append(output.detach())"),
        (concatenates, ["growth"], 'kept["inputs"] = torch.cat('),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_accumulates_is_what_a_real_step_adds_and_is_warned_of(make_step, kinds, code):
    report = fxmem.analyze(Net(), batch(), step=make_step(), device="cpu")
    assert [finding.kind for finding in report.waste] == kinds
    first = report.waste[0]
    assert code_at(first).startswith(code)
    assert first.bytes == first.growth_bytes == really_added_by_a_step(make_step)
    (warning,) = report.warnings
    assert "more after each step" in warning and __file__ in warning


@pytest.mark.parametrize("start", [lambda: 0.0, lambda: torch.zeros(())], ids=["number", "tensor"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_running_sum_of_training_losses_is_found_though_the_device_does_not_fill(start, in_place):
    totals = [start()]

    def step(model, data, optimizer):
        loss = clean(model, data, optimizer)
        if in_place:
            totals[0] += loss
        else:
            totals[0] = totals[0] + loss

    (finding,) = waste_of(step)
    assert (finding.kind, finding.bytes, finding.growth_bytes) == ("loss_graph", 4, 0)
    assert code_at(finding).startswith("totals[0]") and "host" in finding.message


def test_what_only_the_first_step_keeps_is_held_and_does_not_grow():
    kept = {}

    def step(model, data, optimizer):
        kept.setdefault("first", data[0] * 2)
        clean(model, data, optimizer)

    (finding,) = waste_of(step)
    assert (finding.kind, finding.bytes, finding.saving_bytes) == ("held", OUTPUT, OUTPUT)


def test_the_built_in_loop_is_checked_for_a_model_that_grows_only():
    class Hoarder(Net):
        def __init__(self):
            super().__init__()
            self.history = []

        def forward(self, x):
            self.history.append(x * 2)
            return super().forward(x)

    assert fxmem.analyze(Net(), batch()[0]).waste.sections() == []
    (finding,) = fxmem.analyze(Hoarder(), batch()[0]).waste
    assert (finding.kind, finding.bytes, code_at(finding)) == ("growth", OUTPUT, "self.history.append(x * 2)")


def test_the_warning_says_when_the_card_is_full():
    card = resolve_device("T4")
    report = fxmem.analyze(Net(), batch(), step=collects_outputs(), device=card)
    steps = (card.memory_bytes - card.context_bytes - report.peak_bytes) // OUTPUT + 1
    assert any(f"full within {steps:,} steps" in warning for warning in report.warnings)


def test_waste_is_a_sequence_that_displays_itself_and_keeps_no_model():
    model = Net()
    weight = weakref.ref(model.layers[0].weight)
    report = fxmem.analyze(model, batch(), step=returns_the_output, device="T4")
    del model
    gc.collect()
    assert weight() is None
    waste = report.waste
    assert len(waste) == 1 and waste[-1] is waste[0] and list(waste[:1]) == list(waste)
    assert f"test_waste.py:{waste[0].line}" in repr(waste) and "empty_cache()" in waste._repr_html_()
    assert json.loads(json.dumps(waste.to_dict())) == waste.to_dict()
    assert "No waste found" in repr(waste_of(clean))


def test_a_step_with_no_source_file_is_named_by_number_and_stays_text():
    source = (
        "def step(m, data, o):\n out = m(data[0])\n out.sum().backward()\n o.zero_grad()\n kept.append(out)"
    )
    namespace = {"kept": []}
    exec(compile(source, "<b>cell", "exec"), namespace)
    waste = waste_of(namespace["step"])
    assert [(finding.kind, finding.source) for finding in waste] == [("growth", "<b>cell:2")]
    assert "<b>" not in waste._repr_html_()


@pytest.mark.parametrize("seed", range(20))
def test_emptying_the_cache_frees_no_tensor_and_never_adds_to_what_is_reserved_between_steps(seed):
    timeline = simulate(random_recording(random.Random(seed)), resolve_device("T4"), expandable_segments=True)
    cache = find_waste(Prediction(timeline)).cache
    never, each = cache.never_emptied, cache.emptied_each_step
    assert cache.as_written == never
    assert never.peak_bytes == each.peak_bytes == timeline.peak_bytes
    assert never.allocated_between_steps_bytes == each.allocated_between_steps_bytes
    assert each.allocated_between_steps_bytes <= each.reserved_between_steps_bytes
    assert each.reserved_between_steps_bytes <= never.reserved_between_steps_bytes == timeline.reserved_bytes


def test_the_simulated_empty_cache_is_that_of_a_loop_which_calls_it():
    def empties(model, data, optimizer):
        model(data).sum().backward()
        update(optimizer)
        if calls:
            torch.cuda.empty_cache()

    model, x = nn.Linear(1024, 4096, device="meta"), torch.empty(8192, 1024, device="meta")
    caches = []
    for calls in (False, True):  # noqa: B007
        caches.append(fxmem.analyze(model, x, step=empties, device="T4").waste.cache)
    without, written = caches
    assert without.emptied_each_step == written.as_written != written.never_emptied == without.as_written
    assert without.as_written.driver_calls == 0 < written.as_written.driver_calls
    assert written.as_written.reserved_between_steps_bytes < without.as_written.reserved_between_steps_bytes
    assert waste_of(clean).cache is None
