"""From the trials' findings to verdicts, and to the tables of docs/reference/zoo.md."""

import math
import statistics
import textwrap

from tabulate import tabulate

from benchmarks.workloads import MIB

ROUNDING = 1e-4  # a larger relative difference is a wrong result
START, END = "<!-- Written by python -m benchmarks.zoo -->", "<!-- End of what it writes -->"


def error_of(row):
    return row["predicted"] / row["true"] - 1


def wrong(row):
    return [kind for kind, gap in row.get("differences", {}).items() if gap > ROUNDING]


def failure(row):
    """Return why a model does not count as transformed, or nothing."""
    if row["stage"] != "done":
        return f"{row['stage']}: {row['error']}"
    if wrong(row):
        return f"WRONG {', '.join(wrong(row))}"
    if not row["regions"] or row["true"] <= row["budget"]:
        return "no budget below the true peak was offered"
    if row["peak"] > row["budget"]:
        return f"{row['peak'] / row['budget'] - 1:.2%} over the budget"
    if "pinned" in row and not 0 < row["pinned"] <= row["host_bytes"]:
        return (
            f"pinned {row['pinned']} bytes, and planned {row['host_bytes']}"
            if row["pinned"]
            else "no offloading"
        )
    return ""


def figures(rows):
    errors = sorted(abs(error_of(row)) for row in rows if "predicted" in row)
    return {
        "models": len(rows),
        "analysed": len(errors),
        "median": statistics.median(errors) if errors else math.inf,
        "p95": errors[math.ceil(0.95 * len(errors)) - 1] if errors else math.inf,
        "transformed": sum(not failure(row) for row in rows),
        "wrong": sum(bool(wrong(row)) for row in rows),
        "unclear": sum(row["stage"] != "done" and not row["clear"] for row in rows),
    }


def misses(rows, device="cpu"):
    """On CUDA the errors have no target here: `fxmem verify` judges them."""
    found = figures(rows)
    targets = {
        "95% analysed": found["analysed"] >= 0.95 * len(rows),
        "a median error under 0.5%": found["median"] < 0.005 or device != "cpu",
        "a 95th percentile under 3%": found["p95"] < 0.03 or device != "cpu",
        "95% transformed": found["transformed"] >= 0.95 * len(rows),
        "no wrong result": not found["wrong"],
        "an FxmemError for every failure": not found["unclear"],
    }
    return [target for target, met in targets.items() if not met]


def markdown(lines, headers, text_columns):
    sides = ["left" if header in text_columns else "right" for header in headers]
    return tabulate(lines, headers, tablefmt="pipe", disable_numparse=True, colalign=sides if lines else None)


def summary(results):
    groups = {}
    for name, row in results.items():
        groups.setdefault(name.split("/")[0], []).append(row)
    lines = [
        [group, *(f"{n:.3%}" if key in ("median", "p95") else n for key, n in figures(rows).items())]
        for group, rows in {**groups, "**All**": list(results.values())}.items()
    ]
    headers = ["Library", "Models", "Analysed", "Median error", "95th percentile", "Transformed", "Wrong"]
    return markdown(lines, [*headers, "Unclear errors"], {"Library"})


def cells(name, row):
    def size(key):
        return f"{row[key] / MIB:.2f}" if key in row else ""

    gap = max(row["differences"].values()) if "differences" in row else None
    return [
        name,
        size("true"),
        f"{error_of(row):+.2%}".replace("-0.00", "0.00").replace("+0.00", "0.00")
        if "predicted" in row
        else "",
        size("budget"),
        size("peak"),
        row.get("regions", ""),
        "" if gap is None else f"{gap:.0e}" if gap else "0",
        "failed" if failure(row) else "",
    ]


def peaks(lines):
    groups = {}
    for name, before, _, _, after, *_ in lines:
        library, _, model = name.partition("/")
        groups.setdefault(library, []).append(f"`{model}` {before or '?'}→{after or '?'}")
    items = (f"- **{library}:** {', '.join(models)}" for library, models in groups.items())
    return "\n".join(textwrap.fill(item, 120, subsequent_indent="  ") for item in items)


def tables(results):
    failures = [
        f"- `{name}`: {' '.join(failure(row).split())}" for name, row in results.items() if failure(row)
    ]
    setups = sorted({row["setup"] for row in results.values()} - {""})
    minutes = sum(row["seconds"] for row in results.values()) / 60
    headers = ["Model", "True peak", "Error", "Budget", "Peak after", "Regions", "Difference"]
    lines = [cells(name, row)[:-1] for name, row in results.items()]
    inexact = [line for line in lines if line[2] not in ("0.00%", "") or line[6] not in ("0", "")]
    return "\n\n".join(
        [
            summary(results),
            f"Measured with {' and with '.join(setups)}, in {minutes:.0f} CPU-minutes.",
            "### Not transformed",
            "\n".join(failures) or "None.",
            "### With an error or a difference",
            markdown(inexact, headers, {"Model"}) if inexact else "None.",
            "### Every model",
            "The true peak in MiB, before and after.",
            peaks(lines),
        ]
    )


def publish(results, page):
    before, rest = page.read_text(encoding="utf-8").split(START)
    page.write_text(f"{before}{START}\n\n{tables(results)}\n\n{END}{rest.split(END)[1]}", encoding="utf-8")
