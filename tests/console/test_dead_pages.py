"""The pages of dead letters: in a browser against RabbitMQ, and over HTTP on the memory broker."""

import asyncio
import logging
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.async_api import expect
from yarl import URL

import moorline
from moorline._cli.web.payloads import preview
from moorline._handling.dead_letters.reader import Reader
from moorline.testing import eventually
from tests.support.console import MARKUP, at, shows
from tests.support.letters import bury, cast, letter
from tests.support.matrix import any_url  # noqa: F401
from tests.support.tools import waiting_dead

real = pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])


@pytest.fixture
def transport():
    return "memory"


@pytest.fixture
def readings(monkeypatch):
    begun, take_all = [], Reader.take_all
    monkeypatch.setattr(Reader, "take_all", lambda self: begun.append(1) or take_all(self))
    return begun


async def left(bus):
    return [each.id for each in await bus.dead_letters("s").list()]


@real
async def test_a_failed_event_is_found_and_read_and_its_group_replayed(
    bus, url, start_console, page
):
    service, shipped, broken = moorline.Service("s"), [], [True]

    @service.on("order.paid", retry=moorline.Retry(attempts=1))
    async def ship(order: dict):
        if broken:
            raise LookupError(f"no address for order {order['id']}" if order else "it is empty")
        shipped.append(order["id"])

    async with bus.serve(service):
        for order in [{"id": 17}, {"id": 204, "city": "Oslo"}, {"id": 3}]:
            await bus.publish("order.paid", order, headers={"tenant": "acme"})
        await bus.publish("order.paid", {})
        await waiting_dead(bus, "s", 4)
        await page.goto(await start_console(url, services=["s"]))
        await page.get_by_role("navigation").get_by_role("link", name="Dead letters").click()
        await page.get_by_role("link", name="s", exact=True).click()
        await expect(page.get_by_role("heading", name="4 letters in 2 groups")).to_be_visible()
        await page.get_by_role("link", name="no address for order #").click()
        await page.get_by_role("searchbox").fill("oslo")
        await page.keyboard.press("Enter")
        await expect(page.locator("tbody tr")).to_have_count(1)
        await page.get_by_role("link", name="no address for order 204").press("Enter")
        for text in ('"city": "Oslo"', "raise LookupError", "acme"):
            await expect(page.locator("main")).to_contain_text(text)
        broken.clear()
        for name in ("Its group", "Replay all 3"):
            await page.get_by_role("link", name=name).press("Enter")
        await page.get_by_role("button", name="Replay 3 dead letters").press("Enter")
        await expect(page.locator("h1")).to_have_text("Replayed 3 dead letters")
        await page.get_by_role("link", name="Back to the dead letters").press("Enter")
        await expect(page.get_by_role("heading", name="1 letter in 1 group")).to_be_visible()
        await eventually(lambda: sorted(shipped) == [3, 17, 204])


@real
async def test_markup_in_every_field_of_a_letter_stays_text(bus, raw, url, start_console, page):
    fields = ("id", "error", "traceback", "worker", "routing_key", "key", "message_id", "handler")
    marked = {name: f"{name}:{MARKUP}" for name in (*fields, "body", "name", "value", "type")}
    message = letter(
        body=marked["body"].encode(),
        headers={marked["name"]: marked["value"]},
        **{name: marked[name] for name in fields},
    )
    message.content_type = message.content_encoding = message.correlation_id = marked["type"]
    await bury(raw, message, cast("c", "E", MARKUP))

    await page.goto(at(await start_console(url), "/dead", service="s"))
    await shows(page, "2 letters in 2 groups", "error:\"'></pre>", "handler:\"'></pre>", MARKUP)
    await page.get_by_role("searchbox").fill(marked["body"])
    await page.keyboard.press("Enter")
    await shows(page, "1 matching letter")
    await page.get_by_role("link", name="error:").click()
    await shows(page, marked["error"], "message_id:\"'></pre>", marked["routing_key"])
    await page.get_by_role("link", name="error:").click()
    await shows(page, *marked.values())
    await page.go_back()
    await page.get_by_label("Select the page").check()
    await page.get_by_role("button", name="Purge selected").click()
    await shows(page, "Purge 1 dead letter of s?", "error:\"'></pre>")
    await page.get_by_role("button", name="Purge 1").click()
    await shows(page, "Purged 1 dead letter")
    assert await left(bus) == ["c"]


