import copy
import dataclasses
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import fx, nn

import fxmem
from benchmarks.parallel_cases import Block, Transformer, token_loss
from fxmem import DDP, FSDP, InputError
from fxmem.analysis import lifetimes
from fxmem.capture.parallel.ddp import buckets_of
from fxmem.graph import Category, Phase, operation

WIDTH = 256
LAYER = 4 * WIDTH * WIDTH  # bytes of one weight
X = torch.ones(2, WIDTH)
TOKENS = torch.zeros(2, 4, dtype=torch.long)
needs_distributed = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


def stack(depth=4):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(depth)))


def analyze(model, parallel, example=X, **step):
    return fxmem.analyze(model, example, parallel=parallel, **{"device": "cpu", **step})


def language(parallel, model=None, **step):
    return analyze(model or Transformer(depth=2), parallel, TOKENS, loss=token_loss, target=TOKENS, **step)


def by_layer(ranks, **options):
    return FSDP(ranks, units=nn.Linear, **options)


def resident(report, category):
    lives = lifetimes(report.graph)
    return sum(life.storage.nbytes for life in lives if life.storage.category is category and not life.born)


def alive_when_backward_starts(report, name):
    phases = [operation(node).phase for node in report.graph.nodes]
    lives = (life for life in lifetimes(report.graph) if life.covers(phases.index(Phase.BACKWARD)))
    return sum(life.storage.nbytes for life in lives if life.storage.name.startswith(name))


def warns(report, text):
    return any(text in warning for warning in report.warnings)


def test_buckets_add_one_copy_of_the_gradients_and_views_take_it_back():
    plain = analyze(stack(), None)
    assert analyze(stack(), DDP(8)).peak_bytes == plain.peak_bytes + 4 * LAYER
    assert analyze(stack(), DDP(8, gradient_as_bucket_view=True)).breakdown == plain.breakdown


def test_frozen_weights_have_no_bucket():
    model = stack()
    model[0].requires_grad_(False)
    assert resident(analyze(model, DDP(2)), Category.GRADIENTS) == 3 * LAYER


@needs_distributed
def test_buckets_are_those_that_torch_assigns():
    draw = random.Random(0)
    for _ in range(50):
        dtypes = [draw.choice([torch.float32, torch.bfloat16]) for _ in range(draw.randint(1, 20))]
        tensors = [torch.empty(draw.randint(1, 100), dtype=dtype) for dtype in dtypes]
        limits = [draw.randint(1, 200), draw.randint(1, 600)]
        places = {tensor: index for index, tensor in enumerate(tensors)}
        ours = [[places[tensor] for tensor in bucket] for bucket in buckets_of(tensors, *limits)]
        assert ours == dist._compute_bucket_assignment_by_size(tensors, limits)[0]


def test_unused_parameters_are_named_and_finding_them_copies_the_output():
    model = stack(1)
    model.register_parameter("idle", nn.Parameter(torch.ones(3)))
    example = torch.ones(4096, WIDTH)
    usual, finding = (
        analyze(model, DDP(2, find_unused_parameters=on), example, loss=torch.sum) for on in (False, True)
    )
    assert warns(usual, "idle first") and not warns(finding, "idle")
    assert finding.peak_activation_bytes - usual.peak_activation_bytes == example.nbytes


@pytest.mark.parametrize(("ranks", "rows"), [(1, 256), (3, 86), (64, 4), (4096, 1)])
def test_the_first_rank_holds_padded_shards_of_weights_and_state(ranks, rows):
    report = analyze(stack(), by_layer(ranks))
    shards = 4 * rows * WIDTH * 4
    assert resident(report, Category.PARAMETERS) == shards
    assert resident(report, Category.OPTIMIZER) == 2 * shards + 4 * 4  # and a counter each
    assert sum(report.breakdown.values()) == report.peak_bytes


