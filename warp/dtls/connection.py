"""One DTLS association, sans-IO: the public face of this package, and the record path.

After `receive`, `handle_timeout`, `update_keys` or `close`, and once at the start:

1. call `poll_event` until it gives None;
2. call `poll_transmit` until it gives None, and send the datagrams;
3. call `handle_timeout` at `next_deadline`. Calling it early is harmless.

    handshaking --> early writable --> connected --> closed, which any state can reach
         +---------------------------------^

A DTLS 1.3 server is early writable from its Finished on. A client whose PSK allows early data
starts so, and falls back to handshaking if the server declines. `Exchange` runs the handshake, and
only its `verified` leads to connected. Until then the application's records are held, but for the
early data that a server has accepted.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cryptography import x509

from warp.dtls import records
from warp.dtls.alerts import FATAL, WARNING, Abort, Alert, alert_name
from warp.dtls.certificate import Certificate
from warp.dtls.config import DtlsConfig
from warp.dtls.epochs import APPLICATION_EPOCH, EARLY_EPOCH, HANDSHAKE_EPOCH, EarlyKeys, Epochs
from warp.dtls.exchange import Exchange
from warp.dtls.flights import Transmission
from warp.dtls.handshake import Handshake, SecurityParameters
from warp.dtls.proofs import ByCertificate
from warp.dtls.protection import Opened, Protection
from warp.dtls.psk import AcceptEarlyData, FindPsk, Psk
from warp.dtls.records import APPLICATION_DATA, MAX_PLAINTEXT, Record, RecordNumber, split_records
from warp.dtls.schedule import Exporter13, Schedule12
from warp.dtls.suites import SRTP_PROFILES, Version
from warp.parameters import Fingerprint
from warp.reason import Closed, Reason, StateError
from warp.rtt import RttEstimator
from warp.wire import DecodeError, Entropy

MIN_MTU = 96
MAX_FORGERIES = 2**36
"""Records that fail to decrypt, after which the keys are given up (RFC 9147 §4.5.3)."""
MAX_RECORDS = int(2**24.5)
"""Records that one AES-GCM key may protect (RFC 8446 §5.5). Polling acts before: it renews a
DTLS 1.3 key, and closes a DTLS 1.2 connection."""
PLAINTEXT_ALERT_GRACE = 3
"""Retransmission timeouts in which the handshake can still prove a plaintext alert false."""
EARLY_DATA_GRACE = 3
"""Retransmission timeouts for which a connected server still reads early data (RFC 9147 §5.6)."""

_SRTP_LABEL = b"EXTRACTOR-dtls_srtp"
_DEFAULT_CONFIG = DtlsConfig()
_CLOSED = Reason("closed", "this side closed the connection", error=False)


@dataclass(frozen=True, slots=True)
class EarlyWritable:
    """`protect(early=True)` works: a DTLS 1.3 server has sent its Finished, or a client has a PSK
    that allows early data."""


@dataclass(frozen=True, slots=True)
class Connected:
    """The peer's fingerprint, signature and Finished are verified; or its Finished by the PSK."""


Event = EarlyWritable | Connected | Closed


@dataclass(frozen=True, slots=True)
class SrtpKeys:
    """Each is a master key followed by its salt. `local` protects what this side sends."""

    profile: int
    local: bytes = field(repr=False)
    remote: bytes = field(repr=False)


class EarlyData(bytes):
    """A payload that a client sent before the server's answer. Whoever saw it on its way can have
    replayed it, to this server or another (RFC 8446 §8)."""

    __slots__ = ()


class Outcome(NamedTuple):
    """What one datagram did."""

    payloads: list[bytes]
    """The application's."""
    accepted: bool
    """A record was new and useful, be it a plaintext one of the handshake."""
    authentic: bool
    """A record decrypted and was no replay. Early data does not count, since it may be one."""
    control: bool
    """An authentic record was not application data, so there may be something to poll."""


