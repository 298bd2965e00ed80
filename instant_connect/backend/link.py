"""A backend's end of one link: its two sockets, and what may be sent on them."""

from dataclasses import dataclass

from instant_connect.fleet import protocol
from instant_connect.fleet.link_socket import LinkSocket


@dataclass(slots=True)
class TransceiverLink:
    """What a call, its channels and its track share."""

    events: LinkSocket
    audio: LinkSocket
    live: bool = False
    """Whether this backend has the call. Otherwise what it sends is discarded."""
    confidential: bool = False
    """Whether only the client can read what is sent."""
    audio_ended: bool = False
    """Whether the audio's `END` has been sent."""
    max_message: int = 0
    """The client's limit in bytes, or 0 if the call has no data section."""

    def send(self, command: protocol.Command) -> None:
        self.events.send(protocol.encode(command))

    def end_audio(self) -> None:
        self.audio_ended = True
        self.audio.send(bytes([protocol.Output.END]))
