"""Faults that other stacks have shipped, each through two whole sessions on the simulator.

The layers' own tests have the cases that a session cannot be made to produce, such as a
HelloVerifyRequest, unknown values in a hello, and records that share a datagram.
"""

import itertools
import re
from dataclasses import replace

import pytest

from tests.calls import Peers, stun
from tests.dtls.link import certificate
from warp import sdp, trace
from warp.config import Config
from warp.parameters import IceCredentials, Identity
from warp.sim import Link, Scenario, run_call
from warp.sim.call import CLIENT, SERVER
from warp.sped import DATA
from warp.stun import Class
from warp.wire import Kind, classify

RTT = 0.2
HYBRID = {"dtls__key_shares": ("X25519MLKEM768",)}
TRANSPORT = r"a=(?:ice-ufrag|ice-pwd|fingerprint|setup):.*\n"

versions = pytest.mark.parametrize("version", ["1.3", "1.2"])
setups = pytest.mark.parametrize("setup", ["passive", "active"])
speds = pytest.mark.parametrize("sped", [True, False])


def pair(version="1.3", lite=True, link=None, **changes):
    changes["dtls__versions"] = (version,)
    return Peers(Config().replace(**changes), Config.server(ice__lite=lite, **changes), link=link)


def edited(peers, offer=str, answer=str):
    """Negotiate, with each text passed through a function on its way."""
    text = offer(sdp.write(peers.a.session.create_offer()))
    text = answer(sdp.write(peers.b.session.accept_offer(sdp.parse(text), peers.now)))
    peers.a.session.accept_answer(sdp.parse(text), peers.now)
    return peers


@speds
def test_an_answer_that_echoes_sctp_init_gets_the_ordinary_handshake(sped):
    peers = Peers(Config(sped=sped), Config.server(snap=False))
    line = re.search("a=sctp-init.*\n", sdp.write(peers.a.session.create_offer()))[0]
    assert edited(peers, answer=lambda text: text + line).exchange(timeout=5 * RTT)
    assert not peers.a.session.features.snap
    assert peers.negotiate().exchange(timeout=RTT)


@versions
@pytest.mark.parametrize("size", [576, 1200])
def test_a_lite_dtls_clients_flight_rides_the_first_response(version, size):
    peers = pair(version, setup="active", mtu=size).negotiate()
    assert peers.exchange()
    datagram, response = stun(peers.b.sent, Class.SUCCESS)[0]
    assert datagram == peers.b.sent[0] and DATA in response.attributes


@versions
def test_a_lite_agent_whose_checks_stop_finishes_the_handshake_bare(version):
    def later_checks(_, datagram):
        return datagram.source == CLIENT and datagram.payload[:2] == b"\0\1" and datagram.time > 0

    assert pair(version, link=Link(drop=later_checks)).negotiate().exchange(timeout=4 * RTT)


@pytest.mark.parametrize("signed", [True, False])
def test_a_hello_counts_only_before_message_integrity(signed):
    peers = Peers(link=Link(loss=1)).negotiate()
    peers.run(0)
    [(_, check)] = stun(peers.a.sent)
    hello = check.attributes[DATA] if signed else check.attributes.pop(DATA)
    data = check.encode(peers.b.session.transport.local.ice.password.encode())[:-8]
    data += DATA.to_bytes(2) + len(hello).to_bytes(2) + hello + bytes(-len(hello) % 4)
    peers.network.inject(CLIENT, SERVER, data[:2] + (len(data) - 20).to_bytes(2) + data[4:])
    peers.run(0)
    [(_, response)] = stun(peers.b.sent, Class.SUCCESS)
    assert (DATA in response.attributes) is signed


@speds
@pytest.mark.parametrize("size", [576, 700, 900, 1200])
def test_a_hello_in_any_number_of_fragments_gives_dtls_13(sped, size):
    client = Config(sped=sped, mtu=size).replace(**HYBRID)
    peers = Peers(client, link=Link(reorder=0.5), seed=size).negotiate()
    assert peers.exchange()
    features = peers.b.session.features
    assert features.dtls_version == "1.3" and features.post_quantum


@speds
@setups
@pytest.mark.parametrize("old", ["a", "b"])
def test_either_side_may_have_only_dtls_12(sped, setup, old):
    configs = {"a": Config(sped=sped), "b": Config.server(setup=setup)}
    configs[old] = configs[old].replace(dtls__versions=("1.2",))
    peers = Peers(**configs).negotiate()
    assert peers.exchange() and peers.a.session.features.dtls_version == "1.2"


@speds
def test_a_lost_last_ack_is_repeated(sped):
    """Without it the client would resend its Finished until the handshake timed out."""
    start = RTT * (1.5 if sped else 2.5) - 0.001
    link = Link(drop=lambda _, d: d.source == SERVER and start < d.time < start + 2 * RTT)
    peers = pair(sped=sped, link=link).negotiate()
    peers.run(start + 2 * RTT)
    assert peers.b.session.transport.connected and peers.a.session.transport.dtls.flight_pending
    peers.run(4 * RTT)
    assert not peers.a.session.transport.dtls.flight_pending


