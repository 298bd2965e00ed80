"""Reads what is particular to one `m=` section: its codecs and streams, or its SCTP association."""

import base64
from collections.abc import Iterator

from warp.parameters import Codec, DataSection, Direction, MediaSection, Sharing
from warp.sctp import parse_init
from warp.sdp.document import Block
from warp.sdp.error import SdpError, number, quote
from warp.wire import DecodeError

MAX_SSRCS = 32
"""In one section. Three simulcast layers with retransmission and FEC need nine."""
MAX_FEEDBACK = 32
"""`a=rtcp-fb` lines that count for one codec."""

LEGACY_SCTP = "DTLS/SCTP"
DATA_CHANNEL = "webrtc-datachannel"

_DIRECTIONS: tuple[Direction, ...] = ("sendrecv", "sendonly", "recvonly", "inactive")
_STATIC_CODECS = {0: "PCMU/8000", 8: "PCMA/8000", 9: "G722/8000", 13: "CN/8000", 18: "G729/8000"}
"""Payload types that need no `a=rtpmap` (RFC 3551 §6)."""


def read_section(block: Block, session: Block, sharing: Sharing) -> MediaSection | DataSection:
    if is_data(block):
        return _read_data(block, sharing)
    codecs = _read_codecs(block) if "RTP/" in block.protocol else ()
    ssrcs, described = _read_sources(block)
    msid = block.first("msid")
    return MediaSection(
        mid=block.mid,
        kind=block.kind,
        codecs=codecs,
        direction=_direction(block) or _direction(session) or "sendrecv",
        ssrcs=ssrcs,
        cname=described.get("cname"),
        rejected=block.rejected,
        msid=msid[1] if msid else described.get("msid"),
        protocol=block.protocol,
        formats="" if codecs else " ".join(block.formats),
        sharing=sharing,
        # A bundle-only section takes this from the first of its group (RFC 9143 §9.3).
        rtcp_mux="rtcp-mux" in block.attributes or block.port == 0,
    )


def is_data(block: Block) -> bool:
    if block.kind != "application" or not block.protocol.endswith(LEGACY_SCTP):
        return False
    return block.formats[0].lower() == DATA_CHANNEL or _is_legacy(block)


def _is_legacy(block: Block) -> bool:
    return block.protocol == LEGACY_SCTP and block.formats[0].isdigit()


def _direction(block: Block) -> Direction | None:
    for direction in _DIRECTIONS:
        if direction in block.attributes:
            return direction
    return None


def _by_format(block: Block, name: str) -> Iterator[tuple[int, str, str]]:
    """Each such line's number, payload type and text, which an answer may repeat."""
    for at, value in block.every(name):
        if not value.isprintable():
            raise SdpError(f"a={name} has a control character: {quote(value)}", at)
        key, _, text = value.partition(" ")
        yield at, key, text.lstrip()


def _read_codecs(block: Block) -> tuple[Codec, ...]:
    maps = {key: (at, text) for at, key, text in _by_format(block, "rtpmap")}
    parameters = {key: text for _, key, text in _by_format(block, "fmtp")}
    feedback: dict[str, list[str]] = {}
    for _, key, text in _by_format(block, "rtcp-fb"):
        if len(kinds := feedback.setdefault(key, [])) < MAX_FEEDBACK:
            kinds.append(text)
    for_all = feedback.get("*", [])

    codecs: dict[int, Codec] = {}
    for key in dict.fromkeys(block.formats):
        payload_type = number(key, "a payload type", 127, block.line)
        if key not in maps and payload_type not in _STATIC_CODECS:
            continue
        at, encoding = maps.get(key) or (block.line, _STATIC_CODECS[payload_type])
        name, *numbers = encoding.split("/")
        if not name or not 1 <= len(numbers) <= 2:
            raise SdpError(f"expected 'NAME/RATE' in a=rtpmap, not {quote(encoding)}", at)
        codecs[payload_type] = Codec(
            payload_type,
            name,
            number(numbers[0], "a clock rate", 0xFFFFFFFF, at),
            number(numbers[1], "the channel count", 255, at) if len(numbers) == 2 else None,
            parameters.get(key, ""),
            (*feedback.get(key, ()), *for_all),
        )
    return tuple(codecs.values())


def _read_sources(block: Block) -> tuple[tuple[int, ...], dict[str, str]]:
    """The SSRCs that carry media rather than its repair, and their attributes (RFC 5576)."""
    ssrcs: dict[int, str] = {}
    described: dict[str, str] = {}
    for at, value in block.every("ssrc"):
        key, _, attribute = value.partition(" ")
        ssrcs[number(key, "an SSRC", 0xFFFFFFFF, at)] = key
        if len(ssrcs) > MAX_SSRCS:
            raise SdpError(f"a section has more than {MAX_SSRCS} SSRCs", at, "too-large")
        name, _, text = attribute.partition(":")
        described.setdefault(name.strip().lower(), text)
    repair = set()
    for _, value in block.every("ssrc-group"):
        if value.upper().startswith(("FID", "FEC")):
            repair.update(value.split()[2:])
    return tuple(ssrc for ssrc, key in ssrcs.items() if key not in repair), described


def _read_data(block: Block, sharing: Sharing) -> DataSection:
    legacy = _is_legacy(block)
    at, port = block.first("sctp-port") or (block.line, block.formats[0] if legacy else "5000")
    size_at, size = block.first("max-message-size") or (block.line, "65536")
    init = None if block.rejected else block.first("sctp-init")
    return DataSection(
        mid=block.mid,
        port=number(port, "the SCTP port", 0xFFFF, at),
        max_message_size=number(size, "a=max-message-size", 2**64 - 1, size_at),
        init=read_init(*init) if init else None,
        rejected=block.rejected,
        protocol=block.protocol,
        sharing=sharing,
    )


def read_init(at: int, value: str) -> bytes:
    """Both faults are errors, not a fall-back (draft-hancke-tsvwg-snap §5.3)."""
    try:
        chunk = base64.b64decode(value + "=" * (-len(value) % 4), validate=True)
    except ValueError:
        raise SdpError("a=sctp-init is not base64", at, "bad-sctp-init") from None
    try:
        parse_init(chunk)
    except DecodeError as error:
        raise SdpError(f"a=sctp-init is no SCTP INIT chunk: {error}", at, "bad-sctp-init") from None
    return chunk
