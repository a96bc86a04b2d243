"""A transformed model and its original are one model, apart from training flags and hooks."""

import collections
import copy
import gc
import random
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fxmem
from fxmem.errors import RewriteError
from tests.rewrite.architectures import llama
from tests.rewrite.rewriting import Block, Stack, batches, held_bytes

X = batches(1, size=64)[0]


class Runner:
    def __init__(self, steps):
        self.steps, self.gain, self.seen = steps, 1.0, {}


class Model(Stack):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0
        self.tools = {"runner": Runner(types.SimpleNamespace(after=[self.head]))}
        self.tail = nn.Sequential(nn.Tanh(), nn.Softplus())

    def forward(self, x):
        runner = self.tools["runner"]
        x = super().forward(x) / self.temperature * runner.gain * getattr(self, "extra", 1.0)
        return self.tail(x) + sum(step.weight.sum() for step in runner.steps.after)


def step(model, x=X):
    torch.manual_seed(0)
    model.zero_grad()
    loss = model(x).square().sum()
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters()}


def pruned_for_good(model):
    prune.l1_unstructured(model.embed, "bias", 0.5)
    step(model)
    prune.remove(model.embed, "bias")


def parametrized_for_a_while(model):
    parametrize.register_parametrization(model.embed, "weight", nn.Tanh())
    step(model)
    parametrize.remove_parametrizations(model.embed, "weight")


CHANGES = {
    "attribute": lambda m: setattr(m, "temperature", 0.5),
    "new attribute": lambda m: setattr(m, "extra", 3.0),
    "attribute of a layer": lambda m: setattr(m.blocks[0].drop, "p", 0.7),
    "attribute of a helper": lambda m: setattr(m.tools["runner"], "gain", 2.0),
    "list of modules": lambda m: m.tools["runner"].steps.after.append(m.embed),
    "head": lambda m: setattr(m, "head", nn.Linear(8, 5)),
    "wrapped layer": lambda m: setattr(m.blocks[0], "down", nn.Sequential(m.blocks[0].down, nn.Tanh())),
    "added block": lambda m: m.blocks.append(Block()),
    "removed block": lambda m: m.blocks.__delitem__(-1),
    "inserted layer": lambda m: m.tail.insert(0, nn.Sigmoid()),
    "frozen": lambda m: m.embed.requires_grad_(False),
    "pruned": lambda m: prune.l1_unstructured(m.blocks[0].up, "weight", 0.5),
    "pruned for good": pruned_for_good,
    "weight norm": lambda m: parametrizations.weight_norm(m.blocks[0].norm),
    "parametrized for a while": parametrized_for_a_while,
}


def three(make=Model, **options):
    models = []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(make())
    return models[0], fxmem.transform(models[0], device="cpu", **options), models[1]


def change_both(change, *models):
    for model in models:
        torch.manual_seed(2)
        change(model)


def assert_alike(reference, *models):
    expected = step(reference)
    for model in models:
        torch.testing.assert_close(step(model), expected, rtol=0, atol=0)


