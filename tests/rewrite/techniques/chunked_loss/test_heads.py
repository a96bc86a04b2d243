"""Finding a loss to chunk in real architectures, and living with it."""

import copy
import dataclasses
import io
import json
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from fxmem.errors import PlanError
from fxmem.recipes import Recipe
from fxmem.rewrite import apply
from fxmem.rewrite.install import install
from fxmem.rewrite.techniques import load_recipe
from fxmem.rewrite.techniques.chunked_loss.technique import ChunkedLoss
from fxmem.rewrite.techniques.mixed_precision import Casts
from fxmem.training import optimize
from tests.rewrite import architectures, rewriting
from tests.rewrite.architectures import tokens
from tests.rewrite.rewriting import Block, random_regions
from tests.truth import assert_exact

SIZES = {
    **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
}


class Gpt(nn.Module):
    def __init__(self, classes=50):
        super().__init__()
        self.embed = nn.Embedding(classes, 8)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(8)
        self.out = self.make_head(classes)

    def make_head(self, classes):
        return nn.Linear(8, classes, bias=False)

    def project(self, x):
        return self.out(x)

    def forward(self, input_ids, labels=None):
        logits = self.project(self.norm(self.blocks(self.embed(input_ids))))
        if labels is None:
            return {"logits": logits}
        loss = F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1), ignore_index=-1)
        return {"loss": loss, "logits": logits}


class GptWithoutAHead(Gpt):
    def make_head(self, classes):
        return None

    def project(self, x):
        return x @ self.embed.weight.T


class Unembed(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.inner = nn.Parameter(torch.randn(8, 8))
        self.table = nn.Parameter(torch.randn(8, classes))

    def forward(self, x):
        return torch.matmul(F.gelu(x @ self.inner), self.table) * 0.5


class GptWithItsOwnHead(Gpt):
    def make_head(self, classes):
        return Unembed(classes)


def lora_on_the_head():
    from peft import LoraConfig, get_peft_model

    model, inputs = architectures.llama()
    targets = ["q_proj", "lm_head"]
    config = LoraConfig(r=2, lora_dropout=0.1, target_modules=targets, init_lora_weights=False)
    return get_peft_model(model, config), inputs


def qwen():
    from transformers import Qwen3Config, Qwen3ForCausalLM

    return Qwen3ForCausalLM(Qwen3Config(vocab_size=50, **SIZES)), tokens(padded=True)


def gemma(classes=50):
    from transformers import Gemma2Config, Gemma2ForCausalLM

    return Gemma2ForCausalLM(Gemma2Config(vocab_size=classes, final_logit_softcapping=0.5, **SIZES)), tokens()


def bart():
    from transformers import BartConfig, BartForConditionalGeneration

    sides = {"layers": 1, "ffn_dim": 16, "attention_heads": 2}
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sides.items()}
    config = BartConfig(vocab_size=50, d_model=16, **sizes)
    return BartForConditionalGeneration(config), tokens()


MODELS = {
    "llama": architectures.llama,
    "qwen": qwen,
    "gemma": gemma,
    "gpt2": architectures.gpt2,
    "t5": architectures.t5,
    "bart": bart,
    "bert": architectures.bert,
    "lora": architectures.lora,
    "lora on the head": lora_on_the_head,
    "gpt": lambda: (Gpt(), tokens()),
    "gpt without a head": lambda: (GptWithoutAHead(), tokens()),
    "gpt with its own head": lambda: (GptWithItsOwnHead(), tokens()),
}


def look(*args, **step):
    return rewriting.look(*args, chunked=True, **step)


def loss_in(found):
    return ChunkedLoss.of(found.recipe([]))


def lean(found, regions=None, rows=7):
    regions = found.default_regions() if regions is None else regions
    *others, loss = found.techniques
    return apply(found.model, found.recipe(regions, [*others, dataclasses.replace(loss, chunk_rows=rows)]))


