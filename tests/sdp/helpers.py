"""Sample descriptions, and one side of a negotiation without a transport."""

import random
import re
from pathlib import Path

from warp import sdp
from warp.negotiation import Negotiator
from warp.parameters import SPED_OPTIONS, Candidate, Fingerprint, Identity, TransportParameters

SAMPLES = Path(__file__).parent / "samples"


def sample(name):
    return (SAMPLES / f"{name}.sdp").read_bytes().decode()


def without(text, attribute):
    return re.sub(rf"a={attribute}\b.*\n", "", text)


def with_value(text, attribute, value):
    return re.sub(rf"a={attribute}:[^\r]*", lambda _: f"a={attribute}:{value}", text)


def line_of(text, start):
    return next(n for n, line in enumerate(text.split("\n"), 1) if line.startswith(start))


class Side:
    """Speaks SDP text, so that every test also goes through the writer and the parser."""

    def __init__(self, seed=0, *, lite=False, sped=True, snap=True, host="127.0.0.1", **options):
        entropy = random.Random(seed).randbytes
        identity = Identity.generate(entropy)
        tag, tsn = identity.sctp_tag, identity.sctp_tsn
        self.init = bytes.fromhex(f"01000014 {tag:08x} 00100000 ffffffff {tsn:08x}")
        self.local = TransportParameters(
            identity.ice,
            (Fingerprint("sha-256", entropy(32)),),
            lite=lite,
            options=("trickle", *(SPED_OPTIONS if sped else ())),
            candidates=(Candidate("1", 2130706431, host, 40000 + seed),) if host else (),
        )
        self.negotiator = Negotiator(
            identity, sctp_init=self.init if snap else None, entropy=entropy, **options
        )

    def __getattr__(self, name):
        return getattr(self.negotiator, name)

    def offer(self):
        return sdp.write(self.negotiator.offer(self.local))

    def answer(self, offer):
        return sdp.write(self.negotiator.answer(sdp.parse(offer), self.local))

    def accept(self, answer):
        self.negotiator.accept(sdp.parse(answer))

    @property
    def mids(self):
        return [media.mid for media in self.agreement.media]


def exchange(offerer, answerer):
    offer = offerer.offer()
    answer = answerer.answer(offer)
    offerer.accept(answer)
    return offer, answer
