import gc
import random
import weakref

import pytest
import torch

import fxmem
from fxmem.training.steps import MISSING, step_of
from tests.training.adapters.trainers import (
    config,
    datasets,
    llama,
    nf4,
    text,
    trained,
    trainer_of,
    transformers,
)
from tests.truth import without_absent_workspaces

NO_CHECKPOINTS = {"gradient_checkpointing": False}
ONE_LAYER = {"num_hidden_layers": 1}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def lora():
    settings = {"r": 2, "target_modules": ["up_proj"], "lora_dropout": 0.1, "task_type": "CAUSAL_LM"}
    return {"peft_config": pytest.importorskip("peft").LoraConfig(**settings)}


def peak(trainer, **step):
    return fxmem.analyze(trainer, **step).peak_bytes


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("plain", dict),
        ("sft", dict),
        ("dpo", dict),
        ("dpo", lambda: {"keywords": lora(), "bf16": False}),
        (
            "plain",
            lambda: {
                "lengths": (40,) * 6,
                "per_device_train_batch_size": 2,
                "gradient_accumulation_steps": 3,
                "gradient_checkpointing": True,
                "optim": "adafactor",
                "label_smoothing_factor": 0.1,
                "neftune_noise_alpha": 5.0,
            },
        ),
    ],
    ids=["Trainer", "SFT", "DPO", "DPO with LoRA", "Trainer with other arguments"],
)
@pytest.mark.slow(after=1)
def test_the_peak_is_that_of_a_real_run(kind, settings, tmp_path):
    report = fxmem.analyze(trainer_of(kind, tmp_path, **settings()))
    trainer, true = trained(lambda: trainer_of(kind, tmp_path, **settings()))
    assert report.peak_bytes == pytest.approx(true, rel=0.01) and not report.warnings
    assert peak(trainer) == pytest.approx(true, rel=0.01)  # now with its optimizer, and prepared


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_on_a_gpu_the_peak_is_that_of_a_real_run(precision, tmp_path, monkeypatch):
    without_absent_workspaces(monkeypatch)

    def make():
        trainer = trainer_of("plain", tmp_path, use_cpu=False, optim="adamw_torch", **{precision: True})
        trainer.args._n_gpu, trainer._train_batch_size = 1, 4
        return trainer

    predicted = peak(make())
    assert predicted == pytest.approx(trained(make, "cuda")[1], rel=0.03)


@pytest.mark.parametrize("kind", ["plain", "grpo"])
def test_a_trainer_is_unchanged_and_trains_alike(kind, tmp_path):
    from accelerate.state import AcceleratorState

    def seen(trainer):
        objects = (trainer, trainer.args, trainer.accelerator, AcceleratorState(), *trainer.model.modules())
        attributes = [{name: id(value) for name, value in vars(item).items()} for item in objects]
        hooks = [len(module._forward_hooks) for module in trainer.model.modules()]
        notes = repr([getattr(trainer, name, None) for name in ("state", "_metrics", "_logs")])
        generators = torch.get_rng_state().tolist(), random.getstate()
        return attributes, hooks, notes, generators, trainer.model.config.to_dict(), [*tmp_path.rglob("*")]

    class Counting(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            calls.append("begin")

    runs, calls = [], []
    for analyses in (False, True):
        settings = {"max_steps": 2, "logging_steps": 1, "gradient_checkpointing": True, "bf16": True}
        trainer = trainer_of(kind, tmp_path, (5, 9, 7, 3), llama(attention_dropout=0.1), **settings)
        trainer.add_callback(Counting)
        if analyses:
            before = seen(trainer)
            assert fxmem.analyze(trainer, device="T4").fits
            if kind == "plain":
                fxmem.plan(trainer, device="T4"), fxmem.fit(trainer, device="T4", max_size=2)
            assert seen(trainer) == before and calls == ["begin"]
        trainer.train()
        logs = [{k: v for k, v in row.items() if "time" not in k} for row in trainer.state.log_history[:2]]
        runs.append((logs, trainer.model.state_dict()))
    assert runs[0][0] == runs[1][0]
    torch.testing.assert_close(runs[0][1], runs[1][1], rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["plain", "dpo"])
def test_a_weightless_model_gives_the_figures_of_a_real_one(kind, tmp_path):
    keywords = {"ref_model": fxmem.build_model(config())} if kind == "dpo" else {}
    weightless = trainer_of(kind, tmp_path, model=fxmem.build_model(config()), keywords=keywords)
    assert peak(weightless, device="T4") == peak(trainer_of(kind, tmp_path), device="T4")


def test_liger_is_followed_and_leaves_other_models_alone(tmp_path, monkeypatch, caplog):
    pytest.importorskip("liger_kernel")
    caplog.set_level("ERROR", "liger_kernel")  # a captured import error would keep a step's frames alive
    from transformers.models.llama import modeling_llama

    before, settings = (
        dict(vars(modeling_llama)),
        {"lengths": (300, 200) * 8, "per_device_train_batch_size": 16},
    )
    plain, liger = (
        fxmem.analyze(trainer_of("plain", tmp_path, use_liger_kernel=used, **settings), device="L4")
        for used in (False, True)
    )
    assert dict(vars(modeling_llama)) == before
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(modeling_llama, name, before[name])
    by_hand = trainer_of("plain", tmp_path, **settings)
    pytest.importorskip("liger_kernel.transformers").apply_liger_kernel_to_llama(model=by_hand.model)
    assert liger.peak_bytes == peak(by_hand, device="L4") < plain.peak_bytes


def test_other_arguments_give_the_step_of_a_trainer_made_with_them(tmp_path):
    pytest.importorskip("bitsandbytes")
    from fxmem.analysis import predict

    changes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "adamw_8bit"}
    changes |= {"fp16": True, **NO_CHECKPOINTS, "max_length": 8}
    step = step_of(trainer_of("sft", tmp_path, (9, 60, 6)), MISSING, {"device": "T4"})
    changed = step.trainer.with_arguments(step, **changes)
    assert changed.trainer.arguments["optim"] == "adamw_8bit" != step.trainer.arguments["optim"]
    assert step.trainer.arguments_class == "SFTConfig"
    expected = peak(trainer_of("sft", tmp_path, (9, 60, 6), **changes), device="T4")
    assert predict(changed).peak_bytes == pytest.approx(expected, abs=20_000)


