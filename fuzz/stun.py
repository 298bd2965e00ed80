"""STUN messages, and what SPED and an ICE agent make of them once they are authentic."""

from warp.ice import FullAgent, IceConfig, LiteAgent
from warp.parameters import IceCredentials
from warp.sped import ACK, DATA, Sped
from warp.stun import Attribute, Class, Message
from warp.wire import DecodeError

OURS = IceCredentials("ours", "p" * 22)
THEIRS = IceCredentials("theirs", "q" * 22)


def run(data: bytes) -> None:
    try:
        message = Message.decode(data)
    except DecodeError:
        return
    _ = message.ufrags, message.error_code, message.address(), message.verify(b"key")
    if message.size > 0xFFFF:
        return
    signed = Message.decode(message.encode(OURS.password.encode()))
    assert signed == message
    Sped().incoming(signed.attributes)
    for kind in LiteAgent, FullAgent:
        agent = kind(OURS, IceConfig())
        agent.start(THEIRS, controlling=False, now=0)
        agent.receive(signed, signed.size, ("192.0.2.1", 1), ("192.0.2.2", 2), 0)
        while agent.poll_transmit(0):
            pass


def seeds() -> list[bytes]:
    attributes = {
        Attribute.USERNAME: b"ours:theirs",
        Attribute.PRIORITY: bytes(4),
        Attribute.ICE_CONTROLLING: bytes(8),
        Attribute.USE_CANDIDATE: b"",
        ACK: bytes(8),
        DATA: b"\x16\xfe\xfd" + bytes(20),
    }
    response = Message(Class.SUCCESS, bytes(12))
    response.set_address(("2001:db8::1", 9))
    messages = Message(Class.REQUEST, bytes(12), attributes), response
    # Without FINGERPRINT, which a mutation would never get right.
    return [_unsealed(message.encode(key)) for message in messages for key in (None, b"key")]


def _unsealed(data: bytes) -> bytes:
    return data[:2] + (len(data) - 28).to_bytes(2) + data[4:-8]
