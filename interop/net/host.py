"""One end of a test network: a network namespace whose only way out is a tun device.

The namespace has no name. It lives while a descriptor or a process refers to it, so nothing is left
behind however the harness ends.
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from interop.missing import Missing, find_program

_CLONE_NEWNET = 0x40000000
_TUNSETIFF = 0x400454CA
_IFF_TUN_NO_PI = 0x1001
_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_PRIVILEGES = (
    "test networks need Linux, /dev/net/tun, CAP_SYS_ADMIN and CAP_NET_ADMIN: run as root, "
    "or under `unshare --user --map-root-user --net`"
)

# The device takes any size, so that the path sees whole datagrams and alone applies the MTU.
# Browsers gather candidates only where there is a default route.
_SETUP = """\
link set lo up
link set path0 mtu 65000 txqueuelen 10000 addrgenmode none
address add {ip}/32 dev path0
link set path0 up
route add default dev path0 advmss 1460
"""
# In this order, since the route goes with the device's last address.
_MOVE = """\
address add {new}/32 dev path0
address delete {old}/32 dev path0
"""


def _libc(name: str, *arguments: int) -> None:
    """`os.unshare` and `os.setns` came with Python 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        error = ctypes.get_errno()
        raise OSError(error, f"{name}: {os.strerror(error)}")


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    with open(_OWN_NAMESPACE, "rb") as home:
        try:
            yield
        finally:
            _libc("setns", home.fileno(), _CLONE_NEWNET)


class Host:
    def __init__(self, ip: str) -> None:
        self.ip = ip
        self.addresses = {ip}
        """Every address that it has had."""
        self._processes: list[subprocess.Popen[Any]] = []
        if sys.platform != "linux":
            raise Missing(_PRIVILEGES)
        self._iproute = find_program("ip", "/usr/sbin/ip", install="install iproute2")
        try:
            with contextlib.ExitStack() as undo, _returning():
                _libc("unshare", _CLONE_NEWNET)
                self._namespace = os.open(_OWN_NAMESPACE, os.O_RDONLY)
                undo.callback(os.close, self._namespace)
                self.tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
                undo.callback(os.close, self.tun)
                fcntl.ioctl(self.tun, _TUNSETIFF, struct.pack("16sH22x", b"path0", _IFF_TUN_NO_PI))
                self._configure(_SETUP.format(ip=ip))
                undo.pop_all()
        except (OSError, subprocess.CalledProcessError) as error:
            raise Missing(f"{_PRIVILEGES} ({error})") from error

    def _configure(self, commands: str) -> None:
        subprocess.run([self._iproute, "-batch", "-"], input=commands, text=True, check=True)

    def move(self, ip: str) -> None:
        """Change the address, as when a laptop joins another network. Programs hear of it from the
        kernel, sockets on the old address can no longer send, and packets for it vanish."""
        if ip == self.ip:
            return
        old, self.ip = self.ip, ip
        self.addresses.add(ip)
        with self.entered():
            self._configure(_MOVE.format(old=old, new=ip))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets, threads and processes that this thread makes meanwhile belong to this host, for
        life. Across an `await`, that includes those of the loop's other tasks."""
        with _returning():
            _libc("setns", self._namespace, _CLONE_NEWNET)
            yield

    def socket_factory(self, address_info: Sequence[Any]) -> socket.socket:
        """For `aiohttp.TCPConnector(socket_factory=...)`: requests that leave from this host."""
        with self.entered():
            return socket.socket(*address_info[:3])

    def popen(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[Any]":
        """Start a process here. It ends with the host at the latest, and its children with it."""
        with self.entered():
            process = subprocess.Popen(command, process_group=0, **options)
        self._processes.append(process)
        return process

    def stop(self, process: "subprocess.Popen[Any]") -> None:
        """Kill a process that `popen` started, with its children."""
        if process not in self._processes:
            return
        self._processes.remove(process)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def close(self) -> None:
        for process in list(self._processes):
            self.stop(process)
        os.close(self.tun)
        os.close(self._namespace)
