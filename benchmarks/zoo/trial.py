"""One model's trial: the predicted peak against the true one, and a transformed run against a plain one."""

import dataclasses
import math
import random

import numpy as np
import torch

import fxmem
from benchmarks.meter import pinned_during, true_peak
from benchmarks.workloads import MIB

# If products could be repeated, few of these small models would have anything left to offload.
OFFLOADING = fxmem.Config(mode="conservative", use_offloading=True)


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def built(make, number, device):
    seed(number)
    case = make()
    case.model.train()
    for parameter in case.model.parameters():
        if parameter.abs().max() < 1e-4:  # a gate that starts shut hides the gradients behind it
            parameter.data.normal_(std=0.02)
    return case.to(device)


def as_array(tensor):
    """Return the contents for NumPy, whose copies the meter does not see. On the CPU it is a view."""
    tensor = tensor.detach().cpu()
    return (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


class Run:
    """Two real steps: their peak, and all that they compute.

    With a `reference` run, the optimizer gets that one's gradients, once its own are noted. Both second steps
    then start from the same new weights, and AdamW cannot blow a last bit up into a difference.
    """

    def __init__(self, make, device, plan=None, reference=None):
        self.numbers = {}  # by step, kind and name: the dtype and the contents
        self._steps = 0
        self.peak = true_peak(lambda: self._start(make, device, plan, reference), device)

    def _start(self, make, device, plan, reference):
        case = built(make, 0, device)
        model = case.model if plan is None else fxmem.transform(case.model, plan=plan)
        optimizer = torch.optim.AdamW(model.parameters())

        def before_update(*_):
            for name, parameter in model.named_parameters():
                if parameter.grad is not None:
                    key = self._note("gradients", name, parameter.grad)
                    if reference and key in reference.numbers:
                        dtype, array = reference.numbers[key]
                        parameter.grad.copy_(torch.from_numpy(array).view(dtype))

        optimizer.register_step_pre_hook(before_update)
        turn = case.loop(model, optimizer)

        def step():
            self._note("loss", "loss", turn())
            for name, buffer in model.named_buffers():
                self._note("buffers", name, buffer)
            draws = [float(torch.rand(())), random.random(), np.random.rand()]
            if device != "cpu":
                draws.append(float(torch.rand((), device=device)))
            self.numbers[self._steps, "random state", ""] = torch.float64, np.array(draws)
            self._steps += 1

        seed(2)
        return step

    def _note(self, kind, name, tensor):
        key = self._steps, kind, name
        self.numbers[key] = tensor.dtype, as_array(tensor).copy()
        return key


def differences(run, reference):
    """Return the largest difference of each kind, over the largest entry of the tensor that it is in.

    A gradient that is zero but for rounding, such as that of a bias before a norm, has no scale of its own.
    So no scale is taken as less than a thousandth of the largest of its kind.
    """

    def tensors(numbers):
        return {key: torch.from_numpy(array).view(dtype) for key, (dtype, array) in numbers.items()}

    def largest(tensor):
        return float(tensor.double().abs().max()) if tensor.numel() else 0.0

    ours, theirs = tensors(run.numbers), tensors(reference.numbers)
    found = {}
    for kind in ("loss", "gradients", "buffers", "random state"):
        keys = {key for key in ours.keys() | theirs.keys() if key[1] == kind}
        if any(key not in ours or key not in theirs or ours[key].shape != theirs[key].shape for key in keys):
            found[kind] = math.inf
            continue
        unequal = [key for key in keys if not torch.equal(ours[key], theirs[key])]
        floor = max([1e-30] + [largest(theirs[key]) / 1000 for key in keys if unequal])
        gaps = [
            largest(ours[key].double() - theirs[key]) / max(largest(theirs[key]), floor) for key in unequal
        ]
        found[kind] = max((math.inf if math.isnan(gap) else gap for gap in gaps), default=0.0)
    return found


def planned(case, report):
    """Plan for halfway down to what no region can touch. If refused, take the budget that the error names."""
    sizes = report.breakdown
    gradients = sizes["optimizer"] // 2  # AdamW keeps two tensors for each
    floor = sizes["parameters"] + sizes["buffers"] + sizes["inputs"] + sizes["optimizer"] + gradients
    budget = (report.peak_bytes + floor + sizes.get("overhead", 0)) // 2
    step = {**case.step, "device": case.device}
    try:
        return fxmem.plan(case.model, case.inputs, budget=budget, **step)
    except fxmem.BudgetError as error:
        budget = math.ceil(error.lowest_peak_bytes / MIB * 100) * MIB // 100
        return fxmem.plan(case.model, case.inputs, budget=budget, **step)


def planned_to_offload(case):
    """Plan for the lowest budget that is accepted."""
    plan = fxmem.plan(
        case.model, case.inputs, budget="min", config=OFFLOADING, device=case.device, **case.step
    )
    return dataclasses.replace(plan, budget_bytes=plan.peak_bytes)


def trial(make, device="cpu", offload=False):
    """Yield the findings one stage at a time, so that a crash keeps the earlier ones."""
    yield {"stage": "plain run"}
    plain = Run(make, device)
    yield {"true": plain.peak, "stage": "analyze"}
    # fxmem sees other weights and another batch than the runs, so a plan cannot get by on having seen them.
    case = built(make, 1, device)
    report = fxmem.analyze(case.model, case.inputs, device=device, **case.step)
    yield {"predicted": report.peak_bytes, "upper_bound": report.upper_bound_bytes, "stage": "plan"}
    plan = planned_to_offload(case) if offload else planned(case, report)
    yield {"budget": plan.budget_bytes, "regions": len(plan.regions), "stage": "transformed run"}
    del case, report
    if offload:
        lean, pinned = pinned_during(lambda: Run(make, device, plan, plain))
        yield {"pinned": pinned, "host_bytes": plan.host_bytes}
    else:
        lean = Run(make, device, plan, plain)
    yield {"peak": lean.peak, "differences": differences(lean, plain), "stage": "done"}
