"""SPED (draft-hancke-webrtc-sped): DTLS datagrams and their acknowledgements in STUN attributes.

This module sees opaque datagrams and raw attribute values, so it fits beside any ICE agent and
any DTLS stack. Give it only attributes that MESSAGE-INTEGRITY covers.
"""

import zlib
from collections.abc import Iterable, Mapping
from itertools import dropwhile

from warp.stun import HEADER_SIZE, TRAILER_SIZE, Attribute, attribute_size
from warp.wire import Kind, classify

__all__ = ["ACK", "DATA", "Sped", "dtls_mtu"]

DATA: int = Attribute.DTLS_IN_STUN_DATA
"""The STUN attribute that holds a DTLS datagram."""
ACK: int = Attribute.DTLS_IN_STUN_ACK
"""The STUN attribute that holds the checksums of DTLS datagrams received."""

_MAX_ACKS = 4


def dtls_mtu(mtu: int, username: str | None) -> int:
    """The largest DTLS datagram that fits in any of an agent's STUN messages of `mtu` bytes.

    `username` is the USERNAME of its checks, or None for a lite agent, which only answers.
    """
    ipv6_mapped_address = attribute_size(20)
    role_priority_nomination = attribute_size(8) + attribute_size(4) + attribute_size(0)
    ice = (
        ipv6_mapped_address
        if username is None
        else attribute_size(len(username.encode())) + role_priority_nomination
    )
    sped = attribute_size(4 * _MAX_ACKS) + attribute_size(0)
    return (mtu - HEADER_SIZE - ice - sped - TRAILER_SIZE) // 4 * 4


class Sped:
    """Tracks the DTLS datagrams that one side has to embed and to acknowledge. The draft calls
    these two lists L1 and L2."""

    __slots__ = ("_acknowledged", "_acks", "_to_repeat", "_turn", "peer_supports")

    def __init__(self) -> None:
        self.peer_supports: bool | None = None
        """Whether the peer has sent a SPED attribute, or None before its first message. A check
        with neither proves little, because the peer may have nothing to send or acknowledge."""
        self._to_repeat: list[bytes] = []
        """The flight, without the datagrams at its start that arrived in order. Unlike `pending`,
        it keeps one that overtook another until the flight ends."""
        self._acknowledged: set[bytes] = set()
        """The datagrams of the flight that the peer has acknowledged. They are not embedded."""
        self._acks: list[bytes] = []
        self._turn = 0

    @property
    def pending(self) -> tuple[bytes, ...]:
        """The flight, from its first unacknowledged datagram on.

        A later datagram stays here, to be sent bare, even if it was acknowledged: BoringSSL
        discards records that arrive before their keys, after SPED has acknowledged them.
        """
        return tuple(dropwhile(self._acknowledged.__contains__, self._to_repeat))

    @property
    def mid_flight(self) -> bool:
        """Whether `outgoing` has carried a part of the flight, and the rest is next."""
        return 0 < self._turn < len(self._to_embed())

    def set_flight(self, datagrams: Iterable[bytes]) -> None:
        """Replace the flight to embed. Pass an empty one once DTLS knows that it arrived."""
        self._to_repeat = list(datagrams)
        self._acknowledged.clear()
        self._turn = 0

    def outgoing(self, room: int, *, rotate: bool = True) -> dict[int, bytes]:
        """The attributes for a Binding request or response that may grow by `room` bytes.

        Even an empty ACK is sent, unless the peer sends none: to Chromium a message with neither
        attribute means no SPED. Datagrams take turns, or with `rotate=False` the first one goes.
        """
        attributes = {ACK: b"".join(self._acks)}
        if datagrams := self._to_embed():
            index = self._turn % len(datagrams) if rotate else 0
            datagram = datagrams[index]
            if attribute_size(len(attributes[ACK])) + attribute_size(len(datagram)) <= room:
                attributes[DATA] = datagram
                self._turn = index + 1
            else:
                self._turn = 0
        return attributes if self.peer_supports is not False or any(attributes.values()) else {}

    def incoming(self, attributes: Mapping[int, bytes]) -> bytes | None:
        """Take an authenticated message's attributes. Returns the datagram for DTLS, if any."""
        if not self.peer_supports:
            self.peer_supports = ACK in attributes or DATA in attributes
        if self._to_repeat and (value := attributes.get(ACK)):
            self._take_acks(value)
        datagram = attributes.get(DATA, b"")
        if classify(datagram) is not Kind.DTLS:
            return None
        self.acknowledge(datagram)
        return datagram

    def acknowledge(self, datagram: bytes) -> None:
        """Acknowledge a handshake datagram that arrived outside STUN."""
        checksum = _checksum(datagram)
        if checksum not in self._acks:
            self._acks = [*self._acks[1 - _MAX_ACKS :], checksum]

    def _take_acks(self, value: bytes) -> None:
        """Peers list the checksums in the order in which the datagrams first arrived."""
        unacknowledged = {_checksum(datagram): datagram for datagram in self._to_embed()}
        for at in range(0, len(value), 4):
            if datagram := unacknowledged.pop(value[at : at + 4], None):
                self._acknowledged.add(datagram)
                if datagram == self._to_repeat[0]:
                    del self._to_repeat[0]
                    self._turn = 0

    def _to_embed(self) -> list[bytes]:
        return [datagram for datagram in self._to_repeat if datagram not in self._acknowledged]


def _checksum(datagram: bytes) -> bytes:
    return zlib.crc32(datagram).to_bytes(4)
