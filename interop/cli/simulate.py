"""`warp simulate`: two real stacks on a virtual clock."""

from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table

from interop.cli._table import plain_table
from interop.simulation import Summary, Switches, analyse, simulate, summarise
from warp.cli import command_app
from warp.cli.output import FAILED, fail, print_json
from warp.sim import Link, Run
from warp.trace.render import print_ladder

MAX_RTT_MS = 20_000
MAX_RUNS = 1_000_000

_LABELS = {
    "dtls_done_ms": "Both have finished DTLS",
    "client_first_message_ms": "The client has a message",
    "server_first_message_ms": "The server has a message",
    "both_messages_ms": "Both have a message",
}

app = command_app()


class Version(StrEnum):
    DTLS_1_2 = "1.2"
    DTLS_1_3 = "1.3"


@app.command("simulate")
def command(
    rtt: Annotated[float, typer.Option(metavar="MS", help="The round-trip time.")] = 200,
    loss: Annotated[
        float, typer.Option(metavar="FRACTION", help="Of datagrams, each way: 0.25 is 25%.")
    ] = 0,
    seed: Annotated[int, typer.Option(metavar="N", help="The first run's; each run adds 1.")] = 0,
    runs: Annotated[int, typer.Option(metavar="N", help="How many calls to sum up.")] = 1,
    dtls: Annotated[Version, typer.Option(help="The DTLS version.")] = Version.DTLS_1_3,
    sped: Annotated[bool, typer.Option(help="Carry DTLS in the ICE checks.")] = True,
    snap: Annotated[bool, typer.Option(help="Put SCTP's INIT in the SDP.")] = True,
    dcep: Annotated[bool, typer.Option("--dcep", help="Open the channel in band.")] = False,
    pq: Annotated[bool, typer.Option("--pq", help="Use X25519MLKEM768.")] = False,
    instant: Annotated[bool, typer.Option("--instant", help="Start from a ticket.")] = False,
    pcap: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the first run as pcapng, with keys.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Simulate a call's set-up between two real stacks. Times run from the click."""
    if not 0 <= rtt <= MAX_RTT_MS:
        fail(f"--rtt must be from 0 to {MAX_RTT_MS} ms")
    if not 0 <= loss <= 1:
        fail("--loss must be a fraction from 0 to 1, such as 0.25 for 25%")
    if not 1 <= runs <= MAX_RUNS:
        fail(f"--runs must be from 1 to {MAX_RUNS}")
    if seed < 0:  # `random` drops the sign, so runs would repeat each other.
        fail("--seed must not be negative")
    if pq and dtls is Version.DTLS_1_2:
        fail("--pq needs DTLS 1.3: the hybrid group does not exist in 1.2")
    switches = Switches(
        dtls=dtls.value, sped=sped, snap=snap, dcep=dcep, post_quantum=pq, instant=instant
    )
    scenario = switches.scenario(Link(rtt=rtt / 1000, loss=loss))
    first = simulate(scenario, seed, linger=scenario.link.rtt)
    if pcap:
        _save(first, pcap)
    errors = Console(stderr=True)
    seeds = track(
        range(seed + 1, seed + runs),
        "Simulating",
        console=errors,
        transient=True,
        disable=runs == 1 or not errors.is_terminal,
    )
    summary = summarise(chain([first], (simulate(scenario, other) for other in seeds)))
    if as_json:
        counts = {"runs": summary.runs, "failed": summary.failed, "failures": summary.failures}
        print_json({**counts, **summary.measures})
    else:
        _print(first, summary, rtt, seed, instant)
    if summary.failed:
        raise typer.Exit(FAILED)


def _save(run: Run, path: Path) -> None:
    try:
        with path.open("wb") as file:
            run.write_pcapng(file)
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")


def _print(first: Run, summary: Summary, rtt: float, seed: int, instant: bool) -> None:
    console = Console(highlight=False, markup=False)
    before = "with a ticket in hand" if instant else f"after {rtt:g} ms of signalling"
    console.print(f"Seed {seed} as the client sees it, {before}. The click is at 0.\n")
    for session in analyse(first).sessions:
        print_ladder(session, console, origin=0.0)
    console.print()
    if summary.failed < summary.runs:
        console.print(_table(summary, rtt))
        if summary.runs > 1:
            console.print(f"\nOver the {summary.runs - summary.failed:,} calls that succeeded.")
    if summary.first_failure is None:
        return
    if summary.runs == 1:
        console.print(f"The call failed: {first.reason or 'timeout: neither side gave up'}.")
    else:
        causes = ", ".join(f"{count:,} {code}" for code, count in summary.failures.items())
        console.print(f"{summary.failed:,} of {summary.runs:,} failed: {causes}.")
        console.print(f"The first to fail has --seed {seed + summary.first_failure}.")


def _table(summary: Summary, rtt: float) -> Table:
    keys = ["p50", "p95", "mean"] if summary.runs > 1 else ["p50"]
    table = plain_table(
        "From the click", *([*keys, "p50 in RTTs"] if summary.runs > 1 else ["time", "round trips"])
    )
    decimals = 0 if rtt >= 20 else 1
    for name, label in _LABELS.items():
        values = [summary.measures[name][key] or 0 for key in keys]
        trips = f"{values[0] / rtt:.1f}" if rtt else ""
        table.add_row(label, *(f"{value:,.{decimals}f} ms" for value in values), trips)
    sizes = summary.measures["setup_bytes"]
    table.add_row("UDP payload until then", *(f"{sizes[key]:,.0f} B" for key in keys))
    return table
