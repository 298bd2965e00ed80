// The demo page: one call each way, timed from its start to the server's first message.

import { InstantConnect, SignallingError } from "./instant-connect.js";

const $ = (selector) => document.querySelector(selector);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const NEARBY_MS = 20;
const MESSAGE_MS = 10_000;
const PROMPT_MS = 1500; // After this the microphone is taken to be waiting for the user.
const SUSPECT_MS = 4000; // After this a call that has its answer is probably blocked.
const SETTLE_MS = 400; // A press this soon after another belongs to it.
const MAX_LINES = 200;

let clients; // { signalled, instant }
let attempt = null; // From Call to Hang up: { controller, signal, source, call }
let exchange = {}; // The latest offer to /calls: { answeredAt, answer }
let authorization; // As the module last sent it. A ticket's call can be up before its offer has a reply.
let pressedAt = -Infinity;

/** What `text` has between backticks is shown as code. */
function say(text, error = false) {
  const parts = text.split("`").map((part, index) => (index % 2 ? element("code", part) : part));
  $("#status").replaceChildren(...parts);
  $("#status").classList.toggle("error", error);
}

function element(name, textContent, className = "") {
  return Object.assign(document.createElement(name), { textContent, className });
}

async function observedFetch(url, init) {
  authorization = init.headers.Authorization;
  const response = await fetch(url, init);
  if (init.method === "POST" && new URL(url).pathname.endsWith("/calls")) {
    const noted = { answeredAt: performance.now() };
    response.clone().text().then((answer) => (noted.answer = answer), () => {});
    exchange = noted;
  }
  return response;
}

async function prepare() {
  for (const client of Object.values(clients ?? {})) client.close();
  const token = $("#token").value.trim();
  const options = { audio: true, token, fetch: observedFetch };
  const instant = new InstantConnect(".", options);
  clients = { signalled: new InstantConnect(".", { ...options, instant: false }), instant };
  const ready = await instant.ready;
  if (attempt || clients.instant !== instant) return;
  if (!ready) return report(instant.ticketError);
  if ($("#token-form").contains(document.activeElement)) $("#call").focus();
  $("#token-form").hidden = true;
  say("The ticket is here. The server has stored nothing.");
}

/** Says what went wrong, and what to do next. */
function report(error) {
  const locked = error?.status === 401;
  say(explain(error), !locked || $("#token").value !== "");
  if (!locked) return;
  $("#token-form").hidden = false;
  $("#token").focus();
  $("#token").select();
}

function explain(error) {
  if (error instanceof SignallingError) {
    if (error.status === 401) {
      const fault = $("#token").value ? "That token is wrong." : "This server wants a token.";
      return `${fault} Enter the one that it was given as \`--token\` or \`WARP_TOKEN\`.`;
    }
    const next = error.retryAfter ? `Call again in ${error.retryAfter} s.` : "See the server's log.";
    return `The server refused (${error.message}). ${next}`;
  }
  if (error?.name === "NoGreeting") return "The call connected, but the server sent no message. See its log.";
  if (attempt && exchange.answer) return `The call did not connect. ${blocked()}`;
  return "The server does not answer. Start it with `warp serve`, then press Call.";
}

function blocked() {
  const [, host, port] = exchange.answer.match(/^a=candidate:(?:\S+ ){4}(\S+) (\d+)/m) ?? [];
  if (/^(127\.|::1$)/.test(host) && /Firefox\//.test(navigator.userAgent)) {
    return `Firefox does not call the loopback address ${host}. In about:config, set
      \`media.peerconnection.ice.loopback\` to true, then reload this page.`;
  }
  return `HTTP works, but no packet gets through to ${host}, port ${port}. Open that port for UDP in
    the firewall. If the address is wrong, give the server the right one with \`--advertise\`.`;
}

/** The microphone, or a beep if it is refused. The call does not wait for a prompt to be answered. */
async function openSource(mine) {
  const use = (track, text, release) => {
    if (mine.signal.aborted) return release();
    mine.signal.addEventListener("abort", release);
    mine.source = { track, text };
    mine.call?.audio.sender.replaceTrack(track);
    if (mine.call) showState();
  };
  let text = "The tone that you hear has been there and back.";
  if (!$("#use-tone").checked) {
    try {
      const [track] = (await navigator.mediaDevices.getUserMedia({ audio: true })).getTracks();
      return use(track, "Speak, and hear yourself.", () => track.stop());
    } catch {
      const need = isSecureContext ? "was refused or is missing" : "needs HTTPS or localhost";
      text = `The microphone ${need}, so you hear a tone that has been there and back.`;
    }
  }
  const context = new AudioContext();
  const [tone, pulse] = [440, 1].map((frequency) => new OscillatorNode(context, { frequency }));
  const volume = new GainNode(context, { gain: 0.05 });
  pulse.connect(new GainNode(context, { gain: 0.05 })).connect(volume.gain);
  const output = tone.connect(volume).connect(context.createMediaStreamDestination());
  for (const oscillator of [tone, pulse]) oscillator.start();
  use(output.stream.getTracks()[0], text, () => context.close());
}

