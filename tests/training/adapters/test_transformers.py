import copy

import pytest
import torch

import fxmem
from benchmarks.meter import true_peak
from fxmem.rewrite.techniques.chunked_loss.technique import ChunkedLoss

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

AGGRESSIVE = fxmem.Config(mode="aggressive")
VOCABULARY = 512


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, attention_dropout=0.1, **sizes)
    return transformers.LlamaForCausalLM(config)


def examples(count, length=48):
    """Each ignores another number of labels, so a wrong num_items_in_batch would show."""
    tokens = torch.randint(VOCABULARY, (count, length), generator=torch.Generator().manual_seed(1))
    ignored = torch.arange(length) < torch.arange(count).unsqueeze(1) * 7 % length
    labels = tokens.masked_fill(ignored, -100)
    return [{"input_ids": ids, "labels": own, "unused": 0} for ids, own in zip(tokens, labels, strict=True)]


def trainer_of(model, folder, cls=transformers.Trainer, keywords=None, **changes):
    arguments = {
        **{"max_steps": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
        **{"optim": "sgd", "learning_rate": 0.5, "save_strategy": "no", "use_cpu": True},
        **{"report_to": [], "disable_tqdm": True, **changes},
    }
    data = {"train_dataset": examples(32), "eval_dataset": examples(4), **(keywords or {})}
    return cls(model, transformers.TrainingArguments(str(folder), **arguments), **data)


def train(trainer, *args):
    transformers.set_seed(3)
    trainer.train(*args)


def assert_same_weights(trainer, plain, tolerance=1e-6):
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.slow
def test_it_evaluates_accumulates_saves_and_resumes_with_the_same_weights(tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    settings |= {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 1e-2}
    metrics = {"compute_metrics": lambda result: {"logits": float(abs(result.predictions).mean())}}
    plain, first, second = (trainer_of(llama(), tmp_path / n, keywords=metrics, **settings) for n in "abc")
    train(plain)
    callbacks, keys = list(first.callback_handler.callbacks), [set(vars(m)) for m in first.model.modules()]

    assert fxmem.wrap(fxmem.wrap(first), AGGRESSIVE) is first
    train(first)
    handle = fxmem.handle_of(first)
    assert handle.plan.regions and ChunkedLoss.of(handle.plan.recipe)
    assert not any("assumed" in text or "accumulation=" in text for text in handle.warnings)
    assert_same_weights(first, plain)
    for key in ("eval_loss", "eval_logits"):
        assert first.state.log_history[0][key] == pytest.approx(plain.state.log_history[0][key], rel=1e-5)
    assert fxmem.detach(first) is first and first.callback_handler.callbacks == callbacks
    added = [set(vars(module)) - own for module, own in zip(first.model.modules(), keys, strict=True)]
    assert set().union(*added) <= set(vars(plain.model))

    train(fxmem.wrap(second, AGGRESSIVE, budget="90%"), str(tmp_path / "b" / "checkpoint-2"))
    assert_same_weights(second, plain)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "c" / "checkpoint-4")
    torch.testing.assert_close(saved.state_dict(), second.model.state_dict())
    assert second.model.generate(torch.tensor([[3]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 3)


@pytest.mark.slow
def test_lora_from_model_init_trains_alike(tmp_path):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, init_lora_weights=False)
    keywords = {"model_init": lambda: peft.get_peft_model(llama(), copy.copy(lora))}
    plain, trainer = (trainer_of(None, tmp_path, keywords=keywords, max_steps=2) for _ in range(2))
    train(plain)
    train(fxmem.wrap(trainer, AGGRESSIVE))
    plan = fxmem.handle_of(trainer).plan
    assert plan.regions and ChunkedLoss.of(plan.recipe)
    assert_same_weights(trainer, plain)


@pytest.mark.slow
def test_under_bf16_the_plan_is_the_true_peak_and_copies_and_detach_keep_the_autocast(tmp_path):
    trainers = []

    def build(wraps):
        trainer = trainer_of(llama(), tmp_path, bf16=True, max_steps=1, max_grad_norm=0)
        trainer.train_dataset = trainer.train_dataset[:8]
        trainers.append(
            fxmem.wrap(trainer, fxmem.Config(mode="aggressive", use_chunked_loss=False)) if wraps else trainer
        )
        return trainer.train

    eager, peak = (true_peak(lambda wraps=wraps: build(wraps)) for wraps in (False, True))
    plain, trainer = trainers
    plan = fxmem.handle_of(trainer).plan
    assert peak == pytest.approx(plan.peak_bytes, rel=0.03) and peak < 0.9 * eager
    assert_same_weights(trainer, plain)

    tokens = torch.arange(8).unsqueeze(0)
    expected, twin = plain.model.eval()(tokens).logits, copy.deepcopy(trainer.model.eval())
    assert torch.equal(fxmem.detach(trainer).model(tokens).logits, expected)
    torch.nn.init.zeros_(trainer.model.lm_head.weight)
    assert torch.equal(twin(tokens).logits, expected)


@pytest.mark.slow
def test_a_trainer_with_its_own_loss_keeps_its_logits(tmp_path):
    class Penalizing(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            output = model(**inputs)
            return output.loss + output.logits.square().mean()

    plain, trainer = (trainer_of(llama(), tmp_path, Penalizing, max_steps=1) for _ in range(2))
    train(plain)
    train(fxmem.wrap(trainer, AGGRESSIVE))
    assert any("compute_loss" in text for text in fxmem.handle_of(trainer).warnings)
    assert_same_weights(trainer, plain)


def test_a_compute_loss_func_gets_deferred_logits_through_accelerates_conversion(tmp_path):
    seen = []

    def loss(output, labels, num_items_in_batch):
        each = output.logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0)).squeeze(-1)
        total = 1e-2 * output.logits.logsumexp(-1).square().sum() - (each * (labels[:, 1:] >= 0)).sum()
        seen.append(output.logits)
        return total / num_items_in_batch

    settings = {"keywords": {"compute_loss_func": loss}, "bf16": True, "max_steps": 1}
    settings["gradient_accumulation_steps"] = 1
    plain, lean = (trainer_of(llama(), tmp_path, **settings) for _ in range(2))
    train(plain)
    train(fxmem.wrap(lean, fxmem.Config(mode="conservative", use_chunked_loss=True)))
    assert seen[-1].dtype is torch.float32 and seen[-1].holder[0].real is None
    assert_same_weights(lean, plain, 2e-3)
