import dataclasses
import functools
import json
import random
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

if not dist.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import parallel as styles

import fxmem
from benchmarks.parallel_cases import MEASURED, PLAN, RUNS, Transformer, llama, token_loss
from fxmem import InputError, Mesh
from fxmem.analysis.roofline import costs
from fxmem.capture.parallel import why_impossible
from fxmem.capture.parallel.pipeline import stage_blocks
from fxmem.graph import operation

TOKENS = torch.zeros(4, 16, dtype=torch.long)
STEP = {"loss": token_loss, "target": TOKENS}
BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)


def small(depth=2, vocabulary=304):
    return Transformer(depth=depth, vocabulary=vocabulary, tied=False)


def analyze(mesh, model=None, **step):
    return fxmem.analyze(model or small(), TOKENS, parallel=mesh, **{"device": "H100", **STEP, **step})


def collectives(report):
    return [found for node in report.graph.nodes if (found := operation(node).collective)]


# The runs whose peaks no convolution or bf16 kernel makes depend on the CPU. The benchmark has every rank.
@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("DDP", 0),
        ("DDP, bucket views, no_sync", 0),
        ("FSDP", 0),
        ("FSDP, resharded to 2", 3),
        ("FSDP1", 0),
        ("hybrid sharding", 0),
        ("tensor", 3),
        ("tensor, sequence and loss", 0),
        ("shard x tensor", 0),
        ("1F1B", 0),
        ("1F1B", 1),
        ("GPipe", 3),
        ("pipeline x shard", 2),
        ("Llama, tensor", 0),
        ("Qwen3-MoE, shard and expert", 0),
    ],
)
@pytest.mark.slow(after=8)
def test_the_predicted_peak_is_that_of_a_real_rank(name, rank):
    measured = json.loads(MEASURED.read_text())
    if measured["torch"].split(".")[:2] != torch.__version__.split(".")[:2]:
        pytest.skip("the ranks were measured with another torch")
    if name.startswith(("Llama", "Qwen")):
        pytest.importorskip("transformers")
    assert RUNS[name].predicted_peak(rank) == pytest.approx(measured["peaks"][name][rank], rel=0.02)


def test_the_headline_is_the_worst_stage_and_the_report_has_each_kind(tmp_path):
    model, mesh = small(4, 8000), Mesh(pipeline=4)
    report = analyze(mesh, model, optimizer="sgd")
    assert [(each["rank"], each["role"]) for each in report.ranks] == [(n, f"stage {n}") for n in (0, 1, 3)]
    assert report.peak_bytes == report.ranks[-1]["peak_bytes"] > report.ranks[0]["peak_bytes"]
    assert report.breakdown["parameters"] == sum(
        p.nbytes for p in (*model.blocks[3].parameters(), model.head.weight)
    )
    assert "the worst of 4 Mesh ranks" in str(report) and "stage 1" in str(report)
    report.save(tmp_path / "report.json")
    assert fxmem.Report.load(tmp_path / "report.json").ranks == report.ranks
    assert len(model.blocks) == 4 and all(p.requires_grad for p in model.parameters())


def test_a_pipeline_takes_a_transformed_model_but_no_budget():
    model, mesh = small(), Mesh(pipeline=2, schedule="gpipe", micro_batches=4, rank=0)
    lean, plain = (analyze(mesh, each, optimizer=None) for each in (fxmem.transform(model), model))
    assert lean.peak_activation_bytes < 0.6 * plain.peak_activation_bytes
    with pytest.raises(InputError, match="no budget for a pipeline"):
        fxmem.plan(model, TOKENS, budget="min", parallel=mesh, device="H100", **STEP)


def test_uneven_shards_give_a_second_kind_of_rank():
    model, x = nn.Linear(4096, 5, bias=False), torch.ones(1, 4096)
    first, last = fxmem.analyze(model, x, parallel=fxmem.FSDP(4), device="cpu").ranks
    assert (first["rank"], last["rank"]) == (0, 3)
    assert first["peak_bytes"] - last["peak_bytes"] == 2 * 2 * 4096 * 4  # two rows of AdamW's two states
    assert fxmem.analyze(model, x, parallel=fxmem.FSDP(5), device="cpu").ranks == []


def test_stages_share_out_the_blocks_in_order():
    draw, model = random.Random(0), Transformer(width=4, depth=13)
    for stages in draw.sample(range(1, 14), 6):
        shares = stage_blocks(model, stages)
        assert [path for share in shares for path in share] == [f"blocks.{n}" for n in range(13)]
        assert len(shares) == stages and len(shares[0]) - len(shares[-1]) in (0, 1)


