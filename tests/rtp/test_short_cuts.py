"""`open_media` and `seal_frame` do what the long way does, and decline whatever they cannot."""

import pytest

from tests.calls import Peers
from warp.events import MediaReceived, ReportsReceived
from warp.rtp import Srtp

OPUS = b"\xf8\xff\xfe"
ELSEWHERE = ("198.51.100.9", 9)


class Talk(Peers):
    """A connected call on which one frame has gone from `a` to `b`."""

    def __init__(self):
        super().__init__()
        self.mid = self.a.session.add_media("audio")
        assert self.negotiate().exchange()
        self.run(2)
        assert self.a.session.send_frame(self.mid, OPUS, self.now)
        self.a.wake()
        self.run(0.11)

    def seal(self, payload=OPUS):
        return self.a.session.seal_frame(self.mid, payload, self.now, None)

    def open(self, datagram):
        return self.b.session.open_media(*self.arguments(datagram))

    def arguments(self, datagram):
        return datagram.payload, datagram.source, datagram.destination, self.now


@pytest.fixture
def talk():
    return Talk()


def test_a_frame_goes_on_with_the_stream_and_leaves_nothing_to_poll(talk):
    [first] = [event.packet for event in talk.b.events if isinstance(event, MediaReceived)]
    sessions = talk.a.session, talk.b.session
    deadlines = [session.next_deadline() for session in sessions]
    media = talk.open(talk.seal(OPUS + b"two"))
    assert (media.mid, media.packet.payload) == (talk.mid, OPUS + b"two")
    assert media.packet.sequence == first.sequence + 1
    assert media.packet.timestamp == first.timestamp + 960
    assert talk.b.session.streams.inbound[first.ssrc].packets == 2
    assert talk.b.path.heard == talk.now
    assert [session.next_deadline() for session in sessions] == deadlines
    assert not any(s.poll_event() or s.poll_transmit(talk.now) for s in sessions)


def test_a_forged_or_replayed_packet_is_declined(talk):
    datagram = talk.seal()
    forged = datagram.payload[:-1] + bytes([datagram.payload[-1] ^ 1])
    assert talk.open(datagram._replace(payload=forged)) is None
    assert talk.open(datagram)
    assert talk.open(datagram) is None


@pytest.mark.parametrize("end", ["source", "destination"])
def test_another_path_is_left_untouched_for_the_long_way(talk, end):
    datagram = talk.seal()
    assert talk.open(datagram._replace(**{end: ELSEWHERE})) is None
    assert talk.open(datagram)


def test_nothing_overtakes_what_is_queued(talk):
    assert talk.a.session.send_frame(talk.mid, OPUS, talk.now)
    assert talk.seal() is None
    first, second = talk.a.session.poll_transmit(talk.now), talk.seal()
    assert talk.b.session.receive(*talk.arguments(first))
    assert talk.open(second) is None
    assert talk.b.session.poll_event().packet.sequence + 1 == talk.open(second).packet.sequence


def test_the_packet_that_must_set_the_report_timer_goes_the_long_way(talk):
    datagram = talk.seal()
    talk.run(2)
    assert any(isinstance(event, ReportsReceived) for event in talk.b.events)
    assert talk.seal() is None
    assert talk.open(datagram) is None
    assert talk.b.session.receive(*talk.arguments(datagram))


def test_the_first_packet_heard_is_a_milestone_by_either_way(talk):
    assert "media" not in talk.a.session.milestones
    datagram = talk.b.session.seal_frame(talk.mid, OPUS, talk.now, None)
    assert talk.a.session.open_media(*talk.arguments(datagram))
    assert talk.a.session.milestones["media"] == talk.now


def test_a_closed_call_has_no_short_cut(talk):
    datagram = talk.seal()
    for side in talk.a, talk.b:
        side.session.close(talk.now)
        side.wake()
    talk.run(0.01)
    assert talk.seal() is None
    assert talk.open(datagram) is None


def test_nor_has_a_call_whose_peer_is_not_yet_verified():
    peers = Peers()
    mid = peers.a.session.add_media("audio")
    peers.negotiate()
    assert peers.run(1, lambda: peers.b.session.transport.early_writable)
    assert peers.b.session.send_frame(mid, OPUS, peers.now, early=True)
    peers.b.wake()
    peers.run(0.05)
    assert peers.b.session.seal_frame(mid, OPUS, peers.now, None) is None


def test_each_packet_is_unprotected_once_however_it_is_handed_over(talk, monkeypatch):
    opened, unprotect = [], Srtp.unprotect_rtp
    monkeypatch.setattr(Srtp, "unprotect_rtp", lambda *a: opened.append(a[1]) or unprotect(*a))
    first, second, session = talk.seal(), talk.seal(), talk.b.session
    forged = first._replace(payload=first.payload[:-1])
    assert session.receive_media(*talk.arguments(forged)) is False
    assert session.receive(*talk.arguments(first))
    assert session.receive_media(*talk.arguments(second)) is True  # It waits behind the first.
    assert opened == [forged.payload, first.payload, second.payload]
    assert session.poll_event().packet.sequence + 1 == session.poll_event().packet.sequence
