"""What can be done to a link from outside its runner, by asking its brokers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from moorline._dead_letters import DeadLetters
from moorline._errors import MoorlineError
from moorline._session.connector import OPERATION_TIMEOUT
from moorline._session.session import Session
from moorline.links._config import End, Link
from moorline.links._removal import delete
from moorline.links._upstream import Queues, Record, look

_STALE = 15.0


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

    async def ask(end: End) -> str | tuple[Record, int, int, int]:
        try:
            async with _session(link, end) as session:
                await session.consuming.wait_connected(0)
                if end == "downstream":
                    return "up"
                async with session.borrow() as connection, asyncio.timeout(OPERATION_TIMEOUT):
                    return (
                        await queues.read_record(connection),
                        (await look(connection, queues.source)).ready,
                        await queues.count_parked(connection),
                        (await look(connection, queues.lead.name)).consumers,
                    )
        except MoorlineError as error:
            return str(error)

    found, downstream = await asyncio.gather(ask("upstream"), ask("downstream"))
    if isinstance(found, str):
        return Status(link.name, found, str(downstream))
    record, ready, parked, runners = found
    at_work = runners > 0 and datetime.now(UTC).timestamp() - record.written < _STALE
    return Status(
        link.name,
        "up",
        str(downstream),
        record.state if at_work else "no-runner",
        record.runner if at_work else None,
        ready + (record.in_flight if at_work else 0),
        record.forwarded,
        parked,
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
        async with session.borrow() as connection, asyncio.timeout(OPERATION_TIMEOUT):
            parked = await queues.count_parked(connection)
        replayed = len(await DeadLetters(session, queues.parking_name).replay()) if parked else 0
    if replayed < parked:
        raise MoorlineError(
            f"link {link.name!r}: {parked - replayed} of {parked} stay parked, because "
            f"{queues.source!r} is missing. Run the link first"
        )
    return replayed


@asynccontextmanager
async def _session(link: Link, end: End) -> AsyncIterator[Session]:
    session = Session(link.settings(end))
    try:
        yield session
    finally:
        await session.close()


def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
