import gc
import json
import re
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fxmem
from benchmarks.meter import true_peak
from fxmem.planning.advice.combine import LOSSES
from fxmem.planning.advice.variants import EACH_STEP

MIB = 2**20


class Tiny(nn.Module):
    """A language model that computes its own loss."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(500, 32), nn.Linear(32, 500)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in range(2)
        )

    def forward(self, ids, labels):
        hidden = self.embed(ids)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logits = self.head(hidden)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def language(batch=8):
    ids = torch.randint(500, (batch, 128))
    return {"model": Tiny(), "inputs": {"ids": ids, "labels": ids}}


def classifier():
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10))
    inputs, target = torch.randn(64, 256), torch.randint(10, (64,))
    return {"model": model, "inputs": inputs, "target": target, "loss_fn": F.cross_entropy}


def advice_of(names, **step):
    step |= {"loss": names.get("loss_fn"), "target": names.get("target"), "step": names.get("step")}
    return fxmem.analyze(names["model"], names["inputs"], **step).advice


def started(make, snippet):
    """Run a snippet's setup, and return a function that runs its step."""
    names = make()
    names.setdefault("optimizer", torch.optim.AdamW(names["model"].parameters()))
    setup, step = snippet.split(EACH_STEP)
    exec(setup, names)
    return lambda: exec(step, names)


def card(mebibytes, capability=(8, 0)):
    return fxmem.Card(name="Small", memory_bytes=mebibytes * MIB, capability=capability, context_bytes=0)


@pytest.mark.parametrize(
    ("make", "kinds"),
    [
        (language, {"accumulation", "checkpointing", "chunked_loss", "drop_output"}),
        (classifier, {"fused_optimizer"}),
    ],
)
def test_each_snippet_really_gives_its_peak(make, kinds):
    names = make()
    report = fxmem.analyze(
        names["model"], names["inputs"], loss=names.get("loss_fn"), target=names.get("target"), device="cpu"
    )
    advice = report.advice
    assert kinds <= {item.kind for item in advice} and "mixed_precision" not in advice
    assert [item.kind for item in advice[-2:]] == ["smaller_batch", "smaller_model"]
    order = [(LOSSES.index(item.gives_up), item.peak_bytes) for item in advice[:-2]]
    assert order == sorted(order) and not re.search(r"budget=\d", repr(advice))
    assert "parameters of" in advice["smaller_model"].cost and advice.cards is None
    for item in advice:
        assert item.peak_bytes + item.saved_bytes == report.peak_bytes > item.peak_bytes
        measured = true_peak(lambda item=item: started(make, item.snippet))
        assert measured == pytest.approx(item.peak_bytes, rel=0.005), item.kind
    shown = json.dumps(advice.to_dict()) + repr(advice) + advice._repr_html_() + repr(advice[0])
    assert advice[0].title in shown and not any(word in shown.lower() for word in ("disk", "swap", "nvme"))


