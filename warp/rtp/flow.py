"""The media flow, through which every RTP and RTCP packet of a call passes.

The flow applies SRTP (RFC 3711, RFC 7714) with libsrtp, under keys from DTLS (RFC 5764). Each
packet is protected by `send` or unprotected by `receive`, exactly once.

The transport *grants* the flow its path when the peer is verified, the path is proven, and no other
datagram is waiting to leave. It *revokes* the grant whenever ICE or DTLS changes state, which
covers a new path, lost consent, new keys and the end of the call.

With a grant, the driver and the flow exchange packets directly, and nothing needs to be polled.
Without one, the transport stands in between. It checks where each incoming packet came from, and it
queues outgoing packets behind the handshake and within the amplification limit.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from pylibsrtp import Error, Policy, Session

from warp.rtp.events import RtcpReceived, RtpReceived
from warp.rtp.repair import ResendCache
from warp.wire import Address, Datagram

MAX_PACKET_SIZE = 1356
"""The largest RTP packet that pylibsrtp protects: its buffer, less its room for a trailer."""
MAX_SOURCES = 1024
"""Inbound SSRCs. libsrtp keeps state for each that authenticates, and to drop any would let its
packets be replayed."""
REPLAY_WINDOW = 1024
"""Packets. libsrtp's default of 128 is less than one large video frame."""
RTCP_TYPES = frozenset(range(192, 224))
"""The values of a packet's second byte that mark it as RTCP (RFC 5761 §4)."""

_PROFILES = {
    0x0001: Policy.SRTP_PROFILE_AES128_CM_SHA1_80,
    0x0002: Policy.SRTP_PROFILE_AES128_CM_SHA1_32,
    0x0007: Policy.SRTP_PROFILE_AEAD_AES_128_GCM,
    0x0008: Policy.SRTP_PROFILE_AEAD_AES_256_GCM,
}
_new = tuple.__new__
"""Makes a named tuple in half the time that its constructor takes."""

Reader = Callable[[bytes, float], Any]
"""Turns a decrypted packet and its arrival time into an event, or into None to drop it."""


class Keys(Protocol):
    """IANA's number for the SRTP profile, and each direction's key followed by its salt."""

    @property
    def profile(self) -> int: ...
    @property
    def local(self) -> bytes: ...
    @property
    def remote(self) -> bytes: ...


class GrantedPath(Protocol):
    """The ICE candidate pair that a flow has been granted."""

    local: Address
    remote: Address
    heard: float


class FlowDriver(Protocol):
    """What can put a datagram on the network at once."""

    now: Callable[[], float]

    def send(self, datagram: Datagram) -> None: ...
    def _send_batch(self, local: Address, remote: Address, payloads: list[bytes]) -> None: ...


