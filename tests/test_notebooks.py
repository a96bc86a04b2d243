import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("torchvision")

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """One kernel for all notebooks, which then import the libraries once."""
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    # With no folders to search, "python3" is this interpreter and not a kernel that the user installed.
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = nbclient.NotebookClient(nbformat.v4.new_notebook(), km=manager, timeout=600)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    with client.setup_kernel(cwd=str(tmp_path_factory.mktemp("notebooks")), env=environment, cleanup_kc=True):
        yield client


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow(after=1)
def test_a_notebook_runs_and_shows_tables_and_a_picture(path, client):
    notebook = client.nb = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("%reset -f"))
    for index, cell in enumerate(notebook.cells):
        client.execute_cell(cell, index)
    assert {"text/html", "image/svg+xml"} <= {
        kind for out in outputs(notebook) for kind in out.get("data", ())
    }


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_saved_with_its_outputs_and_no_path_of_a_machine(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert {output.output_type for output in outputs(notebook)} <= {
        "execute_result",
        "display_data",
        "stream",
    }
    machine = r"site-packages|(?<![\w.:/<])/(?:home|root|tmp|usr|var|opt|work|Users)/|\b[A-Z]:\\\\"
    assert re.findall(machine, path.read_text(encoding="utf-8")) == []


@pytest.mark.slow
def test_the_quickstart_draws_trains_and_measures_a_lower_peak(tmp_path, monkeypatch, capsys, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["quickstart.py", "--model", "squeezenet1_1", "--size", "64"])
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"), run_name="__main__")
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"measured ([\d.]+) MiB", printed))
    assert after < before
    assert "fits the T4" in printed and "step 3: loss" in printed
    assert "<svg" in (tmp_path / "heatmap.svg").read_text(encoding="utf-8")
