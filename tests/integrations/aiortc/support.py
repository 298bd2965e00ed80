import asyncio

from aiortc import RTCSessionDescription

from warp.sped import DATA
from warp.stun import Message
from warp.wire import Kind, classify

PATIENCE = 60


async def negotiate(offerer, answerer, offer=str, answer=str):
    """`offer` and `answer` edit the text on its way."""
    for sender, receiver, edit in (offerer, answerer, offer), (answerer, offerer, answer):
        await sender.setLocalDescription()
        sent = sender.localDescription
        await receiver.setRemoteDescription(RTCSessionDescription(edit(sent.sdp), sent.type))


def collect(emitter, event):
    """Returns a function that awaits the next of those events."""
    queue = asyncio.Queue()
    emitter.on(event, lambda *args: queue.put_nowait(args[0] if args else None))
    return lambda: asyncio.wait_for(queue.get(), PATIENCE)


def chat(pc, greeting=None, id=0):
    channel = pc.createDataChannel("chat", negotiated=True, id=id)
    if greeting:
        channel.on("open", lambda: channel.send(greeting))
    channel.next = collect(channel, "message")
    return channel


async def frame(track):
    return await asyncio.wait_for(track.recv(), PATIENCE)


async def stats(pc, type):
    return [stats for stats in (await pc.getStats()).values() if stats.type == type]


def is_hello(datagram):
    """Whether it is a check that carries the ClientHello."""
    if classify(datagram.payload) is not Kind.STUN:
        return False
    return Message.decode(datagram.payload).attributes.get(DATA, b"")[:1] == b"\x16"
