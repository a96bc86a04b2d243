"""Train a small Llama with Liger's kernels for real. Needs TRITON_INTERPRET=1 before Triton is imported."""

import copy
import json

import liger_kernel.ops.rms_norm
import torch
import triton.language as tl
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import LlamaConfig, LlamaForCausalLM
from triton.runtime import interpreter

import fxmem
from tests.capture.cuda.interpreter import no_cycles_left


def gradients(model, batch):
    model.zero_grad()
    model(**batch).loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


# The interpreter has no libdevice, and leaves a float argument a Python float.
liger_kernel.ops.rms_norm.rsqrt = lambda x: tl.rsqrt(x)
convert = interpreter._implicit_cvt
interpreter._implicit_cvt = lambda x: tl.full((), x, tl.float32) if type(x) is float else convert(x)
interpreter.GridExecutor.__call__ = no_cycles_left()(interpreter.GridExecutor.__call__)
apply_liger_kernel_to_llama()
torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 128}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes))
ids = torch.randint(128, (1, 24))
batch, step = {"input_ids": ids, "labels": ids}, {"device": "cpu", "optimizer": None, "max_operations": 10**5}
found = {"predicted": fxmem.analyze(model, batch, **step).peak_bytes}
found["measured"] = fxmem.measure(model, batch, **step).peak_bytes

batch = {name: tensor[:, :4] for name, tensor in batch.items()}
expected = gradients(copy.deepcopy(model), batch)
config = fxmem.Config(mode=fxmem.OptimizationMode.AGGRESSIVE)
ids = torch.randint(128, (8, 256))  # large enough that recomputing lowers the peak
plan = fxmem.plan(model, {"input_ids": ids, "labels": ids}, config=config, **step)
found["regions"] = len(plan.regions)
for name, transformed in {
    "planned": fxmem.transform(model, plan=plan),
    "no example": fxmem.transform(model, config=config),
}.items():
    found[name] = (gradients(transformed, batch) - expected).abs().max().item()
print(json.dumps(found))
