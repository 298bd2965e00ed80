"""The sweeps behind the results page, and the table that each becomes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from interop.settings import BASELINES
from interop.sweep.estimates import Estimate
from interop.sweep.grid import Cell, crossed

Settings = Mapping[str, str]
Rows = Iterator[Sequence[str]]

FIRST, REPLY, BOTH = "client_first_message_ms", "reply_ms", "both_messages_ms"
_REAL = {"network": "real"}
_STEPS = {
    "Ordinary": {"setup": "ordinary"},
    "+ DTLS 1.3": {"sped": "off", "snap": "off", "dcep": "on"},
    "+ SPED": {"snap": "off", "dcep": "on"},
    "+ SNAP": {"dcep": "on"},
    "+ negotiated channel": {},
    "+ ticket": {"instant": "on"},
}
_PROTOCOLS = {
    "warp": "WARP",
    "ordinary": "Ordinary WebRTC",
    "websocket": "WebSocket",
    "webtransport": "WebTransport",
}
_STACKS = {
    "Our stack": {},
    "Chromium with the trials": {"client": "chromium"},
    "The same with X25519": {"client": "chromium", "pq": "off"},
    "Chromium as shipped": {"client": "chromium-stock"},
    "Firefox": {"client": "firefox"},
    "aiortc": {"client": "aiortc"},
    "GStreamer": {"client": "gstreamer"},
    "libdatachannel": {"client": "libdatachannel"},
    "Pion v4": {"client": "pion"},
    "Pion v5": {"client": "pion-v5"},
    "str0m": {"client": "str0m", "max_username": "128"},
    "webrtc-rs": {"client": "webrtc-rs"},
    "werift": {"client": "werift"},
}


class Lookup(Protocol):
    """Gives the figures of the cell with these settings, from this many calls."""

    def __call__(self, settings: Settings, runs: int) -> Cell: ...


@dataclass(frozen=True, slots=True)
class Studies:
    """The sizes of the sweeps. Each method yields the rows of a table, the heading first."""

    stacks: Sequence[str] = tuple(_STACKS)
    models: Sequence[str] = ("chromium", "chromium-stock")
    rtts: Sequence[str] = ("50", "100", "200", "400")
    bandwidths: Sequence[str] = ("128", "512", "unlimited")
    lossy_rtts: Sequence[str] = ("50", "200")
    losses: Sequence[str] = ("0.1", "0.25")
    rtt: str = "200"
    """The path of the tables that have only one."""
    lossless_runs: int = 7
    lossy_runs: int = 150
    module_runs: int = 600
    baseline_runs: int = 80
    simulated_runs: int = 500

    @property
    def figure_axes(self) -> Mapping[str, Sequence[str]]:
        """The sweep that is drawn."""
        varied = {"rtt": self.rtts, "setup": list(_PROTOCOLS), "instant": ["off", "on"]}
        return {**varied, "network": ["real"], "client": ["chromium"]}

    def figure(self, cell: Lookup) -> list[Cell]:
        """The cells of that sweep."""
        return [cell(each, self.lossless_runs) for each in crossed(self.figure_axes)]

    def protocols(self, cell: Lookup) -> Rows:
        """WARP beside the other ways for a page to reach a server."""
        loss = self.losses[0]
        lossy_columns = (f"Reply at {float(loss):.0%} loss, {name}" for name in ("p50", "p95"))
        yield "Protocol", "Ticket", "First message", "Reply", *lossy_columns
        base = {**_REAL, "client": "chromium", "rtt": self.rtt}
        rows = [
            (label, base | {"setup": setup, "instant": instant})
            for setup, label in _PROTOCOLS.items()
            for instant in ("off", "on")
        ]
        rows.insert(2, ("WARP, through our browser module", rows[1][1] | {"module": "on"}))
        for label, settings in rows:
            clean = cell(settings, self.lossless_runs)
            lossy = cell(settings | {"loss": loss}, self.baseline_runs)
            ticket = "yes" if settings["instant"] == "on" else "no"
            if ticket == "yes" and settings["setup"] in BASELINES:
                resumed = sum(call.note == "resumed" for call in lossy.samples)
                ticket = f"resumed in {resumed} of {lossy.runs}"
            figures = [clean.measures[name]["p50"] for name in (FIRST, REPLY)]
            figures += [lossy.measures[REPLY][name] for name in ("p50", "p95")]
            yield label, ticket, *map(_interval, figures)

    def module(self, cell: Lookup) -> Rows:
        """What the browser module's probes save on the worst path."""
        yield "Client", "Reply, p50", "Reply, p95"
        base = {**_REAL, "client": "chromium", "instant": "on", "rtt": self.rtt}
        for label, more in ("A bare peer connection", {}), ("Our module", {"module": "on"}):
            reply = cell(base | {"loss": self.losses[-1]} | more, self.module_runs).measures[REPLY]
            yield label, _interval(reply["p50"]), _interval(reply["p95"])

    def parts(self, cell: Lookup) -> Rows:
        """What each optimisation saves each client."""
        yield "Client", *_STEPS
        for name in self.stacks:
            base = {**_REAL, **_STACKS[name], "rtt": self.rtt}
            cells = [cell(base | step, self.lossless_runs) for step in _STEPS.values()]
            yield name, *(_ms(each.measures[FIRST]["p50"].value) for each in cells)

    def lossless(self, cell: Lookup) -> Rows:
        """The simulator against the browser, without loss."""
        yield "RTT", "kbit/s", *(f"`{m}`, {n}" for m in self.models for n in ("first", "both"))
        for path in crossed({"rtt": self.rtts, "bandwidth": self.bandwidths}):
            row = list(path.values())
            for client in self.models:
                settings = {**path, "client": client, "instant": "on"}
                real, model = cell(settings | _REAL, self.lossless_runs), cell(settings, 1)
                for name in FIRST, BOTH:
                    ours, true = (each.measures[name]["p50"].value for each in (model, real))
                    row.append(f"{_ms(ours)} / {_ms(true)} ({_error(ours, true)})")
            yield row

    def lossy(self, cell: Lookup) -> Rows:
        """The simulator against the browser, under loss."""
        columns = (f"{p}{n}" for p in ("p50", "p95") for n in (" simulated", " real", " error"))
        yield "Client", "RTT", "Loss", *columns, "Failed, simulated / real"
        for path in crossed({"client": self.models, "rtt": self.lossy_rtts, "loss": self.losses}):
            settings = {**path, "instant": "on"}
            pair = cell(settings, self.simulated_runs), cell(settings | _REAL, self.lossy_runs)
            row = [f"`{path['client']}`", path["rtt"], f"{float(path['loss']):.0%}"]
            for statistic in "p50", "p95":
                ours, true = (each.measures[BOTH][statistic] for each in pair)
                row += _interval(ours), _interval(true), _error(ours.value, true.value)
            yield *row, " / ".join(f"{each.failed / each.runs:.1%}" for each in pair)

    def ours(self, cell: Lookup) -> Rows:
        """Our stack at both ends, simulated, under loss."""
        set_ups = {
            "WARP": {},
            "WARP, post-quantum": {"pq": "on"},
            "WARP with DTLS 1.2": {"dtls": "1.2"},
            "Ordinary WebRTC": {"setup": "ordinary"},
        }
        losses = [f"{float(loss):.0%}" for loss in self.losses]
        worst = f"A message each way, {losses[-1]}"
        yield "Set-up", "DTLS, no loss", *(f"DTLS, {loss}" for loss in losses), worst, "Its bytes"
        for label, settings in set_ups.items():
            clean = cell(settings, 1).measures["dtls_done_ms"]["p50"].value
            cells = [cell(settings | {"loss": loss}, self.simulated_runs) for loss in self.losses]
            spreads = [each.measures["dtls_done_ms"] for each in cells]
            spreads += [cells[-1].measures[name] for name in (BOTH, "setup_bytes")]
            pairs = (f"{_ms(each['p50'].value)} / {_ms(each['p95'].value)}" for each in spreads)
            yield label, _ms(clean), *pairs


QUICK = Studies(
    stacks=("Our stack",),
    models=("chromium",),
    rtts=("50", "100"),
    bandwidths=("512",),
    lossy_rtts=("50",),
    losses=("0.02",),
    rtt="50",
    lossless_runs=1,
    lossy_runs=2,
    module_runs=2,
    baseline_runs=1,
    simulated_runs=5,
)
"""Enough to show that every table and the figure can still be made."""


def _ms(value: float) -> str:
    return "∞" if value == math.inf else f"{value:,.0f}"


def _interval(estimate: Estimate) -> str:
    return "{} [{}, {}]".format(*map(_ms, estimate))


def _error(simulated: float, real: float) -> str:
    return f"{simulated / real - 1:+z.0%}" if max(simulated, real) < math.inf else "–"
