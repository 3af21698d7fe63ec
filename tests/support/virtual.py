"""Tests that run on a simulated network, where minutes take no time."""

import functools

from moorline.testing import MemoryBroker, _virtual

URL = "memory://virtual"


def in_virtual_time(test):
    @functools.wraps(test)
    def run():
        broker = MemoryBroker("virtual")
        try:
            _virtual.run(lambda net: test(net, broker))
        finally:
            broker.discard()

    del run.__wrapped__  # so that pytest does not take its parameters for fixtures
    return run
