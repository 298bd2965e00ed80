"""The application of barge_in.py, unchanged, as a backend for `warp transceiver`.

python examples/barge_in_backend.py speech.wav 9000
"""

import asyncio
import sys

from barge_in import talk

from instant_connect.backend import Backend


async def main(port: int) -> None:
    async with Backend(talk, "127.0.0.1", port) as backend:
        print(f"ws://127.0.0.1:{backend.address[1]}/", flush=True)
        await backend.serve_forever()


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    asyncio.run(main(int(sys.argv[2]) if sys.argv[2:] else 9000))
