"""What each of two ranks runs under torchrun. `test_ranks.py` launches this once, and reads the verdicts."""

import contextlib
import copy
import faulthandler
import functools
import json
import runpy
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxmem
from fxmem._torch.distributed import messages_so_far
from fxmem.recipes import Recipe, Region
from fxmem.rewrite import apply
from tests.rewrite.checkpoint import test_gradient_cache
from tests.rewrite.engine_models import Model, Steady, gradients, logged, rewritten, saved_bytes, tokens
from tests.rewrite.rewriting import Block
from tests.training import test_accumulation

EXAMPLE = Path(__file__).parents[2] / "examples" / "several_ranks.py"
SECONDS = 240  # for one case, after which a rank prints where it hangs and exits
CASES = {}
CHUNKED = fxmem.Config(use_chunked_loss=True)


def case(function=None, /, **variants):
    """Register a case, or one for each named tuple of arguments."""
    if function is None:
        return functools.partial(case, **variants)
    for name, args in (variants or {"": ()}).items():
        CASES[f"{function.__name__}-{name}".rstrip("-")] = functools.partial(function, *args)
    return function


def ddp(model, **options):
    return DistributedDataParallel(model, **options)


def fsdp(model, *more, **options):
    """Shard the blocks, then `more`, which are names or lists of names, then the root."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    named = [[model.get_submodule(name) for name in names.split()] for names in more]
    for unit in (*dict.fromkeys(model.blocks), *named, model):
        fully_shard(unit, mesh=init_device_mesh("cpu", (2,)), **options)
    return model


def using(engine, *args, **options):
    return lambda model: engine(model, *args, **options)


@contextlib.contextmanager
def no_sync(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def backward(model, batch):
    torch.manual_seed(batch.numel())
    loss, logits = model(batch)
    loss.backward()
    return logits


def batch_of(rank, step, micro):
    """Rank 0 keeps to the example's shape, and rank 1 never has the same one twice."""
    return tokens(4 + rank * (1 + step), 9 + rank * micro)


def assert_trains_as(plain, model, steps=2):
    """Train with two micro-batches a step; `plain` takes the batches of both ranks in one process."""
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, model)]
    for step in range(steps):
        for rank in range(2):
            for micro in range(2):
                backward(plain, batch_of(rank, step, micro))
        for weight in plain.parameters():
            if weight.grad is not None:
                weight.grad /= 2
        with no_sync(model):
            backward(model, batch_of(dist.get_rank(), step, 0))
        logits = backward(model, batch_of(dist.get_rank(), step, 1))
        torch.testing.assert_close(gradients(model), gradients(plain))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return logits


def assert_close_in_bfloat16(expected, found):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name] - value).norm() <= 2 * torch.finfo(torch.bfloat16).eps * value.norm(), name


def with_a_shared_block():
    model = Model()
    model.blocks.append(model.blocks[0])
    return model


def with_frozen(*names):
    model = Model()
    for name in names:
        model.get_submodule(name).requires_grad_(False)
    return model


@case
def the_example_trains_and_its_checkpoint_loads_into_the_plain_model():
    from torch.distributed import checkpoint

    with logged() as warnings, mock.patch.object(dist, "destroy_process_group"):  # the others need the group
        names = runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert not warnings and names["loss"] < 7
    plain = names["Model"]()
    state = plain.state_dict()
    checkpoint.load(state, checkpoint_id="checkpoint", no_dist=True)
    plain.load_state_dict(state)
    trained = {name: value.full_tensor().cpu() for name, value in names["model"].state_dict().items()}
    torch.testing.assert_close(dict(plain.state_dict()), trained, rtol=0, atol=0)


