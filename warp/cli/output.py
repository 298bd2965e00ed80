"""What all commands share: exit statuses, JSON output, and text that stays text in a terminal."""

import json
import sys
from collections.abc import Mapping
from typing import NoReturn

import typer

from warp.text import printable

FAILED = 1
"""The exit status when the thing tested failed."""
BAD_INPUT = 2


def fail(message: str, status: int = BAD_INPUT) -> NoReturn:
    print(f"warp: {printable(message)}", file=sys.stderr)
    raise typer.Exit(status)


def linux_only(what: str) -> None:
    if sys.platform != "linux":
        fail(f"{what} needs Linux")


def print_json(report: Mapping[str, object], version: int = 1) -> None:
    print(json.dumps({"version": version, **report}, indent=2, allow_nan=False))
