"""Tracks follow what is negotiated."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from warp import Config, Session, aio
from warp.events import ReportsReceived
from warp.negotiation import DEFAULT_CODECS
from warp.rtp import Feedback

OPUS = b"\xf8\xff\xfe"


@asynccontextmanager
async def calls(**server):
    async with await aio.Port.open(["127.0.0.1"]) as a, await aio.Port.open(["127.0.0.1"]) as b:
        yield aio.Call(a, Session()), aio.Call(b, Session(Config.server(**server)))


async def negotiate(offerer, answerer):
    offerer.accept_answer(answerer.accept_offer(offerer.create_offer()))
    await asyncio.gather(offerer.connected(), answerer.connected())


async def test_a_request_for_a_key_frame_reaches_the_sender():
    async with calls() as (client, server):
        video, feedback = client.add_track("video"), asyncio.Queue()

        def on_event(event):
            for packet in event.packets if isinstance(event, ReportsReceived) else ():
                if isinstance(packet, Feedback):
                    feedback.put_nowait(packet)

        client.on_event = on_event
        assert video.codecs == ()
        await negotiate(client, server)
        assert video.codecs[0].name == "VP8"
        assert video.send(b"picture", samples=3000)
        packet = await server.tracks[0].receive()
        server.tracks[0].request_key_frame()
        ours = server.session.agreement.media[0].local_ssrc
        assert await feedback.get() == Feedback.picture_loss(ours, packet.ssrc)


@pytest.mark.parametrize("stopper_offers", [True, False])
async def test_a_stopped_track_ends_though_its_section_stays_for_the_bundle(stopper_offers):
    async with calls() as (client, server):
        audio, video = client.add_track("audio"), client.add_track("video")
        await negotiate(client, server)
        client.session.stop_media(audio.mid)
        await negotiate(*((client, server) if stopper_offers else (server, client)))
        assert client.tracks == [video]
        assert not audio.send(OPUS)
        with pytest.raises(aio.CallEnded, match="track-ended"):
            await audio.receive()


async def test_a_track_that_the_answer_rejects_ends():
    async with calls(codecs={"audio": DEFAULT_CODECS["audio"]}) as (client, server):
        audio, video = client.add_track("audio"), client.add_track("video")
        await negotiate(client, server)
        assert client.tracks == [audio]
        assert [packet async for packet in video] == []


async def test_a_track_added_before_the_peers_offer_takes_its_section():
    async with calls() as (client, server):
        client.add_track("video")
        theirs = client.add_track("audio")
        ours, extra = server.add_track("audio"), server.add_track("audio")
        await negotiate(client, server)
        assert server.audio is ours and ours.mid == theirs.mid
        assert not extra.send(OPUS)
        assert ours.send(OPUS)
        assert (await theirs.receive()).payload == OPUS
        await negotiate(server, client)
        assert extra.send(OPUS)
        assert (await client.tracks[2].receive()).payload == OPUS


async def test_early_media_can_be_sent_once_a_server_is_writable():
    async with calls() as (client, server):
        audio = client.add_track("audio")
        client.accept_answer(server.accept_offer(client.create_offer()))
        await server.writable()
        assert server.audio.send(OPUS, early=True)
        assert (await audio.receive()).payload == OPUS


def test_fields_of_one_layer_change_together():
    config = Config().replace(dtls__min_retransmit=90, dtls__max_retransmit=120)
    assert (config.dtls.min_retransmit, config.dtls.max_retransmit) == (90, 120)


async def test_a_media_handler_that_raises_in_mid_call_ends_that_call():
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    async with calls() as (client, server):
        audio = client.add_track("audio")
        await negotiate(client, server)
        for _ in range(20):
            assert audio.send(OPUS)
            await server.audio.receive()
        server.on_media = lambda mid, packet: 1 / 0
        assert audio.send(OPUS)
        assert (await server.wait_closed()).code == "internal-error"
        await client.wait_closed()
    assert [type(context["exception"]) for context in errors] == [ZeroDivisionError]
