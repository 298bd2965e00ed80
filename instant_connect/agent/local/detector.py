"""Voice activity: libwebrtc's detector, behind a gate that follows the room's noise."""

import webrtcvad

from instant_connect.agent.model import RATE
from warp.audio import level

_QUIETEST = -50.0
_MARGIN = 10.0
_RISE = 0.1
"""In dB: the least level of a voice, how far above the noise it is, and how far in one frame the
estimate of the noise may rise."""


class Detector:
    def __init__(self) -> None:
        self._vad = webrtcvad.Vad(2)
        self._noise = _QUIETEST - _MARGIN

    def __call__(self, frame: bytes) -> bool:
        loudness = max(level(frame), _QUIETEST - _MARGIN)
        self._noise = min(self._noise + _RISE, loudness)
        return bool(self._vad.is_speech(frame, RATE)) and loudness > self._noise + _MARGIN
