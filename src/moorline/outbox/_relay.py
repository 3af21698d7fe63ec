"""Moves committed events from the database to the broker.

One relay at a time holds a lease and works; the others stand by. The lease only spares the broker
duplicates: nothing is lost or reordered if two believe that they hold it. Each step writes down
what has been confirmed and reads more, in a thread, while earlier rows are still on the wire.
"""

import asyncio
import logging
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self, TypeVar

import sqlalchemy as sa

from moorline._broker import supervisor
from moorline._broker.backoff import Backoff
from moorline._broker.session import Session
from moorline._core.failures import clip
from moorline._core.ids import new_id
from moorline._core.numbers import seconds
from moorline._core.waiting import Condition, at_most
from moorline._errors import ConfigError, DatabaseError
from moorline._threads.queries import Queries
from moorline.outbox import _store
from moorline.outbox._intake import BATCH, Intake
from moorline.outbox._layout import EVENTS_ONLY, layout_of
from moorline.outbox._listener import Listener
from moorline.outbox._outbox import Outbox
from moorline.outbox._sender import OutboxSender
from moorline.outbox._status import State, Status
from moorline.outbox._store import Report, Row

log = logging.getLogger("moorline")

T = TypeVar("T")

_POLL = 0.05  # also how long confirmed rows may wait for a batch to fill
_QUICK_POLL = 0.005  # just after an event, in place of the notifications that writers then omit
_BUSY_POLL = 0.02  # when each look finds several, so that it is not looking all the time
_STOP_TIMEOUT = 2.0
_REST_AFTER_SEARCH = 9  # times as long as it took to read past the busy keys' rows


