"""A backend that records all that it is told, and other things that the fleet's tests share."""

import asyncio
import json
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from instant_connect.backend import Backend as LibraryBackend
from instant_connect.client.client import Client
from instant_connect.fleet import protocol
from instant_connect.fleet.config import Watched
from instant_connect.relay.worker import udp_socket
from instant_connect.server.server import Grant
from instant_connect.tickets.keys import Keys
from instant_connect.tickets.route import Route
from instant_connect.transceiver.service import Transceiver, parse_transceiver_fleet
from interop.bench._processes import LOOPBACK


async def eventually(condition, timeout=30):
    """The first true value of a function, which may be async."""
    async with asyncio.timeout(timeout):
        while True:
            value = condition()
            if value := await value if asyncio.iscoroutine(value) else value:
                return value
            await asyncio.sleep(0.01)


async def request(method, url, **options):
    async with aiohttp.ClientSession() as http, http.request(method, url, **options) as response:
        response.content_text = await response.text()
        return response


def total(exposition, name, **labels):
    samples = (s for family in text_string_to_metric_families(exposition) for s in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


async def metric(address, name, **labels):
    return total((await request("GET", f"http://{address}/metrics")).content_text, name, **labels)


async def reaches(address, name, least=1, **labels):
    async def enough():
        return await metric(address, name, **labels) >= least

    await eventually(enough)


def client(address, **options):
    return Client(f"http://{address}", **{"audio": True, "hosts": [LOOPBACK], **options})


def websocket_of(link_socket):
    """The picows transport that carries it, whether that is its own or a shared one."""
    wire = link_socket.wire
    return (wire._shared.socket.wire if hasattr(wire, "_shared") else wire).transport


class Peer:
    """The backend's end of one link. It echoes, and signs each frame with its name. No frame of
    its own may be skipped, so a stall of the machine loses none."""

    def __init__(self, name):
        self.name = name
        self.events, self.input = [], []
        self.event_socket = self.audio_socket = None
        self.running = asyncio.Event()
        self.running.set()
        self.closed = False

    def got(self, kind):
        return [event for event in self.events if event["type"] == kind]

    async def next(self, kind, number=0):
        return (await eventually(lambda: self.got(kind)[number:]))[0]

    def frames(self, kind=protocol.Input.LIVE):
        return [int.from_bytes(data[8:12]) for data in self.input if data[0] == kind]

    async def send(self, kind, **fields):
        await self.event_socket.send_json({"type": kind, **fields})

    async def play(self, *messages):
        await eventually(lambda: self.audio_socket is not None)
        for message in messages:
            await self.audio_socket.send_bytes(message)

    async def on_event(self, event):
        self.events.append(event)
        match event:
            case {"type": "start"} if self.name != "mute":
                await self.send("accept")
                if event["role"] == "standby" and self.name != "cold":
                    await self.send("ready")
            case {"type": "message"}:  # Copies too, whose answers must never reach the client.
                await self.event_socket.send_json(event)
            case {"type": "release"}:
                await self.send("released", state=f"from {self.name}")

    async def on_audio(self, data):
        self.input.append(data)
        if data[0] == protocol.Input.END:
            await self.play(bytes([protocol.Output.END]))
        else:
            await self.play(bytes([protocol.Output.KEPT_FRAME]) + data[7:12] + self.name.encode())


class Backend:
    """Serves any name as a path: `ws://HOST:PORT/NAME`."""

    def __init__(self):
        self.peers = {}
        self.address = None

    def urls(self, *names):
        return {name: f"ws://{self.address}/{name}" for name in names}

    def named(self, name):
        return [peer for peer in self.peers.values() if peer.name == name and peer.events]

    async def peer(self, name="primary", number=0):
        return (await eventually(lambda: self.named(name)[number:]))[0]

    async def connect(self, request):
        socket = web.WebSocketResponse(protocols=[protocol.EVENTS, protocol.AUDIO], timeout=1)
        await socket.prepare(request)
        peer = self.peers.setdefault(request.query["link"], Peer(request.match_info["name"]))
        audio = socket.ws_protocol == protocol.AUDIO
        setattr(peer, "audio_socket" if audio else "event_socket", socket)
        socket.transport = request.transport
        async for message in socket:
            await peer.running.wait()
            with suppress(ConnectionError):
                await (
                    peer.on_audio(message.data)
                    if audio
                    else peer.on_event(json.loads(message.data))
                )
        peer.closed |= not audio
        return socket


@asynccontextmanager
async def serving(app, sock=None):
    runner = web.AppRunner(app, shutdown_timeout=0.1, access_log=None)
    await runner.setup()
    try:
        await (web.SockSite(runner, sock) if sock else web.TCPSite(runner, LOOPBACK, 0)).start()
        yield f"{LOOPBACK}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@asynccontextmanager
async def transceiver(shadow=None, zero_rtt=False, **backends):
    """One on this loop, which may be a virtual one. Each backend is a port or a URL."""
    backends |= {"shadow": shadow} if shadow else {}
    urls = {n: b if isinstance(b, str) else f"ws://{LOOPBACK}:{b}/" for n, b in backends.items()}
    lines = ["[backends]", *(f"{name} = {url}" for name, url in urls.items())]
    async with AsyncExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "fleet.ini")
        lines += "[switches]", f"shadow = {bool(shadow)}", f"zero_rtt = {zero_rtt}"
        path.write_text("\n".join(lines))
        udp = stack.enter_context(udp_socket((LOOPBACK, 0)))
        fleet = Watched(path, parse_transceiver_fleet)
        service = Transceiver(udp, Route(), fleet, Keys.generate(time.time()))
        await stack.enter_async_context(service)
        public = await stack.enter_async_context(serving(service.public_app()))

        async def call(**options):
            return await (await stack.enter_async_context(client(public, **options))).connect()

        sample = service.server.metrics.registry.get_sample_value
        yield SimpleNamespace(service=service, call=call, sample=sample, public=public)


@asynccontextmanager
async def behind(application, *more, **options):
    """The application is `primary`, and each further name, in a backend of its own."""
    async with AsyncExitStack() as stack:
        backends = {
            name: await stack.enter_async_context(LibraryBackend(application, port=0, **options))
            for name in ("primary", *more)
        }
        async with transceiver(**{n: b.address[1] for n, b in backends.items()}) as node:
            node.backends = backends
            yield node


async def counter(call):
    """It numbers messages and echoes audio, and its count moves with the call."""
    seen = []
    call.give_state = lambda: json.dumps(seen)
    call.take_state = lambda state: seen.extend(json.loads(state))
    if call.role != "standby":
        await call.channel.send("hello", early=True)

    async def echo():
        async for packet in call.audio:
            call.audio.send_packet(packet)

    echoing = asyncio.create_task(echo())
    async for message in call.channel:
        await asyncio.sleep(0.03)
        seen.append(message)
        await call.channel.send(f"{len(seen)} {message}")
    await echoing


async def log_in(request):
    user = request.headers.get("User")
    return Grant(context=user.encode()) if user else None
