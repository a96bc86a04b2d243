"""From a model and a step to a step graph, or to a real measurement."""

from fxmem.capture.context import CaptureContext, capture_context
from fxmem.capture.measurement import Measurement, measure_step
from fxmem.capture.recorder.data_dependent import Guesser
from fxmem.capture.recording import past_checks, record, record_all

__all__ = [
    "CaptureContext",
    "Guesser",
    "Measurement",
    "capture_context",
    "measure_step",
    "past_checks",
    "record",
    "record_all",
]
