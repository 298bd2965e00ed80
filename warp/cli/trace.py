"""`warp trace`: where a handshake's time went, why it failed, and how the call went on."""

import difflib
import gc
import json
import math
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple, TypeVar, cast

import typer
from rich.console import Console

from warp.cli import command_app
from warp.cli.output import FAILED, fail, print_json
from warp.parameters import Description
from warp.text import printable
from warp.trace import Analysis, Finding, Session, analyse_file, gates, render
from warp.trace.capture import CaptureError
from warp.trace.capture.container import MAX_KEYLOG_SIZE
from warp.trace.capture.live import until_interrupted
from warp.trace.render.comparison import caveats
from warp.trace.summary import summarise, write_csv

_STDIN = "-"
_LARGE = 2 << 20
"""Bytes. A smaller file is read before a progress bar could be."""
_MAX_BREACHES = 20
_MAX_INDENTED = 5

_T = TypeVar("_T")

app = command_app()


class _Traced(NamedTuple):
    name: str
    analysis: Analysis


class _Report(NamedTuple):
    calls: dict[int, Session]
    """Those that were asked about, by number. Two that are compared are 1 and 2."""
    notes: Sequence[Finding]
    page: Callable[[], str]
    json: Callable[[], dict[str, Any]]
    show: Callable[[Console], None]


