"""The draft's test vectors: the code gives them, and so do the draft's own formulas."""

import base64
import hmac
import re
import struct
from types import SimpleNamespace

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from instant_connect.tickets.admission import Admission
from instant_connect.tickets.keys import Keys, TicketKey
from instant_connect.tickets.route import Route
from instant_connect.tickets.ticket import Issuer
from tests.instant.samples import KEYS, issue
from tests.needs import ROOT
from warp.stun import Message


def read_vectors():
    draft = (ROOT / "drafts" / "draft-instant-connect.md").read_text()
    blocks = "".join(re.findall(r"```vectors\n(.*?)```", draft, re.DOTALL))
    for line in re.sub(r"\n +", "", blocks).splitlines():
        name, value = (part.strip() for part in line.split("=", 1))
        if name.endswith("#"):
            yield name[:-1], int(value)
        else:
            yield name, value[1:-1] if value[0] == '"' else bytes.fromhex(value)


V = SimpleNamespace(**dict(read_vectors()))
DERIVED = (V.password, V.sctp_tag, V.sctp_tsn, V.cname, V.call_id, V.first_ssrc)


def issuer():
    key = TicketKey(int.from_bytes(V.key_id), V.secret, KEYS.current.certificate, 0)
    route = Route(V.cluster, V.transceiver)
    ring = Keys((key,), (V.route_key,))
    return Issuer(ring, route=route, entropy=lambda size: V.ticket_id.ljust(size)[:size])


def test_the_issuer_gives_the_vectors():
    ticket = issue(issuer(), now=V.expires - 600, channel_id=0, context=V.context.encode())
    ours = ticket.identity
    assert (ticket.terms.encode(), ours.ice.ufrag) == (V.terms, V.ticket)
    call_id = bytes.fromhex(ticket.call_id)
    derived = (ours.ice.password, ours.sctp_tag, ours.sctp_tsn, ours.cname, call_id, ours.ssrcs[0])
    assert derived == DERIVED


def test_the_check_is_admitted_until_the_ticket_expires():
    check = Message.decode(V.check)
    assert Admission(issuer()).admit(check, V.expires - 1).terms.context == V.context.encode()
    assert Admission(issuer()).admit(check, V.expires) is None


def test_the_drafts_formulas_give_the_vectors():
    def text(data):
        return base64.b64encode(data).decode().rstrip("=")

    def expand(info, size):
        blocks = [b""]
        for number in (1, 2, 3):
            blocks.append(hmac.digest(V.secret, blocks[-1] + info + bytes([number]), "sha256"))
        return b"".join(blocks)[:size]

    header, route = b"\x01" + V.key_id + V.ticket_id, struct.pack("!BH", V.cluster, V.transceiver)
    key = expand(b"instant 1 key" + V.ticket_id, 32)
    bound = header + route + bytes([len(V.audience)]) + (V.audience + V.client_ufrag).encode()
    body = text(header + AESGCM(key).encrypt(bytes(12), V.terms, bound))
    fields = b"\x01" + route
    mac = hmac.digest(V.route_key, b"warp route hint" + fields + body.encode(), "sha256")
    assert (key, text(fields + mac[:8]) + body) == (V.key, V.ticket)

    material = expand(b"instant 1 identity" + V.ticket_id, 82)
    password, tag, tsn, cname, call_id, ssrc = struct.unpack_from("!18sII12s12sI", material)
    assert (text(password), tag, tsn, text(cname), call_id, ssrc) == DERIVED
