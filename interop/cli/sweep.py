"""`warp sweep`: the simulator over a grid of settings."""

import contextlib
import importlib.util
import math
import os
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from interop.cli._table import plain_table
from interop.cli.simulate import check_runs
from interop.simulation import MEASURES
from interop.sweep import grid, table
from warp.cli import command_app
from warp.cli.output import FAILED, fail, print_json

MAX_JOBS = 512

app = command_app()


class Statistic(StrEnum):
    P50 = "p50"
    P95 = "p95"
    MEAN = "mean"


@app.command("sweep")
def command(
    settings: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME=A,B...",
            help="A property of the path (rtt, loss, bandwidth...), profile, a switch (pq, "
            "sped...), setup=warp,ordinary, or a field of Config, as config.ice.check_interval.",
        ),
    ],
    runs: Annotated[int, typer.Option(metavar="N", help="Calls in each cell.")] = 200,
    seed: Annotated[int, typer.Option(metavar="N", help="Each cell's first run's.")] = 0,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Processes. By default, one for each core.")
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save every figure of every cell.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw it, as .pdf, .svg or .png.")
    ] = None,
    measure: Annotated[
        str, typer.Option(metavar="NAME", help=f"To print and draw: {', '.join(MEASURES)}.")
    ] = "both_messages_ms",
    statistic: Annotated[Statistic, typer.Option(help="To draw.")] = Statistic.P95,
    log: Annotated[bool, typer.Option("--log", help="Draw on a logarithmic scale.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Simulate calls for every combination of the settings, with 95% confidence intervals.

    Example: warp sweep loss=0,0.1,0.25 setup=warp,ordinary --csv loss.csv --plot loss.pdf
    """
    check_runs(runs, seed)
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        fail(f"--jobs must be from 1 to {MAX_JOBS}")
    if measure not in MEASURES:
        fail(f"--measure must be one of {', '.join(MEASURES)}")
    if plot and not importlib.util.find_spec("matplotlib"):
        fail("--plot needs the plot extra: pip install '.[plot]' in a clone")
    for path in filter(None, (csv, plot)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            fail(f"cannot write {path}")
    try:
        axes = grid.parse_axes(settings)
        if plot:
            from interop.sweep import figure

            figure.check(axes, plot)
    except ValueError as error:
        fail(str(error))
    try:
        cells = _run(axes, range(seed, seed + runs), jobs or os.cpu_count() or 1, csv)
        if plot:
            figure.draw(axes, cells, measure, statistic, plot, log=log)
    except grid.RunError as error:
        fail(str(error), FAILED)
    except OSError as error:
        fail(f"cannot write {error.filename or csv or plot}: {error.strerror}")
    if as_json:
        rows = [{"settings": cell.settings, **_finite(table.figures(cell))} for cell in cells]
        print_json({"seed": seed, "cells": rows})
    else:
        _print(axes, cells, measure)


def _run(axes: grid.Axes, seeds: range, jobs: int, csv: Path | None) -> list[grid.Cell]:
    errors = Console(stderr=True)
    with contextlib.ExitStack() as stack:
        cells: Iterable[grid.Cell] = grid.sweep(axes, seeds, jobs)
        if csv:
            file = stack.enter_context(csv.open("w", encoding="utf-8", newline=""))
            cells = table.write_rows(cells, seeds.start, file)
        total, hidden = len(grid.crossed(axes)), not errors.is_terminal
        return list(track(cells, "Sweeping", total, console=errors, transient=True, disable=hidden))


def _finite(figures: dict[str, float]) -> dict[str, float | None]:
    return {name: None if value == math.inf else value for name, value in figures.items()}


def _print(axes: grid.Axes, cells: Sequence[grid.Cell], measure: str) -> None:
    shown = plain_table(*axes, *Statistic, "failed")
    for cell in cells:
        figures = (
            "{:,.0f} [{:,.0f}, {:,.0f}]".format(*cell.measures[measure][statistic])
            for statistic in Statistic
        )
        shown.add_row(*cell.settings.values(), *figures, str(cell.failed))
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = 200
    console.print(
        f"{measure}, {cells[0].runs:,} runs in each cell, with 95% confidence intervals\n"
    )
    console.print(shown)
