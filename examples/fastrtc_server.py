"""A FastRTC stream that takes tickets, beside its own routes. It echoes audio.

    pip install '.[fastrtc]'
    uvicorn --app-dir examples fastrtc_server:app --port 8080

Call http://127.0.0.1:8080/rtc with the browser module, or with `warp connect --audio`.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from fastrtc import AsyncStreamHandler, Stream

from instant_connect import signalling_asgi
from instant_connect.integrations.fastrtc import FastRTCServer
from warp import aio


class Echo(AsyncStreamHandler):
    def __init__(self) -> None:
        super().__init__(input_sample_rate=24000, output_sample_rate=24000)
        self.heard: asyncio.Queue[Any] = asyncio.Queue()

    async def start_up(self) -> None:
        await self.send_message("hello")

    async def receive(self, frame: Any) -> None:
        self.heard.put_nowait(frame)

    async def emit(self) -> Any:
        return await self.heard.get()

    def copy(self) -> "Echo":
        return Echo()


stream = Stream(Echo(), modality="audio", mode="send-receive", concurrency_limit=10)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with await aio.Port.open(["127.0.0.1"]) as port, FastRTCServer(port, stream) as server:
        app.mount("/rtc", signalling_asgi(server))
        yield


app = FastAPI(lifespan=lifespan)
stream.mount(app)
