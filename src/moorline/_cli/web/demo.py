"""A busy shop on the memory broker, with some of all that can go wrong."""

import asyncio
import importlib.util
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import moorline
from moorline._app.bus import Bus
from moorline._cli.web.console import Subjects
from moorline._cli.web.listing import Figures, Listing
from moorline._core.ids import new_id
from moorline._events.topology import EXCHANGE
from moorline._handling.service import Service
from moorline._transport.memory import MemoryBroker
from moorline._transport.memory_broker import Broker, ReceiverState
from moorline.links import Link, Runner

if TYPE_CHECKING:
    from moorline.outbox import Outbox

Order = dict[str, Any]

_ORDERS_A_SECOND = 8
_EARLIER_ORDERS = 240  # so that there is something to see at once
_SLOW, _STOPPED = "moorline.events.mail.send_receipt", "moorline.events.analytics.count_order"


class _CountingBroker(Broker):
    """It gives the figures that RabbitMQ's management API would, with a made-up last hour."""

    def __init__(self) -> None:
        super().__init__()
        self._acks: Counter[str] = Counter()
        self._listed_at = time.time() - 5

    def settle(self, receiver: ReceiverState, tags: list[int], action: str, now: float) -> None:
        self._acks[receiver.queue] += len(tags)
        super().settle(receiver, tags, action, now)

    async def listing(self) -> Listing:
        now = time.time()
        seconds, self._listed_at = now - self._listed_at, now
        acks, self._acks = self._acks, Counter()
        queues = [
            Figures(
                name,
                queue.spec.arguments,
                len(queue.ready),
                sum(len(each.held) for each in queue.consumers),
                len(queue.consumers),
                acks[name] / seconds,
                [(now - 60 * ago, _past(name, len(queue.ready), ago)) for ago in range(59, 0, -1)],
            )
            for name, queue in self.queues.items()
        ]
        return Listing(queues, [each for each in self.bindings if each.exchange == EXCHANGE.name])


def _past(queue: str, backlog: int, minutes_ago: int) -> int:
    if queue in (_SLOW, _STOPPED):
        return round(backlog * max(0, 1 - minutes_ago / (9 if queue == _SLOW else 24)))
    burst = random.Random(queue).randrange(15, 55)
    return round(30 * math.exp(-((minutes_ago - burst) ** 2) / 6)) + random.randrange(3)


def _billing() -> Service:
    service = Service("billing")

    @service.method(idempotent=True)
    async def quote(cents: int) -> int:
        return round(cents * 1.2)

    @service.method
    async def refund(order: int) -> None:
        raise ConnectionError("the payment gateway closed the connection")

    @service.on("order.placed", retry=moorline.Retry(attempts=3, delay=20, never=[KeyError]))
    async def charge(order: Order) -> None:
        if order["id"] % 37 == 0:
            raise TimeoutError("the payment gateway did not answer within 5 s")
        order["vat"] = {"DE": 19, "FR": 20, "NL": 21}[order["country"]]

    @service.every(30)
    async def reconcile() -> None: ...

    return service


def _shipping() -> Service:
    service = Service("shipping")

    @service.on("order.placed", "order.cancelled", ordered=True, partitions=2)
    async def reserve_stock(order: Order) -> None:
        await asyncio.sleep(0.002)

    @service.on("order.paid", retry=moorline.Retry(attempts=1))
    async def print_label(order: Order) -> None:
        if order["id"] % 53 == 0:
            raise ValueError(f"order {order['id']} has no postcode")

    @service.every(3600)
    async def book_couriers() -> None: ...

    return service


def _mail() -> Service:
    service = Service("mail", concurrency=2, prefetch=4)

    @service.on("order.paid")
    async def send_receipt(order: Order) -> None:
        await asyncio.sleep(0.3)

    @service.on("cart.abandoned")
    async def remind(cart: Order) -> None: ...

    return service


def _analytics() -> Service:
    service = Service("analytics")

    @service.on("order.#")
    async def count_order(order: Order) -> None: ...

    return service


async def _place(bus: Bus, id: int) -> None:
    country = "CH" if id % 19 == 0 else random.choice(("DE", "FR", "NL"))
    order = {"id": id, "country": country, "cents": random.randrange(500, 20_000)}
    await bus.publish("order.placed", order, key=str(id))
    await bus.client("billing").cast("quote", cents=order["cents"])
    await bus.publish("order.paid", order, key=str(id), headers={"shop": "berlin"})
    if id % 10 == 0:
        await bus.publish("cart.abandoned", {"cart": id}, delay=600)
    if id % 101 == 0:
        await bus.client("billing").cast("refund", order=id)


async def _keep_placing(bus: Bus, outbox: "Outbox | None") -> None:
    for id in itertools.count(1000 + _EARLIER_ORDERS):
        await _place(bus, id)
        if outbox is not None and id % _ORDERS_A_SECOND == 0:
            await asyncio.to_thread(outbox.add, "stock.counted", {"sku": f"A-{id % 40}"})
        await asyncio.sleep(1 / _ORDERS_A_SECOND)


async def _start_outbox(stack: AsyncExitStack, url: str) -> "Outbox | None":
    """If its extra is installed."""
    if not importlib.util.find_spec("sqlalchemy"):
        return None
    folder = stack.enter_context(TemporaryDirectory(prefix="demo-"))
    outbox = moorline.outbox.Outbox(f"sqlite:///{folder}/shop.db")
    stack.callback(outbox.close)
    for page in range(2):
        outbox.add("catalogue.exported", {"page": page, "text": "x" * 5000})
    bus = await stack.enter_async_context(moorline.connect(url, max_message_size=4096))
    await stack.enter_async_context(bus.relay(outbox))
    return outbox


@asynccontextmanager
async def running_demo() -> AsyncIterator[tuple[Bus, Subjects]]:
    async with AsyncExitStack() as stack:
        broker, far = (MemoryBroker(f"{name}-{new_id()[:6]}") for name in ("shop", "warehouse"))
        broker._state = counting = _CountingBroker()
        far.add_queue("parcels", EXCHANGE.name, "order.paid")
        stack.callback(broker.discard)
        stack.callback(far.discard)

        bus = await stack.enter_async_context(moorline.connect(broker.url))
        async with bus.serve(_analytics()):
            pass  # its queue stays, and fills
        for make in (_billing, _billing, _billing, _shipping, _shipping, _mail):
            worker = await stack.enter_async_context(moorline.connect(broker.url))
            await stack.enter_async_context(worker.serve(make(), grace=1))
        link = Link(
            name="warehouse",
            exchange=EXCHANGE.name,
            bindings=["order.paid", "order.returned"],
            upstream=broker.url,
            downstream=far.url,
        )
        await stack.enter_async_context(Runner([link]))
        outbox = await _start_outbox(stack, broker.url)
        for id in range(1000, 1000 + _EARLIER_ORDERS):
            await _place(bus, id)
        for id in range(1000, 1003):
            await bus.publish("order.returned", {"id": id})

        placing = asyncio.create_task(_keep_placing(bus, outbox), name="moorline demo")
        stack.push_async_callback(asyncio.wait, [placing])
        stack.callback(placing.cancel)
        subjects = Subjects((), (), [outbox] if outbox else [], [link], counting.listing)
        yield moorline.connect(broker.url), subjects