class Relay:
    """Made by ``bus.relay()``. It relays while it is entered."""

    def __init__(
        self, register: Callable[["Relay"], Session], outbox: Outbox, lease: float, max_pause: float
    ) -> None:
        if not isinstance(outbox, Outbox):
            raise ConfigError(
                f"relay() takes a moorline.outbox.Outbox, not {type(outbox).__name__}"
            )
        self.stopped = False
        self._register = register
        self._database = outbox._database
        self._lease = seconds("lease", lease)
        self._max_pause = seconds("max_pause", max_pause)
        self._name = f"{socket.gethostname()[:200]}:{os.getpid()}:{new_id()[:6]}"
        self._name += _store.NEW_RELAY_SUFFIX
        self._layout = EVENTS_ONLY
        self._task: asyncio.Task[None] | None = None
        self._sender: OutboxSender | None = None
        self._error: tuple[str, float] | None = None  # and when, by the loop's clock
        self._error_reported: tuple[str, float] | None = None
        self._database_down = False
        self._logged = State.STANDBY
        self._reported: tuple[State | None, float] = None, -math.inf
        self._next_search = self._last_read = -math.inf
        self._stopping = False
        self._news = False
        self._woken = Condition()

    @property
    def state(self) -> State:
        if self._task is None or self.stopped:
            return State.NO_RELAY
        if self._database_down or self._queries.silence:
            return State.DATABASE_DOWN
        if self._session.publishing.connection is None:
            return State.BROKER_DOWN
        if self._sender is None:
            return State.STANDBY
        if self._sender.stopped or self._session.blocked:
            return State.FLOW_STOPPED
        return State.UNROUTABLE if self._sender.unroutable else State.FLOWING

    @property
    def trouble(self) -> str | None:
        return None if self.stopped else self._problem()

    async def status(self) -> Status:
        """That of its outbox, without blocking the loop."""
        return await asyncio.to_thread(self._database.run, _store.status)

    async def __aenter__(self) -> Self:
        if self._task is not None:
            raise ConfigError("this relay has been started already: call relay() again")
        self._session = self._register(self)
        self.stopped = self._stopping = False
        self._queries = Queries("relay")
        try:
            await self._ask(_store.prepare)
            # a broker that is down is a state, and no error
            async with at_most(self._session.tuning.connect_timeout):
                await self._session.publishing.wait_connected(0)
            if self._stopping:
                raise ConfigError("the relay was stopped while it was starting")
        except BaseException:
            self.stopped = True
            self._queries.close()
            raise
        log.info("relaying from %s", self._database)
        self._session.checks.append(self._problem)
        self._listener = Listener(self._database, self._notified)
        self._task = self._session.supervisor.start("relay", self._run)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    async def stop(self) -> None:
        """Wait briefly for confirms, write them down, and let another relay take over at once."""
        self._stopping = True
        if self._task is None or self.stopped:
            return
        self._woken.notify()
        try:
            await asyncio.wait([self._task], timeout=2 * _STOP_TIMEOUT)
        finally:
            if not self.stopped:
                self.stopped = True
                self._session.checks.remove(self._problem)
                self._listener.close()
                await supervisor.stop(self._task)
                self._queries.close()

    async def _run(self) -> None:
        backoff = Backoff()
        try:
            while not self._stopping:
                try:
                    await self._step()
                    self._database_down, backoff = False, Backoff()
                except Exception as error:
                    self._database_down = True
                    self._complain(str(error))
                    if not isinstance(error, DatabaseError | ConfigError):
                        raise
                    self._log_state()
                    await backoff.wait()
            with suppress(DatabaseError):  # what was confirmed will be sent again
                await self._stop_sender()
                await self._ask(_store.resign, self._name)
        finally:
            if self._sender is not None:
                self._sender.abandon()
                self._sender = None

    async def _step(self) -> None:
        self._news = False
        if not await self._report():
            await self._stop_sender()
            self._log_state()
            await self._pause(self._lease / 10, lambda: False)
        elif (sender := self._sender) is None:
            await self._start_sender()
        elif sender.over:
            await self._stop_sender()
        else:
            self._log_state()
            await self._work(sender)

    async def _work(self, sender: OutboxSender) -> None:
        batch = max(BATCH, 2 * len(sender.confirmed))  # a fast flow needs rows in reserve
        read, more = await self._exchange(sender, batch)
        now = self._session.loop.time()
        if read:
            self._last_read = now
        elif not more:
            self._listener.request()
        if read >= batch:
            return
        enough = max(BATCH, len(sender.in_hand) // 2)

        def worthwhile() -> bool:
            finished = len(sender.confirmed) + len(sender.set_aside)
            return sender.over or (
                finished >= enough or (finished > 0 and not sender.in_flight)
                if more
                else self._news
            )

        if more or not self._listener.connected:
            pause = _POLL
        elif self._listener.listening:
            pause = _POLL if sender.in_hand else self._lease / 5
        elif read > 1:
            pause = _BUSY_POLL
        else:
            pause = min(max(_QUICK_POLL, now - self._last_read), _POLL)
        await self._pause(pause, worthwhile)

    async def _report(self) -> bool:
        """Renew the lease if that is due or the state has changed. True if this relay holds it."""
        state, now, sender = self.state, self._session.loop.time(), self._sender
        if sender is not None and state is self._reported[0] and now < self._reported[1]:
            return True
        if state is State.BROKER_DOWN:
            self._session.publishing.start()
            self._complain(self._session.publishing.trouble or "")
        elif state is State.FLOW_STOPPED and self._session.blocked:
            self._complain(f"the broker has stopped the flow: {self._session.blocked}")
        error = self._error
        news = (error[0], now - error[1]) if error and error != self._error_reported else None
        if not self._layout.has_messages:  # that table can be made at any time
            self._layout = await self._ask(layout_of)
        report = Report(self._name, state, self._lease, news)
        if not await self._ask(_store.lead, self._layout, report):
            return False
        self._reported, self._error_reported = (state, now + self._lease / 5), error
        if sender is not None and not sender.set_aside:
            probes = [row.id for row in sender.unroutable.values()]
            if await self._ask(_store.waiting_differs, self._layout, probes):
                sender.over = True
        return True

    async def _start_sender(self) -> None:
        while await self._ask(_store.release_waiting):
            if self._stopping or not await self._report():
                return
        self._listener.start()
        self._sender = OutboxSender(
            self._session, self._max_pause, self._woken.notify, self._complain
        )

    async def _stop_sender(self) -> None:
        if (sender := self._sender) is not None:
            sender.stop_sending()
            async with at_most(0 if self._session.publishing.trouble else _STOP_TIMEOUT):
                await self._woken.wait_for(lambda: not sender.in_flight)
            sender.abandon()
            self._sender = None
            await self._exchange(sender, 0)

    async def _exchange(self, sender: OutboxSender, batch: int) -> tuple[int, bool]:
        """Write down the sender's results and read rows: how many, and whether more may wait."""
        confirmed, set_aside, held_too = list(sender.confirmed), list(sender.set_aside), sender.over
        finished = {*confirmed, *(row.id for row, _, _ in set_aside)}
        kept = [
            (id, row.event_key, len(row.body))
            for id, row in sender.in_hand.items()
            if id not in finished
        ]
        flowing = not sender.stopped
        known = sender.in_hand | {row.id: row for row in sender.unroutable.values()}
        sent = [known[id] for id in confirmed if id in known]

        def write(db: sa.Connection) -> None:
            for row, parked, reason in set_aside:
                _store.hold(db, row, parked, clip(reason))
            _store.delete(db, sent, held_too)

        def read(db: sa.Connection, intake: Intake) -> tuple[list[Row], bool]:
            layout = self._layout
            more = self._choose(db, intake, flowing)
            rows = _store.fetch(db, layout, intake.chosen)
            if not layout.has_messages and any(row.event_key for row in rows):
                self._layout = layout_of(db)  # a table that is new may have their predecessors
            return (rows, more) if self._layout is layout else read(db, Intake(kept, batch))

        def write_and_read() -> tuple[list[Row], bool]:
            if finished:
                self._database.run_briefly(write)
            intake = Intake(kept, batch)
            return self._database.run(read, intake) if intake.has_room else ([], True)

        rows, more = await self._queries.call(write_and_read)
        del sender.confirmed[: len(confirmed)], sender.set_aside[: len(set_aside)]
        for id in finished:
            sender.in_hand.pop(id, None)
        sender.receive(rows)
        return len(rows), more

    def _choose(self, db: sa.Connection, intake: Intake, flowing: bool) -> bool:
        """Whether more rows may wait.

        A search starts from the lowest id too, since a row that commits late may be the predecessor
        of one further on. So it costs as much as the busy keys have rows, and is rationed.
        """
        more = _store.choose(db, self._layout, intake)
        if more and flowing and intake.has_room and (now := time.monotonic()) >= self._next_search:
            intake.begin_search()
            while intake.has_room and time.monotonic() < now + self._lease / 2:
                if not _store.choose(db, self._layout, intake, past_busy=True):
                    break
            self._next_search = now + (1 + _REST_AFTER_SEARCH) * (time.monotonic() - now)
        return more or bool(intake.busy_keys) or not intake.has_room

    async def _ask(self, statement: Callable[..., T], *arguments: object) -> T:
        return await self._queries.call(self._database.run_briefly, statement, *arguments)

    async def _pause(self, longest: float, enough: Callable[[], bool]) -> None:
        async with at_most(longest):
            await self._woken.wait_for(lambda: self._stopping or enough())

    def _notified(self) -> None:
        self._news = True
        self._woken.notify()

    def _complain(self, error: str) -> None:
        self._error = clip(error), self._session.loop.time()

    def _problem(self) -> str | None:
        if (state := self.state) in (State.FLOWING, State.STANDBY):
            return None
        why = (self._task and self._queries.silence) or (self._error and self._error[0])
        return f"relay: {state}" + (f": {why}" if why else "")

    def _log_state(self) -> None:
        if (state := self.state) is not self._logged:
            fine = state is State.FLOWING and self._logged is State.STANDBY
            why = f": {self._error[0]}" if self._error and state is not State.FLOWING else ""
            log.log(logging.INFO if fine else logging.WARNING, "the relay is %s%s", state, why)
            self._logged = state
