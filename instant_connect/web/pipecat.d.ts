import type { PipecatClientOptions, RTVIMessage, Tracks, TransportState } from "@pipecat-ai/client-js";
import { Transport } from "@pipecat-ai/client-js";

import type { Call, InstantConnect, Options } from "./instant-connect.js";

/** For `new PipecatClient({ transport })`. It carries audio and messages, and no video. */
export class InstantConnectTransport extends Transport {
  /** Starts to get a ticket at once, so make it before the click. */
  constructor(url?: string | URL, options?: Omit<Options, "audio">);
  /** Keeps the ticket. Close it when no further call will be made. */
  readonly client: InstantConnect;
  /** The call in progress. */
  readonly call: Call | null;

  initialize(options: PipecatClientOptions, messageHandler: (message: RTVIMessage) => void): void;
  initDevices(): Promise<void>;
  _validateConnectionParams(params?: unknown): unknown;
  _connect(): Promise<void>;
  _disconnect(): Promise<void>;
  sendReadyMessage(): void;
  sendMessage(message: RTVIMessage): void;
  get state(): TransportState;
  set state(state: TransportState);
  tracks(): Tracks;
  getAllMics(): Promise<MediaDeviceInfo[]>;
  getAllCams(): Promise<MediaDeviceInfo[]>;
  getAllSpeakers(): Promise<MediaDeviceInfo[]>;
  get selectedMic(): MediaDeviceInfo | Record<string, never>;
  get selectedCam(): Record<string, never>;
  get selectedSpeaker(): MediaDeviceInfo | Record<string, never>;
  updateMic(id: string): void;
  updateCam(id: string): void;
  updateSpeaker(id: string): void;
  enableMic(enable: boolean): void;
  enableCam(enable: boolean): void;
  enableScreenShare(enable: boolean): void;
  get isMicEnabled(): boolean;
  get isCamEnabled(): boolean;
  get isSharingScreen(): boolean;
}
