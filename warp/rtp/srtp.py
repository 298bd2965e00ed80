"""SRTP and SRTCP (RFC 3711, RFC 7714) under keys from DTLS (RFC 5764), through libsrtp."""

from collections.abc import Callable

from pylibsrtp import Error, Policy, Session

MAX_PACKET_SIZE = 1356
"""The largest RTP packet that pylibsrtp protects: its buffer, less its room for a trailer."""
MAX_SOURCES = 1024
"""Inbound SSRCs. libsrtp keeps state for each that authenticates, and to drop any would let its
packets be replayed."""
REPLAY_WINDOW = 1024
"""Packets. libsrtp's default of 128 is less than one large video frame."""

_PROFILES = {
    0x0001: Policy.SRTP_PROFILE_AES128_CM_SHA1_80,
    0x0002: Policy.SRTP_PROFILE_AES128_CM_SHA1_32,
    0x0007: Policy.SRTP_PROFILE_AEAD_AES_128_GCM,
    0x0008: Policy.SRTP_PROFILE_AEAD_AES_256_GCM,
}


class Srtp:
    """Both directions of one call. `profile` is IANA's number; a key is followed by its salt."""

    __slots__ = ("_inbound", "_outbound", "_sources")

    def __init__(self, profile: int, local: bytes, remote: bytes) -> None:
        if profile not in _PROFILES:
            raise ValueError(f"SRTP profile {profile:#06x} is not supported")
        self._outbound = _session(profile, local, Policy.SSRC_ANY_OUTBOUND)
        self._inbound = _session(profile, remote, Policy.SSRC_ANY_INBOUND)
        self._sources: set[bytes] = set()

    def protect_rtp(self, packet: bytes) -> bytes:
        """Raises `ValueError` for a repeated sequence number, which would reuse a nonce."""
        try:
            return self._outbound.protect(packet)
        except Error as error:
            raise ValueError(f"the RTP packet cannot be protected: {error}") from None

    def protect_rtcp(self, packet: bytes) -> bytes:
        try:
            return self._outbound.protect_rtcp(packet)
        except Error as error:
            raise ValueError(f"the RTCP packet cannot be protected: {error}") from None

    def unprotect_rtp(self, data: bytes) -> bytes | None:
        """None for a packet that is forged, replayed or from one source too many."""
        return self._unprotect(self._inbound.unprotect, data, data[8:12])

    def unprotect_rtcp(self, data: bytes) -> bytes | None:
        return self._unprotect(self._inbound.unprotect_rtcp, data, data[4:8])

    def _unprotect(self, open: Callable[[bytes], bytes], data: bytes, ssrc: bytes) -> bytes | None:
        sources = self._sources
        if len(sources) >= MAX_SOURCES and ssrc not in sources:
            return None
        try:
            packet = open(data)
        except (Error, ValueError):
            return None
        sources.add(ssrc)
        return packet


def _session(profile: int, key: bytes, direction: int) -> Session:
    policy = Policy(key=key, ssrc_type=direction, srtp_profile=_PROFILES[profile])
    policy.window_size = REPLAY_WINDOW
    return Session(policy)
