"""Outboxes, links, timers and the tail, on the memory broker."""

import logging

import pytest
from playwright.async_api import expect

import moorline
from moorline._cli.web.pages import tail
from moorline._cli.web.render import url as url_for
from moorline.outbox import Outbox
from moorline.testing import MemoryBroker, eventually
from tests.support.console import MARKUP, PAGES, at, shows
from tests.support.matrix import any_url, on_database  # noqa: F401
from tests.support.sites import X, between, running


@pytest.fixture
def transport():
    return "memory"


def changes(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "moorline.console"]


@on_database("postgresql")
async def test_a_parked_event_is_read_and_sent_again(
    connect, url, db_url, start_console, page, caplog
):
    caplog.set_level(logging.INFO, "moorline.console")
    outbox = Outbox(db_url)
    for n in range(2):
        outbox.add("export.made", "x" * 5000, key=MARKUP, id=f"{n}:{MARKUP}")
    await page.goto(at(await start_console(url, outboxes=[outbox]), "/outboxes"))
    await shows(page, "is stalled: no relay is running", "2 events are waiting")
    async with (await connect(max_message_size=4096)).relay(outbox):
        await shows(page, "has 2 parked events", f"1:{MARKUP}, key {MARKUP}", "4096")
    async with (await connect()).relay(outbox):
        await page.get_by_label("Row 2").check()
        await page.get_by_role("button", name="Send the ticked again").click()
        await page.get_by_role("button", name="Send 1 parked event").click()
        await shows(page, "Queued 1 event again", "has 1 parked event")
    assert [each.row for each in outbox.parked()] == [1]
    assert "the rows [2]" in changes(caplog)[0]
    outbox.close()


@on_database("sqlite")
async def test_sending_all_again_is_confirmed_again_if_more_were_parked(connect, db_url, visit):
    outbox = Outbox(db_url)
    visitor = await visit(outboxes=[outbox])
    async with (await connect(max_message_size=4096)).relay(outbox):
        confirmation = await visitor.get(url_for("/outboxes/retry", outbox=db_url, all=1))
        outbox.add("e", "x" * 5000)
        await eventually(outbox.parked)
    assert "Send 1 parked event again?" in (again := await visitor.submit(confirmation))
    assert "Queued 1 event again" in await visitor.submit(again)
    outbox.close()


async def test_a_links_state_backlog_and_parked_messages_are_shown_and_replayed(
    raw, url, start_console, visit, caplog
):
    caplog.set_level(logging.INFO, "moorline.console")
    link = between(url, (far := MemoryBroker("far-from-the-console")).url)
    await raw.declare(exchanges=(X,))
    visitor = await visit(await start_console(far.url, links=[link]))
    async with running(link):
        await raw.publish("x", "k", b"{}")
        text = await visitor.sees("/", "The link l has 1 parked message")
        assert "dead letter" not in text
        await visitor.sees("/dead/letters?service=link.l", "1 letter")
        far.add_queue("sink", "x")
        confirmation = await visitor.get("/dead/confirm?service=link.l&action=replay")
        assert "Replayed 1 dead letter" in await visitor.submit(confirmation)
        await eventually(lambda: far._state.queues["sink"].ready)
    await raw.publish("x", "k", b"{}")
    await visitor.sees("/links", "The link l has no runner", "1 message is waiting")
    assert changes(caplog)[-1] == "127.0.0.1: replay of 1 dead letter of 'link.l': 1 done"
    far.discard()


async def test_retries_and_delays_are_counted_and_schedules_show_their_next_ticks(bus, visit):
    service = moorline.Service("s")

    @service.on("e", retry=moorline.Retry(attempts=2, delay=600))
    async def fail():
        raise OSError("on purpose")

    @service.cron("0 3 1 1 *", tz="UTC")
    async def close_the_year(): ...

    async with bus.serve(service):
        for delay in (None, 3600, 3600):
            await bus.publish("e", delay=delay)
        visitor = await visit(services=[service])
        await visitor.sees(
            "/timers", "s fail 1 for 600", "Delayed messages 2", "0 3 1 1 *", "-01-01 03:00:00 UTC"
        )
    await visitor.sees("/timers", "None until a worker starts")


async def test_a_tail_shows_its_pattern_alone_and_ends_when_nobody_looks(
    bus, visit, moorline_broker, monkeypatch
):
    visitor = await visit()
    await visitor.sees(path := "/tail?pattern=order.*", "Watching")
    for name in ("cart.filled", "order.paid"):
        await bus.publish(name, {"id": 7})
    assert "cart" not in await visitor.sees(path, "order.paid", '{"id":7}')
    monkeypatch.setattr(tail, "UNSEEN", 0.1)
    await visitor.get(path)
    queues = moorline_broker._state.queues.values()
    await eventually(lambda: not any(each.consumers for each in queues))
    assert "order.p*" in await visitor.get("/tail?pattern=order.p*", 400)


async def test_the_demo_fills_every_page_and_each_fits_a_phone(processes, page):
    process = processes.start("-m", "moorline", "console", "--demo", "--read-only", "--port", "0")
    await process.says("/?token=")
    [link] = process.output.split()
    assert link.startswith("http://127.0.0.1:")
    await page.set_viewport_size({"width": 360, "height": 640})
    texts = "has no worker", "billing", "parked", "warehouse", "reconcile", "order.paid", "charge"
    for path, text in zip(PAGES, texts, strict=True):
        await page.goto(at(link, path))
        await shows(page, text)
        assert await page.evaluate("document.documentElement.scrollWidth") == 360, path
    await process.drain()
    await expect(page.get_by_role("alert")).to_contain_text("The console does not answer")


@pytest.mark.parametrize(
    ("arguments", "env", "reason"),
    [
        (["--demo", "--service", "s"], {}, "its own broker"),
        ([], {"MOORLINE_CONSOLE_TOKEN": "short"}, "at least 16"),
    ],
)
async def test_a_mistake_in_the_command_is_named(processes, arguments, env, reason):
    code, _, error = await processes.command("console", "--port", "0", *arguments, **env)
    assert (code, reason in error) == (2, True), error
