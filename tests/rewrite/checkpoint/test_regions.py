"""With no example input nothing is known of a block, and its region must be right all the same."""

import copy
import dataclasses
import gc
import random
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fxmem
from fxmem.errors import RewriteError
from fxmem.recipes import Recipe, Region
from fxmem.rewrite import apply
from tests.random_models import Averaged, Opaque, assert_trains_alike, train
from tests.rewrite.rewriting import Block, Stack, batches, blockwise, check, held_bytes

LOG = []
TICKS = 0


def saves_memory(rewritten, reference):
    x = batches(1, size=256)[0]
    return held_bytes(rewritten, x) < 0.4 * held_bytes(reference, x)


def with_layer(make):
    def block():
        result = Block()
        result.norm = nn.Sequential(result.norm, make())
        return result

    return Stack(block)


class Queue(nn.Module):
    """Writes to a buffer that is too large to be copied unasked."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.ones(4096, 8))

    def forward(self, x):
        y = (x * self.bank.mean(0)).tanh()
        self.bank.mul_(0.9)
        return y


class Rebinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.scale = self.scale * 0.9
        return (x * self.scale).tanh()


class ThroughData(Averaged):
    def forward(self, x):
        self.mean.data.add_(0.1)
        return (x - self.mean).tanh()


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(8),
        lambda: nn.BatchNorm1d(8, momentum=None),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
        lambda: Averaged(8),
        lambda: ThroughData(8),
        lambda: Opaque(8),
        Rebinds,
    ],
)
def test_buffers_and_attributes_change_once_and_are_repeated_from_their_old_values(make):
    assert saves_memory(*check(with_layer(make), batches()))


def test_statistics_that_a_block_is_handed_are_updated_once():
    class Handed(Block):
        def forward(self, x, mean, variance):
            return super().forward(nn.functional.batch_norm(x, mean, variance, training=True))

    class Model(Stack):
        def __init__(self):
            super().__init__(Handed)
            self.statistics = nn.BatchNorm1d(8, affine=False)

        def forward(self, x):
            for block in self.blocks:
                x = block(x, self.statistics.running_mean, self.statistics.running_var)
            return x

    check(Model(), batches())


def test_a_large_buffer_is_updated_once():
    check(with_layer(Queue), batches())


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randn(8))

    def forward(self, x):
        y = (x + self.codes).tanh()
        self.codes.data.mul_(0.5)
        return y


class Renormed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 8, max_norm=0.5)

    def forward(self, x):
        return (x + self.table(torch.tensor([1]))).tanh()


@pytest.mark.parametrize("make", [Codebook, Renormed])
def test_a_block_that_writes_to_its_weights_keeps_its_activations_and_says_so(make, caplog):
    check(with_layer(make), batches())
    assert "blocks.0 keeps its activations" in caplog.text


class Scheduled(nn.Module):
    def __init__(self):
        super().__init__()
        self.factors = iter([1.0 + index / 10 for index in range(100)])

    def forward(self, x):
        return (x * next(self.factors)).sin()


def test_a_block_that_advances_an_iterator_keeps_its_activations_and_says_so(caplog):
    check(with_layer(Scheduled), batches())
    assert "takes values from an iterator" in caplog.text


class Seeded(nn.Module):
    def forward(self, x):
        torch.manual_seed(3)
        return (x * torch.rand(8)).sin()


class Forking(nn.Module):
    def forward(self, x):
        with torch.random.fork_rng(devices=[]):
            noise = torch.rand(8)
        return (x * noise).sin()


class Switching(nn.Module):
    def forward(self, x):
        torch.set_default_dtype(torch.float64)
        noise = torch.rand(8)
        torch.set_default_dtype(torch.float32)
        return (x * noise.float()).sin()


@dataclasses.dataclass(slots=True)
class Level:
    value: float = 1.0


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.level, self.array = Level(), np.ones((2, 3)).T

    def forward(self, x):
        self.level.value += 0.1
        self.array[2, 0] += 0.1
        return (x * self.level.value * float(self.array[2, 0])).sin()


def test_slots_and_arrays_change_once_and_are_repeated_from_their_old_values():
    assert saves_memory(*check(with_layer(Drifting), batches()))


def test_a_program_notices_a_change_inside_an_array_that_it_read():
    schedule = np.ones(2)

    class Scaled(nn.Module):
        def forward(self, x):
            return (x * float(schedule[0])).sin()

    def rewrite(model):
        lean = fxmem.transform(model, batches(1, 512)[0], budget="min")
        schedule[0] = 2
        return lean

    check(with_layer(Scaled), batches(), rewrite)


@pytest.mark.parametrize("make", [Seeded, Forking, Switching])
def test_a_program_does_not_lose_what_forward_does_to_torchs_own_state(make):
    check(with_layer(make), batches(), lambda model: fxmem.transform(model, batches(1, 512)[0], budget="min"))


def test_counters_of_every_kind_count_once():
    closure_calls = 0

    class Counting(Block):
        class_calls = 0

        def __init__(self):
            super().__init__()
            self.calls, self.log, self.helper = 0, [], types.SimpleNamespace(stats={"calls": 0})

        def forward(self, x):
            global TICKS
            nonlocal closure_calls
            TICKS += 1
            closure_calls += 1
            Counting.class_calls += 1
            self.calls += 1
            self.helper.stats["calls"] += 1
            self.log.append(1)
            LOG.append(1)
            self.last = x
            return super().forward(x)

    ticks, logged = TICKS, len(LOG)
    model = blockwise(Stack(Counting))
    train(model, batches(2))
    block = model.blocks[1]
    assert (block.calls, len(block.log), block.helper.stats["calls"]) == (2, 2, 2)
    assert (TICKS - ticks, len(LOG) - logged, closure_calls, Counting.class_calls) == (6, 6, 6, 6)


class OwnGenerators(Block):
    def __init__(self):
        super().__init__()
        self.generator, self.chance = torch.Generator().manual_seed(3), random.Random(4)

    def forward(self, x):
        noise = torch.randn(x.shape, generator=self.generator) * self.chance.random() * random.random()
        return super().forward(x * (1 + noise))


def test_the_users_own_generators_repeat_their_numbers():
    assert saves_memory(*check(Stack(OwnGenerators), batches()))


def test_numpys_generators_repeat_their_numbers():
    numpy = pytest.importorskip("numpy")

    class Noisy(Block):
        def __init__(self):
            super().__init__()
            self.generator = numpy.random.default_rng(0)

        def forward(self, x):
            return super().forward(x * float(self.generator.random() + numpy.random.rand()))

    model = Stack(Noisy)
    histories = []
    for subject in (copy.deepcopy(model), blockwise(model)):
        numpy.random.seed(0)
        histories.append(train(subject, batches()))
    torch.testing.assert_close(*histories, rtol=0, atol=0)


def test_a_region_that_draws_nothing_does_not_touch_the_generator(monkeypatch):
    model = blockwise(Stack()).eval()
    monkeypatch.setattr(torch, "set_rng_state", lambda _: pytest.fail("the generator was set"))
    model(batches()[0]).sum().backward()
    assert model.embed.weight.grad is not None


def test_hooks_fire_once_also_when_added_later_and_the_saving_stays():
    model, seen = Stack(), []
    reference = copy.deepcopy(model)
    model.blocks[0].act.register_forward_hook(lambda *_: seen.append("early"))
    rewritten = blockwise(model)
    rewritten.blocks[1].up.register_forward_pre_hook(lambda *_: seen.append("late"))
    rewritten.blocks[1].register_forward_hook(lambda *_: seen.append("block"))
    rewritten.blocks[2].up.register_full_backward_hook(lambda *_: seen.append("backward"))
    assert_trains_alike(rewritten, reference, batches(2))
    assert seen == ["early", "late", "block", "backward"] * 2
    assert saves_memory(rewritten, reference)


@pytest.mark.parametrize("factor", [None, 0.9])
def test_a_hook_on_all_modules_fires_once(factor):
    seen = []

    def hook(module, args, output):
        if isinstance(module, nn.GELU):
            seen.append(module)
            return factor and output * factor

    with nn.modules.module.register_module_forward_hook(hook):
        rewritten, _ = check(Stack(), batches(2))
    assert seen.count(rewritten.blocks[0].act) == 2


def test_a_loss_made_in_a_hook_gets_its_gradient():
    model = Stack()
    histories = []
    for subject in (copy.deepcopy(model), blockwise(model)):
        extra = []
        subject.blocks[1].up.register_forward_hook(lambda m, a, out, to=extra: to.append(out.exp().mean()))
        histories.append(train(subject, batches(), lambda out, extra=extra: out.mean() + extra.pop()))
    torch.testing.assert_close(*histories, rtol=0, atol=0)


def _replace(module, args, output):
    module.fired = getattr(module, "fired", 0) + 1
    return output * module.fired


def _overwrite(module, args, output):
    output.mul_(2)


def _draw(module, args, output):
    torch.rand(3)


@pytest.mark.parametrize("hook", [_replace, _overwrite, _draw])
def test_a_hook_that_interferes_fires_once_and_the_gradient_is_right(hook):
    model = Stack()
    model.blocks[1].up.register_forward_hook(hook)
    rewritten, _ = check(model, batches())
    assert getattr(rewritten.blocks[1].up, "fired", 3) == 3


def test_a_hook_that_the_first_forward_registers_gives_the_right_gradient():
    class Lazy(Block):
        is_hooked = False

        def forward(self, x):
            if not self.is_hooked:
                self.is_hooked = True
                self.up.register_forward_hook(lambda module, args, output: output * 2)
            return super().forward(x)

    rewritten, _ = check(Stack(Lazy), batches())
    assert len(rewritten.blocks[0].up._forward_hooks) == 1


# Each is the last operation of its region, which a repetition leaves out if it saves only its inputs.
ACTIVATIONS = [
    name for name in nn.modules.activation.__all__ if name not in ("MultiheadAttention", "Threshold")
]
DROPOUTS = ["Dropout", "Dropout1d", "AlphaDropout", "FeatureAlphaDropout"]


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("name", ACTIVATIONS + DROPOUTS)
def test_a_region_may_end_with_any_activation(name):
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), getattr(nn, name)()), nn.Flatten())
    check(model, [x.view(4, 4, 8) for x in batches()], lambda m: apply(m, Recipe((Region("0"),))))


def test_rrelus_noise_is_right_when_an_earlier_output_starts_the_repetition():
    class Forked(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y.sin(), nn.functional.rrelu(y, training=True)

    model, found = nn.Sequential(Forked(8, 8)), []
    for subject in (model, apply(model, Recipe((Region("0"),)))):
        torch.manual_seed(0)
        outputs = subject(batches(1)[0])
        found.append([torch.autograd.grad(y.sum(), model[0].weight, retain_graph=True) for y in outputs * 2])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_tensor_hook_set_in_forward_is_set_once():
    class Halving(Block):
        def forward(self, x):
            x.register_hook(lambda grad: grad / 2)
            return super().forward(x)

    check(Stack(Halving), batches())


def test_changes_between_forward_and_backward_do_not_reach_the_repetition():
    model = with_layer(lambda: nn.BatchNorm1d(8))
    gradients = []
    for subject in (copy.deepcopy(model), blockwise(model)):
        torch.manual_seed(0)
        loss = subject(batches()[0]).sum() + subject(batches()[1]).sum()
        subject.eval()
        subject.blocks[0].drop.p = 0.9
        subject.blocks[1].up.register_forward_hook(lambda *_: pytest.fail("a hook fired in backward"))
        loss.backward()
        assert not subject.blocks[0].drop.training
        gradients.append([p.grad for p in subject.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


class StartsInPlace(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.9))


def test_a_block_that_overwrites_its_input_is_right_and_saves_from_its_second_call():
    assert saves_memory(*check(Stack(StartsInPlace), batches()))


def test_a_block_that_only_later_overwrites_its_input_raises():
    class Late(Block):
        overwrites = False

        def forward(self, x):
            return super().forward(x.mul_(2) if self.overwrites else x)

    model = blockwise(Stack(Late))
    train(model, batches(1))
    model.blocks[0].overwrites = True
    with pytest.raises(RewriteError, match="overwrites its input"):
        model(batches()[0])
    train(model, batches(1))


class OverwritesLater(Stack):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x += block(x)
        return self.head(x)


def test_an_input_overwritten_after_its_region_raises_without_an_example_and_is_seen_with_one():
    with pytest.raises(RewriteError, match="example input"):
        train(blockwise(OverwritesLater()), batches(1))
    check(OverwritesLater(), batches(), lambda model: blockwise(model, batches()[0]))


def test_a_weight_changed_before_backward_raises():
    model = blockwise(Stack())
    loss = model(batches()[0]).sum()
    with torch.no_grad():
        model.blocks[0].up.bias.add_(1)
    with pytest.raises(RewriteError, match="between forward and backward"):
        loss.backward()


def test_a_saved_tensor_overwritten_inside_the_region_raises_as_it_does_in_eager():
    class Broken(Block):
        def forward(self, x):
            return super().forward(x.tanh().add_(1))

    with pytest.raises(RuntimeError, match="inplace operation"):
        train(blockwise(Stack(Broken)), batches(1))


def test_a_repetition_that_takes_another_course_raises():
    take = iter(range(100, 0, -1)).__next__  # out of a region's sight

    class Shrinking(Block):
        def forward(self, x):
            return super().forward(x) + x.repeat(1, 20)[:, : take()].tanh().mean()

    with pytest.raises(RewriteError, match="did something else"):
        train(blockwise(Stack(Shrinking)), batches(1))


def test_shapes_that_depend_on_values_and_random_numbers_come_back_the_same():
    class Routed(Block):
        def forward(self, x):
            chosen = (x[:, 0] + torch.randn(len(x)) > 0).nonzero()[:, 0]
            return x.index_add(0, chosen, super().forward(x[chosen]))

    check(Stack(Routed), batches())


def test_frozen_layers_and_shared_weights_get_the_same_gradients():
    model = Stack()
    model.embed.requires_grad_(False)
    model.blocks[0].requires_grad_(False)
    model.blocks[2].up.weight = model.blocks[1].up.weight
    rewritten, _ = check(model, batches())
    assert rewritten.blocks[2].up.weight is rewritten.blocks[1].up.weight


class Attention(Block):
    def forward(self, x):
        y = self.up(self.norm(x)).view(1, 1, len(x), -1)
        y = nn.functional.scaled_dot_product_attention(y, y, y)[0, 0]
        return x + self.down(y) + self.down(y * 2)


@pytest.mark.parametrize(
    "context", [lambda: torch.autocast("cpu", dtype=torch.bfloat16), lambda: sdpa_kernel(SDPBackend.MATH)]
)
def test_the_repetition_runs_under_the_settings_of_forward(context):
    model = Stack(Attention)
    gradients = []
    for subject in (copy.deepcopy(model), blockwise(model)):
        with context():
            loss = subject(batches()[0]).float().square().sum()
        loss.backward()
        gradients.append([p.grad for p in subject.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert not torch.is_autocast_enabled("cpu")


def test_a_retained_graph_second_derivatives_and_functional_transforms_work():
    class WithForce(Block):
        def forward(self, x):
            (force,) = torch.autograd.grad(super().forward(x).square().sum(), x, create_graph=True)
            return x + 0.1 * force.tanh()

    check(Stack(WithForce, depth=2), batches())
    model = Stack().eval()
    results = []
    for subject in (copy.deepcopy(model), blockwise(model)):
        x = batches()[0].requires_grad_()
        loss = subject(x).square().sum()
        loss.backward(retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        slope.square().sum().backward()
        functional = torch.func.grad(lambda x, subject=subject: subject(x).sum())(x.detach())
        results.append([functional, *(p.grad for p in subject.parameters())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Checkpointed(Stack):
    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


def test_a_region_holds_and_repeats_no_more_than_torchs_checkpoint():
    x = batches(1, size=512)[0]
    costs = []
    for model in (blockwise(Stack()), Checkpointed()):
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        costs.append((held_bytes(model, x), counter.get_total_flops()))
    assert costs[0] == costs[1]


def test_regions_work_inside_and_around_torchs_checkpoint_and_saved_tensor_hooks():
    check(Checkpointed(), batches())
    check(nn.Sequential(Checkpointed()), batches(), lambda model: apply(model, Recipe((Region("0"),))))
    with torch.autograd.graph.save_on_cpu():
        check(Stack(), batches())


def test_an_inner_regions_input_is_dropped_by_the_outer_one():
    model, x = nn.Sequential(Stack(depth=6), nn.Tanh()), batches(1, size=512)[0]
    inner = [Region(f"0.blocks.{index}") for index in range(6)]
    nested, _ = check(model, batches(), lambda model: apply(model, Recipe((Region("0"), *inner))))
    assert held_bytes(nested, x) < x.nbytes < held_bytes(apply(model, Recipe(inner)), x) / 6


def test_tensors_kept_on_a_block_do_not_chain_up_the_graphs_of_all_steps():
    class Keeping(Block):
        def forward(self, x):
            self.unused = x.exp()
            return super().forward(x)

    model = blockwise(Stack(Keeping))
    storages = []
    model.embed.register_forward_hook(lambda m, a, out: storages.append(weakref.ref(out.untyped_storage())))
    gc.disable()
    try:
        train(model, batches(5))
        assert [storage() is not None for storage in storages] == [False] * 4 + [True]
    finally:
        gc.enable()


def _vmapped(model, x):
    return torch.vmap(model, randomness="different")(torch.stack([x, 2 * x]))


def _with_tangent(model, x):
    with forward_ad.dual_level():
        return torch.stack(forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))))


def _with_other_weights(model, x):
    return torch.func.functional_call(model, {name: 2 * p for name, p in model.named_parameters()}, x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("call", [_vmapped, _with_tangent, _with_other_weights])
def test_backward_may_come_after_a_transform_has_ended(call, budget):
    model, x = Stack(), batches(size=256)[0]
    rewritten = fxmem.transform(model, x, budget=budget, device="cpu") if budget else blockwise(model)
    assert rewritten.recipe.regions
    found = []
    for subject in (rewritten, model):
        torch.manual_seed(0)
        found.append(torch.autograd.grad(call(subject, x).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*found, rtol=0, atol=0)
