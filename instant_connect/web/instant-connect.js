// Instant Connect for browsers: keeps a fresh ticket, and races it against ordinary signalling.
// No dependencies. instant-connect.d.ts documents the interface.
//
// A browser cannot change its mind about an answer, so each path has its own peer connection, made
// before the click. The server lets only one of them past ICE; we take the one that connects.

const REFRESH_AT = 0.8; // The share of its lifetime after which a ticket is replaced.
const RETRY_MS = [1000, 60_000];
const PATIENCE_MS = 5000; // What a ticket whose checks are answered gets before the fallback starts.
const REQUEST_MS = 30_000;
const UNSTATED_LIFETIME = 60;

export class SignallingError extends Error {
  constructor(message, status) {
    super(message);
    this.name = "SignallingError";
    this.status = status;
  }
}

/** One peer connection with its offer. The one that connects is the application's call. */
class Call {
  instant = false;
  ticketStatus = null;
  location = null;

  constructor({ configuration, channelId, label, audio, setup }) {
    this.pc = new RTCPeerConnection({ bundlePolicy: "max-bundle", ...configuration });
    this.audio = audio ? this.pc.addTransceiver("audio") : null;
    this.stream = this.audio && new MediaStream([this.audio.receiver.track]);
    const negotiated = channelId === null ? {} : { negotiated: true, id: channelId };
    this.channel = this.pc.createDataChannel(label, negotiated);
    this.offered = (async () => {
      await setup?.(this.pc);
      // The server is ICE-lite and learns our address from our checks: no need to wait for any.
      await this.pc.setLocalDescription();
      return this.pc.localDescription.sdp;
    })();
    this.offered.catch(() => {}); // Reported to whoever needs the offer.
  }

  close() {
    this.pc.close();
  }
}

export class InstantConnect {
  ticketError = null;
  ready;
  #root;
  #options;
  #held = null; // { call, answer, claim, location, expires }
  #spare = null;
  #timer;
  #round = 0; // A refresh that is overtaken by a later one, or by a click, discards its result.
  #retry = RETRY_MS[0];
  #closed = new AbortController();