@pytest.mark.parametrize(
    ("reshard", "gathered", "larger"), [(None, 0, 0), (True, 0, 0), (False, 4, 0), (1, 4, 0), (2, 0, 2)]
)
def test_what_is_held_after_forward_follows_reshard_after_forward(reshard, gathered, larger):
    report = analyze(stack(), by_layer(8, reshard_after_forward=reshard))
    assert alive_when_backward_starts(report, "gathered") == gathered * LAYER
    assert alive_when_backward_starts(report, "larger shard") == larger * LAYER


def test_the_graph_does_not_grow_with_the_ranks_and_runs_on_its_meta_tensors():
    few, many = (language(FSDP(ranks), optimizer="sgd").graph for ranks in (2, 2**10))
    assert [n.target for n in few.nodes if n.op != "placeholder"] == [
        n.target for n in many.nodes if n.op != "placeholder"
    ]
    few.lint()
    for node in few.nodes:
        if node.op == "call_function" and "attention" not in node.name:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
            result = node.target(*args, **kwargs)
            assert not isinstance(result, torch.Tensor) or result.shape == node.meta["val"].shape


def test_products_read_weights_only_while_they_are_gathered():
    graph = analyze(stack(), by_layer(4)).graph
    lives = {life.storage: life for life in lifetimes(graph)}
    reads = [
        (index, storage)
        for index, node in enumerate(graph.nodes)
        if node.target is torch.ops.aten.mm.default
        for storage in operation(node).reads
        if storage.category is Category.PARAMETERS
    ]
    assert len(reads) == 4 + 3
    assert all(storage.nbytes == LAYER and lives[storage].covers(index) for index, storage in reads)


@pytest.mark.slow
def test_units_are_the_blocks_or_what_is_named():
    default = language(FSDP(2))
    assert warns(default, "2 x Block and the root")
    for units in (Block, "Block", "blocks.*", ["blocks.0", "blocks.1"]):
        assert language(FSDP(2, units=units)).peak_bytes == default.peak_bytes
    assert warns(language(FSDP(2, units=[["blocks.0", "blocks.1"]])), "1 x Block+Block and the root")


def test_blocks_that_share_a_weight_stay_in_the_root():
    model = Transformer(depth=3)
    model.blocks[1].up.weight = model.blocks[0].up.weight
    assert warns(language(FSDP(2), model), "1 x Block and the root")


@pytest.mark.parametrize(
    ("units", "text"),
    [("Blok", "Did you mean 'Block'"), ("blocks", "never called"), ("head", "embedding.weight is shared")],
)
def test_units_that_cannot_work_are_refused(units, text):
    with pytest.raises(InputError, match=text):
        language(FSDP(2, units=units))


def test_what_fully_shard_refuses_is_said():
    model = stack(2)
    model.register_parameter("scale", nn.Parameter(torch.tensor(1.0)))
    assert warns(analyze(model, FSDP(2)), "scale is a scalar")
    model[1].half()
    with pytest.raises(InputError, match="one dtype"):
        analyze(model, FSDP(2))


