"""Qpid Broker-J and Artemis, as the scripted peer plays them. test_qpidd.py has the C++ broker."""

import asyncio
from contextlib import closing
from functools import partial
from unittest.mock import Mock

import pytest
from msgspec.structs import replace
from proton import Delivery, Message

import moorline
from moorline import links
from moorline._transport.interface import Exchange, NotFound, Queue, Topology
from moorline.outbox import Outbox
from moorline.testing import eventually
from tests.support.peer import Detach, Peer, conclude
from tests.support.products import Artemis, BrokerJ
from tests.support.raw import Raw
from tests.support.sites import between, numbered, running
from tests.support.stores import status_when
from tests.support.tools import Gate, recovered

EVENTS = "moorline.events"
ONCE = moorline.Retry(attempts=1)
on_artemis = pytest.mark.parametrize("product", [Artemis])


@pytest.fixture
def product():
    return BrokerJ


@pytest.fixture
def peer(product, set_timings):
    set_timings(tick=0.1, flow_stop=0.2)
    with product() as peer:
        peer.create("q", exchange=EVENTS)
        peer.create("moorline.dead.s", "moorline.quarantine.s", "s")
        peer.create(exchange="s_fanout")
        yield peer


@pytest.fixture
def url(peer):
    return peer.url


@pytest.fixture
def outbox(tmp_path):
    with closing(Outbox(f"sqlite:///{tmp_path}/outbox.db")) as outbox:
        yield outbox


def bodies(peer, queue="q"):
    return [int(bytes(message.body)) for message in peer.queues[queue]]


async def test_withheld_credit_is_waited_out_on_one_link(peer, connect, outbox):
    peer.withhold_credit()
    for n in range(300):
        outbox.add("e", n, key=f"k{n % 30}")
    bus, failures = await connect(timeout=0.02), []
    async with bus.relay(outbox) as relay:
        await eventually(lambda: relay._sender)
        complain = relay._sender._complain
        relay._sender._complain = lambda error: (failures.append(error), complain(error))
        await eventually(lambda: bus.health().blocked)
        opened, tried = peer.count.copy(), len(failures)
        await eventually(lambda: len(failures) >= tried + 200)
        assert "withholds credit" in (await status_when(outbox, state="flow-stopped")).last_error
        assert (peer.count, opened["connections"], opened["transfers"]) == (opened, 1, 0)
        for _ in range(4):
            await connect()  # the other four connections are still to be had
        with pytest.raises(moorline.NotSentTimeout, match="too many connections"):
            await connect(wait=0.1)
        session = bus._link()[0]
        session.tuning = replace(session.tuning, timeout=30)
        # This outlasts the sends with 20 ms, which could expire as they go out and be repeated.
        with pytest.raises(moorline.NotSentTimeout, match="withholds credit"):
            await bus.publish("e", -1, timeout=1.5)
        peer.withhold_credit(False)
        await status_when(outbox, state="flowing", backlog=0)
    assert sorted(bodies(peer)) == list(range(300))
    assert bus.health().counters.reconnects == 0


async def test_delayed_settlement_is_not_mistaken_for_silence(peer, connect, set_timings):
    set_timings(channel=0.1)
    bus = await connect()
    await bus.publish("e", 0)
    peer.delays_settlement, links_before = True, peer.count["links"]
    publishing = asyncio.gather(*(bus.publish("e", n) for n in range(1, 5)))
    assert "delays its outcomes" in await eventually(lambda: bus.health().blocked)
    assert not bus.health()
    peer.settle_delayed()
    await publishing
    assert (bodies(peer), peer.count["links"]) == (list(range(5)), links_before)
    await eventually(bus.health)


@pytest.mark.parametrize(
    ("outcome", "error"),
    [
        ({"state": Delivery.RELEASED}, moorline.Rejected),
        ({"state": Delivery.MODIFIED}, moorline.Rejected),
        ({"state": Delivery.REJECTED}, moorline.Rejected),
        (
            {"state": Delivery.REJECTED, "condition": "amqp:resource-limit-exceeded"},
            moorline.Rejected,
        ),
        ({"state": Delivery.REJECTED, "condition": "amqp:not-found"}, moorline.Undeliverable),
        ({"state": Delivery.REJECTED, "condition": "amqp:decode-error"}, moorline.InvalidMessage),
        (
            {"state": Delivery.REJECTED, "condition": "amqp:unauthorized-access"},
            moorline.ConfigError,
        ),
        ({"state": Delivery.MODIFIED, "failed": True}, moorline.OutcomeUnknown),
        ({}, moorline.OutcomeUnknown),
    ],
)
async def test_each_outcome_has_its_error(peer, bus, outcome, error):
    peer.rejects_unroutable = True
    await bus.publish("e", 0)
    peer.script.extend([partial(conclude, **outcome)] * 100)
    with pytest.raises(error):
        await bus.publish("e", 1, timeout=1, require_subscriber=True)


