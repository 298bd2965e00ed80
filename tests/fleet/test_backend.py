"""The backend library behind a transceiver."""

import asyncio
import json
import re

import aiohttp
import pytest

from instant_connect.backend import Backend
from instant_connect.fleet import protocol
from interop.bench._fleet import Talker, frame
from interop.bench._processes import LOOPBACK, free_port
from tests import needs
from tests.fleet.support import (
    behind,
    client,
    counter,
    eventually,
    request,
    transceiver,
    websocket_of,
)
from warp import EarlyMessage, aio
from warp.testing import virtual


@virtual
async def test_a_channel_that_cannot_be_opened_ends_with_the_cause():
    async def application(call):
        with pytest.raises(aio.CallEnded, match="channel-refused") as caught:
            await call.open_channel(id=70_000).receive()
        await call.channel.send(str(caught.value))

    async with behind(application) as node:
        assert "id" in await (await node.call()).channel.receive()


@virtual
async def test_an_application_that_does_not_read_slows_the_client_and_keeps_its_link():
    got = []

    async def application(call):
        await asyncio.sleep(120)
        got.extend([message async for message in call.channel])

    async with behind(application) as node:
        call = await node.call(audio=False)
        for _ in range(60):
            await call.channel.send(bytes(60_000))
        await asyncio.sleep(100)
        [held] = node.backends["primary"].calls.values()
        assert call.reason is None and held._channels.backlog < 1.1 * 2**20
        await asyncio.sleep(30)
        await call.close()
        await eventually(lambda: len(got) == 60)


@virtual
async def test_handovers_move_the_state_and_answer_each_message_once():
    async with behind(counter, "next") as node:
        talker = Talker(call := await node.call())
        assert await call.channel.receive() == "hello"

        async def move():
            for old, new in [("primary", "next"), ("next", "primary"), ("primary", "primary")]:
                await asyncio.sleep(0.2)
                assert await node.service.hand_over(new, source=old) == {call_id: None}

        [call_id] = node.service.server.calls
        moving = asyncio.create_task(move())
        for number in range(60):
            await call.channel.send(str(number))
            await asyncio.sleep(0.025)
        await moving
        replies = [await call.channel.receive() for _ in range(60)]
        assert replies == [f"{number + 1} {number}" for number in range(60)]
        await asyncio.sleep(2)
        assert talker.sent - talker.numbers[-1] <= 5
        assert talker.numbers == sorted(set(talker.numbers))
        assert [len(backend.calls) for backend in node.backends.values()] == [1, 0]


@pytest.mark.parametrize("size", [1, 60_000])
@virtual
async def test_a_backlog_moves_with_the_call(size):
    async def application(call):
        count = [0]
        call.give_state = lambda: str(count[0])
        call.take_state = lambda state: count.insert(0, int(state))
        async for message in call.channel:
            await asyncio.sleep(3 if message[0] == "1" else 0.25)
            count[0] += 1
            await call.channel.send(f"{count[0]} {message.strip()}")

    async with behind(application, "next") as node:
        call = await node.call()
        for number in range(40):
            call.channel.send_nowait(f"{number:<{size}}")
        replies = [await call.channel.receive()]
        moving = asyncio.create_task(node.service.hand_over("next", source="primary"))
        replies += [await call.channel.receive() for _ in range(39)]
        assert replies == [f"{number + 1} {number}" for number in range(40)]
        assert [*(await moving).values()] == [None] or size > 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("busy", "did not finish the message"),
        ("give raises", "give_state failed with KeyError"),
        ("give hangs", "did not give its state within"),
        ("give too much", "give_state failed with ValueError"),
        ("take raises", "take_state failed with KeyError"),
        ("take hangs", "did not take the state within"),
        ("take is missing", "take_state failed with LookupError"),
    ],
)
@virtual
async def test_a_handover_that_cannot_carry_everything_leaves_the_call(fault, cause):
    faults, undone, heard = [fault], [], []

    async def application(call):
        seen = []

        async def hook(name, result):
            if f"{name} raises" in faults:
                raise KeyError
            await asyncio.sleep(100 * (f"{name} hangs" in faults))
            return "x" * 70_000 if f"{name} too much" in faults else result()

        call.give_state = lambda: hook("give", lambda: json.dumps(seen))
        if "take is missing" not in faults:
            call.take_state = lambda state: hook("take", lambda: seen.extend(json.loads(state)))
        call.on_handover_failed = lambda: undone.append(call.role)
        call.on_media = lambda _, packet: heard.append(call.audio.send_packet(packet))
        async for message in call.channel:
            await asyncio.sleep(32 if "busy" in faults and not seen else 0.1)
            seen.append(message)
            await call.channel.send(f"{len(seen)} {message}")

    async with behind(application, "next") as node:
        call = await node.call()
        for number in range(10):
            await call.channel.send(str(number))
        await asyncio.sleep(0.05)
        talker = None if fault == "busy" else Talker(call)
        [failure] = (await node.service.hand_over("next", source="primary")).values()
        assert cause in failure
        await asyncio.sleep(0.3)
        assert undone == ["primary"] * (fault != "busy")
        await (talker := talker or Talker(call)).hear(20)
        faults.clear()
        assert [*(await node.service.hand_over("next", source="primary")).values()] == [None]
        await call.channel.send("10")
        replies = [await call.channel.receive() for _ in range(11)]
        assert replies == [f"{number + 1} {number}" for number in range(11)]
        await talker.hear(20)
        assert talker.numbers == sorted(set(talker.numbers))


