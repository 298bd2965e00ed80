"""The media flow's grant: when media bypasses the transport, and when it must not."""

import pytest

from tests.calls import Peers
from warp.events import MediaReceived, ReportsReceived

OPUS = b"\xf8\xff\xfe"
ELSEWHERE = ("198.51.100.9", 9)


class Talk(Peers):
    """A connected call on which one frame has gone from `a` to `b`. It drives `a`'s flow."""

    def __init__(self):
        super().__init__()
        self.mid = self.a.session.add_media("audio")
        assert self.negotiate().exchange()
        self.run(2)
        assert self.a.session.send_frame(self.mid, OPUS, self.now)
        self.a.wake()
        self.run(0.11)
        self.direct, self.wakes = [], []
        self.flow = self.a.session._flow
        self.flow.driver, self.flow.wake = Driver(self), lambda: self.wakes.append(self.now)

    def send(self, payload=OPUS):
        """The datagram, if it left at once."""
        assert self.a.session.send_frame(self.mid, payload, self.now)
        return self.direct.pop() if self.direct else None

    def receive(self, datagram):
        return self.b.session.receive(datagram.payload, *datagram[1:3], self.now)


class Driver:
    def __init__(self, talk):
        self.now, self.send = lambda: talk.now, talk.direct.append


@pytest.fixture
def talk():
    return Talk()


def test_a_granted_frame_goes_on_with_the_stream_and_leaves_nothing_to_poll(talk):
    [first] = [event.packet for event in talk.b.events if isinstance(event, MediaReceived)]
    sessions = talk.a.session, talk.b.session
    deadlines = [session.next_deadline() for session in sessions]
    flow = talk.b.session._flow
    media = flow.receive(talk.send(OPUS + b"two").payload, flow.path, talk.now)
    assert (media.mid, media.packet.payload) == (talk.mid, OPUS + b"two")
    assert media.packet.sequence == first.sequence + 1
    assert media.packet.timestamp == first.timestamp + 960
    assert talk.b.session.streams.inbound[first.ssrc].packets == 2
    assert talk.b.path.heard == talk.now
    assert [session.next_deadline() for session in sessions] == deadlines
    assert not any(s.poll_event() or s.poll_transmit(talk.now) for s in sessions)
    assert not talk.wakes


def test_a_forged_or_replayed_packet_is_dropped(talk):
    datagram = talk.send()
    forged = datagram.payload[:-1] + bytes([datagram.payload[-1] ^ 1])
    assert not talk.receive(datagram._replace(payload=forged))
    assert talk.receive(datagram)
    assert not talk.receive(datagram)


@pytest.mark.parametrize("end", ["source", "destination"])
def test_a_copy_on_an_unknown_path_does_not_use_up_the_packet(talk, end):
    datagram = talk.send()
    assert not talk.receive(datagram._replace(**{end: ELSEWHERE}))
    assert talk.receive(datagram)


def test_any_change_in_ice_revokes_the_grant_and_nothing_overtakes_the_queue(talk):
    session = talk.a.session
    session.transport.resume_ice(session.agreement.remote, controlling=True, now=talk.now)
    assert [talk.send(), talk.send()] == [None, None] and talk.wakes
    sent = list(iter(lambda: session.poll_transmit(talk.now), None))
    assert all(map(talk.receive, [*sent, talk.send()]))
    numbers = [event.packet.sequence for event in iter(talk.b.session.poll_event, None)]
    assert numbers == list(range(numbers[0], numbers[0] + 3))


def test_the_packet_that_starts_the_report_timer_wakes_the_driver(talk):
    talk.flow.driver = None
    talk.run(4)
    assert any(isinstance(event, ReportsReceived) for event in talk.b.events)
    talk.flow.driver, talk.wakes[:] = Driver(talk), []
    assert talk.send() and talk.wakes
    assert talk.a.session.streams._due <= talk.now + 1.5


def test_lost_consent_revokes_the_grant(talk):
    talk.flow.driver = None
    talk.set_link(loss=1)
    talk.run(40)
    assert talk.a.session.reason.code == "consent-expired" and talk.flow.path is None
    assert not talk.a.session.send_frame(talk.mid, OPUS, talk.now)


def test_a_closed_call_carries_no_media(talk):
    datagram = talk.send()
    for side in talk.a, talk.b:
        side.session.close(talk.now)
        assert side.session._flow.path is None
    assert not talk.a.session.send_frame(talk.mid, OPUS, talk.now)
    assert not talk.receive(datagram)


def test_there_is_no_grant_until_the_peer_is_verified():
    peers = Peers()
    mid = peers.a.session.add_media("audio")
    peers.negotiate()
    assert peers.run(1, lambda: peers.b.session.transport.early_writable)
    assert peers.b.session.send_frame(mid, OPUS, peers.now, early=True)
    peers.b.wake()
    peers.run(0.05)
    assert peers.b.session._flow.path is None
