"""A policy of one's own for repeating flights, compared with the default in the simulator.

python examples/repeat_policy.py --runs 200
warp sweep loss=0,0.1,0.25 config.repeat_policy=default,examples/repeat_policy.py:until_answered
"""

import argparse
from statistics import mean, quantiles

from warp import Config
from warp.policy import Repeat, adaptive_repeats
from warp.sim import Link, Scenario, run_call


def until_answered(repeat: Repeat) -> float | None:
    """Repeat with every check while the path is unknown or lossy, and otherwise not at all."""
    return repeat.interval if repeat.rtt is None or repeat.loss_seen else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="calls for each row")
    count = max(2, parser.parse_args().runs)
    print("policy            loss  p95 ms  mean bytes")
    for policy in adaptive_repeats, until_answered:
        for loss in 0, 0.25:
            client, server = Config(repeat_policy=policy), Config.server(repeat_policy=policy)
            scenario = Scenario(link=Link(loss=loss), client=client, server=server)
            runs = [run_call(scenario, seed) for seed in range(count)]
            times = [run.both_messages or scenario.timeout for run in runs]  # Failures count too.
            p95 = 1000 * quantiles(times, n=20, method="inclusive")[-1]
            size = mean(run.setup_bytes for run in runs)
            print(f"{policy.__name__:17} {loss:4.0%} {p95:7.0f} {size:11.0f}")


if __name__ == "__main__":
    main()
