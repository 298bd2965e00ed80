"""Which codecs two sides have in common, and the payload types to offer ours under."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType

from warp.parameters import Codec

_KEY_FRAMES = ("nack pli", "ccm fir")
_H264 = "level-asymmetry-allowed=1;packetization-mode=1;profile-level-id=42e01f"

DEFAULT_CODECS: Mapping[str, Sequence[Codec]] = MappingProxyType(
    {
        "audio": (Codec(111, "opus", 48000, 2, "minptime=10;useinbandfec=1"),),
        "video": (
            Codec(96, "VP8", 90000, feedback=_KEY_FRAMES),
            Codec(108, "H264", 90000, None, _H264, _KEY_FRAMES),
        ),
    }
)

_PROFILES = {
    "h264": {"packetization-mode": "0", "profile-level-id": "4200"},
    "h265": {"profile-id": "1"},
    "vp9": {"profile-id": "0"},
    "av1": {"profile": "0"},
}
"""The `a=fmtp` parameters that make another codec of the same name, with their defaults."""
_PROFILE_DIGITS = 4
"""H.264's last two digits are the level, which may differ (RFC 6184 §8.2.2)."""
_DEPENDENT = ("rtx", "red")
"""These name other payload types in their parameters, and need streams that we do not have."""
_DYNAMIC = (*range(96, 128), *range(35, 64))
"""64 to 95 would look like RTCP (RFC 5761 §4)."""


def identify(codec: Codec) -> tuple[object, ...]:
    """A value that is equal for two codecs if one can decode what the other encodes."""
    name = codec.name.lower()
    profile = []
    if defaults := _PROFILES.get(name):
        pairs = (item.partition("=") for item in codec.parameters.lower().split(";"))
        stated = {key.strip(): value.strip() for key, _, value in pairs}
        profile = [stated.get(key, value)[:_PROFILE_DIGITS] for key, value in defaults.items()]
    return name, codec.clock_rate, codec.channels or 1, *profile


def choose(ours: Sequence[Codec], offered: Sequence[Codec]) -> tuple[Codec, ...]:
    """The codecs of an answer: in our order, under the offer's payload types (RFC 3264 §6.1)."""
    names = {codec.name.lower() for codec in ours}.difference(_DEPENDENT)
    usable = (c for c in offered[::-1] if c.name.lower() in names and not 64 <= c.payload_type < 96)
    theirs = {identify(codec): codec for codec in usable}
    chosen = []
    for codec in ours:
        if match := theirs.pop(identify(codec), None):
            # A profile and level are echoed; other parameters say what each side likes to receive.
            parameters = match.parameters if codec.name.lower() in _PROFILES else codec.parameters
            feedback = tuple(kind for kind in codec.feedback if kind in match.feedback)
            rate, channels = match.clock_rate, match.channels
            chosen.append(
                Codec(match.payload_type, match.name, rate, channels, parameters, feedback)
            )
    return tuple(chosen)


def common(offered: Sequence[Codec], answered: Sequence[Codec]) -> tuple[Codec, ...]:
    """The answer's codecs, less any that the offer did not have."""
    known = {identify(codec) for codec in offered}
    return tuple(codec for codec in answered if identify(codec) in known)


def renumber(wanted: Sequence[Codec], in_use: Iterable[Codec]) -> tuple[Codec, ...]:
    """In a bundle a payload type means one thing in all sections (RFC 9143 §9.1.1)."""
    taken = {codec.payload_type: codec for codec in in_use}
    result = []
    for codec in wanted:
        key = identify(codec)
        if same := next((other for other in taken.values() if identify(other) == key), None):
            codec = same
        elif codec.payload_type in taken:
            free = next((number for number in _DYNAMIC if number not in taken), None)
            if free is None:
                raise ValueError("the call has no payload type left for another codec")
            codec = dataclasses.replace(codec, payload_type=free)
        taken[codec.payload_type] = codec
        result.append(codec)
    return tuple(dict.fromkeys(result))
