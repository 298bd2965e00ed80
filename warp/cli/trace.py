"""`warp trace`: where a handshake's time went, and why it failed."""

import gc
import json
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple, TypeVar

import typer
from rich.console import Console

from warp.cli import command_app
from warp.cli.output import FAILED, fail, print_json
from warp.parameters import Description
from warp.text import printable
from warp.trace import Analysis, Finding, analyse_file, render
from warp.trace.capture import CaptureError
from warp.trace.capture.container import MAX_KEYLOG_SIZE
from warp.trace.capture.live import until_interrupted

_STDIN = "-"
_LARGE = 2 << 20
"""Bytes. A smaller file is read before a progress bar could be."""

_VANTAGE = Finding(
    "different-starts",
    "info",
    "One capture starts as a packet leaves, the other as one arrives, half a round trip after it "
    "left. The changes in time are off by that much.",
    "Capture both calls at the same side.",
    evidence="inferred",
)

_T = TypeVar("_T")

app = command_app()


class _Traced(NamedTuple):
    name: str
    analysis: Analysis


@app.command()
def main(
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="pcap or pcapng, maybe gzipped; - is standard input."),
    ],
    other: Annotated[
        str | None, typer.Argument(metavar="[OTHER]", help="A second capture, to compare.")
    ] = None,
    offer: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="The SDP offer, or its JSON.")
    ] = None,
    answer: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="The SDP answer, or its JSON.")
    ] = None,
    keylog: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="An SSLKEYLOGFILE, to decrypt DTLS.")
    ] = None,
    call: Annotated[
        list[int] | None, typer.Option(metavar="N", min=1, help="Only this call, counted from 1.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the report as one page.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 unless there are calls, and all connected.")
    ] = False,
) -> None:
    """Say where a handshake's time went, and why it failed.

    \b
    Live; Ctrl-C ends the capture and prints the report:
      tcpdump -U -i any -w - udp | warp trace -

    With two captures, give --offer, --answer or --call once for both, or twice, in order.
    """
    gc.freeze()  # Spares the collector the imported modules, during the run and at exit.
    files = [file] if other is None else [file, other]
    if files.count(_STDIN) > 1:
        fail("only one of the two captures can come from standard input")
    if html:
        inputs = [*map(Path, files), *(offer or ()), *(answer or ()), *(keylog or ())]
        _refuse_to_overwrite(html, inputs)
    offers = _for_each(files, "--offer", [_read_sdp(path, "offer") for path in offer or ()])
    answers = _for_each(files, "--answer", [_read_sdp(path, "answer") for path in answer or ()])
    secrets = "\n".join(map(_read_keylog, keylog or ()))
    if other is not None:
        _for_each(files, "--call", call or [])
    traced = [
        _Traced(name, _analyse(files[index], offers[index], answers[index], secrets))
        for index, name in enumerate(_names(files))
    ]
    show = _report if other is None else _compare
    page, outcomes = show(traced, call or [], as_json)
    if html:
        try:
            html.write_text(page(), encoding="utf-8")
        except OSError as error:
            fail(f"cannot write {html}: {error.strerror}")
    if strict and outcomes != {"connected"}:
        raise typer.Exit(FAILED)


_Shown = tuple[Callable[[], str], set[str]]
"""What makes the page, and the outcomes of the calls that were asked about."""


def _report(traced: Sequence[_Traced], calls: Sequence[int], as_json: bool) -> _Shown:
    name, analysis = traced[0]
    calls = sorted(set(calls))
    chosen = tuple(_side(traced[0], number).session for number in calls) or analysis.sessions
    if as_json:
        print_json(replace(analysis, sessions=chosen).to_json())
    else:
        render.print_report(analysis, Console(), calls)
    return lambda: render.html(analysis, name, calls), {session.outcome for session in chosen}


def _compare(traced: Sequence[_Traced], calls: Sequence[int], as_json: bool) -> _Shown:
    first, second = map(_side, traced, _for_each(traced, "--call", calls))
    notes: list[Finding] = [
        replace(finding, message=f"{name}: {finding.message}")
        for name, analysis in traced
        for finding in analysis.findings
    ]
    if len({side.session.steps[0].sender for side in (first, second) if side.session.steps}) > 1:
        notes.append(_VANTAGE)
    if as_json:
        captures = [
            {"name": side.name, **replace(analysis, sessions=(side.session,)).to_json()}
            for side, (_, analysis) in zip((first, second), traced, strict=True)
        ]
        print_json({"captures": captures})
    else:
        render.print_comparison(first, second, Console(), notes)
    outcomes: set[str] = {first.session.outcome, second.session.outcome}
    return lambda: render.comparison_html(first, second, notes), outcomes


