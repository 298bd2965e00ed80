"""Against dcSCTP in Chromium and usrsctp in Firefox, over a lossy path."""

import asyncio

import pytest

from tests.interop import fixtures
from warp import aio

OFFER = """
window.pc = new RTCPeerConnection();
window.control = pc.createDataChannel("", {negotiated: true, id: 100});
await pc.setLocalDescription();
return pc.localDescription.sdp;
"""
EXERCISE = """
const event = (target, name) =>
  new Promise(done => target.addEventListener(name, done, {once: true}));
const open = async (label, options) => {
  const channel = pc.createDataChannel(label, options);
  channel.binaryType = "arraybuffer";
  channel.got = [];
  channel.onmessage = ({data}) => channel.got.push(data.byteLength ?? data);
  await event(channel, "open");
  return channel;
};
const result = {};
const theirs = event(pc, "datachannel").then(({channel}) => channel.label);
await pc.setRemoteDescription({type: "answer", sdp: args[0]});
result.theirs = await theirs;
for (const closer of ["page", "server"]) {
  const channel = await open(closer);
  for (const message of ["é", "", new Uint8Array(0), new Uint8Array(70000)]) channel.send(message);
  while (channel.got.length < 4) await event(channel, "message");
  closer == "page" ? channel.close() : channel.send("close");
  await event(channel, "close");
  result[closer] = channel.got;
}
const lossy = await open("lossy", {maxRetransmits: 0});
for (let size = 3000; size < 3060; size++) lossy.send(new Uint8Array(size));
const timer = setInterval(() => lossy.send("end"), 50);
while (!lossy.got.includes("end")) await event(lossy, "message");
clearInterval(timer);
result.lossy = lossy.got.filter(each => each != "end");
return result;
"""


async def echo(channel):
    async for message in channel:
        channel.close() if message == "close" else await channel.send(message)


async def serve(call):
    call.open_channel("from the server")
    async with asyncio.TaskGroup() as group:
        async for channel in call.channels():
            group.create_task(echo(channel))


@pytest.mark.parametrize("launch", [fixtures.chromium, fixtures.slow(fixtures.firefox)])
async def test_channels_work_with_a_browser(launch):
    with fixtures.network(rtt=0.01, loss=0.02, seed=1) as net:
        with net.server.entered():
            port = await aio.Port.open(hosts=[net.server.ip])
        async with port, launch(net.client) as page:
            answer, call = aio.Listener(port).answer(await page.evaluate(OFFER), channel_id=100)
            server = asyncio.create_task(serve(call))
            result = await page.evaluate(EXERCISE, answer)
            await call.close()
            await asyncio.gather(server, return_exceptions=True)
    assert result["theirs"] == "from the server"
    assert result["page"] == result["server"] == ["é", "", 0, 70000]
    assert result["lossy"] == sorted(set(result["lossy"])) and result["lossy"]
    assert not call.reason.error