@pytest.mark.filterwarnings("ignore:.*CUDA")
@pytest.mark.slow
def test_a_step_that_does_not_fit_learns_how_many_cards_it_needs(tmp_path):
    names, device = language(32), card(2048, (7, 5))
    big = {"ids": (ids := torch.randint(500, (2048, 128))), "labels": ids}
    advice = advice_of({**names, "inputs": big}, device=device, optimizer="sgd")
    assert "GradScaler" in advice["mixed_precision"].snippet and advice["accumulation"].fits

    def fits(parallel):
        ids = big["ids"][: -(-2048 // parallel.world_size)]
        step = {"device": device, "optimizer": "sgd", "parallel": parallel}
        return fxmem.analyze(names["model"], {"ids": ids, "labels": ids}, **step).fits

    count = advice.cards
    assert fits(fxmem.DDP(count)) and not fits(fxmem.DDP(count - 1)) and not fits(fxmem.FSDP(count - 1))
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        for item in advice:
            started(lambda: language(2), item.snippet)()
    finally:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*CUDA")
@pytest.mark.slow
def test_weights_too_large_for_a_card_are_sharded_and_remedies_are_combined(tmp_path):
    def make(width=8):
        block = lambda: nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))  # noqa: E731
        return {
            "model": nn.Sequential(*(block() for _ in range(4))),
            "inputs": torch.randn(16, width // 4, width),
        }

    with torch.device("meta"):
        names = make(4096)
    advice = advice_of(names, device=card(2500))
    assert advice[0].kind == "combined" and advice[0].fits and not any(item.fits for item in advice[1:-3])
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        for kind in ("combined", "more_cards"):
            started(make, advice[kind].snippet)()
    finally:
        dist.destroy_process_group()
    assert "fused" in advice["combined"].cost and "8-bit" not in advice["combined"].cost
    assert "FSDP" in advice["more_cards"].title


def test_a_step_whose_reserve_alone_is_too_large_gets_expandable_segments():
    with torch.device("meta"):
        given = (
            nn.Sequential(nn.Linear(512, 6000), nn.GELU(), nn.Linear(6000, 512)),
            torch.zeros(1, 1000, 512),
        )
    roomy = fxmem.analyze(*given, device=card(4096), expandable_segments=True)
    tight = card(roomy.reserved_upper_bound_bytes // MIB + 1)
    first = fxmem.analyze(*given, device=tight, optimizer="adamw").advice["expandable_segments"]
    assert first.fits and first.gives_up == "nothing" and first.peak_bytes == roomy.peak_bytes


@pytest.mark.slow
def test_a_step_of_ones_own():
    def step(model, batch, optimizer):
        output = model(**batch)
        output["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        return output

    def make():
        return {**language(2), "step": step}

    advice = advice_of(make(), device="cpu")
    assert "accumulation" not in advice
    for kind in ("drop_output", "checkpointing", "smaller_batch"):
        measured = true_peak(lambda kind=kind: started(make, advice[kind].snippet))
        assert measured == pytest.approx(advice[kind].peak_bytes, rel=0.005)


def test_a_batch_whose_sequence_comes_first_is_cut_in_its_second_dimension():
    def make():
        return {"model": nn.GRU(8, 8), "inputs": (torch.randn(3, 400, 8),)}

    advice = advice_of(make(), device="cpu")
    assert advice["smaller_batch"].title == "A batch of 200, not 400"
    for kind in ("smaller_batch", "accumulation"):
        started(make, advice[kind].snippet)()


def test_a_report_holds_no_weight_and_advises_on_the_model_as_it_was():
    names = classifier()
    model, inputs, target = names["model"], names["inputs"], names["target"]
    optimizer = torch.optim.AdamW([{"params": model[2].parameters()}, {"params": model[0].parameters()}])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model(inputs).sum().backward()
    optimizer.step()

    def loss(output, target, penalised=model):
        return F.cross_entropy(output, target) + penalised[0].bias.square().mean()

    step = {"loss": loss, "target": target, "optimizer": optimizer, "device": "cpu", "training": True}
    early, late = (fxmem.analyze(model, inputs, **step) for _ in range(2))
    expected = early.advice.to_dict()
    held = [
        weakref.ref(t.untyped_storage())
        for t in (model[0].weight, optimizer.state[model[0].weight]["exp_avg"])
    ]
    model.append(nn.Linear(10, 4000))
    del names, model, optimizer, loss, step
    gc.collect()
    assert [reference() for reference in held] == [None, None]
    assert late.advice.to_dict() == expected and "fused_optimizer" in late.advice


def test_a_step_that_has_changed_since_says_so():
    settings = {"copies": 1}
    repeat = eval("lambda output: output.repeat(copies, 1).square().mean()", settings)
    report = fxmem.analyze(nn.Linear(8, 8), torch.randn(500, 8), loss=repeat, device="cpu", training=False)
    settings["copies"] = 9
    assert "has changed" in report.advice.notes[0]


def test_a_transformed_model_is_advised_on_as_transformed():
    names = language(2)
    names["model"] = fxmem.transform(names["model"])
    advice = advice_of(names, device="cpu", optimizer="sgd")
    assert not any("Analysed again" in note for note in advice.notes)
    item = advice["smaller_batch"]
    ids = names["inputs"]["ids"][:1].clone()
    again = fxmem.analyze(names["model"], {"ids": ids, "labels": ids}, device="cpu", optimizer="sgd")
    assert item.peak_bytes == again.peak_bytes
