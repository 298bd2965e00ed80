"""Simulated calls as the commands want them: by switch, many at a time, and summed up."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from instant_connect.sim import run_instant
from warp import trace
from warp.config import Config
from warp.sim import Link, Run, Scenario, run_call

MEASURES = {
    "dtls_done_ms": "Both have finished DTLS",
    "client_first_message_ms": "The client has a message",
    "server_first_message_ms": "The server has a message",
    "both_messages_ms": "Both have a message",
    "setup_bytes": "UDP payload until then",
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Switches:
    """The options of `warp simulate`. Both sides get the same."""

    dtls: str = "1.3"
    sped: bool = True
    snap: bool = True
    dcep: bool = False
    post_quantum: bool = False
    instant: bool = False
    zero_rtt: bool = False

    def scenario(self, link: Link) -> Scenario:
        changes: dict[str, object] = {"sped": self.sped, "snap": self.snap}
        if self.dtls == "1.2":
            changes["dtls__versions"] = ("1.2",)
        if self.post_quantum:
            changes["dtls__key_shares"] = ("X25519MLKEM768",)
        return Scenario(
            link=link,
            client=Config().replace(**changes),
            server=Config.server(**changes),
            dcep=self.dcep,
            instant=self.instant or self.zero_rtt,
            zero_rtt=self.zero_rtt,
        )


ORDINARY = Switches(dtls="1.2", sped=False, snap=False, dcep=True)


def simulate(scenario: Scenario, seed: int = 0, *, linger: float = 0) -> Run:
    """One call. With `scenario.instant` it starts from a real ticket."""
    return (run_instant if scenario.instant else run_call)(scenario, seed, linger=linger)


def analyse(run: Run) -> trace.Analysis:
    """What the tracer makes of the client's capture, with the descriptions and the keys."""
    offer, answer = run.descriptions
    return trace.analyse(run.datagrams, offer=offer, answer=answer, keylog=run.keylog)


@dataclass(frozen=True, slots=True)
class Summary:
    runs: int
    failures: dict[str, int]
    """How many runs failed with each reason's code, or with `timeout` if neither side gave up."""
    measures: dict[str, dict[str, float | None]]
    """`p50`, `p95` and `mean` of each measure, over the runs that did not fail."""
    first_failure: int | None
    """The index of the first run that failed."""

    @property
    def failed(self) -> int:
        return sum(self.failures.values())


def measure(run: Run) -> list[float] | None:
    """The `MEASURES`, or None if the call failed."""
    times = run.dtls_done, run.client_first_message, run.server_first_message, run.both_messages
    known = [1000 * time for time in times if time is not None]
    return [*known, run.setup_bytes] if len(known) == len(times) else None


def summarise(runs: Iterable[Run]) -> Summary:
    columns: dict[str, list[float]] = {name: [] for name in MEASURES}
    failures: Counter[str] = Counter()
    first_failure = None
    for index, run in enumerate(runs):
        if values := measure(run):
            for column, value in zip(columns.values(), values, strict=True):
                column.append(value)
        else:
            first_failure = first_failure if failures else index
            failures[run.reason.code if run.reason else "timeout"] += 1
    total = len(columns["setup_bytes"]) + failures.total()
    measures = {name: spread(values) for name, values in columns.items()}
    return Summary(total, dict(failures.most_common()), measures, first_failure)


def spread(values: Sequence[float]) -> dict[str, float | None]:
    """Percentiles are by nearest rank, so each is a value that was really seen."""
    if not values:
        return {"p50": None, "p95": None, "mean": None}
    ordered = sorted(values)
    return {
        "p50": round(ordered[math.ceil(0.50 * len(ordered)) - 1], 3),
        "p95": round(ordered[math.ceil(0.95 * len(ordered)) - 1], 3),
        "mean": round(statistics.fmean(ordered), 3),
    }
