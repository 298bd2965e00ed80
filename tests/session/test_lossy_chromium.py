"""A server's repairs for a client that behaves like Chromium, which sends two datagrams of hello,
and discards the second datagram of our flight if it arrives before the first."""

import pytest

from instant_connect.sim import run_instant
from tests.calls import stun
from warp.config import Config
from warp.sim import Link, Scenario
from warp.sim.call import CLIENT, SERVER
from warp.sim.libwebrtc import model
from warp.sped import ACK, DATA, Sped, _checksum
from warp.stun import Class, Message

RTT = 0.2
CHROMIUM = model(Config().replace(dtls__key_shares=("X25519MLKEM768",)), trials=True)


def part(datagram):
    """1 or 2 for a datagram with that part of the server's flight, and otherwise None."""
    payload = datagram.payload
    if payload[0] < 4:
        payload = Message.decode(payload).attributes.get(DATA, b"")
    if datagram.source == SERVER and payload[:1] == b"\x16":
        return 1 if payload[19:22] == bytes(3) else 2  # By the offset of its fragment.
    return None


def call(first=(), second=(), checks=()):
    """The numbers of the copies of each part, and of the client's checks, that are lost."""
    lost, counts = {1: first, 2: second, CLIENT: checks}, {}

    def drop(_, datagram):
        check = datagram.source == CLIENT and stun([datagram], Class.REQUEST)
        kind = CLIENT if check else part(datagram)
        counts[kind] = counts.get(kind, -1) + 1
        return counts[kind] in lost.get(kind, ())

    return run_instant(Scenario(client=CHROMIUM, link=Link(rtt=RTT, drop=drop)))


def copies(run, number):
    times = [sent.datagram.time for sent in run.sent if part(sent.datagram) == number]
    return [time - times[0] for time in times]


def test_a_part_that_overtook_the_first_goes_again_although_both_are_acknowledged():
    run = call(first=[0], second=[1, 2])
    assert run.dtls_done < 0.7 and copies(run, 2)[3] < 0.25


def test_an_overtaking_datagram_is_repeated_but_no_longer_pending():
    sped, flight = Sped(), (b"\x16first", b"\x16second")
    sped.set_flight(flight)
    sped.incoming({ACK: _checksum(flight[1]) + _checksum(flight[0])})
    assert (sped.pending, sped._to_repeat) == ((), [flight[1]])


@pytest.mark.parametrize("check", [0, 1])
def test_a_hello_that_comes_out_of_turn_brings_the_third_copy_forward(check):
    assert copies(call(), 1)[2] > 0.15
    assert copies(call(checks=[check]), 1)[2] < 0.1


def test_after_a_loss_more_checks_ask_for_the_finished():
    def most_copies(run):
        sent = [each.datagram for each in run.sent if each.datagram.source == SERVER]
        checks = [datagram for datagram, _ in stun(sent, Class.REQUEST)]
        return max(map(checks.count, checks))

    assert (most_copies(call()), most_copies(call(checks=[0]))) == (3, 6)


def test_a_narrow_path_is_not_taken_for_a_lossy_one():
    client = model(Config(), trials=True)
    run = run_instant(Scenario(client=client, link=Link(rtt=0.02, mtu=620)))
    assert run.both_messages < 0.8