async def test_a_message_without_an_outcome_is_sent_again_marked(peer, bus):
    peer.script.append(conclude)
    id = await bus.publish("e", 1)
    [message] = peer.queues["q"]
    assert (message.id, message.annotations["x-moorline-resent"]) == (id, True)


async def test_forced_detaches_lose_nothing_and_cost_no_connection(peer, bus):
    peer.create("moorline.events.s.hear", exchange=EVENTS)
    service, heard = moorline.Service("s"), set()
    service.on("e", name="hear", retry=ONCE)(lambda n: heard.add(n))
    async with bus.serve(service):
        for start in range(0, 600, 200):
            publishing = asyncio.gather(*(bus.publish("e", n) for n in range(start, start + 200)))
            await eventually(lambda: len(heard) > start)  # noqa: B023
            peer.force_detach()
            await publishing
        await eventually(lambda: heard == set(range(600)))
    assert peer.count["connections"] == 2


@pytest.mark.parametrize("declare", [True, False])
@pytest.mark.parametrize("product", [BrokerJ, Artemis])
async def test_a_retry_is_a_delivery_time_and_the_last_failure_a_dead_letter(
    peer, connect, declare
):
    bus = await connect(declare=declare)
    peer.create("moorline.events.s.fail", exchange=EVENTS, pattern="order.*")
    service, attempts = moorline.Service("s"), []
    peer._route = routed = Mock(wraps=peer._route)

    @service.on("order.*", retry=moorline.Retry(attempts=3, delay=0.1))
    def fail(context: moorline.Context):
        attempts.append((context.name, context.attempt))
        raise ValueError("on purpose")

    async with bus.serve(service):
        await bus.publish("order.created", 1)
        [letter] = await eventually(lambda: peer.queues["moorline.dead.s"])
    assert attempts == [("order.created", n) for n in (1, 2, 3)]
    assert "on purpose" in letter.annotations["x-moorline-error"]
    assert ("moorline.events::moorline.events.s.fail" in peer.addresses) == (type(peer) is Artemis)
    assert len(peer.queues["q"]) == 1
    sent = [call.args[2] for call in routed.call_args_list if "moorline" in call.args[1]]
    assert [each.ttl for each in sent] == [0] * 4


async def test_a_dead_letter_lasts_though_its_event_was_not_meant_to(peer, bus):
    peer.create(queue := "moorline.events.s.fail")
    peer.queues[queue].append(Message("1", subject="e", expiry_time=2e9, ttl=60))
    service = moorline.Service("s")
    service.on("e", name="fail", retry=ONCE)(lambda: 1 / 0)
    async with bus.serve(service):
        [letter] = await eventually(lambda: peer.queues["moorline.dead.s"])
    assert (letter.body, letter.durable, letter.ttl, letter.expiry_time) == ("1", True, 0, 0)


@pytest.mark.parametrize("condition", ["amqp:not-found", "amqp:not-allowed"])
async def test_a_detach_says_nothing_of_what_was_unsettled(peer, bus, condition):
    peer.delays_settlement = True
    publishing = asyncio.create_task(bus.publish("e", 1))
    await eventually(lambda: peer.queues["q"])
    peer.delays_settlement = False
    peer.force_detach(condition)
    await publishing
    assert [each.annotations.get("x-moorline-resent") for each in peer.queues["q"]] == [None, True]


async def test_a_caller_without_credit_holds_up_no_other(peer, bus, connect):
    service, stalled = moorline.Service("s"), await connect()
    service.method(lambda: "pong", name="ping", idempotent=True)
    async with bus.serve(service):
        await stalled.client("s").call("ping")
        peer.starve(but="s")
        waiting = asyncio.create_task(stalled.client("s").call("ping"))
        await eventually(lambda: bus.health().counters.handled == 2)
        assert await bus.client("s", timeout=10).call("ping") == "pong"
        assert not waiting.done()
        peer.withhold_credit(False)
        assert await waiting == "pong"


