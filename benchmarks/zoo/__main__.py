"""`analyze` and `transform` over the model zoo. It exits with 1 if a target is missed.

python -m benchmarks.zoo                          # every model that has no result yet
python -m benchmarks.zoo 'timm/*' '*/bert'        # these, afresh
python -m benchmarks.zoo '*' --page docs/reference/zoo.md   # all afresh, and publish the tables
python -m benchmarks.zoo --sample --device cuda   # twenty models on a GPU; add --offload for offloading
"""

import argparse
import contextlib
import fnmatch
import json
import os
import re
import sys
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
os.environ.setdefault("KINETO_LOG_LEVEL", "6")

import torch

from benchmarks.zoo import catalogue, table
from benchmarks.zoo.sweep import Sweep


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="library/name, with * and ?")
    parser.add_argument("--sample", action="store_true", help="twenty small models of different kinds")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--offload", action="store_true", help="offload, down to the lowest budget")
    parser.add_argument("--results", type=Path, default=Path("build/zoo"), help="a folder, one file a model")
    parser.add_argument("--page", type=Path, help="a page whose tables to replace")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each model")
    arguments = parser.parse_args()
    device, patterns = arguments.device, [*arguments.patterns, *catalogue.SAMPLE * arguments.sample]
    if device != "cpu":
        index = re.fullmatch(r"cuda(?::([0-9]+))?", device)
        if not index or int(index[1] or 0) >= torch.cuda.device_count():
            parser.error(f"this machine has no device {device!r}")
        if arguments.page:
            parser.error("the page's tables are the CPU's")
        device = f"cuda:{int(index[1] or 0)}"
    elif arguments.offload:
        parser.error("--offload needs --device cuda")
    asked = {pattern.partition("/")[0] for pattern in patterns}
    is_narrow = asked and asked <= set(catalogue.LIBRARIES) and not arguments.page
    libraries = [library for library in catalogue.LIBRARIES if library in asked or not is_narrow]
    models = catalogue.models(libraries)
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(models, pattern)]:
        parser.error(f"nothing matches {', '.join(unknown)}. The models are: {', '.join(models)}")
    folder = arguments.results / (
        "" if device == "cpu" else device.replace(":", "") + "-offload" * arguments.offload
    )
    files = {name: folder / f"{name}.json" for name in models}
    chosen = list(dict.fromkeys(name for pattern in patterns for name in fnmatch.filter(models, pattern)))
    for name in chosen:  # at the start, so that an interrupted run resumes with no stale row
        files[name].unlink(missing_ok=True)
    print("Model | True peak | Error | Budget | Peak after | Regions | Difference | Pinned | Time | Failure")
    with contextlib.closing(Sweep(libraries, device, arguments.offload, arguments.timeout)) as sweep:
        for name in (name for name in chosen or models if not files[name].exists()):
            row = sweep.run(name)
            files[name].parent.mkdir(parents=True, exist_ok=True)
            draft = files[name].with_suffix(".part")
            draft.write_text(json.dumps(row))
            draft.replace(files[name])
            more = f"{row.get('pinned', 0) / 2**20:.0f}", f"{row['seconds']:.0f} s", table.failure(row)
            print(*table.cells(name, row)[:-1], *more, sep=" | ", flush=True)
    results = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    print(table.summary(results))
    if arguments.page:
        if missing := [name for name in models if name not in results]:
            sys.exit(f"The page was left as it is, since {len(missing)} models have no result.")
        table.publish(results, arguments.page)
    missed = table.misses(list(results.values()), device)
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else None)


if __name__ == "__main__":
    main()
