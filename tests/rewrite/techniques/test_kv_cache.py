"""Hugging Face models with their default configs."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fxmem
from fxmem.errors import RewriteError
from fxmem.recipes import Region
from fxmem.rewrite import apply
from tests.rewrite.architectures import gpt2, llama, lora, t5, tokens
from tests.rewrite.rewriting import blockwise, check, held_bytes, look

transformers = pytest.importorskip("transformers")
utils = pytest.importorskip("accelerate.utils")


def finely(model):
    found = look(model, tokens())
    regions = [Region(path, (0, len(found.graphs[path].nodes) - 1)) for path in found.blocks]
    return apply(model, found.recipe(regions))


def in_each_way(test):
    test = pytest.mark.parametrize("make", [llama, gpt2])(test)
    return pytest.mark.parametrize("rewrite", [blockwise, finely])(test)


@in_each_way
def test_a_cache_that_nobody_asked_for_is_off_in_training_only(make, rewrite):
    model, inputs = make()
    rewritten = rewrite(model)
    assert "cache" in rewritten.warnings[0] and rewritten.config is model.config and model.config.use_cache
    assert list(model(**inputs)) == list(rewritten(**inputs))
    assert set(model.eval()(**inputs)) == set(rewritten.eval()(**inputs))
    settings = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    ids = inputs["input_ids"]
    assert torch.equal(rewritten.generate(ids, **settings), model.generate(ids, **settings))


@in_each_way
def test_other_lengths_and_padded_batches_train_alike_and_save(make, rewrite):
    batches = [tokens(), tokens(3, 7), tokens(2, 1) | {"labels": None}, tokens(2, 12, padded=True), tokens()]
    rewritten, reference = check(make()[0], batches, rewrite)
    for batch in (batches[1], batches[3]):
        assert held_bytes(rewritten, batch) < held_bytes(reference, batch) / 3


@in_each_way
@pytest.mark.slow(after=1)
def test_a_cache_that_was_asked_for_is_filled_once(make, rewrite):
    batch = tokens(padded=True) | {"use_cache": True}
    rewritten, _ = check(make()[0], [batch] * 2, rewrite)
    output = rewritten(**batch)
    output.loss.backward()
    (cache,) = (value for value in output.values() if hasattr(value, "get_seq_length"))
    assert cache.get_seq_length() == 10
    assert not set(look(make()[0], batch).blocks) & look(make()[0], batch).wholes


@in_each_way
def test_hidden_states_and_attentions_come_once_and_the_saving_stays(make, rewrite):
    model, inputs = make(attn_implementation="eager")
    rewritten, reference = check(model, [inputs | {"output_hidden_states": True}, inputs], rewrite)
    output = rewritten(**inputs, output_hidden_states=True, output_attentions=True)
    (output.loss + output.attentions[1].square().sum()).backward()
    assert (len(output.hidden_states), len(output.attentions)) == (4, 3)
    assert held_bytes(rewritten, inputs) < held_bytes(reference, inputs) / 3


@in_each_way
@pytest.mark.slow(after=1)
def test_it_saves_and_loads_as_the_original_does(make, rewrite, tmp_path):
    model, inputs = make()
    rewritten = rewrite(model)
    assert inspect.signature(rewritten.forward) == inspect.signature(model.forward)
    rewritten.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.config.architectures == [type(model).__name__]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    for twin in (copy.deepcopy(rewritten), pickle.loads(pickle.dumps(rewritten))):
        assert held_bytes(twin, inputs) == held_bytes(rewritten, inputs)


def build(name, **settings):
    cls = getattr(transformers, name)
    return cls(cls.config_class(vocab_size=50, **settings))


BERT = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
BART = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
MODELS = {
    "llama": lambda: llama()[0],
    "gpt2": lambda: gpt2()[0],
    "t5": lambda: t5()[0],
    "lora": lambda: lora()[0],
    "bart": lambda: build("BartForConditionalGeneration", **BART),
    "bert": lambda: build("BertModel", **BERT),
    "bert-masked": lambda: build("BertForMaskedLM", **BERT),
    "bert-decoder": lambda: build("BertLMHeadModel", **BERT, is_decoder=True),
    "mamba": lambda: build("MambaForCausalLM", hidden_size=16, state_size=2, num_hidden_layers=2),
}


def kinds(output):
    items = output.values() if isinstance(output, dict) else output
    return ["cache" if isinstance(item, transformers.Cache) else type(item) for item in items]


@pytest.mark.parametrize("name", MODELS)
def test_the_output_has_a_cache_exactly_where_the_originals_has(name):
    model, ids = MODELS[name](), tokens()["input_ids"]
    lean = blockwise(model)
    assert lean.recipe.regions
    base = {"input_ids": ids, "output_hidden_states": True}
    base |= {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    for extra in ({}, {"return_dict": False}, {} if name == "bert" else {"labels": ids}):
        assert kinds(lean(**base, **extra)) == kinds(model(**base, **extra)), extra
    model.config.use_cache = False  # as Trainer does
    assert kinds(lean(**base)) == kinds(model(**base))


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "lora", "bart"])
def test_a_cache_that_was_not_filled_raises_however_it_is_used(name):
    model, ids = MODELS[name](), tokens()["input_ids"]
    lean = blockwise(model)
    call = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    output = lean(**call)
    cache = output.past_key_values
    assert cache is output["past_key_values"] is output[1] is lean(**call, return_dict=False)[1]
    uses = [
        *(len, bool, list, lambda c: c[0], lambda c: c.get_seq_length(), lambda c: c.crop(1)),
        *(lambda c: hasattr(c, "layers"), lambda c: c.self_attention_cache, lambda c: len(copy.deepcopy(c))),
        *(lambda c: lean(**call, past_key_values=c), lambda c: model.eval()(**call, past_key_values=c)),
    ]
    for use in uses:
        with pytest.raises(RewriteError, match="use_cache=True"):
            use(cache)


def test_libraries_walk_over_an_output_with_such_a_cache():
    model, inputs = llama()
    output = blockwise(model)(**inputs)
    assert len(list(nn.parallel.distributed._find_tensors(output))) == 2 and len(tree_leaves(output)) == 3
    for walked in (utils.convert_to_fp32(output), utils.send_to_device(output, "cpu")):
        assert list(walked) == list(output)
    assert "use_cache=True" in repr(pickle.loads(pickle.dumps(output.past_key_values)))


class Continuing(nn.Module):
    def __init__(self, **first):
        super().__init__()
        self.model, self.first = llama()[0], first

    def forward(self, ids):
        cache = self.model(ids[:, :6], **self.first).past_key_values
        return self.model(ids[:, 6:], past_key_values=cache, labels=ids[:, 6:]).loss


def test_an_outer_module_gets_the_cache_that_it_asks_for_or_an_error():
    ids = tokens()["input_ids"]
    with pytest.raises(RewriteError, match="use_cache=True"):
        blockwise(Continuing())(ids)
    model = Continuing(use_cache=True)
    assert torch.equal(blockwise(model)(ids), model(ids))


@pytest.mark.slow
def test_a_wrapped_model_never_trains_without_its_prompt():
    model, ids = llama()[0], tokens(8, 64)["input_ids"]
    fxmem.wrap(model, budget="min")
    cache = model(ids).past_key_values
    with pytest.raises(RewriteError, match="use_cache=True"):
        model(ids, past_key_values=cache)
