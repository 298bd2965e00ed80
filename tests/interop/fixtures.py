"""Test networks and browsers for any test. Each skips where the machine lacks what it needs."""

import contextlib

import pytest

from interop import browser
from interop.missing import Missing
from interop.net import Link, Network
from tests import needs


def require(find, *args, **options):
    try:
        return find(*args, **options)
    except Missing as error:
        return needs.missing(str(error))


def slow(*values, **options):
    """A parameter for `make test-slow`, such as Firefox, which takes seconds to start."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def network(seed=0, bunch=0.0, **link):
    """`with network(rtt=0.1, loss=0.1) as net:`"""
    return require(Network, Link(**link), seed, bunch=bunch)


@contextlib.asynccontextmanager
async def chromium(host, **options):
    require(browser.find_chromium)
    async with browser.chromium(host, **options) as launched:
        yield launched


@contextlib.asynccontextmanager
async def firefox(host, **options):
    require(browser.find_firefox)
    async with browser.firefox(host, **options) as launched:
        yield launched
