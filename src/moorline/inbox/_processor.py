"""One worker's dealings with the inbox: claim, run, record.

A claim is committed before its handler starts, and is good for as long as its worker keeps renewing
its lease. The exception is work that may run again and that writes in the inbox's transaction: its
claim is part of that transaction, so it vanishes the moment that its worker does.
"""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from moorline._broker import supervisor
from moorline._broker.backoff import Backoff
from moorline._broker.session import Session
from moorline._core.ids import new_id
from moorline._core.waiting import CLOSE_TIMEOUT, at_most
from moorline._database.engines import Target
from moorline._errors import DatabaseError, MoorlineError
from moorline._handling.once import ClaimSpec, NotRun, Work
from moorline._handling.runner import NotStarted
from moorline._handling.signature import Signature
from moorline._threads.queries import Queries
from moorline.inbox import _store
from moorline.inbox._groups import GroupCommit
from moorline.inbox._inbox import BOOKKEEPING_CONNECTIONS, Inbox
from moorline.inbox._lease import Lease
from moorline.inbox._store import Claim
from moorline.inbox._transactions import Transaction

log = logging.getLogger("moorline")

T = TypeVar("T")

_SWEEP_INTERVAL = 10.0
_KEEP_PAST_DEADLINE = 600.0
_LARGEST_IN_GROUP = 16 * 1024  # bytes of an outcome. A larger one would slow the others down.


