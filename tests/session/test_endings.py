"""A message that `send` accepted arrives, or the sender is told; and nothing waits in vain."""

import random
from dataclasses import replace

import pytest

from tests.calls import Peers
from warp.config import Config
from warp.events import ChannelClosed, Closed, Uncrowded
from warp.parameters import DataSection
from warp.reason import Reason, StateError
from warp.sim import Link

STOCK = Config(sped=False, snap=False)


def connected(*configs, audio=False, **options):
    peers = Peers(*configs, **options)
    if audio:
        peers.a.session.add_media("audio")
    assert peers.negotiate().exchange()
    peers.run(1)
    return peers


def closed(side):
    return [event.channel for event in side.events if isinstance(event, ChannelClosed)]


def test_messages_count_as_undelivered_until_they_are_acknowledged():
    peers = connected()
    session = peers.a.session
    lossy = session.open_channel(id=2, max_retransmits=0)
    assert session.send(lossy, "not promised", peers.now)
    for message in "", bytes(50_000), "x":
        peers.a.send(message)
    assert (session.undelivered, peers.a.channel.undelivered, lossy.undelivered) == (3, 3, 0)
    assert 50_000 < session._data.count_held() == session._data.unacknowledged < 51_000
    peers.run(0.21)
    assert session.undelivered == 2
    assert 0 < session._data.unacknowledged < 48_000
    assert peers.b.session._data.count_held() > 4000
    peers.run(2)
    assert (session.undelivered, peers.a.channel.undelivered, session._data.count_held()) == (
        0,
        0,
        0,
    )


@pytest.mark.parametrize("audio", [False, True])
@pytest.mark.parametrize("size", [1, 100_000])
def test_a_close_that_cuts_messages_off_is_an_error_to_both_sides(size, audio):
    peers = connected(audio=audio)
    peers.a.send(bytes(size))
    peers.a.session.close(peers.now)
    peers.run(0.11)
    near, far = peers.a.session.reason, peers.b.session.reason
    assert (near.code, near.error, peers.a.session.undelivered) == ("undelivered", True, 1)
    assert "1 message unacknowledged" in near.message
    assert (far.code, far.error, far.remote) == ("sctp-abort", True, True)
    assert (peers.a.events[-1], peers.b.events[-1]) == (Closed(near), Closed(far))
    assert size > 1 or peers.b.messages[-1] == b"\0"


def test_the_peer_learns_the_code_of_an_error_and_not_its_text():
    peers = connected()
    peers.a.session.close(peers.now, Reason("no-credit", "account 1234 is empty"))
    peers.a.wake()
    peers.run(0.11)
    far = peers.b.session.reason
    assert far.error and "no-credit" in far.message and "1234" not in far.message


def test_a_hang_up_is_an_error_to_the_side_whose_messages_it_cuts_off():
    peers = connected()
    peers.b.send(bytes(100_000))
    peers.a.session.close(peers.now)
    peers.a.wake()
    peers.run(1)
    far = peers.b.session.reason
    assert (far.code, far.error, peers.b.session.undelivered) == ("peer-closed", True, 1)
    assert not peers.a.session.reason.error


def test_a_hang_up_acknowledges_what_has_come():
    peers = connected()
    peers.b.send("first")
    peers.run(0.01)
    peers.b.send(bytes(10))
    assert peers.run(1, lambda: len(peers.a.messages) == 3)
    peers.a.session.close(peers.now)
    peers.a.wake()
    peers.run(1)
    assert not peers.b.session.reason.error


def test_a_peer_that_hangs_up_politely_in_the_middle_of_a_message_is_found_out():
    peers = connected()
    peers.a.send(bytes(100_000))
    peers.run(0.01)
    peers.a.session.transport.close()  # As a browser does.
    peers.a.wake()
    peers.run(1)
    far = peers.b.session.reason
    assert (far.code, far.error) == ("peer-closed", True)
    assert "before all its data had arrived" in far.message


@pytest.mark.parametrize("client", [Config(), STOCK])
def test_a_shutdown_before_the_call_is_up_still_delivers(client):
    peers = Peers(client).negotiate()
    peers.b.send("goodbye")
    peers.b.session.shutdown(peers.now)
    assert not peers.b.session.send(peers.b.channel, "more", peers.now)
    peers.run(5)
    assert peers.a.messages == ["goodbye"]
    assert not (peers.a.session.reason.error or peers.b.session.reason.error)


def test_messages_that_were_never_negotiated_are_not_an_orderly_end():
    peers = Peers()
    peers.a.send("hello")
    peers.a.session.shutdown(peers.now)
    assert peers.a.session.reason.code == "undelivered"


