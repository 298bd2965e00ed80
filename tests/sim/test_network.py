import itertools
import statistics

import pytest

from warp.sim import Link, Nat, Scenario, run_call
from warp.sim.link import Direction
from warp.wire import Datagram

A, B, C = ("10.0.0.1", 1), ("192.0.2.1", 1), ("192.0.2.2", 1)


def fates(link, count=20_000, size=100):
    direction = Direction(seed=1)
    return [direction.carry(link, n, Datagram(n / 1000, A, B, bytes(size))) for n in range(count)]


@pytest.mark.parametrize(("burst", "length"), [(None, 1 / 0.75), (4, 4)])
def test_loss_has_the_stated_rate_and_burst_length(burst, length):
    lost = [why is not None for why, _ in fates(Link(loss=0.25, burst=burst))]
    assert statistics.fmean(lost) == pytest.approx(0.25, abs=0.02)
    bursts = [len(list(run)) for is_lost, run in itertools.groupby(lost) if is_lost]
    assert statistics.fmean(bursts) == pytest.approx(length, rel=0.1)


def test_jitter_keeps_the_order_and_reordering_does_not():
    for link, ordered in (Link(jitter=0.02), True), (Link(reorder=0.1), False):
        times = [arrivals[0] for _, arrivals in fates(link, 500)]
        assert (times == sorted(times)) is ordered


def test_the_mtu_counts_ip_and_udp_headers():
    assert fates(Link(mtu=1280), 1, size=1252)[0][0] is None
    assert fates(Link(mtu=1280), 1, size=1253)[0][0] == "mtu"


@pytest.mark.parametrize(
    ("kind", "strangers_pass", "one_mapping"),
    [("open", True, True), ("restricted", False, True), ("symmetric", False, False)],
)
def test_nat_kinds(kind, strangers_pass, one_mapping):
    nat = Nat("198.51.100.1", kind)
    public = nat.outbound(A, B)
    assert nat.inbound(B, public) == A
    assert (nat.inbound(C, public) == A) is strangers_pass
    assert (nat.outbound(A, C) == public) is one_mapping


def test_a_seed_fixes_the_timeline():
    def timeline(seed):
        run = run_call(Scenario(link=Link(loss=0.25)), seed)
        return [
            (s.datagram.time, s.datagram.source, len(s.datagram.payload), s.lost) for s in run.sent
        ]

    assert all(timeline(seed) == timeline(seed) for seed in range(40))
    assert timeline(1) != timeline(2)
