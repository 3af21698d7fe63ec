import asyncio
import re
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from opentelemetry.trace import SpanKind, StatusCode

import moorline
from moorline import telemetry
from moorline.outbox import Outbox
from moorline.testing import eventually

TRACEPARENT = f"00-{'a' * 32}-{'b' * 16}-01"


def named(spans, start):
    return [each for each in spans.get_finished_spans() if each.name.startswith(start)]


def linked(span):
    return [each.context.span_id for each in span.links]


def points(metric, *names):
    """Its counts, by the values of some attributes."""
    return {
        tuple(map(each.attributes.get, names)): getattr(each, "count", None) or each.value
        for each in metric.data.data_points
    }


async def test_a_call_on_rabbitmq_is_sent_processed_and_settled(spans, url):
    service, server = moorline.Service("shop"), urlsplit(url)
    service.method(lambda: 1, name="m")
    async with moorline.connect(url) as bus, bus.serve(service):
        await bus.client("shop").call("m")
        await eventually(lambda: named(spans, "ack"))
    [call], [process], [ack] = (named(spans, f"{op} shop") for op in ("call", "process", "ack"))
    found = [(s.kind, s.attributes["messaging.operation.type"]) for s in (call, process, ack)]
    assert found == [
        (SpanKind.PRODUCER, "send"),
        (SpanKind.CONSUMER, "process"),
        (SpanKind.CLIENT, "settle"),
    ]
    assert linked(process) == linked(ack) == [call.context.span_id]
    for span in (call, process, ack):
        attributes = span.attributes
        assert attributes["messaging.destination.name"] == "shop"
        assert attributes["server.address"] == server.hostname
        assert attributes["server.port"] == server.port
        assert attributes.get("messaging.rabbitmq.message.delivery_tag") == (
            span is not call or None
        )
        assert span.status.status_code is StatusCode.UNSET
        assert not re.search("guest|body.size|error.type|temporary", span.to_json())


async def test_a_relays_send_links_to_the_create_span(spans, moorline_bus, tmp_path):
    with closing(Outbox(f"sqlite:///{tmp_path}/db")) as outbox:
        outbox.add("e")
        async with moorline_bus.relay(outbox):
            [send] = await eventually(lambda: named(spans, "send"))
        outbox.add("e", headers={"traceparent": TRACEPARENT})
    [create] = named(spans, "create")
    assert (create.kind, send.kind) == (SpanKind.PRODUCER, SpanKind.CLIENT)
    assert linked(send) == [create.context.span_id]


async def test_a_context_that_the_sender_gave_is_kept(spans, moorline_bus, moorline_broker):
    await moorline_bus.publish("e", headers={"traceparent": TRACEPARENT})
    moorline_broker.assert_published("e", headers={"traceparent": TRACEPARENT})
    [publish] = spans.get_finished_spans()
    assert (publish.kind, linked(publish)) == (SpanKind.CLIENT, [int("b" * 16, 16)])


async def test_a_consumers_destination_is_the_first_route_and_its_queue(
    spans, moorline_bus, moorline_broker
):
    service = moorline.Service("s")

    @service.on("order.*")
    async def h():
        raise ValueError("no postgresql://app:hunter2@db/shop")

    with spans.tracer.start_as_current_span("serving") as ambient:
        worker = await moorline_bus.serve(service).__aenter__()
    await moorline_bus.publish("order.paid")
    await moorline_broker.advance(1)
    await worker.stop()
    [publish], runs = named(spans, "publish"), named(spans, "process moorline.events.s.h")
    assert [each.attributes["messaging.destination.name"] for each in runs] == [
        "moorline.events:order.paid:moorline.events.s.h"
    ] * 2
    assert linked(runs[1]) == [publish.context.span_id, ambient.get_span_context().span_id]
    assert runs[0].status.description == "no postgresql://app:***@db/shop"
    assert [event.attributes["exception.type"] for event in runs[0].events] == ["ValueError"]
    assert "hunter2" not in runs[0].to_json()


async def test_temporary_queues_are_marked_and_stay_out_of_names(
    spans, moorline_bus, moorline_broker
):
    service = moorline.Service("s")
    service.method(lambda: None, name="m")
    moorline_broker.add_queue("amq.gen-Xy")
    async with moorline_bus.serve(service):
        await moorline_bus.client("s").broadcast("m")
        await moorline_bus.send(1, queue="amq.gen-Xy", correlation_id="c")
        await moorline_broker.wait_idle()
    assert {
        each.name: each.attributes.get("messaging.destination.temporary")
        for each in spans.get_finished_spans()
    } == {"broadcast s_fanout": None, "process s": True, "ack s": True, "send": True}
    assert named(spans, "send")[0].attributes["messaging.message.conversation_id"] == "c"