def step(model, inputs):
    torch.manual_seed(1)
    model.zero_grad()
    output = model(**inputs)
    output["loss"].backward()
    return output["logits"], (output["loss"].detach(), [parameter.grad for parameter in model.parameters()])


def assert_chunked(rewritten, model, inputs):
    logits, results = step(rewritten, inputs)
    assert logits is None
    torch.testing.assert_close(results, step(model, inputs)[1])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow(after=4)
def test_architectures_train_as_in_eager_mode_under_any_allowed_regions(name, caplog):
    model, inputs = MODELS[name]()
    found, rng = look(model.train(), inputs), random.Random(0)
    assert (loss_in(found).classes, found.warnings) == (50, [])
    for regions in (None, random_regions(found, rng), random_regions(found, rng, tries=20)):
        assert_chunked(lean(found, regions), model, inputs)
    assert not [record for record in caplog.records if record.name == "fxmem"]


@pytest.mark.parametrize("name", MODELS)
def test_heads_are_found_with_no_example(name):
    model, inputs = MODELS[name]()
    assert_chunked(lean(look(model.train())), model, inputs)


@pytest.mark.parametrize("name", ["gpt", "gpt without a head", "gpt with its own head"])
def test_a_marked_model_is_chunked_too(name):
    model, inputs = MODELS[name]()
    found, marks = look(model, inputs), []
    assert_chunked(found.marked(lambda path, *_: marks.append(path)), model, inputs)
    assert "" in marks


def test_hugging_faces_other_ways_to_call():
    model, inputs = architectures.llama()
    rewritten = lean(look(model, inputs))
    assert_chunked(rewritten, model, {**inputs, "num_items_in_batch": torch.tensor(57)})
    assert_chunked(rewritten, model, tokens(3, 17, padded=True))
    loss, logits, _ = rewritten(**inputs, return_dict=False)
    assert logits is None and loss.requires_grad
    assert rewritten(**inputs).logits is None
    assert torch.equal(
        rewritten(inputs["input_ids"]).logits, model(inputs["input_ids"], use_cache=False).logits
    )
    assert torch.equal(rewritten.eval()(**inputs).logits, model.eval()(**inputs).logits)


@pytest.mark.parametrize("name", ["gemma", "gpt without a head"])
def test_inserted_casts_and_the_chunked_loss_go_together(name):
    model, inputs = MODELS[name]()
    found = look(model, inputs, torch.bfloat16)
    logits, (loss, ours) = step(lean(found), inputs)
    _, (expected, theirs) = step(apply(model, found.recipe([], [Casts(torch.bfloat16)])), inputs)
    assert logits is None and loss.dtype == torch.float32
    ours, theirs = (torch.cat([g.flatten() for g in each]) for each in (ours, theirs))
    rounding = torch.finfo(torch.bfloat16).eps
    assert abs(loss - expected) <= rounding * expected
    assert (ours - theirs).norm() <= rounding * theirs.norm()


class Regularized(Gpt):
    def forward(self, input_ids, labels):
        output = super().forward(input_ids, labels)
        return {"loss": output["loss"] + output["logits"].sort().values.mean()}


def outside(output, target):
    return F.cross_entropy(output["logits"].flatten(0, 1), target.flatten())


@pytest.mark.parametrize(
    "model, keys, options, reason",
    [
        (Gpt, ["input_ids"], {"loss": outside, "target": tokens()["labels"]}, "fit one chunk"),
        (Regularized, ["input_ids", "labels"], {}, "`sort`"),
    ],
)
def test_the_legality_analysis_says_why_it_found_no_loss(model, keys, options, reason):
    found = look(model(), {key: tokens()[key] for key in keys}, **options)
    assert loss_in(found) is None
    assert reason in found.warnings[0]


def test_the_loss_is_found_through_the_users_own_step():
    def train(model, inputs, optimizer):
        model(**inputs)["loss"].backward()
        optimizer.step()

    assert loss_in(look(Gpt(), tokens(), step=train)) == ChunkedLoss(("out",), 50, 128)


