import pytest
import torch
from torch import nn

import fxmem
from benchmarks.meter import true_peak
from fxmem.analysis import predict, timeline
from fxmem.planning.advice.combine import LOSSES, Combiner
from fxmem.planning.advice.smaller_model import is_pretrained
from fxmem.planning.advice.variants import EACH_STEP, OTHER_ARGUMENTS, starting_point
from fxmem.training.steps import MISSING, step_of
from tests.training.adapters import trainers
from tests.training.adapters.conftest import fresh_accelerate_state  # noqa: F401

peft = pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")
transformers = trainers.transformers

LENGTHS = (32, 32, 32, 31)
QUIET = "max_steps=2, save_strategy='no', disable_tqdm=True, use_cpu=True"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the meter sees no other thread's allocations
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 1}
    trainers.llama(**sizes).save_pretrained("tiny")
    return lambda **keywords: transformers.LlamaForCausalLM.from_pretrained("tiny", **keywords).train()


def pasted(snippet, trainer, kind, model, lengths=LENGTHS):
    """Return the trainer of a script that has loaded `model`, and into which the snippet was pasted."""
    names = {"model": model}
    exec(snippet.replace(OTHER_ARGUMENTS, QUIET), names)
    keywords = {"peft_config": names["peft_config"]} if "peft_config=peft_config" in snippet else {}
    keywords["cls"] = lambda args, **others: type(trainer)(args=names["args"], **others)
    return trainers.trainer_of(kind, "run", lengths, names["model"], keywords)


def suggested(target, *kinds, inputs=MISSING, **keywords):
    """One suggestion, without the analyses of all the others."""
    step = step_of(target, inputs, keywords)
    return Combiner(starting_point(step, predict(step), True), lambda stage: None).suggest(*kinds)


@pytest.mark.slow
def test_remedies_are_combined_until_a_trainer_fits_and_the_printed_run_has_that_peak(load, monkeypatch):
    monkeypatch.setattr(timeline, "host_memory_bytes", lambda: 7 * 2**20)
    trainer = trainers.trainer_of("plain", "run", LENGTHS, load(attn_implementation="eager"))
    advice = fxmem.analyze(trainer).advice
    best = advice[0]
    assert (best.kind, best.fits, best.gives_up) == ("combined", True, "what is trained"), advice
    assert "8-bit" not in best.cost and "4-bit" not in best.cost, best
    losses = [LOSSES.index(item.gives_up) for item in advice[1:]]
    assert losses == sorted(losses) and "smaller_model" not in advice
    assert "8bit_optimizer" in advice and "BitsAndBytesConfig(" in advice["qlora"].snippet
    assert "transformers.TrainingArguments(" in best.snippet and "peft.LoraConfig(" in best.snippet
    model = trainer.model
    assert model.config._attn_implementation == "eager" and all(p.requires_grad for p in model.parameters())
    _, peak = trainers.trained(
        lambda: pasted(best.snippet, trainer, "plain", load(attn_implementation="eager"))
    )
    assert peak == pytest.approx(best.peak_bytes, rel=0.03)


@pytest.mark.filterwarnings("ignore:.*use_liger_kernel")
@pytest.mark.parametrize(
    ("kind", "kinds"), [("dpo", ("qlora", "lora", "quantization")), ("sft", ("liger", "liger"))]
)
def test_what_is_printed_for_trl_makes_the_trainer_that_was_simulated(load, kind, kinds, caplog):
    caplog.set_level("ERROR", "liger_kernel")  # pytest would keep its log's tracebacks, and their tensors
    pytest.importorskip("liger_kernel")
    trainer = trainers.trainer_of(kind, "run", LENGTHS, load())
    item = suggested(trainer, *kinds, device="L4")
    assert (
        fxmem.analyze(pasted(item.snippet, trainer, kind, load()), device="L4").peak_bytes == item.peak_bytes
    )


def test_qlora_in_bfloat16_on_a_t4_is_told_to_use_float16(load):
    model = fxmem.build_model("tiny", dtype="bf16", quantization="nf4", lora=4)
    trainer = trainers.trainer_of("sft", "run", (1000, 999), model, per_device_train_batch_size=2)
    item = suggested(trainer, "float16", "float16", device="T4")
    assert "fp16=True" in item.snippet and "bnb_4bit_compute_dtype=torch.float16" in item.snippet
    again = pasted(item.snippet, trainer, "sft", None, (1000, 999))
    assert fxmem.analyze(again, device="T4").peak_bytes == item.peak_bytes and item.saved_bytes > 0


def test_the_math_kernel_is_named_for_any_model_and_only_where_it_runs():
    class Attend(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return nn.functional.scaled_dot_product_attention(x, x, x)

    given = Attend(8, 8), torch.zeros(1, 2, 2048, 8)
    advice = fxmem.analyze(*given, autocast="bf16", device="T4").advice
    assert "math kernel" in " ".join(advice.notes) and "GradScaler" in advice["float16"].snippet
    assert suggested(given[0], "float16", "float16", inputs=given[1], autocast="bf16", device="L4") is None


@pytest.mark.parametrize("kinds", [("qlora", "lora", "quantization"), ("lora", "lora", "checkpointing")])
def test_the_lines_for_a_plain_loop_really_give_their_peak(load, kinds):
    inputs = dict.fromkeys(("input_ids", "labels"), torch.randint(256, (1, 32)))
    model = load()
    item = suggested(
        model, *kinds, inputs=inputs, optimizer=torch.optim.AdamW(model.parameters()), device="cpu"
    )

    def started():
        names = {"model": load(), "inputs": inputs}
        names["optimizer"] = torch.optim.AdamW(names["model"].parameters())
        setup, step = item.snippet.split(EACH_STEP)
        exec(setup, names)
        return lambda: exec(step, names)

    assert true_peak(started) == pytest.approx(item.peak_bytes, rel=0.02)


def test_a_lightning_module_gets_its_trainers_arguments():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 512)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    item, names = fxmem.analyze(Module(), torch.zeros(8192, 8), device="L4").advice["accumulation"], {}
    exec(item.snippet.replace(OTHER_ARGUMENTS, "logger=False"), names)
    assert names["trainer"].accumulate_grad_batches == 2 and "batch_size=4096" in item.snippet


def test_only_a_model_with_no_sign_of_training_may_be_made_smaller(load):
    trained = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    assert not is_pretrained(trained) and not is_pretrained(trainers.llama())
    nn.init.normal_(trained[1].weight)
    frozen = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    assert all(map(is_pretrained, (trained, frozen, nn.Sequential(load()), fxmem.build_model("tiny"))))
    assert "smaller_model" not in fxmem.analyze(frozen, torch.zeros(1, 4), device="cpu").advice


def test_training_shows_in_a_model_with_no_norm_layer():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(128, 8), nn.ReLU(), nn.Linear(8, 1)), torch.randn(1024, 128)
    assert not is_pretrained(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x[:, :1].abs()).backward()
        optimizer.step()
    assert is_pretrained(model)
