"""Hand-written DPO and distillation steps with a 150K vocabulary, really run.

python -m benchmarks.logits [cpu]
PYTHONPATH=tests/host_cuda/startup CUBLAS_WORKSPACE_CONFIG=:0:0 python -m benchmarks.logits cuda
"""

import sys

import torch
import torch.nn.functional as F
from tabulate import tabulate

import fxmem
from benchmarks.meter import true_peak
from benchmarks.workloads import MIB, llama_model

CLASSES, BATCH, LENGTH = 151936, 4, 256
CHUNKED = fxmem.Config(use_chunked_loss=True)


def dpo(models, tokens, optimizer):
    def scores(model):
        logits = model(tokens, use_cache=False).logits[:, :-1].float()
        each = logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).squeeze(-1)
        return (each * (tokens[:, 1:] != 0)).sum(-1).chunk(2)

    with torch.no_grad():
        first, second = scores(models[1])
    chosen, rejected = scores(models[0])
    update(-F.logsigmoid(0.1 * (chosen - rejected - first + second)).mean(), optimizer)


def distillation(models, tokens, optimizer):
    with torch.no_grad():
        wanted = F.softmax(models[1](tokens, use_cache=False).logits / 2, dim=-1)
    logits = models[0](tokens, use_cache=False).logits
    soft = F.kl_div(F.log_softmax(logits / 2, dim=-1), wanted, reduction="batchmean") * 4 / LENGTH
    update(soft + F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()), optimizer)


def update(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def made(device):
    torch.manual_seed(0)
    student, teacher = (llama_model(16, 64, 2, 2, 2, CLASSES).to(device) for _ in range(2))
    tokens = torch.randint(CLASSES, (BATCH, LENGTH)).to(device)
    return [student, teacher.eval()], tokens, torch.optim.AdamW(student.parameters())


def measured(step, device, is_lean):
    """Return the second step's peak, the plan's, and the first step's gradients."""
    found = {}

    def build():
        models, tokens, optimizer = made(device)
        if is_lean:
            fxmem.wrap(models, CHUNKED, tokens, optimizer=optimizer, step=step, device=device, budget="min")
            found["predicted"] = fxmem.handle_of(models[0]).plan.peak_bytes

        def keep(*_):
            hook.remove()
            found["gradients"] = [p.grad.cpu().numpy().copy() for p in models[0].parameters()]

        hook = optimizer.register_step_pre_hook(keep)
        return lambda: step(models, tokens, optimizer)

    return true_peak(build, device), found.get("predicted"), map(torch.from_numpy, found["gradients"])


if __name__ == "__main__":
    device, rows = (*sys.argv[1:], "cpu")[0], []
    for step in (dpo, distillation):
        (eager, _, expected), (peak, predicted, ours) = (
            measured(step, device, lean) for lean in (False, True)
        )
        error = max(float((a - b).norm() / b.norm()) for a, b in zip(ours, expected, strict=True))
        sizes = (f"{size / MIB:.1f}" for size in (eager, peak, predicted))
        rows.append([step.__name__, *sizes, f"{peak / eager:.2f}", f"{error:.0e}"])
    headers = ["Step", "Eager (MiB)", "Deferred (MiB)", "Predicted (MiB)", "Share", "Worst gradient error"]
    print(tabulate(rows, headers, "github", disable_numparse=True))
