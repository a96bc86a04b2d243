"""The command line of a benchmark whose tables are compared with stored measurements."""

import argparse
import sys


def run_tables(description, measure, *tables):
    """Each function returns the cases that miss their limits. `measure` runs only if it is named."""
    known = {each.__name__: each for each in (measure, *tables)}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="TABLE", help=", ".join(known))
    names = parser.parse_args().names or list(known)[1:]
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown tables: {', '.join(unknown)}")
    if missed := [miss for name in names for miss in known[name]()]:
        sys.exit(f"Beyond their limits: {' | '.join(missed)}")
