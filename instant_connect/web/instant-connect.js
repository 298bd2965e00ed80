// Instant Connect for browsers: keeps a fresh ticket, races it against ordinary signalling, and
// keeps the call up when the network changes. One file with no dependencies, so that a page can
// import it from its server. instant-connect.d.ts documents the interface.
//
// A browser cannot change its mind about an answer, so each path has its own peer connection, made
// before the click. The server lets only one of them past ICE; we take the one that connects.

const REFRESH_AT = 0.8; // The share of its lifetime after which a ticket is replaced.
const RETRY_MS = [1000, 60_000];
const PATIENCE_MS = 5000; // What a ticket whose checks are answered gets before the fallback starts.
const GRACE_MS = { full: 500, other: 2000 }; // For a ticket to be answered once signalling has failed.
const KEEP_ALIVE_MS = 45_000; // Proxies commonly close a connection that is idle for 60 s.
const OTHER_SERVER_MS = 250; // The least that it gets when the fallback has reached another server.
const REQUEST_MS = 30_000;
const UNSTATED_LIFETIME = 60;
const TICKET_STATUS = "Instant-Ticket-Status";

const PROBE_ID = 1022; // Browsers have at least 1,024 streams, and a passive server opens odd ones.
const PROBE_LEAD = { count: 5, ms: 1 }; // Browsers slow a longer chain of timers down to 4 ms.
const PROBE_BURST = { count: 18, ms: 4 };
const PROBE_TRAIL = { count: 40, ms: 16 };
const POLL_MS = 250;
const FLOWING_PACKETS = 5; // In one poll. Comfort noise has fewer.
const PATCH_MS = 1500; // Doubled at each try. The first may be on a connection of the old network.
const RESTART_MS = 3000; // What one ICE restart gets. Chromium may hide a new address for 2 s.
const CONSENT_MS = 30_000; // After this much silence the server has given up too (RFC 7675).

const ABORTS = {
  "application-error": "the server's application raised an exception",
  "backend-lost": "the server could not reach its backend, or lost it",
  cancelled: "the server's application was cancelled",
  "server-closed": "the server shut down before its application had finished",
  undelivered: "the server hung up before all its messages had arrived",
};

export class SignallingError extends Error {
  constructor(message, status, retryAfter) {
    super(message);
    this.name = "SignallingError";
    this.status = status;
    this.retryAfter = retryAfter;
  }
}

/** One peer connection with its offer. The one that connects is the application's call. */
class Call extends EventTarget {
  instant = false;
  ticketStatus = null;
  location = null;
  state = "connecting";
  reason = null;
  closed = new Promise((resolve) => {
    this.addEventListener("statechange", () => this.reason && resolve(this.reason));
  });
  #ownServers;
  #channels = new Set();
  #probes = null;

