"""aiortc's SCTP and ours on an in-memory carrier, under an event loop with a virtual clock."""

import asyncio
import random
import selectors
from types import SimpleNamespace
from unittest import mock

from tests import needs
from warp.channels import ChannelOpened, Channels, MessageReceived
from warp.rtt import RttEstimator
from warp.sctp import Association

aiortc = needs.module("aiortc")


class _Skipper(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "nothing is left to happen"
        self.now += timeout
        return []


def run_virtually(main):
    selector = _Skipper()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    clock = SimpleNamespace(time=loop.time, monotonic=loop.time)
    entropy, errors = random.Random(1), []
    loop.set_exception_handler(lambda loop, context: errors.append(context))
    with (
        mock.patch.multiple(
            aiortc.rtcsctptransport, time=clock, random32=lambda: entropy.getrandbits(31)
        ),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        result = runner.run(main)
    assert not errors
    return result


async def until(condition, seconds=120):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.02)


def join(a, b, *, rtt=0.05, loss=0.0, seed=0):
    loop, chance = asyncio.get_running_loop(), random.Random(seed)

    def line(target):
        last = 0.0

        def send(packet):
            nonlocal last
            if chance.random() >= loss:
                # The loop does not keep the order of timers that are due together.
                last = max(last + 1e-6, loop.time() + rtt / 2)
                loop.call_at(last, lambda: target.receive(packet))

        return send

    a.transmit, b.transmit = line(b), line(a)


class Theirs:
    """Also stands in for the DTLS transport under aiortc's SCTP."""

    state = "connected"

    def __init__(self, dtls_client):
        self._role = "client" if dtls_client else "server"
        self.sctp = aiortc.RTCSctpTransport(self)
        self.sctp.on("datachannel", self._watch)
        self.opened, self.messages = [], []

    async def start(self):
        await self.sctp.start(aiortc.RTCSctpCapabilities(maxMessageSize=262144), 5000)

    def open(self, **options):
        channel = aiortc.RTCDataChannel(self.sctp, aiortc.RTCDataChannelParameters(**options))
        self._watch(channel)
        return channel

    def receive(self, packet):
        self._task = asyncio.ensure_future(self.sctp._handle_data(packet))

    def _watch(self, channel):
        self.opened.append(channel)
        channel.on("message", self.messages.append)

    async def _send_data(self, packet):
        self.transmit(packet)

    def _register_data_receiver(self, receiver):
        pass

    _unregister_data_receiver = _register_data_receiver


class Ours:
    def __init__(self, dtls_client):
        self.loop, self.dtls_client = asyncio.get_running_loop(), dtls_client
        entropy = random.Random(dtls_client).randbytes
        self.sctp = Association(mtu=1163, rtt=RttEstimator(0.05), entropy=entropy)
        self.channels = Channels(self.sctp)
        self.opened, self.messages, self._timer = [], [], None

    async def start(self):
        self.sctp.start(self.loop.time(), max_message_size=0)
        self.channels.start(dtls_client=self.dtls_client)
        self.flush()

    def send(self, channel, *messages):
        for message in messages:
            self.channels.send(channel, message, self.loop.time())
        self.flush()

    def receive(self, packet):
        self.sctp.receive(packet, self.loop.time())
        self.flush()

    def flush(self):
        for event in iter(self.channels.poll_event, None):
            if isinstance(event, MessageReceived):
                self.messages.append(event.message)
            elif isinstance(event, ChannelOpened):
                self.opened.append(event.channel)
        while packet := self.sctp.poll_transmit(self.loop.time()):
            self.transmit(packet)
        if self._timer:
            self._timer.cancel()
        if (deadline := self.sctp.next_deadline()) is not None:
            self._timer = self.loop.call_at(deadline, self._expire, deadline)

    def _expire(self, deadline):
        self.sctp.handle_timeout(max(deadline, self.loop.time()))
        self.flush()


async def goodput(sender_kind, receiver_kind, *, messages, **path):
    """Bytes a virtual second, for messages of 16 KiB."""
    sender, receiver = sender_kind(True), receiver_kind(False)
    join(sender, receiver, **path)
    for end in sender, receiver:
        end.open(id=0, negotiated=True) if isinstance(end, Theirs) else end.channels.open(id=0)
        await end.start()
    await until(lambda: sender.opened and sender.opened[0] and _is_open(sender.opened[0]))
    loop, channel = asyncio.get_running_loop(), sender.opened[0]
    start = loop.time()
    for _ in range(messages):
        channel.send(bytes(16384)) if sender_kind is Theirs else sender.send(channel, bytes(16384))
    await until(lambda: len(receiver.messages) == messages, 600)
    return messages * 16384 / (loop.time() - start)


def _is_open(channel):
    return getattr(channel, "readyState", "open") == "open"