@case(
    ddp=(Model, ddp),
    ddp_tied=(lambda: Model(tied=True), using(ddp, gradient_as_bucket_view=True)),
    ddp_unused=(lambda: Model(unused=True), using(ddp, find_unused_parameters=True)),
    ddp_shared_block=(with_a_shared_block, ddp),
    fsdp=(Model, fsdp),
    fsdp_tied=(lambda: Model(tied=True), using(fsdp, reshard_after_forward=True)),
    fsdp_unused=(lambda: Model(unused=True), fsdp),
    fsdp_shared_block=(with_a_shared_block, fsdp),
    fsdp_head=(Model, using(fsdp, "embed", "head")),
    fsdp_frozen_head=(lambda: with_frozen("head"), using(fsdp, "head")),
    fsdp_head_alone_trains=(lambda: with_frozen("embed", "blocks", "norm"), using(fsdp, "head")),
    fsdp_head_with_norm=(Model, using(fsdp, "norm head")),
    fsdp_tied_group=(lambda: Model(tied=True), using(fsdp, "embed norm head", reshard_after_forward=False)),
)
def regions_and_the_chunked_loss_give_the_plain_gradients(build, engine):
    model = build()
    plain = copy.deepcopy(model)
    with logged() as warnings:
        assert assert_trains_as(plain, engine(rewritten(model))) is None
    assert not warnings


@case(ddp=(ddp,), fsdp=(using(fsdp, "head"),))
def the_saving_is_kept(engine):
    from benchmarks.meter import true_peak

    def peak(rewrite):
        def build():
            model = engine(rewrite(Model()))
            return lambda: backward(model, tokens(16, 64))

        return true_peak(build)

    chunked = functools.partial(rewritten, regions=[])
    peaks = [peak(rewrite) for rewrite in (lambda model: model, chunked, rewritten)]
    logits = 16 * 64 * 200 * 4
    assert peaks[1] < peaks[0] - 2 * logits and peaks[2] < 0.6 * peaks[1], peaks


class Penalized(Model):
    def finish(self, logits, tokens):
        loss, _ = super().finish(logits, tokens)
        if len(tokens) > 4:
            loss = loss + (logits.sort().values if self.sorts else logits).square().mean()
        return loss, None


@case(deferred=(False,), whole=(True,))
def one_rank_alone_may_need_the_logits_of_a_sharded_head(sorts):
    model = Penalized()
    model.sorts = sorts
    plain = copy.deepcopy(model)
    with logged() as warnings:
        assert_trains_as(plain, fsdp(rewritten(model), "head"))
    assert ["`sort`" in text for text in warnings] == [True] * dist.get_rank() * sorts


class ScaledHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.randn(200, 8)), nn.Parameter(torch.randn(200))
        self.scale = nn.Parameter(torch.tensor([0.5, 0.7]))

    def forward(self, x):
        return (x @ self.weight.T + self.shift) * self.scale.square().sum()


@case
def a_sharded_head_may_use_its_other_weights_on_the_logits():
    model = Model()
    model.head = ScaledHead()
    assert assert_trains_as(copy.deepcopy(model), fsdp(rewritten(model), "head")) is None


@case
def a_mixed_precision_policy_gives_the_plain_models_gradients():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = Model()
    models = [fsdp(each, "head", mp_policy=policy) for each in (copy.deepcopy(model), rewritten(model))]
    logits = [backward(each, batch_of(dist.get_rank(), 0, 0)) for each in models]
    assert logits[1] is None
    assert_close_in_bfloat16(*map(gradients, models))


class Stacked(Model):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*self.blocks)

    def forward(self, tokens):
        return self.finish(self.head(self.norm(self.blocks(self.embed(tokens)))), tokens)


@case
def a_region_around_sharded_modules_becomes_one_in_each():
    model = Stacked()
    plain, unchanged = copy.deepcopy(model), fsdp(copy.deepcopy(model))
    model = fsdp(apply(model, Recipe([Region("blocks")] * dist.get_rank())))
    with logged() as warnings:
        assert_trains_as(plain, model)
    assert ["parallel=fxmem.FSDP" in text for text in warnings] == [True] * dist.get_rank()
    assert (saved_bytes(model, tokens(16)) < 0.5 * saved_bytes(unchanged, tokens(16))) == dist.get_rank()


def summed(x):
    dist.all_reduce(x)
    return x.div_(2)


