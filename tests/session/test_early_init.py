"""SCTP's INIT in the first DTLS 1.3 flight, and the peers that SCTP's handshake can upset."""

import pytest

from tests.calls import Peers
from tests.sctp.pair import Pair
from warp.config import Config
from warp.sctp import Chunk, ChunkType, Packet
from warp.sim import Link, Scenario, run_call
from warp.sim.call import SERVER
from warp.wire import Kind, classify

STOCK = Config(sped=False, snap=False)
RTT = 0.2


def greeting(server, client=STOCK, **options):
    run = run_call(Scenario(client=client, server=server, instant=True, **options))
    return round(run.client_first_message / RTT, 3)


def spy(side, monkeypatch, *, deaf_until=0):
    """The types of the SCTP chunks that reach a side."""
    data, seen = side.session._data, []
    receive = data.receive

    def note(packet, now):
        seen.append([chunk.type for chunk in Packet.decode(packet).chunks])
        if now > deaf_until:
            receive(packet, now)

    monkeypatch.setattr(data, "receive", note)
    return seen


@pytest.mark.parametrize("early_data", [True, False])
def test_a_stock_client_has_the_greeting_after_three_round_trips(early_data):
    assert greeting(Config.server(early_data=early_data)) == 3
    assert greeting(Config.server(early_data=early_data, early_init=False)) == 4


def test_with_sped_it_is_two():
    assert greeting(Config.server(), Config(snap=False)) == 2


def test_a_peer_that_is_never_verified_gets_nothing_but_the_init(monkeypatch):
    peers = Peers(STOCK).negotiate(
        offer={"fingerprints": (Peers().b.session.transport.local.fingerprints)}
    )
    seen = spy(peers.a, monkeypatch)
    peers.b.send("private")
    peers.run(10)
    assert peers.b.session.reason.code == "fingerprint-mismatch"
    assert seen == [[ChunkType.INIT]]


def test_the_init_is_not_repeated_when_it_is_answered(monkeypatch):
    peers = Peers(STOCK).negotiate()
    seen = spy(peers.a, monkeypatch)
    assert peers.exchange()
    assert seen.count([ChunkType.INIT]) == 1


def test_a_peer_that_drops_the_early_init_gets_another_at_once(monkeypatch):
    peers = Peers(STOCK).negotiate()
    spy(peers.a, monkeypatch, deaf_until=2.1 * RTT)
    # As aiortc does when it is ICE-controlled, it waits for ours.
    peers.a.session._data.association._retry.stop()
    peers.b.send("hello")
    assert peers.run(5, lambda: peers.a.messages)
    assert peers.now == pytest.approx(4.125 * RTT)


@pytest.mark.parametrize("seed", range(20))
def test_it_survives_loss_and_reordering(seed):
    link = Link(loss=0.2, reorder=0.3, duplicate=0.1)
    assert run_call(Scenario(client=STOCK, link=link), seed).both_messages


@pytest.mark.parametrize("lost", [1, 2])
def test_a_lost_last_flight_of_dtls_12_goes_again_ahead_of_the_next_init(lost):
    dropped = []

    def drop(_, datagram):
        ours = datagram.source == SERVER and classify(datagram.payload) is Kind.DTLS
        if ours and len(dropped) < lost and (dropped or datagram.payload[0] == 20):
            dropped.append(datagram)
            return True
        return datagram.source != SERVER and bool(dropped)

    peers = Peers(STOCK.replace(dtls__versions=("1.2",)), link=Link(drop=drop)).negotiate()
    assert peers.run(2, lambda: peers.a.session.transport.connected)
    assert [datagram.payload[0] for datagram in peers.b.sent[-2:]] == [20, 23]


def test_an_init_that_bears_our_own_tag_is_answered():
    pair = Pair(snap=False)
    pair.a.inject(Chunk(ChunkType.INIT, 0, pair.b.sctp.init[4:]))
    reply = Packet.decode(pair.a.sctp.poll_transmit(0))
    assert (reply.tag, reply.chunks[0].type) == (pair.b.tag, ChunkType.INIT_ACK)
