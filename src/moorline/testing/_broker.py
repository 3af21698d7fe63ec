"""The in-memory broker as a test sees it: its clock, its idleness and what went through it."""

import asyncio
import math
import time
from collections.abc import Generator
from contextlib import closing
from datetime import UTC, datetime
from typing import Any, Unpack
from unittest.mock import ANY

from moorline._codecs import CodecLike
from moorline._errors import ConfigError
from moorline._schedules.wire import PROBE, RECORD
from moorline._transport import memory
from moorline._transport.interface import Message
from moorline.testing import _records
from moorline.testing._records import Expectation, Kind, Record

_ROUNDING = 1e-6  # by which delays, added up as floats, may pass their sum
_LISTED = 3  # messages of one queue, in an error

#: Work that says how long to pause between its steps, so that it can be awaited or blocked on.
_Steps = Generator[float, None, None]


class MemoryBroker(memory.MemoryBroker):
    """The broker at ``memory://<name>``. It remembers every message until ``clear_records()``."""

    def __init__(self, name: str) -> None:
        self._accepted: list[Message] = []
        super().__init__(name)

    @property
    def blocking(self) -> "Blocking":
        """``wait_idle`` and ``advance`` for tests that have no event loop."""
        return Blocking(self)

    async def wait_idle(self, timeout: float = 10.0) -> None:
        """Wait until no message is on its way, queued for a consumer or being handled.

        One that waits for a retry, or in a queue that nobody consumes, does not count. After
        ``timeout`` real seconds, an ``AssertionError`` says what is still busy.
        """
        await _wait(self._until_idle(timeout))

    async def advance(self, seconds: float, timeout: float = 10.0) -> None:
        """Move the clock on. It stops at everything that falls due, and waits there until idle."""
        await _wait(self._advance(seconds, timeout))

    def jump(self, seconds: float) -> None:
        """Move the clock on at once, though handlers are running, and wait for nothing."""
        for _ in self._stops(seconds):
            pass

    def now(self) -> datetime:
        """The time by this broker's clock."""
        return datetime.fromtimestamp(self._clock.time(), UTC)

    def published(self, pattern: str = "#", *, codec: CodecLike | None = None) -> list[Record]:
        """The events whose names match, oldest first."""
        return self._records("published", pattern, codec)

    def casts(self, pattern: str = "#") -> list[Record]:
        """The casts and broadcasts whose ``service.method`` matches."""
        return self._records("cast", pattern, None)

    def calls(self, pattern: str = "#") -> list[Record]:
        """The calls whose ``service.method`` matches."""
        return self._records("called", pattern, None)

    def sent(self, pattern: str = "#", *, codec: CodecLike | None = None) -> list[Record]:
        """The messages of ``send()`` whose queue, exchange, routing key or name matches."""
        return self._records("sent", pattern, codec)

    def assert_published(
        self, pattern: str, payload: Any = ANY, **expected: Unpack[Expectation]
    ) -> None:
        __tracebackhide__ = True
        _records.check(list(self._accepted), "published", pattern, payload, **expected)

    def assert_cast(
        self, pattern: str, payload: Any = ANY, **expected: Unpack[Expectation]
    ) -> None:
        __tracebackhide__ = True
        _records.check(list(self._accepted), "cast", pattern, payload, **expected)

    def assert_called(
        self, pattern: str, payload: Any = ANY, **expected: Unpack[Expectation]
    ) -> None:
        __tracebackhide__ = True
        _records.check(list(self._accepted), "called", pattern, payload, **expected)

    def assert_sent(
        self, pattern: str, payload: Any = ANY, **expected: Unpack[Expectation]
    ) -> None:
        __tracebackhide__ = True
        _records.check(list(self._accepted), "sent", pattern, payload, **expected)

    def clear_records(self) -> None:
        """Forget what has been sent so far. The queues keep their messages."""
        self._accepted.clear()

    def _on_accepted(self, message: Message) -> None:
        if message.type not in (RECORD, PROBE):
            self._accepted.append(message)

    def _records(self, kind: Kind, pattern: str, codec: CodecLike | None) -> list[Record]:
        found = _records.read(list(self._accepted), codec)
        return [each for each in found if each.kind == kind and each.matches(pattern)]

    def _advance(self, seconds: float, timeout: float) -> _Steps:
        with closing(self._stops(seconds)) as stops:  # which lets go of the clock
            for _ in stops:
                yield from self._until_idle(timeout)

    def _stops(self, seconds: float) -> Generator[None, None, None]:
        """Yields at the start, at each time when something has fallen due, and at the end."""
        if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
            raise ConfigError(f"the clock moves by 0 or more seconds, not by {seconds!r}")
        clock, state = self._clock, self._state
        with clock.held():
            end, due = clock.monotonic() + seconds + _ROUNDING, -math.inf
            yield
            while due < end:
                with state.lock:
                    due = min(state.next_expiry(), clock.next_due(), end)
                    clock.move_to(due, self._post)
                    state.expire(clock.monotonic())
                    self._changes += 1
                yield
        with state.lock:
            for connection in self._connections:  # their timers were set by the old time
                connection.post(connection._expire)

    def _until_idle(self, timeout: float) -> _Steps:
        """Other threads act between the looks, so it takes two in a row with no change between."""
        started, idle_at = time.monotonic(), None
        while True:
            changes, busy = self._changes, self._busy()
            if not busy and idle_at == self._changes:
                return
            idle_at, waited = None if busy else changes, time.monotonic() - started
            if busy and waited > timeout:
                lines = "".join(f"\n  {each}" for each in busy)
                raise AssertionError(f"{self.url} is still busy after {timeout:g} s:{lines}")
            yield min(0.02, waited / 10) if busy and waited > 0.002 else 0

    def _busy(self) -> list[str]:
        with self._state.lock:
            busy, timed = self._clock.unfinished(), self._clock.timed_queues()
            for connection in self._connections:
                for end in connection.ends:
                    if not isinstance(end, memory.MemoryReceiver) or end.is_exclusive:
                        continue  # its worker says what of that waits for a retry
                    if held := _work_in(end):
                        timed[end.address] -= 1
                        if timed[end.address] < 0:
                            busy.append(f"queue {end.address!r} is handling {_listed(held)}")
            stood_by = self._clock.stood_by()
            for name, queue in self._state.queues.items():
                if (
                    queue.ready
                    and (queue.consumers or name in stood_by)
                    and timed.get(name, -1) < 0
                ):
                    waiting = [each.message for each in queue.ready]
                    busy.append(f"queue {name!r} has yet to deliver {_listed(waiting)}")
            if not busy and any(loop.is_running() for loop in self._posted.values()):
                busy.append("an event loop has not yet heard from the broker")
        return busy


class Blocking:
    def __init__(self, broker: MemoryBroker) -> None:
        self._broker = broker

    def wait_idle(self, timeout: float = 10.0) -> None:
        self._wait(self._broker._until_idle(timeout))

    def advance(self, seconds: float, timeout: float = 10.0) -> None:
        self._wait(self._broker._advance(seconds, timeout))

    def _wait(self, steps: _Steps) -> None:
        here = asyncio._get_running_loop()
        if any(each.loop is here for each in list(self._broker._connections)):
            raise ConfigError("this would block a bus's event loop: await the broker's own method")
        with closing(steps):
            for pause in steps:
                time.sleep(pause)


async def _wait(steps: _Steps) -> None:
    with closing(steps):
        for pause in steps:
            await asyncio.sleep(pause)


def _work_in(receiver: memory.MemoryReceiver) -> list[Message]:
    """A schedule's leader always holds its record."""
    return [each for each in receiver.held if each.type != RECORD]


def _listed(messages: list[Message]) -> str:
    names = ", ".join(map(_records.label, messages[:_LISTED]))
    return names if len(messages) <= _LISTED else f"{names} and {len(messages) - _LISTED} more"