def test_a_used_optimizer_is_sharded_and_all_stays_as_it_was():
    model = stack()
    optimizer = torch.optim.AdamW(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    before, parameters = copy.deepcopy(optimizer.state_dict()["state"]), list(model.parameters())
    assert analyze(model, by_layer(4), optimizer=optimizer).breakdown == analyze(model, by_layer(4)).breakdown
    analyze(model, DDP(2, find_unused_parameters=True), optimizer=optimizer)
    torch.testing.assert_close(optimizer.state_dict()["state"], before)
    assert all(
        a is b and a.shape == (WIDTH, WIDTH) for a, b in zip(model.parameters(), parameters, strict=True)
    )
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_step_of_ones_own_can_skip_the_reduction():
    def step(model, x, optimizer):
        for left in (2, 1, 0):
            model.set_requires_gradient_sync(not left)
            model(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    model = stack(8)
    own = analyze(model, by_layer(8), step=step).peak_bytes
    built_in = analyze(model, by_layer(8, no_sync=True), accumulation=3, keep_output=False).peak_bytes
    synced = analyze(model, by_layer(8), accumulation=3)
    assert own == pytest.approx(built_in, abs=64) and own > synced.peak_bytes + 4 * LAYER
    assert warns(synced, "no_sync=True") and not hasattr(model, "set_requires_gradient_sync")


def test_recurrent_layers_and_inference_run_on_gathered_weights():
    for device in ("cpu", "T4"):
        report = analyze(nn.GRU(WIDTH, WIDTH, bias=False), FSDP(4), device=device)
        assert alive_when_backward_starts(report, "gathered") == 6 * LAYER
    assert analyze(stack(8), by_layer(8), training=False).peak_bytes < 5 * LAYER


def test_nccl_counts_on_the_device_and_can_decide_what_fits():
    card = fxmem.Card(name="small", memory_bytes=1540 * 2**20, capability=(8, 0))
    alone, rank = (analyze(stack(), parallel, device=card) for parallel in (None, DDP(2)))
    assert rank.device_bytes - rank.reserved_bytes == card.context_bytes + 2**30
    assert alone.fits and not rank.fits and warns(rank, "NCCL")
    with pytest.raises(InputError, match="NCCL"):
        analyze(stack(), DDP(2), device=dataclasses.replace(card, memory_bytes=2**30))


def test_activations_cannot_reuse_the_blocks_of_sharded_gradients():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(16)))
    report = analyze(model, by_layer(2), torch.empty(2**14, 4096, device="meta"), device="H100")
    shards = 16 * 4096 * 4096 * 4 // 2
    assert report.breakdown["gradients"] < shards / 2
    assert report.reserved_bytes > report.peak_bytes - report.breakdown["gradients"] + shards


@pytest.mark.slow
def test_a_plan_keeps_its_regions_inside_the_units():
    model, tokens = Transformer(depth=3, vocabulary=8), torch.zeros(4, 128, dtype=torch.long)
    step = {"loss": token_loss, "target": tokens, "device": "cpu", "parallel": FSDP(4)}
    lean = fxmem.transform(model, tokens, budget="min", **step)
    assert lean.plan.peak_bytes == fxmem.analyze(lean, tokens, **step).peak_bytes
    assert lean.plan.peak_bytes < 0.5 * lean.plan.baseline_peak_bytes
    assert all(region.module.startswith("blocks.") for region in lean.plan.regions)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: DDP(0), "world_size"),
        (lambda: FSDP(True), "world_size"),
        (lambda: DDP(2, bucket_cap_mb="25"), "bucket_cap_mb"),
        (lambda: DDP(2, gradient_as_bucket_view=1), "True or False"),
        (lambda: FSDP(8, reshard_after_forward=3), "divisor"),
        (lambda: FSDP(2, mp_policy=torch.bfloat16), "MixedPrecisionPolicy"),
        (lambda: FSDP(2, units=stack()), "not a Sequential"),
        (lambda: analyze(stack(), 8), r"fxmem\.DDP"),
        (lambda: analyze(nn.ReLU(), DDP(2), training=False), "has parameters"),
        (lambda: analyze(stack(), DDP(2, no_sync=True), step=F.relu), "model.no_sync"),
        (lambda: fxmem.measure(stack(), X, parallel=DDP(2)), "one process"),
    ],
)
def test_bad_input_names_its_cause(call, text):
    with pytest.raises(InputError, match=text):
        call()


@pytest.mark.cuda
@pytest.mark.parametrize("parallel", [DDP(4), FSDP(4)], ids=["DDP", "FSDP"])
def test_a_model_on_a_gpu_is_predicted_like_one_on_the_host(parallel):
    model, tokens = Transformer(depth=2), TOKENS.cuda()
    expected = language(parallel, model, device="cuda")
    found = fxmem.analyze(model.cuda(), tokens, parallel=parallel, loss=token_loss, target=tokens)
    assert (found.breakdown, found.warnings) == (expected.breakdown, expected.warnings)
