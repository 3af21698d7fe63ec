"""A delayed cast to an ordinary method runs once, however many copies the broker makes."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._core import header
from moorline._rpc import tickets
from moorline._rpc.tickets import Issuer, Ledger, Ticket
from moorline._transport.interface import Message
from moorline.testing import eventually
from tests.support.matrix import AMQP10, any_url  # noqa: F401
from tests.support.raw import envelope, send

RABBITMQ = pytest.param("rabbitmq", marks=pytest.mark.broker)

some_tickets = st.builds(Ticket, st.sampled_from("abc"), st.integers(0, 200), st.integers(0, 9))


@given(st.lists(st.tuples(some_tickets, st.integers(0, 200), st.integers(0, 1))))
def test_a_ledger_never_loses_a_claim_nor_makes_up_a_recent_one(steps):
    ledgers = [Ledger(), Ledger()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tickets, "GROUPS_KEPT", 2)
        for ticket, minute, which in steps:
            ledgers[which].add(Ticket.parse(str(ticket)))
            ledgers[which] = Ledger.decode(ledgers[which].trimmed(minute).encode())
    merged = Ledger.merged(*ledgers)
    assert all(merged.has(ticket) for ticket, _, _ in steps)
    assert not merged.has(Ticket("other", 201 - tickets.MINUTES_KEPT, 0))


def test_a_burst_for_one_moment_fits_a_small_ledger():
    issuer, ledger = Issuer(), Ledger()
    for ticket in (issuer.issue(6000) for _ in range(20_000)):
        assert not ledger.has(ticket)
        ledger.add(ticket)
    assert len(ledger.trimmed(100).encode()) < 6000


def shop(ran, **options):
    service = moorline.Service("shop", **options)

    @service.method
    async def charge(n: int):
        ran[n] += 1
        await asyncio.sleep(0.001)

    return service


async def copies(raw, numbers, times):
    """As the broker would make them."""
    async with raw.connection() as connection:
        sender = await connection.sender()
        for n in numbers:
            body = envelope(method="charge", args={"n": n}, _unique_id=f"id{n}")
            headers = {header.RESENT: True, header.TICKET: f"group 1000 {n}"}
            await asyncio.gather(
                *(send(sender, Message("", "shop", body, None, headers)) for _ in range(times))
            )


@pytest.mark.each_broker
@pytest.mark.parametrize("transport", ["memory", RABBITMQ, AMQP10])
async def test_copies_that_reach_several_workers_run_once(connect, raw):
    ran, buses = Counter(), [await connect() for _ in range(3)]
    async with AsyncExitStack() as stack:
        for bus in buses:
            await stack.enter_async_context(bus.serve(shop(ran, concurrency=4)))
        await copies(raw, range(60), 3)
        await eventually(lambda: len(ran) == 60)
        await eventually(lambda: raw.holds("shop", ready=0))
    async with buses[0].serve(shop(ran)):  # it remembers nothing
        before = buses[0].health().counters.unvouched
        await copies(raw, [7], 1)
        await eventually(lambda: buses[0].health().counters.unvouched > before)
    assert ran == Counter(range(60))
    assert (await raw.state("moorline.claims.shop")).ready <= 6


@pytest.mark.parametrize("transport", ["memory", RABBITMQ])
async def test_a_backlog_and_clean_restarts_cost_no_cast(bus):
    async with bus.serve(shop(ran := Counter())):
        pass
    client = bus.client("shop", delay=0.1)
    await asyncio.gather(*(client.cast("charge", n=n) for n in range(100)))
    for enough in (1, 20, 40, 100):
        async with bus.serve(shop(ran, concurrency=4)):
            await eventually(lambda enough=enough: len(ran) >= enough)
    assert ran == Counter(range(100))
    assert await bus.dead_letters("shop").count() == 0


@pytest.mark.parametrize("transport", ["memory"])
async def test_a_failed_one_is_a_dead_letter_that_can_be_replayed(bus, moorline_broker):
    service, runs = moorline.Service("shop"), []

    @service.method
    async def charge():
        runs.append(1)
        assert len(runs) > 1

    async with bus.serve(service):
        await bus.client("shop", delay=60).cast("charge")
        await moorline_broker.advance(60)
        assert len(await bus.dead_letters("shop").replay()) == 1
        await moorline_broker.wait_idle()
    assert len(runs) == 2


@pytest.mark.parametrize("transport", ["memory"])
async def test_an_inbox_takes_the_place_of_the_ledger(bus, raw, moorline_broker, tmp_path):
    async with bus.serve(shop(ran := Counter()), inbox=f"sqlite:///{tmp_path}/inbox.db"):
        await bus.client("shop", delay=300 * 24 * 3600).cast("charge", n=1)
        await moorline_broker.advance(300 * 24 * 3600)
    assert ran == {1: 1}
    assert await raw.lacks("moorline.claims.shop")