async def test_a_message_that_never_runs_or_outlives_its_channel_is_settled_too(
    spans, moorline_bus, moorline_broker
):
    service, started = moorline.Service("s"), asyncio.Event()

    @service.on("e")
    async def h(n: int):
        started.set()
        await asyncio.Event().wait()

    async with moorline_bus.serve(service, grace=0):
        await moorline_bus.publish("e", b"{", codec="bytes")
        await moorline_broker.wait_idle()
        assert (len(named(spans, "ack moorline.events.s.h")), named(spans, "process")) == (1, [])
        await moorline_bus.publish("e", 1)
        await started.wait()
        moorline_broker.stop()
        await eventually(lambda: not moorline_bus.health().ok)
    assert named(spans, "process")[0].attributes["error.type"] == "CancelledError"
    assert named(spans, "nack")[0].status.description == "the broker had taken the message back"


def test_the_body_size_is_given_on_request(spans, moorline_blocking_bus):
    telemetry.enable_tracing(spans.provider, body_size=True)
    moorline_blocking_bus.publish("e", 123)
    assert spans.get_finished_spans()[0].attributes["messaging.message.body.size"] == 3


async def test_metrics_count_failures_by_type_and_take_nothing_from_messages(
    measured, moorline_bus, moorline_broker
):
    service = moorline.Service("s")
    service.method(lambda: None, name="m")
    service.on("#", name="h", retry=moorline.Retry(attempts=1))(lambda n: 1 / n)
    async with moorline_bus.serve(service):
        await moorline_bus.client("s").call("m")
        for n in range(5):
            moorline_broker.add_queue(f"customer.{n}")
            await moorline_bus.send(n, queue=f"customer.{n}")
            await moorline_bus.publish(f"customer.{n}", n)
        with pytest.raises(moorline.Undeliverable):
            await moorline_bus.client("nobody", timeout=0.01).cast("m")
        await moorline_broker.wait_idle()
    found, by = measured(), ("messaging.operation.name", "error.type")
    sent = {("call", None): 1, ("send", None): 5, ("publish", None): 5}
    sent["cast", "Undeliverable"] = 1
    assert points(found["messaging.client.sent.messages"], *by) == sent
    assert points(found["messaging.client.operation.duration"], *by[:1]).keys() == {
        (name,) for name in ("call", "cast", "send", "publish", "ack")
    }
    for name in ("messaging.client.consumed.messages", "messaging.process.duration"):
        assert points(found[name], "messaging.destination.template", "error.type") == {
            ("s", None): 1,
            ("moorline.events.s.h", None): 4,
            ("moorline.events.s.h", "ZeroDivisionError"): 1,
        }
    assert sorted(each.unit for each in found.values()) == ["s", "s", "{message}", "{message}"]
    assert found["messaging.process.duration"].data.data_points[0].explicit_bounds[0] == 0.005
    assert "customer" not in str(found)
    assert moorline_broker.published()[0].headers == {}


def test_tracing_and_metrics_are_switched_apart(spans, measured, moorline_blocking_bus):
    moorline_blocking_bus.publish("both")
    telemetry.disable_tracing()
    moorline_blocking_bus.publish("metrics")
    telemetry.enable_tracing(spans.provider)
    telemetry.disable_metrics()
    moorline_blocking_bus.publish("spans")
    assert [each.name.split(":")[1] for each in spans.get_finished_spans()] == ["both", "spans"]
    assert points(measured()["messaging.client.sent.messages"]) == {(): 2}


async def test_a_call_that_stays_in_its_worker_is_processed_and_not_settled(
    spans, moorline_bus, moorline_broker
):
    service = moorline.Service("s", concurrency=1)

    @service.method
    async def count(context: moorline.Context, n: int) -> int:
        return n and 1 + await context.bus.client("s").call("count", n=n - 1)

    async with moorline_bus.serve(service):
        assert await moorline_bus.client("s").call("count", n=2) == 2
        await moorline_broker.wait_idle()
    assert [len(named(spans, each)) for each in ("call", "process", "ack")] == [3, 3, 1]
    assert len({each.context.trace_id for each in spans.get_finished_spans()}) == 1


async def test_a_time_limit_is_the_error_of_span_and_metric_alike(
    spans, measured, moorline_bus, moorline_broker
):
    service = moorline.Service("s")

    @service.on("e", timeout=0.01)
    async def h():
        await asyncio.Event().wait()

    async with moorline_bus.serve(service):
        await moorline_bus.publish("e")
        await moorline_broker.wait_idle()
    assert named(spans, "process")[0].attributes["error.type"] == "TimeLimit"
    assert list(points(measured()["messaging.process.duration"], "error.type")) == [("TimeLimit",)]
