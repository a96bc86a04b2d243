"""Hugging Face models trace, and their graphs do what their own forwards do in every later call."""

import copy
import sys

import pytest
import torch
from torch import nn

import fxmem
from fxmem.capture.blocks import find_blocks
from fxmem.recipes import Region
from fxmem.rewrite import apply
from fxmem.rewrite.state.bytecode_refs import class_references
from fxmem.rewrite.techniques.kv_cache import NoCache
from tests.random_models import assert_trains_alike
from tests.rewrite import architectures
from tests.rewrite.architectures import images, tokens
from tests.rewrite.tracer.coarse import coarse_recipe, root_trace

hf = pytest.importorskip("transformers")

BODY = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
TEXT = {**BODY, "vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {**TEXT, "num_key_value_heads": 1, "head_dim": 8}


def causal(kind, **settings):
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **GROUPED, **settings))


def classified(inputs):
    return {**inputs, "labels": torch.arange(len(next(iter(inputs.values())))) % 2}


def masked(batch=2, length=10, padded=False):
    inputs = tokens(batch, length, padded)
    return {"attention_mask": torch.ones(batch, length, dtype=torch.long), **inputs}


def pixels(batch=2, length=None, padded=None):
    return classified({"pixel_values": images(batch, 16)})


CASES = {
    "llama": (lambda: causal("llama"), masked),
    "llama without a mask": (lambda: causal("llama"), lambda batch, length, _: tokens(batch, length)),
    "qwen2 eager": (lambda: causal("qwen2", attn_implementation="eager"), masked),
    "gemma2": (lambda: causal("gemma2", sliding_window=11), masked),
    "lora": (lambda: architectures.lora()[0], masked),
    "gpt2": (lambda: architectures.gpt2()[0], masked),
    "t5": (lambda: architectures.t5()[0], masked),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), masked),
    "bert classifier": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT)),
        lambda *sizes: classified(masked(*sizes)),
    ),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **BODY)), pixels),
}


def rewritten(model, recipe):
    """Return the rewritten model and a plain copy."""
    reference = copy.deepcopy(model)
    for module in reference.modules() if NoCache.of(recipe) else ():
        if hasattr(module, "config"):
            module.config.use_cache = False
    return apply(model, recipe), reference


@pytest.fixture
def graph_calls(monkeypatch):
    """Note for each call of a block whether it comes straight from generated code. A hook would be seen."""

    def watch(model, path):
        calls, block = [], model.get_submodule(path)
        call = type(block).__call__
        class_references(type(block))  # cached, or else later tests would take `watched` for the class's code

        def watched(module, *args, **kwargs):
            if module is block:
                calls.append(sys._getframe(1).f_code.co_filename.startswith("<"))
            return call(module, *args, **kwargs)

        monkeypatch.setattr(type(block), "__call__", watched)
        return calls

    return watch


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow(after=4)
def test_the_graph_runs_for_full_and_padded_batches_of_any_size(name, graph_calls, caplog):
    make, batch = CASES[name]
    model = make()
    recipe, blocks = coarse_recipe(model, batch(2, 10, False)), find_blocks(model)
    assert root_trace(model, recipe).graph.find_nodes(op="call_module")
    lean, reference = rewritten(model, recipe)
    calls = graph_calls(lean, blocks[0])
    assert_trains_alike(lean, reference, [batch(2, 10, False), batch(3, 12, True), batch(1, 7, False)])
    assert calls == [True] * 3
    assert type(lean(**batch(2, 10, True))) is type(reference(**batch(2, 10, True)))
    assert not [entry for entry in caplog.records if entry.name == "fxmem"]


@pytest.fixture(scope="module")
def llama():
    model = causal("llama", attn_implementation="eager")
    recipes = {"inlined": coarse_recipe(model, masked())}
    return model, {**recipes, "called": coarse_recipe(model, masked(), Region("model"))}


def test_embedding_layers_norm_head_and_loss_are_nodes(llama):
    assert {
        *(
            "model.embed_tokens",
            "model: create_causal_mask",
            "model.layers.0",
            "model.layers.1",
            "model.norm",
        ),
        *("lm_head", "ForCausalLMLoss", "CausalLMOutputWithPast"),
    } <= set(root_trace(llama[0], llama[1]["inlined"]).texts)


def doubled(module, args, output):
    return output * 2


def configured(**settings):
    return lambda model: [setattr(model.config, *pair) for pair in settings.items()]


CHANGES = {
    "hidden states": (None, {"output_hidden_states": True}),
    "attentions": (None, {"output_attentions": True}),
    "cache": (None, {"use_cache": True}),
    "tuple": (None, {"return_dict": False}),
    "items": (None, {"num_items_in_batch": torch.tensor(7)}),
    "packed": (None, {"attention_mask": None, "position_ids": torch.arange(10)[None] % 4}),
    "hidden states in the config": (configured(output_hidden_states=True), {}),
    "attentions in the config": (configured(output_attentions=True), {}),
    "not causal": (configured(is_causal=False), {}),
    "fewer layers": (configured(num_hidden_layers=1), {}),
    "other attention": (lambda model: model.set_attn_implementation("sdpa"), {}),
    "own checkpoints": (lambda model: model.gradient_checkpointing_enable(), {}),
    "own loss": (lambda model: setattr(model, "loss_function", lambda logits, **_: logits.sum()), {}),
    "hook on a layer": (lambda model: model.model.layers[0].register_forward_hook(doubled), {}),
    "hook on the backbone": (lambda model: model.model.register_forward_hook(lambda *_: print(end="")), {}),
    "eval": (lambda model: model.eval(), {"use_cache": False}),
}


