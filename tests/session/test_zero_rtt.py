"""Two sessions that share a PSK: the client's messages leave with its hello."""

import pytest

from warp import Config, EarlyMessage
from warp.dtls import Psk
from warp.events import MediaReceived, MessageReceived
from warp.sim import Link, Scenario
from warp.sim.call import CHANNEL_ID, CallSimulation
from warp.sim.certificates import certificate

PSK = Psk(b"device 7", bytes(range(32)), max_early_data=4096)
HYBRID = Config().replace(dtls__key_shares=("X25519MLKEM768",))


class Call(CallSimulation):
    """The server echoes, and never says `early`."""

    def __init__(self, messages, *, seed=0, known=True, accept=True, early=True, **scenario):
        super().__init__(Scenario(instant=True, **scenario), seed)
        self.heard, self.echoes, self.audio = [], [], []
        client, dcep = self.client, self.scenario.dcep
        client.add_media("audio")
        channel = client.open_channel(id=None if dcep else CHANNEL_ID)
        self.server = self.server_host.new_session(
            self.scenario.server, certificate=certificate("server")
        )
        self.server.transport.accept_psk(lambda _: PSK if known else None, lambda *_: accept)
        answer = self.server.accept_offer(client.create_offer(), 0)
        if not dcep:
            self.server.open_channel(id=CHANNEL_ID)
        client.transport.offer_psk(PSK)
        client.accept_answer(answer, 0)
        for message in messages:
            client.send(channel, message, 0, early=early)
        self.client_host.endpoint.wake(client)
        self.network.run(20, until=lambda: len(self.echoes) == len(messages))
        self.done = self.network.now
        self.network.run(2)
        assert self.heard == self.echoes == messages

    def on_event(self, session, event):
        now = self.network.now
        if isinstance(event, MediaReceived):
            self.audio.append(now)
        elif isinstance(event, MessageReceived) and session is self.client:
            self.echoes.append(event.message)
        elif isinstance(event, MessageReceived):
            self.heard.append(event.message)
            session.send(event.channel, event.message, now)
            session.send_frame("0", b"\xf8\xff\xfe", now)

    @property
    def marks(self):
        return [isinstance(message, EarlyMessage) for message in self.heard]


@pytest.mark.parametrize("dcep", [False, True])
def test_the_reply_and_audio_come_after_one_round_trip(dcep):
    call = Call(["ask", b"\0\1", ""], dcep=dcep)
    assert call.done == pytest.approx(0.2) and call.audio[0] == pytest.approx(0.2)
    assert call.marks == [True] * 3
    assert not any(isinstance(echo, EarlyMessage) for echo in call.echoes)
    for side in call.client, call.server:
        assert side.features.psk and side.features.zero_rtt and side.transport.connected


def test_a_hybrid_hello_takes_a_second_check():
    call = Call(["ask"], client=HYBRID)
    assert call.done < 0.21 and call.marks == [True] and call.client.features.post_quantum


@pytest.mark.parametrize("size", [*range(500, 1300, 50), 3500])
def test_longer_messages_fill_further_checks(size):
    call = Call([bytes(size)])
    assert call.marks == [True] and call.done < 0.23
    assert max(len(sent.datagram.payload) for sent in call.network.sent) <= 1200


def test_what_does_not_fit_follows_in_order():
    call = Call(["first", bytes(20_000), "last"])
    assert call.marks == [True, False, False]


@pytest.mark.parametrize(
    ("options", "psk"),
    [
        ({"accept": False}, True),
        ({"known": False}, False),
        ({"early": False}, True),
        ({"client": Config().replace(dtls__key_shares=())}, True),
        ({"client": Config(snap=False)}, True),
    ],
    ids=["declined", "unknown", "not early", "retry", "no snap"],
)
def test_otherwise_the_messages_come_once_and_unmarked(options, psk):
    call = Call(["a", bytes(2000)], **options)
    assert call.marks == [False, False] and call.client.features.psk == psk
    assert "client" in options or call.done == pytest.approx(0.4)


def test_without_sped_the_messages_go_with_the_bare_hello():
    call = Call(["ask"], client=Config(sped=False))
    assert call.marks == [True] and call.done == pytest.approx(0.4)


def test_a_server_that_sends_nothing_early_replies_once_connected():
    assert Call(["ask"], server=Config.server(early_data=False)).done == pytest.approx(0.4)


@pytest.mark.parametrize("accept", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_once_and_in_order_under_loss(seed, accept):
    Call(["a", bytes(1500), "c"], seed=seed, accept=accept, link=Link(loss=0.3))
