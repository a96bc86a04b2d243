import pytest
import torch
from torch import nn

import fxmem
from fxmem.capture.tensors.subclasses import inner_tensors
from fxmem.devices.cpu.machine import Machine

transformers = pytest.importorskip("transformers")
bitsandbytes = pytest.importorskip("bitsandbytes")

IDS = torch.zeros(2, 4, dtype=torch.long)


def network():
    return nn.Sequential(nn.Embedding(64, 256), nn.Linear(256, 512), nn.Linear(512, 64))


def state_bytes(optimizer):
    items = [item for entry in optimizer.state.values() for item in entry.values() if torch.is_tensor(item)]
    return sum({t.data_ptr(): t.nbytes for item in items for t in inner_tensors(item)}.values())


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize(
    "name",
    ["adamw_torch_fused", "paged_adamw_8bit", "lion_32bit", "adamw_torch_4bit", "transformers.adafactor"],
)
def test_a_name_gives_the_state_that_a_real_trainer_has(name, tmp_path):
    model = network()
    predicted = fxmem.analyze(model, IDS, optimizer=name, device="cpu")
    optim = name.removeprefix("transformers.")
    arguments = transformers.TrainingArguments(tmp_path, optim=optim, use_cpu=True)
    manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
    try:
        optimizer = transformers.Trainer(model, arguments).create_optimizer()
        model(IDS).sum().backward()
        with torch.compiler.set_stance("force_eager"):  # compiling torchao's step takes a minute
            optimizer.step()
    finally:
        manager.initialize()
    assert predicted.breakdown["optimizer"] == pytest.approx(state_bytes(optimizer), abs=32)
    assert predicted.paged_bytes == 0


@pytest.mark.parametrize("as_instance", [False, True])
def test_paged_state_is_shown_apart_on_a_gpu(as_instance):
    model, pages = network()[1:], bitsandbytes.functional.GlobalPageManager.get_instance()
    optimizer = bitsandbytes.optim.PagedAdamW8bit(model.parameters()) if as_instance else "paged_adamw_8bit"
    paged, plain = (
        fxmem.analyze(model, torch.zeros(2, 256), optimizer=each, device="T4")
        for each in (optimizer, "adamw_8bit")
    )
    assert (
        paged.paged_bytes == paged.to_dict()["paged_bytes"] == 2 * 256 * 512
    )  # the one weight above 100,000
    assert plain.breakdown["optimizer"] - paged.breakdown["optimizer"] == paged.paged_bytes
    assert "Paged" in str(paged) and "Paged" not in str(plain)
    assert paged.warnings == [] and pages.paged_tensors == []


@pytest.mark.parametrize("name", ["paged_adamw_32bit", "paged_lion_8bit", "paged_ademamix_8bit"])
def test_the_other_paged_optimizers_follow(name):
    report = fxmem.analyze(network(), IDS, optimizer=name, device="T4")
    assert report.paged_bytes == 256 * 512 * {"adamw": 8, "lion": 1, "ademamix": 3}[name.split("_")[1]]


def test_a_name_leaves_no_override_behind():
    manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
    before = {key: value.copy() for key, value in vars(manager).items() if hasattr(value, "copy")}
    for run in (fxmem.analyze, fxmem.measure):
        run(network(), IDS, optimizer="adamw_8bit", device="cpu")
        assert {key: getattr(manager, key) for key in before} == before


def test_muon_leaves_embeddings_and_biases_to_adamw():
    model, step = network(), {"optimizer": "muon", "device": "cpu"}
    report = fxmem.analyze(model, IDS, **step)
    matrices, others = 256 * 512 + 512 * 64, 64 * 256 + 512 + 64
    assert report.breakdown["optimizer"] == 4 * (matrices + 2 * others + 3)
    measured = fxmem.measure(model, IDS, **step).peak_bytes
    assert report.peak_bytes <= measured
    if torch.bfloat16 in Machine.current().onednn:  # no rule has the scratch of ATen's own bf16 matmul
        assert measured <= report.upper_bound_bytes


@pytest.mark.parametrize(
    ("name", "cause"), [("paged_adam_8bit", "Did you mean 'paged_adamw_8bit'"), ("galore_adamw", "galore")]
)
def test_a_name_that_cannot_be_made_says_why(name, cause):
    with pytest.raises(fxmem.InputError, match=cause):
        fxmem.analyze(network(), IDS, optimizer=name)