OTHER_FIELDS = ["hidden states", "cache", "tuple", "attentions in the config"]


@pytest.mark.parametrize(
    ("name", "backbone"),
    [*((name, "inlined") for name in CHANGES), *((name, "called") for name in OTHER_FIELDS)],
)
def test_a_later_call_gives_what_the_own_forward_gives(llama, name, backbone):
    change, keywords = CHANGES[name]
    results = []
    for model in rewritten(copy.deepcopy(llama[0]), llama[1][backbone]):
        model(**masked()).loss.backward()
        if change:
            change(model)
        output = model(**{**masked(padded=True), **keywords})
        output[0].backward()
        items = output.items() if isinstance(output, dict) else (("", item) for item in output)
        # A call that asks for no cache gets an unfilled one where the reference has none.
        keys, tensors = zip(*(pair for pair in items if not isinstance(pair[1], hf.Cache)), strict=True)
        results.append((type(output), keys, tensors, [p.grad for p in model.parameters()]))
        assert name != "cache" or output.past_key_values.get_seq_length() == 10
    assert results[0][:2] == results[1][:2]
    torch.testing.assert_close(results[0][2:], results[1][2:], rtol=0, atol=0)


def test_the_backbone_has_a_graph_of_its_own_inside_its_region(llama, graph_calls):
    lean, reference = rewritten(copy.deepcopy(llama[0]), llama[1]["called"])
    assert [trace.modules for trace in lean.recipe.traces] == [("",), ("model",)]
    calls = graph_calls(lean, "model.layers.0")
    assert_trains_alike(lean, reference, [masked()])
    assert calls == [True, True]  # in forward, and in the recomputation


def test_the_graph_outlasts_other_models_and_gives_way_to_a_call_that_records_hidden_states(
    llama, graph_calls
):
    lean, _ = rewritten(copy.deepcopy(llama[0]), llama[1]["inlined"])
    calls = graph_calls(lean, "model.layers.0")
    type("Other", (hf.LlamaModel,), {})(lean.config)
    assert lean(**masked()).hidden_states is None
    assert len(lean(**masked(), output_hidden_states=True).hidden_states) == 3
    assert lean(**masked()).hidden_states is None
    assert calls[:2] == [True, False]


def test_a_classifier_infers_its_problem_from_the_first_labels_as_its_own_forward_does():
    make, batch = CASES["bert classifier"]
    model = make()
    lean, reference = rewritten(model, coarse_recipe(model, batch(2, 10, False)))
    assert model.config.problem_type is None
    assert_trains_alike(lean, reference, [{**masked(), "labels": torch.eye(2)}] * 2)
    assert model.config.problem_type == "multi_label_classification"


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = causal("llama").model, nn.Linear(16, 2)

    def forward(self, input_ids, attention_mask, labels):
        return self.head(self.backbone(input_ids, attention_mask).last_hidden_state)


def test_a_head_of_ones_own_gets_the_backbones_result_with_and_without_a_cache(graph_calls):
    model = Headed()
    recipe = coarse_recipe(model, masked())
    assert [trace.modules for trace in recipe.traces] == [("",), ("backbone",)]
    lean, reference = rewritten(model, recipe)
    calls = graph_calls(lean, "backbone")
    assert_trains_alike(lean, reference, [masked(padded=True)])
    for each in (lean, reference):
        each.backbone.gradient_checkpointing_enable()
    assert_trains_alike(lean, reference, [masked()])
    assert calls == [True, False]


@pytest.mark.slow
def test_a_plan_under_a_budget_has_the_graph_and_keeps_its_peak_under_autocast(graph_calls):
    model, batch = causal("llama"), masked(4, 48, True)
    step = {"device": "cpu", "autocast": torch.bfloat16}
    lean = fxmem.transform(model, batch, budget="80%", **step)
    assert fxmem.analyze(lean, batch, **step).peak_bytes <= lean.plan.peak_bytes <= lean.plan.budget_bytes
    _, reference = rewritten(model, lean.recipe)
    calls = graph_calls(lean, "model.layers.1")
    for each in (lean, reference):
        with torch.autocast("cpu", torch.bfloat16):
            loss = each(**batch).loss
        loss.backward()
    gradients = [[p.grad for p in each.parameters()] for each in (lean, reference)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert calls == [True]


@pytest.mark.cuda
def test_the_graph_runs_on_cuda(graph_calls):
    model = causal("llama").to("cuda")
    batch = {name: tensor.to("cuda") for name, tensor in masked(4, 48, True).items()}
    lean = fxmem.transform(model, batch, budget="min")
    _, reference = rewritten(model, lean.recipe)
    calls = graph_calls(lean, "model.layers.1")
    assert_trains_alike(lean, reference, [batch])
    assert calls and all(calls)


@pytest.mark.slow
def test_graphs_that_hold_no_region_never_raise_a_plans_peak():
    backbone = hf.ResNetConfig(embedding_size=16, hidden_sizes=[16] * 4, depths=[1] * 4)
    widths = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_queries": 4}
    config = hf.DetrConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=1, **widths)
    model, x = hf.DetrForObjectDetection(config).train(), torch.randn(2, 3, 128, 128)
    step = {"loss": lambda output: output.logits.mean() + output.pred_boxes.mean(), "device": "cpu"}
    lean = fxmem.transform(model, x, budget="100%", **step)
    assert fxmem.analyze(lean, x, **step).peak_bytes <= lean.plan.peak_bytes
