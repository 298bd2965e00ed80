// libdatachannel as a peer of `warp interop`, through its Node.js binding.
import rtc from "node-datachannel";
import { Call, serve } from "./serve.js";

const FEATURES = ["channels", "audio", "dtls-1.2-only"];
const OPUS = 111;
const SSRC = 0x1dc;

// RFC 5761 §4: RTCP's packet types are 192 to 223.
const isRtp = (packet) => packet[1] < 192 || packet[1] > 223;

class LibdatachannelCall extends Call {
  constructor(options) {
    super(options);
    const config = { iceServers: [], bindAddress: options.ip, disableAutoNegotiation: true };
    this.connection = new rtc.PeerConnection("interop", config);
    this.connection.onStateChange((state) => this.onState(state));
    this.connection.onDataChannel((channel) => this.adopt(channel));
    this.gathered = new Promise((resolve) =>
      this.connection.onGatheringStateChange((state) => state === "complete" && resolve()),
    );
    if (this.opensChannel) {
      this.adopt(this.connection.createDataChannel("interop", this.channelOptions));
    }
  }

  adopt(channel) {
    this.channel = channel;
    channel.onMessage((data) => this.onMessage(data));
    channel.onError((error) => console.error("channel", error));
    let greeted = false;
    const greet = () => (greeted ||= (this.transmit(this.options.greeting), true));
    channel.onOpen(greet);
    if (channel.isOpen()) greet();
  }

  addAudio(mid, payloadType) {
    const media = new rtc.Audio(mid, "SendRecv");
    media.addOpusCodec(payloadType);
    media.addSSRC(SSRC, "interop");
    const track = (this.track = this.connection.addTrack(media));
    track.onMessage((packet) => (this.audio += isRtp(packet)));
    this.speak(payloadType, SSRC, (packet) => track.isOpen() && track.sendMessageBinary(packet));
  }

  async describe(type) {
    this.connection.setLocalDescription(type);
    await this.gathered;
    return { sdp: this.connection.localDescription().sdp };
  }

  offer() {
    if (this.uses("audio")) this.addAudio("audio", OPUS);
    return this.describe("offer");
  }

  answer({ sdp }) {
    // It leaves codecs to the application.
    const audio = sdp.split(/^m=/m).find((section) => section.startsWith("audio"));
    if (audio) this.addAudio(/^a=mid:(\S+)/m.exec(audio)[1], +/^a=rtpmap:(\d+) opus/im.exec(audio)[1]);
    this.connection.setRemoteDescription(sdp, "offer");
    return this.describe("answer");
  }

  accept({ sdp }) {
    this.connection.setRemoteDescription(sdp, "answer");
  }

  transmit(data) {
    if (typeof data === "string") this.channel.sendMessage(data);
    else this.channel.sendMessageBinary(data);
  }

  end() {
    this.connection.close();
  }
}

rtc.initLogger("Info", (level, message) => console.error(level, message));
await serve(rtc.getLibraryVersion(), FEATURES, LibdatachannelCall);
