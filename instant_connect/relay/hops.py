"""Keeps a forwarder's hops in step with the fleet file and with DNS, off the packet path."""

import asyncio
import logging
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress

from instant_connect.relay.flows import SocketAddress
from instant_connect.relay.forwarder import Target
from warp.wire import Address

INTERVAL = 5.0
"""Seconds between look-ups of a name. One that has no address yet is tried five times as often."""

log = logging.getLogger(__name__)


class Hops:
    """A name, such as a pod's, is followed to its address. If DNS fails, the last one stays."""

    def __init__(
        self, family: int, set_hop: Callable[[Target, SocketAddress | None], None]
    ) -> None:
        self._family = family
        self._set_hop = set_hop
        self._hosts: dict[str, dict[Target, int]] = {}
        self._addresses: dict[str, SocketAddress] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}

    @property
    def resolved(self) -> bool:
        """Whether any target has an address."""
        return bool(self._addresses)

    def update(self, targets: Mapping[Target, Address]) -> None:
        old, self._hosts = self._hosts, {}
        for target, (host, port) in targets.items():
            self._hosts.setdefault(host, {})[target] = port
        for host, ports in old.items():
            for target in ports:
                self._set_hop(target, None)
            if host not in self._hosts:
                self._addresses.pop(host, None)
                if follower := self._followers.pop(host, None):
                    follower.cancel()
        for host in self._hosts:
            with suppress(OSError):
                self._addresses[host] = self._look_up(host, socket.AI_NUMERICHOST)[0]
            if host in self._addresses:
                self._apply(host)
            elif host not in self._followers:
                self._followers[host] = asyncio.create_task(self._follow(host))

    async def _follow(self, host: str) -> None:
        failing = False
        while True:
            try:
                found = await asyncio.to_thread(self._look_up, host)
            except OSError as error:
                if not failing:
                    log.warning("no address for %s: %s", host, error.strerror)
                failing = True
            else:
                failing = False
                if self._addresses.get(host) not in found:
                    self._addresses[host] = found[0]
                    self._apply(host)
            await asyncio.sleep(INTERVAL if host in self._addresses else INTERVAL / 5)

    def _look_up(self, host: str, flags: int = 0) -> list[SocketAddress]:
        flags |= socket.AI_V4MAPPED
        found = socket.getaddrinfo(host, None, self._family, socket.SOCK_DGRAM, flags=flags)
        return [entry[4] for entry in found]

    def _apply(self, host: str) -> None:
        address = self._addresses[host]
        for target, port in self._hosts[host].items():
            self._set_hop(target, (address[0], port, *address[2:]))
