import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sdp.helpers import Side, exchange, sample, with_value, without
from warp import sdp
from warp.negotiation import DEFAULT_CODECS, NegotiationError, Negotiator
from warp.parameters import Codec, Identity
from warp.reason import StateError

CHROMIUM = sample("chromium-warp-offer")
AUDIO_ONLY = {"audio": DEFAULT_CODECS["audio"]}
DIRECTIONS = ["sendrecv", "sendonly", "recvonly", "inactive"]


def refusal(call, text):
    with pytest.raises(NegotiationError) as caught:
        call(text)
    return caught.value.code


def test_answer_to_chromium():
    server = Side(lite=True)
    answer = sdp.parse(server.answer(CHROMIUM))
    audio, data = answer.sections
    assert answer.transport.options == ("trickle", "sped", "googspedv1")
    assert (answer.transport.setup, answer.transport.lite) == ("passive", True)
    assert [codec.payload_type for codec in audio.codecs] == [111]
    assert len(audio.msid.split()) == 2
    assert data.init == server.init
    agreement = server.agreement
    assert (agreement.controlling, agreement.dtls_client) == (False, False)
    assert agreement.data.remote_init == sdp.parse(CHROMIUM).sections[1].init
    assert agreement.media[0].remote_ssrcs == (2734943046,)


def test_answer_to_firefox_has_nothing_that_was_not_offered():
    answer = sdp.parse(Side().answer(sample("firefox-chromium-offer")))
    assert not answer.transport.sped
    assert answer.sections[0].codecs[0].payload_type == 109
    assert (answer.sections[1].init, answer.sections[1].rejected) == (None, False)


def test_the_same_identity_and_offer_give_the_same_answer():
    identity = replace(Identity.generate(bytes), ssrcs=(7,))
    first, second = (Negotiator(identity).answer(sdp.parse(CHROMIUM), Side().local) for _ in "ab")
    assert first == second
    assert first.sections[0].ssrcs == (7,)


@pytest.mark.parametrize(("ours", "theirs"), [(a, b) for a in (0, 1) for b in (0, 1)])
def test_snap_needs_both_sides(ours, theirs):
    a, b = Side(1, snap=ours), Side(2, snap=theirs)
    exchange(a, b)
    expected = (b.init, a.init) if ours and theirs else (None, None)
    assert (a.agreement.data.remote_init, b.agreement.data.remote_init) == expected


def test_an_echoed_sctp_init_is_no_snap():
    a = Side(1)
    offer = a.offer()
    a.accept(Side(2, snap=False).answer(offer) + re.search("a=sctp-init.*\n", offer)[0])
    assert a.agreement.data.remote_init is None


def test_a_second_offer_adds_sctp_init_and_later_ones_keep_it():
    a, b = Side(1), Side(2)
    a.add_media("audio")
    assert "sctp-init" not in "".join(exchange(a, b))
    a.add_data()
    for offerer, answerer in (a, b), (a, b), (b, a):
        inits = [sdp.parse(text).sections[1].init for text in exchange(offerer, answerer)]
        assert inits == [offerer.init, answerer.init]
        assert a.agreement.data.remote_init == b.init


def test_a_data_section_that_was_rejected_can_be_offered_again():
    a, b = Side(1), Side(2)
    b.answer(CHROMIUM.replace("m=application 9", "m=application 0"))
    b.add_data()
    data = sdp.parse(a.answer(b.offer())).sections[1:]
    assert [section.init for section in data] == [None, a.init]


def test_sctp_init_is_not_added_to_a_running_association():
    a, b = Side(1), Side(2)
    offer = a.offer()
    a.accept(b.answer(without(offer, "sctp-init")))
    assert "sctp-init" not in a.offer() + b.answer(offer)
    assert b.agreement.data.remote_init is None


@pytest.mark.parametrize("setup", ["active", "passive"])
@pytest.mark.parametrize(
    ("offerer_lite", "answerer_lite", "offerer_controls"),
    [(False, False, True), (False, True, True), (True, False, False)],
)
def test_ice_roles_follow_lite_and_dtls_roles_follow_setup_alone(
    offerer_lite, answerer_lite, offerer_controls, setup
):
    a, b = Side(1, lite=offerer_lite), Side(2, lite=answerer_lite, setup=setup)
    for offerer, answerer in (a, b), (b, a), (a, b):
        exchange(offerer, answerer)
        assert a.agreement.controlling == offerer_controls != b.agreement.controlling
        assert b.agreement.dtls_client == (setup == "active") != a.agreement.dtls_client


