"""`python -m tests.aio.imitation win32|darwin ARGS...` runs `warp` on Linux, less what that system
lacks. It is no substitute: that system's kernel, and the dependencies' code for it, do not run.

Windows: an event loop without readers or signal handlers, a `select` of 512 sockets, a clock that
ticks every 15.6 ms, no POSIX modules or calls, and a legacy code page on a pipe.
macOS: no Linux calls, `select` in place of epoll, and a cap on socket buffers.
"""

import asyncio
import errno
import importlib
import os
import select
import selectors
import signal
import socket
import sys
import time

NOT_ON_MACOS = {
    os: "eventfd pidfd_open sched_getaffinity sched_setaffinity posix_fadvise memfd_create",
    select: "epoll",
    socket: "SO_BINDTODEVICE TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_QUICKACK MSG_MORE",
}
NOT_ON_WINDOWS = {
    os: "fork getuid geteuid chown fchown fchmod killpg setsid pread sysconf getloadavg mkfifo",
    signal: "SIGHUP SIGKILL SIGPIPE SIGUSR1 SIGALRM setitimer pthread_sigmask",
    socket: "SO_REUSEPORT MSG_DONTWAIT TCP_NOTSENT_LOWAT",
}
LOADED_FIRST = (
    "aiohttp.web aioice ctypes.util multiprocessing prometheus_client rich.console typer uuid "
    "zoneinfo"
)
"""These choose their own code by `sys.platform`, and only Linux's can run here."""


class ProactorLike(asyncio.SelectorEventLoop):
    add_reader = asyncio.AbstractEventLoop.add_reader
    remove_reader = asyncio.AbstractEventLoop.remove_reader
    add_signal_handler = asyncio.AbstractEventLoop.add_signal_handler

    def __init__(self):
        super().__init__(selectors.PollSelector())
        self._clock_resolution = 1 / 64

    def time(self):
        return int(time.monotonic() * 64) / 64


def small_select(readers, *_):
    if len(readers) > 512:
        raise ValueError("too many file descriptors in select()")
    poll = select.poll()  # Linux's own `select` takes no descriptor past 1,023.
    by_number = {reader.fileno(): reader for reader in readers}
    for number in by_number:
        poll.register(number, select.POLLIN)
    return [by_number[number] for number, _ in poll.poll()], [], []


def capped(sock, level, option, value, real=socket.socket.setsockopt):
    buffers = (socket.SOL_SOCKET, socket.SO_RCVBUF), (socket.SOL_SOCKET, socket.SO_SNDBUF)
    if (level, option) in buffers and value > 1 << 20:
        raise OSError(errno.ENOBUFS, os.strerror(errno.ENOBUFS))
    real(sock, level, option, value)


def imitate(platform):
    for name in LOADED_FIRST.split():
        importlib.import_module(name)
    sys.platform = platform
    for lacking in (NOT_ON_MACOS, NOT_ON_WINDOWS) if platform == "win32" else (NOT_ON_MACOS,):
        for module, names in lacking.items():
            for name in names.split():
                vars(module).pop(name, None)
    if platform == "win32":
        sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
        select.select = small_select
        os.name = "other"  # With "nt", pathlib would want Windows itself.
        asyncio.events.new_event_loop = ProactorLike
        sys.stdout.reconfigure(encoding="cp1252", errors="strict")
    else:
        selectors.DefaultSelector = selectors.SelectSelector
        socket.socket.setsockopt = capped


if __name__ == "__main__":
    # As in a console. A shell's background job would inherit it as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    imitate(sys.argv.pop(1))
    from warp.cli import main

    main()
