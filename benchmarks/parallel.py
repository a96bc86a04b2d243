"""The tables of docs/reference/parallel.md. Run `python -m benchmarks.parallel [TABLE ...]`.

It prints Markdown, and exits with 1 if a figure misses its limit. `measure` launches four real ranks and
rewrites the peaks that `accuracy` and the tests compare with.
"""

import json
import time

import torch
import torch.nn.functional as F
from torch.distributed.fsdp import MixedPrecisionPolicy

import fxmem
from benchmarks.parallel_cases import MEASURED, RUNS, Run, cnn, llama, transformer
from benchmarks.tables import run_tables
from benchmarks.workloads import MIB, llama_model
from fxmem import DDP, FSDP, Mesh

GIB = 1024 * MIB
MIXED = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def _runs():
    return RUNS | {
        "DDP, transformed CNN": Run(cnn, DDP(4)).planned("min"),
        "FSDP, transformed": Run(transformer, FSDP(4)).planned("min"),
    }


def measure():
    from benchmarks.ranks import true_peaks

    lines = (f"  {json.dumps(name)}: {peaks}" for name, peaks in true_peaks(_runs()).items())
    MEASURED.write_text(f'{{"torch": "{torch.__version__}", "peaks": {{\n' + ",\n".join(lines) + "\n}}\n")
    return []


def accuracy():
    peaks, missed = json.loads(MEASURED.read_text())["peaks"], []
    print("| Run | True peak of each rank (KiB) | Error of each |\n|---|---|---|")
    for name, run in _runs().items():
        errors = [run.predicted_peak(rank) / true - 1 for rank, true in enumerate(peaks[name])]
        sizes = ", ".join(str(true // 1024) for true in peaks[name])
        print(f"| {name} | {sizes} | {', '.join(f'{error:+.2%}' for error in errors)} |", flush=True)
        missed += [name] * (max(map(abs, errors)) > 0.02)
    return missed


def qwen3_32b(shard, tensor, batch):
    """The step of torchtitan's pull request 1690: its loop, on transformers' model of that shape."""
    import transformers

    sizes = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "head_dim": 128}
    config = transformers.Qwen3Config(**sizes, num_attention_heads=64, num_key_value_heads=8, use_cache=False)
    model = fxmem.build_model(config, dtype="float32")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    tokens = torch.zeros(batch, 4096, dtype=torch.long)

    def step(model, tokens, optimizer):
        logits = model(tokens).logits
        loss = F.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    mesh = Mesh(
        shard=shard, tensor=tensor, sequence_parallel=True, loss_parallel=True, mp_policy=MIXED,
        units=["model.embed_tokens", "model.layers.*", ["model.norm", "lm_head"]],
    )  # fmt: skip
    fused = lambda parameters: torch.optim.AdamW(parameters, fused=True)  # noqa: E731
    return fxmem.analyze(model, tokens, step=step, optimizer=fused, device="H200", parallel=mesh)


def titan():
    print("| Layout | Batch | Published (GiB) | Peak | Reserved | Error |\n|---|--:|--:|--:|--:|--:|")
    missed = []
    for shard, tensor, batch, published in ((4, 8, 16, 43.45), (8, 4, 16, 70.20)):
        report, name = qwen3_32b(shard, tensor, batch), f"shard={shard}, tensor={tensor}"
        peak, reserved = report.peak_bytes / GIB, report.reserved_bytes / GIB
        error = reserved / published - 1
        print(f"| {name} | {batch} | {published} | {peak:.2f} | {reserved:.2f} | {error:+.1%} |", flush=True)
        missed += [name] * (abs(error) > 0.1)
    return missed


def speed():
    """Llama 3.1 405B's shape, with 8,192 tokens for each data-parallel rank or micro-batch."""
    with torch.device("meta"):
        model, small = llama_model(16384, 53248, 126, 128, 8, 128256, use_cache=False), llama()
    split = {"sequence_parallel": True, "loss_parallel": True, "mp_policy": MIXED}
    fxmem.analyze(small.model, small.inputs, device="H100", parallel=Mesh(shard=2, tensor=2))  # imports
    print("| Layout | Peak (GiB) | CPU seconds | Against one GPU |\n|---|--:|--:|--:|")
    times = []
    for mesh in (None, Mesh(shard=1024, mp_policy=MIXED), Mesh(shard=128, tensor=8, **split)):
        tokens, start = torch.zeros(1, 8192, dtype=torch.long), time.process_time()
        step = {"device": "H100", "parallel": mesh, "autocast": None if mesh else "bfloat16"}
        peak = fxmem.analyze(model, {"input_ids": tokens, "labels": tokens}, **step).peak_bytes
        times.append(time.process_time() - start)
        name = f"shard={mesh.shard}, tensor={mesh.tensor}" if mesh else "one GPU"
        print(f"| {name} | {peak / GIB:.1f} | {times[-1]:.1f} | {times[-1] / times[0]:.2f} |", flush=True)
    return ["405B"] * (max(times) > 2 * times[0])


if __name__ == "__main__":
    run_tables(__doc__, measure, accuracy, titan, speed)
