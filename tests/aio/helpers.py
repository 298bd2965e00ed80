"""Calls between a listener and its clients, in one process."""

import asyncio
from contextlib import asynccontextmanager

import warp
from warp import aio

LOOPBACK = ["127.0.0.1"]
OPUS = b"\xf8\xff\xfe"


async def echo(call):
    await call.channel.send("hello", early=True)
    async for message in call.channel:
        await call.channel.send(message)


def signal_to(listener, channel_id=0):
    async def signal(offer):
        return listener.answer(offer, channel_id=channel_id)[0]

    return signal


@asynccontextmanager
async def serving(application=echo, host="127.0.0.1", **options):
    async with warp.listen(host, **options) as listener:
        task = asyncio.create_task(listener.serve(application))
        yield listener
    await task


@asynccontextmanager
async def call_pair(**options):
    async with (
        warp.listen() as listener,
        warp.connect(signal_to(listener), hosts=LOOPBACK, **options) as client,
    ):
        yield client, await anext(aiter(listener))


async def dial(port, listener):
    """A call from a port of the test's own, once it has the greeting of `echo`."""
    call = aio.Call(port, warp.Session())
    call.open_channel(id=0)
    call.accept_answer(listener.answer(call.create_offer(), channel_id=0)[0])
    assert await call.channel.receive() == "hello"
    return call


async def echoes(call, message="ping"):
    await call.channel.send(message)
    return await call.channel.receive() == message


def block_udp(port):
    """What the port would send by UDP is lost from now on."""
    for address in port.addresses:
        port.add_link(address, lambda *_: None)


def now():
    return asyncio.get_running_loop().time()
