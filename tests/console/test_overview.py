"""The overview, against RabbitMQ."""

import asyncio
import json

import pytest
from playwright.async_api import expect

import moorline
from moorline._broker import declarations
from moorline._transport.interface import Binding, Queue
from moorline.testing import Proxy
from tests.support.console import MARKUP, at, management_of, shows
from tests.support.tools import memory_alarm, waiting_dead


def shop():
    service = moorline.Service("shop")

    @service.on("order.*", retry=moorline.Retry(attempts=1))
    async def ship(order: int):
        assert order, "on purpose"

    @service.consume("legacy.orders")
    async def take_over(order: int): ...

    return service


@pytest.mark.each_broker
async def test_services_are_found_and_their_problems_come_first(
    cluster, moorline_vhost, bus, raw, visit
):
    await raw.declare(Queue("legacy.orders"))
    visitor = await visit(management=[management_of(cluster)])
    await visitor.sees("/", "No services yet")
    async with bus.serve(shop()):
        await bus.publish("order.paid", 0)
        await waiting_dead(bus, "shop", 1)
        await visitor.sees("/", "shop 1 worker", "shop has 1 dead letter", "ship order.*")
        await visitor.sees("/map?event=order.paid", "order.* shop ship")
    await bus.publish("order.paid", 1)
    await bus.send(2, queue="legacy.orders")
    policy = {
        "pattern": "^moorline.events",
        "definition": {"expires": 600_000},
        "apply-to": "queues",
    }
    cluster.api("PUT", f"policies/{moorline_vhost}/trim", policy)
    visitor = await visit(management=[management_of(cluster)])
    text = await visitor.sees(
        "/", "shop has no worker, and 2 messages are waiting", "legacy.orders 1 0", "'trim'"
    )
    assert text.index("'trim'") < text.index("has 1 dead letter") < text.index("Services")


async def test_without_the_management_api_it_shows_the_services_that_it_is_told_of(bus, raw, visit):
    await raw.declare(Queue("legacy.orders"))
    async with bus.serve(service := shop()):
        pass
    await bus.publish("order.paid", 1)
    await bus.send(2, queue="legacy.orders")
    visitor = await visit(services=[service, "typo"])
    await visitor.sees(
        "/",
        "shop has no worker, and 2 messages are waiting",
        "typo has never run on this broker",
        "Without the management API",
    )
    async with bus.serve(service):
        await visitor.sees("/", "shop 1 worker", "1 thing needs attention")


@pytest.mark.parametrize(
    "fault", ["cut off", pytest.param("killed", marks=[pytest.mark.own_node, pytest.mark.slow])]
)
async def test_a_broker_that_goes_away_is_shown_as_such_until_it_returns(
    cluster, proxy, proxy_url, bus, start_console, page, fault
):
    node, service = cluster.nodes[0], moorline.Service("s")
    service.on("e", name="h")(lambda: None)
    async with bus.serve(service):
        pass
    await bus.publish("e")
    with Proxy(("127.0.0.1", node.management_port)) as api:
        await page.goto(
            await start_console(proxy_url, management=[f"http://127.0.0.1:{api.address[1]}"])
        )
        await shows(page, "s has no worker, and 1 message is waiting")
        if fault == "killed":
            node.kill()
        else:
            for each in (proxy, api):
                each.refuse()
                each.cut()
        await shows(page, "The broker cannot be reached", "Last read")
        await expect(page.locator("#status")).to_have_text("Broker unreachable")
        await expect(page.locator(".stale td[data-label=Waiting]")).to_have_text("1")
        await asyncio.to_thread(node.start)
        for each in (proxy, api):
            each.resume()
        await bus.publish("e")
        await shows(page, "s has no worker, and 2 messages are waiting")
        await expect(page.locator("#status")).to_have_text("Connected")
        await expect(page.locator(".stale")).to_have_count(0)


@pytest.mark.slow
@pytest.mark.own_node
async def test_an_alarm_is_a_problem(cluster, visit):
    visitor = await visit(management=[management_of(cluster)])
    async with memory_alarm(cluster.nodes[0]):
        await visitor.sees("/", "Alarms that block publishers", "(memory)")


async def test_markup_in_names_patterns_records_and_events_stays_text(
    cluster, bus, raw, url, start_console, page
):
    name, plain = f"name:{MARKUP}", MARKUP.replace("*", "")
    queues = [f"moorline.{kind}.{name}" for kind in ("workers", "dead")]
    queues += [f"moorline.{kind}.{name}.{MARKUP}" for kind in ("ticks", "schedule", "events")]
    await bus.publish("e")
    await raw.declare(
        *map(declarations.quorum, queues),
        bindings=(Binding("moorline.events", queues[-1], f"pattern:{plain}"),),
    )
    record = {"rule": {"cron": f"cron:{MARKUP}", "tz": MARKUP}, "through": "2030-01-01T00:00:00Z"}
    await raw.publish("", queues[-2], json.dumps(record).encode(), type="moorline.schedule")

    await page.goto(link := await start_console(url, management=[management_of(cluster)]))
    await shows(page, f"{name} has no worker", f"pattern:{plain}")
    for path, texts in {
        "/map": [name, "pattern:"],
        "/timers": ["cron:\"'>"],
        "/dead": [name],
    }.items():
        await page.goto(at(link, path))
        await shows(page, *texts)

    await page.goto(at(link, "/tail"))
    await shows(page, "Watching")
    headers = {f"header:{MARKUP}": f"value:{MARKUP}", "x-moorline-key": f"key:{MARKUP}"}
    bodies = json.dumps("body:<i id=injected>").encode(), MARKUP.encode()
    await raw.publish("moorline.events", name, *bodies, headers=headers, message_id=f"id:{MARKUP}")
    await shows(page, "2 events", name, "body:<i id=injected>", "Unreadable")
    await shows(page, *(f"{each}:{MARKUP}" for each in ("header", "value", "key", "id")))

    await page.get_by_role("button", name="Pause").click()
    await bus.publish("meanwhile")
    for _ in range(2):  # the tail would have been refreshed in that time
        await page.wait_for_event("requestfinished", lambda sent: sent.url.endswith("/status"))
    await shows(page, "2 events")
    await page.get_by_role("button", name="Resume").click()
    await shows(page, "3 events", "meanwhile")
