"""One aiortc application, for either class, on a test network; and a page that calls it.

The benchmark times these calls, and the tests check what happens in them.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from aiortc import RTCConfiguration, RTCPeerConnection, RTCSessionDescription

from interop.browser import Browser
from interop.net import Host

Factory = Callable[[RTCConfiguration], RTCPeerConnection]
Signal = Callable[[str], Awaitable[str]]

_OFFER = """
const pc = (globalThis.pc = new RTCPeerConnection());
const media = { audio: true, video: { width: 320, height: 240 } };
globalThis.stream ??= await navigator.mediaDevices.getUserMedia(media);
for (const track of args[0] ? stream.getTracks() : []) pc.addTrack(track, stream);
pc.ontrack = ({ track }) => {
  const player = Object.assign(document.createElement("video"), { autoplay: true });
  player.srcObject = new MediaStream([track]);
  document.body.append(player);
};
const channel = (globalThis.channel = pc.createDataChannel("", { negotiated: true, id: 0 }));
globalThis.messages = [];
channel.onmessage = ({ data }) => messages.push([data, performance.now()]);
globalThis.until = async (condition) => {
  while (!(await condition())) await new Promise((resolve) => setTimeout(resolve, 20));
};
await pc.setLocalDescription();
await until(() => pc.localDescription.sdp.includes("a=candidate:"));
return pc.localDescription.sdp;
"""
_ANSWER = """
const [sdp, due] = args;
await new Promise((resolve) => setTimeout(resolve, Math.max(0, due - Date.now())));
const applied = performance.now();
await pc.setRemoteDescription({ type: "answer", sdp });
await until(() => messages.length);
return [messages[0][0], (messages[0][1] - applied) / 1000];
"""


def make(factory: Factory) -> RTCPeerConnection:
    return factory(RTCConfiguration(iceServers=[]))


async def answer(pc: RTCPeerConnection, host: Host, offer: str) -> str:
    """Greet on channel 0, and echo messages and tracks."""
    channel = pc.createDataChannel("", negotiated=True, id=0)
    channel.on("open", lambda: channel.send("hello"))
    channel.on("message", channel.send)
    pc.on("track", pc.addTrack)
    with host.entered():
        await pc.setRemoteDescription(RTCSessionDescription(offer, "offer"))
        await pc.setLocalDescription()
    return pc.localDescription.sdp


async def call(pc: RTCPeerConnection, host: Host, signal: Signal) -> tuple[str, float]:
    """The first message, and the seconds from the answer to it."""
    loop = asyncio.get_running_loop()
    messages: asyncio.Queue[tuple[str, float]] = asyncio.Queue()
    channel = pc.createDataChannel("", negotiated=True, id=0)
    channel.on("message", lambda message: messages.put_nowait((message, loop.time())))
    with host.entered():
        await pc.setLocalDescription()
    description = RTCSessionDescription(await signal(pc.localDescription.sdp), "answer")
    applied = loop.time()
    await pc.setRemoteDescription(description)
    message, time = await asyncio.wait_for(messages.get(), 60)
    return message, time - applied


async def browser_offer(browser: Browser, *, media: bool) -> str:
    return str(await browser.evaluate(_OFFER, media))


async def browser_answer(browser: Browser, sdp: str, due: float = 0) -> Any:
    """Apply the answer at the Unix time `due`. The result is as `call`'s."""
    return await browser.evaluate(_ANSWER, sdp, due * 1000)


@asynccontextmanager
async def website(
    host: Host, app: web.Application | None = None, port: int = 8000
) -> AsyncIterator[str]:
    """Serve `app`, or else an empty page: a browser gives its camera only to a real origin."""

    async def empty(request: web.Request) -> web.Response:
        return web.Response(text="<!doctype html><body>", content_type="text/html")

    if app is None:
        app = web.Application()
        app.router.add_get("/", empty)
    with host.entered():
        listener = socket.create_server((host.ip, port))
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield f"http://{host.ip}:{port}/"
    finally:
        await runner.cleanup()