@virtual
async def test_a_handler_can_hand_over_from_inside_its_loop():
    async def application(call):
        async for message in call.channel:
            if message == "move":
                await call.hand_over("next")
            else:
                await call.channel.send(f"{message} {call.link}")

    async with behind(application, "next") as node:
        call = await node.call()
        for message in "a", "move", "b":
            await call.channel.send(message)
        first, second = [(await call.channel.receive()).split() for _ in range(2)]
        assert (first[0], second[0]) == ("a", "b") and first[1] != second[1]


@virtual
async def test_a_transceivers_drain_waits_until_the_backend_has_every_message(monkeypatch):
    got = []

    async def application(call):
        await asyncio.sleep(50)
        got.extend([message async for message in call.channel])

    async with behind(application) as node:
        call = await node.call(audio=False)
        for _ in range(35):
            await call.channel.send("\x01" * 60_000)  # Six times as long in JSON.
        await call.close()
        assert not await node.service.server.drain(10)
        assert await node.service.server.drain(100)
        assert len(got) == 35


@virtual
async def test_an_application_hands_itself_over_with_async_hooks_and_its_channel():
    reasons = []

    async def application(call):
        side, taken = call.open_channel("side"), asyncio.get_running_loop().create_future()
        call.give_state = lambda: asyncio.sleep(0.1, "given")

        async def take(state):
            await asyncio.sleep(0.1)
            taken.set_result(state)

        call.take_state = take
        if call.role == "standby":
            await call.connected()
            await side.send(await taken)
        else:
            await side.send("first")
            with pytest.raises(RuntimeError, match="no backend 'nowhere'"):
                await call.hand_over("nowhere")
            await call.hand_over("next")
        reasons.append((await call.wait_closed()).code)

    async with behind(application, "next") as node:
        call = await node.call()
        side = await anext(c async for c in call.channels() if c.label == "side")
        assert [await side.receive() for _ in range(2)] == ["first", "given"]
        assert reasons == ["handed-over"]


@virtual
async def test_a_shadow_runs_the_same_application_and_changes_nothing():
    copied = []

    async def application(call):
        if call.role == "primary":
            return await counter(call)
        await call.channel.send("from the shadow")
        copied.extend([await call.channel.receive(), (await call.audio.receive()).payload])
        raise KeyError

    async with behind(application, "shadow") as node:
        talker = Talker(call := await node.call())
        await call.channel.send("one")
        await talker.hear(20)
        await call.channel.send("two")
        assert [await call.channel.receive() for _ in range(3)] == ["hello", "1 one", "2 two"]
        assert copied == ["one", frame(0)]


@pytest.mark.parametrize("switch", [False, True])
@virtual
async def test_first_messages_are_early_only_if_the_fleet_file_says_so(switch):
    async def application(call):
        early = isinstance(await call.channel.receive(), EarlyMessage)
        await call.connected()
        await call.channel.send(f"{early} {call.features.zero_rtt}")

    async with (
        Backend(application, port=0) as backend,
        transceiver(primary=backend.address[1], zero_rtt=switch) as node,
        client(node.public) as caller,
    ):
        assert await caller.ready()
        call = await caller.connect(first_messages=["first"])
        assert await call.channel.receive() == f"{switch} {switch}"


@virtual
async def test_the_manuals_example_counts_across_a_handover(monkeypatch):
    code = re.search(
        r"```python\n(.*?)```", (needs.ROOT / "docs/guides/backend.md").read_text(), re.DOTALL
    )
    port, programs = free_port(), []
    monkeypatch.setattr(asyncio, "run", programs.append)
    exec(code[1].replace("9000", str(port)), {})
    program = asyncio.create_task(*programs)
    async with transceiver(primary=port) as node:
        call = await node.call()
        assert await call.channel.receive() == "hello"
        for number in 1, 2:
            await call.channel.send("x")
            assert await call.channel.receive() == f"message {number}"
            assert [*(await node.service.hand_over("primary", source="primary")).values()] == [None]
    program.cancel()
    await asyncio.wait([program])


