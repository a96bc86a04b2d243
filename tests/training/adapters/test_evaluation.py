"""The parts of a trainer's run around its steps, against real ones."""

import functools
from unittest import mock

import pytest
import torch

import fxmem
from benchmarks.meter import true_peak
from tests import host_cuda
from tests.training.adapters.trainers import llama, trained, trainer_of, transformers
from tests.truth import without_absent_workspaces, without_profiling

close = functools.partial(pytest.approx, rel=0.03)


@pytest.fixture(autouse=True)
def workspaces(monkeypatch):
    without_absent_workspaces(monkeypatch)
    if torch.cuda.device_count() > 1:  # or the Trainer uses DataParallel
        monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", property(lambda _: 1))


def after_training(make, part, device="cpu"):
    """The true peak of `part(trainer)` where the Trainer does it: in the loop, after a step."""

    def build():
        trainer = make()
        calls = [lambda: part(trainer), trainer.train]
        return lambda: without_profiling(calls.pop())

    return true_peak(build, device)


def evaluated(folder, device="cpu", kind="plain", rows=22, keywords=None, **changes):
    settings = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 4, "max_steps": 1, **changes}
    metrics = {"compute_metrics": lambda *_, **__: {}} if kind == "plain" else {}
    keywords = {**metrics, "eval_dataset": [] if metrics else None, **(keywords or {})}
    model = llama(vocab_size=1024, num_hidden_layers=1, intermediate_size=32)
    trainer = trainer_of(
        kind, folder, (4, 48, 47), model, keywords, use_cpu=device == "cpu", bf16=False, **settings
    )
    trainer.eval_dataset = trainer.train_dataset.select([1, 2] * (rows // 2))
    trainer.train_dataset = trainer.train_dataset.select([0])
    return trainer


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"eval_accumulation_steps": 4},
        {"eval_do_concat_batches": False},
        {"prediction_loss_only": True},
        {"batch_eval_metrics": True, "keywords": {"compute_metrics": lambda found, compute_result: {}}},
        {"keywords": {"preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}},
    ],
    ids=["gathered", "moved", "listed", "loss only", "by batch", "preprocessed"],
)
def test_evaluation(settings, device, tmp_path):
    make = functools.partial(evaluated, tmp_path, device, **settings)
    report = fxmem.analyze(make(), device=device)
    assert report.run_peaks["evaluation"] == close(after_training(make, lambda t: t.evaluate(), device))
    assert report.binding_part == "evaluation"


@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_evaluation_in_trl(kind, tmp_path):
    def make():
        keywords = {"ref_model": llama(vocab_size=1024, num_hidden_layers=1)} if kind == "dpo" else {}
        settings = {"per_device_train_batch_size": 2, "max_completion_length": 3} if kind == "grpo" else {}
        return evaluated(tmp_path, kind=kind, rows=8, keywords=keywords, **settings)

    peaks = fxmem.analyze(make()).run_peaks
    assert peaks["evaluation"] == close(after_training(make, lambda trainer: trainer.evaluate()))
    if kind == "grpo":
        prompts = list(make().train_dataset["prompt"]) * 2
        trainer = make()
        trainer.eval_dataset = None  # it generates too
        true = after_training(make, lambda trainer: trainer._generate(prompts))
        assert peaks["generation"] > fxmem.analyze(trainer).run_peaks["generation"] == close(true)


def test_predict_with_generate(device, tmp_path):
    def make():
        config = transformers.T5Config(
            vocab_size=64,
            d_model=32,
            d_ff=32,
            d_kv=64,
            num_layers=1,
            num_heads=2,
            decoder_start_token_id=0,
            eos_token_id=None,
        )
        rows = [{"input_ids": [5] * 6, "labels": [5] * 3}] * 32
        arguments = transformers.Seq2SeqTrainingArguments(
            str(tmp_path),
            max_steps=1,
            per_device_train_batch_size=1,
            per_device_eval_batch_size=32,
            use_cpu=device == "cpu",
            predict_with_generate=True,
            generation_max_length=32,
            generation_num_beams=2,
            save_strategy="no",
            disable_tqdm=True,
        )
        model = transformers.T5ForConditionalGeneration(config)
        return transformers.Seq2SeqTrainer(
            model, arguments, train_dataset=rows, eval_dataset=rows, compute_metrics=lambda _: {}
        )

    report = fxmem.analyze(make(), device=device)
    true = after_training(make, lambda trainer: trainer.evaluate(), device)
    assert report.run_peaks["generation"] == report.run_peaks["evaluation"] == close(true)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["dense", "experts", "lora"])