  constructor({ configuration, channelId, label, audio, video, setup }) {
    super();
    const pc = (this.pc = new RTCPeerConnection({ bundlePolicy: "max-bundle", ...configuration }));
    // A peer connection does not list its channels, and a hang-up must wait for all of them.
    const create = pc.createDataChannel.bind(pc);
    pc.createDataChannel = (...options) => this.#follow(create(...options));
    pc.addEventListener("datachannel", ({ channel }) => this.#follow(channel));
    this.audio = audio ? pc.addTransceiver("audio") : null;
    this.video = video ? pc.addTransceiver("video") : null;
    const tracks = pc.getReceivers().map(({ track }) => track);
    this.stream = tracks.length ? new MediaStream(tracks) : null;
    const negotiated = channelId === null ? {} : { negotiated: true, id: channelId };
    this.channel = pc.createDataChannel(label, negotiated);
    this.offered = (async () => {
      await setup?.(pc);
      this.#ownServers = pc.getConfiguration().iceServers ?? [];
      const { sdp } = await pc.createOffer();
      await this.gather(sdp);
      return sdp;
    })();
    this.offered.catch(() => {}); // Reported to whoever needs the offer.
  }

  close({ timeout = 5000 } = {}) {
    if (this.reason) this.pc.close();
    else if (this.state !== "closing") this.#hangUp(timeout);
    return this.closed;
  }

  abort() {
    this.#end("aborted", "the call was cut off by this page");
    this.pc.close();
  }

  /** The server is ICE-lite and learns our addresses from our checks: nothing waits for them. */
  async gather(sdp, iceServers = []) {
    const { pc } = this;
    if (pc.signalingState === "have-local-offer") {
      if (!iceServers.length) return;
      await pc.setLocalDescription({ type: "rollback" }); // To gather again, with them.
    }
    try {
      const all = [...this.#ownServers, ...iceServers];
      if (iceServers.length) pc.setConfiguration({ ...pc.getConfiguration(), iceServers: all });
    } catch (error) {
      console.warn("Instant Connect: the browser refused the server's ICE servers:", error);
    }
    await pc.setLocalDescription({ type: "offer", sdp });
  }

  accept(sdp) {
    return this.pc.setRemoteDescription({ type: "answer", sdp });
  }

  /** This one has won. `patch` sends an ICE fragment to its location. */
  begin(patch, probeId) {
    const { pc } = this;
    this.state = "connected";
    this.#probes = new Probes(pc, probeId);
    this.#probes.followFirstMessage(this.channel);
    const dtls = pc.sctp.transport;
    dtls.addEventListener("statechange", () => this.#onTransport(dtls.state));
    pc.addEventListener("connectionstatechange", () => {
      if (this.reason && pc.connectionState === "failed") setTimeout(() => pc.close());
    });
    this.#watch(patch).catch((error) => {
      if (pc.signalingState === "closed") this.abort();
      else this.#end("connection-lost", error.message);
    });
  }

  #follow(channel) {
    this.#channels.add(channel);
    channel.addEventListener("error", ({ isTrusted, error }) => {
      if (!isTrusted || this.state === "connecting" || this.pc.signalingState === "closed") return;
      if (isAbort(error)) this.#end("peer-aborted", explainAbort(error), channel);
    });
    // One that closes with messages unsent stays, as evidence. Any other stays for a moment, since
    // a browser may close a channel that was cut off before it reports that DTLS has failed.
    const forget = () => channel.bufferedAmount || this.#channels.delete(channel);
    channel.addEventListener("close", () => setTimeout(forget, 500));
    return channel;
  }

