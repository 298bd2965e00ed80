"""A Pipecat bot that takes tickets. It greets with a tone, then echoes what it hears.

    pip install '.[pipecat]'
    python examples/pipecat_bot.py 8080

Call it with Pipecat's browser client and `InstantConnectTransport`, or with
`warp connect http://127.0.0.1:8080 --instant --record heard.wav`.
Put speech and language services where `Parrot` is.
"""

import sys
from collections.abc import AsyncIterator

import numpy
from aiohttp import web
from pipecat.frames.frames import Frame, InputAudioRawFrame, OutputAudioRawFrame, TTSAudioRawFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.workers.runner import WorkerRunner

from instant_connect import Server, ServerCall, signalling_app
from instant_connect.integrations.pipecat import WarpTransport
from warp import aio

TONE = (8000 * numpy.sin(numpy.arange(4800) * 2 * numpy.pi * 440 / 24000)).astype("int16")


class Parrot(FrameProcessor):
    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, InputAudioRawFrame):
            frame = OutputAudioRawFrame(frame.audio, frame.sample_rate, frame.num_channels)
        await self.push_frame(frame, direction)


async def bot(call: ServerCall) -> None:
    transport = WarpTransport(call, early=True)  # The greeting is no secret.
    worker = PipelineWorker(Pipeline([transport.input(), Parrot(), transport.output()]))
    runner = WorkerRunner(handle_sigint=False)

    @transport.event_handler("on_client_connected")
    async def greet(transport: WarpTransport, call: ServerCall) -> None:
        await worker.queue_frame(TTSAudioRawFrame(TONE.tobytes(), 24000, 1))

    @transport.event_handler("on_client_disconnected")
    async def leave(transport: WarpTransport, call: ServerCall) -> None:
        await runner.cancel()

    await runner.add_workers(worker)
    await runner.run()


async def make_app() -> web.Application:
    port = await aio.Port.open(["127.0.0.1"])
    server = Server(port, bot)

    async def lifetime(app: web.Application) -> AsyncIterator[None]:
        async with port, server:
            yield

    app = signalling_app(server, origins=["*"], demo=False)
    app.cleanup_ctx.append(lifetime)
    return app


if __name__ == "__main__":
    web.run_app(make_app(), host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8080)