class Connection:
    """Nothing that the peer sends makes a method raise; it ends in a `Closed` event."""

    __slots__ = (
        "_closing",
        "_config",
        "_confirmed",
        "_controls",
        "_early_expiry",
        "_epochs",
        "_events",
        "_exchange",
        "_expiry",
        "_forgeries",
        "_negotiated",
        "_plaintext_alert",
        "_rtt",
        "accepted",
        "authenticated",
        "connected",
        "early_writable",
        "is_client",
        "reason",
    )

    def __init__(
        self,
        *,
        is_client: bool,
        certificate: Certificate | None = None,
        fingerprints: Sequence[Fingerprint] = (),
        config: DtlsConfig = _DEFAULT_CONFIG,
        mtu: int = 1200,
        rtt: RttEstimator | None = None,
        entropy: Entropy = os.urandom,
        keylog: Callable[[str], None] | None = None,
        psk: Psk | None = None,
        find_psk: FindPsk | None = None,
        accept_early_data: AcceptEarlyData | None = None,
    ) -> None:
        """`fingerprints` pin the peer. `keylog` gets SSLKEYLOGFILE lines, without a newline.
        A client may offer a `psk`, which a server gets from `find_psk(identity)`. The server takes
        early data if `accept_early_data(psk, binder)` says so. Without a `certificate` there is
        nothing to fall back on."""
        _check_mtu(mtu)
        if (find_psk or accept_early_data) if is_client else psk:
            raise ValueError("psk is for a client; find_psk and accept_early_data for a server")
        if not (certificate or psk or find_psk):
            raise ValueError("a connection needs a certificate, a psk or find_psk")
        if accept_early_data and not find_psk:
            raise ValueError("accept_early_data needs find_psk")
        if psk and not (psk.suite in config.suites and "1.3" in config.usable_versions()):
            raise ValueError(f"the psk needs DTLS 1.3 with {psk.suite}, which config leaves out")
        self.is_client = is_client
        self.connected = False
        self.early_writable = False
        """True from `EarlyWritable` until the connection closes, or a client has the answer to its
        early data."""
        self.reason: Reason | None = None
        """Why the connection closed, once it has."""
        self.accepted = 0
        """Records that were new and useful, plaintext handshake ones too."""
        self.authenticated = 0
        """Records that decrypted and were no replay."""
        self._config = config
        self._rtt = rtt or RttEstimator()
        self._epochs = Epochs()
        self._negotiated = SecurityParameters()
        self._events: list[Event] = []
        self._closing: tuple[Transmission, ...] = ()
        """What is still to be sent after the close."""
        self._expiry = math.inf
        self._plaintext_alert: tuple[float, Reason] | None = None
        """When to believe it, and what it said."""
        self._forgeries = 0
        self._controls = 0
        self._confirmed = False
        self._early_expiry = math.inf
        handshake = Handshake(
            is_client=is_client,
            config=config,
            certificate=certificate,
            fingerprints=tuple(fingerprints),
            psk=psk,
            find_psk=find_psk,
            accept_early_data=accept_early_data,
            entropy=entropy,
            keylog=keylog,
            epochs=self._epochs,
            negotiated=self._negotiated,
        )
        self._exchange = Exchange(handshake, mtu, self._rtt)
        if self._epochs.early:
            self.early_writable = True
            self._events.append(EarlyWritable())

    @property
    def version(self) -> Version | None:
        return self._negotiated.version

    @property
    def suite(self) -> str | None:
        return self._negotiated.suite.name if self._negotiated.suite else None

    @property
    def group(self) -> str | None:
        return self._negotiated.group.name if self._negotiated.group else None

    @property
    def post_quantum(self) -> bool:
        return bool(self._negotiated.group and self._negotiated.group.post_quantum)

    @property
    def peer_certificate(self) -> x509.Certificate | None:
        """None until the peer is verified, with a PSK, and if `cryptography` cannot parse it."""
        try:
            return x509.load_der_x509_certificate(self.peer_der) if self.peer_der else None
        except (ValueError, x509.InvalidVersion):
            return None

    @property
    def peer_der(self) -> bytes | None:
        """The verified peer's certificate as it came."""
        verified = self._exchange.verified
        return verified.signature.der if isinstance(verified, ByCertificate) else None

    @property
    def psk_identity(self) -> bytes | None:
        """Of the PSK that the peer has shown it holds. A server knows at `EarlyWritable`."""
        return self._negotiated.psk_identity

    @property
    def early_data_accepted(self) -> bool:
        """A client knows at `Connected`. If it is False then, no early data was read by this
        server's connection, and the client may send it again."""
        return self._negotiated.early_data_accepted

    @property
    def early_data_room(self) -> int:
        """The bytes of early data that a client can still `protect`."""
        return self._epochs.early.room if self.is_client and self._epochs.early else 0

    @property
    def writable(self) -> bool:
        """Whether `protect` works without `early`: only the right peer could read the record. That
        is so once connected, and from `EarlyWritable` on for a server that has taken a PSK."""
        return self.connected or (self.early_writable and self.psk_identity is not None)

    @property
    def mtu(self) -> int:
        """The most bytes in a handshake datagram. It falls when larger ones go unanswered."""
        return self._exchange.mtu

    @property
    def flight_pending(self) -> bool:
        """Whether the last `flight` is not yet known to have arrived."""
        flight = self._exchange.flight
        return flight is not None and not flight.final

    @property
    def flight_room(self) -> int:
        """Internal. The bytes that are free in the pending flight's last datagram."""
        flight = self._exchange.flight
        return flight.mtu - flight.datagram_sizes()[-1] if flight else 0

    def protect(self, data: bytes, *, early: bool = False) -> bytes:
        """One record, to be sent as one datagram. It is at most 37 bytes longer than `data`.

        With `early=True` a DTLS 1.3 server may write to a client that it has not yet verified, and
        a client may write early data, which can be replayed.
        """
        if len(data) > MAX_PLAINTEXT:
            raise ValueError(f"a record holds at most {MAX_PLAINTEXT} bytes")
        if not self.connected:
            if not (self.writable or (early and self.early_writable)):
                raise StateError(f"cannot send: {self.reason or 'the peer is not yet verified'}")
            if self.is_client:
                return self._protect_early_data(data)
        writer = self._epochs.writer
        if writer.sequence >= MAX_RECORDS and writer.wears_out:
            raise StateError("cannot send: the key is used up; poll more often")
        return writer.seal(APPLICATION_DATA, data)

    def receive(self, datagram: bytes, now: float) -> list[bytes]:
        """Returns the application's payloads: none before the peer is verified, but `EarlyData`."""
        payloads: list[bytes] = []
        try:
            for record in split_records(datagram):
                self._receive_record(record, payloads, now)
        except DecodeError:
            pass  # RFC 9147 §4.5.2: what is not a record is dropped in silence.
        except Abort as abort:
            self._close(abort.reason, abort.alert)
        except Exception as error:  # From one of the caller's hooks; the handshake cannot resume.
            self._close(Reason("dtls-internal-error", repr(error)), Alert.INTERNAL_ERROR)
            raise
        return payloads

    def process(self, datagram: bytes, now: float) -> Outcome:
        """`receive`, for a caller that also has to know what the datagram proved."""
        accepted, authenticated, controls = self.accepted, self.authenticated, self._controls
        payloads = self.receive(datagram, now)
        authentic = self.authenticated > authenticated
        fields = payloads, self.accepted > accepted, authentic, self._controls > controls
        return tuple.__new__(Outcome, fields)  # Half the cost of `Outcome(...)`, for every packet.

    def poll_event(self) -> Event | None:
        return self._events.pop(0) if self._events else None

    def poll_transmit(self, now: float) -> Transmission | None:
        """The first call starts the clock of `DtlsConfig.timeout`."""
        if self.reason is None:
            if self._expiry == math.inf:
                self._expiry = now + self._config.timeout
            try:
                return self._exchange.poll_transmit(now)
            except Abort as abort:
                self._close(abort.reason, abort.alert)
        first, self._closing = self._closing, self._closing[1:]
        return first[0] if first else None

    def defer_retransmission(self, now: float) -> None:
        """The carrier has just sent the flight itself: restart the timer, without backing off."""
        if self._exchange.flight:
            self._exchange.flight.defer(now)

    def retransmit_after(self, seconds: float, now: float) -> None:
        """Internal. The path is known to work, so the timer's back-off is no longer needed: send
        the pending flight again if it left at least this long ago."""
        if (flight := self._exchange.flight) and not flight.final:
            flight.retransmit(now - seconds)

    def confirm_data(self) -> None:
        """Internal. The peer has read our data, so the call need not end for want of an ACK."""
        self._confirmed = True

    def lower_mtu(self, mtu: int) -> None:
        """Send no larger handshake datagram from now on. If the pending flight has one, the flight
        is cut anew, and `poll_transmit` gives it again."""
        _check_mtu(mtu)
        self._exchange.lower_mtu(mtu)

    def next_deadline(self) -> float | None:
        if self.reason:
            return None
        deadline = min(self._exchange.next_deadline(), self._give_up_time(), self._early_expiry)
        return None if deadline == math.inf else deadline

    def handle_timeout(self, now: float) -> None:
        if self.reason:
            return
        if now >= self._early_expiry:
            self._epochs.early, self._early_expiry = None, math.inf
        flight = self._exchange.flight
        if now < self._give_up_time():
            if flight:
                flight.handle_timeout(now)
        elif self.connected and self._confirmed and flight and not flight.next_writer:
            self._exchange.end_flight()  # Our Finished has arrived, and only its ACKs were lost.
        else:
            alert = self._plaintext_alert
            self._close(alert[1] if alert else self._timeout_reason(), None)

    def export_keying_material(
        self, label: bytes | str, length: int, context: bytes | None = None
    ) -> bytes:
        """RFC 5705 and RFC 8446 §7.5. Available once connected, or as an early writable server."""
        if (exporter := self._exporter) is None:
            raise StateError(f"no keys to export: {self.reason or 'the handshake is not done'}")
        label = label.encode() if isinstance(label, str) else label
        if not (0 < len(label) < 250 and 0 < length <= 255 * 32 and len(context or b"") < 2**16):
            raise ValueError("the label, the length or the context is empty or too long")
        if self._negotiated.legacy_master_secret and label != _SRTP_LABEL:  # RFC 7627 §5.4
            raise StateError("only SRTP keys are exported without the extended master secret")
        return exporter.export(label, length, context)

    def srtp_keys(self) -> SrtpKeys | None:
        """None before there are keys, and if no profile was agreed (RFC 5764 §4.2)."""
        profile = self._negotiated.srtp_profile
        if profile is None or not self._exporter:
            return None
        key, salt = SRTP_PROFILES[profile]
        block = self.export_keying_material(_SRTP_LABEL, 2 * (key + salt))
        keys, salts = block[: 2 * key], block[2 * key :]
        client, server = keys[:key] + salts[:salt], keys[key:] + salts[salt:]
        return SrtpKeys(profile, *((client, server) if self.is_client else (server, client)))

    def update_keys(self, now: float) -> None:
        """Renew the keys of both directions. Data flows meanwhile."""
        if not self.connected or self.version != "1.3":
            raise StateError("only a connected DTLS 1.3 association can update its keys")
        self._exchange.update_keys(ask_peer=True)

    def close(self, *, error: bool = False) -> None:
        """Stop, and tell the peer: with `error`, that this is no orderly end. Poll once more for
        the alert."""
        if self.reason is None:
            flight = self._exchange.flight
            if self.connected and flight and (unsent := flight.poll(0)):
                self._closing = (unsent,)  # Without it, the peer could not read the alert.
            started = self._expiry < math.inf or self.accepted
            alert = Alert.INTERNAL_ERROR if error else Alert.CLOSE_NOTIFY
            self._close(_CLOSED, alert if started else None)

    @property
    def _exporter(self) -> Exporter13 | Schedule12 | None:
        """DTLS 1.2 has one before its peer is verified, which must not be used."""
        return self._negotiated.exporter if self.connected or self.early_writable else None

    def _protect_early_data(self, data: bytes) -> bytes:
        early = self._epochs.early
        assert early
        if len(data) > early.room:
            raise StateError(f"cannot send: the PSK allows {early.room} more bytes of early data")
        early.room -= len(data)
        return early.protection.seal(APPLICATION_DATA, data)

    def _receive_record(self, record: Record, payloads: list[bytes], now: float) -> None:
        if self.reason:
            return
        reader = self._epochs.reader_of(record)
        if reader is None:
            if record.epoch == 0 and record.sequence is not None:
                self._receive_plaintext(record, (0, record.sequence), payloads, now)
            elif record.epoch == EARLY_EPOCH and self._epochs.early and not self.is_client:
                self._receive_early_data(record, self._epochs.early, payloads)
            elif not self.connected:
                self._epochs.hold(record)
            return
        if not self.connected and record.content_type == APPLICATION_DATA:
            self._epochs.hold(record)  # DTLS 1.2 has one epoch for Finished and for data.
            return
        if (opened := self._open(record, reader)) is None:
            return
        content_type, content, sequence = opened
        fresh = reader.admit(sequence)
        self.authenticated += fresh
        if content_type == APPLICATION_DATA and reader.epoch != HANDSHAKE_EPOCH:
            if fresh:
                self.accepted += 1
                payloads.append(content)
            return
        self._controls += fresh
        self._plaintext_alert = None
        try:
            if content_type == records.HANDSHAKE:
                self._receive_handshake(content, (reader.epoch, sequence), fresh, payloads, now)
            elif fresh:
                self._receive_control(content_type, content, reader.epoch, now)
        except DecodeError as error:
            raise Abort(Alert.DECODE_ERROR, f"a record is malformed: {error}") from error

    def _open(self, record: Record, reader: Protection) -> Opened | None:
        opened = reader.open(record)
        if opened is None:
            self._forgeries += 1
            if self._forgeries >= MAX_FORGERIES:
                raise Abort(Alert.BAD_RECORD_MAC, "too many records were forged", "dtls-key-limit")
        elif len(opened[1]) > MAX_PLAINTEXT:
            raise Abort(Alert.RECORD_OVERFLOW, f"a record holds more than {MAX_PLAINTEXT} bytes")
        return opened

    def _receive_early_data(self, record: Record, early: EarlyKeys, payloads: list[bytes]) -> None:
        """Its keys owe nothing to this server's hello, so it shows no one to be alive, and it may
        carry nothing but data."""
        if (opened := self._open(record, early.protection)) is None:
            return
        content_type, content, sequence = opened
        if content_type == APPLICATION_DATA and early.protection.admit(sequence):
            early.room -= len(content)
            if early.room < 0:  # RFC 8446 §4.6.1
                raise Abort(Alert.UNEXPECTED_MESSAGE, "more early data came than the PSK allows")
            self.accepted += 1
            payloads.append(EarlyData(content))

    def _receive_plaintext(
        self, record: Record, number: RecordNumber, payloads: list[bytes], now: float
    ) -> None:
        """A ChangeCipherSpec or plaintext ACK proves nothing, and the timers do without them."""
        if self.connected:
            return
        if record.content_type == records.HANDSHAKE:
            self._receive_handshake(record.body, number, True, payloads, now)
        elif record.content_type == records.ALERT and len(record.body) == 2:
            # It may be forged, so it counts only if the handshake then stalls.
            reason = self._alert_reason(*record.body)
            if (
                reason
                and self._exchange.flight
                and not (self.authenticated or self._plaintext_alert)
            ):
                self._plaintext_alert = now + PLAINTEXT_ALERT_GRACE * self._timeout(), reason

    def _receive_handshake(
        self, content: bytes, number: RecordNumber, fresh: bool, payloads: list[bytes], now: float
    ) -> None:
        exchange, epochs = self._exchange, self._epochs
        read_epoch, received = epochs.read_epoch, exchange.received
        self.accepted += exchange.receive(content, number, fresh, now)
        if exchange.received == received or self.connected:
            return
        self._plaintext_alert = None
        if self.is_client and epochs.early is None:
            self.early_writable = False
        if exchange.verified:
            self.connected = True
            if epochs.early:
                self._early_expiry = now + EARLY_DATA_GRACE * self._timeout()
            self._events.append(Connected())
        elif epochs.writer.epoch == APPLICATION_EPOCH and not self.early_writable:
            self.early_writable = True
            self._events.append(EarlyWritable())
        if self.connected or epochs.read_epoch != read_epoch:
            for record in epochs.release():
                self._receive_record(record, payloads, now)

    def _receive_control(self, content_type: int, content: bytes, epoch: int, now: float) -> None:
        self.accepted += 1
        if content_type == records.ACK and epoch >= HANDSHAKE_EPOCH:
            self._exchange.receive_ack(records.decode_ack(content), epoch, now)
        elif content_type != records.ALERT:
            problem = f"the peer sent a record of type {content_type} in epoch {epoch}"
            raise Abort(Alert.UNEXPECTED_MESSAGE, problem)
        elif len(content) != 2:
            raise DecodeError("an alert is not two bytes")
        elif reason := self._alert_reason(*content):
            self._close(reason, None if reason.error else Alert.CLOSE_NOTIFY)

    def _alert_reason(self, level: int, description: int) -> Reason | None:
        """None for a warning. DTLS 1.3 has only one, whatever the level says (RFC 8446 §6)."""
        if description == Alert.CLOSE_NOTIFY:
            return Reason("peer-closed", "the peer closed the connection", error=False, remote=True)
        if description == Alert.USER_CANCELED or (level == WARNING and self.version != "1.3"):
            return None
        message = f"the peer gave up with {alert_name(description)}"
        return Reason("dtls-alert", message, remote=True)

    def _timeout(self) -> float:
        return max(self._rtt.timeout, self._config.min_retransmit)

    def _give_up_time(self) -> float:
        if self.connected:
            return self._exchange.flight.expiry if self._exchange.flight else math.inf
        alert = self._plaintext_alert
        return min(self._expiry, alert[0]) if alert else self._expiry

    def _timeout_reason(self) -> Reason:
        exchange = self._exchange
        message = f"no {exchange.awaited} from the peer within {self._config.timeout:g} s"
        if exchange.dropped:
            message += f" ({exchange.dropped})"
        return Reason("dtls-timeout", message)

    def _close(self, reason: Reason, alert: Alert | None) -> None:
        if alert is not None:
            level = WARNING if alert is Alert.CLOSE_NOTIFY else FATAL
            record = self._epochs.writer.seal(records.ALERT, bytes([level, alert]))
            self._closing += (Transmission("alert", (record,)),)
        self.reason = reason
        self.connected = self.early_writable = False
        self._exchange.stop()
        self._epochs.clear()
        self._negotiated.exporter = None
        self._events.append(Closed(reason))


def _check_mtu(mtu: int) -> None:
    if mtu < MIN_MTU:
        raise ValueError(f"mtu must be at least {MIN_MTU} bytes")
