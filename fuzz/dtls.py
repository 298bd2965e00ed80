"""A DTLS connection at each stage, fed bare datagrams and records under its peer's real keys.

The first byte picks the stage. Then come steps: a content type, and a content with a 16-bit
length. Type 0 is a whole datagram, and type 1 runs the next timer.
"""

import contextlib
import random
from typing import NamedTuple

from warp.dtls import Certificate, Connection, DtlsConfig, EarlyData, Psk, records
from warp.dtls.fragments import Fragment
from warp.dtls.messages import ClientHello, HandshakeMessage, MessageType, ServerHello
from warp.dtls.protection import Protection, Protection13
from warp.dtls.psk import OfferedPsks
from warp.dtls.suites import SUITES
from warp.wire import DecodeError, Reader, vector

CERTIFICATE = Certificate.generate()
MTU = 1200
DATAGRAM, TIMER = 0, 1


class Stage(NamedTuple):
    config: DtlsConfig
    flights: int
    """How many are delivered. The input takes the place of the next."""
    keyed: bool = False
    """Whether the input replaces only the part of that flight under handshake keys."""
    psk: Psk | None = None
    """With one and no flight delivered, the input is written under the keys of early data."""


NEW, OLD, RETRY = DtlsConfig(), DtlsConfig(versions=("1.2",)), DtlsConfig(key_shares=())
HYBRID, NIST = DtlsConfig(key_shares=("X25519MLKEM768",)), DtlsConfig(key_shares=("P-256",))
PSK, EARLY = Psk(b"id", bytes(32)), Psk(b"id", bytes(32), max_early_data=100)
STAGES = [
    *(Stage(config, flights) for config in (NEW, OLD) for flights in range(6)),
    *(Stage(config, flights) for config in (HYBRID, NIST) for flights in range(2)),
    *(Stage(RETRY, flights) for flights in range(1, 4)),
    *(Stage(NEW, flights, keyed=True) for flights in (1, 2)),
    *(Stage(NEW, flights, psk=psk) for psk in (PSK, EARLY) for flights in range(4)),
    *(Stage(RETRY, flights, psk=EARLY) for flights in range(1, 4)),
    *(Stage(NEW, flights, keyed=True, psk=EARLY) for flights in (1, 2)),
]


def run(data: bytes) -> None:
    _decode_alone(data[1:])
    reader = Reader(data)
    with contextlib.suppress(DecodeError):
        target, writer, _ = _reach(STAGES[reader.uint(1) % len(STAGES)])
        now = 0.0
        while reader:
            kind, content = reader.uint(1), reader.vector(2)
            now = _step(target, writer, kind, content, now)


def seeds() -> list[bytes]:
    extras = [
        (records.APPLICATION_DATA, b"data"),
        (records.ACK, records.encode_ack([(2, 0), (3, 1)])),
        (records.HANDSHAKE, Fragment(MessageType.KEY_UPDATE, 1, 4, 0, b"\1").encode()),
        (records.HANDSHAKE, Fragment(MessageType.NEW_SESSION_TICKET, 1, 6, 0, b"?").encode()),
        (records.HANDSHAKE, Fragment(3, 4, 0, 0, b"\xfe\xff\1c").encode()),
        (TIMER, b""),
        (records.ALERT, b"\1\0"),
    ]
    return [
        bytes([index]) + b"".join(bytes([kind]) + vector(2, content) for kind, content in steps)
        for index, stage in enumerate(STAGES)
        for steps in (_reach(stage)[2], extras)
    ]


def _step(target: Connection, writer: Protection, kind: int, content: bytes, now: float) -> float:
    try:
        if kind == TIMER:
            now = max(now, target.next_deadline() or now)
            target.handle_timeout(now)
        else:
            datagram = content if kind == DATAGRAM else writer.seal(kind, content[:20000])
            for payload in target.receive(datagram, now):
                early = isinstance(payload, EarlyData)
                assert target.early_data_accepted if early else target._exchange.verified
        assert all(len(datagram) <= MTU for datagram in _drain(target, now))
    except DecodeError as error:
        raise AssertionError("a connection let a DecodeError out") from error
    return now


def _drain(side: Connection, now: float = 0) -> list[bytes]:
    return [d for each in iter(lambda: side.poll_transmit(now), None) for d in each.datagrams]


def _reach(stage: Stage) -> tuple[Connection, Protection, list[tuple[int, bytes]]]:
    """The side whose turn it is to read, its peer's keys, and the steps that its peer takes."""
    log: list[str] = []
    sender, target = (
        Connection(
            is_client=is_client,
            certificate=CERTIFICATE,
            fingerprints=[CERTIFICATE.fingerprint()],
            config=stage.config if is_client else NEW,
            mtu=MTU,
            entropy=random.Random(is_client).randbytes,
            keylog=log.append,
            psk=stage.psk if is_client else None,
            find_psk=None
            if is_client
            else lambda identity: stage.psk if identity == b"id" else None,
            accept_early_data=None if is_client else lambda *_: True,
        )
        for is_client in (True, False)
    )
    for _ in range(stage.flights):
        for datagram in _drain(sender):
            target.receive(datagram, 0)
        sender, target = target, sender
    flight = _drain(sender)
    if not stage.keyed:
        early = sender._epochs.early if sender.is_client else None
        writer = early.protection if early else sender._epochs.writer
        return target, writer, [(DATAGRAM, datagram) for datagram in flight]
    *hello, protected = records.split_records(flight[0])
    for record in hello:
        target.receive(record.header + record.body, 0)
    label = "CLIENT_HANDSHAKE" if sender.is_client else "SERVER_HANDSHAKE"
    secret = bytes.fromhex(next(line for line in log if line.startswith(label)).split()[2])
    keys = Protection13(SUITES[0x1301], secret, 2)
    opened = keys.open(protected)
    assert opened
    return target, keys, [opened[:2]]


def _decode_alone(body: bytes) -> None:
    """The tracer uses the codecs without a connection."""
    with contextlib.suppress(DecodeError):
        offered = OfferedPsks.decode(body)
        assert OfferedPsks.decode(offered.encode()) == offered
    for kind in HandshakeMessage.__subclasses__():
        with contextlib.suppress(DecodeError):
            message = kind.decode(body)
            assert kind.decode(message.encode()) == message
            if isinstance(message, ClientHello):
                _ = message.versions, message.groups, message.key_shares, message.srtp_profiles
            elif isinstance(message, ServerHello):
                _ = message.version, message.key_share
