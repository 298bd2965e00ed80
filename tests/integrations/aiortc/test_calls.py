"""Calls on loopback, with our class at one end or both."""

import asyncio
import dataclasses
import re
from functools import partial

import aiortc
import pytest
from aiortc import (
    AudioStreamTrack,
    RTCConfiguration,
    RTCIceServer,
    RTCSessionDescription,
    VideoStreamTrack,
)
from aiortc.exceptions import InvalidStateError, OperationError
from aiortc.sdp import candidate_from_sdp

from tests.instant.running import until
from tests.integrations.aiortc.support import chat, collect, frame, negotiate
from warp import aio, sdp
from warp.config import Config
from warp.integrations.aiortc import RTCPeerConnection
from warp.session import Features, Session
from warp.wire import Kind, classify

ENDS = {
    "ours": RTCPeerConnection,
    "stock": aiortc.RTCPeerConnection,
    "lite": partial(RTCPeerConnection, lite=True),
    "early": partial(RTCPeerConnection, early_data=True),
    "lite-early": partial(RTCPeerConnection, lite=True, early_data=True),
}


def without(attribute):
    return lambda text: re.sub(f"a={attribute}.*\r\n", "", text)


async def connect(a, b, **edits):
    here, there = chat(a, "from a"), chat(b, "from b")
    await negotiate(a, b, **edits)
    assert (await here.next(), await there.next()) == ("from b", "from a")
    return here, there


@pytest.fixture
async def port():
    async with await aio.Port.open(["127.0.0.1"]) as opened:
        yield opened


@pytest.mark.parametrize(
    "pair",
    [*(f"{a} {b}" for a in ("ours", "stock") for b in ENDS if {a, b} != {"stock"}), "lite ours"],
)
async def test_audio_video_and_data_go_both_ways(make, pair):
    ends = [make(ENDS[name]) for name in pair.split()]
    tracks = [collect(pc, "track") for pc in ends]
    for pc in ends:
        pc.addTrack(AudioStreamTrack())
        pc.addTrack(VideoStreamTrack())
    await connect(*ends)
    for pc, next_track in zip(ends, tracks, strict=True):
        assert (await frame(await next_track())).sample_rate == 48000
        assert (await frame(await next_track())).width == 640
        assert pc.connectionState == "connected"
        if isinstance(pc, RTCPeerConnection):
            warp = "stock" not in pair
            assert dataclasses.astuple(pc.features)[:3] == (warp, warp, "1.3")
    await ends[0].close()
    await until(lambda: ends[1].connectionState == "closed")


async def test_statistics_have_the_same_records_as_the_stock_peers(make):
    ours, stock = make(), make(aiortc.RTCPeerConnection)
    tracks = [collect(pc, "track") for pc in (ours, stock)]
    for pc in ours, stock:
        pc.addTrack(AudioStreamTrack())
    await negotiate(ours, stock)
    for next_track in tracks:
        await frame(await next_track())
    b, a = await stock.getStats(), await ours.getStats()
    # The remote records come with RTCP, at a random time.
    kinds = [{type(s) for s in r.values() if not re.match("remote-.*rtp", s.type)} for r in (a, b)]
    assert kinds[0] == kinds[1]
    [transport], [theirs] = ([s for s in r.values() if s.type == "transport"] for r in (a, b))
    pair = a[transport.selectedCandidatePairId]
    their_pair = b[theirs.selectedCandidatePairId]
    assert a[pair.localCandidateId].port == b[their_pair.remoteCandidateId].port
    assert a[pair.remoteCandidateId].port == b[their_pair.localCandidateId].port
    assert (transport.iceRole, transport.dtlsState) == ("controlling", "connected")
    assert transport.bytesSent == pair.bytesSent >= their_pair.bytesReceived > 0
    assert 0 < pair.currentRoundTripTime <= pair.totalRoundTripTime


@pytest.mark.parametrize(
    ("options", "edits", "expected"),
    [
        ({"sped": False}, {}, (False, True, "1.3")),
        ({"snap": False}, {}, (True, False, "1.3")),
        ({"dtls__versions": ("1.2",)}, {}, (True, True, "1.2")),
        ({}, {"offer": without("ice-options")}, (False, True, "1.3")),
        ({}, {"offer": without("sctp-init")}, (True, False, "1.3")),
        ({}, {"offer": lambda text: "My offer\n\n" + text.replace("\r", "")}, (True, True, "1.3")),
    ],
)
async def test_features_report_what_is_used(make, options, edits, expected):
    a, b = make(), make(config=Config().replace(**options))
    assert a.features == Features(False, False, None, None, False)
    await connect(a, b, **edits)
    assert a.features == b.features
    assert dataclasses.astuple(a.features)[:3] == expected


async def test_our_own_init_sent_back_is_not_snap(make):
    a, b = make(), make(aiortc.RTCPeerConnection)

    def echo(answer):
        return answer + re.search("a=sctp-init.*\n", a.localDescription.sdp)[0]

    await connect(a, b, answer=echo)
    assert not a.features.snap