  /** The server resets its half of a stream only once it has all of ours (RFC 8831 §6.7). */
  async #hangUp(timeout) {
    this.#enter("closing");
    const { pc } = this;
    if (pc.signalingState === "closed") return this.abort();
    for (const sender of pc.getSenders()) sender.replaceTrack(null).catch(() => {});
    for (const receiver of pc.getReceivers()) receiver.track.stop();
    const closing = [...this.#channels].map((channel) => {
      channel.close();
      return channel.readyState === "closed" || once(channel, "close");
    });
    const late = () => this.#end("close-timeout", "the server did not confirm the last messages");
    const timer = setTimeout(late, timeout);
    await Promise.race([Promise.all(closing), this.closed]);
    clearTimeout(timer);
    this.#endInOrder("closed", "this page hung up");
    pc.close();
  }

  async #onTransport(state) {
    // An SCTP ABORT reaches the channels as an error, which may be queued behind this event.
    if (state === "closed") await sleep(50);
    if (this.pc.signalingState === "closed") this.abort();
    else if (state === "failed" && isDown(this.pc)) {
      this.#end("connection-lost", "the browser gave the call up when its network went away");
    } else if (state === "failed") this.#end("peer-aborted", "the server cut the call off");
    else if (state === "closed" && this.state !== "closing") {
      this.#endInOrder("peer-closed", "the server hung up");
    }
  }

  #endInOrder(code, message) {
    const unsent = [...this.#channels].reduce((sum, channel) => sum + channel.bufferedAmount, 0);
    if (unsent) this.#end("undelivered", `the call ended with ${unsent} bytes unsent`);
    else this.#end(code, message);
  }

  /** `told` is a channel to which the browser itself is reporting the error. */
  #end(code, message, told = null) {
    if (this.reason) return;
    const error = code !== "closed" && code !== "peer-closed";
    this.reason = { code, message, error, remote: code.startsWith("peer-") };
    for (const channel of [...this.#channels]) {
      if (error && !told && code !== "aborted") {
        channel.dispatchEvent(new ErrorEvent("error", { error: new Error(message), message }));
      }
      channel.close(); // So that `send` accepts no more.
    }
    this.#enter("closed");
    // Otherwise it is closed when it fails, since an application may wait for that event.
    if (this.pc.connectionState === "failed") this.pc.close();
  }

  #enter(state) {
    if (state === this.state) return;
    this.state = state;
    this.dispatchEvent(new Event("statechange"));
  }

  /** Restarts ICE while the path is dead. Throws when there is no hope left. */
  async #watch(patch) {
    const path = new Liveness(this.pc, this.#probes);
    let refusal = this.location ? null : "the call has no Location";
    let restartAt = 0;
    let unanswered = 0; // Such a request may have changed the server's credentials all the same.
    for (;;) {
      await sleep(POLL_MS);
      if (this.pc.signalingState === "closed") return this.abort();
      const silence = await path.silence();
      if (this.reason) return;
      if (this.state !== "closing") this.#enter(silence ? "reconnecting" : "connected");
      if (refusal && this.pc.connectionState === "failed") {
        throw new Error(`the network path failed, and the server cannot restart ICE (${refusal})`);
      }
      if (silence > CONSENT_MS) throw new Error("nothing has come from the server for 30 s");
      const free = !refusal && this.pc.signalingState === "stable" && performance.now() >= restartAt;
      if (!(free && (silence || unanswered))) continue;
      try {
        await this.#restart(patch, PATCH_MS * 2 ** Math.min(unanswered, 2));
        unanswered = 0;
      } catch (error) {
        const { status } = error;
        // Behind a load balancer, a 404 may come from a server that never had the call.
        if (status === 404 && (await path.silence())) {
          throw new Error("the server no longer has the call");
        }
        if (status === 501 || (status < 500 && ![404, 408, 429].includes(status))) refusal = error.message;
        unanswered = status || !silence ? 0 : unanswered + 1;
      }
      restartAt = performance.now() + (unanswered ? POLL_MS : RESTART_MS);
    }
  }

  /** RFC 9725 §4.3.3. Nothing changes here until the server has agreed. */
  async #restart(patch, timeout) {
    const { sdp: offer } = await this.pc.createOffer({ iceRestart: true });
    const credentials = ["ufrag", "pwd"].map((name) => `a=ice-${name}:${ice(offer, name)}`);
    const section = [/^m=.*/m, /^a=mid:.*/m].map((line) => offer.match(line)[0]);
    const reply = await patch([...section, ...credentials, ""].join("\r\n"), timeout);
    const answer = restarted(this.pc.currentRemoteDescription.sdp, reply.sdp);
    await this.gather(offer, reply.iceServers);
    await this.accept(answer);
  }
}

/**
 * Empty messages on a pre-negotiated channel that the server never opens. Its SCTP acknowledges
 * them, and no application sees them.
 */
class Probes {
  #channel = null;

  constructor(pc, id) {
    if (id === null) return;
    try {
      // Reliable, since Chromium skips abandoned messages one gap at a time, which holds up a close.
      const options = { negotiated: true, id, ordered: false };
      this.#channel = RTCPeerConnection.prototype.createDataChannel.call(pc, "", options);
    } catch {
      // The application has that id, and the call does without.
    }
  }

  get usable() {
    return this.#channel?.readyState === "open";
  }

  send() {
    if (this.usable) this.#channel.send("");
  }

  /**
   * A lone message that is lost waits for a timer that starts at 500 ms and doubles. With probes
   * behind it, SACKs report the gap, and it is sent again at every third (RFC 9260 §7.2.4).
   */
  async followFirstMessage(channel) {
    let received = 0;
    channel.addEventListener("message", () => received++);
    await once(channel, "bufferedamountlow");
    const run = async ({ count, ms }, done = () => false) => {
      for (; count && !done(); count--) {
        this.send();
        await sleep(ms);
      }
    };
    await run(PROBE_LEAD);
    await run(PROBE_BURST);
    const greetings = Math.max(received, 1); // What comes after those is taken for a reply.
    await run(PROBE_TRAIL, () => received > greetings);
  }
}