class MediaFlow:
    """Both directions of one call's media. Its libsrtp sessions are made on first use."""

    __slots__ = (
        "_inbound",
        "_keys",
        "_outbound",
        "_queue",
        "_sources",
        "_writable",
        "bytes_received",
        "bytes_sent",
        "cache",
        "driver",
        "packets_received",
        "packets_sent",
        "path",
        "read_rtcp",
        "read_rtp",
        "wake",
    )

    def __init__(self, queue: deque[bytes]) -> None:
        """`queue` is the transport's, and takes the packets that cannot leave at once."""
        self.path: GrantedPath | None = None
        """The transport's grant."""
        self.driver: FlowDriver | None = None
        """Without a driver, every packet waits in the queue to be polled."""
        self.wake: Callable[[], object] = no_wake
        """Tells the driver to poll the call, because a packet is queued or a timer has moved."""
        self.read_rtp: Reader = _raw_rtp
        self.read_rtcp: Reader = _raw_rtcp
        self.cache = ResendCache()
        self.packets_sent = self.packets_received = self.bytes_sent = self.bytes_received = 0
        """Of the media that it has received, and of the datagrams that it has given the driver."""
        self._queue = queue
        self._keys: Callable[[], Keys | None] | None = None
        self._writable = False, False
        self._inbound: Session | None = None
        self._outbound: Session | None = None
        self._sources: set[bytes] = set()

    @property
    def has_keys(self) -> bool:
        return self._outbound is not None or self._start()

    def open(self, keys: Callable[[], Keys | None], *, verified: bool, early: bool) -> None:
        """Say where the keys come from, and which packets may be sent: all of them if the peer is
        `verified`, and otherwise perhaps those that are marked `early`."""
        self._keys, self._writable = keys, (verified, verified or early)

    def forget_keys(self, queue: deque[bytes]) -> None:
        """A new handshake is starting, with a new queue. It will give new keys."""
        self.path = self._inbound = self._outbound = None
        self._queue, self._sources, self.cache = queue, set(), ResendCache()

    def close(self) -> None:
        self._writable = False, False
        self.read_rtp, self.read_rtcp = _raw_rtp, _raw_rtcp

    def may_send(self, early: bool = False) -> bool:
        """Whether `send` may be called. Media is never kept for a call that is not ready."""
        return self._writable[early] and (self._outbound is not None or self._start())

    def send(self, packet: bytes, protected: bool = False) -> bytes:
        """Send an RTP or RTCP packet, and return it as it left.

        SRTP must never use a nonce twice, so a repeated sequence number raises `ValueError`. To
        send a packet again, pass what was returned the first time, with `protected`.
        """
        if not protected:
            srtp = self._outbound
            assert srtp
            try:
                rtcp = packet[1] in RTCP_TYPES
                packet = srtp.protect_rtcp(packet) if rtcp else srtp.protect(packet)
            except (Error, IndexError) as error:
                raise ValueError(f"the packet cannot be protected: {error}") from None
        if (path := self.path) and (driver := self.driver) and not self._queue:
            self.packets_sent += 1
            self.bytes_sent += len(packet)
            driver.send(_new(Datagram, (driver.now(), path.local, path.remote, packet)))
        else:
            self._queue.append(packet)
            self.wake()
        return packet

    def flush(self) -> bool:
        """If the path is granted, hand the driver all that the transport has queued, in one batch.
        That is how the records of data channels leave. Returns whether it could."""
        if not ((path := self.path) and (driver := self.driver)):
            return False
        if len(self._queue) == 1:
            self.send(self._queue.pop(), protected=True)
            return True
        payloads = list(self._queue)
        self._queue.clear()
        self.packets_sent += len(payloads)
        self.bytes_sent += sum(map(len, payloads))
        driver._send_batch(path.local, path.remote, payloads)
        return True

    def receive(self, data: bytes, path: GrantedPath, now: float) -> Any:
        """Unprotect a datagram that came on `path`, and return the reader's event for it.

        Returns False if it is forged, replayed, or from one source too many.
        """
        if len(data) < 12 or not (self._inbound or self._start()):
            return False
        srtp, sources = self._inbound, self._sources
        assert srtp
        rtcp = data[1] in RTCP_TYPES
        ssrc = data[4:8] if rtcp else data[8:12]
        if len(sources) >= MAX_SOURCES and ssrc not in sources:
            return False
        try:
            packet = srtp.unprotect_rtcp(data) if rtcp else srtp.unprotect(data)
        except (Error, ValueError):
            return False
        sources.add(ssrc)
        path.heard = now
        self.packets_received += 1
        self.bytes_received += len(data)
        return self.read_rtcp(packet, now) if rtcp else self.read_rtp(packet, now)

    def _start(self) -> bool:
        if keys := self._keys and self._keys():
            self._outbound = _session(keys.profile, keys.local, Policy.SSRC_ANY_OUTBOUND)
            self._inbound = _session(keys.profile, keys.remote, Policy.SSRC_ANY_INBOUND)
        return bool(keys)


def no_wake() -> None:
    """A caller that has no driver polls after everything that it does."""


def _raw_rtp(packet: bytes, now: float) -> RtpReceived:
    return RtpReceived(packet)


def _raw_rtcp(packet: bytes, now: float) -> RtcpReceived:
    return RtcpReceived(packet)


def _session(profile: int, key: bytes, direction: int) -> Session:
    policy = Policy(key=key, ssrc_type=direction, srtp_profile=_PROFILES[profile])
    policy.window_size = REPLAY_WINDOW
    return Session(policy)
