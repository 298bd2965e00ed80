"""SCTP's codecs, and an association with channels whose peer sends anything at all.

After one byte of options the input is a script. Each step is an action byte and a vector with the
chunks of one packet, which gets the right tag and checksum.
"""

from contextlib import suppress

from warp.channels import Channel, Channels, MessageReceived
from warp.sctp import Association, Chunk, ChunkType, Init, Packet, SctpConfig, dcep, parse_init
from warp.sctp.chunks import Data, ForwardTsn, ResetRequest, ResetResponse, Sack
from warp.sctp.packet import Envelope
from warp.wire import DecodeError, Reader, vector

MTU = 512
CONFIG = SctpConfig(max_message_size=2000, receive_window=8000, max_channels=6)
PEER = Init(tag=2, tsn=0, window=4000)
SEND, CLOSE, WAIT, UNTAGGED, SHUT_DOWN = 4, 8, 16, 32, 0xC0


def run(data: bytes) -> None:
    for decode in parse_init, dcep.Open.decode, lambda data: Packet.decode(data, verify=False):
        with suppress(DecodeError):
            decode(data)
    association = Association(CONFIG, tag=1, tsn=0, mtu=MTU, entropy=bytes)
    channels = Channels(association)
    ours = [
        channels.open(id=0),
        channels.open(id=1, max_retransmits=0),
        channels.open(id=2, ordered=False, max_lifetime=0.5),
        channels.open("dcep"),
    ]
    association.start(0, remote_init=None if data[:1] == b"\1" else PEER.encode())
    channels.start(dtls_client=True)
    now = 0.0
    for action, chunks in _steps(data[1:]):
        _act(association, channels, ours, action, now)
        _drain(association, channels, now)
        if action & WAIT and (deadline := association.next_deadline()) is not None:
            now = max(now, deadline)
            association.handle_timeout(now)
        association.receive(Envelope(5000, 5000, 0 if action & UNTAGGED else 1).seal(chunks), now)
        _drain(association, channels, now)


def _steps(data: bytes) -> list[tuple[int, bytes]]:
    reader, steps = Reader(data), []
    with suppress(DecodeError):
        while reader:
            steps.append((reader.uint(1), reader.vector(1)))
    return steps


def _act(
    association: Association, channels: Channels, ours: list[Channel], action: int, now: float
) -> None:
    channel = ours[action & 3]
    if action & SEND and channel.state in ("connecting", "open"):
        channels.send(channel, bytes(1500), now)
    if action & CLOSE:
        channels.close(channel)
    if action & SHUT_DOWN == SHUT_DOWN:
        association.shutdown()


def _drain(association: Association, channels: Channels, now: float) -> None:
    while event := channels.poll_event():
        if isinstance(event, MessageReceived):
            assert len(event.message) <= CONFIG.max_message_size
    while packet := association.poll_transmit(now):
        assert len(packet) <= MTU
        Packet.decode(packet)
    assert association.in_flight >= 0


def seeds() -> list[bytes]:
    def script(options: int, *steps: tuple[int, Chunk]) -> bytes:
        return bytes([options]) + b"".join(
            bytes([action]) + vector(1, chunk.encode()) for action, chunk in steps
        )

    opening = dcep.Open("label", "protocol").encode()
    return [
        PEER.encode(),
        opening,
        script(
            0,
            (SEND, Data(3, 0, 5, 0, dcep.DCEP, opening).chunk()),
            (SEND | 1, Data(1, 3, 0, 0, dcep.STRING, b"end").chunk()),
            (SEND | 2, Data(2, 1, 0, 0, dcep.STRING, b"begin").chunk()),
            (WAIT, Sack(1, 4000, ((2, 3), (6, 7)), (0,)).chunk()),
            (WAIT, ForwardTsn(4, ((0, 0),)).chunk()),
            (WAIT, Data(7, 5, 9, 0, dcep.BINARY, b"held").chunk()),
            (0, Chunk(ChunkType.HEARTBEAT, 0, b"\0\1\0\5x")),
        ),
        script(
            0,
            (CLOSE, ResetResponse(0, 1).chunk()),
            (0, ResetRequest(0, 0, 0xFFFFFFFF, (0, 1)).chunk()),
            (SHUT_DOWN, Chunk(ChunkType.SHUTDOWN, 0, bytes(4))),
            (WAIT, Chunk(ChunkType.SHUTDOWN_ACK)),
        ),
        script(
            1,
            (SEND | UNTAGGED, PEER.chunk()),
            (WAIT, Init(2, 0, 4000, cookie=b"cookie").chunk()),
            (0, Chunk(ChunkType.COOKIE_ECHO, 0, bytes(16))),
            (0, Chunk(ChunkType.COOKIE_ACK)),
            (0, Chunk(ChunkType.ABORT, 0, b"\0\x0d\0\5x")),
        ),
    ]
