"""GStreamer's webrtcbin as a peer. It runs on the system's Python, which has the bindings."""

import asyncio
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from interop.contract import Message, Options
from interop.peers.serve import Call, log, serve

FEATURES = ("channels", "audio", "dtls-1.2-only")
_AUDIO = (
    "audiotestsrc is-live=true wave=silence samplesperbuffer=960 ! audio/x-raw,rate=48000 ! opusenc"
    " ! rtpopuspay pt={0} ! capsfilter"
    " caps=application/x-rtp,media=audio,encoding-name=OPUS,clock-rate=48000,payload={0}"
    ",encoding-params=(string)2"
)
_OPUS = 111


def _library(name: str, version: str = "1.0") -> Any:
    import_module("gi").require_version(name, version)
    return import_module(f"gi.repository.{name}")


GLib = _library("GLib", "2.0")
Gst, GstSdp, GstWebRTC = map(_library, ("Gst", "GstSdp", "GstWebRTC"))


class GstreamerCall(Call):
    """Its signals come on GStreamer's threads, and `_on` passes them to the event loop."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._loop = asyncio.get_running_loop()
        self._gathered = asyncio.Event()
        self._greeted = False
        self._pipeline = Gst.Pipeline()
        self._webrtc = webrtc = Gst.parse_launch("webrtcbin bundle-policy=max-bundle latency=0")
        self._pipeline.add(webrtc)
        self._on(webrtc, "notify::connection-state", self._on_state)
        self._on(webrtc, "notify::ice-gathering-state", self._on_gathering)
        # These two must be handled before the signal returns, or the first data is lost.
        webrtc.connect("on-data-channel", lambda _, channel: self._adopt(channel))
        webrtc.connect("pad-added", self._on_pad)
        bus = self._pipeline.get_bus()
        bus.enable_sync_message_emission()
        bus.connect("sync-message::error", self._on_error)
        self._pipeline.set_state(Gst.State.PLAYING)

    async def offer(self, restart: bool) -> str:
        if "audio" in self.options.use:
            self._add_audio(_OPUS)
        if "channels" in self.options.use:
            self._open_channel()
        return await self._describe("offer")

    async def answer(self, sdp: str) -> str:
        if opus := re.search(r"(?i)a=rtpmap:(\d+) opus", sdp):
            self._add_audio(int(opus[1]))
        if "channels" in self.options.use and self.options.negotiated:
            self._open_channel()
        await self._set_remote(GstWebRTC.WebRTCSDPType.OFFER, sdp)
        return await self._describe("answer")

    async def accept(self, sdp: str) -> None:
        await self._set_remote(GstWebRTC.WebRTCSDPType.ANSWER, sdp)

    def send(self, message: Message) -> None:
        if isinstance(message, str):
            self._channel.emit("send-string", message)
        else:
            self._channel.emit("send-data", GLib.Bytes(message))

    async def close(self) -> None:
        await super().close()
        await asyncio.to_thread(self._pipeline.set_state, Gst.State.NULL)

    def _on(self, source: Any, signal: str, handler: Callable[[Any], object]) -> None:
        source.connect(signal, lambda *given: self._loop.call_soon_threadsafe(handler, given[-1]))

    async def _act(self, signal: str, argument: Any = None) -> Any:
        """The promise of one of webrtcbin's actions, once kept. Its reply lives only as long."""
        promise = Gst.Promise()
        self._webrtc.emit(signal, argument, promise)
        await asyncio.to_thread(promise.wait)
        if (reply := promise.get_reply()) and reply.has_field("error"):
            raise RuntimeError(reply.get_value("error").message)
        return promise

    async def _describe(self, kind: str) -> str:
        promise = await self._act(f"create-{kind}")
        reply = promise.get_reply()
        await self._act("set-local-description", reply.get_value(kind))
        await self._gathered.wait()
        description = self._webrtc.props.local_description
        return str(description.sdp.as_text())

    async def _set_remote(self, kind: Any, sdp: str) -> None:
        _, message = GstSdp.SDPMessage.new_from_text(sdp)
        description = GstWebRTC.WebRTCSessionDescription.new(kind, message)
        await self._act("set-remote-description", description)

    def _add_audio(self, payload_type: int) -> None:
        source = Gst.parse_bin_from_description(_AUDIO.format(payload_type), True)
        self._pipeline.add(source)
        source.link(self._webrtc)
        source.sync_state_with_parent()

    def _open_channel(self) -> None:
        settings = "channel,negotiated=true,id=0" if self.options.negotiated else "channel"
        options = Gst.Structure.new_from_string(settings)
        self._adopt(self._webrtc.emit("create-data-channel", "interop", options))

    def _adopt(self, channel: Any) -> None:
        self._channel = channel
        self._on(channel, "on-message-string", self._on_message)
        self._on(channel, "on-message-data", lambda data: self._on_message(data.get_data()))
        self._on(channel, "on-error", lambda error: log.error("the channel: %s", error))
        self._on(channel, "on-open", self._greet)
        self._loop.call_soon_threadsafe(self._greet, channel)

    def _greet(self, channel: Any) -> None:
        # A new channel's state has no name, and asking for one crashes PyGObject.
        is_open = channel.props.ready_state == GstWebRTC.WebRTCDataChannelState.OPEN
        if is_open and not self._greeted:
            self._greeted = True
            self.send(self.options.greeting)

    def _on_message(self, message: Message) -> None:
        self.status.messages.append(message)

    def _on_gathering(self, _: object) -> None:
        if self._webrtc.props.ice_gathering_state.value_nick == "complete":
            self._gathered.set()

    def _on_state(self, _: object) -> None:
        state = self._webrtc.props.connection_state.value_nick
        log.info("the connection is %s", state)
        if state == "connected":
            self.status.state = "connected"
        elif state in ("failed", "closed"):
            self.fail(f"the connection is {state}")

    def _on_error(self, _: object, message: Any) -> None:
        error, detail = message.parse_error()
        log.error("%s (%s)", error.message, detail)
        self._loop.call_soon_threadsafe(self.fail, error.message)

    def _on_pad(self, _: object, pad: Any) -> None:
        if pad.direction == Gst.PadDirection.SRC:
            sink = Gst.parse_launch("fakesink signal-handoffs=true sync=false async=false")
            sink.connect("handoff", self._on_packet)
            self._pipeline.add(sink)
            sink.sync_state_with_parent()
            pad.link(sink.get_static_pad("sink"))

    def _on_packet(self, *_: object) -> None:
        self.status.audio += 1


if __name__ == "__main__":
    Gst.init(None)
    serve(Gst.version_string().removeprefix("GStreamer "), FEATURES, GstreamerCall)
