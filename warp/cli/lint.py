"""`warp lint`: what an offer and an answer will negotiate, and what is wrong with them."""

import sys
from typing import Annotated

import typer

from warp import sdp
from warp.cli import command_app
from warp.cli.output import FAILED, fail, print_json
from warp.lint import lint
from warp.lint.render import render

app = command_app()


@app.command()
def main(
    offer: Annotated[
        str, typer.Argument(metavar="OFFER", help="A file of SDP or its JSON; - is standard input.")
    ],
    answer: Annotated[
        str | None, typer.Argument(metavar="[ANSWER]", help="By default, a WARP server's.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on warnings too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check SDP: what it negotiates, the round trips to expect, and mistakes."""
    if offer == answer == "-":
        fail("only one of the two can come from standard input")
    try:
        report = lint(_read(offer), None if answer is None else _read(answer))
    except sdp.SdpError as error:
        fail(str(error))
    if as_json:
        print_json(report.to_json())
    else:
        names = {"offer": offer, "answer": answer or "-"}
        print(render(report, {key: key if name == "-" else name for key, name in names.items()}))
    if not report.ok or (strict and any(f.severity == "warning" for f in report.findings)):
        raise typer.Exit(FAILED)


def _read(path: str) -> str:
    if path == "-":
        return sdp.read_text(sys.stdin.buffer)
    try:
        with open(path, "rb") as file:
            return sdp.read_text(file)
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")
