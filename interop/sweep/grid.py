"""The cells of a sweep, and their runs on several processes."""

import contextlib
import itertools
import math
import multiprocessing
import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from interop import settings
from interop.simulation import MEASURES, measure, simulate
from interop.sweep.estimates import Estimate, estimates

MAX_CELLS = 10_000
_BATCH = 25
"""Runs in one task: enough to hide the cost of sending it to a process."""

Axes = Mapping[str, Sequence[str]]


class RunError(Exception):
    """A run raised, which a policy of the user's own or an extreme setting can cause."""


@dataclass(frozen=True, slots=True)
class Cell:
    settings: Mapping[str, str]
    runs: int
    failed: int
    measures: Mapping[str, Mapping[str, Estimate]]


def parse_axes(arguments: Iterable[str]) -> Axes:
    """From `NAME=A,B,C`. Every cell is checked before any is run. Raises `ValueError`."""
    axes: dict[str, list[str]] = {}
    for name, text in map(settings.split, arguments):
        if name in axes:
            raise ValueError(f"{name} is given twice; join its values with commas")
        axes[name] = list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))
        if not axes[name]:
            raise ValueError(f"{name} has no values")
    if (count := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise ValueError(f"the settings cross to {count:,} cells, and the limit is {MAX_CELLS:,}")
    for cell in crossed(axes):
        settings.parse_scenario(cell)
    return axes


def crossed(axes: Axes) -> list[dict[str, str]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def sweep(axes: Axes, seeds: range, jobs: int) -> Iterator[Cell]:
    """In the order of `crossed`. Every cell has the same seeds, whatever `jobs` is."""
    cells = crossed(axes)
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    tasks = ((cell, batch) for cell in cells for batch in batches)
    with contextlib.ExitStack() as stack:
        results: Iterator[list[Sequence[float]]] = map(_run, tasks)
        if jobs > 1:
            quiet = signal.SIGINT, signal.SIG_IGN  # Ctrl-C is for this process, which ends them.
            pool = multiprocessing.get_context("spawn").Pool(jobs, signal.signal, quiet)
            results = stack.enter_context(pool).imap(_run, tasks)
        for cell in cells:
            rows = [row for batch in itertools.islice(results, len(batches)) for row in batch]
            columns = zip(MEASURES, zip(*rows, strict=True), strict=True)
            failed = sum(row[0] == math.inf for row in rows)
            yield Cell(cell, len(rows), failed, {name: estimates(each) for name, each in columns})


def _run(task: tuple[Mapping[str, str], range]) -> list[Sequence[float]]:
    cell, seeds = task
    scenario = settings.parse_scenario(cell)
    rows: list[Sequence[float]] = []
    for seed in seeds:
        try:
            rows.append(measure(simulate(scenario, seed)) or [math.inf] * len(MEASURES))
        except Exception as error:
            again = " ".join(f"--set {name}={text}" for name, text in cell.items())
            raise RunError(f"{error!r} in `warp simulate --seed {seed} {again}`") from error
    return rows
