import sys

import pytest


@pytest.fixture(autouse=True)
def fresh_accelerate_state(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setenv("CI", "true")  # TRL then sends no telemetry
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
