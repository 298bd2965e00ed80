// werift as a peer of `warp interop`.
import { readFileSync } from "node:fs";
import { MediaStreamTrack, RTCPeerConnection, RtpPacket } from "werift";
import { Call, serve } from "./serve.js";

// It asks for a cookie whether or not the case wants one.
const FEATURES = ["channels", "audio", "dtls-1.2-only", "cookie", "lite", "ice-restart"];

class WeriftCall extends Call {
  constructor(options) {
    super(options);
    const connection = new RTCPeerConnection({
      iceServers: [],
      iceUseIpv6: false,
      iceLite: this.uses("lite"),
      bundlePolicy: "max-bundle",
    });
    this.connection = connection;
    connection.connectionStateChange.subscribe((state) => this.onState(state));
    connection.onDataChannel.subscribe((channel) => this.adopt(channel));
    connection.onTrack.subscribe((track) => track.onReceiveRtp.subscribe(() => this.audio++));
    if (this.uses("audio")) {
      const track = new MediaStreamTrack({ kind: "audio" });
      connection.addTrack(track);
      // The sender writes its own payload type and SSRC.
      this.speak(0, 0, (packet) => track.writeRtp(RtpPacket.deSerialize(packet)));
    }
    if (this.opensChannel) this.adopt(connection.createDataChannel("interop", this.channelOptions));
  }

  adopt(channel) {
    this.channel = channel;
    channel.onMessage.subscribe((data) => this.onMessage(data));
    const greet = (state) => state === "open" && channel.send(this.options.greeting);
    if (channel.readyState === "open") greet("open");
    else channel.stateChanged.subscribe(greet);
  }

  async describe(description) {
    // Given no STUN server, werift asks Google's.
    for (const transport of this.connection.iceTransports) delete transport.connection.stunServer;
    await this.connection.setLocalDescription(description);
    return { sdp: this.connection.localDescription.sdp };
  }

  async offer({ restart }) {
    return this.describe(await this.connection.createOffer({ iceRestart: restart }));
  }

  async answer({ sdp }) {
    await this.connection.setRemoteDescription({ type: "offer", sdp });
    return this.describe(await this.connection.createAnswer());
  }

  async accept({ sdp }) {
    await this.connection.setRemoteDescription({ type: "answer", sdp });
  }

  transmit(data) {
    this.channel.send(data);
  }

  async end() {
    await this.connection.close();
  }
}

const manifest = new URL("node_modules/werift/package.json", import.meta.url);
await serve(JSON.parse(readFileSync(manifest)).version, FEATURES, WeriftCall);
