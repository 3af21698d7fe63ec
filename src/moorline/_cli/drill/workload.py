"""The services and the traffic of a drill. Every message carries its number in its stream."""

import asyncio
import itertools
import random
from contextlib import suppress
from dataclasses import dataclass

import sqlalchemy as sa

import moorline
from moorline import _json, links
from moorline._broker import declarations
from moorline._cli.drill.history import STREAMS, Note, Outcome, Seen, Sent, Stream, Tick
from moorline._events.topology import EXCHANGE
from moorline._rpc import wire
from moorline._transport.interface import (
    Binding,
    Connection,
    Deliver,
    Delivery,
    NotFound,
    Topology,
    receiving,
)
from moorline.outbox import Outbox

TIMEOUT = 30.0  # the default
KEYS = 8
DELAY = 1.7

EVENT_QUEUE, REQUEST_QUEUE = "moorline.events.near.event", "near"
#: Read only at the end, so that it shows the order in which the broker got the outbox's events.
AUDIT = Topology(
    (EXCHANGE,), (declarations.quorum("audit"),), (Binding(EXCHANGE.name, "audit", "outbox"),)
)
FULL = Topology(
    queues=(declarations.quorum("full", {"x-max-length": 5, "x-overflow": "reject-publish"}),),
    bindings=(Binding(EXCHANGE.name, "full", "#"),),
)

_FULL_LOAD = {"once": 64, "again": 64, "event": 16}  # in flight at once
_FAILING, _ROLLED_BACK = 50, 10  # one in so many


def services(note: Note, work: float) -> tuple[list[moorline.Service], list[moorline.Service]]:
    """For this site and the far one. Each handler takes ``work`` seconds."""
    near, later, far = map(moorline.Service, ("near", "later", "far"))
    now, retry = asyncio.get_running_loop().time, moorline.Retry(delay=0.2, factor=1)

    @near.method(name="once")
    @near.method(name="cast")
    @later.method(name="delayed")
    @near.method(name="again", idempotent=True)
    async def method(n: int, context: moorline.Context) -> int:
        note(Seen(_stream(context.name), n, now()))
        await asyncio.sleep(work)
        return -n

    @near.on("event", name="event", retry=retry)
    @near.on("ordered", name="ordered", ordered=True, partitions=2, retry=retry)
    @far.on("link", name="link")
    async def handler(n: int, context: moorline.Context) -> None:
        await asyncio.sleep(work)
        if context.name != "link" and n % _FAILING == 0 and context.attempt == 1:
            raise RuntimeError("a first attempt fails on purpose")
        note(Seen(_stream(context.name), n, now()))

    @near.every(1)
    async def tick(context: moorline.Context) -> None:
        assert context.tick is not None
        note(Tick(round(context.tick.timestamp()), now()))

    return [near, later], [far]


def link(near: str, far: str) -> links.Link:
    return links.Link(
        name="drill", upstream=near, downstream=far, exchange=EXCHANGE.name, bindings=["link"]
    )


