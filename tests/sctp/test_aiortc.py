"""Against an SCTP that we did not write."""

import asyncio
import statistics

import pytest

from tests.sctp.aiortc_peer import Ours, Theirs, goodput, join, run_virtually, until

MESSAGES = ["text é", "", b"", bytes(range(256)) * 200, *map(str, range(20))]

roles = pytest.mark.parametrize("dtls_client", [True, False])


async def connect(dtls_client, *, first="both", **path):
    ours, theirs = Ours(dtls_client), Theirs(not dtls_client)
    join(ours, theirs, **path)
    order = [theirs, ours] if first == "theirs" else [ours, theirs]
    await order[0].start()
    if first != "both":
        # The first one's INIT finds nobody.
        order[1].receive, receive = (lambda packet: None), order[1].receive
        await asyncio.sleep(0.03)
        order[1].receive = receive
    await order[1].start()
    await until(lambda: ours.sctp.established and theirs.sctp.state == "connected")
    return ours, theirs


async def open_channel(ours, theirs, opener):
    before = len(ours.opened)
    if opener == "negotiated":
        ours.channels.open(id=9)
        theirs.open(id=9, negotiated=True)
    elif opener == "ours":
        ours.channels.open("chat", protocol="p")
    else:
        theirs.open(label="chat", protocol="p")
    ours.flush()
    await until(lambda: len(ours.opened) == len(theirs.opened) > before)
    await until(lambda: theirs.opened[-1].readyState == "open")
    return ours.opened[-1], theirs.opened[-1]


@roles
@pytest.mark.parametrize("opener", ["negotiated", "ours", "theirs"])
@pytest.mark.parametrize("loss", [0, 0.1])
def test_channels_open_carry_messages_and_close(dtls_client, opener, loss):
    async def main():
        ours, theirs = await connect(dtls_client, loss=loss, seed=dtls_client + len(opener))
        for round in 1, 2:
            here, there = await open_channel(ours, theirs, opener)
            assert (here.id, here.label, here.protocol) == (there.id, there.label, there.protocol)
            ours.send(here, *MESSAGES)
            for message in MESSAGES:
                there.send(message)
            await until(lambda n=round: ours.messages == theirs.messages == MESSAGES * n)
            ours.channels.close(here) if round == 1 else there.close()
            ours.flush()
            await until(lambda a=here, b=there: a.state == b.readyState == "closed")

    run_virtually(main())


@roles
@pytest.mark.parametrize("first", ["ours", "theirs"])
def test_either_side_may_start_first_and_hang_up(dtls_client, first):
    async def main():
        ours, theirs = await connect(dtls_client, first=first)
        if first == "ours":
            ours.sctp.shutdown() if dtls_client else ours.sctp.abort()
            ours.flush()
        else:
            await theirs.sctp.stop()
        await until(lambda: ours.sctp.reason and theirs.sctp.state == "closed")
        assert not ours.sctp.reason.error and ours.sctp.reason.remote == (first == "theirs")

    run_virtually(main())


@roles
@pytest.mark.parametrize("ordered", [True, False])
def test_partial_reliability_works_both_ways(dtls_client, ordered):
    async def main():
        ours, theirs = await connect(dtls_client)
        here = ours.channels.open(ordered=ordered, max_retransmits=0)
        ours.flush()
        await until(lambda: theirs.opened)
        await asyncio.sleep(1)
        there = theirs.opened[0]
        assert (there.ordered, there.maxRetransmits) == (ordered, 0)
        # aiortc stalls an ordered stream on which a fragmented message was given up.
        messages = [bytes([index]) * (1000 if ordered else 2000) for index in range(40)]
        for loss, batch in (0.15, messages), (0, ["end"]):
            join(ours, theirs, loss=loss)
            ours.send(here, *batch)
            for message in batch:
                there.send(message)
            await asyncio.sleep(25)
        for *got, last in ours.messages, theirs.messages:
            assert last == "end" and 10 < len(got) < 40
            assert (got if ordered else sorted(got)) == [each for each in messages if each in got]

    run_virtually(main())


def test_a_lossy_path_carries_no_less_than_with_aiortc():
    """On the virtual clock, so this compares congestion control and not CPU."""

    def median(kind):
        runs = (goodput(kind, kind, messages=80, loss=0.01, seed=seed) for seed in range(5))
        return statistics.median(map(run_virtually, runs))

    assert median(Ours) >= median(Theirs)


def test_a_peer_that_restarts_gets_a_new_association():
    async def main():
        ours, theirs = await connect(dtls_client=True)
        old, _ = await open_channel(ours, theirs, "theirs")
        await asyncio.sleep(1)
        theirs = Theirs(dtls_client=False)
        join(ours, theirs)
        await theirs.start()
        there = theirs.open(label="again")
        await until(lambda: there.readyState == "open")
        there.send("ping")
        ours.send(ours.opened[-1], "pong")
        await until(lambda: (ours.messages, theirs.messages) == (["ping"], ["pong"]))
        assert old.state == "closed"

    run_virtually(main())
