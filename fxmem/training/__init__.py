"""Apply a plan to a model and its optimizer in place, around a loop that stays as it is."""

from fxmem.training.accumulation import accumulate
from fxmem.training.api import detach, handle_of, optimize, wrap

__all__ = ["accumulate", "detach", "handle_of", "optimize", "wrap"]
