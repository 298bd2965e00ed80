"""A client's early data, which travels in the datagrams of its hello (RFC 9147 §5.6).

The records share the hello's last datagram as far as they fit, and fill further ones. So they
are repeated whenever the hello is, inside checks if there is SPED. Once the server has answered,
what it may lack goes again under the handshake's keys, unseen by the application. That can be a
duplicate, so this is for packets that number themselves, as SCTP's do.
"""

from warp import dtls

_RECORD_OVERHEAD = 22
_LEAST_ROOM = 64
"""Less than this is not worth the headers of a packet."""


class FirstFlight:
    __slots__ = ("_certain", "_connection", "_left", "_packets", "_records", "open")

    def __init__(self, connection: dtls.Connection) -> None:
        self.open = True
        """Until the hello first leaves. A flight does not grow after that."""
        self._connection = connection
        self._packets: list[bytes] = []
        self._records: list[bytes] = []
        self._left = connection.flight_room
        """In the datagram that is being filled."""
        self._certain = 0
        """How many packets share a datagram with the hello, and so arrive with it."""

    @property
    def room(self) -> int:
        """The size of the largest packet that `add` takes next. It is 0 if there is none."""
        room = min(self._space() - _RECORD_OVERHEAD, self._connection.early_data_room)
        return room if self.open and room >= _LEAST_ROOM else 0

    def add(self, packet: bytes) -> None:
        record = self._connection.protect(packet, early=True)
        self._left = self._space() - len(record)
        self._packets.append(packet)
        self._records.append(record)

    def bundle(self, hello: tuple[bytes, ...]) -> tuple[bytes, ...]:
        """The flight with its early data. A second hello has none (RFC 8446 §4.2.10)."""
        self.open = False
        if not self._connection.early_writable:
            return hello
        datagrams, mtu = list(hello), self._connection.mtu
        self._certain = 0
        for record in self._records:
            if len(record) > mtu:  # The path has turned out to be narrower.
                break
            if len(datagrams[-1]) + len(record) > mtu:
                datagrams.append(b"")
            datagrams[-1] += record
            self._certain += len(datagrams) == len(hello)
        return tuple(datagrams)

    def unconfirmed(self) -> list[bytes]:
        """Once connected: the packets that the server has declined, or may not have got."""
        return self._packets[self._certain if self._connection.early_data_accepted else 0 :]

    def _space(self) -> int:
        usable = self._left >= _RECORD_OVERHEAD + _LEAST_ROOM
        return self._left if usable else self._connection.mtu