  constructor(url = ".", options = {}) {
    this.#root = new URL(url, globalThis.location?.href);
    this.#root.pathname = this.#root.pathname.replace(/(\/calls|\/tickets)?\/?$/, "/");
    this.#options = { instant: true, channelId: 0, label: "", audio: false, ...options };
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

  async connect({ track = null, timeout = 30_000, signal } = {}) {
    const stop = AbortSignal.any(
      [this.#closed.signal, AbortSignal.timeout(timeout), signal].filter(Boolean),
    );
    stop.throwIfAborted();
    if (track && !this.#options.audio) throw new TypeError("a track needs the option audio: true");
    if (!this.hasTicket) this.#held?.call.close();
    const held = this.hasTicket ? this.#held : null;
    const fallback = this.#spare ?? new Call(this.#options);
    this.#held = this.#spare = null;
    this.#round++;
    clearTimeout(this.#timer);
    try {
      return await this.#race(held, fallback, track, stop);
    } finally {
      // New peer connections take milliseconds to make: not while the first message is due.
      this.ready = new Promise((resolve) => setTimeout(resolve, 100)).then(() => this.refresh());
    }
  }

  close() {
    this.#closed.abort(new DOMException("the client is closed", "AbortError"));
    this.#round++;
    clearTimeout(this.#timer);
    this.#held?.call.close();
    this.#spare?.close();
    this.#held = this.#spare = null;
  }

  async #race(held, fallback, track, stop) {
    const settled = new AbortController();
    const signal = AbortSignal.any([stop, settled.signal]);
    const calls = held ? [held.call, fallback] : [fallback];
    const start = (call, sdp) => call.pc.setRemoteDescription({ type: "answer", sdp });
    const paths = held ? [start(held.call, held.answer).then(() => opened(held.call, signal))] : [];
    const claim = held ? { "Instant-Ticket": held.claim } : {};
    const request = fallback.offered.then((offer) => this.#post("calls", offer, claim));
    const signalled = async () => {
      const reply = await abortable(request, signal);
      fallback.location = reply.location;
      fallback.ticketStatus = reply.headers.get("Instant-Ticket-Status");
      if (held && answered(held.call)) await patience(paths[0], signal);
      signal.throwIfAborted();
      // If no one referees, only one path may go on.
      if (fallback.ticketStatus !== "racing") held?.call.close();
      await start(fallback, reply.sdp);
      return opened(fallback, signal);
    };
    paths.push(signalled());
    if (track) for (const call of calls) call.audio.sender.replaceTrack(track).catch(() => {});

    let winner = null;
    try {
      return (winner = await Promise.any(paths));
    } catch (error) {
      throw error.errors.at(-1);
    } finally {
      settled.abort();
      // Closing a peer connection blocks the page briefly, so the winner's first message goes first.
      for (const call of calls) if (call !== winner) setTimeout(() => call.close(), winner ? 50 : 0);
      if (winner !== fallback) request.then((reply) => this.#withdraw(reply)).catch(() => {});
    }
  }

  async #refresh(round) {
    let call, pause;
    try {
      // Addresses change too, so both peer connections are replaced.
      this.#spare?.close();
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
      this.#held?.call.close();
      // The answer is held, not applied: applying it is what sends the first packet.
      this.#held = { call, answer: reply.sdp, claim, expires: asked + lifetime };
      Object.assign(call, { instant: true, location: reply.location });
      [this.ticketError, this.#retry, pause] = [null, RETRY_MS[0], lifetime * REFRESH_AT];
    } catch (error) {
      call?.close();
      if (round !== this.#round) return this.hasTicket;
      this.ticketError = error;
      if (error.status === 422) return false; // The same offer will never fit.
      pause = this.#retry * (1 + Math.random() / 2);
      this.#retry = Math.min(2 * this.#retry, RETRY_MS[1]);
    }
    this.#timer = setTimeout(() => this.refresh(), pause);
    return this.hasTicket;
  }

  /** A server that referees drops the unused answer by itself. */
  async #withdraw({ location, headers }) {
    if (location && headers.get("Instant-Ticket-Status") !== "racing") {
      await this.#fetch(location, { method: "DELETE" });
    }
  }

  async #post(route, offer, extra = {}) {
    const url = new URL(route + this.#root.search, this.#root);
    url.searchParams.delete("dcid");
    if (this.#options.channelId !== null) url.searchParams.set("dcid", this.#options.channelId);
    const headers = { "Content-Type": "application/sdp", ...extra };
    const response = await this.#fetch(url, { method: "POST", body: offer, headers });
    const text = await response.text();
    if (!response.ok) {
      const { status } = response;
      throw new SignallingError(`POST ${url.pathname}: ${status} ${text.trim()}`, status);
    }
    // Only on the server's own origin, since the token will be sent there.
    const given = response.headers.get("Location");
    const location = given && new URL(given, url).origin === url.origin ? new URL(given, url) : null;
    return { sdp: text, headers: response.headers, location: location?.href ?? null };
  }

  async #fetch(url, init) {
    const { token, fetch = globalThis.fetch } = this.#options;
    const bearer = typeof token === "function" ? await token() : token;
    const headers = { ...init.headers, ...(bearer && { Authorization: `Bearer ${bearer}` }) };
    return fetch(String(url), { ...init, headers, signal: AbortSignal.timeout(REQUEST_MS) });
  }
}

/** Resolves within the channel's `open` event, so that the caller can listen before any message. */
function opened(call, signal) {
  const { pc, channel } = call;
  const outcome = new Promise((resolve, reject) => {
    const check = () => {
      if (channel.readyState === "open") resolve(call);
      else if (channel.readyState === "closed" || /failed|closed/.test(pc.connectionState)) {
        reject(new Error(`the call did not connect (ICE: ${pc.iceConnectionState})`));
      }
    };
    for (const name of ["open", "close"]) channel.addEventListener(name, check, { signal });
    pc.addEventListener("connectionstatechange", check, { signal });
    check();
  });
  return abortable(outcome, signal);
}

function abortable(promise, signal) {
  return new Promise((resolve, reject) => {
    promise.then(resolve, reject);
    signal.throwIfAborted();
    signal.addEventListener("abort", () => reject(signal.reason), { once: true });
  });
}

/** Ends when `path` fails or has had its time. If it wins, `signal` aborts this. */
function patience(path, signal) {
  const over = new Promise((resolve) => {
    setTimeout(resolve, PATIENCE_MS);
    path.catch(resolve);
  });
  return abortable(over, signal);
}

function answered({ pc }) {
  return /^(connected|completed)$/.test(pc.iceConnectionState);
}

function ice(sdp, name) {
  const match = sdp.match(new RegExp(`^a=ice-${name}:(\\S+)`, "m"));
  if (!match) throw new SignallingError(`the description has no a=ice-${name}`);
  return match[1];
}
