// A transport for Pipecat's browser client, over Instant Connect: audio and RTVI messages.

import { DeviceError, RTVIMessage, Transport, UnsupportedFeatureError } from "@pipecat-ai/client-js";

import { InstantConnect } from "./instant-connect.js";

const LOCAL = { id: "local", name: "", local: true };
const BOT = { id: "bot", name: "bot", local: false };
const DEVICE_ERRORS = {
  NotAllowedError: "permissions",
  NotFoundError: "not-found",
  NotReadableError: "in-use",
  OverconstrainedError: "constraints",
};

export class InstantConnectTransport extends Transport {
  // No #private members: Pipecat hands the transport to applications inside a Proxy.
  call = null;
  _microphone = null;
  _microphoneOn = true;
  _selected = { audioinput: {}, audiooutput: {} };
  _botTrack = null;

  /** Starts to get a ticket at once, so make it before the click. */
  constructor(url, options = {}) {
    super();
    const setup = (pc) => {
      // Only the winner gets past ICE, and its audio may come a round trip before its channel opens.
      pc.addEventListener("iceconnectionstatechange", () => {
        if (pc.iceConnectionState !== "connected" || this.state !== "connecting") return;
        this._setBotTrack(pc.getReceivers()[0].track);
      });
      return options.setup?.(pc);
    };
    this.client = new InstantConnect(url, { ...options, audio: true, setup });
  }

  initialize(options, messageHandler) {
    this._options = options;
    this._callbacks = options.callbacks ?? {};
    this._onMessage = messageHandler;
    this._microphoneOn = options.enableMic ?? true;
  }

  get state() {
    return this._state;
  }

  set state(state) {
    if (state === this._state) return;
    this._state = state;
    this._callbacks.onTransportStateChanged?.(state);
  }

  async initDevices() {
    this.state = "initializing";
    if (this._microphoneOn && !this._microphone) await this._openMicrophone();
    this.state = "initialized";
  }

  _validateConnectionParams(params) {
    return params;
  }

  async _connect() {
    const { signal } = this._abortController;
    this.state = "connecting";
    // After a disconnection Pipecat does not ask for the devices again. The call need not wait.
    if (this._microphoneOn && !this._microphone) this._openMicrophone();
    let call;
    try {
      call = this.call = await this.client.connect({ track: this._microphone, signal });
    } catch (error) {
      if (!signal.aborted) this.state = "error";
      throw error;
    }
    call.channel.addEventListener("message", ({ data }) => this._receive(data));
    call.closed.then((reason) => this._ended(call, reason));
    call.audio.sender.replaceTrack(this._microphone).catch(() => {});
    this._maxMessageSize = call.pc.sctp.maxMessageSize;
    this._setBotTrack(call.audio.receiver.track);
    this.state = "connected";
    this._callbacks.onConnected?.();
    this._callbacks.onBotConnected?.(BOT);
  }

  async _disconnect() {
    const { call } = this;
    this.call = null;
    if (this.state === "disconnected") return;
    this.state = "disconnecting";
    this._setMicrophone(null);
    this._setBotTrack(null);
    await call?.close();
    this.state = "disconnected";
    this._callbacks.onDisconnected?.();
  }

  sendReadyMessage() {
    this.state = "ready";
    this.sendMessage(RTVIMessage.clientReady());
  }

  sendMessage(message) {
    if (!this.call) throw new DOMException("there is no call", "InvalidStateError");
    this.call.channel.send(JSON.stringify(message));
  }

  tracks() {
    return { local: { audio: this._microphone ?? undefined }, bot: { audio: this._botTrack ?? undefined } };
  }

  getAllMics() {
    return devices("audioinput");
  }

  getAllSpeakers() {
    return devices("audiooutput");
  }

  async getAllCams() {
    return [];
  }

  get selectedMic() {
    return this._selected.audioinput;
  }

  get selectedSpeaker() {
    return this._selected.audiooutput;
  }

  get selectedCam() {
    return {};
  }

  updateMic(id) {
    return this._openMicrophone(id);
  }

  /** The application owns the audio element, and gives it this device with `setSinkId`. */
  async updateSpeaker(id) {
    this._callbacks.onSpeakerUpdated?.(await this._select("audiooutput", id));
  }

  get isMicEnabled() {
    return this._microphoneOn;
  }

  enableMic(enable) {
    this._microphoneOn = enable;
    if (this._microphone) this._microphone.enabled = enable;
    else if (enable) return this._openMicrophone();
  }

  get isCamEnabled() {
    return false;
  }

  get isSharingScreen() {
    return false;
  }

  updateCam() {
    throw unsupported("updateCam");
  }

  enableCam(enable) {
    if (enable) throw unsupported("enableCam");
  }

  enableScreenShare(enable) {
    if (enable) throw unsupported("enableScreenShare");
  }

  _receive(data) {
    let message;
    try {
      message = JSON.parse(data);
    } catch {
      return; // Not for Pipecat; the application may listen on `call.channel` itself.
    }
    if (message?.label === "rtvi-ai") this._onMessage(message);
  }

  _ended(call, reason) {
    if (reason.error) this._callbacks.onError?.(RTVIMessage.error(reason.message, true));
    if (call !== this.call) return;
    this._callbacks.onBotDisconnected?.(BOT);
    if (call === this.call) this._disconnect();
  }

  /** A refusal is reported, and the call goes on without a microphone. */
  async _openMicrophone(id = this.selectedMic.deviceId) {
    const before = this._abortController?.signal;
    const wasOver = before?.aborted;
    let track;
    try {
      const audio = id ? { deviceId: { exact: id } } : true;
      [track] = (await navigator.mediaDevices.getUserMedia({ audio })).getTracks();
    } catch (error) {
      const type = navigator.mediaDevices ? DEVICE_ERRORS[error.name] : "undefined-mediadevices";
      this._callbacks.onDeviceError?.(new DeviceError(["mic"], type ?? "unknown", error.message));
      return;
    }
    if (before?.aborted && !wasOver) return track.stop(); // Hung up while the prompt was open.
    track.enabled = this._microphoneOn;
    this._setMicrophone(track);
    this._callbacks.onAvailableMicsUpdated?.(await this.getAllMics());
    this._callbacks.onMicUpdated?.(await this._select("audioinput", track.getSettings().deviceId));
  }

  async _select(kind, id) {
    const found = (await devices(kind)).find(({ deviceId }) => deviceId === id);
    return (this._selected[kind] = found ?? {});
  }

  _setMicrophone(track) {
    const old = this._microphone;
    this._microphone = track;
    this.call?.audio.sender.replaceTrack(track).catch(() => {});
    old?.stop();
    if (old) this._callbacks.onTrackStopped?.(old, LOCAL);
    if (track) this._callbacks.onTrackStarted?.(track, LOCAL);
  }

  /** Like Pipecat's own transports, it names no participant for the bot's track. */
  _setBotTrack(track) {
    const old = this._botTrack;
    if (track === old) return;
    this._botTrack = track;
    if (old) this._callbacks.onTrackStopped?.(old);
    if (track) this._callbacks.onTrackStarted?.(track);
  }
}

async function devices(kind) {
  return (await navigator.mediaDevices.enumerateDevices()).filter((device) => device.kind === kind);
}

function unsupported(feature) {
  return new UnsupportedFeatureError(feature, "InstantConnectTransport", "it carries no video");
}