def test_saving_and_resuming(kind, tmp_path):
    def make():
        model = llama(hidden_size=128)
        if kind == "experts":
            config = transformers.MixtralConfig(
                vocab_size=256,
                hidden_size=64,
                intermediate_size=256,
                num_hidden_layers=2,
                num_attention_heads=2,
                num_key_value_heads=2,
                num_local_experts=4,
            )
            model = transformers.MixtralForCausalLM._from_config(config, experts_implementation="eager")
        elif kind == "lora":
            peft = pytest.importorskip("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules="all-linear"))
        return trainer_of("plain", tmp_path, (32,), model, use_cpu=False, max_steps=1, save_strategy="steps")

    class Stop(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            raise InterruptedError

    def resume():
        trainer = make()
        trainer.add_callback(Stop)
        with pytest.raises(InterruptedError):
            trainer.train(resume_from_checkpoint=True)

    peaks = fxmem.analyze(make()).run_peaks
    assert peaks["save"] == close(after_training(make, lambda t: t._save_checkpoint(t.model, None), "cuda"))
    assert peaks["resume"] == close(true_peak(lambda: resume, "cuda"))


@pytest.mark.cuda
@pytest.mark.parametrize("bits", [4, 8])
def test_quantizing_on_load(bits, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    kernels = pytest.importorskip("bitsandbytes.backends.cuda.ops")
    if host_cuda.is_installed():  # it runs no CUDA kernel, and these allocate nothing themselves
        monkeypatch.setattr(kernels, "lib", mock.Mock())
    llama(hidden_size=256, intermediate_size=1024).half().save_pretrained(tmp_path)
    settings = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})

    def load():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=settings, device_map="cuda", use_kernels=False
        )
        return peft.prepare_model_for_kbit_training(model)

    model = peft.prepare_model_for_kbit_training(fxmem.build_model(tmp_path, quantization=settings))
    report = fxmem.analyze(model, torch.ones(1, 8, dtype=torch.long), training=False, device="cuda")
    assert report.run_peaks["load"] == close(true_peak(lambda: load, "cuda"))


def test_a_wrapped_trainer_moves_predictions_to_the_host_and_computes_the_same(device, tmp_path):
    def make():
        keywords = {"compute_metrics": lambda found: {"sum": float(found.predictions.sum())}}
        return evaluated(
            tmp_path,
            device,
            rows=40,
            keywords=keywords,
            eval_strategy="steps",
            eval_steps=1,
            eval_on_start=True,
        )

    budget = fxmem.analyze(make(), device=device).run_peaks["evaluation"] // 3
    trainer, true = trained(lambda: fxmem.wrap(make(), budget=budget), device)
    assert true <= budget and "eval_accumulation_steps is 1" in " ".join(fxmem.handle_of(trainer).warnings)
    plain = make()
    plain.train()
    scores = [
        [(row["eval_sum"], row["eval_loss"]) for row in t.state.log_history if "eval_sum" in row]
        for t in (trainer, plain)
    ]
    assert scores[0] == scores[1] and len(scores[0]) == 2
    assert fxmem.detach(trainer).args.eval_accumulation_steps is None


@pytest.mark.slow
def test_a_wrapped_trainer_names_the_evaluation_batch_that_fits(tmp_path):
    def make(size):
        return evaluated(tmp_path, per_device_eval_batch_size=size, prediction_loss_only=True)

    budget = fxmem.analyze(make(2)).run_peaks["evaluation"]
    assert "but the run's evaluation takes" in str(fxmem.plan(make(8), budget=budget))
    trainer = fxmem.wrap(make(8), budget=budget)
    with pytest.raises(fxmem.BudgetError, match=r"evaluation takes .* per_device_eval_batch_size=2 it fits"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightnings_validation(device):
    lightning = pytest.importorskip("lightning")

    def loader(size):
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.zeros(2 * size, 1)), size)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(
                torch.nn.Linear(1, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 256)
            )

        def training_step(self, batch):
            return self.net(batch[0]).mean()

        def validation_step(self, batch, index):
            self.log("loss", self.net(batch[0]).mean())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def fit():
        quiet = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        lightning.Trainer(accelerator=device, devices=1, max_epochs=1, **quiet).fit(
            Module(), loader(2), loader(512)
        )

    report = fxmem.analyze(Module(), loader(2), evaluate=loader(512), device=device)
    assert report.run_peaks["evaluation"] == close(true_peak(lambda: fit, device))


def test_what_lightnings_validation_keeps_is_counted_and_held_to_the_budget():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.outputs = torch.nn.Linear(1, 256), []

        def training_step(self, batch):
            return self.net(batch).mean()

        def validation_step(self, batch):
            self.outputs.append({"logits": self.net(batch)})

        def on_validation_epoch_end(self):
            self.log("mean", torch.cat([each["logits"] for each in self.outputs]).mean())
            self.outputs.clear()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    train, validation = (torch.utils.data.DataLoader(torch.zeros(rows, 1), 64) for rows in (64, 640))

    def fit(module):
        off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **dict.fromkeys(off, False))
        trainer.fit(module, train, validation)

    peak = fxmem.analyze(Module(), train, evaluate=validation, device="cpu").run_peaks["evaluation"]
    assert peak == close(true_peak(lambda: lambda: fit(Module())))
    fit(fxmem.wrap(Module(), budget=int(1.03 * peak)))
    for sample in (None, torch.zeros(64, 1)):
        module = fxmem.wrap(Module(), sample_input=sample, budget=int(0.9 * peak))
        with pytest.raises(fxmem.BudgetError, match=r"evaluation takes .* smaller batches"):
            fit(module)
        assert module.global_step == 0