class InboxProcessor:
    def __init__(
        self,
        inbox: Inbox | Target,
        session: Session,
        handlers: Collection[Signature],
    ) -> None:
        self._given = inbox
        self._session = session
        self._needs_async = any(each.transaction_is_async for each in handlers)
        self._needs_django = any(each.transaction_is_djangos for each in handlers)
        self._unrecorded: dict[Claim, tuple[bytes | None, float]] = {}  # and when to give up
        self._troubles: dict[object, str] = {}  # by the claim or lease that each holds up
        self._cleanup = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            self._queries = Queries("inbox")
            stack.callback(self._queries.close)
            if not isinstance(inbox := self._given, Inbox):
                inbox = await self._queries.call(Inbox, inbox)
                stack.callback(inbox.close)
            self._inbox, self._database = inbox, inbox._database
            # SQLite has one writer, and waiting here is faster and fairer than waiting there.
            single = asyncio.Semaphore(1) if self._database.is_sqlite else None
            self._bookkeeping = single or asyncio.Semaphore(BOOKKEEPING_CONNECTIONS)
            self._transactions = asyncio.Semaphore(1 if single else inbox.transactions)
            await self._queries.call(self._database.run, _store.SCHEMA.stamp)
            if self._needs_async:
                self._async_engine = self._database.async_engine()
                stack.push_async_callback(self._async_engine.dispose)
            if self._needs_django:
                from moorline.inbox._django import transactions_in  # it needs an extra

                self._django_transaction = await self._queries.call(transactions_in, self._database)
            self._lease = Lease(self._database, inbox.lease)
            await self._queries.call(self._lease.begin)
            stack.push_async_callback(self._leave)
            self._lease.keep(partial(self._note, self._lease))
            self._has_groups = _store.can_group(self._database.engine)
            self._claims = self._groups_of(_store.take_all, stack)
            self._records = self._groups_of(_store.finish_all, stack)
            for name, chore in (
                ("inbox records", self._keep_records),
                ("inbox sweep", self._keep_sweeping),
            ):
                stack.push_async_callback(
                    supervisor.stop, self._session.supervisor.start(name, chore)
                )
            self._session.checks.append(self._problem)
            stack.callback(self._session.checks.remove, self._problem)
            self._cleanup = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._cleanup.aclose()

    async def once(self, work: Work) -> bytes | NotRun | None:
        """The outcome of this run or an earlier one. It waits out a busy claim or an outage."""
        claim = self._claim(work.spec)
        try:
            return await self._persist(work, claim)
        finally:
            self._note(claim, None)

    def _groups_of(
        self, statement: Callable[[Any, Sequence[T]], list[bool]], stack: AsyncExitStack
    ) -> GroupCommit[T]:
        commit = partial(self._queries.call, self._database.run_stepwise, statement)
        groups: GroupCommit[T] = GroupCommit(self._bookkeeping, commit)
        stack.push_async_callback(groups.stop)
        return groups

    def _claim(self, spec: ClaimSpec) -> Claim:
        identity = new_id() if spec.id is None else spec.id
        retention = self._inbox.retention
        keep = retention if spec.time_left is None else spec.time_left + _KEEP_PAST_DEADLINE
        batch = spec.batch and replace(
            spec.batch, ids=[id and _digest(id) for id in spec.batch.ids]
        )
        return Claim(
            _digest(identity),
            self._lease.worker,
            new_id(),
            0 if spec.id is None and batch is None else keep,
            self._lease.is_steady,
            # All copies have one timestamp, so they agree on this however wrong its clock was.
            kept_until=0 if spec.sent_at is None else int((spec.sent_at + retention) * 1000),
            doubtful=spec.repeated and not spec.rerunnable and spec.sent_at is not None,
            batch=batch,
        )

    async def _persist(self, work: Work, claim: Claim) -> bytes | NotRun | None:
        backoff, in_doubt = Backoff(), False
        # Or one crash could leave a whole group claimed, not started, and never to be run.
        in_group = self._has_groups and claim.batch is None and work.spec.rerunnable
        transactional = work.transaction is not None
        while work.spec.wanted():
            try:
                async with self._transactions if transactional else nullcontext():
                    if work.spec.wanted():
                        return await self._attempt(work, claim, transactional, in_group)
                    break
            except NotStarted as not_started:
                [why] = not_started.args
            in_group = False  # what holds it up could hold up a group
            if isinstance(why, DatabaseError):
                self._note(claim, why)
                in_doubt = True  # the claim may have been committed all the same
            elif why is NotRun.BUSY:
                self._note(claim, None)
                in_doubt |= transactional and not work.spec.rerunnable  # it is claimed in two steps
            else:
                self._session.counters.duplicates += isinstance(why, bytes) and not claim.batch
                found: bytes | NotRun = why
                return found
            await backoff.wait()
        if in_doubt:
            self._record_later(claim, None)
        return NotRun.UNWANTED

    async def _attempt(
        self, work: Work, claim: Claim, transactional: bool, in_group: bool
    ) -> bytes | None:
        if not (transactional and work.spec.rerunnable):
            if not (in_group and await self._claims.join(claim)):
                await self._take_alone(claim, work.spec.rerunnable)
            if not work.spec.wanted():  # the claim took long, or this process was paused
                await self._record(claim, None)
                raise NotStarted(NotRun.BUSY)
        if transactional:
            return await self._in_transaction(work, claim)
        self._note(claim, None)
        return await self._record(claim, work.conclude(*await work.run(None)))

    async def _take_alone(self, claim: Claim, rerunnable: bool) -> None:
        try:
            found = await self._ask(_store.take, claim, rerunnable)
        except DatabaseError as error:
            raise NotStarted(error) from None
        if found is not None:
            raise NotStarted(found)

    async def _record(self, claim: Claim, outcome: bytes | None) -> bytes | None:
        if (
            self._has_groups
            and claim.batch is None
            and outcome is not None
            and len(outcome) <= _LARGEST_IN_GROUP
            and await self._records.join((claim, outcome))
        ):
            return outcome
        try:
            await self._ask(_store.finish, claim, outcome)
        except DatabaseError:  # the handler has run, so its caller need not wait for this
            self._record_later(claim, outcome)
        return outcome

    def _record_later(self, claim: Claim, outcome: bytes | None) -> None:
        until = self._session.loop.time() + max(claim.keep, _KEEP_PAST_DEADLINE)
        self._unrecorded[claim] = outcome, until

    async def _in_transaction(self, work: Work, claim: Claim) -> bytes | None:
        started = partial(self._session.loop.call_soon_threadsafe, self._note, claim, None)
        is_djangos = work.transaction and work.transaction.transaction_is_djangos
        transaction = (self._django_transaction if is_djangos else Transaction)(
            self._database, work, claim, started if claim in self._troubles else None
        )
        call: Callable[[], Any] = transaction.run
        if work.transaction and work.transaction.transaction_is_async:
            call = partial(transaction.run_async, self._async_engine)
        result, error = await work.run(call)
        outcome: bytes | None = result
        if error is None:
            return outcome
        claim = replace(claim, is_ahead=transaction.ended_ahead)
        if (failure := work.conclude(None, error)) is None:
            return await self._record(claim, None)  # the database may have committed the claim
        backoff = Backoff()
        while work.spec.wanted():  # only the database knows whether a failed commit went through
            try:
                return await self._ask(_store.finish_failed, claim, failure)
            except DatabaseError as trouble:
                self._note(claim, trouble)
            await backoff.wait()
        self._record_later(claim, failure)
        return failure

    async def _ask(self, statement: Callable[..., T], *arguments: Any) -> T:
        async with self._bookkeeping:
            return await self._queries.call(self._database.run_stepwise, statement, *arguments)

    async def _keep_records(self) -> None:
        while True:
            await asyncio.sleep(self._inbox.lease / 5)
            with suppress(DatabaseError):
                await self._catch_up()

    async def _keep_sweeping(self) -> None:
        failing = False
        while True:
            try:
                while await self._sweep():
                    pass
                failing = False
            except DatabaseError as error:  # which holds up no message
                if not failing:
                    log.warning("the inbox cannot delete its old records: %s", error)
                failing = True
            await asyncio.sleep(min(_SWEEP_INTERVAL, self._inbox.retention))

    async def _sweep(self) -> bool:
        async with self._bookkeeping:
            return await self._queries.call(self._database.run_briefly, _store.sweep)

    async def _catch_up(self) -> None:
        for claim, (outcome, until) in list(self._unrecorded.items()):
            try:
                await self._ask(_store.finish, claim, outcome)
            except DatabaseError:
                # To the back: the database may never take this one, as when it is too large.
                del self._unrecorded[claim]
                if self._session.loop.time() < until:
                    self._unrecorded[claim] = outcome, until
                raise
            del self._unrecorded[claim]

    async def _leave(self) -> None:
        self._lease.stop()
        async with at_most(CLOSE_TIMEOUT, DatabaseError):
            await self._catch_up()
            await self._queries.call(self._lease.release)

    def _note(self, held_up: object, error: MoorlineError | None) -> None:
        """One thing's success does not clear another's failure, or health would flap."""
        if error is not None:
            if not self._troubles:
                log.warning("the inbox failed, and messages wait for it: %s", error)
            self._troubles[held_up] = str(error)
        elif self._troubles and self._troubles.pop(held_up, "") and not self._troubles:
            log.warning("the inbox is restored")

    def _problem(self) -> str | None:
        trouble = next(reversed(self._troubles.values()), None) or self._queries.silence
        return trouble and f"inbox: {trouble}"


def _digest(identity: str) -> str:
    return hashlib.sha256(identity.encode(errors="backslashreplace")).hexdigest()
