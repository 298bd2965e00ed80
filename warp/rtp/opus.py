"""The length of an Opus packet, from its first bytes (RFC 6716 §3.1)."""

from warp.wire import DecodeError

_SILK, _HYBRID, _CELT = (480, 960, 1920, 2880), (480, 960), (120, 240, 480, 960)
_FRAME_SAMPLES = _SILK * 3 + _HYBRID * 2 + _CELT * 4
_LONGEST = 5760


def opus_samples(payload: bytes) -> int:
    """Samples at 48 kHz, which is RTP's clock for Opus at any bandwidth (RFC 7587 §4.1)."""
    if not payload:
        raise DecodeError("an Opus packet cannot be empty")
    code = payload[0] & 3
    if code < 3:
        return _FRAME_SAMPLES[payload[0] >> 3] * (2 if code else 1)
    samples = _FRAME_SAMPLES[payload[0] >> 3] * (payload[1] & 0x3F if len(payload) > 1 else 0)
    if not 0 < samples <= _LONGEST:
        raise DecodeError("an Opus packet holds from 2.5 to 120 ms")
    return samples
