"""Descriptions that break the RFCs, and that Chromium takes all the same."""

import re

import pytest

from tests.interop import fixtures
from tests.sdp.helpers import Side, sample, with_value, without
from warp import sdp

OFFER = sample("chromium-warp-offer")
CANDIDATE = re.search("a=candidate:.*\n", OFFER)[0]


def after_mid(line):
    return OFFER.replace("a=mid:0\r\n", f"a=mid:0\r\n{line}\r\n")


ODD = {
    "no setup": without(OFFER, "setup"),
    "no foundation": with_value(OFFER, "candidate", " 1 udp 1 192.0.2.1 56736 typ host"),
    "candidates last": without(OFFER, "candidate") + CANDIDATE,
    "a bad address": after_mid("a=candidate:1 1 udp 1 192.0.2.999 9 typ host"),
    "an unknown field": after_mid("x=1"),
    "a ufrag twice": OFFER.replace("a=ice-ufrag:", "a=ice-ufrag:first\r\na=ice-ufrag:"),
    "two directions": OFFER.replace("a=sendrecv", "a=inactive\r\na=sendrecv"),
    "words after a codec": OFFER.replace("opus/48000/2", "opus/48000/2 x"),
    "a leading zero": OFFER.replace("rtpmap:111", "rtpmap:0111"),
    "empty mids": with_value(OFFER, "mid", ""),
    "words after the version": OFFER.replace("v=0", "v=0 x"),
}


@pytest.mark.parametrize("fault", ODD)
def test_it_is_answered_like_the_clean_offer(fault):
    side = Side()
    answer = sdp.parse(side.answer(ODD[fault]))
    assert [section.kind for section in answer.live] == ["audio", "application"]
    assert (side.agreement.remote.ice.ufrag, side.agreement.media[0].receive) == ("Kq3g", True)
    assert side.agreement.media[0].codecs[0].name == "opus"
    assert [c.address for c in side.agreement.remote.candidates] == [("192.0.2.1", 56736)]


@pytest.mark.slow
async def test_chromium_answers_each_of_them():
    with fixtures.network() as net:
        async with fixtures.chromium(net.client) as browser:
            refused = await browser.evaluate(
                """const refused = {};
                for (const [fault, sdp] of Object.entries(args[0])) {
                  const pc = new RTCPeerConnection();
                  await pc.setRemoteDescription({type: "offer", sdp}).then(() => pc.createAnswer())
                    .catch((error) => refused[fault] = error.message);
                  pc.close();
                }
                return refused""",
                ODD,
            )
    assert refused == {}


def test_without_a_setup_the_answerer_is_the_dtls_client():
    offerer, answerer = Side(1), Side(2)
    offerer.accept(without(answerer.answer(without(offerer.offer(), "setup")), "setup"))
    assert (offerer.agreement.dtls_client, answerer.agreement.dtls_client) == (False, True)


def test_one_rtcp_mux_speaks_for_the_bundle():
    offerer, answerer = Side(1), Side(2)
    offerer.add_media("audio")
    offerer.add_media("video")
    head, mux, rest = offerer.offer().partition("a=rtcp-mux\r\n")
    answerer.answer(head + mux + rest.replace(mux, ""))
    assert answerer.mids == ["0", "1"]
