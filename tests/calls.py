"""Two sessions on the simulator's network, for tests that need more than one set-up."""

from dataclasses import replace

from warp import sdp
from warp.config import Config
from warp.events import MessageReceived
from warp.sim import Link, Network
from warp.sim.call import CLIENT, SERVER
from warp.sim.certificates import certificate
from warp.stun import Class, Message
from warp.wire import Kind, classify


class Side:
    def __init__(self, network, name, addresses, config, nat):
        self.host = network.add_host(*addresses, nat=nat)
        self.host.on_event = lambda _, event: self.events.append(event)
        self.session = self.host.new_session(config, certificate=certificate(name))
        self.channel = self.session.open_channel(id=0)
        self.events = []

    @property
    def messages(self):
        return [event.message for event in self.events if isinstance(event, MessageReceived)]

    @property
    def path(self):
        return self.session.transport.path

    @property
    def sent(self):
        return [
            datagram for datagram in self.host.capture if datagram.source in self.host.addresses
        ]

    def send(self, message, **options):
        self.session.send(self.channel, message, self.host.network.now, **options)
        self.wake()

    def wake(self):
        self.host.endpoint.add(self.session)


class Peers:
    """`a` offers and `b` answers. Descriptions pass through SDP, and take no time."""

    def __init__(
        self,
        a=None,
        b=None,
        *,
        link=None,
        seed=0,
        a_at=(CLIENT,),
        b_at=(SERVER,),
        a_nat=None,
        b_nat=None,
        record=True,
    ):
        self.network = Network(link or Link(), seed, record=record)
        self.a = Side(self.network, "client", a_at, a or Config(), a_nat)
        self.b = Side(self.network, "server", b_at, b or Config.server(), b_nat)
        self.run = self.network.run

    @property
    def now(self):
        return self.network.now

    def negotiate(self, offer=None, answer=None, *, by=None, answer_delay=0, **options):
        """`offer` and `answer` are changes to the transport parameters, made on the way."""
        offerer, answerer = (self.b, self.a) if by is self.b else (self.a, self.b)
        description = _carry(offerer.session.create_offer(**options), offer)
        offerer.wake()
        description = _carry(answerer.session.accept_offer(description, self.now), answer)
        answerer.wake()
        self.run(answer_delay)
        offerer.session.accept_answer(description, self.now)
        offerer.wake()
        return self

    def exchange(self, timeout=60):
        """Send a message each way. Returns whether both arrived."""
        counts = len(self.a.messages), len(self.b.messages)
        self.a.send("from a")
        self.b.send("from b", early=True)
        return self.run(
            timeout, lambda: len(self.a.messages) > counts[0] and len(self.b.messages) > counts[1]
        )

    def set_link(self, **changes):
        self.network.link = replace(self.network.link, **changes)


def _carry(description, changes):
    description = sdp.parse(sdp.write(description))
    return replace(description, transport=replace(description.transport, **changes or {}))


def stun(datagrams, kind=Class.REQUEST):
    """The STUN messages of one class, each with its datagram."""
    pairs = [(d, Message.decode(d.payload)) for d in datagrams if classify(d.payload) is Kind.STUN]
    return [(datagram, message) for datagram, message in pairs if message.kind is kind]


def size(datagrams):
    return sum(len(datagram.payload) for datagram in datagrams)
