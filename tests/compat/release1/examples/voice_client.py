"""Play a WAV file into a call, and record what comes back. Needs `pip install '.[audio]'`.

python examples/voice_client.py http://127.0.0.1:8080 question.wav reply.wav
"""

import argparse
import asyncio
import sys
import wave
from contextlib import suppress

from instant_connect import Client
from warp.aio import Track
from warp.rtp import RtpPacket

try:
    import av
except ImportError:
    sys.exit("This example needs PyAV for Opus: run pip install '.[audio]' in the clone")

RATE, FRAME = 48000, 960
"""Opus's clock, and the samples in 20 ms."""
MAX_PAUSE = 10 * RATE


def encode(path: str) -> list[bytes]:
    """Any rate and any number of channels become 20 ms packets of mono Opus."""
    opus = av.CodecContext.create("libopus", "w")
    assert isinstance(opus, av.AudioCodecContext)
    opus.sample_rate, opus.layout, opus.format, opus.bit_rate = RATE, "mono", "s16", 32000
    with av.open(path) as file:
        if not file.streams.audio:
            raise ValueError(f"{path} has no audio")
        packets = [packet for frame in file.decode(audio=0) for packet in opus.encode(frame)]
    return [bytes(packet) for packet in packets + opus.encode(None)]


def decode(packets: list[RtpPacket]) -> bytes:
    """Each packet goes where its timestamp says, so a loss or a pause is silence."""
    opus = av.CodecContext.create("libopus", "r")
    assert isinstance(opus, av.AudioCodecContext)
    opus.sample_rate, opus.layout, opus.format = RATE, "mono", "s16"
    pcm = bytearray()
    placed = {since(packets[0], packet): packet for packet in packets}
    end = min(placed, default=0)
    for time, packet in sorted(placed.items()):
        pcm += bytes(2 * min(max(time - end, 0), MAX_PAUSE))
        end = time
        with suppress(av.FFmpegError):
            for frame in opus.decode(av.Packet(packet.payload)):
                pcm += bytes(frame.planes[0])[: 2 * frame.samples]
                end += frame.samples
    return bytes(pcm)


def since(first: RtpPacket, packet: RtpPacket) -> int:
    """Samples between two packets. Timestamps wrap at 32 bits."""
    return (packet.timestamp - first.timestamp + 2**31) % 2**32 - 2**31


async def record(track: Track, packets: list[RtpPacket]) -> None:
    async for packet in track:
        if packet.payload:
            packets.append(packet)


async def talk(url: str, speech: list[bytes], wait: float) -> list[RtpPacket]:
    heard: list[RtpPacket] = []
    async with Client(url, audio=True, instant=False) as client:
        async with await client.connect() as call:
            if call.audio is None:
                raise ValueError("the server does not take audio")
            recorder = asyncio.create_task(record(call.audio, heard))
            start = call.port.now()
            for number, payload in enumerate(speech):
                await asyncio.sleep(start + number * FRAME / RATE - call.port.now())
                call.audio.send(payload)
            await asyncio.wait([recorder], timeout=wait)
        await recorder
    return heard


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url")
parser.add_argument("question")
parser.add_argument("reply")
parser.add_argument("--wait", type=float, default=1, help="seconds to listen after the question")
options = parser.parse_args()
try:
    sound = decode(asyncio.run(talk(options.url, encode(options.question), options.wait)))
    with open(options.reply, "wb") as output, wave.open(output, "wb") as reply:
        reply.setparams((1, 2, RATE, 0, "NONE", ""))
        reply.writeframes(sound)
except (OSError, ValueError, av.FFmpegError) as error:
    sys.exit(f"error: {str(error) or type(error).__name__}")
print(f"Recorded {len(sound) / 2 / RATE:.2f} s in {options.reply}")