async def test_a_queue_without_credit_holds_up_no_other_request(peer, bus):
    await bus.client("q").cast("m")
    peer.starve(but="s")
    await bus.client("s").cast("m")  # by its confirm, the client knows
    waiting = asyncio.create_task(bus.client("q").cast("m"))
    assert await eventually(lambda: bus.health().blocked) == "it withholds credit for 'q'"
    await bus.client("s", timeout=5).cast("m")
    assert not waiting.done()
    peer.withhold_credit(False)
    await waiting
    assert len(peer.queues["q"]) == 2


async def test_events_that_waited_for_credit_keep_their_order(peer, bus):
    peer.withhold_credit()
    publishing = asyncio.gather(*(bus.publish(f"e{n % 7}", n) for n in range(250)))
    await eventually(lambda: bus.health().blocked)
    peer.withhold_credit(False)
    await publishing
    assert bodies(peer) == list(range(250))


async def test_more_queues_than_links_are_all_reached(peer, bus):
    peer.create(*(names := [f"q{n}" for n in range(120)]))
    await asyncio.gather(*(bus.client(each).cast("m") for each in names))
    await bus.client("q").cast("m")
    assert all(len(peer.queues[each]) == 1 for each in names)
    await eventually(lambda: len(peer._incoming) <= 100)


async def test_a_denial_that_names_no_message_is_traced_to_its_own(peer, bus):
    route = peer._route

    def deny(delivery, name, message):
        if message.subject == "denied":
            raise Detach("amqp:unauthorized-access", "Permission ACTION(publish) is denied")
        route(delivery, name, message)

    peer._route = deny
    sends = (bus.publish(name, n, timeout=5) for n, name in enumerate(["e", "denied", "e", "f"]))
    results = await asyncio.gather(*sends, return_exceptions=True)
    assert [type(each) for each in results] == [str, moorline.ConfigError, str, str]
    assert set(bodies(peer)) == {0, 2, 3}


async def test_a_full_queue_is_a_rejection_and_no_lost_confirm(peer, bus):
    peer.rejects_unroutable, peer.full = True, {"q"}
    peer.create("roomy", exchange=EVENTS)
    with pytest.raises(moorline.Rejected):
        await bus.publish("e", timeout=2)
    assert (peer.count["transfers"], len(peer.queues["roomy"])) == (1, 0)


@on_artemis
async def test_looking_for_a_queue_does_not_create_it(peer, bus):
    service, before = moorline.Service("s"), (set(peer.queues), set(peer.exchanges))
    service.on("e", name="new")(lambda: None)
    with pytest.raises(moorline.ConfigError, match=r"no queue 'moorline.events.s.new'"):
        await bus.serve(service).__aenter__()
    connection = bus._link()[0].consuming.connection
    for topology in (
        Topology(queues=(Queue("theirs", passive=True),)),
        Topology((Exchange("theirs", "topic", passive=True),)),
    ):
        with pytest.raises(NotFound, match="'theirs'"):
            await connection.declare(topology)
    await eventually(lambda: (set(peer.queues), set(peer.exchanges)) == before)


@on_artemis
@pytest.mark.parametrize(
    "setting", [{"filter": "a = 1"}, {"enabled": False}, {"purgeOnNoConsumers": True}]
)
async def test_a_queue_that_would_drop_what_it_accepts_is_refused(peer, bus, setting):
    peer.create("moorline.events.s.h", exchange=EVENTS)
    peer.settings["moorline.dead.s"] = setting
    service = moorline.Service("s")
    service.on("e", name="h")(lambda: None)
    with pytest.raises(
        moorline.ConfigError, match=f"drop.*'moorline.dead.s', whose {min(setting)}"
    ):
        await bus.serve(service).__aenter__()


@on_artemis
async def test_a_login_that_may_not_manage_looks_with_a_link(peer, bus):
    peer.lets_manage = peer.auto_creates = False
    await bus.publish("e", 1)
    with pytest.raises(moorline.ConfigError, match="no exchange 'nobody_fanout'"):
        await bus.client("nobody").broadcast("m")
    assert bodies(peer) == [1]


@on_artemis
async def test_only_a_requeue_while_consuming_is_a_failed_delivery(peer, bus):
    await bus.publish("e", 1)
    connection, counts = bus._link()[0].publishing.connection, []
    for stopping in [False] + [True] * 11:
        receiver, deliveries = await connection.receiver("q"), asyncio.Queue()
        await receiver.consume(deliveries.put_nowait, 1)
        delivery = await asyncio.wait_for(deliveries.get(), 5)
        counts.append(delivery.redeliveries)
        if stopping:
            await receiver.cancel()
        receiver.requeue(delivery.tag)
        await receiver.close()
    assert counts == [0] + [1] * 11


