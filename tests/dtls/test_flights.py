"""Loss, repeats, reordering and forgery on the way: the handshake still ends, and cheaply."""

import random
from dataclasses import replace

import pytest

from tests.dtls.link import DELAY, VERSIONS, Link, certificate, connection, drain, feed
from warp.dtls import DtlsConfig, fragments, records
from warp.dtls.epochs import MAX_HELD_BYTES, MAX_HELD_RECORDS
from warp.dtls.fragments import Fragment, RawMessage, split_fragments
from warp.dtls.messages import ClientHello
from warp.dtls.protection import Protection, Protection13
from warp.dtls.records import decode_ack, split_records
from warp.dtls.suites import SUITES
from warp.rtt import RttEstimator

versions = pytest.mark.parametrize("version", VERSIONS)
HYBRID = DtlsConfig(key_shares=("X25519MLKEM768",))
CONFIGS = {
    "1.3": DtlsConfig(),
    "hybrid": HYBRID,
    "retry": DtlsConfig(key_shares=()),
    "1.2": DtlsConfig(versions=("1.2",)),
}
configs = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def plaintext(content_type, content):
    return Protection().seal(content_type, content)


def until_last_flight(version="1.3", **options):
    """Both sides, and the client's second flight, not yet delivered."""
    link = Link(version=version, **options)
    feed(link.server, drain(link.client))
    feed(link.client, drain(link.server))
    return link.client, link.server, drain(link.client)


@configs
@pytest.mark.parametrize("mtu", [1200, 300])
def test_dropping_each_datagram_in_turn(config, mtu):
    def link(path=None):
        return Link(connection(True, config, mtu=mtu), connection(False, mtu=mtu), path=path).run()

    clean = link()
    for lost in range(len(clean.sent)):
        lossy = link(lambda _, index, data, lost=lost: [] if index == lost else [(DELAY, data)])
        lossy.assert_works()
        assert lossy.now <= clean.now + 0.61


@configs
def test_loss_duplication_and_reordering(config):
    config = replace(config, timeout=600, max_retransmit=2)
    for seed in range(40):
        chance = random.Random(seed)

        def path(sender, index, data, chance=chance):
            return [(chance.uniform(0.01, 0.5), data) for _ in range(chance.choice([0, 1, 1, 2]))]

        mtu = chance.choice([96, 200, 500, 1200])
        sides = (connection(is_client, config, mtu=mtu) for is_client in (True, False))
        link = Link(*sides, path=path).run()
        link.assert_works()
        if link.client.version == "1.3":
            link.client.update_keys(link.now)
            link.server.update_keys(link.now)
            link.run().assert_works()
        assert max(len(datagram) for _, datagram in link.sent) <= mtu


@versions
@pytest.mark.parametrize("mtu", [576, 1200])
def test_rsa_4096_stays_within_the_mtu(version, mtu):
    big = certificate("RSA-4096")
    link = Link(version=version, certificate=big, fingerprints=[big.fingerprint()], mtu=mtu).run()
    link.assert_works()
    assert mtu - 50 < max(len(datagram) for _, datagram in link.sent) <= mtu


@pytest.mark.parametrize(("name", "count"), [("1.3", 4), ("hybrid", 6), ("1.2", 4)])
def test_flights_take_as_few_datagrams_as_they_can(name, count):
    assert len(Link(client=connection(True, CONFIGS[name])).run().sent) == count


@configs
@pytest.mark.parametrize("narrow", [1100, 900, 548])
@pytest.mark.parametrize("keys", ["P-256", "RSA-2048"])
def test_a_path_that_drops_large_datagrams(config, narrow, keys):
    own = certificate(keys)
    options = {"certificate": own, "fingerprints": [own.fingerprint()]}
    sides = [connection(role, config, rtt=RttEstimator(0.2), **options) for role in (True, False)]
    link = Link(*sides, path=lambda _, __, data: [(DELAY, data)] * (len(data) <= narrow)).run()
    link.assert_works()
    assert link.now < 5
    for side in sides:
        lost = any(len(data) > narrow for sender, data in link.sent if sender is side)
        assert side.mtu <= narrow if lost else side.mtu == 1200


def test_a_flight_is_cut_smaller_after_two_transmissions():
    client, largest = connection(True, HYBRID), []
    for _ in range(5):
        largest.append(max(map(len, drain(client))))
        client.handle_timeout(client.next_deadline())
    assert largest == [1200, 1200, 900, 548, 548]


def test_losing_small_datagrams_leaves_the_mtu():
    link = Link(path=lambda _, index, data: [(DELAY, data)] * (index > 4)).run()
    link.assert_works()
    assert link.client.mtu == 1200


