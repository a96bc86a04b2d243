import copy
import json

import pytest

from fxmem.capture.models.sizes import check_file, check_object
from fxmem.errors import InputError

transformers = pytest.importorskip("transformers")

# The sizes in the config.json of google/gemma-3-4b-it, llava-hf/llava-1.5-7b-hf,
# openai/clip-vit-base-patch16 and Qwen/Qwen2-VL-7B-Instruct.
GEMMA_3 = {
    "model_type": "gemma3",
    "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34},
    "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "image_size": 896, "patch_size": 14}
    | {"num_attention_heads": 16, "num_hidden_layers": 27},
}
LLAVA = {
    "model_type": "llava",
    "text_config": {"model_type": "llama", "max_position_embeddings": 4096, "vocab_size": 32064},
    "vision_config": {"model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096}
    | {"image_size": 336, "num_attention_heads": 16, "num_hidden_layers": 24, "patch_size": 14},
}
CLIP = {"model_type": "clip", "text_config": {"dropout": 0.0}, "vision_config": {"patch_size": 16}}
QWEN_2_VL = {
    "model_type": "qwen2_vl",
    "vision_config": {"depth": 32, "embed_dim": 1280, "num_heads": 16, "in_chans": 3, "hidden_size": 3584}
    | {"patch_size": 14, "spatial_patch_size": 14},
    **{"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064},
    **{"num_attention_heads": 28, "num_key_value_heads": 4},
}
SIZES = {
    "llama": "hidden_size intermediate_size num_hidden_layers num_attention_heads vocab_size",
    "gpt2": "n_embd n_layer n_head vocab_size",
    "t5": "d_model d_ff d_kv num_layers num_heads",
    "bart": "encoder_layers decoder_layers decoder_ffn_dim",
    "mixtral": "num_local_experts num_experts_per_tok num_key_value_heads",
    "resnet": "hidden_sizes depths",
    "vit": "image_size patch_size",
    "gemma3": "text_config text_config.hidden_size text_config.head_dim vision_config.num_hidden_layers",
    "clip": "vision_config text_config.vocab_size",
}


def checked(data):
    return check_file(transformers.CONFIG_MAPPING[data["model_type"]].from_dict(copy.deepcopy(data)), data)


def saved(model_type):
    return json.loads(transformers.CONFIG_MAPPING[model_type]().to_json_string())


@pytest.mark.parametrize("model_type", SIZES)
def test_a_saved_config_passes_and_each_size_taken_from_it_is_named(model_type):
    assert checked(saved(model_type)) == []
    for name in SIZES[model_type].split():
        data = saved(model_type)
        part, _, key = name.rpartition(".")
        del (data[part] if part else data)[key]
        with pytest.raises(InputError, match=f"no {name}"):
            checked(data)


@pytest.mark.parametrize(
    ("data", "taken"),
    [
        (GEMMA_3, "text_config.head_dim=256"),
        (LLAVA, "text_config.hidden_size=4096"),
        (CLIP, "vision_config.hidden_size=768"),
    ],
)
def test_a_published_diff_passes_and_the_defaults_are_named(data, taken):
    assert taken in " ".join(checked(data))


def test_the_language_models_sizes_may_stand_at_the_top_level():
    assert checked(QWEN_2_VL) == []
    with pytest.raises(InputError, match="no hidden_size"):
        checked({key: value for key, value in QWEN_2_VL.items() if key != "hidden_size"})


def test_a_small_part_with_no_width_is_no_diff():
    with pytest.raises(InputError, match=r"no .*text_config\.hidden_size"):
        checked(LLAVA | {"text_config": {"model_type": "llama", "intermediate_size": 64}})


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("hiden_size", "hidden_size"),
        ("hiddenSize", "hidden_size"),
        ("hidden_size ", "hidden_size"),
        ("num_kv_heads", "num_key_value_heads"),
        ("head_dims", "head_dim"),
    ],
)
def test_a_misspelt_size_is_named_even_where_it_may_be_left_out(wrong, right):
    data = saved("llama") | {wrong: 8}
    del data[right]
    with pytest.raises(InputError, match=f"'{wrong}'.*mean {right}"):
        checked(data)
    with pytest.raises(InputError, match=f"mean text_config.{right}"):
        checked(LLAVA | {"text_config": LLAVA["text_config"] | {wrong: 8}})
    with pytest.raises(InputError, match=f"mean {right}"):
        check_object(transformers.LlamaConfig(**{wrong: 8}))
