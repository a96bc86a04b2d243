import doctest
import importlib
import re
import textwrap
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)(?:#[^)]*)?\)")


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]
MODULES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted(ROOT.glob("fxmem/**/*.py"))
    if ">>> " in text_of(file)
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_examples_give_what_they_show(name):
    result = doctest.testmod(importlib.import_module(name), verbose=False)
    assert result.attempted and not result.failed


def run_blocks(page):
    text, namespace = text_of(page), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # Leading blank lines give a traceback the page's own line numbers.
        source = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        exec(compile(source, str(ROOT / page), "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(text_of(page))])
def test_a_pages_python_blocks_run_in_order(page):
    run_blocks(page)


@pytest.mark.cuda
def test_the_readmes_example_analyses_draws_transforms_and_trains_on_a_gpu():
    pytest.importorskip("pygraphviz")
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = run_blocks("README.md")
    weights, plan = list(found["model"].parameters()), found["lean"].plan
    assert found["images"].is_cuda and all(weight.is_cuda for weight in weights)
    assert "<svg" in Path("heatmap.svg").read_text(encoding="utf-8")
    assert torch.cuda.max_memory_allocated() - before <= plan.budget_bytes < found["report"].peak_bytes
    moments = [found["optimizer"].state[weight]["exp_avg"] for weight in weights]
    assert all(moment.isfinite().all() and moment.any() for moment in moments)


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
    assert [link for link in LINK.findall(prose) if not (ROOT / page).parent.joinpath(link).exists()] == []
