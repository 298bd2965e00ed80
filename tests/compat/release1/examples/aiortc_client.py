"""An aiortc client that sends audio, video and a message, and records what comes back.

    python examples/aiortc_client.py http://127.0.0.1:8080 echo.mkv

It can call `aiortc_server.py` or `aiortc_tickets.py`. Only the import of `RTCPeerConnection`, and
the line that prints `features`, differ from a plain aiortc application.
"""

import asyncio
import sys

import aiohttp
from aiortc import AudioStreamTrack, RTCConfiguration, RTCSessionDescription, VideoStreamTrack
from aiortc.contrib.media import MediaRecorder

from warp.integrations.aiortc import RTCPeerConnection

PACKETS = 30
"""Of each kind: about a second of video."""


async def main(url: str, path: str) -> None:
    pc, recorder = RTCPeerConnection(RTCConfiguration(iceServers=[])), MediaRecorder(path)
    pc.addTrack(AudioStreamTrack())
    pc.addTrack(VideoStreamTrack())
    pc.on("track", recorder.addTrack)
    messages: asyncio.Queue[str] = asyncio.Queue()
    channel = pc.createDataChannel("chat", negotiated=True, id=0)
    channel.on("open", lambda: channel.send("ping"))
    channel.on("message", messages.put_nowait)
    try:
        async with asyncio.timeout(60), aiohttp.ClientSession(raise_for_status=True) as http:
            await pc.setLocalDescription(await pc.createOffer())
            response = await http.post(f"{url}/calls?dcid=0", data=pc.localDescription.sdp)
            await pc.setRemoteDescription(RTCSessionDescription(await response.text(), "answer"))
            await recorder.start()
            print(await messages.get(), await messages.get())
            print(pc.features)
            while not await has_enough(pc):
                await asyncio.sleep(0.1)
    finally:
        await recorder.stop()
        await pc.close()


async def has_enough(pc: RTCPeerConnection) -> bool:
    inbound = [stats for stats in (await pc.getStats()).values() if stats.type == "inbound-rtp"]
    return len(inbound) == 2 and all(stats.packetsReceived >= PACKETS for stats in inbound)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        asyncio.run(main(sys.argv[1].rstrip("/"), sys.argv[2]))
    except (aiohttp.ClientError, OSError, ValueError) as error:
        sys.exit(f"the call failed: {str(error) or 'it timed out'}")