@dataclass
class Load:
    """Sends ``rate`` a second of each stream, whatever became of the earlier ones."""

    bus: moorline.Bus
    outbox: Outbox | None
    note: Note
    rate: float
    full: bool = False  # calls and events go as fast as they can

    async def run(self, stop: asyncio.Event) -> None:
        self._now = asyncio.get_running_loop().time
        self._numbers = {stream: itertools.count(1) for stream in STREAMS}
        self._client = self.bus.client("near")
        async with asyncio.TaskGroup() as self._tasks:
            for key in range(KEYS):
                self._tasks.create_task(self._in_order(key, stop))
            for stream in (each for each in STREAMS if each != "ordered"):
                for _ in range(lanes := _FULL_LOAD.get(stream, 0) if self.full else 0):
                    self._tasks.create_task(self._back_to_back(stream, stop))
                if not lanes and (self.outbox or stream != "outbox"):
                    self._tasks.create_task(self._paced(stream, stop))

    async def _back_to_back(self, stream: Stream, stop: asyncio.Event) -> None:
        while not stop.is_set():
            await self._one(stream)

    async def _paced(self, stream: Stream, stop: asyncio.Event) -> None:
        due = self._now()
        while not stop.is_set():
            self._tasks.create_task(self._one(stream))
            due = max(due + random.uniform(0.5, 1.5) / self.rate, self._now() - 1)
            await asyncio.sleep(due - self._now())

    async def _in_order(self, key: int, stop: asyncio.Event) -> None:
        numbers = itertools.count(key, KEYS)
        while not stop.is_set():
            await self._one("ordered", next(numbers))
            await asyncio.sleep(random.uniform(0, 2 * KEYS / self.rate))

    async def _one(self, stream: Stream, number: int | None = None) -> None:
        n = next(self._numbers[stream]) if number is None else number
        start, error = self._now(), ""
        try:
            async with asyncio.timeout(2 * TIMEOUT):
                outcome = await self._send(stream, n)
        except Exception as raised:
            outcome, error = _outcome(raised), f"{type(raised).__name__}: {raised}"
        self.note(Sent(stream, n, start, self._now(), outcome, error))

    async def _send(self, stream: Stream, n: int) -> Outcome:
        if stream in ("once", "again"):
            return "ok" if await self._client.call(stream, n=n) == -n else "wrong"
        if stream == "outbox":
            return self._commit(n)
        if stream == "cast":
            await self._client.cast(stream, n=n)
        elif stream == "delayed":
            await self.bus.client("later", delay=DELAY).cast(stream, n=n)
        else:  # an event that no queue takes is rightly lost, and a deleted exchange causes those
            await self.bus.publish(stream, n, key=str(n % KEYS), require_subscriber=True)
        return "ok"

    def _commit(self, n: int) -> Outcome:
        assert self.outbox is not None
        connection: sa.Connection
        with self.outbox._database.engine.connect() as connection:
            key = str(n % KEYS)
            self.outbox.add("outbox", n, key=key, require_subscriber=True, connection=connection)
            if n % _ROLLED_BACK == 0:
                return "rolled back"
            connection.commit()
        return "ok"


async def collect(connection: Connection, note: Note) -> None:
    """Take what has come to rest: the outbox's events, dead letters and parked messages."""
    now = asyncio.get_running_loop().time

    def found(delivery: Delivery) -> None:
        message = delivery.message
        name = message.header("x-moorline-routing-key") or message.routing_key
        value = _json.decode(message.body)
        if name in (REQUEST_QUEUE, "later"):
            request = wire.parse_request(wire.unwrap(message.body))
            name, value = request.method, request.arguments["n"]
        note(Seen(_stream(name), value, now(), dead=name != "outbox"))
        delivery.receiver.ack(delivery.tag)

    for queue in ("audit", *(f"moorline.dead.{s}" for s in ("near", "later", "far", "link.drill"))):
        await _empty(connection, queue, found)


async def _empty(connection: Connection, queue: str, take: Deliver) -> None:
    with suppress(NotFound):
        if count := await _count_waiting(connection, queue):
            receiver = await connection.receiver(queue)
            await receiver.consume(take, 1000)
            while (receiver.received < count or receiver.unsettled) and not receiver.closed.done():
                await asyncio.sleep(0.05)
            await receiver.close()


async def _count_waiting(connection: Connection, queue: str) -> int:
    """For a queue whose order does not matter: one that seems empty is asked for a message."""
    async with receiving(connection, queue) as receiver:
        while (state := await connection.inspect(queue)).is_blank and await receiver.get():
            pass
        return state.ready + receiver.unsettled


def _stream(name: str) -> Stream:
    return STREAMS[STREAMS.index(name)]


def _outcome(error: Exception) -> Outcome:
    if isinstance(error, moorline.NotSent | moorline.OutcomeUnknown):
        return "not sent" if isinstance(error, moorline.NotSent) else "unknown"
    return "hung" if isinstance(error, TimeoutError) else "wrong"
