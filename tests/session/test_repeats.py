"""Repeats adapt to the path, and a policy of one's own replaces them."""

import pytest

from tests.calls import stun
from warp.config import Config
from warp.policy import Repeat, adaptive_repeats
from warp.sim import Link, Scenario, run_call
from warp.sim.call import CLIENT
from warp.sped import DATA

HYBRID = {"dtls__key_shares": ("X25519MLKEM768",)}
PLAIN = {"sped": False, "snap": False, "early_init": False}


def call(link=None, seed=0, dcep=False, **changes):
    client, server = Config().replace(**changes), Config.server(**changes)
    return run_call(Scenario(link=link or Link(), client=client, server=server, dcep=dcep), seed)


@pytest.mark.parametrize(("changes", "most"), [({}, 8000), (HYBRID, 18_000)], ids=["x", "hybrid"])
def test_a_lossless_set_up_sends_little(changes, most):
    assert call(**changes).setup_bytes <= most


@pytest.mark.parametrize("rtt", [0.02, 0.05, 0.2, 0.6])
@pytest.mark.parametrize("bandwidth", [64_000, 128_000, 512_000])
def test_warp_is_not_the_slower_choice_on_a_thin_path(rtt, bandwidth):
    link = Link(rtt=rtt, bandwidth=bandwidth)
    ordinary = call(link, dcep=True, dtls__versions=("1.2",), **PLAIN)
    assert call(link).both_messages < ordinary.both_messages
    hybrid = call(link, dcep=True, **PLAIN, **HYBRID)
    assert call(link, **HYBRID).both_messages < hybrid.both_messages


def test_loss_keeps_the_pace_and_a_queue_slows_it():
    def wait(**facts):
        usual = {"size": 500, "interval": 0.03, "rtt": 0.2, "queue": 0, "loss_seen": False}
        return adaptive_repeats(Repeat(copies=3, **usual | facts))

    assert wait(loss_seen=True) == 0.03 < wait() < wait(queue=0.1)
    assert wait(rtt=None) == 0.03 < wait(rtt=None, size=1800)


def test_a_policy_is_told_of_loss_and_of_a_queue():
    def facts(link):
        seen = []
        call(link, repeat_policy=lambda repeat: seen.append(repeat) or repeat.interval)
        return any(each.loss_seen for each in seen), max(each.queue for each in seen) > 0.02

    assert facts(Link()) == (False, False)
    assert facts(Link(drop=lambda number, _: number == 0)) == (True, False)
    assert facts(Link(bandwidth=64_000)) == (False, True)


def test_a_lite_server_sees_loss_in_a_gap_between_checks():
    def seen(link):
        facts = []
        server = Config.server(repeat_policy=lambda repeat: facts.append(repeat) or 0.03)
        client = Config().replace(ice__check_interval=0.06, **HYBRID)
        run_call(Scenario(link=link, client=client, server=server))
        return any(each.loss_seen for each in facts)

    assert seen(Link(drop=lambda _, d: d.source == CLIENT and 0.25 < d.time < 0.3))
    assert not seen(Link()) and not seen(Link(bandwidth=64_000))


@pytest.mark.parametrize(("wait", "times"), [(None, [0.2]), (0.09, [0.2, 0.29, 0.38])])
def test_a_policy_says_when_copies_leave(wait, times):
    run = call(repeat_policy=lambda repeat: wait)
    checks = stun(sent.datagram for sent in run.sent if sent.datagram.source == CLIENT)
    assert [d.time for d, check in checks if DATA in check.attributes] == pytest.approx(times)
    assert run.both_messages == pytest.approx(0.5)


@pytest.mark.parametrize("seed", range(10))
def test_without_repeats_the_timers_still_connect_a_call(seed):
    assert call(Link(loss=0.25), seed, repeat_policy=lambda repeat: None).both_messages


@pytest.mark.parametrize("changes", [{}, HYBRID, HYBRID | PLAIN], ids=["x", "hybrid", "plain"])
@pytest.mark.parametrize(("mtu", "extra"), [(1280, 0), (1100, 0), (1000, 3), (800, 3), (576, 5)])
def test_a_handshake_crosses_a_narrow_path(changes, mtu, extra):
    clean, narrow = call(**changes), call(Link(mtu=mtu), **changes)
    timers = 0 if changes.get("sped", True) else 3
    assert narrow.both_messages <= clean.both_messages + extra + timers


def test_a_flight_crosses_a_queue_that_drops_the_end_of_each_burst():
    assert call(Link(rtt=0.02, bandwidth=64_000, queue=0.1), **HYBRID, **PLAIN).both_messages
