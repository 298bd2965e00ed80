"""The `warp` command.

Each subcommand is a `typer.Typer` in the `warp.commands` entry-point group, imported only when it
is used, so that `warp trace` does not pay for the server's imports.
"""

import gc
from importlib.metadata import entry_points, version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

_GROUP = "warp.commands"


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return sorted(entry_points(group=_GROUP).names)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        for entry in entry_points(group=_GROUP, name=cmd_name):
            command = typer.main.get_command(entry.load())
            command.name = cmd_name
            gc.enable()
            return command
        return None


def command_app() -> typer.Typer:
    """The `app` of a subcommand's module."""
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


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
    app(prog_name="warp")
