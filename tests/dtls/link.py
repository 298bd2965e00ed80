"""Two connections on a virtual clock, with a hook on every datagram between them."""

import functools
import heapq
import itertools

from cryptography.hazmat.primitives.asymmetric import ec, rsa

from warp.dtls import Certificate, Connection, DtlsConfig

VERSIONS = ("1.3", "1.2")
DELAY = 0.1


@functools.cache
def certificate(kind="P-256", owner="either"):
    """`owner` only tells cached certificates apart."""
    if kind.startswith("RSA"):
        return Certificate.generate(rsa.generate_private_key(65537, int(kind[4:])))
    curve = {"P-256": ec.SECP256R1, "P-384": ec.SECP384R1, "P-521": ec.SECP521R1}[kind]
    return Certificate.generate(ec.generate_private_key(curve()))


def connection(is_client, config=None, **options):
    ours, theirs = ("client", "server") if is_client else ("server", "client")
    options.setdefault("certificate", certificate("P-256", ours))
    options.setdefault("fingerprints", [certificate("P-256", theirs).fingerprint()])
    return Connection(is_client=is_client, config=config or DtlsConfig(), **options)


def drain(side, now=0.0):
    """Every datagram that `side` has to send."""
    transmissions = iter(lambda: side.poll_transmit(now), None)
    return [datagram for each in transmissions for datagram in each.datagrams]


def feed(side, datagrams, now=0.0):
    return [payload for datagram in datagrams for payload in side.receive(datagram, now)]


class Link:
    """`path(sender, index, datagram)` returns the (delay, datagram) pairs that arrive."""

    def __init__(self, client=None, server=None, *, version=None, path=None, **options):
        config = DtlsConfig(versions=(version,)) if version else None
        self.client = client or connection(True, config, **options)
        self.server = server or connection(False, config, **options)
        self.path = path or (lambda sender, index, datagram: [(DELAY, datagram)])
        self.now = 0.0
        self.sent = []
        self.events = {self.client: [], self.server: []}
        self.payloads = {self.client: [], self.server: []}
        self._queue = []
        self._order = itertools.count()

    @property
    def connected(self):
        return all(side.connected and not side.flight_pending for side in self.events)

    def peer(self, side):
        return self.server if side is self.client else self.client

    def send(self, side, datagram):
        for delay, arriving in self.path(side, len(self.sent), datagram):
            entry = self.now + delay, next(self._order), self.peer(side), arriving
            heapq.heappush(self._queue, entry)
        self.sent.append((side, datagram))

    def run(self):
        """Until no datagram is under way and no timer is set."""
        for _ in range(10_000):
            for side, events in self.events.items():
                for datagram in drain(side, self.now):
                    self.send(side, datagram)
                events += [(self.now, event) for event in iter(side.poll_event, None)]
            times = [side.next_deadline() for side in self.events]
            times = [time for time in times if time is not None] + [e[0] for e in self._queue[:1]]
            if not times:
                return self
            self.now = max(self.now, min(times))
            if self._queue and self._queue[0][0] <= self.now:
                _, _, side, datagram = heapq.heappop(self._queue)
                self.payloads[side] += side.receive(datagram, self.now)
            for side in self.events:
                side.handle_timeout(self.now)
        raise AssertionError("livelock")

    def assert_works(self):
        assert self.connected, (self.client.reason, self.server.reason)
        assert self.client.export_keying_material("x", 32) == (
            self.server.export_keying_material("x", 32)
        )
        for side in self.events:
            assert self.peer(side).receive(side.protect(b"ping"), self.now) == [b"ping"]
