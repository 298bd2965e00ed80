"""Offer and answer, and the agreement that comes of them."""

from warp.negotiation.negotiator import (
    DEFAULT_CODECS,
    Agreement,
    DataAgreement,
    MediaAgreement,
    NegotiationError,
    Negotiator,
)

__all__ = [
    "DEFAULT_CODECS",
    "Agreement",
    "DataAgreement",
    "MediaAgreement",
    "NegotiationError",
    "Negotiator",
]