def _side(traced: _Traced, number: int | None) -> render.Side:
    name, analysis = traced
    total = len(analysis.sessions)
    if not total:
        fail(f"there is no call in {name}")
    if number is None and total > 1:
        fail(f"{name} has {total} calls; choose one with --call")
    if number is not None and number > total:
        fail(f"there is no call {number} in {name}, which has {total}")
    name += f" (call {number})" if total > 1 else ""
    return render.Side(name, analysis.sessions[(number or 1) - 1])


def _for_each(captures: Sequence[object], option: str, values: Sequence[_T]) -> list[_T | None]:
    if len(values) > len(captures):
        fail(f"{option} is given {len(values)} times, which is more than once for each capture")
    return list(values) if len(values) > 1 else [values[0] if values else None] * len(captures)


def _names(files: Sequence[str]) -> list[str]:
    """The shortest part of each path that tells them apart."""
    paths = [Path("standard input" if file == _STDIN else file) for file in files]
    for names in [path.name for path in paths], [path.parent.name for path in paths]:
        if all(names) and len(set(names)) == len(names):
            return names
    return list(files)


def _refuse_to_overwrite(output: Path, inputs: Sequence[Path]) -> None:
    for path in inputs:
        if os.path.exists(output) and os.path.exists(path) and output.samefile(path):
            fail(f"--html would overwrite {path}, which is an input")


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")


def _read_sdp(path: Path, role: str) -> Description:
    from warp import sdp  # Most runs have no SDP, and do without its import time.

    with _opened(path) as file:
        try:
            description = sdp.parse(sdp.read_text(file))
        except sdp.SdpError as error:
            fail(f"the {role} in {path}: {error}")
    if description.type not in (None, role):
        fail(f"{path} is an {description.type}, but was given as --{role}")
    return description


def _read_keylog(path: Path) -> str:
    with _opened(path) as file:
        data = file.read(MAX_KEYLOG_SIZE + 1)
    if len(data) > MAX_KEYLOG_SIZE:
        fail(f"the key log {path} is larger than {MAX_KEYLOG_SIZE >> 20} MiB")
    if not data.strip():
        note = f"the key log {path} is empty; Chromium logs no keys for WebRTC"
        print(f"warp: {printable(note)}", file=sys.stderr)
    return data.decode(json.detect_encoding(data), "replace")


def _analyse(
    path: str, offer: Description | None, answer: Description | None, keylog: str
) -> Analysis:
    if offer and answer and answer.transport.setup == "actpass" != offer.transport.setup:
        fail("--offer and --answer are the wrong way round: it is the offer that has actpass")
    name = "standard input" if path == _STDIN else path
    with ExitStack() as stack:
        file = sys.stdin.buffer if path == _STDIN else stack.enter_context(_opened(Path(path)))
        if file.isatty():
            fail(f"{name} is a terminal; pipe a capture in: tcpdump -U -w - udp | warp trace -")
        status = os.fstat(file.fileno())
        size = status.st_size if stat.S_ISREG(status.st_mode) else None
        if size is None:
            file = stack.enter_context(until_interrupted(file))
        progress = None
        if sys.stderr.isatty() and (size is None or size > _LARGE):
            progress = stack.enter_context(_progress(size))
        try:
            return analyse_file(file, offer=offer, answer=answer, keylog=keylog, progress=progress)
        except CaptureError as error:
            fail(f"{name} is not a capture: {error}")


@contextmanager
def _progress(size: int | None) -> Iterator[Callable[[int], None]]:
    from rich import progress  # Small files do without its import time.

    columns: list[str | progress.ProgressColumn] = (
        ["Reading", progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()]
        if size
        else [progress.SpinnerColumn(), progress.FileSizeColumn(), "read; Ctrl-C gives the report"]
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("", total=size)
        yield lambda count: display.update(task, completed=count)
