"""What was sent lately, to answer a NACK with (RFC 4585 §6.2.1)."""

SIZE = 1024
"""Packets of one stream: a second of video at 8 Mbit/s. It divides the sequence space."""


class History:
    """The last packets of one stream, protected or not: SRTP leaves the header in the clear."""

    __slots__ = ("_packets", "_size")

    def __init__(self, size: int = SIZE) -> None:
        self._size = size
        self._packets: dict[int, bytes] = {}

    def add(self, packet: bytes) -> None:
        self._packets[(packet[2] << 8 | packet[3]) % self._size] = packet

    def find(self, sequence: int) -> bytes | None:
        packet = self._packets.get(sequence % self._size)
        return packet if packet and packet[2] << 8 | packet[3] == sequence else None