/**
 * Tells a dead path from a quiet one. Browsers take five seconds or more to say `disconnected`,
 * so this counts what arrives, and asks with probes when media stops or a check is unanswered.
 */
class Liveness {
  #pc;
  #probes;
  #counts = new Map();
  #flowing = false;
  #askedAt = null; // Since when an answer has been due.

  constructor(pc, probes) {
    this.#pc = pc;
    this.#probes = probes;
  }

  /** For how many ms the path has been dead; 0 if it is not. */
  async silence() {
    const stats = [...(await this.#pc.getStats()).values()];
    const counts = new Map();
    const growth = (type, field) => {
      let sum = 0;
      for (const entry of stats.filter((each) => each.type === type)) {
        const [key, count] = [`${entry.id} ${field}`, entry[field] ?? 0];
        sum += Math.max(0, count - (this.#counts.get(key) ?? 0));
        counts.set(key, count);
      }
      return sum;
    };
    const heard = growth("candidate-pair", "bytesReceived") + growth("candidate-pair", "responsesReceived");
    const checked = growth("candidate-pair", "requestsSent");
    const media = growth("inbound-rtp", "packetsReceived");
    this.#counts = counts;

    const now = performance.now();
    const down = isDown(this.#pc);
    const stopped = this.#flowing && !media && this.#probes.usable;
    this.#flowing = media >= FLOWING_PACKETS || (this.#flowing && media > 0);
    if (heard) this.#askedAt = null;
    else if (checked || stopped || down) this.#askedAt ??= now;
    if (this.#askedAt === null) return 0;

    const rtt = 1000 * Math.max(0, ...stats.map((entry) => entry.currentRoundTripTime ?? 0));
    const waited = now - this.#askedAt;
    // Not behind a check that has only just left, nor when ICE is down: Firefox fails DTLS for
    // good if a write has no socket.
    if (!down && (stopped || waited > rtt)) this.#probes.send();
    // Without probes, one lost check must not count as a dead path.
    const due = this.#probes.usable ? 400 + 1.5 * rtt : 3000 + rtt;
    return down || waited > due ? Math.max(waited, 1) : 0;
  }
}

export class InstantConnect {
  ticketError = null;
  ready;
  #root;
  #options;
  #held = null; // { call, answer, claim, expires }
  #spare = null;
  #timer;
  #round = 0; // A refresh that is overtaken by a later one, or by a click, discards its result.
  #retry = RETRY_MS[0];
  #closed = new AbortController();

  constructor(url = ".", options = {}) {
    this.#root = new URL(url, globalThis.location?.href);
    this.#root.pathname = this.#root.pathname.replace(/(\/calls|\/tickets)?\/?$/, "/");
    const defaults = { instant: true, channelId: 0, label: "", audio: false, video: false, probeId: PROBE_ID };
    this.#options = { ...defaults, ...options };
    globalThis.addEventListener?.("online", () => this.refresh(), { signal: this.#closed.signal });
    this.refresh();
  }

  get hasTicket() {
    return this.#held !== null && Date.now() < this.#held.expires;
  }

  refresh() {
    clearTimeout(this.#timer);
    this.ready = this.#closed.signal.aborted ? Promise.resolve(false) : this.#refresh(++this.#round);
    return this.ready;
  }

  async connect({ track = null, tracks = [], timeout = 30_000, signal } = {}) {
    const stop = AbortSignal.any(
      [this.#closed.signal, AbortSignal.timeout(timeout), signal].filter(Boolean),
    );
    stop.throwIfAborted();
    tracks = [track, ...tracks].filter(Boolean);
    for (const { kind } of tracks) {
      if (!this.#options[kind]) throw new TypeError(`this track needs the option ${kind}: true`);
    }
    if (new Set(tracks.map(({ kind }) => kind)).size < tracks.length) {
      throw new TypeError("a call takes one audio track and one video track");
    }
    if (!this.hasTicket) this.#held?.call.abort();
    const held = this.hasTicket ? this.#held : null;
    const fallback = this.#spare ?? new Call(this.#options);
    this.#held = this.#spare = null;
    this.#round++;
    clearTimeout(this.#timer);
    try {
      const call = await this.#race(held, fallback, tracks, stop);
      // Other servers may take a message on an unknown stream badly; one that issues tickets does not.
      call.begin(this.#patch.bind(this, call.location), held ? this.#options.probeId : null);
      this.#endWithPage(call);
      return call;
    } finally {
      // New peer connections take milliseconds to make: not while the first message is due.
      this.ready = new Promise((resolve) => setTimeout(resolve, 100)).then(() => this.refresh());
    }
  }

  close() {
    this.#closed.abort(new DOMException("the client is closed", "AbortError"));
    this.#round++;
    clearTimeout(this.#timer);
    this.#held?.call.abort();
    this.#spare?.abort();
    this.#held = this.#spare = null;
  }

  /** Otherwise the server would keep the call, and its application, until consent expired. */
  #endWithPage(call) {
    const hangUp = () => {
      call.abort();
      // The browser may be gone before it has sent DTLS's goodbye, but it completes this request.
      const init = { method: "DELETE", keepalive: true };
      if (call.location) this.#request(new URL(call.location), init).catch(() => {});
    };
    globalThis.addEventListener?.("pagehide", hangUp);
    call.closed.then(() => globalThis.removeEventListener?.("pagehide", hangUp));
  }

  async #race(held, fallback, tracks, stop) {
    const settled = new AbortController();
    const signal = AbortSignal.any([stop, settled.signal]);
    const calls = held ? [held.call, fallback] : [fallback];
    const paths = held ? [held.call.accept(held.answer).then(() => opened(held.call, signal))] : [];
    const claim = held ? { "Instant-Ticket": held.claim } : {};
    const asked = performance.now();
    const request = fallback.offered.then((offer) => this.#post("calls", offer, claim));
    const signalled = async () => {
      const reply = await abortable(request, signal);
      fallback.location = reply.location;
      fallback.ticketStatus = reply.headers.get(TICKET_STATUS);
      if (held && !sameServer(held.answer, reply.sdp)) {
        await patience(paths[0], Math.max(OTHER_SERVER_MS, performance.now() - asked), signal);
      }
      if (held && answered(held.call)) await patience(paths[0], PATIENCE_MS, signal);
      signal.throwIfAborted();
      // If no server chooses between the paths, only one may go on.
      if (!deduplicated(held, reply)) held?.call.abort();
      // Only now are TURN servers asked, so a page that is idle or has no need holds no allocation.
      await fallback.gather(await fallback.offered, reply.iceServers);
      await fallback.accept(reply.sdp);
      return opened(fallback, signal);
    };
    paths.push(signalled());
    // A server that is full or down ignores the ticket's checks, and the browser would go on trying.
    request.catch(async (error) => {
      if ([401, 403].includes(error?.status)) return settled.abort(error); // The login has ended.
      const grace = error?.status === 503 ? GRACE_MS.full : GRACE_MS.other;
      await sleep(Math.max(grace, performance.now() - asked));
      if (held && !answered(held.call)) settled.abort(error);
    });
    for (const track of tracks) {
      for (const call of calls) call[track.kind].sender.replaceTrack(track).catch(() => {});
    }

    let winner = null;
    try {
      return (winner = await Promise.any(paths));
    } catch (error) {
      throw error.errors.at(-1);
    } finally {
      settled.abort();
      // Closing a peer connection blocks the page briefly, so the winner's first message goes first.
      for (const call of calls) if (call !== winner) setTimeout(() => call.abort(), winner ? 50 : 0);
      if (winner !== fallback) request.then((reply) => this.#withdraw(held, reply)).catch(() => {});
    }
  }

  async #refresh(round) {
    let call, pause;
    try {
      // Addresses change too, so both peer connections are replaced.
      this.#spare?.abort();
      this.#spare = null;
      this.#spare = new Call(this.#options);
      await this.#spare.offered;
      if (!this.#options.instant || round !== this.#round) return false;
      call = new Call(this.#options);
      const offer = await call.offered;
      const asked = Date.now();
      const reply = await this.#post("tickets", offer);
      if (round !== this.#round) throw new Error("overtaken");
      const stated = Number(reply.headers.get("Instant-Ticket-Lifetime"));
      const lifetime = 1000 * (stated >= 1 ? Math.min(stated, 86_400) : UNSTATED_LIFETIME);
      const claim = [ice(reply.sdp, "ufrag"), ice(offer, "ufrag"), ice(reply.sdp, "pwd")].join(":");
      this.#held?.call.abort();
      // The answer is held, not applied: applying it is what sends the first packet.
      this.#held = { call, answer: reply.sdp, claim, expires: asked + lifetime };
      Object.assign(call, { instant: true, location: reply.location });
      if (reply.headers.get(TICKET_STATUS) === "unconfirmed") this.#keepWarm(this.#held);
      [this.ticketError, this.#retry, pause] = [null, RETRY_MS[0], lifetime * REFRESH_AT];
    } catch (error) {
      call?.abort();
      if (round !== this.#round) return this.hasTicket;
      this.ticketError = error;
      if (error.status === 422) return false; // The same offer will never fit.
      pause = this.#retry * (1 + Math.random() / 2);
      this.#retry = Math.min(2 * this.#retry, RETRY_MS[1]);
    }
    this.#timer = setTimeout(() => this.refresh(), pause);
    return this.hasTicket;
  }

  /** A server that chooses between the paths drops the unused answer by itself. */
  async #withdraw(held, reply) {
    if (reply.location && !deduplicated(held, reply)) {
      await this.#request(new URL(reply.location), { method: "DELETE" });
    }
  }

  /**
   * Behind a login, a ticket waits for the click's request. This sends requests like it, so that
   * the real one needs neither a new connection nor a CORS preflight.
   */
  async #keepWarm(held) {
    const headers = { "Content-Type": "application/sdp", "Instant-Ticket": "none" };
    while (this.#held === held && this.hasTicket) {
      await this.#request(this.#url("calls"), { method: "GET", headers }).catch(() => {});
      await sleep(KEEP_ALIVE_MS);
    }
  }

  async #post(route, offer, extra = {}) {
    const headers = { "Content-Type": "application/sdp", ...extra };
    return this.#request(this.#url(route), { method: "POST", body: offer, headers });
  }

  #url(route) {
    const url = new URL(route + this.#root.search, this.#root);
    url.searchParams.delete("dcid");
    if (this.#options.channelId !== null) url.searchParams.set("dcid", this.#options.channelId);
    return url;
  }

  #patch(location, body, timeout) {
    const headers = { "Content-Type": "application/trickle-ice-sdpfrag", "If-Match": '"*"' };
    return this.#request(new URL(location), { method: "PATCH", body, headers }, timeout);
  }

  async #request(url, init, timeout = REQUEST_MS) {
    const { token, fetch = globalThis.fetch } = this.#options;
    const bearer = typeof token === "function" ? await token() : token;
    // A header's characters are its bytes, and servers read a token as UTF-8.
    const bytes = String.fromCharCode(...new TextEncoder().encode(bearer ?? ""));
    const response = await fetch(url.href, {
      ...init,
      headers: { ...init.headers, ...(bearer && { Authorization: `Bearer ${bytes}` }) },
      signal: AbortSignal.timeout(timeout),
    });
    const [text, { status, headers }] = [await response.text(), response];
    if (!response.ok) {
      const message = `${init.method} ${url.pathname}: ${status} ${text.trim()}`;
      throw new SignallingError(message, status, Number(headers.get("Retry-After")) || undefined);
    }
    // Only on the server's own origin, since the token will be sent there.
    const given = headers.get("Location");
    const location = given && new URL(given, url).origin === url.origin ? new URL(given, url) : null;
    return { sdp: text, headers, location: location?.href ?? null, iceServers: iceServers(headers) };
  }
}

/** Resolves within the channel's `open` event, so that the caller can listen before any message. */
function opened(call, signal) {
  const { pc, channel } = call;
  const outcome = new Promise((resolve, reject) => {
    const check = () => {
      if (channel.readyState === "open") resolve(call);
      else if (channel.readyState === "closed" || /failed|closed/.test(pc.connectionState)) {
        const message = answered(call)
          ? "the server was reached, but it ended the call before it was set up"
          : `the call did not connect (ICE: ${pc.iceConnectionState})`;
        reject(new Error(message));
      }
    };
    const aborted = ({ error }) => isAbort(error) && reject(new Error(explainAbort(error)));
    channel.addEventListener("error", aborted, { signal });
    for (const name of ["open", "close"]) channel.addEventListener(name, check, { signal });
    pc.addEventListener("connectionstatechange", check, { signal });
    check();
  });
  return abortable(outcome, signal);
}

/** Only an SCTP ABORT has a cause. Other errors are of one channel alone. */
function isAbort(error) {
  return typeof error?.sctpCauseCode === "number";
}

/** Our servers send the code of their reason as a protocol violation, since that carries text. */
function explainAbort({ message }) {
  const code = message.match(/additional_information=([a-z0-9-]+)$/)?.[1];
  const explanation = Object.hasOwn(ABORTS, code) ? ABORTS[code] : "the server cut the call off";
  return `${explanation} (${code ?? message})`;
}

function abortable(promise, signal) {
  return new Promise((resolve, reject) => {
    promise.then(resolve, reject);
    signal.throwIfAborted();
    signal.addEventListener("abort", () => reject(signal.reason), { once: true });
  });
}

/** Ends when `path` fails or has had its time. If it wins, `signal` aborts this. */
function patience(path, ms, signal) {
  const over = new Promise((resolve) => {
    setTimeout(resolve, ms);
    path.catch(resolve);
  });
  return abortable(over, signal);
}

function sleep(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

function once(target, name) {
  return new Promise((resolve) => target.addEventListener(name, resolve, { once: true }));
}

function isDown(pc) {
  return /^(disconnected|failed)$/.test(pc.iceConnectionState);
}

function answered({ pc }) {
  return /^(connected|completed)$/.test(pc.iceConnectionState);
}

/** Whether the server that sent `reply` lets only one of the two paths past ICE. */
function deduplicated(held, reply) {
  return held && reply.headers.get(TICKET_STATUS) === "racing" && sameServer(held.answer, reply.sdp);
}

/** Workers behind one URL know nothing of each other's calls. */
function sameServer(...answers) {
  const ids = answers.map((sdp) => sdp.match(/^a=instant-server:(\S+)/m)?.[1]);
  const [ours, theirs] = answers.map((sdp) =>
    [...sdp.matchAll(/^a=candidate:(?:\S+ ){4}(\S+ \d+)/gm)].map(([, address]) => address),
  );
  return ids[0] === ids[1] || ours.some((address) => theirs.includes(address));
}

function ice(sdp, name) {
  const match = sdp.match(new RegExp(`^a=ice-${name}:(\\S+)`, "m"));
  if (!match) throw new SignallingError(`the description has no a=ice-${name}`);
  return match[1];
}

/** `answer` with the credentials of `fragment`, and with its candidates if it has any. */
function restarted(answer, fragment) {
  const candidate = /^a=candidate:.*\r?\n/gm;
  const fresh = `${fragment}\r\n`.match(candidate);
  const replace = (line) => (fresh ? fresh.splice(0).join("") : line); // All go where the first was.
  return answer
    .replace(/^a=ice-(ufrag|pwd):.*/gm, (_, name) => `a=ice-${name}:${ice(fragment, name)}`)
    .replace(candidate, replace);
}

/** The `Link` headers with `rel="ice-server"` (RFC 9725 §4.6, RFC 8288 §3). */
function iceServers(headers) {
  const parameter = /;\s*([\w*-]+)\s*(?:=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s;,]*)))?\s*/g;
  const link = new RegExp(`<([^>]*)>\\s*((?:${parameter.source})*)`, "g");
  return [...(headers.get("Link") ?? "").matchAll(link)].flatMap(([, urls, parameters]) => {
    const { rel, username, credential } = Object.fromEntries(
      [...parameters.matchAll(parameter)].map(([, name, quoted, bare]) => [
        name.toLowerCase(),
        quoted?.replace(/\\(.)/g, "$1") ?? bare,
      ]),
    );
    return /(^| )ice-server( |$)/i.test(rel ?? "") ? [{ urls, username, credential }] : [];
  });
}
