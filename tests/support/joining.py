"""Making callers join their calls, however slow the machine is, and seeing that they do."""

import asyncio
import itertools
from collections import Counter

import pytest

from moorline._broker import joining
from moorline.testing import eventually


class Joined:
    def __init__(self):
        self._parts = Counter()

    @property
    def calls(self):
        return self._parts["moorline"]

    @property
    def replies(self):
        return self._parts["reply"]

    def note(self, queue, messages):
        self._parts[queue.replace("_", ".").partition(".")[0]] += len(messages)

    async def start(self, call):
        """Until a burst of these is joined. ``call`` takes a number, which is negative."""
        numbers = itertools.count(-1, -1)

        async def burst():
            before = self.calls
            await asyncio.gather(*(call(next(numbers)) for _ in range(4)))
            return self.calls >= before + 3  # the first has no company

        await eventually(burst, 30)


@pytest.fixture(name="joined")
def joined_fixture(monkeypatch, set_timings):
    """Ask for it before any bus."""
    seen, join = Joined(), joining.join
    monkeypatch.setattr(joining, "join", lambda *all: seen.note(*all) or join(*all))
    monkeypatch.setattr("moorline._rpc.invitations._LASTS", 600)
    monkeypatch.setattr("moorline._rpc.inviter._PAUSE", 0.2)
    set_timings(joined_work=600)
    return seen
