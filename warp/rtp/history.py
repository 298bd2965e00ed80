"""What aiortc's senders sent lately, as it was protected, for when they answer a NACK."""


class History:
    """The last packets of one stream. SRTP leaves their headers in the clear."""

    __slots__ = ("_packets", "_size")

    def __init__(self, size: int) -> None:
        """`size` must divide the sequence space."""
        self._size = size
        self._packets: dict[int, bytes] = {}

    def add(self, packet: bytes) -> None:
        self._packets[(packet[2] << 8 | packet[3]) % self._size] = packet

    def find(self, sequence: int) -> bytes | None:
        packet = self._packets.get(sequence % self._size)
        return packet if packet and packet[2] << 8 | packet[3] == sequence else None