@configs
@pytest.mark.parametrize("flights", range(3))
def test_a_carrier_lowers_the_mtu(config, flights):
    link = Link(connection(True, config))
    sender, receiver = link.client, link.server
    for _ in range(flights):
        feed(receiver, drain(sender))
        sender, receiver = receiver, sender
    largest = max(map(len, drain(sender)))
    sender.lower_mtu(2000)
    assert sender.mtu == 1200
    sender.lower_mtu(largest + 96)
    assert drain(sender) == []
    sender.lower_mtu(largest // 2 + 96)
    sender.lower_mtu(96)
    link.run().assert_works()
    assert max(len(data) for side, data in link.sent if side is sender) <= sender.mtu == 96
    with pytest.raises(ValueError, match="at least 96"):
        sender.lower_mtu(95)


def test_a_late_ack_counts_for_the_parts_of_a_record():
    client, server, finished = until_last_flight()
    feed(server, finished)
    for mtu in 300, 150:
        client.lower_mtu(mtu)
        assert len(drain(client)) > 1
    feed(client, drain(server))
    assert not client.flight_pending


def test_a_12_client_gives_the_server_time_for_its_finished():
    rtt = RttEstimator()
    rtt.sample(0.001)
    link = Link(version="1.2", rtt=rtt)
    feed(link.server, drain(link.client))
    assert link.client.next_deadline() == 0.05
    flight = drain(link.server)
    feed(link.client, flight)
    drain(link.client)
    feed(link.client, flight, 0.1)
    assert drain(link.client, 0.1) == [] and link.client.next_deadline() == 0.3


def test_the_timer_starts_at_one_and_a_half_round_trips_and_doubles():
    client = connection(True, DtlsConfig(max_retransmit=2, timeout=8), rtt=RttEstimator(0.2))
    times = []
    link = Link(client, path=lambda *_: times.append(link.now) or [])
    link.run()
    assert times == pytest.approx([0, 0.3, 0.9, 2.1, 4.1, 6.1])
    assert (link.events[client][0][0], client.reason.code) == (8, "dtls-timeout")
    assert "no ServerHello" in client.reason.message
    assert len({datagram[3:11] for _, datagram in link.sent}) == len(times)


def test_the_timer_follows_the_shared_estimate_and_the_carrier():
    rtt = RttEstimator()
    client = connection(True, rtt=rtt)
    drain(client)
    assert client.next_deadline() == pytest.approx(0.4)
    rtt.sample(0.1)
    client.defer_retransmission(1)
    assert client.next_deadline() == pytest.approx(1.15)
    rtt.reset(0.0001)
    assert client.next_deadline() == pytest.approx(1.05)


def test_only_an_unambiguous_answer_times_the_path():
    clean, lossy = RttEstimator(), RttEstimator(1)
    Link(connection(True, rtt=clean)).run()
    assert clean.measured and clean.smoothed == pytest.approx(2 * DELAY)
    path = lambda _, index, data: [(DELAY, data)] if index else []  # noqa: E731
    Link(connection(True, rtt=lossy), path=path).run().assert_works()
    assert not lossy.measured


@versions
def test_repeats_draw_a_flight_once_a_round_trip(version):
    link = Link(version=version, rtt=RttEstimator(0.2))
    hello, times = drain(link.client), []
    for tick in range(20):
        feed(link.server, hello, tick * 0.03)
        times += [tick] * len(drain(link.server, tick * 0.03))
    assert times == [0, 7, 14]
    assert link.server.accepted == 1


def test_the_last_ack_is_repeated():
    client, server, finished = until_last_flight()
    feed(server, finished)
    assert server.poll_transmit(0).kind == "ack"
    counters = server.accepted, server.authenticated
    feed(server, finished, 0.001)
    assert drain(server, 0.001) == []
    feed(server, finished, 0.03)
    assert client.flight_pending and (server.accepted, server.authenticated) == counters
    feed(client, drain(server, 0.03))
    assert not client.flight_pending and client.next_deadline() is None


def test_the_final_flight_of_12_is_repeated_only_on_demand():
    client, server, finished = until_last_flight("1.2")
    feed(server, finished)
    assert server.poll_transmit(0).kind == "final"
    assert not server.flight_pending and server.next_deadline() is None
    feed(server, finished, 100)
    feed(client, drain(server, 100))
    assert client.connected


def test_an_ack_lists_only_handshake_records():
    log = []
    client, server, [finished] = until_last_flight(keylog=log.append)
    shared = finished + client.protect(b"one") + client.protect(b"two")
    assert server.receive(shared, 0) == [b"one", b"two"]
    secret = next(line for line in log if line.startswith("SERVER_TRAFFIC")).split()[2]
    [record] = split_records(*drain(server))
    content_type, content, _ = Protection13(SUITES[0x1301], bytes.fromhex(secret), 3).open(record)
    assert (content_type, decode_ack(content)) == (records.ACK, [(2, 0)])


def test_a_partial_ack_brings_only_what_is_missing():
    link = Link(mtu=250)
    client, server = link.client, link.server
    feed(server, drain(client))
    first, lost, *rest = drain(server)
    feed(client, [first, *rest], 0.2)
    assert not client.flight_pending and drain(client, 0.2) == []
    feed(server, drain(client, client.next_deadline()), 0.35)
    assert [len(datagram) for datagram in drain(server, 0.35)] == [len(lost)]


def test_a_flight_in_reverse_needs_no_retransmission():
    link = Link(connection(True, HYBRID, mtu=300), connection(False, mtu=300))
    feed(link.server, reversed(drain(link.client)))
    flight = [*drain(link.server), link.server.protect(b"early", early=True)]
    assert feed(link.client, reversed(flight)) == [b"early"]


@versions
def test_data_that_overtakes_finished_is_held(version):
    client, sender, flight = until_last_flight(version)
    sender, receiver = (client, sender) if version == "1.3" else (sender, client)
    if version == "1.2":
        feed(sender, flight)
        flight = drain(sender)
    data = [sender.protect(b"%d" % number) for number in range(MAX_HELD_RECORDS + 5)]
    assert feed(receiver, [each for each in data for _ in range(2)]) == []
    assert feed(receiver, flight) == [b"%d" % number for number in range(5, len(data))]


def test_held_bytes_are_bounded():
    client, server, finished = until_last_flight()
    feed(server, [client.protect(bytes(16000)) for _ in range(10)])
    assert len(feed(server, finished)) == MAX_HELD_BYTES // 16000


def test_a_retransmission_may_be_cut_differently():
    link = Link()
    [record] = split_records(*drain(link.client))
    hello = RawMessage(1, 0, next(split_fragments(record.body)).data)
    for offset, size in (0, 50), (100, 999), (30, 40), (0, 60), (60, 50):
        assert not link.server.early_writable
        feed(link.server, [plaintext(records.HANDSHAKE, hello.fragment(offset, size).encode())])
    link.run().assert_works()


def test_supported_versions_in_the_second_fragment():
    link = Link(connection(True, mtu=120))
    first, second, *_ = flight = drain(link.client)
    assert b"\0\x2b\0\x05" not in first and b"\0\x2b\0\x05" in second
    feed(link.server, flight)
    link.run().assert_works()
    assert link.server.version == "1.3"


def forgeries(chance):
    yield chance.randbytes(chance.randrange(60))
    yield bytes([0x2C | chance.randrange(4), 0, 0, 0, 40]) + chance.randbytes(40)
    yield records.HEADER.pack(23, 0xFEFD, 1 << 48 | 2**40, 40) + chance.randbytes(40)
    yield plaintext(records.ALERT, b"\2\x28")
    yield plaintext(records.ALERT, b"\1\0")
    yield plaintext(records.APPLICATION_DATA, b"forged")
    yield plaintext(records.CHANGE_CIPHER_SPEC, b"\1")
    yield plaintext(records.ACK, records.encode_ack((e, n) for e in range(4) for n in range(4)))
    for sequence in range(6):
        for fragment in (
            Fragment(chance.choice([1, 2, 11, 15]), 3, sequence, 0, b"abc"),
            Fragment(20, 12, sequence, 0, bytes(12)),
            Fragment(1, 30000, sequence, 7, b"abc"),
            Fragment(1, 2**24 - 1, sequence, 0, b"abc"),
        ):
            yield plaintext(records.HANDSHAKE, fragment.encode())


@configs
def test_forged_records_cost_nothing(config):
    chance = random.Random(0)

    def path(sender, index, data):
        return [(DELAY / 2, each) for each in forgeries(chance)] + [(DELAY, data)]

    link = Link(connection(True, config), path=path).run()
    link.assert_works()
    assert [*link.events.values()] == [*Link(connection(True, config)).run().events.values()]
    for side in link.client, link.server:
        assert feed(side, forgeries(chance), 9) == link.payloads[side] == drain(side, 9) == []
    link.run().assert_works()


def test_a_record_with_a_broken_tail_leaves_no_trace():
    link = Link()
    [hello] = drain(link.client)
    feed(link.server, [plaintext(records.HANDSHAKE, hello[13:] + b"?"), hello])
    assert link.server.early_writable


def test_an_oversized_message_is_refused_and_named():
    hello = ClientHello(bytes(32), (), {21: bytes(fragments.MAX_MESSAGE_SIZE)}).encode()
    server = connection(False)
    first = RawMessage(1, 0, hello).fragment(0, 1000).encode()
    feed(server, [plaintext(records.HANDSHAKE, first)])
    assert drain(server) == [] and server.accepted == 0
    server.handle_timeout(server.next_deadline())
    assert "longer than 32768 bytes" in server.reason.message