@pytest.mark.slow
async def test_a_slow_scan_shows_its_progress_and_then_pages_that_fit_a_phone(
    raw, url, start_console, page, monkeypatch
):
    await bury(raw, letter("a", "E" * 900, b"\xff" * 900, message_id="m" * 200, handler="h" * 99))
    release, rewrite_if_due = asyncio.Event(), Reader.rewrite_if_due

    async def held_up(reader):
        await release.wait()
        await rewrite_if_due(reader)

    monkeypatch.setattr(Reader, "rewrite_if_due", held_up)
    await page.set_viewport_size({"width": 360, "height": 640})
    await page.goto(link := await start_console(url))
    origin = URL(link).origin()
    await page.goto(f"{origin}/dead?service=s")
    await expect(page.get_by_role("progressbar", name="Grouping: 1 of 1")).to_be_visible()
    release.set()
    await expect(page.get_by_role("heading", name="1 letter in 1 group")).to_be_visible()
    for path in ("?", "/letters?", "/letter?id=a&", "/confirm?action=purge&"):
        await page.goto(f"{origin}/dead{path}service=s")
        assert await page.evaluate("document.documentElement.scrollWidth") == 360, path


async def test_two_people_share_one_reading_for_every_view(
    raw, url, start_console, visit, readings
):
    await bury(raw, *(letter(f"id{n}", f"E: {n}") for n in range(120)))
    link = await start_console(url)
    people = [await visit(link), await visit(link)]
    for query, numbers in {
        "": range(50),
        "page=3": range(100, 120),
        "page=99": range(100, 120),
        "page=x&search=id11": [11, *range(110, 120)],
    }.items():
        pages = await asyncio.gather(*(p.get(f"/dead/letters?service=s&{query}") for p in people))
        for text in pages:
            assert re.findall(r'name="id" value="id(\d+)"', text) == list(map(str, numbers))
    assert len(readings) == 1


async def test_a_purge_takes_what_its_confirmation_counted_once_and_is_logged(
    bus, raw, visit, caplog
):
    caplog.set_level(logging.INFO, "moorline.console")
    await bury(raw, letter("a", "E"), letter("b", "E"))
    visitor = await visit()
    confirmation = await visitor.get("/dead/confirm?service=s&action=purge")
    await bury(raw, letter("late", "E"))
    assert "Purged 2 dead letters" in await visitor.submit(confirmation)
    assert "1 letter in 1 group" in await visitor.get("/dead?service=s")
    assert "counted again" in await visitor.submit(confirmation)
    assert await left(bus) == ["late"]
    assert [each.getMessage() for each in caplog.records if each.name == "moorline.console"] == [
        "127.0.0.1: purge of 2 dead letters of 's': started, for all",
        "127.0.0.1: purge of 2 dead letters of 's': 2 done",
    ]


async def test_a_purge_spares_a_letter_that_is_like_one_that_it_counted(bus, raw, visit):
    await bury(raw, letter("a", "E", dead_at=1000))
    visitor = await visit()
    confirmation = await visitor.get("/dead/confirm?service=s&action=purge")
    await bus.dead_letters("s").purge()
    await bury(raw, letter("a", "E", dead_at=2000))
    assert "Purged 0 of 1" in await visitor.submit(confirmation)
    assert await left(bus) == ["a"]


async def test_a_password_in_a_letter_is_left_out(raw, visit):
    text = "cannot reach postgresql://app:s@cret@db/shop"
    await bury(raw, letter("a", text, text.encode(), traceback=text, headers={"h": text}))
    visitor = await visit()
    for path in ("/?", "/letters?", "/letter?id=a&", "/confirm?action=purge&"):
        assert "cret" not in await visitor.get(f"/dead{path}service=s")


async def test_a_confirmation_is_asked_again_if_somebody_has_read_since(bus, raw, visit):
    await bury(raw, letter("a", "E"))
    visitor = await visit()
    confirmation = await visitor.get("/dead/confirm?service=s&action=purge")
    await bury(raw, letter("late", "E"))
    await visitor.read_again()
    assert "Purge 2 dead letters of s?" in await visitor.submit(confirmation)
    assert await left(bus) == ["a", "late"]


async def test_a_scan_is_replaced_once_it_is_of_age_and_the_queue_has_changed(
    raw, visit, readings, monkeypatch
):
    await bury(raw, letter("a", "E"))
    visitor = await visit()
    await visitor.get("/dead?service=s")
    await bury(raw, letter("b", "E"))
    assert "now holds 2" in await visitor.get("/dead/letters?service=s")
    for name in ("_YOUNG", "_IDLE_PER_SCAN"):
        monkeypatch.setattr(f"moorline._cli.web.scans.{name}", 0)
    for _ in range(2):
        assert "2 letters in 1 group" in await visitor.get("/dead?service=s")
    assert readings == [1, 1]
    monkeypatch.setattr("moorline._cli.web.scans._OLD", 0)
    await visitor.get("/dead/letters?service=s")
    assert len(readings) > 2


