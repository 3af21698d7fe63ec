"""Queues and messages, against the literals: today's code writes the same, and reads them."""

import pytest

from tests.formats import scenarios
from tests.formats.broker import opened, wait_for
from tests.formats.literals import assert_matches, load
from tests.formats.scenarios import OUTCOMES, PLACED, RETRY, SHIPPED

on_each_protocol = pytest.mark.parametrize(
    "protocol", ["amqp", pytest.param("amqp10", marks=pytest.mark.amqp10)]
)


@on_each_protocol
def test_queues_requests_and_events_are_written_as_before(release, new, broker, protocol):
    frozen = load(release, "sending")
    # No other process declares or reads a watcher's queue, so how it is fed and bounded is free.
    # test_mixed_pool.py checks that a watcher sees the other version's events.
    del frozen["topology"]["queues"]["moorline.watch.HEX"]["arguments"]
    del frozen["topology"]["bindings"]["moorline.events | order.# | moorline.watch.HEX"]
    assert_matches(scenarios.sending(new, broker, protocol), frozen)


def test_frozen_requests_and_events_are_run_answered_and_moved_as_before(release, new, broker):
    given = load(release, "sending")
    assert_matches(scenarios.serving(new, broker, given), load(release, "serving"), given)


def test_frozen_replies_mean_what_they_did(release, new, broker):
    frozen = load(release, "sending")
    replies = load(release, "serving")["replies"]
    broker.declare(frozen["topology"])
    app = new.connect(broker.url)

    def answer(*replies):
        call = app.begin("send", "call", "charge", {})
        request = broker.take("shop")
        for reply in replies:
            body = reply["body"].replace(opened(reply)["_msg_id"], request["message_id"])
            broker.publish(reply | {"routing_key": request["reply_to"], "body": body})
        return app.outcome(call)

    assert {name: answer(replies[name]) for name in OUTCOMES} == OUTCOMES
    assert answer(replies["sign of life"], replies["note"], replies["call"]) == OUTCOMES["call"]
    assert answer(load(release, "abandoning")["reply"]) == ["OutcomeUnknown"]


@on_each_protocol
def test_frozen_queues_are_served_with_all_that_waits_in_them(release, new, broker, protocol):
    sending, serving = load(release, "sending"), load(release, "serving")
    moved = serving["moved"]
    broker.declare(sending["topology"])
    broker.declare(serving["topology"])
    broker.publish(serving["ballast"] | {"expiration": None})
    broker.publish(sending["sent"]["cast"], sending["sent"]["event"])
    broker.publish(moved["retry"] | {"expiration": "1"})
    broker.publish(moved["suspect event"], moved["suspect cast"])
    broker.publish(moved["dead event"], moved["cast not run"], moved["replayed cast"])
    app = new.connect(scenarios.over(protocol, broker.url))
    app.repair()
    app.serve()

    [letter, _] = wait_for(lambda: len(letters := app.dead_letters()) == 2 and letters)
    headers = moved["dead event"]["headers"]
    assert letter == {
        "id": headers["x-moorline-dead-id"],
        "message_id": "it's é",
        "name": "order.shipped",
        "queue": SHIPPED,
        "error": "ValueError: card declined",
        "traceback": headers["x-moorline-traceback"],
        "attempts": 1,
        "worker": headers["x-moorline-worker"],
        "time": headers["x-moorline-dead-at"],
        "headers": {"n": 1},
        "body": '"bad-event"',
    }
    assert len(app.replay()) == 2
    wait_for(lambda: len(app.finished()) >= 8)
    app.stop()
    assert sorted(
        (run["order"], run["name"], run["attempt"], run["key"]) for run in app.runs()
    ) == [
        ("again", "charge", 1, None),
        ("bad-cast", "charge", 1, None),
        ("bad-event", "order.shipped", 1, None),
        ("bad-retry", "order.placed", 2, "k"),
        ("cast-é", "charge", 1, None),
        ("event-é", "order.placed", 1, "k"),
        ("slow-cast", "look_up", 1, None),
        ("slow-event", "order.placed", 1, None),
    ]
    assert app.dead_letters() == []


def test_a_frozen_retry_keeps_its_count_and_a_frozen_retry_queue_takes_more(release, new, broker):
    sending, serving = load(release, "sending"), load(release, "serving")
    broker.declare(sending["topology"])
    broker.declare(serving["topology"])
    broker.publish(serving["moved"]["retry"] | {"expiration": "1"})
    app = new.connect(broker.url)
    app.serve()
    [letter] = wait_for(app.dead_letters)
    assert (letter["name"], letter["queue"], letter["attempts"]) == ("order.placed", PLACED, 2)
    broker.publish(sending["sent"]["event to retry"])
    wait_for(lambda: broker.count(RETRY) == 1)