@pytest.mark.parametrize("value", ["not base64", "AAAA"])
async def test_a_bad_init_is_refused_and_changes_nothing(make, value):
    a, b = make(), make()
    a.createDataChannel("x")
    with pytest.raises(ValueError, match="a=sctp-init is"):
        await negotiate(a, b, offer=lambda text: re.sub("(?<=sctp-init:).*", value, text))
    assert (b.signalingState, b.remoteDescription) == ("stable", None)


async def test_a_channel_added_by_a_second_offer_has_snap(make):
    a, b = make(), make()
    a.addTrack(AudioStreamTrack())
    await negotiate(a, b)
    await until(lambda: a.connectionState == "connected")
    await connect(a, b)
    assert a.features.snap
    first = sdp.parse(a.localDescription.sdp).sections[1].init
    assert sdp.parse((await a.createOffer()).sdp).sections[1].init == first


@pytest.mark.parametrize("answerer", ["ours", "stock"])
async def test_without_bundle_each_section_has_its_transport(make, answerer):
    a, b = make(), make(ENDS[answerer])
    track = collect(b, "track")
    a.addTrack(AudioStreamTrack())
    await connect(a, b, offer=without("group:BUNDLE"))
    await frame(await track())
    assert a.sctp.transport is not a.getSenders()[0].transport


async def test_trickled_candidates(make):
    a, b = make(), make()
    here, _ = chat(a), chat(b, "hello")
    strip = without("(candidate|end-of-candidates)")
    await negotiate(a, b, strip, strip)
    assert a.iceConnectionState == "new"
    candidate = candidate_from_sdp(re.search("a=candidate:(.*)\r", b.localDescription.sdp)[1])
    candidate.sdpMid = "0"
    await a.addIceCandidate(candidate)
    assert await here.next() == "hello"


async def test_it_follows_the_peers_ice_restart(make, port):
    pc, call = make(), aio.Call(port, Session())
    ours, theirs = chat(pc), call.open_channel(id=0)
    ufrags = set()
    for restart in False, True:
        offer = call.create_offer(ice_restart=restart)
        await pc.setRemoteDescription(RTCSessionDescription(offer, "offer"))
        await pc.setLocalDescription()
        call.accept_answer(pc.localDescription.sdp)
        old = call.session.transport.path
        await until(lambda old=old: call.session.transport.path is not old)
        await theirs.send("ping")
        assert await ours.next() == "ping"
        ufrags.add(sdp.parse(pc.localDescription.sdp).transport.ice.ufrag)
    assert len(ufrags) == 2


async def test_a_nack_without_rtx_is_answered_with_the_same_bytes(make, port):
    a, b = make(port=port), make(aiortc.RTCPeerConnection)
    sent, send = [], port.send

    def lose_one(datagram):
        if classify(datagram.payload) is Kind.RTP:
            sent.append(datagram.payload)
            if len(sent) == 3:
                return
        send(datagram)

    port.send = lose_one
    a.addTrack(VideoStreamTrack())
    await negotiate(a, b, offer=without("rtpmap:\\d+ rtx"))
    await until(lambda: len(sent) > 3 and sent[2] in sent[3:])


class TestSharedPort:
    async def test_many_connections_use_one_socket(self, make, port):
        for kind in "ours", "stock", "ours":
            client, server = make(ENDS[kind]), make(port=port, lite=True)
            client.addTrack(AudioStreamTrack())
            await connect(client, server)
            candidates = sdp.parse(server.localDescription.sdp).transport.candidates
            assert [candidate.address for candidate in candidates] == port.addresses
        assert len(port.endpoint) == 3
        await server.close()
        assert (len(port.endpoint), port.closed) == (2, False)

    async def test_closing_it_closes_them(self, make, port):
        a, b = make(port=port), make()
        here, there = await connect(a, b)
        await port.close()
        await until(lambda: a.connectionState == b.connectionState == "closed")
        assert (a.reason.code, here.readyState, there.readyState) == (
            "port-closed",
            "closed",
            "closed",
        )

    async def test_closing_it_before_the_answer_is_noticed(self, make, port):
        a, b = make(port=port), make()
        channel = chat(a)
        await a.setLocalDescription()
        await port.close()
        await b.setRemoteDescription(a.localDescription)
        await a.setRemoteDescription(await b.createAnswer())
        await until(lambda: a.connectionState == channel.readyState == "closed")

    async def test_it_refuses_what_it_cannot_do(self, make, port):
        with pytest.raises(ValueError, match="shared port"):
            RTCPeerConnection(RTCConfiguration([RTCIceServer("stun:127.0.0.1")]), port=port)
        a = make()
        a.addTrack(AudioStreamTrack())
        with pytest.raises(OperationError, match="BUNDLE"):
            await connect(a, make(port=port), offer=without("group:BUNDLE"))


