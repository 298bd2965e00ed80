// The demo page: one call each way, timed from its start to the server's first message.

import { InstantConnect } from "./instant-connect.js";

const $ = (selector) => document.querySelector(selector);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const NEARBY_MS = 20;
const MESSAGE_MS = 10_000;

let clients; // { signalled, instant }
let live = null; // { call, source }

function say(text, error = false) {
  $("#status").textContent = text;
  $("#status").classList.toggle("error", error);
}

async function prepare() {
  for (const client of Object.values(clients ?? {})) client.close();
  const options = { audio: true, token: () => $("#token").value.trim() };
  clients = {
    signalled: new InstantConnect(".", { ...options, instant: false }),
    instant: new InstantConnect(".", options),
  };
  const ready = await clients.instant.ready;
  const error = clients.instant.ticketError;
  const locked = error?.status === 401;
  $("#token-form").hidden = !locked;
  $("#call").disabled = locked;
  if (ready) say("The ticket is here. The server has stored nothing.");
  else say(locked ? "This server wants a token." : `No ticket: ${error?.message}`, true);
}

/** The microphone, or where there is none to be had, a beep. */
async function openSource() {
  if (!$("#use-tone").checked) {
    try {
      const [track] = (await navigator.mediaDevices.getUserMedia({ audio: true })).getTracks();
      return { track, name: "Speak, and hear yourself.", stop: () => track.stop() };
    } catch {
      $("#use-tone").checked = true;
    }
  }
  const context = new AudioContext();
  const [tone, pulse] = [440, 1].map((frequency) => new OscillatorNode(context, { frequency }));
  const volume = new GainNode(context, { gain: 0.05 });
  pulse.connect(new GainNode(context, { gain: 0.05 })).connect(volume.gain);
  const output = tone.connect(volume).connect(context.createMediaStreamDestination());
  for (const oscillator of [tone, pulse]) oscillator.start();
  const [track] = output.stream.getTracks();
  return { track, name: "The tone that you hear has been there and back.", stop: () => context.close() };
}

async function timedCall(client, track) {
  const click = performance.now();
  const call = await client.connect({ track });
  try {
    const heard = await new Promise((resolve, reject) => {
      call.channel.onmessage = () => resolve(performance.now());
      setTimeout(reject, MESSAGE_MS, new Error("the server sent no message"));
    });
    return { call, total: heard - click, http: call.instant ? 0 : answeredAt(click) - click };
  } catch (error) {
    call.close();
    throw error;
  }
}

function answeredAt(click) {
  const posts = performance.getEntriesByType("resource").filter((e) => /\/calls\?/.test(e.name));
  performance.clearResourceTimings();
  return Math.max(click, posts.at(-1)?.responseEnd ?? 0);
}

function showLanes(results) {
  const longest = Math.max(...Object.values(results).map((result) => result.total));
  for (const name of ["signalled", "instant"]) {
    const { total = 0, http = 0 } = results[name] ?? {};
    $(`#${name} .value`).textContent = results[name] ? Math.round(total) : "–";
    $(`#${name} .http`).style.width = `${total && (100 * http) / longest}%`;
    $(`#${name} .udp`).style.width = `${total && (100 * (total - http)) / longest}%`;
  }
  const gain = Math.round(results.signalled?.total) - Math.round(results.instant?.total);
  $("#gain").hidden = !(gain > 0 && results.instant.call.instant);
  $("#gain").textContent = `${gain} ms sooner`;
}

