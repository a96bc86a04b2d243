"""The shape of the package. The order of its layers is in pyproject.toml."""

import graphlib
from collections import Counter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fxmem"


def test_no_files_import_each_other_even_inside_a_function():
    graph = pytest.importorskip("grimp").build_graph("fxmem", cache_dir=None)  # import-linter's reader
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # a CycleError names the files
    assert len(order) == len(list(PACKAGE.rglob("*.py")))


def test_no_folder_holds_more_than_16_files():
    files = Counter(file.parent for file in PACKAGE.rglob("*.py"))
    assert {folder: count for folder, count in files.items() if count > 16} == {}