def summed_later(x):
    work = dist.all_reduce(x, async_op=True)
    zeros = torch.zeros_like(x)
    work.wait()
    return zeros.add_(x)


def gathered(x):
    parts = [torch.empty_like(x) for _ in range(2)]
    dist.all_gather(parts, x)
    return parts[0] - parts[1]


def functional(x):
    from torch.distributed import _functional_collectives

    return _functional_collectives.all_reduce(x, "sum", dist.group.WORLD)


class Talking(Block):
    """Like SyncBatchNorm, which does not run on the CPU."""

    def __init__(self, exchange):
        super().__init__()
        self.exchange = exchange

    def forward(self, x):
        return super().forward(x - self.exchange(x.detach().mean((0, 1))))


@case(summed=(summed,), later=(summed_later,), gathered=(gathered,), functional=(functional,))
def ranks_may_differ_in_regions_that_communicate(exchange):
    plain = Model(lambda: Talking(exchange))
    regions = [Region("blocks.0"), Region("blocks.1"), Region("")][: 3 * dist.get_rank()]
    model = apply(copy.deepcopy(plain), Recipe(regions))
    with logged() as warnings:
        for step in range(2):
            for each in (plain, model):
                backward(each, batch_of(dist.get_rank(), step, 0))
            torch.testing.assert_close(gradients(model), gradients(plain), rtol=0, atol=0)
    assert not warnings
    assert (saved_bytes(model, tokens(16)) < 0.5 * saved_bytes(plain, tokens(16))) == dist.get_rank()


@case(summed=(summed,), gathered=(gathered,), functional=(functional,))
def one_rank_may_plan_a_model_that_communicates(exchange):
    before = messages_so_far()
    if dist.get_rank():
        fxmem.plan(Model(lambda: Talking(exchange), 1), tokens(), device="cpu", loss=lambda out: out[0])
    assert messages_so_far() == before


def wrapped(model):
    return fxmem.wrap(model, CHUNKED, budget="min", loss=lambda output: output[0])


@case(ddp=(ddp,), fsdp=(using(fsdp, "embed", "head"),))
def a_wrapped_model_plans_on_each_rank_alone(engine):
    model = Model(depth=2)
    assert assert_trains_as(copy.deepcopy(model), engine(wrapped(model)), steps=1) is None


def split(model, ranks=None, sequence=False):
    """Tensor parallelism, in the blocks and in the head."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as styles

    stream = Shard(1) if sequence else Replicate()
    plan = {
        "embed": styles.RowwiseParallel(input_layouts=Replicate(), output_layouts=stream),
        "blocks.*.up": styles.ColwiseParallel(input_layouts=stream),
        "blocks.*.down": styles.RowwiseParallel(output_layouts=stream),
        "head": styles.ColwiseParallel(input_layouts=stream, output_layouts=Replicate()),
    }
    if sequence:
        plan |= dict.fromkeys(("blocks.*.norm", "norm"), styles.SequenceParallel(use_local_output=True))
    return styles.parallelize_module(model, ranks or init_device_mesh("cpu", (2,)), plan)


@case
def split_layers_give_the_plain_gradients_though_ranks_differ_in_their_regions():
    model = Model()
    plain = split(copy.deepcopy(model))
    model = split(rewritten(model) if dist.get_rank() else apply(model, Recipe([Region("blocks.1")])))
    with logged() as warnings:
        for _ in range(2):
            for each in (plain, model):
                backward(each, tokens(4, 8))
            torch.testing.assert_close(gradients(model), gradients(plain), rtol=0, atol=0)
    assert not warnings


def peak_of_the_worst_rank(step):
    """The profiler misses releases on gloo's threads, so they get time to let go before each wait."""
    from benchmarks.meter import peak_and_remainder

    wait = torch.ops._c10d_functional.wait_tensor

    def wait_later(seconds, tensor):
        dist.barrier()
        time.sleep(seconds)
        return wait(tensor)

    for seconds in (0.002, 0.005, 0.01, 0.02, 0.05, 0.1):
        with mock.patch.object(
            torch.ops._c10d_functional, "wait_tensor", functools.partial(wait_later, seconds)
        ):
            figures = torch.tensor(peak_and_remainder(lambda: step))
        dist.all_reduce(figures, dist.ReduceOp.MAX)
        peak, missed = figures.tolist()
        if not missed:
            return peak
    pytest.fail(f"The profiler missed the release of {missed} bytes.")


