"""Which RTP header extensions a section uses, and under which ids (RFC 8285 §7)."""

from collections.abc import Iterable, Sequence

from warp.parameters import Codec
from warp.rtp.extensions import AUDIO_LEVEL, MID, ONE_BYTE_IDS, TRANSPORT_SEQUENCE

Extensions = tuple[tuple[int, str], ...]

USUAL_IDS = {AUDIO_LEVEL: 1, TRANSPORT_SEQUENCE: 3, MID: 4}
"""libwebrtc's."""


def _wanted(kind: str, codecs: Sequence[Codec]) -> list[str]:
    """Transport-wide numbers are of use only with their feedback."""
    uris = [AUDIO_LEVEL] if kind == "audio" else []
    if any("transport-cc" in codec.feedback for codec in codecs):
        uris.append(TRANSPORT_SEQUENCE)
    return [*uris, MID]


def answer(kind: str, codecs: Sequence[Codec], offered: Extensions) -> Extensions:
    ids = {uri: id for id, uri in offered if id in ONE_BYTE_IDS}
    return tuple([(ids[uri], uri) for uri in _wanted(kind, codecs) if uri in ids])


def offer(kind: str, codecs: Sequence[Codec], in_use: Iterable[tuple[int, str]]) -> Extensions:
    """In a bundle an id means one thing in all sections (RFC 9143 §9.1)."""
    taken = dict(in_use)
    ids = {uri: id for id, uri in taken.items()}
    for uri in (wanted := _wanted(kind, codecs)):
        free = (id for id in (USUAL_IDS[uri], *ONE_BYTE_IDS) if id not in taken)
        if uri not in ids and (id := next(free, None)):
            ids[uri], taken[id] = id, uri
    return tuple([(ids[uri], uri) for uri in wanted if uri in ids])
