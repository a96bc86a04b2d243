"""Fine-tune the pretrained distilgpt2 eagerly and inside `optimize`, and compare the loss curves.

python -m benchmarks.finetune [VARIANT ...]    the loss curves; the text is Python's own help topics
python -m benchmarks.finetune gpt2             true peaks of the gpt2 workload, and its weights after 5 steps
"""

import contextlib
import sys
import time
from pydoc_data.topics import topics

import torch
from tabulate import tabulate

import fxmem
from benchmarks import workloads
from benchmarks.meter import true_peak
from fxmem.rewrite.techniques.chunked_loss.technique import ChunkedLoss

MODEL, STEPS, LENGTH = "distilbert/distilgpt2", 50, 32
# A batch of the run leaves no activations worth dropping, so regions are planned for one of this many rows.
PLANNED_ROWS = 128
EXACT, CASTS = 1e-4, 0.02  # the largest relative difference allowed at any step

VARIANTS = {
    "regions": fxmem.Config(mode="aggressive", use_chunked_loss=False),
    "chunked": fxmem.Config(mode="conservative", use_chunked_loss=True),
    "in-backward": fxmem.Config(mode="conservative", use_optimizer_in_backward=True),
    "all-exact": fxmem.Config(mode="aggressive", use_optimizer_in_backward=True),
    "bf16": fxmem.Config(use_mixed_precision=True, mixed_precision_dtype="bf16"),
}
GPT2_VARIANTS = {
    "eager": None,
    "default": fxmem.Config(),
    "aggressive": fxmem.Config(mode="aggressive"),
    "aggressive, in backward": VARIANTS["all-exact"],
}


def block(model, optimizer, config, **keywords):
    return fxmem.optimize(model, optimizer, config, **keywords) if config else contextlib.nullcontext()


def curve(config, rows):
    """Return each step's loss, and the plan."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = " ".join(topics["specialnames"].split())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"][: STEPS * LENGTH]).view(
        STEPS, 1, LENGTH
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    losses = []
    torch.manual_seed(0)
    sample = dict.fromkeys(("input_ids", "labels"), tokens[0].repeat(rows, 1))
    with block(model, optimizer, config, sample_input=sample) as handle:
        for batch in tokens:
            loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            losses.append(loss.item())
    return torch.tensor(losses, dtype=torch.float64), handle and handle.plan


def compare_curves(names):
    eager, rows, passed = None, [], True
    for name in ("eager", *names):
        start = time.monotonic()
        losses, plan = curve(VARIANTS.get(name), PLANNED_ROWS if name == "regions" else 1)
        eager = losses if eager is None else eager
        worst = float((losses / eager - 1).abs().max())
        passed &= worst <= (CASTS if name == "bf16" else EXACT)
        passed &= name != "regions" or bool(plan.regions)
        applied = (len(plan.regions), "yes" if ChunkedLoss.of(plan.recipe) else "no") if plan else (0, "no")
        means = (f"{float(part.mean()):.4f}" for part in (losses[:10], losses[-10:]))
        rows.append((name, *applied, *means, f"{worst:.1e}"))
        print(*rows[-1], f"({time.monotonic() - start:.0f} s)", file=sys.stderr)
    headers = ("variant", "regions", "chunked", "first 10", "last 10", "largest difference")
    print(tabulate(rows, headers, disable_numparse=True))
    return passed


def run_gpt2(config):
    """Return the true peak, the predicted one, and the weights after five steps."""
    held = {}

    def build():
        case = workloads.build(workloads.gpt2)
        optimizer = torch.optim.AdamW(case.model.parameters())
        handle = stack.enter_context(block(case.model, optimizer, config, sample_input=case.inputs))

        def turn():
            held["output"] = case.evaluate(case.model)
            held["output"].loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        held.update(turn=turn, model=case.model, plan=handle and handle.plan)
        return turn

    with contextlib.ExitStack() as stack:
        peak = true_peak(build)  # two steps
        for _ in range(3):
            held["turn"]()
    return peak, held["plan"], torch.nn.utils.parameters_to_vector(held["model"].parameters()).detach()


def compare_gpt2():
    eager, rows = None, []
    for name, config in GPT2_VARIANTS.items():
        peak, plan, weights = run_gpt2(config)
        eager = weights if eager is None else eager
        gaps = (weights - eager).abs()
        predicted = f"{plan.peak_bytes / workloads.MIB:.1f}" if plan else ""
        rows.append(
            (name, f"{peak / workloads.MIB:.1f}", predicted, f"{gaps.mean():.1e}", f"{gaps.max():.1e}")
        )
        print(*rows[-1], file=sys.stderr)
    headers = ("variant", "true MiB", "predicted MiB", "mean weight difference", "largest")
    print(tabulate(rows, headers, disable_numparse=True))


if __name__ == "__main__":
    chosen = sys.argv[1:]
    if chosen == ["gpt2"]:
        compare_gpt2()
    elif unknown := set(chosen) - set(VARIANTS):
        sys.exit(f"Unknown variant {unknown.pop()!r}. Choose from gpt2, or {', '.join(VARIANTS)}.")
    else:
        sys.exit(
            0 if compare_curves(chosen or VARIANTS) else "A curve is too far from eager's, or had no regions."
        )