def test_copies_and_saved_models_keep_the_loss_and_the_code_shows_it():
    model, inputs = Gpt(), tokens()
    rewritten = lean(look(model, inputs))
    assert "chunked_loss_in(model, 'out', chunk_rows = 7)" in rewritten.code
    assert any("None for its logits" in warning for warning in rewritten.warnings)
    file = io.BytesIO()
    torch.save(rewritten, file)
    for twin in (copy.deepcopy(rewritten), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_chunked(twin, model, inputs)
    assert load_recipe(json.loads(json.dumps(rewritten.recipe.to_dict()))) == rewritten.recipe


@pytest.mark.parametrize("change", [{"heads": []}, {"heads": "out"}, {"chunk_rows": 0}, {"classes": 1.5}])
def test_a_damaged_loss_is_refused(change):
    data = Recipe(techniques=(ChunkedLoss(("out",), 50),)).to_dict()
    data["loss"].update(change)
    with pytest.raises(PlanError, match="damaged"):
        load_recipe(data)


def test_a_loss_installed_in_place_goes_with_its_forwards():
    model, inputs = Gpt(), tokens()
    reference, before = copy.deepcopy(model), [set(vars(module)) for module in model.modules()]
    model.forward = install(model, look(model, inputs).recipe([]))
    assert_chunked(model, reference, inputs)
    del model.forward, model.out.forward
    assert [set(vars(module)) for module in model.modules()] == before
    torch.testing.assert_close(step(model, inputs), step(reference, inputs), rtol=0, atol=0)


@pytest.mark.parametrize("example", [None, tokens(4, 64)])
@pytest.mark.slow(after=1)
def test_the_config_turns_it_on_in_transform_and_optimize(example):
    model, inputs, config = Gpt(4000), tokens(4, 64), fxmem.Config(mode="aggressive")
    reference, before = copy.deepcopy(model), [set(vars(module)) for module in model.modules()]
    assert_chunked(fxmem.transform(model, example, config=config), reference, inputs)
    with optimize(model, None, config, example):
        assert_chunked(model, reference, inputs)
    assert [set(vars(module)) for module in model.modules()] == before


def test_the_peak_falls_as_analyze_says():
    model, inputs = Gpt(4000), tokens(4, 64)
    rewritten = lean(look(model, inputs), rows=16)
    assert assert_exact(rewritten, inputs).peak_bytes < 256 * 4000 * 4  # less than the logits alone


@pytest.mark.parametrize("option", ["autocast", "dtype"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.slow(after=2)
def test_a_card_holds_no_logits_and_multiplies_in_16_bits(option, dtype):
    model, inputs = gemma(4000)[0], tokens(4, 64)
    report = fxmem.analyze(lean(look(model, inputs), rows=100), inputs, device="A100-80GB", **{option: dtype})
    values = [node.meta.get("val") for node in report.graph.nodes]
    wide = [v for v in values if isinstance(v, torch.Tensor) and v.dim() > 1 and v.shape[-1] == 4000]
    assert max(value.numel() for value in wide) == 100 * 4000
    assert {value.dtype for value in wide} == {dtype, torch.float32}
    assert not report.warnings


def test_the_report_says_how_to_get_the_saving():
    model, inputs = Gpt(4000), tokens(4, 64)
    inside = fxmem.analyze(model, inputs, device="cpu")
    assert "use_chunked_loss=True" in str(inside)
    beyond = fxmem.analyze(model, inputs["input_ids"], loss=outside, target=inputs["labels"], device="cpu")
    assert "use_chunked_loss=True" in beyond.to_dict()["hints"][0]
    assert inside.warnings == beyond.warnings == []
    for quiet, example in ((lean(look(model, inputs)), inputs), (model, tokens(1, 1))):
        assert fxmem.analyze(quiet, example, device="cpu").to_dict()["hints"] == []