@app.command()
def main(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="pcap, pcapng or a webrtc-internals dump, maybe gzipped; - is standard input.",
        ),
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
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a row for each call.")
    ] = None,
    export: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.pcapng",
            help="Also write a copy in which Wireshark shows embedded DTLS, SCTP and the findings.",
        ),
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(metavar="sped|snap|dtls1.3", help="Exit 1 unless every call used it."),
    ] = None,
    max_round_trips: Annotated[
        float | None, typer.Option(metavar="N", min=0, help="Exit 1 if a set-up took more.")
    ] = None,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(metavar="CODE|SEVERITY", help="Exit 1 on such a finding, or a graver one."),
    ] = None,
) -> None:
    """Say where a handshake's time went, why it failed, and how the call went on.

    \b
    Live; Ctrl-C ends the capture and prints the report:
      tcpdump -U -i any -w - udp | warp trace -

    With two captures, give --offer, --answer or --call once for both, or twice, in order.
    """
    gc.freeze()  # Spares the collector the imported modules, during the run and at exit.
    gc.set_threshold(20_000)  # A report is many small objects that all stay.
    files, calls = [file] if other is None else [file, other], call or []
    if files.count(_STDIN) > 1:
        fail("only one of the two captures can come from standard input")
    if other is not None and export:
        fail("--export takes one capture")
    demands = _gates(require or (), max_round_trips, fail_on or ())
    inputs = [*map(Path, files), *(offer or ()), *(answer or ()), *(keylog or ())]
    _refuse_to_overwrite({"--html": html, "--csv": csv, "--export": export}, inputs)
    offers = _for_each(files, "--offer", [_read_sdp(path, "offer") for path in offer or ()])
    answers = _for_each(files, "--answer", [_read_sdp(path, "answer") for path in answer or ()])
    secrets = "\n".join(map(_read_keylog, keylog or ()))
    if other is not None:
        _for_each(files, "--call", calls)
    traced = [
        _Traced(name, _analyse(files[i], offers[i], answers[i], secrets, calls, export))
        for i, name in enumerate(_names(files))
    ]
    report = _report(traced[0], calls) if other is None else _compare(traced, calls)
    breaches = demands.breaches(report.calls, report.notes)
    try:  # The files come first, as standard output may be a pipe that closes.
        if html:
            with _created(html, "w", encoding="utf-8") as page:
                page.write(report.page())
        if csv:
            with _created(csv, "w", encoding="utf-8", newline="") as table:
                write_csv(table, report.calls.items())
    finally:
        _print(report, breaches if demands else None, as_json)
    if breaches or (strict and {s.outcome for s in report.calls.values()} != {"connected"}):
        raise typer.Exit(FAILED)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, which here means that a gate was broken."""
        raise BrokenPipeError


def _print(report: _Report, breaches: list[gates.Breach] | None, as_json: bool) -> None:
    try:
        if not as_json:
            report.show(_Console())
        elif breaches is None:
            _print_json(report.json())
        else:
            _print_json({**report.json(), "breaches": [each._asdict() for each in breaches]})
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    with suppress(BrokenPipeError):
        for number, gate, message in (breaches or [])[:_MAX_BREACHES]:
            subject = "the capture" if number is None else f"call {number}"
            print(printable(f"warp: {subject} breaks {gate}: {message}"), file=sys.stderr)
        if (more := len(breaches or ()) - _MAX_BREACHES) > 0:
            print(f"warp: and {more:,} more; --json lists all", file=sys.stderr)


def _print_json(report: dict[str, Any]) -> None:
    """Many sessions come as an iterator, and get a line each, so that they are never all held."""
    if not isinstance(report.get("sessions"), Iterator):
        print_json(report)
        return
    sessions = report.pop("sessions")
    print(json.dumps(report, allow_nan=False).removesuffix("}"), end=', "sessions": [')
    for index, session in enumerate(sessions):
        print(",\n" if index else "\n", json.dumps(session, allow_nan=False), sep="", end="")
    print("\n]}")


def _gates(
    require: Sequence[str], round_trips: float | None, fail_on: Sequence[str]
) -> gates.Gates:
    if round_trips is not None and not math.isfinite(round_trips):
        fail("--max-round-trips takes a number")
    return gates.Gates(
        _among("--require", require, [*gates.FEATURES]),
        round_trips,
        _among("--fail-on", fail_on, [*gates.SEVERITIES, *gates.CODES]),
    )


def _among(option: str, values: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    names = tuple(name.strip().lower() for value in values for name in value.split(","))
    for name in names:
        if name not in known:
            likely = difflib.get_close_matches(name, known) or known[:3]
            fail(f"{option} does not know '{name}'; try {' or '.join(likely)}")
    return names


def _report(traced: _Traced, calls: Sequence[int]) -> _Report:
    name, analysis = traced
    calls = sorted(set(calls))
    chosen = {n: _side(traced, n).session for n in calls} or dict(enumerate(analysis.sessions, 1))

    def as_json() -> dict[str, Any]:
        summary = summarise(analysis.sessions, calls).to_json()
        sessions = map(Session.to_json, chosen.values())
        plain = {**replace(analysis, sessions=()).to_json(), "summary": summary}
        return plain | {"sessions": sessions if len(chosen) > _MAX_INDENTED else list(sessions)}

    page = partial(render.html, analysis, name, calls)
    show = partial(render.print_report, analysis, calls=calls)
    return _Report(chosen, analysis.findings, page, as_json, show)


def _compare(traced: Sequence[_Traced], calls: Sequence[int]) -> _Report:
    first, second = map(_side, traced, _for_each(traced, "--call", calls))
    notes = [
        replace(finding, message=f"{name}: {finding.message}")
        for name, analysis in traced
        for finding in analysis.findings
    ]
    notes += caveats(first, second)

    def as_json() -> dict[str, Any]:
        captures = [
            {"name": side.name, **replace(analysis, sessions=(side.session,)).to_json()}
            for side, (_, analysis) in zip((first, second), traced, strict=True)
        ]
        return {"captures": captures}

    page = partial(render.comparison_html, first, second, notes)
    show = partial(render.print_comparison, first, second, notes=notes)
    return _Report({1: first.session, 2: second.session}, notes, page, as_json, show)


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
    """A file with its folder, as many are called capture.pcap. For two, what tells them apart."""
    paths = [Path("standard input") if file == _STDIN else Path(file).absolute() for file in files]
    if len(paths) == 1:
        return [str(Path(paths[0].parent.name, paths[0].name))]
    for names in [path.name for path in paths], [path.parent.name for path in paths], files:
        if all(names) and len(set(names)) == len(names):
            return list(names)
    return [f"{file} ({place})" for file, place in zip(files, ("first", "second"), strict=True)]


def _refuse_to_overwrite(outputs: dict[str, Path | None], inputs: Sequence[Path]) -> None:
    given = {option: path for option, path in outputs.items() if path}
    if len(set(map(os.path.realpath, given.values()))) < len(given):
        fail(f"{' and '.join(given)} need a file each")
    for option, output in given.items():
        for path in inputs:
            if os.path.exists(output) and os.path.exists(path) and output.samefile(path):
                fail(f"{option} would overwrite {path}, which is an input")


@contextmanager
def _created(path: Path, mode: str, **options: Any) -> Iterator[Any]:
    try:
        with path.open(mode, **options) as file:
            yield file
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")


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
    path: str,
    offer: Description | None,
    answer: Description | None,
    keylog: str,
    calls: Sequence[int],
    export: Path | None,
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
        if export and size is None:  # It is read twice.
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        # An earlier export stays as it is until there is a new one.
        copy = cast(BinaryIO, stack.enter_context(tempfile.TemporaryFile())) if export else None
        inputs: dict[str, Any] = {"offer": offer, "answer": answer, "keylog": keylog}
        try:
            analysis = analyse_file(file, progress=progress, draw=calls, export=copy, **inputs)
        except CaptureError as error:
            fail(f"{name} is not a capture: {error}")
        if export and copy:
            copy.seek(0)
            with _created(export, "wb") as output:
                shutil.copyfileobj(copy, output)
        return analysis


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