class TestFailures:
    @pytest.mark.parametrize("line", ["sha-256 " + ":".join(["00"] * 32), "unknown 00:11"])
    async def test_a_wrong_fingerprint_delivers_nothing(self, make, line):
        a, b = make(), make(lite=True, early_data=True)
        here, _ = chat(a), chat(b, "secret")
        seen = []
        here.on("message", seen.append)
        here.on("open", lambda: seen.append("open"))
        await negotiate(a, b, answer=lambda t: re.sub("(?<=fingerprint:).*", line, t))
        await until(lambda: a.connectionState == "failed")
        assert (a.reason.code, seen, here.readyState) == ("fingerprint-mismatch", [], "closed")

    async def test_a_silent_peer(self, make):
        a, b = make(config=Config().replace(ice__connect_timeout=0.1)), make(lite=True)
        chat(a)
        await negotiate(a, b, offer=lambda text: re.sub("ufrag:", "ufrag:x", text))
        await until(lambda: a.connectionState == "failed")
        assert (a.iceConnectionState, a.reason.code[:4]) == ("failed", "ice-")

    async def test_two_lite_agents(self, make):
        with pytest.raises(OperationError, match="both sides are ICE-lite"):
            await connect(make(lite=True), make(lite=True))

    async def test_closing_at_any_moment_leaves_nothing_running(self, make):
        before = asyncio.all_tasks()
        for turns in range(0, 40, 3):
            a, b = make(), make()
            a.addTrack(AudioStreamTrack())
            channel = chat(a)
            work = asyncio.create_task(negotiate(a, b))
            for _ in range(turns):
                await asyncio.sleep(0)
            await a.close()
            [error] = await asyncio.gather(work, return_exceptions=True)
            assert error is None or isinstance(error, InvalidStateError)
            await b.close()
            port = a.sctp.transport.link.port
            assert (channel.readyState, port is None or port.closed) == ("closed", True)
        await until(lambda: asyncio.all_tasks() == before)


class TestChannels:
    async def test_a_coroutine_handler_misses_no_message(self, make):
        a, b, messages = make(), make(), []
        channel = a.createDataChannel("x")
        channel.on("open", lambda: channel.send("with the OPEN"))

        @b.on("datachannel")
        async def accept(channel):
            channel.on("message", messages.append)

        await negotiate(a, b)
        await until(lambda: messages == ["with the OPEN"])

    async def test_a_message_waits_for_its_negotiated_channel(self, make):
        a, b = make(), make()
        here, there = await connect(a, b)
        chat(a, id=7).send("too soon")
        here.send("after it")
        assert await there.next() == "after it"
        assert await chat(b, id=7).next() == "too soon"

    @pytest.mark.parametrize("peer", ["ours", "stock"])
    async def test_options_flow_control_and_closing(self, make, peer):
        a, b = make(), make(ENDS[peer])
        await connect(a, b)
        accepted = collect(b, "datachannel")
        here = a.createDataChannel("x", id=9, protocol="p", ordered=False, maxPacketLifeTime=60000)
        there = await accepted()
        options = (there.id, there.protocol, there.ordered, there.maxPacketLifeTime)
        assert options == (9, "p", False, 60000)
        message, low = collect(there, "message"), collect(here, "bufferedamountlow")
        with pytest.raises(ValueError, match="262144"):
            here.send(bytes(262145))
        here.send(bytes(200_000))
        assert here.bufferedAmount == 200_000
        await low()
        assert (here.bufferedAmount, await message()) == (0, bytes(200_000))
        there.close()
        await until(lambda: here.readyState == there.readyState == "closed")

    async def test_a_last_message_leaves_before_close(self, make):
        a, b = make(), make()
        here, there = await connect(a, b)
        here.send("bye")
        await a.close()
        assert await there.next() == "bye"


@pytest.mark.parametrize(
    ("offerer", "answerer", "setup"),
    [
        ("ours", "ours", "active"),
        ("ours", "lite", "passive"),
        ("ours", "early", "passive"),
        ("stock", "lite-early", "active"),
    ],
)
async def test_the_answer_takes_the_faster_dtls_role(make, offerer, answerer, setup):
    a, b = make(ENDS[offerer]), make(ENDS[answerer])
    await connect(a, b)
    assert sdp.parse(b.localDescription.sdp).transport.setup == setup


async def test_the_hybrid_key_exchange_can_be_asked_for(make):
    pc = make(config=Config().replace(dtls__key_shares=("X25519MLKEM768",)))
    await connect(make(aiortc.RTCPeerConnection), pc)
    assert (pc.features.group, pc.features.post_quantum) == ("X25519MLKEM768", True)


@pytest.mark.parametrize(("caller", "lite"), [("ours", True), ("stock", False)])
async def test_a_lite_server_is_a_full_agent_for_stock_aiortc(make, caller, lite):
    server = make(lite=True)
    await connect(make(ENDS[caller]), server)
    assert ("a=ice-lite" in server.localDescription.sdp) == lite


async def test_without_snap_a_channel_opens_in_time_for_the_cookie(make):
    a, b = make(aiortc.RTCPeerConnection), make()
    here, there, states = chat(a), chat(b, "hello"), []
    there.on("open", lambda: states.append((b.connectionState, b.sctp.state)))
    await negotiate(a, b)
    assert await here.next() == "hello"
    assert states == [("connected", "connecting")]
