import asyncio
import json
import re
import sys
from contextlib import closing
from pathlib import Path

import aiohttp
import pytest
from opentelemetry import baggage, context
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

import moorline
from moorline import links, telemetry
from moorline.outbox import Outbox
from moorline.testing import MemoryBroker, eventually
from tests.support.sites import between, running, write


def lineage(spans):
    """Each span as the names from its root down to it."""
    by_id = {span.context.span_id: span for span in spans.get_finished_spans()}

    def path(span):
        parent = span.parent and by_id.get(span.parent.span_id)
        return f"{path(parent)} > {span.name}" if parent else span.name

    return sorted(map(path, by_id.values()))


async def get(port, path):
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/{path}") as response:
        return response.status, await response.text()


async def metrics(port):
    families = text_string_to_metric_families((await get(port, "metrics"))[1])
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


async def test_one_trace_runs_through_a_call_the_outbox_a_link_and_a_retry(
    spans, moorline_bus, moorline_broker, tmp_path
):
    near, far, seen = moorline.Service("near"), moorline.Service("far"), []
    far_broker = MemoryBroker("far-trace")

    @near.method
    def order():
        outbox.add("order.created", 1)

    @far.on("order.*", retry=moorline.Retry(delay=0.01))
    async def invoice(message: moorline.Context):
        seen.append(baggage.get_baggage("tenant"))
        assert message.attempt > 1

    link = between(moorline_broker.url, far_broker.url, exchange="moorline.events")
    with closing(Outbox(f"sqlite:///{tmp_path}/db")) as outbox:
        async with (
            moorline.connect(far_broker.url) as there,
            there.serve(far),
            running(link),
            moorline_bus.serve(near),
            moorline_bus.relay(outbox),
        ):
            token = context.attach(baggage.set_baggage("tenant", "a"))
            with spans.tracer.start_as_current_span("request"):
                await moorline_bus.client("near").call(order)
            context.detach(token)
            await eventually(lambda: len(spans.get_finished_spans()) == 11)
    far_broker.discard()
    created = "request > call near > process near > create moorline.events:order.created"
    assert lineage(spans)[4:] == [
        created,
        *[f"{created} > process moorline.events.far.invoice"] * 2,
        *[f"{created} > process moorline.events.far.invoice > ack moorline.events.far.invoice"] * 2,
        *[f"{created} > send moorline.events:order.created"] * 2,
    ]
    failed, retried = (
        s for s in spans.get_finished_spans() if re.match("process.*invoice", s.name)
    )
    assert (failed.attributes["error.type"], retried.status.is_ok) == ("AssertionError", True)
    assert (
        retried.attributes.items()
        >= {
            "messaging.system": "rabbitmq",
            "messaging.operation.type": "process",
            "messaging.rabbitmq.destination.routing_key": "order.created",
            "moorline.attempt": 2,
        }.items()
    )
    assert seen == ["a", "a"]


def test_the_blocking_api_keeps_the_callers_span_and_an_error_marks_it(
    spans, moorline_blocking_bus
):
    with spans.tracer.start_as_current_span("request"):
        moorline_blocking_bus.publish("e")
        with pytest.raises(moorline.Undeliverable):
            moorline_blocking_bus.client("nobody").cast("m")
    assert lineage(spans) == [
        "request",
        "request > cast nobody",
        "request > publish moorline.events:e",
    ]
    assert spans.get_finished_spans()[1].attributes["error.type"] == "Undeliverable"


async def test_switched_off_it_adds_no_header_and_imports_nothing(moorline_bus):
    async with moorline_bus.watch() as events:
        await moorline_bus.publish("e")
        assert (await anext(events)).headers == {}
    script = "import sys, moorline._cli as cli; cli.make_app(); print(*sys.modules)"
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", script, stdout=-1)
    assert not re.search(b"opentelemetry|prometheus|aiohttp", (await child.communicate())[0])


