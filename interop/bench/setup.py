"""CPU time to set up a call, pass a message each way and close it, both ends together.

Ours makes SRTP sessions only for a call with media, and aiortc always; a detail gives ours with
them. Others give our lite server as it is deployed, and the floor: the same sockets, datagrams
and cryptography in a flat asyncio loop.
"""

import asyncio
import socket
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec, mlkem, x25519

from interop.bench import Result
from interop.bench._flat_call import ECDSA, derive_keys, protect
from interop.bench._stacks import (
    LOOPBACK,
    SHARED,
    Edit,
    Stack,
    aiortc_name,
    all_stacks,
    ours,
    run_confined,
    shared_server,
)

_CALLS_PER_ROUND = 15
_STUN, _DTLS = b"\x00", b"\x2f"
_TURNS = (
    (_STUN * 1100, _STUN * 600),
    (_STUN * 100, _STUN * 1000, _DTLS * 800),
    (_DTLS * 450, _DTLS * 60),
    (_DTLS * 40, _DTLS * 50),
    (_STUN * 100, _STUN * 70),
    (_DTLS * 60,),
    (_DTLS * 50,),
    (_DTLS * 25,),
    (_DTLS * 25,),
)
"""Fifteen datagrams of about the sizes in our call. The two sides send these runs in turn."""


def run(quick: bool) -> Result:
    with all_stacks() as stacks:
        times = run_confined(_measure(stacks, rounds=8 if quick else 40))
    own, baseline = times.pop("ours"), times.pop(aiortc_name())
    return Result("ms CPU", own, baseline, aiortc_name(), False, times)


def ours_alone() -> float:
    return statistics.median(run_confined(_round(ours)) for _ in range(9))


async def _measure(stacks: dict[str, Stack], rounds: int) -> dict[str, float]:
    """The stacks take turns, so that a busy machine slows both alike."""
    async with shared_server() as shared:
        stacks = {**stacks, "ours, with SRTP sessions": partial(ours, srtp=True), SHARED: shared}
        stacks["a flat loop"] = _flat
        samples: dict[str, list[float]] = {name: [] for name in stacks}
        for _ in range(1 + rounds):
            for name, stack in stacks.items():
                samples[name].append(await _round(stack))
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


async def _round(stack: Stack) -> float:
    start = time.process_time()
    for _ in range(_CALLS_PER_ROUND):
        async with stack(str):
            pass
    return (time.process_time() - start) * 1000 / _CALLS_PER_ROUND


def _asymmetric_work() -> None:
    """What no stack can avoid: two certificates, their proofs, and the hybrid key exchange."""
    for _ in range(2):
        key = ec.generate_private_key(ec.SECP256R1())
        key.sign(b"certificate", ECDSA)
        key.public_key().verify(key.sign(b"transcript", ECDSA), b"transcript", ECDSA)
    a, b = x25519.X25519PrivateKey.generate(), x25519.X25519PrivateKey.generate()
    a.exchange(b.public_key())
    b.exchange(a.public_key())
    kem = mlkem.MLKEM768PrivateKey.generate()
    kem.decapsulate(kem.public_key().encapsulate()[1])


@asynccontextmanager
async def _flat(_: Edit) -> AsyncIterator[Any]:
    loop, arrived = asyncio.get_running_loop(), asyncio.Queue[bytes]()
    with ExitStack() as held:
        ends = [held.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(2)]
        for end in ends:
            end.bind((LOOPBACK, 0))
            loop.add_reader(end, lambda s: arrived.put_nowait(protect(s.recv(2048))), end)
            held.callback(loop.remove_reader, end)
            derive_keys()
        _asymmetric_work()
        addresses = [end.getsockname() for end in ends]
        for turn, payloads in enumerate(_TURNS):
            for payload in payloads:
                ends[turn % 2].sendto(protect(payload), addresses[1 - turn % 2])
            for _payload in payloads:
                await arrived.get()
        yield
