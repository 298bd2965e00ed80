"""The test network, for a benchmark that cannot run without it."""

from collections.abc import Iterator
from contextlib import contextmanager

from interop.bench import Unavailable
from interop.missing import Missing
from interop.net import Link, Network


@contextmanager
def bench_network(link: Link) -> Iterator[Network]:
    """A program or privilege that the network or the block lacks is `Unavailable`."""
    try:
        with Network(link) as network:
            yield network
    except Missing as error:
        raise Unavailable(str(error)) from None
