export interface Options {
  /** Keep a ticket. With false, every call is signalled as usual. Default true. */
  instant?: boolean;
  /** The id of the pre-negotiated data channel, or null to open it by DCEP. Default 0. */
  channelId?: number | null;
  label?: string;
  /** Negotiate an audio section. Its track can be given at the click. Default false. */
  audio?: boolean;
  /** A bearer token, or a function that gives a current one. */
  token?: string | (() => string | Promise<string>);
  configuration?: RTCConfiguration;
  /** Runs on every peer connection before its offer is made. Most of them never connect. */
  setup?: (pc: RTCPeerConnection) => void | Promise<void>;
  /** In place of the global `fetch`: to send cookies, say. */
  fetch?: (url: string, init: RequestInit) => Promise<Response>;
}

export interface ConnectOptions {
  /** The audio to send. It can also be set later, with `call.audio.sender.replaceTrack`. */
  track?: MediaStreamTrack | null;
  /** In milliseconds. Default 30,000. */
  timeout?: number;
  signal?: AbortSignal;
}

export interface Call {
  readonly pc: RTCPeerConnection;
  /** Open. Add a `message` listener before the next `await`, and no message is missed. */
  readonly channel: RTCDataChannel;
  /** Null without the `audio` option, like `stream`. */
  readonly audio: RTCRtpTransceiver | null;
  /** The server's audio, for an element's `srcObject`. */
  readonly stream: MediaStream | null;
  /** Whether the ticket started this call. */
  readonly instant: boolean;
  /** If a ticket lost: why the server had no use for it, or `racing` if no packet got there. */
  readonly ticketStatus: string | null;
  /** The call's URL on the server. */
  readonly location: string | null;
  /** Hang up. */
  close(): void;
}

/** The server refused a request, or its reply was no answer. */
export class SignallingError extends Error {
  constructor(message: string, status?: number);
  readonly status: number | undefined;
}

export class InstantConnect {
  /** Starts to get a ticket at once. `url` is the server's root, or that of its `/calls`. */
  constructor(url?: string | URL, options?: Options);
  /** Whether the current attempt to get a ticket gave one. It never rejects. */
  readonly ready: Promise<boolean>;
  readonly hasTicket: boolean;
  /** Why the latest request for a ticket failed. */
  readonly ticketError: Error | null;
  /** Replace the ticket now. That also happens before it expires, and after each call starts. */
  refresh(): Promise<boolean>;
  /** Call this at the click. It never waits for a ticket, and rejects only if both paths fail. */
  connect(options?: ConnectOptions): Promise<Call>;
  /** Stop refreshing, and give up any attempt in progress. Connected calls go on. */
  close(): void;
}
