"""Real libraries that launch Triton kernels."""

import json
import os
import subprocess
import sys

import pytest
import torch

import fxmem

transformers = pytest.importorskip("transformers")
GPU = "A100-80GB"
IDS = torch.zeros(4, 2048, dtype=torch.int64)
LOGITS = IDS.numel() * 32000 * 2


def llama():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 32000}
    with torch.device("meta"):
        config = transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes)
        return transformers.LlamaForCausalLM(config).bfloat16()


def test_trls_fused_head_never_holds_the_logits():
    model = llama()
    pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    report = fxmem.analyze(model, {"input_ids": IDS, "labels": IDS, "fused_lm_head": True}, device=GPU)
    assert report.graph.find_nodes(op="call_function", target=torch.ops.fxmem.launch.default)
    assert report.peak_bytes < 2 * LOGITS and not report.warnings


@pytest.mark.slow
def test_a_llama_with_ligers_kernels_against_a_real_run():
    pytest.importorskip("liger_kernel")
    command = [sys.executable, "-m", "tests.capture.cuda.liger_run"]
    run = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout.splitlines()[-1])
    assert found["predicted"] == pytest.approx(found["measured"], abs=512)
    assert found["regions"] and found["planned"] == found["no example"] == 0
