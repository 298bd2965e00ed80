"""A port under load, and on a machine whose addresses change."""

import asyncio
import errno
import os
import socket

import pytest

import warp
from tests.aio.helpers import LOOPBACK, OPUS, call_pair, dial, echoes, now, serving, signal_to
from warp import aio, stun
from warp._admission import handshake_queue as intake
from warp._admission import shortage
from warp.stun import Attribute, Class, Message
from warp.testing import virtual


def first_packet(number):
    attributes = {Attribute.PRIORITY: bytes(4), Attribute.USERNAME: b"ticket%d:x" % number}
    return Message(Class.REQUEST, os.urandom(12), attributes).encode(b"key")


async def echo_audio(call):
    async for packet in call.audio:
        call.audio.send(packet.payload)


@virtual
async def test_first_packets_are_shed_and_a_live_call_is_not_delayed(caplog):
    loop, admitted = asyncio.get_running_loop(), []

    def admit(message, *_):
        admitted.append(message)
        loop.spend(0.001)

    async with (
        serving(echo_audio) as listener,
        warp.connect(signal_to(listener), hosts=LOOPBACK, audio=True) as call,
    ):
        port = listener.port
        port.endpoint.admit = admit
        await asyncio.sleep(1)
        for frame in range(50):
            for number in range(100):  # Five times what the server can take.
                port.deliver(first_packet(number), ("127.0.0.9", 1 + number), port.addresses[0])
            sent = now()
            call.audio.send(OPUS + bytes([frame]))
            assert (await call.audio.receive()).payload[-1] == frame
            assert now() - sent < 0.02
            await asyncio.sleep(sent + 0.02 - now())
        assert list(shortage.current()) == ["cpu"]
        await asyncio.sleep(intake.MAX_WAIT + 0.1)
        assert not shortage.current()
        assert 900 < len(admitted) < 2500
    assert caplog.messages == ["first packets come faster than they can be answered"]


@virtual
async def test_a_call_cannot_jump_the_queue_with_checks_for_others():
    async with serving() as listener, await aio.Port.open(LOOPBACK) as client:
        await dial(client, listener)
        admitted, port = [], listener.port
        port.endpoint.admit = lambda *check: admitted.append(check)
        port.deliver(first_packet(1), client.addresses[0], port.addresses[0])
        assert not admitted
        port.flush()
        assert admitted


@virtual
async def test_a_check_is_decoded_once(monkeypatch):
    decode, decoded, seen = stun.Message.decode, [], []
    monkeypatch.setattr(stun.Message, "decode", lambda data: decoded.append(data) or decode(data))
    async with serving() as listener, await aio.Port.open(LOOPBACK) as port:
        port.observe = seen.append
        await dial(port, listener)
        await asyncio.sleep(12)
    checks = [datagram.payload for datagram in seen if datagram.payload[:2] == b"\x00\x01"]
    assert len(checks) > 2
    assert [decoded.count(check) for check in checks] == [1] * len(checks)


@virtual
async def test_a_wildcard_follows_the_machines_addresses(addresses):
    async with serving(host="0.0.0.0", tcp=True) as listener:

        def offered():
            return sorted((c.host, c.protocol) for c in listener.port.candidates)

        at_first = offered()
        addresses.append("127.0.0.5")
        await asyncio.sleep(1.5)
        assert offered() == [*at_first, ("127.0.0.5", "tcp"), ("127.0.0.5", "udp")]
        assert len({number for _, number in listener.port.addresses}) == 1
        socket.create_connection(listener.port.addresses[-1]).close()
        addresses.clear()
        await asyncio.sleep(1.5)
        assert offered() == at_first == [("127.0.0.1", "tcp"), ("127.0.0.1", "udp")]


@pytest.mark.parametrize("config", [warp.Config(), warp.Config.server()], ids=["full", "lite"])
@virtual
async def test_a_full_agent_that_advertises_checks_from_its_socket(config):
    async with (
        serving(config=config) as listener,
        await aio.Port.open(LOOPBACK, advertise=["127.0.0.2"]) as port,
    ):
        start = now()
        call = await dial(port, listener)
        assert now() - start < 0.02
        offer = call.create_offer(ice_restart=True)
        assert " 127.0.0.2 " in offer and f"127.0.0.1 {port.addresses[0][1]}" not in offer
        call.accept_answer(next(iter(listener.calls.values())).accept_offer(offer))
        await asyncio.sleep(60)
        assert await echoes(call)


@virtual
async def test_a_key_log_that_cannot_be_written_warns_once_and_calls_go_on(tmp_path, caplog):
    path = tmp_path / "later" / "keys.log"
    async with (
        serving(keylog=aio.keylog_to(path)) as listener,
        await aio.Port.open(LOOPBACK) as port,
    ):
        for _ in range(2):
            await dial(port, listener)
        assert len(caplog.messages) == 1 and str(path) in shortage.current()["keylog"]
        path.parent.mkdir()
        await dial(port, listener)
    assert "CLIENT_TRAFFIC_SECRET_0" in path.read_text()
    assert not shortage.current()


@virtual
async def test_any_free_number_is_one_that_is_free_on_every_address(monkeypatch):
    bind, asked = socket.socket.bind, []

    def taken_at_first(sock, address):
        asked.append(address)
        if len(asked) == 2:
            raise OSError(errno.EADDRINUSE, "Address already in use")
        bind(sock, address)

    monkeypatch.setattr(socket.socket, "bind", taken_at_first)
    async with await aio.Port.open(["127.0.0.1", "127.0.0.2"]) as port:
        number = port.addresses[0][1]
        assert port.addresses == [("127.0.0.1", number), ("127.0.0.2", number)]
        assert [candidate.address for candidate in port.candidates] == port.addresses


@virtual
async def test_a_handler_may_detach_its_session_when_a_message_comes():
    async with call_pair() as (client, server):
        await asyncio.sleep(1)
        server.on_event = lambda _: server.port.detach(server.session)
        await client.channel.send("last")
        assert await server.channel.receive() == "last"
        await asyncio.sleep(0.1)
        assert server.reason is None
        server.on_event = None
        server._attach()


@virtual
async def test_a_new_timer_is_set_while_a_session_waits_for_its_reply():
    async with call_pair() as (client, server), await aio.Port.open(LOOPBACK) as other:
        await asyncio.sleep(1)
        port, sent, [(address, sock)] = server.port, [], client.port._udp.items()
        client.port.add_link(address, lambda payload, _: sent.append(payload))
        client.channel.send_nowait("question")
        client.port.flush()
        port.deliver(sent[0], address, *port.addresses)
        idle = aio.Call(port, warp.Session(warp.Config.server(ice__connect_timeout=0.1)))
        idle.accept_offer(aio.Call(other, warp.Session()).create_offer())
        port.flush()
        assert port._replying and port._timer.when() == pytest.approx(now() + 0.1)
        client.port.add_link(address, sock.sendto)