@pytest.mark.slow
def test_fit_finds_the_largest_batch_that_really_fits(tmp_path):
    def make(size):
        return trainer_of("plain", tmp_path, (30,) * 12, llama(**ONE_LAYER), per_device_train_batch_size=size)

    budget = peak(make(6)) + 10_000
    found = fxmem.fit(make(2), budget=budget)
    assert found.batch_size == 6 and trained(lambda: make(6))[1] <= budget < peak(make(7))
    length = fxmem.fit(make(2), budget=budget, vary="length").length
    longest, longer = (
        trainer_of("plain", tmp_path, (n, n - 1), llama(**ONE_LAYER)) for n in (length, length + 1)
    )
    assert peak(longest) <= budget < peak(longer)


def test_a_plan_holds_for_the_transformed_model(tmp_path):
    def make(model):
        return trainer_of("plain", tmp_path, model=model, optim="sgd")

    plan = fxmem.plan(make(llama(**ONE_LAYER)), budget="95%")
    trainer, true = trained(lambda: make(fxmem.transform(llama(**ONE_LAYER), plan=plan)))
    assert plan.regions and true <= plan.budget_bytes
    assert plan.peak_bytes == pytest.approx(true, rel=0.01) == peak(trainer)


@pytest.mark.parametrize(("kind", "weights"), [("sft", "nf4"), ("dpo", "full"), ("grpo", "lora")])
@pytest.mark.slow(after=2)
def test_wrap_holds_the_budget_from_the_first_step_with_eagers_weights(kind, weights, tmp_path):
    sizes = {"intermediate_size": 2048, **ONE_LAYER}
    llama(**sizes).save_pretrained(tmp_path / "model")

    def make():
        model = nf4(tmp_path / "model") if weights == "nf4" else llama(**sizes)
        keywords = {"ref_model": llama(**sizes)} if weights == "full" else lora()
        settings = {"per_device_train_batch_size": 2, "bf16": False, "optim": "sgd", "learning_rate": 0.1}
        settings |= {"train_sampling_strategy": "sequential", **NO_CHECKPOINTS}
        if kind != "grpo":
            return trainer_of(kind, tmp_path, (8, 9, 40, 30), model, keywords, **settings)
        settings |= {"max_completion_length": 1, "beta": 0.1}
        return trainer_of(kind, tmp_path, (30,), model, keywords, **settings)

    budget = int(0.95 * peak(make()))
    trainer, true = trained(lambda: fxmem.wrap(make(), budget=budget))
    handle = fxmem.handle_of(trainer)
    assert handle.plan.regions and not any("could not" in text for text in handle.warnings)
    assert true <= budget and handle.plan.peak_bytes == pytest.approx(true, rel=0.01)
    plain = make()
    plain.train()
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-7)
    assert vars(fxmem.detach(trainer)).keys() == vars(plain).keys()


@pytest.mark.slow
def test_the_budget_holds_for_a_batch_that_has_no_padding(tmp_path, caplog):
    def make():
        settings = {"per_device_train_batch_size": 2, "train_sampling_strategy": "sequential", "optim": "sgd"}
        model = llama(intermediate_size=1024, **ONE_LAYER)
        return trainer_of("plain", tmp_path, (99, 99, 99, 50), model, learning_rate=0.1, **settings)

    budget = int(0.9 * peak(make()))
    trainer, true = trained(lambda: fxmem.wrap(make(), budget=budget))
    assert true <= budget and fxmem.handle_of(trainer).plan.recipe.traces and "traced" not in caplog.text
    plain = make()
    plain.train()
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict())


