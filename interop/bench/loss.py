"""Set-up time under loss in the simulator, at 200 ms RTT, from the click."""

from interop.bench import Result
from interop.plot import line_chart
from interop.simulation import ORDINARY, Switches, simulate, summarise
from warp.sim import Link

_LOSSES = (0, 5, 10, 15, 20, 25)
_SET_UPS = {
    "WARP": Switches(),
    "WARP, post-quantum": Switches(post_quantum=True),
    "WARP with DTLS 1.2": Switches(dtls="1.2"),
    "Ordinary": ORDINARY,
}
_MEASURES = ("dtls_done_ms", "both_messages_ms", "setup_bytes")


def run(quick: bool) -> Result:
    runs = 100 if quick else 1000
    table = {
        name: {f"{loss}%": _cell(switches, loss, runs) for loss in _LOSSES}
        for name, switches in _SET_UPS.items()
    }
    ours, ordinary = (table[name]["25%"]["both_messages_ms"] for name in ("WARP", "Ordinary"))
    assert isinstance(ours, list) and isinstance(ordinary, list)
    unit = "ms to a message each way, p95 at 25% loss"
    details = {"runs": runs, "p50, p95": table}
    return Result(unit, ours[1], ordinary[1], "the ordinary set-up", False, details)


def plot(result: Result) -> str:
    series = {
        name: [(int(loss[:-1]), cell["both_messages_ms"][1]) for loss, cell in row.items()]
        for name, row in result.details["p50, p95"].items()
    }
    title = "A message each way at 200 ms RTT, 95th percentile"
    return line_chart(series, title=title, x_label="loss each way, %", y_label="ms", log=True)


def _cell(switches: Switches, loss: int, runs: int) -> dict[str, list[int] | int]:
    scenario = switches.scenario(Link(rtt=0.2, loss=loss / 100))
    summary = summarise(simulate(scenario, seed) for seed in range(runs if loss else 1))
    spreads = {
        name: [round(summary.measures[name][key] or 0) for key in ("p50", "p95")]
        for name in _MEASURES
    }
    return {**spreads, "failed": summary.failed}
