"""The core with no asyncio: one session on one blocking UDP socket, calling `warp serve`.

python examples/blocking_socket.py http://127.0.0.1:8080
"""

import socket
import sys
from contextlib import suppress
from time import monotonic as now
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from warp import Session, sdp
from warp.events import MessageReceived
from warp.ice import make_candidate

url = (sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8080").rstrip("/")

with socket.socket(type=socket.SOCK_DGRAM) as probe:
    # This sends nothing: it finds our address on the route to the server.
    probe.connect((urlsplit(url).hostname, urlsplit(url).port or 80))
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind((probe.getsockname()[0], 0))
local = udp.getsockname()

session = Session()
session.add_local_candidate(make_candidate(local), now())
channel = session.open_channel(id=0)
session.send(channel, "ping", now())  # It waits until the server is verified.

offer = sdp.write(session.create_offer()).encode()
with urlopen(Request(f"{url}/calls?dcid=0", offer, {"Content-Type": "application/sdp"})) as reply:
    session.accept_answer(sdp.parse(reply.read().decode()), now())

while True:
    while event := session.poll_event():
        if isinstance(event, MessageReceived):
            print(event.message)
            if event.message == "ping":
                session.close(now())
    while datagram := session.poll_transmit(now()):
        with suppress(OSError):  # The server may list an address that this socket cannot reach.
            udp.sendto(datagram.payload, datagram.destination)
    if session.reason:
        sys.exit(str(session.reason) if session.reason.error else 0)
    deadline = session.next_deadline()
    udp.settimeout(None if deadline is None else max(deadline - now(), 0.001))
    with suppress(TimeoutError):
        data, remote = udp.recvfrom(65535)
        session.receive(data, remote, local, now())
    session.handle_timeout(now())
