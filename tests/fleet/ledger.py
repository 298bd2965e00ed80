"""A backend that echoes, and prints what it saw of each call. Its argument is a port."""

import asyncio
import json
import sys
from contextlib import suppress

from instant_connect.backend import Backend
from warp.aio import CallEnded

FAREWELL = [f"farewell {number:<5000}" for number in range(20)]


def note(**facts):
    print("ledger", json.dumps(facts), flush=True)


async def application(call):
    call.on_media = lambda _, packet: call.audio.send_packet(packet)
    name, got, sent = await call.channel.receive(), 0, 0
    note(name=name)
    async for message in call.channel:
        got += 1
        with suppress(CallEnded):
            for reply in FAREWELL if message == "bye" else [message]:
                await call.channel.send(reply)
                sent += 1
        if message == "bye":
            break
    with suppress(CallEnded):
        await call.close()
    note(name=name, got=got, sent=sent, reason=call.reason.code, error=call.reason.error)


async def main(port):
    async with Backend(application, port=port) as backend:
        print("Running on", port, flush=True)
        await backend.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
