"""Each part of a plain model's run, against a real one."""

import functools

import pytest
import torch
from torch import nn

import fxmem
from benchmarks.meter import true_peak
from fxmem.analysis.roofline import costs
from tests.truth import without_absent_workspaces, without_profiling

close = functools.partial(pytest.approx, rel=0.03)


@pytest.fixture(autouse=True)
def workspaces(monkeypatch):
    without_absent_workspaces(monkeypatch)


def mlp():
    linear = functools.partial(nn.Linear, bias=False)  # the CUDA lane lacks the scratch of a bias's gradient
    return nn.Sequential(linear(64, 512), nn.GELU(), linear(512, 512), nn.GELU(), linear(512, 64))


def train(model, batch, optimizer):
    output = model(**batch).loss if isinstance(batch, dict) else model(batch).square().mean()
    output.backward()
    optimizer.step()
    optimizer.zero_grad()


def peak_of(device, make, part, steps=1):
    """The true peak of `part(model, batch, optimizer)` after some steps."""

    def build():
        model, batch = make()
        batch = {k: v.to(device) for k, v in batch.items()} if isinstance(batch, dict) else batch.to(device)
        objects = model.to(device), batch, torch.optim.AdamW(model.parameters())
        calls = [lambda: part(*objects), lambda: [train(*objects) for _ in range(steps)]]
        return lambda: without_profiling(calls.pop())

    return true_peak(build, device)


def test_a_plain_run_is_its_first_step_and_its_steady_one(device):
    def make():
        return mlp(), torch.randn(1024, 64)

    report = fxmem.analyze(*make(), step=train, device=device)
    first, steady = (peak_of(device, make, train, steps) for steps in (0, 1))
    assert report.run_peaks == {"first step": close(first), "step": close(steady)} and first < 0.9 * steady
    assert report.binding_part == "step" and report.host_bytes == 0 and "part of the run" not in str(report)


def test_evaluation_of_a_plain_model(device):
    def make():
        return mlp(), torch.randn(8, 64)

    @torch.no_grad()
    def evaluate(model, *_):
        for _ in range(3):
            output = model(torch.randn(4096, 64, device=device))
        return output

    report = fxmem.analyze(*make(), step=train, device=device, evaluate=torch.randn(4096, 64))
    assert report.run_peaks["evaluation"] == close(peak_of(device, make, evaluate))


def test_the_part_that_binds_decides_and_is_named(tmp_path):
    given = mlp(), torch.randn(8, 64)
    alone = fxmem.analyze(*given, device="T4")
    report = fxmem.analyze(*given, device="T4", evaluate=torch.empty(2**22, 64, device="meta"))
    assert alone.fits and (report.fits, report.verdict) == (False, "does not fit")
    assert report.peak_bytes == alone.peak_bytes and report.reserved_upper_bound_bytes > 16 * 2**30
    loaded = fxmem.Report.load(report.save(tmp_path / "report.json"))
    for text in (str(report), report._repr_html_(), str(loaded)):
        assert "does not fit the T4 (evaluation takes 1" in text and "Evaluate in smaller batches" in text
    assert (loaded.run_peaks, loaded.binding_part) == (report.run_peaks, "evaluation")
    assert not any(item.fits for item in report.advice) and "evaluation" in report.advice.notes[0]
    assert loaded.step_seconds == report.step_seconds
    with pytest.raises(fxmem.BudgetError, match="the run's evaluation takes"):
        fxmem.fit(*given, device="T4", evaluate=torch.empty(2**22, 64, device="meta"))


def test_a_part_that_cannot_be_followed_is_not_said_to_fit():
    report = fxmem.analyze(mlp(), torch.randn(8, 64), device="T4", evaluate=torch.randn(8, 63))
    assert report.verdict == "may not fit" and "evaluation" not in report.run_peaks
    assert any("evaluation could not be followed" in warning for warning in report.warnings)


@pytest.mark.parametrize("resume", [True, "cpu"])
def test_saving_and_resuming(device, resume, tmp_path):
    def make():
        return mlp(), torch.randn(8, 64)

    def save(model, _, optimizer):
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "saved")

    def load(model, batch, optimizer):
        checkpoint = torch.load(tmp_path / "saved", map_location=None if resume is True else resume)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        train(model, batch, optimizer)

    peaks = fxmem.analyze(*make(), step=train, device=device, resume=resume).run_peaks
    assert peaks["save"] == close(peak_of(device, make, save))
    assert peaks["resume"] == close(peak_of(device, make, load, steps=0))
    assert (peaks["resume"] > 1.1 * peaks["step"]) == (resume is True or device == "cpu")


