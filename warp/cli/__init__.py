"""The `warp` command.

Each subcommand is a `typer.Typer` in the `warp.commands` entry-point group, imported only when it
is used, so that `warp trace` does not pay for the server's imports.
"""

import gc
import io
import os
import sys
from importlib.metadata import entry_points, version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from warp.cli.output import BAD_INPUT, linux_only
from warp.text import printable

_GROUP = "warp.commands"
_LINUX_ONLY = {"interop", "relay", "transceiver"}
"""Elsewhere their modules may not even import."""
_SUMMARIES = {
    "agent": "Answer calls with a voice agent.",
    "bench": "Measure this stack beside a baseline.",
    "conform": "Test a stack against the rules of the specs.",
    "connect": "Call a server, and draw what happened.",
    "demo": "Show what each optimisation saves.",
    "interop": "Test real stacks against each other.",
    "keys": "Make, inspect and rotate the ticket keys.",
    "lint": "Check an offer or an answer.",
    "probe": "Find how many round trips a server's calls take.",
    "relay": "Route each call's packets to its transceiver.",
    "serve": "Answer calls, and echo their messages and audio.",
    "simulate": "Simulate a call's set-up.",
    "sweep": "Simulate calls for every combination of settings.",
    "trace": "Explain a call's set-up from a capture.",
    "transceiver": "Terminate WebRTC, and pass calls to a backend.",
}
"""For `warp --help`, which would take five times as long if it imported every command."""


class _Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        absent = () if sys.platform == "linux" else _LINUX_ONLY
        summaries = _SUMMARIES | dict.fromkeys(absent, "Needs Linux.")
        rows = [
            (name, summaries.get(name) or self.get_command(ctx, name).get_short_help_str())
            for name in self.list_commands(ctx)
        ]
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    def list_commands(self, ctx: Any) -> list[str]:
        return sorted(entry_points(group=_GROUP).names)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        for entry in entry_points(group=_GROUP, name=cmd_name):
            absent = cmd_name in _LINUX_ONLY and sys.platform != "linux"
            command = typer.main.get_command(_stand_in(cmd_name) if absent else entry.load())
            command.name = cmd_name
            if not gc.isenabled():
                gc.freeze()  # What the imports made lives on, so no collection need look at it.
                gc.enable()
            return command
        return None


def command_app() -> typer.Typer:
    """The `app` of a subcommand's module."""
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _stand_in(name: str) -> typer.Typer:
    stand_in = command_app()
    anything = {"allow_extra_args": True, "ignore_unknown_options": True}
    stand_in.command(help="Needs Linux.", context_settings=anything)(
        lambda: linux_only(f"warp {name}")
    )
    return stand_in


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("warp-webrtc"))
        raise typer.Exit


app = command_app()


@app.callback(cls=_Commands, no_args_is_help=True)
def _warp(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """WebRTC set-up in one round trip: simulate it, serve it, trace it, test it."""


def main() -> None:
    gc.disable()  # Until the subcommand is loaded: collecting during imports slows every start.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A pipe on Windows has a legacy code page.
    try:
        try:
            app(prog_name="warp")
        finally:
            print(end="", flush=True)
    except OSError as error:  # What no command foresees, such as a full disk under its output.
        where = f"{error.filename}: " if error.filename else ""
        if where and error.filename == os.environ.get("SSLKEYLOGFILE"):
            where = f"SSLKEYLOGFILE={where}"
        if not isinstance(error, BrokenPipeError):
            print(printable(f"warp: {where}{error.strerror or error}"), file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
        sys.exit(BAD_INPUT)
