"""Times jaxmc against its peers, and prints a Markdown table. docs/benchmarks.md has the method."""

import argparse
import fnmatch
import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks import datasets, table
from benchmarks.cases import ALL, Case
from benchmarks.processes import in_fresh_process, num_cores
from benchmarks.timing import Effort


def main(
    cases: dict[str, Case] = ALL, budget: float = 10, arguments: Sequence[str] | None = None
) -> int:
    """Runs the chosen cases. The exit status is 1 if any of them failed."""
    parser = _make_parser(budget)
    options = parser.parse_args(arguments)
    names = _matching(parser, options.case, cases)
    if options.list:
        print("\n".join(names))
        return 0
    if not options.case:
        available = [n for n in names if datasets.is_available(cases[n].data, options.data_dir)]
        if options.data_dir and not options.data_dir.is_dir():
            parser.error(f"--data-dir must name a folder, and {options.data_dir} is none")
        if skipped := {str(cases[name].data) for name in names if name not in available}:
            print(f"Skipping the sets not in --data-dir: {sorted(skipped)}", file=sys.stderr)
        names = available
    _check(parser, options, [cases[name] for name in names])

    print(table.HEADER, flush=True)
    rows: dict[str, table.Row | None] = {}
    device = "no case ran"
    for name in names:
        case = cases[name]
        effort = Effort._make((vars(options) | {"case": name})[key] for key in Effort._fields)
        try:
            data = datasets.load(case.data, options.data_dir) if case.data else None
            row, device = in_fresh_process(_run, case, data, effort)
        except Exception as error:
            traceback.print_exc()
            rows[name] = None
            print(table.failure(name, error), flush=True)
        else:
            rows[name] = row
            print(table.line(name, row), flush=True)
    print()
    for family in dict.fromkeys(filter(None, (cases[name].family for name in names))):
        print(table.summary(family, {n: rows[n] for n in names if cases[n].family == family}))
    print(f"- {device}, {num_cores()} core(s)")
    return int(None in rows.values())


def _run(case: Case, data: datasets.Data | None, effort: Effort) -> tuple[table.Row, str]:
    # Importing it sets the precision and the kind of code, which every case must have.
    ours = importlib.import_module("benchmarks.ours")
    module, function = case.function.split(".")
    run = getattr(importlib.import_module(f"benchmarks.suites.{module}"), function)
    return run(data, effort, **case.arguments), ours.describe_device()


def _make_parser(budget: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--data-dir", type=Path, help="the folder with NAME.train.svm.xz")
    add("--case", action="extend", nargs="+", help="names or glob patterns; default: all with data")
    add("--list", action="store_true", help="print the names of the cases, and run none")
    add("--repeats", type=int, default=5, help="the most timed calls after the first")
    add("--budget", type=float, default=budget, help="seconds after which a case stops repeating")
    add("--sample", type=int, default=60, help="the most timed refits of a peer's loop")
    add("--peer-seconds", type=float, default=80, help="the limit of each peer on omniglot1623")
    add("--rows", type=int, help="time our long runs on this many random rows; default: all")
    add("--peer-settings", type=Path, help="a JSON file that keeps the peer's fastest settings")
    return parser


def _matching(
    parser: argparse.ArgumentParser, patterns: list[str] | None, cases: dict[str, Case]
) -> list[str]:
    names = []
    for pattern in patterns or ["*"]:
        if not (found := fnmatch.filter(cases, pattern)):
            parser.error(f"--case {pattern} matches no case; --list prints them")
        names += found
    return list(dict.fromkeys(names))


def _check(parser: argparse.ArgumentParser, options: argparse.Namespace, cases: list[Case]) -> None:
    for case in cases:
        if not datasets.is_available(case.data, options.data_dir):
            file = datasets.file_name(str(case.data))
            parser.error(f"--data-dir must name a folder that holds {file}")
    for name in ("repeats", "budget", "sample", "peer_seconds", "rows"):
        if getattr(options, name) is not None and not getattr(options, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if slow := [name for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE") if name in os.environ]:
        parser.error(f"unset {' and '.join(slow)}, which can slow the peer")
