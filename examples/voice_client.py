"""Play a WAV file into a call, and record what comes back. Needs `pip install '.[audio]'`.

python examples/voice_client.py http://127.0.0.1:8080 question.wav reply.wav
"""

import argparse
import asyncio
import sys
import wave

from instant_connect import Client
from warp.audio import Audio


async def hear(audio: Audio) -> bytes:
    return b"".join([pcm async for pcm in audio])


async def talk(url: str, question: str, wait: float) -> bytes:
    async with Client(url, audio=True) as client, await client.connect() as call:
        async with Audio(call.audio) as audio:
            heard = asyncio.create_task(hear(audio))
            await audio.play_file(question)
            await asyncio.sleep(wait)
        return await heard


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url")
parser.add_argument("question")
parser.add_argument("reply")
parser.add_argument("--wait", type=float, default=1, help="seconds to listen after the question")
options = parser.parse_args()
try:
    sound = asyncio.run(talk(options.url, options.question, options.wait))
    with open(options.reply, "wb") as output, wave.open(output, "wb") as reply:
        reply.setparams((1, 2, 48000, 0, "NONE", ""))
        reply.writeframes(sound)
except (OSError, ValueError) as error:
    sys.exit(f"error: {str(error) or type(error).__name__}")
print(f"Recorded {len(sound) / 2 / 48000:.2f} s in {options.reply}")