def test_two_lite_agents_are_refused():
    assert refusal(Side(2, lite=True).answer, Side(1, lite=True).offer()) == "both-lite"


@pytest.mark.parametrize(("offered", "answered"), [("active", "passive"), ("passive", "active")])
def test_an_offer_may_choose_its_dtls_role(offered, answered):
    answer = Side(setup=offered).answer(with_value(CHROMIUM, "setup", offered))
    assert sdp.parse(answer).transport.setup == answered


@pytest.mark.parametrize("offered", DIRECTIONS)
@pytest.mark.parametrize("wished", DIRECTIONS)
def test_directions(offered, wished):
    a, b = Side(1), Side(2)
    a.add_media("audio", offered)
    b.add_media("audio", wished)
    exchange(a, b)
    (ours,), (theirs,) = a.agreement.media, b.agreement.media
    assert ours.send == theirs.receive == ("send" in offered and "recv" in wished)
    assert ours.receive == theirs.send == ("recv" in offered and "send" in wished)


def test_a_section_without_a_common_codec_is_rejected_and_stays_so():
    a, b = Side(1), Side(2, codecs=AUDIO_ONLY)
    for kind in "audio", "video", "audio":
        a.add_media(kind)
    for offerer, answerer in (a, b), (a, b), (b, a):
        answer = sdp.parse(exchange(offerer, answerer)[1])
        assert [section.rejected for section in answer.sections] == [False, True, False]
        assert a.mids == b.mids == list(answer.bundled_mids) == ["0", "2"]


def test_the_first_of_a_bundle_is_declined_without_losing_the_transport():
    server = Side(codecs={})
    audio, data = sdp.parse(server.answer(sample("firefox-chromium-offer"))).sections
    assert (audio.direction, audio.rejected, data.rejected) == ("inactive", False, False)
    assert server.mids == []


def test_an_offer_with_nothing_for_us_is_refused():
    a = Side(1)
    a.add_media("video")
    assert refusal(Side(2, codecs=AUDIO_ONLY).answer, a.offer()) == "nothing-in-common"


def test_sections_that_we_cannot_carry_are_rejected():
    extra = "m=application 9 UDP/BFCP *\r\na=mid:2\r\nm=audio 9 RTP/AVP 0\r\na=mid:3\r\n"
    extra += "m=application 9 UDP/DTLS/SCTP webrtc-datachannel\r\na=mid:4\r\n"
    text = Side().answer(CHROMIUM.replace("BUNDLE 0 1", "BUNDLE 0 1 2 3 4") + extra)
    assert [section.mid for section in sdp.parse(text).live] == ["0", "1"]
    assert "m=application 0 UDP/BFCP *\r\n" in text


def test_without_bundle_only_the_first_section_is_taken():
    text = Side().answer(without(CHROMIUM, "group"))
    assert "BUNDLE" not in text
    assert [section.mid for section in sdp.parse(text).live] == ["0"]


def test_the_old_data_section_is_answered_in_kind():
    old = CHROMIUM.replace("UDP/DTLS/SCTP webrtc-datachannel", "DTLS/SCTP 5001")
    side = Side()
    answer = side.answer(old.replace("sctp-port:5000", "sctpmap:5001 webrtc-datachannel 65535"))
    assert " DTLS/SCTP 5000\r\n" in answer
    assert "a=sctpmap:5000 webrtc-datachannel" in answer
    assert side.agreement.data.remote_port == 5001


def test_h264_matches_by_profile_and_mode_but_not_level():
    def h264(number, mode, profile):
        return Codec(number, "h264", 90000, None, f"profile-level-id={profile};{mode}")

    one = "packetization-mode=1"
    offered = [h264(100, "", "42e01f"), h264(101, one, "64001f"), h264(102, one, "42E034")]
    a, b = Side(1), Side(2)
    a.add_media("video", codecs=offered)
    exchange(a, b)
    assert a.agreement.media[0].codecs == b.agreement.media[0].codecs == (offered[2],)