async def test_a_watcher_needs_no_queue(bus):
    async with bus.watch("order.*") as events:
        await bus.publish("other")
        await bus.publish("order.created", 1, headers={"h": 2})
        event = await anext(events)
    assert (event.name, event.payload, event.headers) == ("order.created", 1, {"h": 2})


async def test_a_call_is_answered_at_a_reply_address_that_changes(peer, connect):
    service, gate, reloads = moorline.Service("s"), Gate(), []
    service.method(gate.wait, idempotent=True)
    service.method(lambda: reloads.append(1), name="reload", idempotent=True)
    worker, caller = await connect(), await connect()
    async with worker.serve(service):
        await caller.client("s").broadcast("reload")
        await eventually(lambda: reloads)
        call = asyncio.create_task(caller.client("s").call("wait"))
        await gate.reached()
        peer.disconnect()
        await recovered(caller, 2)
        gate.open()
        assert await call is None
    with pytest.raises(moorline.Undeliverable):
        await worker.client("nobody", timeout=10).cast("m")


async def test_with_an_inbox_an_unmarked_redelivery_does_not_run_twice(peer, connect, tmp_path):
    service, gate = moorline.Service("s"), Gate()
    service.method(gate.wait)
    first, second = await connect(), await connect()
    inbox = f"sqlite:///{tmp_path}/inbox.db"
    async with first.serve(service, inbox=inbox), second.serve(service, inbox=inbox):
        call = asyncio.create_task(first.client("s").call("wait"))
        await gate.reached()
        peer.force_detach()
        await eventually(lambda: first.health() and second.health())
        gate.open()
        assert (await call, len(gate.arrived)) == (None, 1)


@pytest.mark.parametrize(
    ("register", "reason"),
    [
        (lambda s: s.on("e", name="h"), r"broker cannot delay a retry.*attempts=1"),
        (lambda s: s.on("e", name="h", retry=ONCE, single_active=True), "one consumer at a time"),
        (lambda s: s.on("e", name="h", retry=ONCE, ordered=True), "In place of ordered"),
        (lambda s: s.every(1, name="h"), "A schedule needs RabbitMQ"),
        (lambda s: s.on("e", name="new", retry=ONCE), r"no queue 'moorline.events.s.new'.*create"),
        (lambda s: partial(s.method, name="m"), r"mark a request.*inbox"),
    ],
)
@pytest.mark.parametrize("product", [Peer])
async def test_what_the_broker_cannot_give_is_refused_at_the_start(peer, bus, register, reason):
    peer.create("moorline.events.s.h", exchange=EVENTS)
    register(service := moorline.Service("s"))(lambda: None)
    with pytest.raises(moorline.ConfigError, match=reason):
        await bus.serve(service).__aenter__()


async def test_what_cannot_be_known_is_refused(peer, bus, connect):
    with pytest.raises(moorline.ConfigError, match="would accept and drop"):
        await bus.publish("e", require_subscriber=True)
    with pytest.raises(moorline.ConfigError, match="cannot count"):
        await bus.dead_letters("s").list()
    with pytest.raises(moorline.ConfigError, match="option hostname"):
        await connect(peer.url.replace("/?", "/vhost?"))
    with pytest.raises(moorline.ConfigError, match="does not offer PLAIN"):
        await connect(peer.url.partition("?")[0])
    assert peer.count["transfers"] == 0


async def test_a_link_parks_only_where_the_broker_tells_it_to(peer, moorline_broker):
    peer.create("sink", exchange="x", pattern="wanted")
    up = moorline_broker.url
    for link, reason in (
        (between(up, peer.url), 'unroutable = "drop"'),
        (between(up, peer.url, queue="q"), "see its demand"),
        (between(peer.url, up), "buffer and its record"),
    ):
        async with links.Runner([link]) as runner:
            assert reason in str(await eventually(lambda: runner.refusals.get("l")))
    async with running(between(up, peer.url, unroutable="drop")):
        await Raw(up).publish("x", "wanted", *numbered(200))
        await eventually(lambda: len(peer.queues["sink"]) == 200)
    assert bodies(peer, "sink") == list(range(200))

    peer.rejects_unroutable = True
    async with running(between(up, peer.url)):
        await Raw(up).publish("x", "unwanted", b"1")
        await eventually(lambda: Raw(up).holds("moorline.dead.link.l", ready=1))
