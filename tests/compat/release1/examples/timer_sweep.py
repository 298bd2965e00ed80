"""What does the pace of ICE checks buy under loss? Sweep it in the simulator, and plot it.

python examples/timer_sweep.py sweep.svg --runs 200
"""

import argparse
from pathlib import Path
from statistics import mean, quantiles

from interop.plot import line_chart
from warp import Config
from warp.sim import Link, Scenario, run_call

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("svg", type=Path)
parser.add_argument("--runs", type=int, default=200, help="calls for each point")
options = parser.parse_args()
if options.runs < 2:
    parser.error("--runs must be at least 2")

series: dict[str, list[tuple[float, float]]] = {}
print("loss  interval ms  p95 ms  mean bytes")
for loss in 0, 0.1, 0.25:
    for interval in 10, 30, 60, 120, 240:
        scenario = Scenario(
            link=Link(rtt=0.2, loss=loss),
            client=Config().replace(ice__check_interval=interval / 1000),
            server=Config.server(ice__check_interval=interval / 1000),
        )
        runs = [run_call(scenario, seed) for seed in range(options.runs)]
        times = [run.both_messages or scenario.timeout for run in runs]  # Failures count too.
        p95 = 1000 * quantiles(times, n=20, method="inclusive")[-1]
        print(f"{loss:4.0%} {interval:12} {p95:7.0f} {mean(r.setup_bytes for r in runs):11.0f}")
        series.setdefault(f"{loss:.0%} loss", []).append((interval, p95))

title = "Until both sides have a message, at 200 ms RTT"
options.svg.write_text(
    line_chart(series, title=title, x_label="check interval, ms", y_label="p95, ms")
)
