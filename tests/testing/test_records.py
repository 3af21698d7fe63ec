from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from unittest.mock import ANY

import pytest

import moorline
from moorline.outbox import Outbox
from moorline.testing import eventually


@dataclass
class Order:
    id: int
    total: Decimal


class Reversed(moorline.Codec):
    def encode(self, value):
        return value.encode()[::-1]

    def decode(self, body, annotation):
        return body[::-1].decode()


def names(records):
    return [each.name for each in records]


async def test_each_kind_is_recorded_once_without_replies_retries_or_dead_letters(
    moorline_bus, moorline_broker, tmp_path
):
    bus, broker, shop = moorline_bus, moorline_broker, moorline.Service("shop")
    shop.method(lambda sku: 1, name="reserve")
    shop.on("order.*", name="h", retry=moorline.Retry(attempts=2))(lambda: 1 / 0)
    broker.add_queue("legacy", "old")
    async with bus.serve(shop), bus.watch():
        await bus.publish("order.paid", 1, key="k", require_subscriber=True)
        await bus.client("shop").call("reserve", sku="a")
        await bus.client("shop").cast("reserve", sku="b")
        await bus.client("shop").broadcast("reserve", sku="c")
        await bus.send(2, queue="legacy")
        await bus.send(3, exchange="old", routing_key="a.b", name="thing")
        with pytest.raises(moorline.Undeliverable):
            await bus.client("nobody", timeout=0.01).cast("m")
        await broker.advance(60)
        await bus.dead_letters("shop").replay()
        with closing(Outbox(f"sqlite:///{tmp_path}/db")) as outbox:
            outbox.add("stock.low")
            async with bus.relay(outbox):
                await eventually(lambda: broker.published("stock.*"))
    assert names(broker.published()) == ["order.paid", "stock.low"]
    assert [(each.payload, each.key) for each in broker.published("order.*")] == [(1, "k")]
    assert [each.payload for each in broker.casts("shop.reserve")] == [{"sku": "b"}, {"sku": "c"}]
    assert (names(broker.calls()), names(broker.sent())) == (["shop.reserve"], ["legacy", "thing"])
    broker.assert_called("shop.*", {"sku": "a"}, times=1)
    broker.assert_cast("nobody.m", times=0)
    for pattern in ("old", "a.*", "thing"):
        broker.assert_sent(pattern, 3)
    broker.clear_records()
    assert broker.published() == []


async def test_a_copy_after_a_lost_confirm_is_not_counted(moorline_bus, moorline_broker):
    def accept_and_drop(message):
        type(moorline_broker)._on_accepted(moorline_broker, message)
        if message.routing_key == "e":
            del moorline_broker._on_accepted
            moorline_broker.disconnect()

    moorline_broker._on_accepted = accept_and_drop
    await moorline_bus.publish("e", id="same")
    assert moorline_bus.health().counters.resent == 1
    moorline_broker.assert_published("e", times=1)
    await moorline_bus.publish("e", id="same")
    moorline_broker.assert_published("e", times=2)


@pytest.mark.parametrize("codec", ["json", "msgpack", "cloudevents", "celery"])
def test_a_payload_may_be_expected_as_it_was_given(moorline_blocking_bus, moorline_broker, codec):
    moorline_broker.add_queue("q")
    order = Order(1, Decimal("2.50"))
    moorline_blocking_bus.send({"order": order}, queue="q", codec=codec, name="n")
    moorline_broker.assert_sent("q", {"order": order})
    moorline_broker.assert_sent("q", {"order": {"id": ANY, "total": Decimal("2.50")}})
    moorline_broker.assert_sent("q", {"order": Order(2, order.total)}, times=0)


def test_text_bytes_and_a_codec_of_ones_own_are_decoded(moorline_blocking_bus, moorline_broker):
    for payload, codec in (("1", "text"), (b"1", "bytes"), ("ab", Reversed())):
        moorline_blocking_bus.publish("e", payload, codec=codec)
    assert [each.payload for each in moorline_broker.published()] == ["1", b"1", b"ba"]
    moorline_broker.assert_published("e", "ab", codec=Reversed())


def test_a_failure_shows_what_was_sent_and_where_it_differs(moorline_blocking_bus, moorline_broker):
    def failure(*arguments, **options):
        with pytest.raises(AssertionError) as raised:
            moorline_broker.assert_published(*arguments, **options)
        return str(raised.value)

    assert failure("order.paid").endswith("at least once, but found it 0 times. Nothing was sent.")
    moorline_blocking_bus.publish("order.paid", Order(1, Decimal(2)), headers={"tenant": "a"})
    assert "There was only:\n  published 'order.paid' {'id': 1," in failure("order.payed")
    assert "payload['id'] is 1, not 7" in failure("order.*", Order(7, Decimal(2)))
    assert "payload['total'] was not expected" in failure("order.*", {"id": 1})
    assert "headers['user'] is missing" in failure("#", headers={"tenant": "a", "user": "b"})
    assert "0 times, but found it once" in failure("order.paid", times=0)