def test_collectives_have_their_bytes_and_group():
    mesh = Mesh(replicate=2, shard=4, tensor=2, tp_plan=PLAN, mp_policy=BF16)
    found = collectives(analyze(mesh, optimizer="sgd"))
    assert {(each.kind, each.group, each.ranks, each.stride) for each in found} == {
        ("all_gather", "shard", 4, 2),
        ("reduce_scatter", "shard", 4, 2),
        ("all_reduce", "replicate", 2, 8),
        ("all_reduce", "tensor", 2, 1),
        ("all_gather", "tensor", 2, 1),
    }
    hidden = TOKENS.numel() * 64 * 2
    assert {each.nbytes for each in found if (each.kind, each.group) == ("all_reduce", "tensor")} == {hidden}


def test_split_weights_take_part_in_autocast_and_stay_tied():
    model = Transformer(depth=2, vocabulary=304)
    report = analyze(Mesh(tensor=2, tp_plan=PLAN), model, autocast="bfloat16")
    products = [
        node.meta["val"].dtype for node in report.graph.nodes if node.name.startswith(("mm", "addmm"))
    ]
    assert set(products) == {torch.bfloat16}
    whole = sum(
        p.nbytes
        for name, p in model.named_parameters()
        if name.endswith(("out.bias", "down.bias")) or "norms" in name
    )
    assert report.breakdown["parameters"] == (sum(p.nbytes for p in model.parameters()) + whole) // 2


def test_context_parallelism_splits_the_sequence_and_gathers_keys():
    one, split = (
        analyze(Mesh(shard=s, context=c, mp_policy=BF16), optimizer="sgd") for s, c in ((4, 1), (2, 2))
    )
    assert 0.45 < split.peak_activation_bytes / one.peak_activation_bytes < 0.65
    assert ("all_gather", "context") in {(each.kind, each.group) for each in collectives(split)}
    attention = nn.functional.scaled_dot_product_attention
    with pytest.raises(InputError, match="calls none"):
        fxmem.analyze(nn.Linear(4, 4), torch.ones(2, 8, 4), parallel=Mesh(context=2), device="H100")
    assert nn.functional.scaled_dot_product_attention is attention


def test_cpu_offload_keeps_shards_and_state_on_the_host():
    model = small()
    report = analyze(Mesh(shard=2, cpu_offload=True), model)
    assert report.breakdown["optimizer"] == 0
    assert report.host_bytes >= 4 * sum(p.nbytes for p in model.parameters()) // 2


def test_lora_layers_are_split_with_their_base():
    peft = pytest.importorskip("peft")
    case = llama()
    model = peft.get_peft_model(case.model, peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"]))
    report = fxmem.analyze(model, case.inputs, parallel=Mesh(tensor=2), device="H100", optimizer="sgd")
    assert report.breakdown["parameters"] < 0.52 * sum(p.nbytes for p in model.parameters())
    assert "the 4 attention heads of base_model.model.model.layers.0" in why_impossible(model, Mesh(tensor=8))


@pytest.mark.parametrize("storage", [torch.uint8, torch.float32])
def test_accelerate_and_fsdp1_shard_4_bit_weights_only_as_floats(storage, tmp_path):
    pytest.importorskip("yaml")
    (file := tmp_path / "a.yaml").write_text(
        "num_processes: 8\ndistributed_type: FSDP\nfsdp_config: {fsdp_version: 2}"
    )
    layer = functools.partial(pytest.importorskip("bitsandbytes").nn.Linear4bit, quant_storage=storage)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 512), *(nn.Sequential(layer(512, 512, False)) for _ in range(2)))

    def held(parallel):
        report = fxmem.analyze(model, torch.ones(2, 4), parallel=parallel, device="H100", optimizer="sgd")
        return report.to_dict()["between_steps_bytes"]

    alone, packed = held(None), 512 * 512
    if storage is torch.uint8:
        assert alone - held(file) < packed / 8
        with pytest.raises(InputError, match="bnb_4bit_quant_storage"):
            held(fxmem.FSDP1(8))
    else:
        for parallel in (file, fxmem.FSDP1(8)):
            assert alone - held(parallel) > packed * 3 / 4


def test_a_pipelines_time_has_its_bubble_and_every_accumulated_batch():
    model, mesh = small(), Mesh(pipeline=2, schedule="gpipe", rank=0)
    once, often = (analyze(mesh, model, optimizer=None, accumulation=count) for count in (1, 8))
    busy = sum(each.seconds for each in costs(once.graph, once._timeline.card))
    assert 1.4 * busy < once.step_seconds <= 1.5 * busy  # what follows the schedule has no bubble
    assert often.step_seconds == pytest.approx(8 * once.step_seconds, rel=0.1)


class Odd(nn.Sequential):
    def forward(self, x, carried=None):
        return super().forward(x).repeat(self.rows, 1), x.sin()


