"""What can be done to a link from outside its runner, by asking its brokers."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from moorline._broker.session import Session
from moorline._core.waiting import OPERATION_TIMEOUT
from moorline._errors import MoorlineError
from moorline._handling.dead_letters import DeadLetters
from moorline._handling.dead_letters.progress import Progress
from moorline._transport.interface import Connection
from moorline.links._config import End, Link
from moorline.links._removal import delete
from moorline.links._supervisor import TICK
from moorline.links._upstream import Queues, Record, look

_FRESH = 15.0
_LOOKS = 4  # a second apart, for a record whose time is not fresh


@dataclass(frozen=True, slots=True)
class Status:
    """What only the upstream knows is None while it cannot be reached."""

    name: str
    upstream: str  # "up", or why not
    downstream: str
    state: str | None = None
    runner: str | None = None
    backlog: int | None = None
    forwarded: int | None = None
    parked: int | None = None  # now; the counts beside it are totals
    skipped: int | None = None
    last_transfer: datetime | None = None
    last_error: str | None = None
    last_error_at: datetime | None = None


async def status(link: Link) -> Status:
    queues = Queues(link)

    async def ask(end: End) -> str | tuple[Record, str | None, int, int]:
        try:
            async with _session(link, end) as session:
                await session.consuming.wait_connected(0)
                if end == "downstream":
                    return "up"
                async with session.borrow() as connection:
                    async with asyncio.timeout(OPERATION_TIMEOUT):
                        record, absence = await _watch_record(session, connection, queues)
                        ready = (await look(connection, queues.source)).ready
                    return record, absence, ready, await queues.count_parked(session, connection)
        except MoorlineError as error:
            return str(error)

    found, downstream = await asyncio.gather(ask("upstream"), ask("downstream"))
    if isinstance(found, str):
        return Status(link.name, found, str(downstream))
    record, absence, ready, held = found
    return Status(
        link.name,
        "up",
        str(downstream),
        absence or record.state,
        None if absence else record.runner,
        ready + (0 if absence else record.in_flight),
        record.forwarded,
        held,
        record.skipped,
        _time(record.last_transfer),
        record.last_error,
        _time(record.last_error_at),
    )


async def remove(link: Link, *, force: bool = False) -> str | None:
    """Delete a stopped link's queues. Returns what was left and why, or None if all are gone.

    Only ``force`` deletes a backlog or parked messages.
    """
    async with _session(link, "upstream") as session, session.borrow() as connection:
        async with asyncio.timeout(OPERATION_TIMEOUT):
            return await delete(session, connection, Queues(link), force)


async def replay(link: Link) -> int:
    """Give the parked messages back to the link. Returns how many."""
    queues = Queues(link)
    async with _session(link, "upstream") as session:
        async with session.borrow() as connection:
            if not await queues.count_parked(session, connection):
                return 0
        result = await DeadLetters(session, queues.parking_name)._apply("replay", None, Progress())
    result.check()
    replayed, left = result.done, result.no_queue
    if left:
        raise MoorlineError(
            f"link {link.name!r}: {left} of {left + len(replayed)} stay parked, because "
            f"{queues.source!r} is missing. Run the link first"
        )
    return len(replayed)


@asynccontextmanager
async def parked(link: Link) -> AsyncIterator[DeadLetters]:
    async with _session(link, "upstream") as session:
        yield DeadLetters(session, Queues(link).parking_name)


async def _watch_record(
    up: Session, connection: Connection, queues: Queues
) -> tuple[Record, str | None]:
    """The record, and the link's state if no runner is keeping that up to date.

    The runner's clock may be wrong, so a record that looks old is watched for a change.
    """
    first = record = await queues.read_record(up, connection)
    for _ in range(_LOOKS):
        if not (await look(connection, queues.lead.name)).consumers:
            return record, "no-runner"
        if record.written != first.written or abs(time.time() - record.written) < _FRESH:
            return record, None
        await asyncio.sleep(TICK)
        record = await queues.read_record(up, connection)
    return record, None if record.written != first.written else "unresponsive"


@asynccontextmanager
async def _session(link: Link, end: End) -> AsyncIterator[Session]:
    session = Session(link.settings(end))
    try:
        yield session
    finally:
        await session.close()


def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
