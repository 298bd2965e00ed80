"""Stock Chromium's address changes in mid-call, at 200 ms RTT: how long until audio is back.

Ours is the browser module. The baseline is the same page restarting ICE only once the browser says
`disconnected`, as applications usually do. The page sends a numbered message every 20 ms
throughout. A second peer connection shows when the browser first lets a page use the new address.
"""

import asyncio
import statistics
import tempfile
from pathlib import Path
from typing import Any

from interop.bench import Result
from interop.bench._network import bench_network
from interop.bench._serve import Page, Served
from interop.browser import chromium
from interop.net import OTHER_IP, Link, Network
from interop.net.network import CLIENT_IP

RTT = 0.2

_BEFORE = """
const { call } = state;
// The module learns of silence from these counts, which the baseline keeps growing.
let polls = 0;
const heard = () => new Map([["pair", { type: "candidate-pair", bytesReceived: ++polls }]]);
const getStats = call.pc.getStats.bind(call.pc);
const connected = () => call.pc.iceConnectionState !== "disconnected";
if (args[0]) call.pc.getStats = async () => (connected() ? heard() : getStats());
Object.assign(state, { sent: 0, echoed: 0 });
call.channel.onmessage = ({ data }) => (state.echoed += Number(data) === state.echoed);
state.timer = setInterval(() => call.channel.send(state.sent++), 20);
"""
_AFTER = """
const [address, moved] = args;
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const until = async (done) => {
  while (!(await done()) && Date.now() < moved + 25_000) await sleep(50);
};
await until(async () => {
  const pc = new RTCPeerConnection();
  pc.createDataChannel("");
  await pc.setLocalDescription();
  await sleep(50);
  const { sdp } = pc.localDescription;
  pc.close();
  return sdp.includes(address);
});
const known = Date.now() - 50;
const back = () => state.audio.find((time) => time > moved + 100);
await until(back);
clearInterval(state.timer);
await until(() => state.echoed === state.sent);
const [audio, caught_up] = [back() ?? Date.now(), Date.now()].map((time) => time - moved);
return { known: known - moved, audio, caught_up, lost: state.sent - state.echoed };
"""


def run(quick: bool) -> Result:
    rounds = 1 if quick else 5
    with bench_network(Link(rtt=RTT)) as network, tempfile.TemporaryDirectory() as directory:
        network.record = False
        details = asyncio.run(_measure(Served(network, Path(directory)), rounds))
    return Result(
        unit="ms from a change of address to audio",
        ours=details["module"]["audio_ms"],
        baseline=details["at-disconnected"]["audio_ms"],
        baseline_name="a restart at `disconnected`",
        higher_is_better=False,
        details=details,
    )


async def _measure(served: Served, rounds: int) -> dict[str, Any]:
    await served.start()
    async with chromium(served.network.client, warp=False) as browser:
        page = Page(browser, served)
        await page.open()
        moves = [await _move(page, served.network, late) for late in (False, True) * rounds]
    details: dict[str, Any] = {"version": browser.version, "rtt_ms": RTT * 1000, "moves": rounds}
    for name, runs in ("module", moves[0::2]), ("at-disconnected", moves[1::2]):
        details[name] = {
            "address_known_ms": round(statistics.median(run["known"] for run in runs)),
            "audio_ms": round(statistics.median(run["audio"] for run in runs)),
            "slowest_audio_ms": round(max(run["audio"] for run in runs)),
            "messages_caught_up_ms": round(statistics.median(run["caught_up"] for run in runs)),
            "messages_lost": sum(run["lost"] for run in runs),
        }
    return details


async def _move(page: Page, network: Network, late: bool) -> Any:
    await page.prepare("instant", listen=True)
    await page.click()
    await page.echo()
    await page.browser.evaluate(_BEFORE, late)
    await asyncio.sleep(3)  # Until the browser's checks have slowed to their lasting pace.
    address = OTHER_IP if network.client.ip == CLIENT_IP else CLIENT_IP
    network.client.move(address)
    result = await page.browser.evaluate(_AFTER, address, network.now() * 1000)
    await page.hang_up()
    return result
