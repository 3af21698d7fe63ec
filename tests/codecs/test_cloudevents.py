"""Against the cloudevents package, in both directions and both modes, through RabbitMQ."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from cloudevents.core.bindings import amqp, rabbitmq
from cloudevents.core.v1.event import CloudEvent

import moorline
from moorline._transport.interface import Queue
from moorline.testing import eventually
from tests.support.tools import waiting_dead

TIME = datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC)


@dataclass
class Order:
    price: Decimal


def event(data, kind="application/json", **more):
    attributes = {"id": "1", "source": "/shop", "type": "order.placed", "time": TIME, "tenant": "t"}
    return CloudEvent(attributes | {"specversion": "1.0", "datacontenttype": kind} | more, data)


async def send(raw, message):
    if isinstance(message, amqp.AMQPMessage):
        body, headers = message.application_data, message.application_properties
        kind = message.properties.get("content-type")
    else:
        body, headers, kind = message.body, message.headers, message.content_type
    await raw.publish("", "q", body, headers=headers, content_type=kind)


@pytest.fixture(autouse=True)
async def queue(raw):
    await raw.declare(Queue("q"))


async def test_what_the_sdk_writes_is_read_in_either_mode(bus, raw):
    service, got = moorline.Service("s"), []

    @service.consume("q", "order.*", codec="cloudevents", concurrency=1)
    def placed(order: Order, context: moorline.Context):
        shown = {name: context.headers[name] for name in ("source", "time", "tenant")}
        got.append((order, context.id, context.name, shown))

    @service.consume("q", "other", codec="cloudevents", concurrency=1)
    def other(data):
        got.append(data)

    writers = [
        *(amqp.to_binary_event, amqp.to_structured_event),
        *(rabbitmq.to_binary_event, rabbitmq.to_structured_event),
    ]
    async with bus.serve(service):
        for write in writers:
            await send(raw, write(event({"price": 1.1})))
            await send(raw, write(event(b"\xff", "application/octet-stream", type="other")))
            await send(raw, write(event("héllo", "text/plain", type="other")))
        await raw.publish("", "q", b"{}")
        [letter] = await waiting_dead(bus, "s", 1)
        await eventually(lambda: len(got) == 12)
    shown = {"source": "/shop", "time": "2030-01-02T03:04:05Z", "tenant": "t"}
    assert got == [(Order(Decimal("1.1")), "1", "order.placed", shown), b"\xff", "héllo"] * 4
    assert "it is not a CloudEvent: it has no specversion" in letter.error


@pytest.mark.parametrize("options", [{}, {"structured": True}, {"prefix": "ce-"}])
async def test_the_sdk_reads_what_is_written(bus, raw, options):
    codec = moorline.CloudEvents(source="/shop", **options)
    for data in ({"n": 1}, b"\xff"):
        id = await bus.send(data, queue="q", codec=codec, name="placed", headers={"subject": "s"})
        sent = await raw.take("q")
        if "prefix" in options:
            read = rabbitmq.from_rabbitmq_event(
                rabbitmq.RabbitMQMessage(sent.headers, sent.content_type, sent.body)
            )
        else:
            properties = {"content-type": sent.content_type}
            read = amqp.from_amqp_event(amqp.AMQPMessage(properties, sent.headers or {}, sent.body))
        seen = read.get_id(), read.get_source(), read.get_type(), read.get_subject()
        assert (*seen, read.get_data()) == (id, "/shop", "placed", "s", data)
        assert abs(read.get_time() - datetime.now(UTC)).total_seconds() < 600


async def test_to_an_inbox_an_event_is_its_source_and_its_id(bus, raw, tmp_path):
    service, got = moorline.Service("s"), []

    @service.consume("q", codec="cloudevents", concurrency=1)
    def hear(data: dict[str, int]):
        got.append(data["n"])

    async with bus.serve(service, inbox=f"sqlite:///{tmp_path}/inbox.db"):
        for n, source in enumerate(("/a", "/a", "/b")):
            await send(raw, amqp.to_binary_event(event({"n": n}, source=source)))
        await eventually(lambda: 2 in got)
    assert got == [0, 2]
