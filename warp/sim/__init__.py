"""Real stacks on a virtual clock and a seeded network.

`run_call` sets up one call and reports its times. `Network` is the part below it, for
experiments with other topologies and longer calls.
"""

from warp.sim.call import CallSimulation, Run, Scenario, run_call
from warp.sim.link import Link
from warp.sim.nat import Nat
from warp.sim.network import Host, Livelock, Network, Sent

__all__ = [
    "CallSimulation",
    "Host",
    "Link",
    "Livelock",
    "Nat",
    "Network",
    "Run",
    "Scenario",
    "Sent",
    "run_call",
]