def test_send_refuses_what_a_closing_peer_would_never_get():
    peers = connected()
    peers.a.session.shutdown(peers.now)
    peers.a.wake()
    peers.run(0.11)
    assert not peers.b.session.send(peers.b.channel, "late", peers.now)
    peers.run(1)
    assert not peers.b.session.reason.error


def test_a_shutdown_whose_last_packets_are_lost_ends_soon_and_in_order():
    peers = connected()
    peers.a.session.shutdown(peers.now)
    peers.a.wake()
    peers.run(0.15)
    peers.set_link(drop=lambda _, datagram: datagram.source in peers.a.host.addresses)
    assert peers.run(10, lambda: peers.b.session.reason)
    assert not (peers.a.session.reason.error or peers.b.session.reason.error)


def test_a_sender_that_waits_while_crowded_never_overflows():
    peers = connected(Config().replace(sctp__send_buffer=10_000))
    session = peers.a.session
    for _ in range(500):
        if session.crowded:
            peers.a.events[:] = []
            assert peers.run(5, lambda: Uncrowded() in peers.a.events)
        peers.a.send("")
    peers.run(5)
    assert (session.reason, len(peers.b.messages)) == (None, 501)


@pytest.mark.parametrize("seed", range(40))
def test_however_a_call_ends_a_lost_message_is_an_error_to_its_sender(seed):
    chance = random.Random(seed)
    peers = Peers(chance.choice([Config(), STOCK]), link=Link(loss=0.15), seed=seed).negotiate()
    accepted = {peers.a: [], peers.b: []}
    for step in range(12):
        side = chance.choice([peers.a, peers.b])
        session, message = side.session, bytes([step]) * chance.choice([1, 3000])
        if step > 6 and chance.random() < 0.4:
            chance.choice([session.shutdown, session.shutdown, session.close])(peers.now)
        elif not session.reason and session.send(side.channel, message, peers.now):
            accepted[side].append(message)
        side.wake()
        peers.run(chance.choice([0, 0.05, 0.5]))
    peers.a.session.shutdown(peers.now)
    peers.a.wake()
    assert peers.run(200, lambda: peers.a.session.reason and peers.b.session.reason)
    for side, other in (peers.a, peers.b), (peers.b, peers.a):
        missing = len(accepted[side]) - len(other.messages)
        assert other.messages == accepted[side][: len(other.messages)]
        assert side.session.undelivered >= missing
        assert side.session.reason.error or not missing


def without_data(description):
    sections = [
        replace(section, rejected=True) if isinstance(section, DataSection) else section
        for section in description.sections
    ]
    return replace(description, sections=tuple(sections))


def reject_data(peers):
    offer = without_data(peers.a.session.create_offer())
    peers.a.session.accept_answer(peers.b.session.accept_offer(offer, peers.now), peers.now)
    for side in peers.a, peers.b:
        side.wake()
    peers.run(1)


def test_a_rejected_data_section_closes_its_channels_and_can_be_offered_again():
    peers = Peers()
    mid = peers.a.session.add_media("audio")
    peers.a.session.create_offer()
    peers.a.send("hello")
    reject_data(peers)
    for side in peers.a, peers.b:
        assert closed(side) == [side.channel]
        assert side.channel.reason.code == "data-rejected"
    assert peers.a.channel.undelivered == 1
    assert not peers.a.session.send(peers.a.channel, "again", peers.now)
    assert peers.a.session.send_frame(mid, b"\xf8\xff\xfe", peers.now)
    for side in peers.a, peers.b:
        side.channel = side.session.open_channel(id=0)
    assert peers.negotiate().exchange()
    assert peers.b.messages == ["from a"]


def test_a_data_section_that_is_rejected_in_mid_call_leaves_the_media():
    peers = connected(audio=True)
    reject_data(peers)
    for side in peers.a, peers.b:
        assert (side.channel.reason.code, side.session.reason) == ("data-rejected", None)
        with pytest.raises(StateError, match="data-rejected"):
            side.session.open_channel()
    peers.a.session.close(peers.now)
    peers.a.wake()
    peers.run(1)
    assert not peers.b.session.reason.error


def test_a_call_with_media_alone_never_makes_an_association(monkeypatch):
    peers = Peers()
    monkeypatch.setattr("warp.session.data.Association", None)
    for side, config in (peers.a, Config()), (peers.b, Config.server()):
        side.session = side.host.new_session(config)
    peers.a.session.add_media("audio")
    peers.negotiate().run(1)
    assert peers.a.session.transport.connected
    assert (peers.a.session._data.count_held(), peers.a.session.undelivered) == (0, 0)
    peers.a.session.set_backlog(0)
    peers.a.session.shutdown(peers.now)
    peers.a.wake()
    assert peers.run(1, lambda: peers.b.session.reason)