def test_a_budget_that_no_plan_meets_names_the_trainers_batch(tmp_path):
    trainer = trainer_of("plain", tmp_path, (60,) * 4, llama(**ONE_LAYER), optim="sgd")
    with pytest.raises(fxmem.BudgetError, match=r"Batch 1 would fit .*; 4 accumulation steps"):
        fxmem.plan(trainer, budget="40%")


def test_planning_loads_no_entry_of_a_lazy_registry(monkeypatch):
    listed = []
    monkeypatch.setattr(type(transformers.CONFIG_MAPPING), "items", lambda self: listed.append(self) or [])
    fxmem.transform(llama(**ONE_LAYER))
    assert not listed


def test_trls_fused_head_is_followed_into_its_triton_kernel_for_a_gpu(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    from trl.kernels import chunked_logprob

    trainer = trainer_of("sft", tmp_path, (200,) * 4, llama(vocab_size=100_000, **ONE_LAYER), optim="sgd")
    monkeypatch.setattr(chunked_logprob, "_forward_tile", lambda *_, **__: pytest.fail("the CPU's way"))
    report = fxmem.analyze(trainer, device="L4")
    assert report.peak_bytes < 4 * 200 * 100_000 * 2 and not report.warnings  # less than the logits in bf16


def test_the_reference_models_weights_count_unless_adapters_stand_in(tmp_path):
    weights = sum(parameter.nbytes for parameter in llama().parameters())
    full, adapted = (
        fxmem.analyze(trainer_of("dpo", tmp_path, keywords=keywords), device="L4").breakdown["parameters"]
        for keywords in ({}, lora())
    )
    assert (full, adapted) == pytest.approx((2 * weights, weights), rel=0.03)


def test_a_stream_is_taken_to_reach_max_length(tmp_path):
    def endless():
        while True:
            yield {"text": text(5)}

    stream = {"train_dataset": datasets.IterableDataset.from_generator(endless)}
    report = fxmem.analyze(trainer_of("sft", tmp_path, keywords=stream, max_length=64))
    assert report.peak_bytes == peak(trainer_of("sft", tmp_path, (90, 90, 90, 20), max_length=64))
    assert "max_length=64" in report.warnings[0]


@pytest.mark.slow
def test_grpo_counts_the_cache_of_the_last_token_and_calls_no_reward_function(tmp_path):
    def make(**keywords):
        model = llama(hidden_size=64, intermediate_size=16, num_hidden_layers=1, head_dim=512)
        settings = {"per_device_train_batch_size": 1, "steps_per_generation": 32, "optim": "sgd"}
        settings["max_steps"] = 1
        return trainer_of(
            "grpo", tmp_path, (2, 3) * 8, model, keywords, max_completion_length=8, bf16=False, **settings
        )

    report = fxmem.analyze(make(reward_funcs=lambda **_: pytest.fail("called")))
    assert report.peak_bytes == pytest.approx(trained(make)[1], rel=0.03)
    assert report.peak_bytes > 32 * 10 * 2 * 1024 * 4 and len(report.warnings) == 2


def test_a_report_keeps_no_weights_alive(tmp_path):
    trainer = trainer_of("dpo", tmp_path)
    weights = [weakref.ref(model.lm_head.weight) for model in (trainer.model, trainer.ref_model)]
    report = fxmem.analyze(trainer, device="T4")
    del trainer
    gc.collect()
    assert report.fits and not any(weight() is not None for weight in weights)


def test_keywords_override_the_arguments_or_are_refused(tmp_path):
    trainer = trainer_of("plain", tmp_path)
    other = trainer_of("plain", tmp_path, bf16=True, gradient_accumulation_steps=2, optim="sgd")
    assert peak(trainer, autocast="bf16", accumulation=2, optimizer="sgd") == peak(other)
    assert peak(trainer, parallel=fxmem.DDP(2), accumulation=2) > peak(trainer, accumulation=2)
    tokens = torch.ones(4, 200, dtype=torch.long)
    assert fxmem.analyze(trainer, {"input_ids": tokens, "labels": tokens}).peak_bytes > 2 * peak(trainer)
    with pytest.raises(fxmem.InputError, match="loss= describes a loop of your own"):
        fxmem.analyze(trainer, loss=torch.sum)
    trainer.train_dataset = None
    with pytest.raises(fxmem.InputError, match="no train_dataset"):
        fxmem.analyze(trainer)
    with pytest.raises(fxmem.InputError, match="needs an example input"):
        fxmem.analyze(trainer.model)
