"""Hugging Face models with their default configs."""

import copy
import inspect
import pickle

import pytest
import torch

from fxmem.recipes import Region
from fxmem.rewrite import apply
from tests.rewrite.architectures import gpt2, llama, tokens
from tests.rewrite.rewriting import blockwise, check, held_bytes, look


def finely(model):
    found = look(model, tokens())
    regions = [Region(path, (0, len(found.programs[path].nodes) - 1)) for path in found.blocks]
    return apply(model, found.recipe(regions))


pytestmark = [
    pytest.mark.parametrize("make", [llama, gpt2]),
    pytest.mark.parametrize("rewrite", [blockwise, finely]),
]


def test_a_cache_that_nobody_asked_for_is_off_in_training_only(make, rewrite):
    model, inputs = make()
    rewritten = rewrite(model)
    assert "cache" in rewritten.warnings[0] and rewritten.config is model.config and model.config.use_cache
    assert set(model(**inputs)) - set(rewritten(**inputs))
    assert set(model.eval()(**inputs)) == set(rewritten.eval()(**inputs))
    settings = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    ids = inputs["input_ids"]
    assert torch.equal(rewritten.generate(ids, **settings), model.generate(ids, **settings))


def test_other_lengths_and_padded_batches_train_alike_and_save(make, rewrite):
    batches = [tokens(), tokens(3, 7), tokens(2, 1) | {"labels": None}, tokens(2, 12, padded=True), tokens()]
    rewritten, reference = check(make()[0], batches, rewrite)
    for batch in (batches[1], batches[3]):
        assert held_bytes(rewritten, batch) < held_bytes(reference, batch) / 3


def test_a_cache_that_was_asked_for_is_filled_once(make, rewrite):
    batch = tokens(padded=True) | {"use_cache": True}
    rewritten, _ = check(make()[0], [batch] * 2, rewrite)
    output = rewritten(**batch)
    output.loss.backward()
    (cache,) = (value for value in output.values() if hasattr(value, "get_seq_length"))
    assert cache.get_seq_length() == 10
    assert not set(look(make()[0], batch).blocks) & look(make()[0], batch).wholes


def test_hidden_states_and_attentions_come_once_and_the_saving_stays(make, rewrite):
    model, inputs = make(attn_implementation="eager")
    rewritten, reference = check(model, [inputs | {"output_hidden_states": True}, inputs], rewrite)
    output = rewritten(**inputs, output_hidden_states=True, output_attentions=True)
    (output.loss + output.attentions[1].square().sum()).backward()
    assert (len(output.hidden_states), len(output.attentions)) == (4, 3)
    assert held_bytes(rewritten, inputs) < held_bytes(reference, inputs) / 3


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
