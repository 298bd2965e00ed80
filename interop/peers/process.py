"""A peer that is a process: JSON lines on its standard input and output."""

import asyncio
import contextlib
import fcntl
import json
import os
import subprocess
import tempfile
from collections.abc import AsyncIterator, Sequence
from typing import IO

from interop.contract import VERSION, Hello, Json, Peer, PeerError, Unsupported
from interop.missing import Missing
from interop.net import Host

MAX_LINE = 16 * 2**20
MAX_LOG = 2**20
"""Bytes of standard error that are kept for each call: the last ones."""
MAX_CRASH_LOG = 64 * 2**20
"""The same for a peer that has exited, whose log is kept from its start."""
START_TIMEOUT = 120.0
REPLY_TIMEOUT = 30.0
_EXIT_TIMEOUT = 3.0


class _Process:
    hello: Hello

    def __init__(
        self, replies: asyncio.StreamReader, requests: asyncio.WriteTransport, log: IO[bytes]
    ) -> None:
        self._replies = replies
        self._requests = requests
        self._log = log
        self._taken = 0
        self._exited = False

    async def greet(self) -> None:
        hello = await self._read("its hello", START_TIMEOUT)
        if hello.get("contract") != VERSION:
            raise PeerError(f"it speaks contract {hello.get('contract')!r}, not {VERSION}")
        features = hello.get("features")
        if not isinstance(features, list):
            raise PeerError("its hello has no list of features")
        self.hello = Hello(str(hello.get("version", "")), frozenset(map(str, features)))

    async def request(self, op: str, **fields: object) -> Json:
        self._requests.write(json.dumps({"op": op, **fields}).encode() + b"\n")
        reply = await self._read(f"a reply to {op}", REPLY_TIMEOUT)
        if "error" in reply:
            raise PeerError(f"{op}: {reply['error']}")
        if "unsupported" in reply:
            reason = reply["unsupported"]
            if not isinstance(reason, str) or not reason.strip():
                raise PeerError(f"it answered {op} with unsupported, but gave no reason")
            raise Unsupported(reason)
        return reply

    def take_log(self) -> str:
        size = self._log.seek(0, os.SEEK_END)
        start = max(0, size - MAX_CRASH_LOG) if self._exited else max(self._taken, size - MAX_LOG)
        self._log.seek(start)
        text = self._log.read(size - start).decode(errors="replace")
        self._taken = size
        if size > MAX_CRASH_LOG and not self._exited:
            self._taken = self._log.truncate(0)
        return text

    async def _read(self, what: str, timeout: float) -> Json:
        try:
            async with asyncio.timeout(timeout):
                while (line := await self._replies.readline()).isspace():
                    pass
        except TimeoutError:
            raise PeerError(f"no sign of {what} within {timeout:g} s") from None
        except ValueError:
            raise PeerError(f"{what} is longer than {MAX_LINE} bytes") from None
        if not line:
            self._exited = True
            last_words = (log := self.take_log()).strip()[-300:]
            error = PeerError(
                f"it exited before {what}" + (f": {last_words}" if last_words else "")
            )
            error.log = log
            raise error
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(reply := json.loads(line), dict):
                return reply
        raise PeerError(f"{what} is not a JSON object (logs go to standard error): {line[:80]!r}")


@contextlib.asynccontextmanager
async def start_process(command: Sequence[str], host: Host) -> AsyncIterator[Peer]:
    loop = asyncio.get_running_loop()
    with tempfile.TemporaryFile(buffering=0) as log:
        fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)  # So that `take_log` can empty it.
        try:
            process = host.popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        except OSError as error:
            raise Missing(f"cannot run {command[0]}: {error.strerror}") from error
        replies = asyncio.StreamReader(MAX_LINE)
        protocol = asyncio.StreamReaderProtocol(replies)
        reading, _ = await loop.connect_read_pipe(lambda: protocol, process.stdout)
        writing, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)
        try:
            peer = _Process(replies, writing, log)
            await peer.greet()
            yield peer
        finally:
            # The end of its input asks it to exit, which lets a container engine clean up.
            writing.close()
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_EXIT_TIMEOUT):
                        while await replies.read(2**16):
                            pass
            finally:
                reading.close()
                host.stop(process)