@pytest.mark.slow
@virtual
async def test_ten_minutes_sent_just_before_a_return_play_whole():
    frames = [frame(number) for number in range(30_000)]

    async def application(call):
        await call.connected()
        assert all(call.audio.send(payload) for payload in frames)

    async with behind(application) as node:
        call, heard = await node.call(), []
        began = call.port.now()
        call.on_media = lambda _, packet: heard.append(packet.payload)
        assert not (await call.wait_closed()).error
        assert heard == frames and call.port.now() - began == pytest.approx(600, abs=1)


@virtual
async def test_audio_goes_to_the_backends_own_address_with_its_token():
    port = free_port()
    own = f"ws://{LOOPBACK}:{port}/own"
    async with (
        Backend(counter, port=port, token="a&b", audio_url=own) as backend,
        transceiver(primary=f"ws://{LOOPBACK}:{port}/shared?token=a%26b") as node,
    ):
        await Talker(await node.call()).hear()
        [call] = backend.calls.values()
        assert websocket_of(call._link.audio).request.path.startswith(b"/own?")


@virtual
async def test_a_lost_transceiver_is_an_error():
    async with behind(counter) as node:
        await (await node.call()).channel.receive()
        [call] = node.backends["primary"].calls.values()
        [bridge] = node.service._bridges.values()
        websocket_of(bridge._links[0]._events).underlying_transport.abort()
        assert (await call.wait_closed()).code == "transceiver-lost"
        assert call.channel.reason.error
        with pytest.raises(aio.CallEnded):
            await call.channel.send("anyone?")


@virtual
async def test_who_may_connect(caplog):
    async with Backend(counter, port=0, token="s3cret", max_calls=1) as backend:
        url = f"ws://{LOOPBACK}:{backend.address[1]}/"

        async def status(query, kind=protocol.EVENTS, **options):
            try:
                async with http.ws_connect(url + query, protocols=[kind], **options) as socket:
                    await socket.send_str('{"type": "message"}')
                    return (await socket.receive()).data
            except aiohttp.WSServerHandshakeError as error:
                return error.status

        async with aiohttp.ClientSession() as http:
            assert await status("?link=a") == await status("?link=a&token=é") == 401
            assert await status("?link=a&token=s3cret", origin="http://a.example") == 403
            assert await status("?link=a&token=s3cret", protocol.AUDIO) == 404
            assert await status("?token=s3cret") == await status("?link=a&token=s3cret", "x") == 400
            assert await status("?link=a&token=s3cret") == 1011
            async with transceiver(primary=f"{url}?token=s3cret") as node:
                call = await node.call()
                assert await call.channel.receive() == "hello"
                assert await status("?link=b&token=s3cret") == 503
                health = f"http://{LOOPBACK}:{backend.address[1]}/healthz"
                assert (await request("GET", health)).status == 200
                assert not await backend.drain(1)
                assert (await request("GET", health)).status == 503
                await call.close()
                assert await backend.drain(1)
    assert "Traceback" not in caplog.text


@virtual
async def test_a_reply_survives_a_stall_that_an_echo_catches_up_from():
    needs.module("av")
    from tests.audio.helpers import tone
    from warp.audio import Audio

    async def application(call):
        async with Audio(call.audio, rate=16000) as audio:
            await call.connected()
            if await call.channel.receive() == "reply":
                audio.play(tone(6))
            else:
                async for pcm in audio:
                    audio.play(pcm, live=True)

    async with behind(application) as node:
        heard = []
        for wanted in "reply", "echo":
            call = await node.call()
            call.on_media = lambda *_: heard.append(1)
            await call.channel.send(wanted)
            speaking = asyncio.create_task(hum(call))
            await asyncio.sleep(2)
            [*_, bridge] = node.service._bridges.values()
            stream = websocket_of(bridge._links[0]._audio).underlying_transport
            stream.pause_reading()
            await asyncio.sleep(2)
            stream.resume_reading()
            await asyncio.sleep(2)
            if wanted == "reply":
                await call.wait_closed()
                assert 306 <= len(heard) <= 309  # With the silent tail.
                assert node.sample("warp_live_frames_skipped_total") == 0
            else:
                assert len(bridge._links[0].source.queue) <= 2
            speaking.cancel()


async def hum(call):
    while call.audio.send(b"\xf8\xff\xfe"):
        await asyncio.sleep(0.02)
