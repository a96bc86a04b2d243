"""torch is imported inside the functions here, because `--host-cuda` has to come before it."""

import collections
import gc
import os
import random

import pytest

from tests import host_cuda

WORKSPACE_CONFIG = os.environ.get("CUBLAS_WORKSPACE_CONFIG")


def pytest_addoption(parser):
    parser.addoption(
        "--host-cuda", action="store_true", help="run the CUDA tests alone, on devices backed by host memory"
    )
    parser.addoption("--slow", action="store_true", help="run the tests and cases marked slow too")


def pytest_configure(config):
    if config.getoption("--host-cuda"):
        if obstacle := host_cuda.obstacle():
            raise pytest.UsageError(obstacle)
        host_cuda.install()
    # Each process has one core at most, so more threads would only wait. That holds for those it starts, too.
    if "PYTEST_XDIST_WORKER" in os.environ or config.getoption("--host-cuda"):
        import torch

        os.environ.update(OMP_NUM_THREADS="1")
        torch.set_num_threads(1)


def seed():
    import numpy
    import torch

    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)


def pytest_collectstart(collector):
    """A module draws the same numbers at import, whatever was imported before it."""
    if isinstance(collector, pytest.Module):
        seed()


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    """A fixture that tests share is made before `seeded` runs, after whichever test came last."""
    if fixturedef.scope != "function":
        seed()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the libraries makes millions of objects, and no garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    """Keep the tests whose devices this process has. With `--host-cuda`, keep only those that use CUDA."""
    import torch

    on_host, present = config.getoption("--host-cuda"), torch.cuda.device_count()

    def runs(item):
        if item.get_closest_marker("host_cuda"):
            return on_host
        counts = [mark.args[0] for mark in item.iter_markers("gpus")]
        needed = max(counts, default=1 if item.get_closest_marker("cuda") else 0)
        return needed <= present if needed else not on_host

    seen = collections.Counter()

    def is_wanted(item):
        slow, test = item.get_closest_marker("slow"), item.nodeid.partition("[")[0]
        seen[test] += 1
        return not slow or config.getoption("--slow") or seen[test] <= slow.kwargs.get("after", 0)

    kept = dict.fromkeys(item for item in items if runs(item) and is_wanted(item))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


@pytest.fixture(scope="session", autouse=True)
def compiler_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FXMEM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        # Trying the compiler would add seconds to every test of the advice. One test turns it on again.
        patch.setattr("fxmem.planning.advice.remedies._WORTH_COMPILING", 2**62)
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip what needs the `models` extra where that is not installed, as on an older torch."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name not in ("torchvision", "timm", "transformers", "peft"):
            raise
        pytest.skip(f"needs {error.name}")


@pytest.fixture(autouse=True, scope="session")
def default_workspace():
    """Torch reads CUBLAS_WORKSPACE_CONFIG once, so no test that sets it may be the first to ask."""
    from fxmem._torch.allocator import workspaces

    workspaces("cublas", (8, 0))


@pytest.fixture(autouse=True)
def own_workspace_config():
    """Importing MONAI sets it, which changes every later figure for a GPU."""
    if WORKSPACE_CONFIG is None:
        os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)


@pytest.fixture(autouse=True)
def seeded():
    seed()


@pytest.fixture(autouse=True)
def small_heap():
    """Hide the libraries' millions of objects from the collections that measuring and listing run."""
    gc.collect()
    gc.freeze()
