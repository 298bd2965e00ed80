"""Two associations with their channels, joined by a path on a virtual clock."""

import heapq
import itertools
import random

from warp.channels import Channels, MessageReceived
from warp.rtt import RttEstimator
from warp.sctp import Association, Chunk, ChunkType, Packet, SctpConfig
from warp.sctp.chunks import Data

RTT = 0.1


class End:
    def __init__(self, pair, config, seed, tsn, mtu):
        self.pair = pair
        self.rtt = RttEstimator()
        self.rtt.sample(pair.rtt)
        entropy = random.Random(seed).randbytes
        self.sctp = Association(config, tag=seed, tsn=tsn, mtu=mtu, rtt=self.rtt, entropy=entropy)
        self.tag, self.tsn = seed, tsn
        self.channels = Channels(self.sctp)
        self.events = []
        self.times = []
        """When each message arrived."""
        self.sent = []
        """The time and bytes of each packet."""
        self.drop = lambda packet: False
        self.early = False
        self.busy_until = 0.0

    def open(self, *args, **options):
        return self.channels.open(*args, **options)

    def send(self, channel, *messages, **options):
        for message in messages:
            self.channels.send(channel, message, self.pair.now, **options)

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def messages(self):
        return [event.message for event in self.of(MessageReceived)]

    def chunks(self, kind):
        """The chunks of one type that this end has sent, each with its time."""
        return [
            (time, chunk)
            for time, packet in self.sent
            for chunk in Packet.decode(packet).chunks
            if chunk.type == kind
        ]

    def data(self):
        return [(time, Data.decode(chunk)) for time, chunk in self.chunks(ChunkType.DATA)]

    def lose(self, kind, *ordinals):
        """Drop those of the next packets with such a chunk, counted from 0."""
        count = itertools.count()
        self.drop = lambda packet: has(packet, kind) and next(count) in ordinals

    def inject(self, *chunks, tag=None):
        """Hand this end a packet as if from its peer."""
        chunks = tuple(each if isinstance(each, Chunk) else each.chunk() for each in chunks)
        packet = Packet(5000, 5000, self.tag if tag is None else tag, chunks)
        self.sctp.receive(packet.encode(), self.pair.now)

    def take_events(self):
        for event in iter(self.channels.poll_event, None):
            self.events.append(event)
            if isinstance(event, MessageReceived):
                self.times.append(self.pair.now)


def has(packet, kind):
    return any(chunk.type == kind for chunk in Packet.decode(packet).chunks)


class Pair:
    """`rate` is in bytes a second, behind a queue of `queue` seconds."""

    def __init__(
        self,
        *,
        snap=True,
        start=True,
        rtt=RTT,
        loss=0.0,
        duplicate=0.0,
        jitter=0.0,
        rate=None,
        queue=0.05,
        seed=0,
        tsn=1000,
        mtu=1163,
        **config,
    ):
        self.now, self.rtt, self.mtu, self.snap = 0.0, rtt, mtu, snap
        self.loss, self.duplicate, self.jitter = loss, duplicate, jitter
        self.rate, self.queue, self.overflows = rate, queue, 0
        self.random = random.Random(seed)
        self.config = SctpConfig(**config)
        self.a, self.b = (End(self, self.config, tag, tsn, mtu) for tag in (11, 22))
        self._path, self._order = [], itertools.count()
        if start:
            self.start()

    def start(self):
        for end, peer in ((self.a, self.b), (self.b, self.a)):
            end.sctp.start(
                self.now,
                remote_init=peer.sctp.init if self.snap else None,
                max_message_size=self.config.max_message_size,
            )
            end.channels.start(dtls_client=end is self.a)

    def channel(self, id=0, **options):
        """A pre-negotiated channel: `a`'s end of it. `b`'s is `self.back`."""
        self.back = self.b.open(id=id, **options)
        return self.a.open(id=id, **options)

    def run(self, seconds, until=lambda: False):
        end, stuck = self.now + seconds, 0
        while True:
            self._flush(self.a, self.b)
            self._flush(self.b, self.a)
            if until():
                return
            timers = [each.sctp.next_deadline() for each in (self.a, self.b)]
            arrival = self._path[0][0] if self._path else None
            time = min(each for each in (*timers, arrival, end + 1) if each is not None)
            if time > end:
                self.now = end
                return
            stuck = stuck + 1 if time <= self.now and time != arrival else 0
            assert stuck < 10, "a timer does not move on"
            self.now = max(self.now, time)
            if time == arrival:
                _, _, target, packet = heapq.heappop(self._path)
                target.sctp.receive(packet, self.now)
            else:
                (self.a, self.b)[timers.index(time)].sctp.handle_timeout(self.now)

    def _flush(self, end, peer):
        end.take_events()
        while packet := end.sctp.poll_transmit(self.now, early=end.early):
            assert len(packet) <= self.mtu
            end.sent.append((self.now, packet))
            if not end.drop(packet) and self.random.random() >= self.loss:
                self._carry(end, peer, packet)
        end.take_events()

    def _carry(self, end, peer, packet):
        leaves = self.now
        if self.rate:
            if end.busy_until - self.now > self.queue:
                self.overflows += 1
                return
            leaves = end.busy_until = max(end.busy_until, self.now) + len(packet) / self.rate
        for _ in range(1 + (self.random.random() < self.duplicate)):
            time = leaves + self.rtt / 2 + self.random.random() * self.jitter
            heapq.heappush(self._path, (time, next(self._order), peer, packet))
