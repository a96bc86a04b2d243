"""What programs may rely on. These lists only ever grow."""

import inspect
import re

import pytest

import fxmem
from fxmem.cli import main

CLASSES = """DDP FSDP FSDP1 Mesh ZeRO Card Cluster Config Fit Layout Layouts Measurement
    OptimizationMode Plan Report
    FxmemError BudgetError CaptureError InputError PlanError RewriteError"""
# A function's leading arguments in their order, and then its keywords.
FUNCTIONS = {
    "accumulate": "model batch * micro_batch loss target mean_over batch_dim autocast backward",
    "analyze": "model example_input * batches loader",
    "build_model": "source * dtype quantization lora attention",
    "detach": "model",
    "fit": "model example_input * budget config effective_batch vary batch_dim max_size resize progress",
    "handle_of": "model",
    "layouts": "model example_input * cards budget checkpointing cluster top progress",
    "live_tensors": "",
    "measure": "model example_input",
    "optimize": "model optimizer config sample_input * budget",
    "plan": "model example_input * budget config progress",
    "register_memory_rule": "op rule",
    "release": "model optimizer * park",
    "transform": "model example_input * budget config plan progress",
    "wrap": "model_or_trainer config sample_input * budget",
    "estimators.estimate_activation_memory_non_transformer": "layer_output_dims batch_size bytes_per_value",
    "estimators.get_total_training_memory_nn_module": "model batch_size input_size",
    "estimators.get_total_training_memory_transformers": "model batch_size sequence_length",
}
STEP = """--budget --json --output --batch --batch-size --length --input-shape --device --dtype --autocast
    --optimizer --accumulation --inference --expandable-segments --ddp --fsdp --mesh"""
CONFIG = "--mode --mixed-precision --chunked-loss --no-chunked-loss --offload --no-offload"
FLAGS = {
    "analyze": f"{STEP} --advice",
    "plan": f"{STEP} {CONFIG}",
    "fit": f"{STEP} {CONFIG} --effective-batch --transform --vary",
    "layouts": f"{STEP} --cards --gpus-per-machine --peer-bandwidth --network-bandwidth --top",
    "explain": "--capacity --json",
    "diff": "--threshold --json",
    "verify": "--device --output --list --check",
}


def test_the_names():
    public = {*fxmem.__all__, *(f"estimators.{name}" for name in fxmem.estimators.__all__)}
    assert public == {*CLASSES.split(), *FUNCTIONS, "estimators"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_functions_arguments(name):
    home, _, function = name.rpartition(".")
    parameters = inspect.signature(getattr(fxmem.estimators if home else fxmem, function)).parameters
    leading, _, keywords = (part.split() for part in FUNCTIONS[name].partition("*"))
    positional = [key for key, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional[: len(leading)] == leading and set(keywords) <= set(parameters)


@pytest.mark.parametrize("command", FLAGS)
def test_a_commands_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) >= set(FLAGS[command].split())