async function timedCall(client, { signal, source }) {
  exchange = {};
  const suspect = () => exchange.answer && !signal.aborted && say(`Still trying. ${blocked()}`, true);
  const timer = setInterval(suspect, SUSPECT_MS);
  const click = performance.now();
  const call = await client.connect({ track: source.track, signal }).finally(() => clearInterval(timer));
  signal.addEventListener("abort", () => call.close());
  const { data: greeting } = await new Promise((resolve, reject) => {
    const fail = () => reject(new DOMException("", "NoGreeting"));
    call.channel.onmessage = resolve;
    call.closed.then(fail);
    setTimeout(fail, MESSAGE_MS);
  });
  const http = call.instant ? 0 : exchange.answeredAt - click;
  return { call, greeting, total: performance.now() - click, http };
}

function showLanes({ signalled, instant }) {
  const fellBack = instant && !instant.call.instant;
  const results = { signalled, instant: fellBack ? undefined : instant };
  const longest = Math.max(signalled?.total ?? 0, results.instant?.total ?? 0);
  for (const [name, result] of Object.entries(results)) {
    const { total = 0, http = 0 } = result ?? {};
    $(`#${name} .value`).textContent = result ? Math.round(total) : "–";
    $(`#${name} .http`).style.width = `${total && (100 * http) / longest}%`;
    $(`#${name} .udp`).style.width = `${total && (100 * (total - http)) / longest}%`;
  }
  const gain = Math.round(signalled?.total) - Math.round(results.instant?.total);
  $("#gain").hidden = !(gain > 0);
  $("#gain").textContent = `${gain} ms sooner`;
  $("#fallback").hidden = !fellBack;
  if (!fellBack) return;
  const { ticketStatus: status } = instant.call;
  const causes = {
    foreign: "The server did not know the ticket, as after a restart without --key-file",
    racing: "The ticket's packets were slower than signalling",
  };
  const cause = causes[status] ?? (status ? `The ticket was ${status}` : "There was no ticket");
  $("#fallback").textContent = `${cause}. The call fell back to ordinary signalling, and took
    ${Math.round(instant.total)} ms. Hang up and call again for a fresh ticket.`;
}

