"""The sizes and timers of an association and its data channels."""

from dataclasses import dataclass
from typing import Literal

from warp.sctp.chunks import MIN_WINDOW

_MAX_SIZE = 1 << 30


@dataclass(frozen=True, kw_only=True, slots=True)
class SctpConfig:
    """The sizes and timers of an SCTP association."""

    max_message_size: int = 262144
    """The largest message that we accept, for `a=max-message-size`."""
    receive_window: int = 1 << 20
    """Bytes that the peer may send ahead of the application's reading. See `window`."""
    send_buffer: int = 64 << 20
    """Bytes that may wait to be sent, with 128 for each message. More ends the association."""
    max_channels: int = 4096
    """With this many channels open, the peer's further ones are refused."""
    congestion: Literal["cubic", "reno"] = "cubic"
    """`reno` halves the window on a loss and adds a packet each round trip, as RFC 9260 does."""
    initial_window: int = 10
    """The first congestion window, in packets, as in RFC 6928."""
    sack_delay: float = 0.025
    """Seconds by which the acknowledgement of a lone packet is delayed."""
    spare_copies: int = 24
    """Packets that repeat small messages ahead of their timeout, once a loss has been seen."""
    data_timeout: float = 0.0
    """If set, the first timeout of data is at least this many seconds, and it doubles at each
    expiry, as in RFC 9260. By default it follows the round trip and backs off more slowly."""
    control_timeout: float = 0.0
    """The same for INIT, COOKIE-ECHO and the other chunks that change the association's state."""
    heartbeat_interval: float | None = 30.0
    """Seconds of silence before a HEARTBEAT, or None for none."""
    timeout: float = 60.0
    """Seconds of retransmitting without an answer before giving up."""

    def __post_init__(self) -> None:
        for name, least in (
            ("max_message_size", 1),
            ("receive_window", MIN_WINDOW),
            ("send_buffer", 1),
            ("max_channels", 1),
            ("initial_window", 1),
            ("spare_copies", 0),
        ):
            if not least <= getattr(self, name) <= _MAX_SIZE:
                raise ValueError(f"{name} must be from {least} to {_MAX_SIZE}")
        if self.congestion not in ("cubic", "reno"):
            raise ValueError("congestion must be 'cubic' or 'reno'")
        if not 0 <= self.sack_delay <= 0.5:
            raise ValueError("sack_delay must be from 0 to 0.5 seconds")
        if self.timeout <= 0 or (
            self.heartbeat_interval is not None and self.heartbeat_interval <= 0
        ):
            raise ValueError("timeout and heartbeat_interval must be positive")

    @property
    def window(self) -> int:
        """The window really used. Messages are delivered whole, so it holds four of the largest."""
        return max(self.receive_window, 4 * self.max_message_size)
