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


def test_a_bottleneck_spaces_datagrams_and_its_queue_is_bounded():
    link = Link(rtt=0.1, bandwidth=64_000, queue=0.25)
    results = fates(link, 6, size=772)  # With headers, 100 ms each.
    assert [why for why, _ in results] == [None] * 3 + ["queue"] * 3
    assert [times[0] for _, times in results[:3]] == pytest.approx([0.15, 0.25, 0.35])


def test_a_lost_datagram_has_used_the_bottleneck():
    arrivals = [times for _, times in fates(Link(rtt=0, bandwidth=64_000, loss=0.5), 9, size=772)]
    assert [] in arrivals
    for index, times in enumerate(arrivals):
        assert times in ([], [pytest.approx((index + 1) / 10)])


def test_each_direction_of_an_asymmetric_path_has_its_own_link():
    run = run_call(Scenario(link=Link(rtt=0.2, uplink=Link(rtt=0.6))))
    assert run.client_first_message == pytest.approx(0.8)
    assert run.server_first_message == pytest.approx(1.1)


def test_a_path_changes_at_the_stated_times():
    link = Link(changes=((0.002, Link(loss=1)), (0.004, Link(rtt=1))))
    assert fates(link, 5) == [
        (None, [0.1]),
        (None, [0.101]),
        ("loss", []),
        ("loss", []),
        (None, [0.504]),
    ]
    with pytest.raises(ValueError, match="must rise"):
        Link(changes=((1, Link()), (1, Link())))