async def test_opentelemetry_instrument_switches_it_on():
    child = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name("opentelemetry-instrument"),
        *("--traces_exporter=console", "--metrics_exporter=console", "--logs_exporter=none"),
        *(sys.executable, "-m", "moorline", "publish", "e", "--url=memory://"),
        stdout=-1,
    )
    output, _ = await child.communicate()
    assert b'"name": "publish moorline.events:e"' in output
    assert b'"name": "messaging.client.sent.messages"' in output


async def test_readiness_follows_the_subscriptions_and_labels_stay_bounded(
    moorline_bus, moorline_broker
):
    service = moorline.Service("s")
    service.method(lambda: None, name="m")
    service.on("#", name="h", retry=moorline.Retry(attempts=1))(lambda n: 1 / n)
    async with moorline_bus.serve(service), telemetry.StatusServer(moorline_bus, 0) as server:
        assert await get(server.port, "ready") == (200, "ready\n")
        await moorline_bus.client("s").call("m")
        for n in range(50):
            await moorline_bus.publish(f"customer.{n}", n)
        await eventually(lambda: moorline_bus.health().counters.handled == 51)
        await eventually(moorline_bus.dead_letters("s").count)
        found = await metrics(server.port)
        assert found["moorline_handled_total",] == 51
        assert found["moorline_queue_ready", "moorline.dead.s"] == 1
        assert found["moorline_subscription_up", "reply"] == 1
        assert any(key[0] == "moorline_handler_seconds_count" and "failed" in key for key in found)
        assert not re.search("customer|[0-9a-f]{32}", str(found))

        moorline_broker.stop()
        await eventually(lambda: not any(moorline_bus.health().subscriptions.values()))
        status, why = await get(server.port, "ready")
        assert (status, "queue 'moorline.events.s.h'" in why) == (503, True)
        assert (await get(server.port, "live"))[0] == 200
        with pytest.raises(moorline.ConfigError, match="cannot serve status"):
            await telemetry.StatusServer(moorline_bus, server.port).__aenter__()
        moorline_broker.start()
        await eventually(moorline_bus.health)


def test_a_collector_serves_any_registry(moorline_blocking_bus):
    (registry := CollectorRegistry()).register(telemetry.Collector(moorline_blocking_bus))
    moorline_blocking_bus.publish("e")
    assert registry.get_sample_value("moorline_confirmed_total") == 1


async def test_each_long_running_command_serves_its_status(url, bus, processes, tmp_path):
    (outbox := Outbox(db := f"sqlite:///{tmp_path}/db")).add("nobody", require_subscriber=True)
    outbox.close()
    table = {"name": "l", "upstream": url, "downstream": "memory://", "exchange": "x"}
    file = write(tmp_path / "links.toml", table | {"bindings": ["#"]})
    commands = ("run", "tests.support.services:shop"), ("relay", db), ("link", "run", file)
    started = [processes.start("-m", "moorline", *each, "--status-port=0") for each in commands]
    for process in started:
        await process.says("status is at")
    run, relay, link = (re.search(r"at http://127.0.0.1:(\d+)", each.output)[1] for each in started)

    async def status(port, condition):
        async def holds():
            text = (await get(port, "status"))[1]
            assert "guest" not in text
            return condition(found := json.loads(text)) and found

        return await eventually(holds)

    found = await status(run, lambda found: found["ready"])
    assert found["queues"]["shop"] == {"ready": 0, "consumers": 1}
    found = await status(relay, lambda found: (found["outbox"] or {}).get("state") == "unroutable")
    assert (found["outbox"]["backlog"], (await metrics(relay))["moorline_outbox_backlog",]) == (
        1,
        1,
    )
    found = await status(link, lambda found: found["ready"] and found["links"])
    assert found["links"]["l"] == {"state": "running", "backlog": 0, "parked": 0, "forwarded": 0}
    assert (await metrics(link))["moorline_link_running", "l"] == 1
    await asyncio.gather(*(each.drain() for each in started))
    assert await links.remove(links.load(file)[0]) is None
