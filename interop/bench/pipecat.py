"""One Pipecat bot and Pipecat's browser client over a 200 ms path: from the click to first sound.

Ours is `WarpTransport` with a ticket, and the baseline `SmallWebRTCTransport`, both in stock
Chromium with a bot that greets at `on_client_connected`. The details add WARP Chromium, a greeting
at `on_client_ready`, and `early=True`. The microphone is open and HTTP is warm before each click.
Sound is the first decoded sample above a threshold, so it includes the browser's jitter buffer.
"""

import asyncio
import statistics
import subprocess
import sys
from collections import defaultdict
from importlib.util import find_spec
from typing import Any

from interop import clients
from interop.bench import Result, Unavailable
from interop.bench._network import bench_network
from interop.browser import Browser, chromium
from interop.net import Link, Network

RTT = 0.2

_PORT = 8080
_OURS, _BASELINE = "ours connected", "small connected"
_PLAN = (_BASELINE, _OURS, "ours early", "small ready", "ours ready")
_IDLE = 0.3

_PREPARE = """
const [kind, mode] = args;
const { PipecatClient, SmallWebRTCTransport, WavMediaManager, InstantConnectTransport } =
  await import("/pipecat.js");
const state = (globalThis.state = { events: [] });
const heard = Promise.withResolvers();
state.heard = heard.promise;
async function listen(track) {
  state.speaker = Object.assign(new Audio(), { srcObject: new MediaStream([track]) });
  state.speaker.play().catch(() => {});
  for await (const data of new MediaStreamTrackProcessor({ track }).readable) {
    const samples = new Float32Array(data.numberOfFrames);
    data.copyTo(samples, { planeIndex: 0, format: "f32-planar" });
    data.close();
    state.loud = samples.some((sample) => sample > 0.05);
    if (state.loud) heard.resolve(performance.now());
  }
}
const callbacks = {
  onTrackStarted: (track, who) => !who?.local && track.kind === "audio" && listen(track),
  onTransportStateChanged: (name) => state.events.push(name),
  onError: (message) => state.events.push(message.data.error),
};
state.transport = kind === "ours"
  ? new InstantConnectTransport(`/?mode=${mode}`)
  : new SmallWebRTCTransport({
      iceServers: [],
      mediaManager: new WavMediaManager(), // The default one loads a script from Daily's site.
      webrtcRequestParams: { endpoint: `/api/offer?mode=${mode}` },
    });
state.client = new PipecatClient({ transport: state.transport, enableCam: false, callbacks });
await state.client.initDevices();
await (state.transport.client?.ready ?? fetch("/healthz"));
"""
_CLICK = """
const click = performance.now();
const ready = await state.client.connect().then(() => performance.now());
return { sound: (await state.heard) - click, ready: ready - click };
"""
_HANG_UP = "await state.client.disconnect(); state.transport.client?.close()"


def run(quick: bool) -> Result:
    if find_spec("pipecat") is None:
        raise Unavailable("it needs Pipecat: pip install '.[pipecat]' 'pipecat-ai[webrtc]'")
    browsers = ("stock",) if quick else ("stock", "warp")
    plan, rounds = ((_BASELINE, _OURS), 1) if quick else (_PLAN, 5)
    with bench_network(Link(rtt=RTT)) as network:
        results = asyncio.run(_measure(network, browsers, plan, rounds))
    return Result(
        unit="ms from click to first sound",
        ours=results["stock"][_OURS]["sound_ms"],
        baseline=results["stock"][_BASELINE]["sound_ms"],
        baseline_name="SmallWebRTCTransport",
        higher_is_better=False,
        details={"rtt_ms": RTT * 1000, "calls_per_median": rounds, **results},
    )


async def start_bot(network: Network) -> str:
    """Returns the URL of a page on the bot's origin. The network ends the process."""
    clients.install()
    host = network.server
    command = [sys.executable, "-um", "interop.bench._pipecat_bot", host.ip, str(_PORT)]
    process = host.popen(command, stdout=subprocess.PIPE)
    assert process.stdout
    if not await asyncio.to_thread(process.stdout.readline):
        raise RuntimeError("the bot did not start")
    return f"http://{host.ip}:{_PORT}/healthz"


async def click(browser: Browser, variant: str) -> dict[str, float]:
    """Leaves the call up, with the page's `state.client`."""
    await browser.evaluate(_PREPARE, *variant.split())
    await asyncio.sleep(_IDLE)
    times: dict[str, float] = await browser.evaluate(_CLICK)
    return times


async def _measure(
    network: Network, browsers: tuple[str, ...], plan: tuple[str, ...], rounds: int
) -> dict[str, dict[str, Any]]:
    url, results = await start_bot(network), {}
    for name in browsers:
        calls: dict[str, list[dict[str, float]]] = defaultdict(list)
        async with chromium(network.client, warp=name == "warp") as browser:
            await browser.open(url)
            # The first call of each kind loads code on both sides, and does not count.
            for number, variant in enumerate((_BASELINE, _OURS, *plan * rounds)):
                times = await click(browser, variant)
                await browser.evaluate(_HANG_UP)
                await asyncio.sleep(2 * RTT)
                calls[variant] += [times] if number > 1 else []
        results[name] = {variant: _summarise(calls[variant]) for variant in plan}
    return results


def _summarise(calls: list[dict[str, float]]) -> dict[str, float]:
    sound = [call["sound"] for call in calls]
    return {
        "sound_ms": round(statistics.median(sound), 1),
        "fastest_sound_ms": round(min(sound), 1),
        "slowest_sound_ms": round(max(sound), 1),
        "bot_ready_ms": round(statistics.median(call["ready"] for call in calls), 1),
    }
