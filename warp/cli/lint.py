"""`warp lint`: what an offer and an answer will negotiate, and what is wrong with them."""

import io
import re
import sys
from contextlib import nullcontext
from typing import Annotated, BinaryIO

import typer

from warp import sdp
from warp.cli import command_app
from warp.cli.output import FAILED, fail, print_json
from warp.lint import lint
from warp.lint.render import render

_DUMP = re.compile(rb'\A\x1f\x8b|\ARTCStatsDump|"(getUserMedia|PeerConnections)"\s*:')

app = command_app()


@app.command()
def main(
    offer: Annotated[
        str,
        typer.Argument(
            metavar="OFFER", help="SDP, its JSON or a webrtc-internals dump; - is standard input."
        ),
    ],
    answer: Annotated[
        str | None, typer.Argument(metavar="[ANSWER]", help="By default, a WARP server's.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on warnings too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    call: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Which call of a dump, counted from 1.")
    ] = None,
) -> None:
    """Check SDP: what it negotiates, the round trips to expect, and mistakes."""
    if offer == answer == "-":
        fail("only one of the two can come from standard input")
    try:
        texts = _read(offer, call)
        report = lint(*texts) if answer is None else lint(texts[0], _read(answer, call)[-1])
    except sdp.SdpError as error:
        fail(str(error))
    if as_json:
        print_json(report.to_json())
    else:
        names = {"offer": "-" if len(texts) > 1 else offer, "answer": answer or "-"}
        print(render(report, {key: key if name == "-" else name for key, name in names.items()}))
    if not report.ok or (strict and any(f.severity == "warning" for f in report.findings)):
        raise typer.Exit(FAILED)


def _read(path: str, call: int | None) -> list[str]:
    """One description; from a dump, the offer and its answer."""
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as source:
            file = io.BufferedReader(source)  # type: ignore[type-var]
            return _descriptions(file, call) if _DUMP.search(file.peek()) else [sdp.read_text(file)]
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")


def _descriptions(file: BinaryIO, call: int | None) -> list[str]:
    from warp.trace import CaptureError, dump  # SDP does without the tracer's import time.

    try:
        calls = dump.read_dump(dump.Source(file))
    except CaptureError as error:
        fail(f"this is neither SDP nor a dump: {error}")
    if call is None and len(calls) > 1:
        fail(f"the dump has {len(calls)} calls; choose one with --call")
    found = calls[(call or 1) - 1].descriptions() if (call or 1) <= len(calls) else {}
    if "offer" not in found:
        fail(f"the dump has no offer of a call {call or 1}")
    return [text for _, text in found.values()]
