"""A link's socket, against aiohttp's WebSocket server."""

import asyncio
import ssl
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web
from yarl import URL

from instant_connect.fleet import protocol, websocket
from instant_connect.fleet.backlog import ASSURED, Allowance, Backlog
from instant_connect.fleet.link_socket import LinkSocket
from interop.bench._processes import LOOPBACK
from tests.fleet.support import eventually, serving
from warp.dtls import Certificate


@asynccontextmanager
async def connected(login="", backlog=None):
    end = SimpleNamespace(taken=[], heard=[], room=True, server=None)

    async def accept(request):
        socket = web.WebSocketResponse(protocols=[protocol.AUDIO])
        await socket.prepare(request)
        end.server, end.request, end.wire = socket, request, request.transport
        async for message in socket:
            end.heard.append(message.data)
        return socket

    app = web.Application()
    app.router.add_get("/", accept)
    async with serving(app) as address:
        end.socket = LinkSocket(protocol.AUDIO, end.taken.append, lambda: end.room, bool, backlog)
        await websocket.connect(end.socket, URL(f"ws://{login}{address}/"))
        await eventually(lambda: end.server is not None)
        yield end
        end.socket.abort()


async def test_fragments_text_and_a_close_with_no_code():
    async with connected("ada:p%40ss@") as end:
        assert end.request.headers["Authorization"] == "Basic YWRhOnBAc3M="
        end.wire.write(b"\x02\x01a" + b"\x89\x00" + b"\x80\x01b" + b"\x81\x01t" + b"\x82\x01c")
        end.wire.write(b"\x88\x00")
        await eventually(lambda: end.socket.finished)
        assert (end.taken, end.socket.close_code) == ([b"ab", None, b"c"], 0)


async def test_a_burst_keeps_its_order_and_lets_other_tasks_run():
    async with connected() as end:
        messages, sizes = [number.to_bytes(2) for number in range(2000)], [0]
        end.wire.write(b"".join(b"\x82\x02" + message for message in messages))
        while len(end.taken) < len(messages):
            await asyncio.sleep(0)
            sizes.append(len(end.taken) - sum(sizes))
        assert end.taken == messages and max(sizes) <= 48


async def test_endless_fragments_end_the_socket():
    async with connected() as end:
        end.wire.write(b"\x02\x00" + (b"\x00\x64" + bytes(100)) * 700 + b"\x80\x00")
        await eventually(lambda: end.socket.finished)
        assert end.taken == [] and end.socket.close_code == 1006


async def test_a_reader_that_stalls_gets_all_in_order_and_then_the_close():
    async with connected() as end:
        end.wire.pause_reading()
        sent = 0
        while len(end.socket.unsent) < 10:
            end.socket.send(sent.to_bytes(4) + bytes(1000))
            sent += 1
        end.socket.close()
        end.wire.resume_reading()
        await eventually(lambda: end.socket.finished)
        assert [int.from_bytes(message[:4]) for message in end.heard] == list(range(sent))
        assert end.socket.close_code == 1000


async def test_reading_stops_at_the_shared_allowance_and_loses_nothing():
    allowance = Allowance(limit=0)
    async with connected(backlog=Backlog(1 << 30, allowance)) as end:
        end.room, messages = False, [number.to_bytes(100) for number in range(10_000)]
        end.wire.write(b"".join(b"\x82\x64" + message for message in messages))
        await eventually(lambda: end.socket.backlog.full)
        await asyncio.sleep(0.05)
        assert allowance.used < 8 * ASSURED
        end.room = True
        end.socket.resume()
        await eventually(lambda: len(end.taken) == len(messages))
        assert (end.taken, allowance.used) == (messages, 0)


async def test_wss_checks_the_backends_certificate(tmp_path):
    (pem := tmp_path / "backend.pem").write_bytes(Certificate.generate().to_pem())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    loop = asyncio.get_running_loop()
    async with await loop.create_server(asyncio.Protocol, LOOPBACK, 0, ssl=context) as server:
        url = URL(f"wss://{LOOPBACK}:{server.sockets[0].getsockname()[1]}/")
        with pytest.raises(ssl.SSLCertVerificationError):
            await websocket.connect(LinkSocket(protocol.AUDIO, print, bool, print), url)
