"""One Pipecat bot behind two transports, for `warp bench pipecat`: `python -m … HOST PORT`.

It greets with a tone, answers each client message with its data, and is interrupted by `hush`.
`/api/offer` is SmallWebRTCTransport's route, and `/calls` and `/tickets` are ours. On each,
`?mode=` says when to greet: `connected`, `early` (ours only) or `ready`.
"""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

import numpy
from aiohttp import web
from loguru import logger
from pipecat.frames.frames import InputAudioRawFrame, OutputAudioRawFrame, TTSAudioRawFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.transports.base_transport import TransportParams
from pipecat.transports.smallwebrtc import request_handler as small
from pipecat.transports.smallwebrtc.transport import SmallWebRTCTransport
from pipecat.workers.runner import WorkerRunner

from instant_connect import Grant, Server, ServerCall, signalling_app
from instant_connect.integrations.pipecat import WarpTransport
from interop import clients
from warp import aio

_RATE = 24000
_TONE = (12000 * numpy.sin(numpy.arange(20 * _RATE) * 2 * numpy.pi * 440 / _RATE)).astype("int16")

logger.remove()
logger.add(sys.stderr, level="ERROR")


async def _bot(transport: Any, mode: str) -> None:
    worker = PipelineWorker(Pipeline([transport.input(), transport.output()]))
    runner = WorkerRunner(handle_sigint=False)

    async def greet(*_: object) -> None:
        await worker.queue_frame(TTSAudioRawFrame(_TONE.tobytes(), _RATE, 1))

    async def answer(rtvi: Any, message: Any) -> None:
        if message.type == "hush":
            await rtvi.interrupt_bot()
        await rtvi.send_server_response(message, message.data)

    async def leave(*_: object) -> None:
        await runner.cancel()

    if mode == "ready":
        worker.rtvi.add_event_handler("on_client_ready", greet)
    else:
        transport.add_event_handler("on_client_connected", greet)
    worker.rtvi.add_event_handler("on_client_message", answer)
    transport.add_event_handler("on_client_disconnected", leave)
    await runner.add_workers(worker)
    await runner.run()


class _Echo(FrameProcessor):
    async def process_frame(self, frame: Any, direction: Any) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, InputAudioRawFrame):
            frame = OutputAudioRawFrame(frame.audio, frame.sample_rate, frame.num_channels)
        await self.push_frame(frame, direction)


async def echo(make_transport: Callable[[TransportParams], Any]) -> None:
    """The bot of `warp bench pipecat_calls`, which plays back what it hears."""
    transport, runner = make_transport(_params()), WorkerRunner(handle_sigint=False)
    pipeline = Pipeline([transport.input(), _Echo(), transport.output()])
    await runner.add_workers(PipelineWorker(pipeline))
    await runner.run()


def _params() -> TransportParams:
    return TransportParams(audio_in_enabled=True, audio_out_enabled=True)


async def _ours(call: ServerCall) -> None:
    mode = call.context.decode()
    await _bot(WarpTransport(call, _params(), early=mode == "early"), mode)


async def _grant(request: web.Request) -> Grant:
    return Grant(context=request.query.get("mode", "").encode())


def _add_baseline(app: web.Application) -> None:
    handler = small.SmallWebRTCRequestHandler(ice_servers=[])
    bots: list[asyncio.Task[None]] = []

    async def offer(request: web.Request) -> web.Response:
        async def start(connection: Any) -> None:
            transport = SmallWebRTCTransport(connection, _params())
            bots.append(asyncio.create_task(_bot(transport, request.query["mode"])))

        asked = small.SmallWebRTCRequest.from_dict(await request.json())
        return web.json_response(await handler.handle_web_request(asked, start))

    async def trickle(request: web.Request) -> web.Response:
        body = await request.json()
        candidates = [small.IceCandidate(**each) for each in body["candidates"]]
        await handler.handle_patch_request(small.SmallWebRTCPatchRequest(body["pc_id"], candidates))
        return web.json_response({})

    app.add_routes([web.post("/api/offer", offer), web.patch("/api/offer", trickle)])


async def _make_app(host: str, number: int) -> web.Application:
    module = clients.bundle("pipecat")

    async def get_module(request: web.Request) -> web.Response:
        return web.Response(text=module, content_type="text/javascript")

    server = Server(await aio.Port.open([host], number), _ours)
    app = signalling_app(server, authorise=_grant, demo=False)
    app.router.add_get("/pipecat.js", get_module)
    _add_baseline(app)
    return app


if __name__ == "__main__":
    address = sys.argv[1], int(sys.argv[2])
    web.run_app(_make_app(*address), host=address[0], port=address[1])
