import doctest
import importlib
import re
import textwrap
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)]*))?\)")
FENCE = re.compile(r"```.*?```", re.DOTALL)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


PAGES = [
    page.relative_to(ROOT).as_posix()
    for pattern in ("*.md", "docs/**/*.md", "tests/data/*.md")
    for page in sorted(ROOT.glob(pattern))
]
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
    module = importlib.import_module(name)
    for library in re.findall(r">>> from (\w+) import", Path(module.__file__).read_text(encoding="utf-8")):
        pytest.importorskip(library)
    result = doctest.testmod(module, verbose=False)
    assert result.attempted and not result.failed


def run_blocks(page):
    text, namespace = text_of(page), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # Leading blank lines give a traceback the page's own line numbers.
        source = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        exec(compile(source, str(ROOT / page), "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(text_of(p)) and p != "README.md"])
def test_a_pages_python_blocks_run_in_order(page):
    for library in re.findall(r"^from (monai|torch_geometric)\b", text_of(page), re.MULTILINE):
        pytest.importorskip(library)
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


def links_of(page):
    """Return the file and the anchor of each link."""
    file, prose = ROOT / page, re.sub(r"`[^`\n]*`", "", FENCE.sub("", text_of(page)))
    return [
        ((file.parent / path).resolve() if path else file, anchor) for path, anchor in LINK.findall(prose)
    ]


def anchors_of(file):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)$", FENCE.sub("", text_of(file)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_to_files_and_headings(page):
    links = links_of(page)
    assert [file for file, _ in links if not file.exists()] == []
    assert [(file, anchor) for file, anchor in links if anchor and anchor not in anchors_of(file)] == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in ROOT.glob("docs/**/*.md")} <= {
        file for file, _ in links_of("README.md")
    }


def test_the_pages_that_the_code_names_exist():
    sources = [file for folder in ("fxmem", "benchmarks", "tests") for file in (ROOT / folder).rglob("*.py")]
    named = {page for file in sources for page in re.findall(r"\bdocs/[\w/-]+\.md", text_of(file))}
    assert named and [page for page in named if not (ROOT / page).exists()] == []
