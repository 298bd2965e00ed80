"""Offer and answer (RFC 3264, RFC 8829) for one call, whose sections all share one transport.

Each description is built afresh from two values: the `Capabilities` of this side, which never
change, and a `State`, which keeps what the application wants apart from what was last agreed.
`make_offer`, `make_answer` and `take_answer` change neither, so an exchange that fails leaves no
trace. `Negotiator` holds the state from one to the next.
"""

from warp.negotiation.agreement import Agreement, DataAgreement, MediaAgreement, NegotiationError
from warp.negotiation.codecs import DEFAULT_CODECS
from warp.negotiation.negotiator import Negotiator

__all__ = [
    "DEFAULT_CODECS",
    "Agreement",
    "DataAgreement",
    "MediaAgreement",
    "NegotiationError",
    "Negotiator",
]