/** The server is asked, since a browser can offer SPED and still not use it. */
async function showFeatures(call) {
  const token = $("#token").value.trim();
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(call.location, { headers });
  if (!response.ok) throw new Error(`the server does not know the call (${response.status})`);
  const used = await response.json();
  const offer = call.pc.localDescription.sdp;
  const offered = { sped: /^a=ice-options:.*sped/m.test(offer), snap: /^a=sctp-init:/m.test(offer) };
  const why = (name) => (offered[name] ? "Offered, not used" : "Not offered");
  const rows = {
    instant: [used.instant, `Fell back: ${call.ticketStatus ?? "no ticket"}`],
    sped: [used.sped, why("sped")],
    dtls: [used.dtls_version === "1.3", `DTLS ${used.dtls_version}`],
    snap: [used.snap, why("snap")],
    channel: [call.channel.negotiated, "DCEP"],
  };
  for (const [name, [on, otherwise]] of Object.entries(rows)) {
    $(`#used-${name} .badge`).textContent = on ? "Used" : otherwise;
    $(`#used-${name} .badge`).classList.toggle("on", on);
  }
  $("#group").hidden = false;
  $("#group").textContent = `Key exchange: ${used.group}${used.post_quantum ? ", post-quantum" : ""}.`;

  const lacking = !offered.sped || !offered.snap;
  const chromium = /Chrom(e|ium)\//.test(navigator.userAgent);
  const advice = {
    chromium: lacking,
    other: lacking && !chromium,
    server: (offered.sped && !used.sped) || (offered.snap && !used.snap),
    dtls: used.dtls_version !== "1.3",
    pq: used.sped && used.post_quantum,
  };
  for (const [name, shown] of Object.entries(advice)) $(`#advice-${name}`).hidden = !shown;
  $("#advice").hidden = !Object.values(advice).includes(true);
  const more = lacking || advice.server || advice.dtls;
  $("#advice h2").textContent = more ? "Turn on the rest" : "Everything is on";
}

/** The best so far, since a page that has just made a call is busy. */
async function showRoundTrip({ channel }) {
  let best = MESSAGE_MS;
  while (channel.readyState === "open") {
    const sent = performance.now();
    channel.send("ping");
    await Promise.race([new Promise((resolve) => (channel.onmessage = resolve)), sleep(MESSAGE_MS)]);
    const taken = performance.now() - sent;
    if (taken < best) {
      best = taken;
      $("#rtt").textContent = `One round trip: ${Math.round(best)} ms`;
      $("#nearby").hidden = best >= NEARBY_MS;
    }
    await sleep(500);
  }
}

async function showEcho(call) {
  const width = (level = 0) => `${Math.min(100, 130 * Math.sqrt(level))}%`;
  while (live?.call === call) {
    const stats = [...(await call.pc.getStats().catch(() => new Map())).values()];
    const [source, sent, received] = ["media-source", "outbound-rtp", "inbound-rtp"].map((type) =>
      stats.find((entry) => entry.type === type),
    );
    // Firefox gives no level for the source, and an empty meter would suggest a dead microphone.
    if (sent?.packetsSent) $("#level-out").closest("label").hidden = source?.audioLevel === undefined;
    $("#level-out").style.width = width(source?.audioLevel);
    $("#level-in").style.width = width(received?.audioLevel);
    $("#packets").textContent =
      `${sent?.packetsSent ?? 0} audio packets sent, ${received?.packetsReceived ?? 0} received.`;
    await sleep(100);
  }
  for (const meter of ["#level-out", "#level-in"]) $(meter).style.width = "0";
  $("#packets").textContent = "No call.";
}

async function start() {
  showLanes({});
  say("Opening the audio…");
  live = { source: await openSource() };
  const { source } = live;
  say("Calling with ordinary signalling…");
  const signalled = await timedCall(clients.signalled, source.track);
  showLanes({ signalled });
  await sleep(signalled.total); // Let its handshake finish, so that the hang-up is heard.
  signalled.call.close();
  await Promise.all([clients.signalled.ready, clients.instant.ready, sleep(200)]);
  say("Calling with the ticket…");
  const instant = await timedCall(clients.instant, source.track);
  const call = (live.call = instant.call);
  $("#speaker").srcObject = call.stream;
  call.channel.onclose = () => live?.call === call && stop("The server hung up.");
  call.pc.onconnectionstatechange = () => {
    if (call.pc.connectionState === "failed") stop("The connection was lost.", true);
  };
  showLanes({ signalled, instant });
  showEcho(call);
  showRoundTrip(call);
  await showFeatures(call);
  if (live) say(`Connected. ${source.name}`);
}

function stop(text, error = false) {
  live?.call?.close();
  live?.source.stop();
  live = null;
  say(text, error);
  showButton();
}

function showButton() {
  $("#call").textContent = live ? "Hang up" : "Call";
  $("#call").classList.toggle("live", live !== null);
  $("#call").disabled = false;
  $("#use-tone").disabled = live !== null;
}

$("#call").onclick = () => {
  if (live) return stop("Hung up.");
  $("#call").disabled = true;
  start().then(showButton, (error) => stop(`The call failed: ${error.message}`, true));
};
$("#token-form").onsubmit = (event) => {
  event.preventDefault();
  prepare();
};
prepare();
