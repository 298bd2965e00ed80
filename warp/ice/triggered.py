"""A full agent for a server that would be lite, where being lite costs the peer a round trip.

aioice, the agent under aiortc, starts DTLS only on a nominated pair. It nominates a full peer in
its first check, but a lite one only in a second. So such an offer is answered by a full agent that
forms no pairs from candidates: like a lite one, it sends only to where a check came from, and its
own checks are the triggered ones (RFC 8445 §7.3.1.4).
"""

import re

from warp.ice.full import FullAgent
from warp.parameters import Candidate, TransportParameters
from warp.reason import Reason

_AIOICE_FOUNDATION = re.compile("[0-9a-f]{32}")
"""An MD5 digest. Other agents have short numbers."""


def nominates_lite_late(offer: TransportParameters) -> bool:
    if offer.lite or offer.sped or not offer.candidates:
        return False
    return all(_AIOICE_FOUNDATION.fullmatch(each.foundation) for each in offer.candidates)


class TriggeredAgent(FullAgent):
    def add_remote_candidate(self, candidate: Candidate, now: float) -> None:
        """Whoever offers could name any address."""

    def _explain_silence(self) -> Reason:
        if self.pairs:
            return super()._explain_silence()
        seconds = self._config.connect_timeout
        return Reason("ice-no-response", f"no check arrived from the peer in {seconds:g} s")
