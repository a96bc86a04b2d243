"""What `analyze` returns."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import fx

from fxmem._utils import display
from fxmem._utils.privacy import Redactor, data_without_folders
from fxmem.analysis import Prediction
from fxmem.analysis.roofline import step_seconds
from fxmem.analysis.run_peaks import offloaded_bytes, resident_host_bytes
from fxmem.analysis.waste import Waste
from fxmem.diagnose.saved_report import completed, read_report
from fxmem.errors import FxmemError, InputError
from fxmem.parallel import Mesh
from fxmem.planning.advice import Advice
from fxmem.report.html import page
from fxmem.report.json_data import bound_reasons, guesses, summarize, would_settle
from fxmem.report.memory_snapshot import snapshot
from fxmem.report.module_tree import ModuleTree
from fxmem.report.restore import advice_of, waste_of
from fxmem.report.tables import sections

if TYPE_CHECKING:
    import graphviz

    from fxmem.report.timeline_plot import Chart

_PLAIN = (".json", ".txt", ".pickle")
_DRAWN = (".html", ".svg", ".png", ".pdf", ".dot")

_T = TypeVar("_T")

if TYPE_CHECKING:
    _saved = property
else:

    def _saved(compute: Callable[[Report], _T]) -> property:
        """Make a property that a loaded report reads from the key of the same name."""

        @functools.wraps(compute)
        def read(report: Report) -> _T:
            return compute(report) if report._file is None else report._summary()[compute.__name__]

        return property(read)


class Report:
    """The predicted memory of one training step. All sizes are bytes.

    It displays itself in a terminal and in a notebook.

    >>> import torch, fxmem
    >>> report = fxmem.analyze(torch.nn.Linear(256, 256), torch.randn(8, 256), device="cpu")
    >>> report.breakdown["parameters"]
    263168
    """

    _file: dict[str, Any] | None = None  # the data of a loaded report

    def __init__(
        self,
        prediction: Prediction,
        *,
        advise: Callable[[], Advice] | None = None,
        find_waste: Callable[[], Waste] | None = None,
        redactor: Redactor | None = None,
        accumulation: int = 1,
        pinned_bytes: int = 0,
    ) -> None:
        prediction = prediction if prediction.run.parts else prediction.with_run(())
        self._accumulation, self._pinned_bytes = accumulation, pinned_bytes
        self._prediction, self._advise, self._find_waste = prediction, advise, find_waste
        self._timeline, self._alternatives = prediction.timeline, list(prediction.alternatives)
        self._redactor = redactor or Redactor()
        # An input and its gradient are named by its keys, and every format shows the names.
        for op in self._timeline.operations if self._redactor.texts else ():
            for storage in op.allocates:
                if "input." in storage.name or "target." in storage.name:
                    storage.name = self._redactor.text(storage.name)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Open a report that was saved as .json. It has the figures, tables and findings, but no graph."""
        file = display.as_path(path)
        report = cls.__new__(cls)
        report._file = read_report(file)
        try:
            report.waste, report.advice = waste_of(report._file), advice_of(report._file)
            display.as_text([*report._sections(), *report.advice.sections()])
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{str(file)!r} is a damaged report: {type(error).__name__}: {error}."
            ) from error
        return report

    def _needs_the_step(self, what: str) -> None:
        if self._file is not None:
            raise InputError(f"{what} needs the captured step, which a loaded report lacks. Use analyze.")

    @_saved
    def peak_bytes(self) -> int:
        """On a GPU what `torch.cuda.max_memory_allocated()` would say; on the CPU the most bytes alive."""
        return self._timeline.peak_bytes

    @_saved
    def upper_bound_bytes(self) -> int:
        """The peak if every unknown size turns out badly, with an allowance for the allocator's history."""
        return self._prediction.upper_bound_bytes

    @_saved
    def peak_activation_bytes(self) -> int:
        """The most activation memory alive at one time."""
        return self._timeline.peak_activation_bytes

    @_saved
    def between_steps_bytes(self) -> int:
        """What `torch.cuda.memory_allocated()` would say after a step; on the CPU the bytes alive then."""
        return self._timeline.between_steps_bytes

    @_saved
    def reserved_bytes(self) -> int:
        """What `torch.cuda.max_memory_reserved()` would say; on the CPU the peak."""
        return self._timeline.reserved_bytes

    @_saved
    def reserved_upper_bound_bytes(self) -> int:
        """The whole run's reserve if every unknown turns out badly; on the CPU the upper bound."""
        return self._prediction.reserved_upper_bound_bytes

    @_saved
    def device_bytes(self) -> int:
        """The reserve plus the CUDA context, as `nvidia-smi` shows; on the CPU the peak."""
        return self._timeline.device_bytes

    @_saved
    def paged_bytes(self) -> int:
        """A paged optimizer's state. The driver moves it to the host at need, so no GPU figure has it."""
        return self._timeline.recording.paged_bytes

    @_saved
    def run_peaks(self) -> dict[str, int]:
        """Part of the run to its peak: "first step", "step", and others where they take place."""
        return self._prediction.run_peaks

    @_saved
    def binding_part(self) -> str:
        """The key of `run_peaks` that decides whether the run fits."""
        part = self._prediction.binding
        return part.name if part else "step"

    @_saved
    def host_bytes(self) -> int:
        """The host memory that one rank offloads or pages to."""
        kept = resident_host_bytes(self._timeline) if self._prediction.parallel else 0
        return max(self._pinned_bytes, offloaded_bytes(self._timeline)) + max(self.paged_bytes, kept)

    @_saved
    def ranks(self) -> list[dict[str, Any]]:
        """The `rank`, `role`, `peak_bytes` and `reserved_bytes` of each kind of rank, if they differ."""
        return [each._asdict() for each in self._prediction.ranks]

    @_saved
    def step_seconds(self) -> float:
        """A roofline estimate of the time from one update to the next, without data and communication."""
        return self._seconds

    @cached_property
    def _seconds(self) -> float:
        parallel, card = self._prediction.parallel, self._timeline.card
        mesh = parallel if isinstance(parallel, Mesh) else Mesh()
        stages = [each.recording for each in self._alternatives if mesh.pipeline > 1]
        graphs = self.graph, *(each.graph for each in stages if not each.premise)
        return max(step_seconds(graph, card, self._accumulation, mesh) for graph in graphs)

    @_saved
    def fits(self) -> bool:
        """Whether the device has room for `reserved_upper_bound_bytes`."""
        return self._prediction.fits

    @_saved
    def verdict(self) -> str:
        """One of "fits", "may not fit" (the estimate fits, and its bound does not) and "does not fit"."""
        return self._prediction.verdict

    @_saved
    def breakdown(self) -> dict[str, int]:
        """Category to bytes at the peak. It sums to `peak_bytes`."""
        return dict(self._timeline.breakdown)

    @property
    def graph(self) -> fx.Graph:
        """The step as a graph of ATen calls."""
        self._needs_the_step("The graph")
        return self._timeline.recording.graph

    @_saved
    def warnings(self) -> list[str]:
        """Every guess that could move the figures, with its source line."""
        own = *self._timeline.warnings, *self._prediction.run.notes
        return list(dict.fromkeys([*own, *guesses(self._timeline, self._alternatives)]))

    @cached_property
    def advice(self) -> Advice:
        """What would lower the peak, best first. Each is simulated when this is first read."""
        advice = self._advise().redacted(self._redactor) if self._advise else Advice()
        part = self._prediction.binding
        if part is None or part.name == "first step" or self.fits:
            return advice
        note = (
            f"This advice is for the step, and none is shown to make the run's {part.name} fit. {part.remedy}"
        )
        items = tuple(dataclasses.replace(item, fits=False) for item in advice)
        notes = (each for each in advice.notes if "of those that fit" not in each)
        return dataclasses.replace(advice, items=items, notes=(note.strip(), *notes))

    @cached_property
    def waste(self) -> Waste:
        """What the loop holds for nothing, with line and bytes."""
        return self._find_waste() if self._find_waste else Waste()

    @cached_property
    def _tree(self) -> ModuleTree:
        return ModuleTree(self._timeline)

    def to_dict(self) -> dict[str, Any]:
        """Return all that the report says as JSON-ready data. Later releases only ever add keys."""
        if self._file is not None:
            return copy.deepcopy(self._file)
        return {**self._summary(), "waste": self.waste.to_dict()}

    def _summary(self) -> dict[str, Any]:
        if self._file is not None:
            return completed(self.to_dict())
        parallel = self._prediction.parallel
        figures = {
            "upper_bound_bytes": self.upper_bound_bytes,
            "upper_bound_reasons": bound_reasons(self._timeline, self._alternatives),
            "reserved_upper_bound_bytes": self.reserved_upper_bound_bytes,
            "fits": self.fits,
            "estimate_fits": self.verdict != "does not fit",
            "verdict": self.verdict,
            "run_peaks": self.run_peaks,
            "binding_part": self.binding_part,
            "host_bytes": self.host_bytes,
            "step_seconds": self.step_seconds,
            "would_settle": would_settle(self._prediction),
            "parallel": parallel and {"kind": type(parallel).__name__, "world_size": parallel.world_size},
            "ranks": self.ranks,
            "warnings": self._redactor.each(self.warnings),
        }
        part = self._prediction.binding
        return data_without_folders(
            summarize(self._timeline, self._tree, figures, part.remedy if part else "")
        )

    def heatmap(
        self, *, depth: int | None = None, module: str | None = None, before: Report | None = None
    ) -> graphviz.Digraph:
        """Return the modules and their data flow, coloured by the memory that each holds at the peak.

        `depth` is how many levels of modules to open; by default as many as still read at a glance.
        `module` is a path to zoom into, and there the opened modules show their single operations.
        `before` is another report, which is drawn to the left on the same scale.
        """
        if depth is not None and (type(depth) is not int or depth < 0):
            raise InputError(f"depth={depth!r} must be a whole number of levels, 0 or more, or None.")
        with _needing("graphviz", "The heatmap"):
            from fxmem.report.heatmap.draw import Panel, heatmap
            from fxmem.report.heatmap.overview import default_depth, overview
            from fxmem.report.heatmap.zoom import zoom
        panels = []
        for report in self._with(before):
            if module is None:
                depth = default_depth(report._timeline, report._tree) if depth is None else depth
                scene = overview(report._timeline, report._tree, depth)
            else:
                scene, depth = zoom(report._timeline, report._tree, module, depth)
            panels.append(Panel(scene, report._summary()))
        return heatmap(panels)

    def timeline(self, *, before: Report | None = None) -> Chart:
        """Return a matplotlib figure of the categories over the step, with the phases, peak and limit.

        `before` is another report, which is drawn above on the same scale.
        """
        with _needing("matplotlib", "The timeline"):
            from fxmem.report.timeline_plot import chart
        return chart([(report._timeline, report._summary()) for report in self._with(before)])

    def _with(self, before: Report | None) -> list[Report]:
        if before is not None and not isinstance(before, Report):
            raise InputError(f"before= must be a report from fxmem.analyze, not {type(before).__name__}.")
        reports = [self] if before is None else [before, self]
        for report in reports:
            report._needs_the_step("A picture")
        return reports

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        depth: int | None = None,
        module: str | None = None,
        before: Report | None = None,
    ) -> Path:
        """Write a file in the format of its suffix, and return the path.

        .html, .txt and .json are the report; .svg, .png, .pdf and .dot the heatmap; .pickle is a trace for
        PyTorch's memory visualiser. The keywords are those of `heatmap`. If saving fails, a file that was
        there stays as it was.
        """
        target = display.as_path(path)
        suffix = target.suffix.lower()
        view: dict[str, Any] = {"depth": depth, "module": module, "before": before}
        if suffix in _DRAWN:
            content = self._drawn(suffix, view)
        elif suffix not in _PLAIN:
            known = ", ".join((*_PLAIN, *_DRAWN))
            raise InputError(f"Cannot tell a format from {str(target)!r}. End it in {known}.")
        elif given := [name for name, value in view.items() if value is not None]:
            raise InputError(f"{given[0]}= is for pictures, and a {suffix} file has none.")
        else:
            content = self._plain(suffix)
        display.write_file(target, content.encode() if isinstance(content, str) else content)
        return target

    def _plain(self, suffix: str) -> str | bytes:
        if suffix == ".pickle":
            self._needs_the_step("A trace")
            return snapshot(self._timeline)
        return json.dumps(self.to_dict(), indent=1) + "\n" if suffix == ".json" else f"{self}\n"

    def _drawn(self, suffix: str, view: dict[str, Any]) -> str | bytes:
        if suffix != ".html":
            picture = self.heatmap(**view)
            return picture.source if suffix == ".dot" else picture.pipe(format=suffix[1:])
        # A picture that cannot be drawn leaves a note on the page, but a wrong keyword is an error.
        asked = self.heatmap(**view) if any(value is not None for value in view.values()) else None
        summary = self._summary()
        return page(
            f"Memory of {summary['model']}",
            sections(summary),
            timeline=lambda: self.timeline(before=view["before"])._repr_svg_(),
            heatmap=lambda: (asked or self.heatmap()).pipe(format="svg", encoding="utf-8"),
            waste=self.waste.sections(),
            advice=lambda: self.advice.sections(),
        )

    def _sections(self) -> list[display.Section]:
        return [*sections(self._summary()), *self.waste.sections()]

    def __repr__(self) -> str:
        return display.as_text(self._sections())

    def _repr_html_(self) -> str:
        return display.as_html(self._sections())


@contextmanager
def _needing(library: str, what: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise FxmemError(f"{what} needs {library} ({error}). Run `pip install {library}`.") from error
