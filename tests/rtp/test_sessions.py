"""Several sections, a rejected one, and video's feedback, through two whole sessions."""

import pytest

from tests.calls import Peers
from warp.config import Config
from warp.events import MediaReceived, ReportsReceived
from warp.parameters import Codec
from warp.rtp import Feedback


def heard(side):
    return [(e.mid, e.packet.payload) for e in side.events if isinstance(e, MediaReceived)]


@pytest.mark.parametrize("version", ["1.3", "1.2"])
@pytest.mark.parametrize("profile", [1, 2, 7, 8])
def test_sections_keep_their_packets_apart_beside_a_rejected_one(version, profile):
    changes = {"dtls__versions": (version,), "dtls__srtp_profiles": (profile,)}
    peers = Peers(Config().replace(**changes), Config.server(**changes))
    session = peers.a.session
    rejected = session.add_media("video", codecs=[Codec(100, "unheard-of", 90000)])
    mids = [session.add_media(kind) for kind in ("audio", "video", "video", "audio")]
    assert peers.negotiate().exchange()
    assert not session.send_frame(rejected, b"x", peers.now, samples=1)
    for side in peers.a, peers.b:
        for mid in mids:
            assert side.session.send_frame(mid, mid.encode(), peers.now, samples=1)
    assert peers.exchange()
    assert heard(peers.a) == heard(peers.b) == [(mid, mid.encode()) for mid in mids]


def test_a_key_frame_request_and_the_round_trip_reach_the_sender():
    peers = Peers()
    mid = peers.a.session.add_media("video")
    assert peers.negotiate().exchange()
    for _ in range(10):
        peers.a.session.send_frame(mid, b"picture", peers.now, samples=45000, marker=True)
        peers.a.wake()
        peers.run(0.5)
    peers.b.session.streams.request_key_frame(mid, peers.now)
    peers.b.wake()
    peers.run(0.11)
    stream = peers.a.session.streams.outbound[mid]
    reports = [event for event in peers.a.events if isinstance(event, ReportsReceived)]
    [request] = [packet for packet in reports[-1].packets if isinstance(packet, Feedback)]
    assert request.wants_key_frame and request.media_ssrc == stream.ssrc
    assert stream.rtt == pytest.approx(0.2, abs=0.001)