def test_a_new_section_avoids_the_payload_types_of_the_peer():
    a, b = Side(1), Side(2)
    a.add_media("audio", codecs=[Codec(96, "opus", 48000, 2)])
    exchange(a, b)
    b.add_media("video")
    b.add_media("audio")
    numbers = [[codec.payload_type for codec in s.codecs] for s in sdp.parse(b.offer()).sections]
    assert numbers == [[96], [97, 108, 98, 109], [96]]


def test_the_peer_may_reuse_the_place_of_a_rejected_section():
    a, b = Side(1), Side(2)
    a.add_data()
    mid = a.add_media("audio")
    exchange(a, b)
    a.stop_media(mid)
    exchange(a, b)
    other = Side(1)
    other.add_data()
    other.add_media("video")
    b.answer(other.offer().replace("a=mid:1", "a=mid:9").replace("BUNDLE 0 1", "BUNDLE 0 9"))
    assert b.mids == ["9"]
    b.add_media("audio")
    assert [section.kind for section in sdp.parse(b.offer()).live] == [
        "application",
        "video",
        "audio",
    ]


def test_crossing_offers_lose_no_section():
    a, b = Side(1), Side(2)
    a.add_media("audio")
    b.add_media("video")
    b.offer()
    exchange(a, b)
    exchange(b, a)
    assert [media.kind for media in a.agreement.media] == ["audio", "video"]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda text: text.replace("CC:68", "CC:69"), "fingerprint-changed"),
        (lambda text: text.replace("AQAAHm45", "AQAAHm46"), "sctp-changed"),
        (lambda text: with_value(text, "setup", "passive"), "setup-conflict"),
        (lambda text: text.replace("m=audio", "m=video"), "sections-differ"),
        (lambda text: text[: text.index("m=app")].replace("E 0 1", "E 0"), "sections-differ"),
    ],
)
def test_a_refused_later_offer_changes_nothing(change, code):
    side = Side()
    first = sdp.parse(side.answer(CHROMIUM))
    agreement = side.agreement
    assert refusal(side.answer, change(CHROMIUM)) == code
    assert side.agreement is agreement
    assert sdp.parse(side.answer(CHROMIUM)) == replace(first, version=first.version + 1)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda text: with_value(text, "setup", "actpass"), "setup-conflict"),
        (lambda text: text.replace("m=audio", "m=video"), "sections-differ"),
        (lambda text: text.replace("opus", "speex"), "no-common-codec"),
        (lambda text: without(text, "group"), "not-bundled"),
        (lambda text: re.sub(r"(m=\w+) \d+", r"\1 0", text), "nothing-in-common"),
        (lambda text: f"type: offer, sdp: {text}", "wrong-type"),
    ],
)
def test_after_a_bad_answer_a_good_one_is_taken(change, code):
    side = Side(1)
    side.add_media("audio")
    side.add_data()
    answer = Side(2).answer(side.offer())
    assert refusal(side.accept, change(answer)) == code
    side.accept(answer)
    assert side.mids == ["0"]
    with pytest.raises(StateError):
        side.accept(answer)


def test_stopping_a_section_while_its_offer_is_out():
    a, b = Side(1), Side(2)
    a.add_data()
    mid = a.add_media("audio")
    offer = a.offer()
    a.stop_media(mid)
    a.accept(b.answer(offer))
    exchange(a, b)
    assert a.mids == b.mids == []


steps = st.tuples(st.integers(0, 1), st.sampled_from(["audio", "video", "data", "stop", "offer"]))


@given(st.lists(steps, max_size=14))
def test_both_sides_agree_after_any_history(history):
    sides = Side(1), Side(2)
    for who, step in [*history, (0, "offer"), (1, "offer")]:
        side, peer = sides[who], sides[1 - who]
        if step == "data":
            side.add_data()
        elif step == "offer":
            exchange(side, peer)
            flows = [
                {(m.mid, m.kind, m.codecs) for m in s.agreement.media if m.send or m.receive}
                for s in sides
            ]
            assert flows[0] == flows[1]
            assert bool(side.agreement.data) == bool(peer.agreement.data)
        elif step != "stop":
            side.add_media(step)
        elif side.agreement and side.mids:
            side.stop_media(side.mids[-1])