async def test_a_replay_warns_of_casts_that_may_have_run_and_tells_what_stayed(bus, raw, visit):
    await bury(
        raw,
        cast("c", "not run here", resent=True),
        letter("no queue", "E", handler="removed"),
        letter("newer", "E", format=2),
        letter("taken", "E"),
    )
    visitor = await visit()
    assert "may already have run" in await visitor.get("/dead/letter?service=s&id=c")
    confirmation = await visitor.get("/dead/confirm?service=s&action=replay")
    assert "1 cast may already have run" in confirmation
    await bus.dead_letters("s").purge(["taken"])
    result = await visitor.submit(confirmation)
    for text in (
        "Replayed 1 of 4",
        "1 had already",
        "1 stayed: there is no queue",
        "newer moorline",
    ):
        assert text in result
    assert "2 letters in 2 groups" in await visitor.get("/dead?service=s")


async def test_a_change_that_is_cut_off_says_so_and_the_letters_are_read_again(
    raw, visit, moorline_broker, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "moorline.console")
    await bury(raw, letter("a", "E"))
    visitor, remove = await visit(), Reader.remove
    confirmation = await visitor.get("/dead/confirm?service=s&action=purge")
    monkeypatch.setattr(Reader, "remove", lambda *all: moorline_broker.disconnect() or remove(*all))
    assert "The purge did not finish" in await visitor.submit(confirmation)
    assert "of 's': failed" in caplog.text
    monkeypatch.setattr(Reader, "remove", remove)
    assert "1 letter in 1 group" in await visitor.get("/dead?service=s")


async def test_a_read_only_console_shows_letters_and_changes_none(bus, raw, visit):
    await bury(raw, letter("a", "E"))
    visitor = await visit(read_only=True)
    for path in ("?", "/letters?", "/letter?id=a&"):
        assert "/dead/letter" in (text := await visitor.get(f"/dead{path}service=s"))
        assert "Purge" not in text
    await visitor.get(path := "/dead/confirm?service=s&action=purge", 403)
    form = {"seen": re.search(r"again=(\w+)", await visitor.read_again())[1]}
    headers = {"Origin": visitor.origin}
    async with visitor.session.post(visitor.origin + path, data=form, headers=headers) as response:
        assert (response.status, await left(bus)) == (403, ["a"])


async def test_huge_and_binary_bodies_are_cut_on_the_page_and_whole_in_the_download(raw, visit):
    bodies = {"huge": "é".encode() * 10**6, "binary": bytes(range(256)) * 1000}
    await bury(raw, *(letter(id, "E", b"." + body) for id, body in bodies.items()))
    visitor = await visit()
    for id, start in {"huge": ".éé", "binary": "0000  2e 00 01"}.items():
        text = await visitor.get(f"/dead/letter?service=s&id={id}")
        assert (start in text, "only its start" in text, len(text) < 50_000) == (True,) * 3
        async with visitor.session.get(f"{visitor.origin}/dead/body?service=s&id={id}") as response:
            assert await response.read() == b"." + bodies[id]
            assert response.content_type == "application/octet-stream"


async def test_a_view_with_nothing_to_show_says_why(raw, visit):
    await bury(raw, letter("a", "E"))
    visitor = await visit()
    for path, (status, text) in {
        "?service=nobody": (200, "no service named"),
        "?service=a%23": (400, "cannot be a service name"),
        "?service=s&since=soon": (400, "an age such as"),
        "?service=s&search=absent": (200, "No dead letter matches"),
        "/letters?service=s&group=gone": (200, "No dead letters here"),
        "/letter?service=s&id=gone": (404, "No such dead letter"),
        "/letter?service=s": (404, "No such dead letter"),
        "/confirm?service=s&action=purge&ticked=1": (200, "No letter is selected"),
        "/confirm?service=s&action=burn": (400, "replay or purge"),
        "/change?id=old": (404, "no longer has this result"),
    }.items():
        assert text in await visitor.get(f"/dead{path}", status), path


@given(
    st.binary()
    | st.text().map(str.encode)
    | st.integers(1, 2000).map(lambda n: b"[" * n + b"]" * n)
)
def test_any_body_has_a_preview_of_bounded_length(body):
    assert len(preview(body).text) <= 128 * 1024
