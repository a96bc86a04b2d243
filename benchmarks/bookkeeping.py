"""What a wrapped model spends in each call on asking whether its plan still holds, against a vit step.

python -m benchmarks.bookkeeping
"""

import sys
import time

import fxmem
from benchmarks import workloads
from fxmem.training.model_patch import patch_of

STEPS, CALLS, ALLOWED = 2, 2000, 0.01


def seconds_each(function, count):
    function()
    start = time.process_time()
    for _ in range(count):
        function()
    return (time.process_time() - start) / count


def main():
    case = workloads.build(workloads.vit)
    step = seconds_each(case.loop(), STEPS)
    print(f"eager step: {step:.2f} s")
    shares = []
    for budget in (None, "60%"):
        model = fxmem.wrap(case.model, sample_input=case.inputs, budget=budget, **case.step)
        case.loop()()  # the first step shows the loop
        # All of a call but the planned forward, whose cost is the plan's own.
        patch_of(model).fronts["forward"].run = lambda *_: None
        call = seconds_each(lambda model=model: model(case.inputs), CALLS)
        shares.append(call / step)
        print(f"budget={budget}: {call * 1e6:.0f} us for each call, {shares[-1]:.4%} of the step")
        fxmem.detach(model)
    return max(shares) < ALLOWED


if __name__ == "__main__":
    sys.exit(0 if main() else f"The bookkeeping is not under {ALLOWED:.0%} of a step.")
