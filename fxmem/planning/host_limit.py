"""How much of the host's memory one process may pin for offloading."""

from __future__ import annotations

import os
import re

import torch

from fxmem.config import Config
from fxmem.devices.cpu.machine import host_memory_bytes
from fxmem.parallel import Parallel

# The variables in which launchers give the ranks on this host, and those of the whole job.
_LAUNCHERS = (
    ("LOCAL_WORLD_SIZE", "WORLD_SIZE"),  # torchrun, Accelerate, Ray
    ("LOCAL_SIZE", "WORLD_SIZE"),  # DeepSpeed
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_SIZE"),
    ("MPI_LOCALNRANKS", "PMI_SIZE"),  # MPICH, Intel MPI
    ("SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS"),  # a list, such as "4(x2),3"
    ("SLURM_NTASKS_PER_NODE", "SLURM_NTASKS"),
)
_USUAL_GPUS = 8  # in a full server. A rank may be shown only its own.


def host_limit_bytes(config: Config, parallel: Parallel | None) -> int:
    if config.offload_limit_bytes is not None:
        return config.offload_limit_bytes
    return host_memory_bytes() // 2 // ranks_on_this_host(parallel)


def ranks_on_this_host(parallel: Parallel | None) -> int:
    """Return what the launcher says. With no word from one, assume that the ranks fill the host."""
    is_live = torch.distributed.is_available() and torch.distributed.is_initialized()
    world = max(
        parallel.world_size if parallel else 1,
        torch.distributed.get_world_size() if is_live else 1,
        _count("WORLD_SIZE"),
    )
    # A launcher that knows of fewer ranks than there are started a process that started the others.
    told = max(_count(local) if (_count(total) or world) >= world else 0 for local, total in _LAUNCHERS)
    return told or (
        world if world <= _USUAL_GPUS else min(world, max(_USUAL_GPUS, torch.cuda.device_count()))
    )


def _count(variable: str) -> int:
    return max(map(int, re.findall(r"(?:^|,)\s*([0-9]+)", os.environ.get(variable, ""))), default=0)
