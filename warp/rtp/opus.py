"""What an Opus packet shows without being decoded (RFC 6716 §3)."""

from itertools import pairwise

from warp.wire import DecodeError

_SILK, _HYBRID, _CELT = (480, 960, 1920, 2880), (480, 960), (120, 240, 480, 960)
_FRAME_SAMPLES = _SILK * 3 + _HYBRID * 2 + _CELT * 4
_LONGEST = 5760
_CELT_SILENCE = b"\xff\xfe"

USE_AUDIO = "send takes encoded frames; to play PCM, use warp.audio.Audio(track).play(pcm)"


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


def check_frame(payload: bytes) -> None:
    """Raises `ValueError` for PCM that is given as Opus, which the peer would hear as noise.

    Nearly any bytes are a valid packet, so it goes by their look: neighbouring samples of sound
    are close, and a range coder's output is as good as random. At a constant bit rate silence is
    filled up with zeros, and says so in its first bytes.
    """
    if not isinstance(payload, bytes | bytearray | memoryview):
        raise ValueError(f"a {type(payload).__name__} is no Opus packet: {USE_AUDIO}")
    if len(payload) < 320 or len(payload) % 2 or payload[1:3] == _CELT_SILENCE:
        return
    padded = payload[0] & 3 == 3 and 0x41 <= payload[1] & 0x7F <= 0x46
    samples = memoryview(payload)[:128].cast("B").cast("h")
    if not padded and all(abs(a - b) < 12_000 for a, b in pairwise(samples)):
        raise ValueError(f"these {len(payload)} bytes look like PCM: {USE_AUDIO}")
