"""Batches of datagrams in one system call, and replies that carry the acknowledgement."""

import asyncio
import errno
import os
import socket
import sys

import pytest

from warp import Config, Session, aio
from warp.aio._net import offload

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's UDP offload")


async def connect(near, far, config=None):
    a, b = aio.Call(near, Session(config)), aio.Call(far, Session(config))
    channels = a.open_channel(id=0), b.open_channel(id=0)
    a.accept_answer(b.accept_offer(a.create_offer()))
    for sender, receiver in channels, channels[::-1]:
        await sender.send("hello")
        await receiver.receive()
    return channels


class Refusing(socket.socket):
    def sendmsg(self, *_):
        raise OSError(errno.EIO, "the device cannot checksum")


class WithoutGso(socket.socket):
    def getsockopt(self, *_):
        raise OSError(errno.ENOPROTOOPT, "no such option")

    def sendmsg(self, buffers, ancillary, *rest):
        return super().sendmsg(buffers, [], *rest)


@pytest.mark.parametrize("kernel", [socket.socket, Refusing, WithoutGso])
def test_a_plain_socket_gets_each_datagram_of_a_batch_in_order(kernel):
    sizes = [1200] * 70 + [30, 1200, 1200] + [500] * 9
    payloads = [os.urandom(size) for size in sizes]
    with kernel(type=socket.SOCK_DGRAM) as a, socket.socket(type=socket.SOCK_DGRAM) as b:
        b.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        b.bind(("127.0.0.1", 0))
        b.settimeout(5)
        offload.send_runs(a, payloads, b.getsockname())
        assert [b.recv(65536) for _ in payloads] == payloads


def coalesces(port):
    [sock] = port._udp.values()
    return sock.getsockopt(socket.IPPROTO_UDP, offload._UDP_GRO)


@linux
@pytest.mark.parametrize("version", ["1.3", "1.2"])
async def test_a_bulk_transfer_is_coalesced_and_arrives_whole(version):
    async with (
        await aio.Port.open(["127.0.0.1"]) as near,
        await aio.Port.open(["127.0.0.1"]) as far,
    ):
        a, b = await connect(near, far, Config().replace(dtls__versions=(version,)))
        assert not coalesces(far)
        messages = [os.urandom(size) for size in [60_000, 1, 16_384] * 30]
        for message in messages:
            a.send_nowait(message)
        assert [await b.receive() for _ in messages] == messages
        assert coalesces(far)


@linux
async def test_coalesced_datagrams_that_are_not_records_are_taken_apart():
    async with await aio.Port.open(["127.0.0.1"]) as port:
        [address], got = port._udp, asyncio.Queue()
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.bind(("127.0.0.1", 0))
            port.diverted[address, sender.getsockname()] = got.put_nowait
            for first, size in (20, 1100), (0, 100):  # The first run turns coalescing on.
                payloads = [bytes([first + n]) * size for n in range(20)]
                offload.send_runs(sender, payloads, address)
                assert [await got.get() for _ in payloads] == payloads
                assert coalesces(port)


@linux
async def test_coalesced_records_of_two_calls_reach_both():
    async with (
        await aio.Port.open(["127.0.0.1"]) as near,
        await aio.Port.open(["127.0.0.1"]) as far,
    ):
        pairs, held = [await connect(near, far) for _ in range(2)], []
        await asyncio.sleep(0.3)
        near.add_link(*near.addresses, lambda payload, _: held.append(payload))
        for sender, _ in pairs:
            sender.send_nowait(bytes(500))
        await asyncio.sleep(0.05)
        records = [payload for payload in held if len(payload) > 500][:2]
        far._deliver_coalesced(b"".join(records), len(records[0]), *near.addresses, *far.addresses)
        async with asyncio.timeout(5):
            assert [await receiver.receive() for _, receiver in pairs] == [bytes(500)] * 2


async def test_a_request_and_its_reply_take_one_datagram_each():
    async with (
        await aio.Port.open(["127.0.0.1"]) as near,
        await aio.Port.open(["127.0.0.1"]) as far,
    ):
        a, b = await connect(near, far)

        async def echo():
            async for message in b:
                await b.send(message)

        task, seen = asyncio.create_task(echo()), []
        far.observe = seen.append
        for _ in range(200):
            await a.send("ping")
            await a.receive()
        task.cancel()
    assert 400 <= len(seen) < 600  # With separate acknowledgements it would be 800.