@pytest.mark.parametrize("changed", ["original", "transformed"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_either_model_reaches_both(name, changed):
    model, lean, reference = three()
    change_both(CHANGES[name], model if changed == "original" else lean, reference)
    assert list(lean.state_dict()) == list(model.state_dict()) == list(reference.state_dict())
    assert_alike(reference, lean, model)
    assert held_bytes(lean, X) < held_bytes(model, X)
    assert not {*map(id, lean.modules())} & {*map(id, model.modules())}


@pytest.mark.parametrize("seed", range(4))
def test_changes_may_alternate_between_the_models(seed):
    rng = random.Random(seed)
    model, lean, reference = three(**({"example_input": X, "budget": "min"} if seed == 0 else {}))
    for name in rng.sample(sorted(CHANGES), 8):
        change_both(CHANGES[name], rng.choice([model, lean]), reference)
        assert_alike(reference, lean, model)


def test_an_optimizer_made_after_a_change_has_the_new_weights():
    model, lean, _ = three()
    model.head = nn.Linear(8, 3)
    assert {*lean.parameters()} == {*model.parameters()}


@pytest.mark.parametrize("make", [dict, list, set, collections.deque, lambda: Runner(None)])
def test_containers_and_helpers_are_shared(make):
    model = Model()
    model.store, model.nested = make(), {"a": [make()], "layer": model.head}
    lean = fxmem.transform(model)
    assert lean.store is model.store and lean.nested["a"] is model.nested["a"]
    assert lean.nested["layer"] is lean.head and lean.tools["runner"].steps.after[0] is lean.head


def test_hooks_fill_what_the_forward_reads():
    class Tapped(Model):
        def __init__(self):
            super().__init__()
            features, runner = {}, self.tools["runner"]
            self.features = features
            self.blocks[0].register_forward_hook(lambda _, __, out: features.update(first=out))
            self.embed.register_forward_hook(lambda _, __, out: setattr(runner, "gain", out.mean()))

        def forward(self, x):
            y = self.blocks[0](self.embed(x))
            return y * self.features["first"] * self.tools["runner"].gain

    model, lean, reference = three(Tapped)
    assert_alike(reference, lean, model)


def test_a_hook_that_writes_to_the_original_during_a_call_is_refused():
    model, lean, _ = three()
    lean.embed.register_forward_hook(lambda *_: setattr(model, "temperature", random.random()))
    with pytest.raises(RewriteError, match="`temperature` of the original"):
        lean(X)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.blocks[0], "forward", torch.sin),
        lambda m: setattr(m.blocks[0], "__class__", type("Other", (Block,), {})),
        lambda m: parametrize.register_parametrization(m, "gain", nn.Tanh()),
    ],
)
def test_other_code_in_the_original_is_refused(change):
    model = Model()
    model.gain = nn.Parameter(torch.ones(1))
    lean = fxmem.transform(model)
    change(model)
    for _ in range(2):
        with pytest.raises(RewriteError, match="Transform it again"):
            lean(X)
        lean.train().state_dict()


def test_flags_and_hooks_stay_each_models_own():
    model, lean, _ = three()
    seen = []
    model.head.register_forward_hook(lambda *_: seen.append("original"))
    lean.eval().head.register_forward_hook(lambda *_: seen.append("transformed"))
    lean(X), model(X)
    assert seen == ["transformed", "original"] and all(module.training for module in model.modules())


def test_what_was_replaced_or_dropped_is_freed():
    model, lean, _ = three()
    gc.collect()
    gc.disable()
    try:
        weight, block = weakref.ref(model.embed.weight), weakref.ref(lean.blocks[0])
        lean.embed = nn.Linear(8, 8)
        assert weight() is None
        step(lean)
        del lean
        assert block() is None
    finally:
        gc.enable()


def test_a_compiled_model_follows_its_original():
    model, lean, _ = three()
    compiled = torch.compile(lean.eval(), backend="eager", fullgraph=True)
    for change in (lambda m: None, CHANGES["attribute"], CHANGES["head"]):
        change(model.eval())
        torch.testing.assert_close(compiled(X), model(X))


def test_analysing_either_leaves_both_as_they_were():
    model, lean, reference = three()
    change_both(CHANGES["pruned"], model, reference)
    assert fxmem.analyze(lean, X, device="cpu").peak_bytes < fxmem.analyze(model, X, device="cpu").peak_bytes
    assert_alike(reference, lean, model)


def adapted(model):
    from peft import LoraConfig, get_peft_model

    get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize("change", [adapted, lambda m: m.resize_token_embeddings(60, mean_resizing=False)])
def test_hugging_face_models_take_adapters_and_new_tokens(change, changed):
    *both, reference = three(lambda: llama()[0])
    batch = llama()[1] | {"use_cache": False, "output_hidden_states": True}
    change_both(change, both[changed], reference)
    expected = reference(**batch)
    for model in (both[1], both[0], both[1], copy.deepcopy(both[1])):
        torch.testing.assert_close(dict(model(**batch)), dict(expected), rtol=0, atol=0)