/** The server is asked, since a browser can offer SPED and still not use it. */
async function showFeatures(call) {
  const response = await fetch(call.location, { headers: authorization ? { authorization } : {} });
  if (!response.ok) return;
  const used = await response.json();
  const offer = call.pc.localDescription.sdp;
  const offered = { sped: /^a=ice-options:.*sped/m.test(offer), snap: /^a=sctp-init:/m.test(offer) };
  const why = (name) => (offered[name] ? "Offered, not used" : "Not offered");
  const rows = {
    dtls: [used.dtls_version === "1.3", `DTLS ${used.dtls_version}`],
    sped: [used.sped, why("sped")],
    snap: [used.snap, why("snap")],
    channel: [call.channel.negotiated, "DCEP"],
    instant: [used.instant, "Fell back"],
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

async function showStatistics({ call, signal }) {
  const width = (level = 0) => `${Math.min(100, 130 * Math.sqrt(level))}%`;
  let best = Infinity; // A page that has just made a call is busy, so its first round trips are slow.
  while (!signal.aborted) {
    const stats = [...(await call.pc.getStats().catch(() => new Map())).values()];
    const [source, sent, received] = ["media-source", "outbound-rtp", "inbound-rtp"].map((type) =>
      stats.find((entry) => entry.type === type),
    );
    // Firefox gives no level for the source, and an empty meter would suggest a dead microphone.
    if (sent?.packetsSent) $("#level-out").closest(".level").hidden = source?.audioLevel === undefined;
    $("#level-out").style.width = width(source?.audioLevel);
    $("#level-in").style.width = width(received?.audioLevel);
    $("#packets").textContent =
      `${sent?.packetsSent ?? 0} audio packets sent, ${received?.packetsReceived ?? 0} received.`;
    const pairs = stats.filter((entry) => entry.responsesReceived);
    best = Math.min(best, ...pairs.map((pair) => 1000 * (pair.currentRoundTripTime ?? Infinity)));
    if (best < Infinity) $("#rtt").textContent = `One round trip: ${Math.round(best)} ms`;
    $("#nearby").hidden = best >= NEARBY_MS;
    await sleep(100);
  }
  for (const meter of ["#level-out", "#level-in"]) $(meter).style.width = "0";
  $("#packets").textContent = "No call.";
}

function showMessage(sender, message) {
  const line = element("li", "", sender.toLowerCase());
  const text = typeof message === "string" ? message : "(binary data)";
  line.append(element("span", sender, "sender"), element("span", text, "text"));
  $("#messages").append(line);
  if ($("#messages").children.length > MAX_LINES) $("#messages").firstChild.remove();
  $("#messages").scrollTop = $("#messages").scrollHeight;
}

function showState() {
  const { state, reason } = attempt.call;
  if (state === "connected") say(`Connected. ${attempt.source.text}`);
  else if (state === "reconnecting") say("The server does not answer. Reconnecting…", true);
  else if (reason?.error) stop(`The call was lost: ${reason.message}. Press Call to start again.`, true);
  else if (reason) stop("The server hung up.");
}

function showControls() {
  const live = Boolean(attempt?.call);
  // The button is never disabled, since that would take the keyboard's focus from it.
  $("#call").textContent = live ? "Hang up" : attempt ? "Cancel" : "Call";
  $("#call").classList.toggle("live", attempt !== null);
  $("#use-tone").disabled = attempt !== null;
  if (!live && $("#message-form").contains(document.activeElement)) $("#call").focus();
  $("#message").disabled = $("#send").disabled = !live;
  $("#message").placeholder = live ? "Type a message" : "Call first";
}

async function start(mine) {
  const step = async (text, work) => {
    say(text);
    const result = await work();
    mine.signal.throwIfAborted();
    return result;
  };
  exchange = {};
  showLanes({});
  $("#messages").replaceChildren();
  await step("Opening the audio…", () => Promise.race([openSource(mine), sleep(PROMPT_MS)]));
  const signalled = await step("Calling with ordinary signalling…", () => timedCall(clients.signalled, mine));
  showLanes({ signalled });
  await step("Hanging up the first call…", async () => {
    await signalled.call.close({ timeout: 1000 + signalled.total });
    await Promise.all([clients.signalled.ready, clients.instant.ready]);
    if (!clients.instant.hasTicket) await clients.instant.refresh();
    await sleep(200);
  });
  const instant = await step("Calling with the ticket…", () => timedCall(clients.instant, mine));
  const call = (mine.call = instant.call);
  call.channel.onmessage = ({ data }) => showMessage("Server", data);
  call.addEventListener("statechange", showState, { signal: mine.signal });
  call.audio.sender.replaceTrack(mine.source.track); // It may have come while we were calling.
  $("#speaker").srcObject = call.stream;
  showMessage("Server", instant.greeting);
  showLanes({ signalled, instant });
  showStatistics(mine);
  showControls();
  showState();
  showFeatures(call).catch(() => {}); // If the server has gone, the call says so.
}

function stop(text, error = false) {
  attempt.controller.abort();
  attempt = null;
  showControls();
  if (text) say(text, error);
}

$("#call").onclick = ({ detail, timeStamp }) => {
  if (detail > 1 || timeStamp - pressedAt < SETTLE_MS) return;
  pressedAt = timeStamp;
  if (attempt) return stop(attempt.call ? "Hung up." : "Cancelled.");
  const controller = new AbortController();
  const source = { track: null, text: "Allow the microphone to hear yourself, or type a message." };
  const mine = (attempt = { controller, signal: controller.signal, source });
  showControls();
  start(mine).catch((error) => {
    if (attempt !== mine) return;
    report(error);
    stop();
  });
};
$("#call").onkeydown = (event) => {
  if (event.repeat && event.key === "Enter") event.preventDefault();
};
$("#message-form").onsubmit = (event) => {
  event.preventDefault();
  const text = $("#message").value;
  if (!text || attempt?.call?.channel.readyState !== "open") return;
  attempt.call.channel.send(text);
  showMessage("You", text);
  $("#message").value = "";
};
$("#token-form").onsubmit = (event) => {
  event.preventDefault();
  if (attempt) stop();
  say("Getting a ticket…");
  prepare();
};
$("#call").disabled = false;
showControls();
prepare();
