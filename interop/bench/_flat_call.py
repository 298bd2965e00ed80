"""The floor of a call's set-up: its system calls and cryptography, with no protocol around them.

`python -m interop.bench._flat_call --host IP` is a server that does a ticket call's share of that.
Each datagram tells it what to do, and it reads HTTP without parsing it. Its keys are no secret.
"""

import asyncio
import hmac
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from yarl import URL

from warp.wire import Address, Datagram

ECDSA = ec.ECDSA(hashes.SHA256())

_KEY, _NONCE = bytes(32), bytes(12)
_CIPHER = AESGCM(_KEY)
_SIGNER = ec.generate_private_key(ec.SECP256R1())
_SIGNATURE = _SIGNER.sign(b"transcript", ECDSA)
_PEER_SHARE = x25519.X25519PrivateKey.generate().public_key()
_DERIVATIONS = 23
"""Extractions and expansions in one side's DTLS 1.3 key schedule."""
_PLAIN, _HELLO, _FINISHED = range(3)
_BODY = bytes(1500)


def derive_keys() -> None:
    for _ in range(_DERIVATIONS):
        HKDFExpand(hashes.SHA256(), 32, b"label").derive(_KEY)


def protect(payload: bytes) -> bytes:
    """Apply what a datagram that starts like this one costs: STUN's HMAC, or else AES-GCM."""
    if payload[0] < 4:
        hmac.digest(_KEY, payload, "sha1")
    else:
        _CIPHER.encrypt(_NONCE, payload, None)
    return payload


class _Http(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._transport.write(protect(b"\xff" + _BODY))  # A ticket is sealed or opened.


def _read(udp: socket.socket) -> None:
    """After a datagram's first byte come its step, and the count of its replies. Each of those has
    a delay in milliseconds, a size in units of 8 bytes, and a first byte."""
    data, remote = udp.recvfrom(2048)
    protect(data)
    if data[1] == _HELLO:
        x25519.X25519PrivateKey.generate().exchange(_PEER_SHARE)
        _SIGNER.sign(b"transcript", ECDSA)
        derive_keys()
    elif data[1] == _FINISHED:
        _SIGNER.public_key().verify(_SIGNATURE, b"transcript", ECDSA)
    for at in range(3, 3 + 3 * data[2], 3):
        delay, size, first = data[at : at + 3]
        if delay:
            asyncio.get_running_loop().call_later(delay / 1000, _reply, udp, remote, size, first)
        else:
            _reply(udp, remote, size, first)


def _reply(udp: socket.socket, remote: Address, size: int, first: int) -> None:
    udp.sendto(protect(bytes([first]) * 8 * size), remote)


async def _serve(host: str) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(_Http, host, 0)
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(address := server.sockets[0].getsockname())
        loop.add_reader(udp, _read, udp)
        print(f"Serving http://{host}:{address[1]}/ ", flush=True)
        await server.serve_forever()


async def replay(url: str, recorded: Sequence[Datagram], rtt: float) -> None:
    """Make the flat server see and send what a real one did, with the same four requests.

    `recorded` has a ticket call's datagrams, timed as they left their senders.
    """
    server, loop = (URL(url).host or "", URL(url).port or 0), asyncio.get_running_loop()
    reader, writer = await asyncio.open_connection(*server)

    async def request() -> None:
        writer.write(_BODY[:1200])
        await reader.readexactly(1 + len(_BODY))

    await request()
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        for time, payload in _script(recorded, rtt):
            last = loop.call_later(time, udp.sendto, payload, server)
        await request()
        await request()
        await asyncio.sleep(last.when() - loop.time())
        await request()
    writer.close()
    with suppress(ConnectionError):
        await writer.wait_closed()


def _script(recorded: Sequence[Datagram], rtt: float) -> list[tuple[float, bytes]]:
    """The client's datagrams. Each asks for those that the server sent until the next arrived."""
    client, start = recorded[0].source, recorded[0].time
    sent = [datagram for datagram in recorded if datagram.source == client]
    finished = next(datagram for datagram in sent if datagram.payload[0] > 3)
    script = []
    for datagram, following in zip(sent, [*sent[1:], None], strict=True):
        arrival = datagram.time + rtt / 2
        end = following.time + rtt / 2 if following else float("inf")
        replies = [
            each for each in recorded if each.source != client and arrival <= each.time < end
        ]
        step = _HELLO if datagram is sent[0] else _FINISHED if datagram is finished else _PLAIN
        orders = bytes([datagram.payload[0], step, len(replies)])
        for reply in replies:
            delay = int(1000 * (reply.time - arrival))
            # A reply within 5 ms was made at once, and took that long to compute.
            orders += bytes([delay * (delay > 5), len(reply.payload) // 8, reply.payload[0]])
        script.append((datagram.time - start, orders.ljust(len(datagram.payload), b"\0")))
    return script


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[-1]))
