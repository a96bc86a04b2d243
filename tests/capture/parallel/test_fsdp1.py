"""FSDP1 on stand-ins. `test_mesh.py` holds it against real ranks."""

import pytest
import torch
from torch import nn

import fxmem
from fxmem import FSDP1, InputError

WIDTH, DEPTH = 512, 4
WEIGHTS = DEPTH * WIDTH * WIDTH


def stack():
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, False), nn.GELU()) for _ in range(DEPTH)))


@pytest.mark.parametrize(
    ("options", "on_gpu", "on_host"),  # in bytes a weight
    [
        ({}, 12 / 16, 0),
        ({"use_orig_params": True}, 16 / 16, 0),  # the flat gradient outlives zero_grad()
        ({"sharding_strategy": "hybrid_shard"}, 12 / 8, 0),
        ({"sharding_strategy": "NO_SHARD"}, 12, 0),
        ({"cpu_offload": True}, 0, 16 / 16),
    ],
)
def test_what_stays_between_steps_and_the_users_objects(options, on_gpu, on_host):
    model, batch = stack(), torch.ones(2, WIDTH)
    optimizer = torch.optim.AdamW(model.parameters())

    def users():
        groups = [[*map(id, group["params"])] for group in optimizer.param_groups]
        return [*model.named_modules()], [(name, id(p)) for name, p in model.named_parameters()], groups

    before = users()
    report = fxmem.analyze(model, batch, device="T4", optimizer=optimizer, parallel=FSDP1(16, **options))
    overhead = fxmem.analyze(model, batch, device="T4", optimizer="sgd").between_steps_bytes - 4 * WEIGHTS
    assert report.between_steps_bytes - overhead == pytest.approx(on_gpu * WEIGHTS, abs=0.01 * WEIGHTS)
    assert report.host_bytes == on_host * WEIGHTS
    assert users() == before and not optimizer.state and not torch.distributed.is_initialized()


def test_wrong_options_and_planning_are_refused():
    with pytest.raises(InputError, match="must be one of FULL_SHARD"):
        FSDP1(8, sharding_strategy="zero3")
    with pytest.raises(InputError, match="12 ranks do not fill machines of 8"):
        FSDP1(12, sharding_strategy="HYBRID_SHARD")
    with pytest.raises(InputError, match="plans no regions"):
        fxmem.plan(stack(), torch.ones(2, WIDTH), device="T4", parallel=FSDP1(2))
