"""The names of `fxmem`."""

import fxmem.estimators as estimators
from fxmem.analysis.communication import Cluster
from fxmem.analysis.live import live_tensors, release
from fxmem.api import analyze, fit, layouts, measure, plan, transform
from fxmem.capture import Measurement
from fxmem.capture.models.build import build_model
from fxmem.config import Config, OptimizationMode
from fxmem.devices.catalogue import Card
from fxmem.devices.registry import register_memory_rule
from fxmem.errors import BudgetError, CaptureError, FxmemError, InputError, PlanError, RewriteError
from fxmem.parallel import DDP, FSDP, FSDP1, Mesh, ZeRO
from fxmem.planning.batch_size.largest_batch import Fit
from fxmem.planning.layouts.results import Layout, Layouts
from fxmem.plans import Plan
from fxmem.report import Report
from fxmem.training import accumulate, detach, handle_of, optimize, wrap

__all__ = [
    "DDP",
    "FSDP",
    "FSDP1",
    "BudgetError",
    "CaptureError",
    "Card",
    "Cluster",
    "Config",
    "Fit",
    "FxmemError",
    "InputError",
    "Layout",
    "Layouts",
    "Measurement",
    "Mesh",
    "OptimizationMode",
    "Plan",
    "PlanError",
    "Report",
    "RewriteError",
    "ZeRO",
    "accumulate",
    "analyze",
    "build_model",
    "detach",
    "estimators",
    "fit",
    "handle_of",
    "layouts",
    "live_tensors",
    "measure",
    "optimize",
    "plan",
    "register_memory_rule",
    "release",
    "transform",
    "wrap",
]
