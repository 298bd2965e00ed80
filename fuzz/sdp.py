"""SDP as pasted, candidates, and what is done with a description: answering, rewriting, linting."""

import contextlib
import io
import json

from warp import sdp
from warp.lint import lint
from warp.lint.render import render
from warp.negotiation import NegotiationError, Negotiator
from warp.parameters import (
    SPED_OPTIONS,
    Candidate,
    Description,
    Fingerprint,
    Identity,
    TransportParameters,
)

_IDENTITY = Identity.generate(bytes)
_INIT = bytes.fromhex("01000014 00000007 00100000 ffffffff 00000001")
_LOCAL = TransportParameters(
    _IDENTITY.ice,
    (Fingerprint("sha-256", bytes(32)),),
    options=SPED_OPTIONS,
    candidates=(Candidate("1", 1, "2001:db8::1", 9, "srflx", ("192.0.2.1", 9)),),
)


def _offerer() -> tuple[Negotiator, str]:
    negotiator = Negotiator(_IDENTITY, sctp_init=_INIT, entropy=bytes)
    negotiator.add_media("audio")
    negotiator.add_data()
    negotiator.add_media("video")
    return negotiator, sdp.write(negotiator.offer(_LOCAL))


_OFFER = _offerer()[1]


def run(data: bytes) -> None:
    text = sdp.read_text(io.BytesIO(data))
    with contextlib.suppress(sdp.SdpError):
        sdp.parse_candidate(text)
    with contextlib.suppress(sdp.SdpError):
        for report in lint(text), lint(_OFFER, text):
            render(report, {"offer": "offer", "answer": "answer"})
    try:
        description = sdp.parse(text)
    except sdp.SdpError:
        return
    _negotiate(description)


def _negotiate(description: Description) -> None:
    """As an offer, as an answer, and as a later offer. All that we write must parse."""
    fresh, offerer = Negotiator(_IDENTITY, sctp_init=_INIT, entropy=bytes), _offerer()[0]
    with contextlib.suppress(NegotiationError):
        offerer.accept(description)
    later = Negotiator(_IDENTITY, entropy=bytes)
    later.answer(sdp.parse(_OFFER), _LOCAL)
    for negotiator in fresh, offerer, later:
        with contextlib.suppress(NegotiationError):
            sdp.parse(sdp.write(negotiator.answer(description, _LOCAL)))
        sdp.parse(sdp.write(negotiator.offer(_LOCAL)))


def seeds() -> list[bytes]:
    answer = _OFFER.replace("actpass", "active").replace("ufrag:A", "ufrag:B")
    legacy = _OFFER.replace("UDP/DTLS/SCTP webrtc-datachannel", "DTLS/SCTP 5000")
    rejected = (
        _OFFER.replace("m=video 9", "m=video 0") + "a=bundle-only\r\na=ssrc-group:FID 1 2\r\n"
    )
    wrapped = json.dumps({"type": "offer", "sdp": _OFFER})
    texts = (
        _OFFER,
        answer,
        legacy,
        rejected,
        wrapped,
        repr(answer),
        "candidate:1 1 udp 1 ::1 9 typ host",
    )
    return [text.encode() for text in texts]