@versions
@setups
@speds
@pytest.mark.parametrize(("size", "ufrag"), [(576, 4), (1200, 4), (1200, 256)])
def test_rsa_4096_passes_the_mtu_in_no_datagram(version, setup, sped, size, ufrag):
    peers = pair(version, setup=setup, sped=sped, mtu=size)
    for side, letter in (peers.a, "a"), (peers.b, "b"):
        identity = Identity.generate(peers.network.entropy)
        identity = replace(identity, ice=IceCredentials(letter * ufrag, identity.ice.password))
        side.session = side.host.new_session(
            side.session.transport.config, certificate=certificate("RSA-4096"), identity=identity
        )
        side.channel = side.session.open_channel(id=0)
    assert peers.negotiate().exchange()
    assert max(len(sent.datagram.payload) for sent in peers.network.sent) <= size


@versions
def test_a_flight_that_comes_just_before_ice_succeeds_is_kept(version):
    """The hello arrives while the responses to our checks are lost, and is never sent again."""
    hellos = itertools.count()

    def drop(_, datagram):
        if datagram.source != SERVER:
            return False
        if classify(datagram.payload) is Kind.STUN:
            return datagram.payload[:2] == b"\1\1" and datagram.time < 2 * RTT
        return datagram.payload[0] == 22 and datagram.payload[13] == 1 and next(hellos) > 0

    peers = pair(version, lite=False, sped=False, setup="active", link=Link(drop=drop)).negotiate()
    assert peers.exchange(timeout=6 * RTT)
    hello = next(d for d in peers.a.host.capture if classify(d.payload) is Kind.DTLS)
    assert hello.time < peers.a.session.milestones["path"]


def hoisted(text):
    lines = "".join(dict.fromkeys(re.findall(TRANSPORT, text)))
    return re.sub(TRANSPORT, "", text).replace("m=", lines + "m=", 1)


def with_other_ufrags(text):
    first, marker, rest = text.partition("m=application")
    return first + marker + re.sub(r"(a=ice-(?:ufrag|pwd):)", r"\1other", rest)


@pytest.mark.parametrize("edit", [hoisted, with_other_ufrags])
def test_credentials_at_session_level_or_differing_in_a_bundle(edit):
    peers = Peers()
    for side, config in (peers.a, Config()), (peers.b, Config.server()):
        side.session = side.host.new_session(config)
        side.session.add_media("audio")
        side.channel = side.session.open_channel(id=0)
    text = sdp.write(peers.a.session.create_offer())
    assert edit(text) != text
    assert edited(peers, edit, edit).exchange(timeout=2 * RTT)


@pytest.mark.parametrize("which", ["offer", "answer"])
@pytest.mark.parametrize("name", ["fingerprint", "ice-ufrag", "ice-pwd"])
def test_a_missing_attribute_is_named_with_its_line(which, name):
    with pytest.raises(sdp.SdpError, match=rf"line \d+: .*a={name}"):
        edited(Peers(), **{which: lambda text: re.sub(f"a={name}:.*\n", "", text)})


def test_without_a_setup_the_answerer_is_the_dtls_client():
    def edit(text):
        return re.sub("a=setup:.*\n", "", text)

    peers = edited(Peers(), edit, edit)
    assert peers.exchange()
    assert peers.b.session.agreement.dtls_client


@pytest.mark.parametrize("snap", [True, False])
@pytest.mark.parametrize("rtt", [0.02, 0.2])
def test_any_lost_packet_of_sctps_start_costs_about_one_round_trip(snap, rtt):
    config = {"sped": False, "snap": snap}

    def time(lost):
        link = Link(rtt=rtt, drop=lambda number, _: number == lost)
        return run_call(
            Scenario(link=link, client=Config(**config), server=Config.server(**config))
        )

    clean = time(None)
    records = [n for n, sent in enumerate(clean.sent) if sent.datagram.payload[0] & 0xE3 == 0x23]
    assert len(records) >= 2
    assert max(time(n).both_messages for n in records) <= clean.both_messages + 2 * rtt + 0.02


@versions
def test_a_datagram_that_is_both_embedded_and_bare_is_no_loss(version):
    config = {"dtls__versions": (version,)} if version == "1.2" else HYBRID
    run = run_call(Scenario(client=Config().replace(**config)), linger=1)
    embedded = {
        message.attributes.get(DATA) for kind in Class for _, message in stun(run.datagrams, kind)
    }
    assert any(datagram.payload in embedded for datagram in run.datagrams)
    [session] = trace.analyse(run.datagrams).sessions
    assert session.outcome == "connected"
    assert "handshake-loss" not in [finding.code for finding in session.findings]
