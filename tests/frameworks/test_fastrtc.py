"""The FastRTC example, called with tickets."""

# ruff: noqa: E402

import json
import os

import pytest

from instant_connect import Client, SignallingError
from tests.frameworks.support import example, hear, require, tone
from tests.instant.running import until
from warp.audio import Audio

require("fastrtc")
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

from tests.instant.test_asgi import under_uvicorn


@pytest.mark.parametrize("channel_id", [0, None], ids=["negotiated", "dcep"])
async def test_a_stream_greets_echoes_fills_and_cleans_up(channel_id):
    module = example("fastrtc_server")
    stream = module.stream
    stream.concurrency_limit = 1
    options = {"hosts": ["127.0.0.1"], "audio": True, "channel_id": channel_id}
    async with under_uvicorn(module.app) as url, Client(f"{url}/rtc", **options) as client:
        for _ in range(2):
            await client.ready()
            call = await client.connect()
            assert (call.instant, await call.channel.receive()) == (True, "hello")
            audio = Audio(call.audio, 16000)
            audio.play(tone(1000, 10))
            await hear(audio, 1000)
            await call.channel.send("ping")
            assert "ping" in json.loads(await call.channel.receive())["data"]
            with pytest.raises(SignallingError, match="the server is full"):
                await client.connect()
            await call.close()
            await until(lambda: not (stream.pcs or stream.connections or stream.handlers))
