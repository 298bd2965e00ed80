"""Our reader and writer against aiortc's."""

import pytest

from tests import needs
from tests.sdp.helpers import SAMPLES, Side, exchange
from warp import sdp
from warp.parameters import MediaSection


def written():
    a, b = Side(1), Side(2, lite=True, host="2001:db8::1")
    a.add_media("audio")
    a.add_media("video", "sendonly")
    a.add_data()
    return dict(zip(("our-offer", "our-answer"), exchange(a, b), strict=True))


TEXTS = {path.stem: path.read_text() for path in sorted(SAMPLES.iterdir())} | written()


@pytest.mark.parametrize("name", TEXTS)
def test_both_parsers_read_the_same(name):
    ours = sdp.parse(TEXTS[name])
    theirs = needs.module("aiortc.sdp").SessionDescription.parse(TEXTS[name])
    first, transport = theirs.media[0], ours.transport
    assert tuple(theirs.group[0].items) == ours.bundled_mids
    assert (first.ice.usernameFragment, first.ice.password, first.ice.iceLite) == (
        transport.ice.ufrag,
        transport.ice.password,
        transport.lite,
    )
    roles = {"auto": "actpass", "client": "active", "server": "passive"}
    assert roles[first.dtls.role] == transport.setup
    fingerprints = [f"{f.algorithm} {f.value}" for f in first.dtls.fingerprints]
    assert fingerprints == list(map(str, transport.fingerprints))
    assert [(c.foundation, c.priority, c.ip, c.port, c.type) for c in first.ice_candidates] == [
        (c.foundation, c.priority, c.host, c.port, c.type) for c in transport.candidates
    ]
    for section, media in zip(ours.sections, theirs.media, strict=True):
        assert (section.kind, section.mid) == (media.kind, media.rtp.muxId)
        if isinstance(section, MediaSection):
            assert (section.direction, section.msid) == (media.direction, media.msid)
            ssrcs = *section.ssrcs, *(rtx for _, rtx in section.rtx_ssrcs)
            assert ssrcs == tuple(source.ssrc for source in media.ssrc)
            assert [(c.payload_type, c.name, c.clock_rate) for c in section.codecs] == [
                (c.payloadType, c.name, c.clockRate) for c in media.rtp.codecs
            ]
        else:
            assert section.port == media.sctp_port
            assert section.max_message_size == media.sctpCapabilities.maxMessageSize
