"""A sweep as CSV: a row for each cell."""

import csv
from collections.abc import Iterable, Iterator
from typing import TextIO

from interop.sweep.grid import Cell

VERSION = 1


def write_rows(cells: Iterable[Cell], seed: int, file: TextIO) -> Iterator[Cell]:
    """Each row is flushed as its cell passes through, so an interrupted sweep keeps its work."""
    writer = csv.writer(file, lineterminator="\n")
    for index, cell in enumerate(cells):
        row = {**cell.settings, **figures(cell), "seed": seed, "version": VERSION}
        writer.writerows([row.values()] if index else [row, row.values()])
        file.flush()
        yield cell


def figures(cell: Cell) -> dict[str, float]:
    row: dict[str, float] = {"runs": cell.runs, "failed": cell.failed}
    for measure, statistics in cell.measures.items():
        for statistic, estimate in statistics.items():
            for suffix, value in zip(("", "_low", "_high"), estimate, strict=True):
                row[f"{measure}_{statistic}{suffix}"] = round(value, 1)
    return row
