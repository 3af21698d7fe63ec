"""Processes of the release and of today's code, on the same queues and tables at once."""

import asyncio
import itertools

import pytest

import moorline
from moorline.testing import eventually
from tests.formats.broker import opened, plain, resent, wait_for
from tests.formats.scenarios import CALLS, OUTCOMES, reply_to, started
from tests.support.joining import joined_fixture  # noqa: F401
from tests.support.ordering import overtaken

on_postgresql = pytest.mark.parametrize("db_url", ["postgresql"], indirect=True)


@pytest.fixture(params=["old first", "new first"])
def pair(request, old, new):
    return (old, new) if request.param == "old first" else (new, old)


def test_each_version_calls_casts_broadcasts_and_publishes_to_each(old, new, broker):
    apps = {"old": old.connect(broker.url), "new": new.connect(broker.url)}
    for name, app in apps.items():
        app.serve(server=name)
        app.watch("order.*")

    for (sender, app), server in itertools.product(apps.items(), apps):
        for name, outcome in OUTCOMES.items():
            method, arguments, options = CALLS[name]
            assert app.send("call", method, arguments, server=server, **options) == outcome
        app.send("cast", "charge", {"order": f"{sender} to {server}"}, server=server)
        app.send("cast", "charge", {"order": f"bad {sender} to {server}"}, server=server)
        started(apps[server], f"{sender} to {server}")
        assert started(apps[server], "refund")[-1]["request_context"] == {"user": "ann"}

    for sender, app in apps.items():
        app.send("broadcast", "charge", {"order": f"{sender} to all"})
        app.publish("order.placed", sender, id=sender, key="k", headers={"n": 1})
        for other in apps.values():
            started(other, f"{sender} to all")
            event = other.watched()
            seen = [event[each] for each in ("name", "payload", "id", "key", "headers")]
            assert seen == ["order.placed", sender, sender, "k", {"n": 1}]

    wait_for(lambda: len(apps["old"].dead_letters()) == 4)
    letters = [sorted(app.dead_letters(), key=str) for app in apps.values()]
    assert letters[0] == letters[1]
    assert {each["error"] for each in letters[0]} == {"ValueError: card declined"}


def test_an_ordered_queue_of_the_release_keeps_its_backlog_and_gains_the_guarantee(
    old, new, broker
):
    released, today = old.connect(broker.url), new.connect(broker.url)
    released.serve_in_order()
    released.stop()
    for n in range(40):
        released.publish("step", n, key=str(n % 2))
    released.serve_in_order()
    today.serve_in_order()
    today.repair()
    stopping = released.begin("stop")
    assert today.in_order() == []
    released.repair()
    released.outcome(stopping)
    wait_for(lambda: len(released.in_order() + today.in_order()) == 40)
    assert list(overtaken(released.in_order() + today.in_order(), 40, 2)) == []


@on_postgresql
def test_a_shared_inbox_runs_nothing_twice(proxy, pair, broker, database):
    """One worker is cut off from the broker, and the other gets copies of all that it took."""
    first = pair[0].connect(broker.cluster.url_for(proxy.address, vhost=broker.vhost))
    second = pair[1].connect(broker.url)
    second.repair()
    first.serve(inbox=database.url, transactional=True)
    replies, calls = broker.add_queue("test.replies"), {}
    broker.add_queue("shop.test")
    for order in ("done-call", "slow-call"):
        second.begin("send", "call", "charge", {"order": order}, server="test", timeout=600)
        call = broker.take("shop.test", order)
        body = call["body"].replace(call["reply_to"], replies)
        calls[order] = call | {"routing_key": "shop", "reply_to": replies, "body": body}

    def publish(*events):
        for name, order in events:
            second.publish(f"order.{name}", order, id=order)

    broker.publish(*calls.values())
    publish(*(events := [("placed", "done"), ("placed", "slow"), ("paid", "slow-payment")]))
    wait_for(lambda: len(first.runs()) == 5)
    reply_to(broker, calls["done-call"])
    second.serve(inbox=database.url, transactional=True)
    proxy.refuse()
    broker.publish(*map(resent, calls.values()))
    publish(*events, ("placed", "last event"), ("paid", "last payment"))
    broker.publish(plain("", "shop", '{"method": "look_up", "args": {"order": "last cast"}}'))
    wait_for(lambda: len(second.finished()) >= 3)
    first.repair()

    for order, call in calls.items():
        assert opened(reply_to(broker, call))["result"] == {"order": order, "cents": 7}
    proxy.resume()
    second.stop()
    assert first.finished() == ["done", "done-call", "slow", "slow-call", "slow-payment"]
    assert second.finished() == ["last cast", "last event", "last payment"]