@case
def optimize_finds_split_layers_and_keeps_its_budget():
    model, batch = Model(depth=3), tokens(16, 64)
    plain, model = (split(each, sequence=True) for each in (copy.deepcopy(model), model))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def step():
        backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()

    with fxmem.optimize(model, optimizer, budget="min", loss=lambda output: output[0]) as handle:
        for each in (plain, model):
            backward(each, batch)
        torch.testing.assert_close(gradients(model), gradients(plain), rtol=0, atol=0)
        optimizer.step()
        optimizer.zero_grad()
        peak = peak_of_the_worst_rank(step)
    assert 0.97 * handle.plan.peak_bytes < peak <= handle.plan.peak_bytes
    assert handle.plan.peak_bytes < 0.95 * handle.plan.baseline_peak_bytes


@case
def a_list_of_networks_counts_each_ones_buckets_and_averages_its_gradients():
    plain = [nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)) for _ in range(2)]
    batches, plans = torch.randn(2, 16, 8), []
    for engine in (lambda network: network, ddp):
        networks = fxmem.wrap(copy.deepcopy(plain), budget="1MiB", optimizer="sgd")
        first, second = map(engine, networks)
        for _ in range(2):
            first.zero_grad(), second.zero_grad()
            second(first(batches[dist.get_rank()])).square().mean().backward()
        plans.append(fxmem.handle_of(networks).plan)
    plain[1](plain[0](batches)).square().mean().backward()
    torch.testing.assert_close([*map(gradients, networks)], [*map(gradients, plain)])
    buckets = sum(weight.nbytes for network in plain for weight in network.parameters())
    assert plans[1].baseline_peak_bytes - plans[0].baseline_peak_bytes == buckets


@case(transformed=(rewritten,), wrapped=(wrapped,))
def accelerate_trains_with_the_plain_gradients(rewrite):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    model = Model(depth=1, tied=True)
    found = []
    for each in (copy.deepcopy(model), rewrite(model)):
        prepared = accelerator.prepare(each)
        assert isinstance(prepared, DistributedDataParallel)
        for micro in range(2):
            with accelerator.accumulate(prepared):
                torch.manual_seed(micro)
                loss, logits = prepared(batch_of(dist.get_rank(), 0, micro))
                accelerator.backward(loss)
        found.append(gradients(accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)))
    assert logits is None
    assert_close_in_bfloat16(*found)


@case(ddp=(ddp,), fsdp=(using(fsdp, "head"),))
def a_compiled_model_keeps_its_chunked_loss_on_two_ranks(engine):
    model = Model(Steady, depth=1)
    plain, model = engine(copy.deepcopy(model)), engine(rewritten(model))
    torch.compiler.reset()
    batch = batch_of(dist.get_rank(), 0, 1)
    with logged() as warnings:
        assert backward(torch.compile(model, backend="aot_eager"), batch) is None
    backward(plain, batch)
    torch.testing.assert_close(gradients(model), gradients(plain))
    assert not warnings


@case
def accumulation_gives_the_gradient_of_all_ranks_tokens_with_one_reduction():
    test_accumulation.on_one_rank(dist.get_rank())


@case
def cached_gradients_are_reduced_once():
    test_gradient_cache.on_one_rank(dist.get_rank())


def main(folder, names):
    verdicts = {}
    for name in names or CASES:
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        torch.manual_seed(0)
        try:
            CASES[name]()
            verdicts[name] = "passed"
        except pytest.skip.Exception:
            verdicts[name] = "skipped"
        except (Exception, pytest.fail.Exception):
            verdicts[name] = traceback.format_exc()
        Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(verdicts))
        if verdicts[name] not in ("passed", "skipped"):
            sys.exit(verdicts[name])  # the other rank may be waiting for this one
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
