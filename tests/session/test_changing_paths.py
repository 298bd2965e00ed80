"""Seeded calls on paths that change under them: every message arrives, and the call ends.

python -m tests.session.test_changing_paths 0 100000    # the seeds from, and up to
"""

import random
import sys
from collections import Counter
from dataclasses import replace

import pytest

from tests.calls import Peers
from warp.config import Config
from warp.sim import Link, Nat

CHANGING = 8
"""Seconds in which the path changes and messages are sent."""
PATIENCE = 240


def some_link(rng):
    return Link(
        rtt=rng.choice([0.002, 0.02, 0.1, 0.3, 0.8]),
        loss=rng.choice([0, 0, 0.02, 0.1, 0.2]),
        burst=rng.choice([None, None, 2]),
        jitter=rng.choice([0, 0, 0.04]),
        reorder=rng.choice([0, 0, 0.1]),
        duplicate=rng.choice([0, 0, 0.05]),
        mtu=rng.choice([None, None, None, None, 1280, 1100, 800]),
        bandwidth=rng.choice([None, None, 64_000, 256_000, 2_000_000]),
        queue=rng.choice([0.1, 0.3, 2]),
    )


def changing_link(rng, dies):
    links = [some_link(rng) for _ in range(rng.randint(2, 5))]
    links = [replace(each, uplink=some_link(rng)) if rng.random() < 0.3 else each for each in links]
    if rng.random() < 0.3:
        links.insert(rng.randrange(len(links)), Link(loss=1))
    links += [Link(loss=1)] * dies
    times = sorted(CHANGING * rng.random() ** 2 for _ in links[1:])
    return replace(links[0], changes=tuple(zip(times, links[1:], strict=True)))


def some_configs(rng):
    dtls = rng.choice(
        [{}, {}, {"dtls__versions": ("1.2",)}, {"dtls__key_shares": ("X25519MLKEM768",)}]
    )
    client = Config(sped=rng.random() < 0.7, snap=rng.random() < 0.7).replace(**dtls)
    setup = rng.choice(["passive", "passive", "active"])
    return client, Config.server(ice__lite=rng.random() < 0.7, setup=setup)


def call(seed):
    """Returns how it ended."""
    rng = random.Random(seed)
    dies, nat = rng.random() < 0.05, Nat("192.0.2.7")
    link = changing_link(rng, dies)
    peers = Peers(*some_configs(rng), link=link, seed=seed, a_nat=nat, record=False).negotiate()
    sides = peers.a, peers.b
    accepted = {side: [] for side in sides}
    for time in sorted(CHANGING * rng.random() for _ in range(8)):
        peers.run(time - peers.now)
        side, action = rng.choice(sides), rng.random()
        if action < 0.07:
            nat.rebind()
        elif action < 0.14 and all(each.session.transport.connected for each in sides):
            peers.negotiate(ice_restart=True)
        elif action >= 0.14:
            message = rng.randbytes(rng.choice([1, 60, 60, 1100, 1100, 6000]))
            side.send(message)
            accepted[side].append(message)
    peers.run(CHANGING - peers.now)
    leaver = rng.choice(sides)
    # A side that hangs up before SCTP is up cannot know that anything was coming.
    association = leaver.session._data.association
    too_soon = not (leaver.session.transport.connected and association.established)
    leaver.session.shutdown(peers.now)
    leaver.wake()
    assert peers.run(PATIENCE, lambda: all(side.session.reason for side in sides)), "it hangs"
    whole = True
    for sender, receiver in sides, sides[::-1]:
        sent, arrived = accepted[sender], receiver.messages
        assert arrived == sent[: len(arrived)], "messages are altered, repeated or out of order"
        if arrived != sent:
            whole = False
            assert sender.session.undelivered >= len(sent) - len(arrived), "a silent loss"
            told = [sender] if receiver is leaver and too_soon else sides
            assert all(side.session.reason.error for side in told), "it looks orderly"
    if too_soon and not (whole or dies or leaver.session.reason.error):
        return "hung up before it was connected, and the sender was told"
    assert whole or dies, f"lost on a path that works: {[side.session.reason for side in sides]}"
    return "all arrived" if whole else "the path died, and the sender was told"


@pytest.mark.parametrize("seed", [*range(60), 2624, 2737, 4324, 44881, 60429, 73847, 80461, 80462])
def test_every_message_arrives_or_the_sender_is_told(seed):
    assert call(seed)


if __name__ == "__main__":
    outcomes = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            outcomes[call(seed)] += 1
        except Exception as error:
            outcomes["FAILED"] += 1
            print(seed, repr(error), flush=True)
    print(dict(outcomes))
    sys.exit("FAILED" in outcomes)