def test_a_rolling_upgrade_under_load_fails_no_call_and_loses_nothing(old, new, broker):
    workers = [process.connect(broker.url) for process in (old, old, new, new)]
    callers = [process.connect(broker.url) for process in (old, new)]

    def start(worker):
        worker.serve()
        wanted = set(itertools.product(("call", "cast", "event"), "01"))
        wait_for(lambda: {tuple(each.split("-")[:2]) for each in worker.finished()} == wanted)

    workers[0].serve()
    loads = [caller.begin("load", number) for number, caller in enumerate(callers)]
    start(workers[1])
    for leaving, coming in zip(workers[:2], workers[2:], strict=True):
        start(coming)
        leaving.stop()
    for caller in callers:
        caller.end_load()
    sent = [
        each for caller, load in zip(callers, loads, strict=True) for each in caller.outcome(load)
    ]

    def finished():
        return [order for worker in workers for order in worker.finished()]

    wait_for(lambda: set(finished()) == set(sent) or callers[1].dead_letters())
    assert callers[1].dead_letters() == []
    requests = [order for order in finished() if not order.startswith("event")]
    assert len(requests) == len(set(requests))


async def test_joined_calls_run_once_while_workers_of_both_versions_come_and_go(
    joined, old, broker
):
    shop, ran, sent, is_over = moorline.Service("shop"), [], [], False
    released = [old.connect(broker.url) for _ in range(2)]

    @shop.method
    async def charge(order: str) -> dict[str, str]:
        ran.append(order)
        return {"order": order}

    async def lane(client):
        while not is_over:
            sent.append(order := str(len(sent)))
            assert (await client.call("charge", order=order))["order"] == order

    async def until_more(count):
        before = count()
        await eventually(lambda: count() > before + 100, 60)

    await asyncio.to_thread(released[0].serve)
    async with moorline.connect(broker.url) as bus, asyncio.TaskGroup() as tasks:
        for _ in range(32):
            tasks.create_task(lane(bus.client("shop")))
        for leaving, coming in (released, released[::-1]):
            async with moorline.connect(broker.url) as today, today.serve(shop):
                await asyncio.to_thread(leaving.stop)
                await until_more(lambda: joined.calls)
                await asyncio.to_thread(coming.serve)
            await until_more(lambda: len(sent))
        is_over = True
    assert sorted(ran + released[0].finished() + released[1].finished()) == sorted(sent)


@on_postgresql
def test_a_relay_sends_the_other_versions_rows_and_hands_over_to_it(pair, broker, database):
    first, second = (process.connect(broker.url) for process in pair)
    for app in (first, second):
        app.open_outbox(database.url)
    broker.channel.exchange_declare("moorline.events", "topic", durable=True)
    events = broker.add_queue("test.events", "moorline.events", "order.#")

    def relay_from(writer, *orders):
        for order in orders:
            writer.outbox("add", "order.placed", order, id=order, key="k", headers={"n": 1})
        for order in orders:
            event = broker.take(events)
            assert (event["message_id"], event["body"]) == (order, f'"{order}"')
            assert event["headers"].items() >= {"n": 1, "x-moorline-key": "k"}.items()

    first.relay()
    wait_for(lambda: first.relay_state() == second.outbox("status")["state"] == "flowing")
    second.relay()
    relay_from(second, "1", "2", "3")
    assert (first.relay_state(), second.relay_state()) == ("flowing", "standby")
    first.stop_relay()
    relay_from(first, "4", "5", "6")
    wait_for(lambda: not first.outbox("status")["backlog"])


@on_postgresql
def test_an_old_relay_leaves_new_kinds_of_row_to_a_new_one(old, new, broker, database):
    old, new = old.connect(broker.url), new.connect(broker.url)
    for app in (old, new):
        app.open_outbox(database.url)
    broker.channel.exchange_declare("moorline.events", "topic", durable=True)
    events, theirs = broker.add_queue("test.events", "moorline.events", "#"), "test.theirs"
    broker.add_queue(theirs)
    old.relay()
    new.outbox("send", "1", queue=theirs)
    new.outbox("add", "order.placed", "2", codec="text")
    old.outbox("add", "order.placed", "3")
    assert broker.take(events)["body"] == '"3"'
    wait_for(lambda: not old.outbox("status")["backlog"])
    assert new.outbox("status")["backlog"] == 2

    new.relay()
    assert (broker.take(theirs)["body"], broker.take(events)["body"]) == ('"1"', "2")
    old.outbox("add", "order.placed", "4")
    assert broker.take(events)["body"] == '"4"'
    wait_for(lambda: (old.relay_state(), new.outbox("status")["backlog"]) == ("standby", 0))


def test_the_release_handles_what_is_delayed_and_never_risks_a_second_run(old, new, broker):
    worker, sender = old.connect(broker.url), new.connect(broker.url)
    worker.serve()
    sender.publish("order.placed", "event", key="k", delay=0.2)
    sender.send("cast", "look_up", {"order": "idempotent"}, delay=0.2)
    sender.send("cast", "charge", {"order": "ordinary"}, delay=0.2)
    [run] = started(worker, "event")
    assert (run["name"], run["key"], run["headers"]) == ("order.placed", "k", {})
    started(worker, "idempotent")
    wait_for(lambda: len(worker.dead_letters()) == 1)
    assert len(worker.runs()) == 2
