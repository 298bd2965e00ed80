"""Real browsers' offers, and the checks that their senders would make."""

import os
from pathlib import Path

from instant_connect.tickets.keys import Keys
from warp import sdp
from warp.ice import make_candidate
from warp.stun import Attribute, Class, Message

MANY = 100_000 if os.environ.get("WARP_SOAK") == "1" else 10_000
NOW = 1_800_000_000
KEYS = Keys.generate(NOW)
CANDIDATES = [make_candidate(("127.0.0.1", 9))]
OFFER_TEXTS = {path.stem: path.read_text() for path in (Path(__file__).parent / "offers").iterdir()}
OFFERS = {name: sdp.parse(text) for name, text in sorted(OFFER_TEXTS.items())}
OFFER, OFFER_TEXT = OFFERS["chromium-warp"], OFFER_TEXTS["chromium-warp"]
CLIENT_UFRAG = OFFER.transport.ice.ufrag


def issue(issuer, offer=OFFER, now=NOW, **options):
    return issuer.issue(offer, now, candidates=CANDIDATES, **options)[1]


def packet(ufrag, password, client_ufrag=CLIENT_UFRAG, transaction=bytes(12)):
    attributes = {Attribute.USERNAME: f"{ufrag}:{client_ufrag}".encode()}
    return Message(Class.REQUEST, transaction, attributes).encode(password.encode())


def check(ice, client_ufrag=CLIENT_UFRAG):
    return Message.decode(packet(ice.ufrag, ice.password, client_ufrag))


def claim(ice, client_ufrag=CLIENT_UFRAG):
    return f"{ice.ufrag}:{client_ufrag}:{ice.password}"
