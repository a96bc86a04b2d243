"""Hold plans to a GPU: their peak, their pinned memory and their step time, and the speed of offloading.

python -m benchmarks.gpu.plans [WORKLOAD ...]

It exits with 1 if a peak is above its plan's upper bound, or more is pinned than planned.
"""

import argparse
import statistics
import sys
import time
import traceback

import torch

import fxmem
from benchmarks import workloads
from benchmarks.meter import pinned_during, true_peak
from benchmarks.workloads import MIB
from fxmem.devices.catalogue import resolve_device
from fxmem.rewrite.techniques.pinned_pages import SMALL_COPIES_BYTES, HostCopy, Pages

OFFLOADING = fxmem.Config(mode="conservative", use_offloading=True)
PLANS = {
    "offloading": {"budget": "min", "config": OFFLOADING},
    "75%": {"budget": "75%"},
    "lowest": {"budget": "min"},
}


def llama():
    model = workloads.llama_model(1024, 2816, 6, 16, 4, 8000, use_cache=False)
    case = workloads.language_model(model, 8, 1024)
    case.autocast = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else None
    return case


def resnet50():
    import torchvision

    return workloads.classifier(torchvision.models.resnet50(), 64)


# The first two keep a large GPU busy. In the others the host sets the pace, and a region's own cost shows.
WORKLOADS = {"llama": llama, "resnet50": resnet50, "vit": workloads.vit, "unet": workloads.unet}


def seconds_of(turn, steps):
    """Return the median of three rounds. Within one nothing waits for the device, as in a real loop."""
    rounds = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            turn()
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / steps)
    return statistics.median(rounds)


def measured(make, plan, steps):
    """Return the peak, the seconds of a step, and the pinned bytes."""
    turns = []

    def start():
        case = workloads.build(make).to("cuda")
        turns.append(case.loop(case.model if plan is None else fxmem.transform(case.model, plan=plan)))
        return turns[0]

    figures, pinned = pinned_during(lambda: (true_peak(start, "cuda"), seconds_of(turns.pop(), steps)))
    return *figures, pinned


def rows(make, steps):
    """Yield a line for each plan, and whether the run kept to that plan."""
    peak, plain, _ = measured(make, None, steps)
    yield f"eager: {peak / MIB:.1f} MiB, {plain * 1000:.1f} ms", True
    case = workloads.build(make)
    for name, keywords in PLANS.items():
        try:
            plan = fxmem.plan(case.model, case.inputs, device="cuda", progress=False, **keywords, **case.step)
        except fxmem.BudgetError:
            yield f"{name}: no plan", True
            continue
        peak, seconds, pinned = measured(make, plan, steps)
        line = (
            f"{name}: {peak / MIB:.1f} MiB ({plan.peak_bytes / MIB:.1f}), {seconds / plain - 1:+.1%} time "
            f"({plan.slowdown:+.1%}), {pinned / MIB:.0f} MiB pinned ({plan.host_bytes / MIB:.0f})"
        )
        yield line, peak <= plan.upper_bound_bytes and pinned <= (plan.host_bytes or SMALL_COPIES_BYTES)


def link_line(steps):
    flat = torch.zeros(256 * MIB, dtype=torch.uint8, device="cuda")
    whole = torch.empty_like(flat, device="cpu", pin_memory=True)
    paged = seconds_of(lambda: HostCopy(flat, Pages()).fetch(), steps)
    direct = seconds_of(lambda: flat.copy_(whole.copy_(flat, non_blocking=True), non_blocking=True), steps)
    rates = [2 * flat.nbytes / seconds / 1e9 for seconds in (paged, direct)]
    assumed = resolve_device("cuda").link_bandwidth / 1e9
    return f"link: {rates[0]:.1f} GB/s in pages, {rates[1]:.1f} in one block ({assumed:.1f})"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="in each timed round")
    arguments = parser.parse_args()
    if not set(arguments.names) <= set(WORKLOADS) or arguments.steps < 1:
        parser.error(f"the workloads are {', '.join(WORKLOADS)}, and --steps is 1 or more")
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; predictions in brackets")
    print(link_line(arguments.steps), flush=True)
    status = 0
    for name in arguments.names or WORKLOADS:
        try:
            for line, is_kept in rows(WORKLOADS[name], arguments.steps):
                print(f"{name}, {line}{'' if is_kept else '  FAILED'}", flush=True)
                status |= not is_kept
        except Exception:
            traceback.print_exc()
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