def test_a_paged_optimizer_resumes_onto_the_gpu():
    pytest.importorskip("bitsandbytes")
    report = fxmem.analyze(
        mlp(), torch.randn(8, 64), optimizer="paged_adamw_32bit", device="T4", resume="cpu"
    )
    assert report.run_peaks["resume"] == report.peak_bytes + report.paged_bytes
    assert report.host_bytes == report.paged_bytes == 2 * 4 * 512 * 512


def test_an_optimizer_that_has_stepped_resumes_like_a_new_one():
    model, batch = mlp(), torch.randn(8, 64)
    optimizer, peaks = torch.optim.AdamW(model.parameters()), []
    for _ in range(2):
        report = fxmem.analyze(model, batch, optimizer=optimizer, device="T4", resume=True)
        peaks.append(report.run_peaks["resume"])
        train(model, batch, optimizer)
    assert peaks[0] == peaks[1]


def language_model(kind):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "vocab_size": 64, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, **{"sliding_window": 16} if kind == "mistral" else {}
    )
    ids = torch.randint(1, 64, (1, 4))
    return transformers.AutoModelForCausalLM.from_config(config), {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        ("llama", {"do_sample": True}),
        ("llama", {"num_beams": 2}),
        ("llama", {"use_cache": False}),
        ("llama", {"cache_implementation": "static", "disable_compile": True}),
        ("mistral", {}),
    ],
    ids=["sampling", "beams", "no cache", "static cache", "sliding window"],
)
@pytest.mark.slow(after=1)
def test_generation_meets_its_full_cache(kind, keywords):
    prompts = torch.randint(1, 64, (32, 4))
    mask = (torch.arange(4) >= torch.arange(32)[:, None] % 2).long()
    keywords = {"input_ids": prompts, "attention_mask": mask, "max_new_tokens": 24, **keywords}

    def generate(model, *_):
        model.eval().generate(**{k: v.clone() if torch.is_tensor(v) else v for k, v in keywords.items()})

    make = functools.partial(language_model, kind)
    report = fxmem.analyze(*make(), step=train, device="cpu", generate=keywords)
    assert report.run_peaks["generation"] == close(peak_of("cpu", make, generate))
    assert report.binding_part == "generation"


def test_fit_leaves_room_to_generate_from_each_batch():
    model, batch = language_model("llama")
    settings = {"device": "cpu", "generate": {"max_new_tokens": 2000}}
    budget = fxmem.analyze(model, {k: v.repeat(3, 1) for k, v in batch.items()}, **settings).run_peaks[
        "generation"
    ]
    found = fxmem.fit(model, batch, budget=budget, **settings)
    assert found.batch_size == 3 and "The limit is the run's generation" in " ".join(found.warnings)


@pytest.mark.parametrize(
    "keywords", [{"resume": "yes"}, {"generate": 5}, {"generate": {}}, {"evaluate": True}], ids=str
)
def test_wrong_keywords_are_named(keywords):
    with pytest.raises(fxmem.InputError, match=f"^{next(iter(keywords))}="):
        fxmem.analyze(mlp(), torch.randn(8, 64), **keywords)


def test_the_time_counts_every_micro_batch():
    def report(accumulation):
        return fxmem.analyze(mlp(), torch.randn(4096, 64), device="T4", accumulation=accumulation)

    one, two, many = map(report, (1, 2, 16))
    assert one.step_seconds == pytest.approx(
        sum(cost.seconds for cost in costs(one.graph, one._timeline.card))
    )
    assert many.step_seconds == pytest.approx(
        one.step_seconds + 15 * (two.step_seconds - one.step_seconds), rel=0.1
    )
    assert "a roofline estimate" in str(one)


def test_the_host_holds_what_a_loop_offloads():
    def on_host(model, batch, optimizer):
        with torch.autograd.graph.save_on_cpu():
            output = model(batch)
        output.sum().backward()

    batch = torch.randn(4096, 64)
    report = fxmem.analyze(nn.Linear(64, 8), batch, step=on_host, device="T4")
    assert report.host_bytes == batch.nbytes and "1.0 MiB offloaded" in str(report)