@pytest.mark.parametrize(
    ("fault", "text"),
    [("indexed", "not index them"), ("carried", "hands on more"), ("grown", "unlike those up to 1")],
)
def test_blocks_that_no_pipeline_could_cut_are_refused(fault, text):
    class Stack(nn.Sequential):
        def forward(self, x, carried=None):
            for block in [self[i] for i in range(4)] if fault == "indexed" else self:
                x, carried = block(x, carried if fault == "carried" else None)
            return x

    model = Stack(*(Odd(nn.Linear(4, 4), nn.ReLU()) for _ in range(4)))
    for index, block in enumerate(model):
        block.rows = 1 + (fault == "grown" and index == 1)
    with pytest.raises(InputError, match=text):
        fxmem.analyze(model, torch.ones(2, 4), parallel=Mesh(pipeline=2), device="H100")


@pytest.fixture
def job():
    """A job of four ranks in this process, of which this is the second."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "excepthook", sys.excepthook)  # init_process_group replaces it
        dist.init_process_group("fake", rank=1, world_size=4, store=FakeStore())
        yield init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        dist.destroy_process_group()


def test_a_live_model_is_analysed_as_it_is_and_its_job_is_left_alone(job):
    def split(model, mesh):
        plan = {"blocks.*.up": styles.ColwiseParallel(), "blocks.*.down": styles.RowwiseParallel()}
        styles.parallelize_module(model, mesh, plan)

    model, groups = small(), dist.get_pg_count()
    expected = analyze(Mesh(shard=2, tensor=2, parallelize=split), model)
    split(model, job["tp"])
    for module in (*model.blocks, model):
        fully_shard(module, mesh=job["dp"])
    weights = list(model.parameters())
    assert analyze(None, model).breakdown == expected.breakdown
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    assert (dist.get_rank(), dist.get_world_size(), dist.get_pg_count()) == (1, 4, groups)
    token_loss(model(TOKENS), TOKENS).backward()
    assert model.blocks[0].up.weight.grad.device_mesh.mesh_dim_names == ("dp", "tp")


def test_parameters_that_fully_shard_ignores_stay_whole(job):
    model = small()
    expected = analyze(Mesh(shard=2, ignored_params="blocks.*"), model).breakdown
    assert expected["optimizer"] > 2 * sum(p.nbytes for p in model.blocks.parameters())
    with pytest.raises(InputError, match="no such parameter"):
        analyze(Mesh(shard=2, ignored_params="block.*"), model)
    fully_shard(model, mesh=job["dp"], ignored_params=set(model.blocks.parameters()))
    assert analyze(None, model).breakdown == expected


@pytest.mark.parametrize(
    ("mesh", "text"),
    [
        (Mesh(pipeline=4), "pipeline=4 needs a block for each stage, and the model has 2"),
        (Mesh(pipeline=2, micro_batches=3), "batch of 4 cannot be cut into the pipeline's 3"),
        (Mesh(tensor=2), "needs tp_plan= or parallelize="),
        (Mesh(tensor=3, tp_plan=PLAN), "tensor=3 does not divide the 64 input features of blocks.0.out"),
        (Mesh(tensor=2, tp_plan={"blocks.*.upp": "colwise"}), "no such module"),
        (Mesh(tensor=2, tp_plan={"head": "columnwise"}), "the style 'columnwise'"),
        (Mesh(tensor=2, tp_plan={"blocks.0": "colwise"}), "blocks.0 is neither"),
        (Mesh(tensor=2, tp_plan={"blocks.*.up": "colwise"}, loss_parallel=True), "needs a head"),
        (Mesh(context=3), "sequence length that 6 divides, not 16"),
        (Mesh(shard=2, expert=2), "with experts"),
    ],
)
def test_an_impossible_layout_gets_one_line(mesh, text):
    assert text in why_impossible(small(), mesh, TOKENS)
    with pytest.raises(InputError, match=text) as error:
        analyze(mesh)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"tensor": 0}, "whole number"),
        ({"shard": 2, "expert": 4}, "must divide"),
        ({"pipeline": 4, "micro_batches": 2}, "1F1B needs"),
        ({"schedule": "zero bubble"}, "'1f1b' or 'gpipe'"),
        ({"shard": 2, "rank": 2}, "from 0 to 1"),
        ({"tp_plan": "auto"}, "must map"),
    ],
)
def test_a_mesh_refuses_what_no_model_could_use(options, text):
    with pytest.raises(InputError, match=text):
        dataclasses.replace(Mesh(), **options)


def test_an_exchange_is_named_alike_after_a_capture_of_another_mesh():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
    batch = {"input_ids": TOKENS, "labels": TOKENS}
    for other in ("shard", "pipeline"):
        report = fxmem.analyze(model, batch, parallel=Mesh(tensor=2, **{other: 2}))
        assert {each.group for each in collectives(report)} == {"tensor", other}
