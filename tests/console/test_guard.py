"""Who is refused, and what nobody is shown."""

import logging
import re

import aiohttp
import pytest
from aiohttp import web
from playwright.async_api import expect
from yarl import URL

from moorline import links
from moorline.outbox import Outbox
from moorline.testing._node import reserve_port
from tests.support.console import PAGES, at
from tests.support.letters import bury, letter
from tests.support.matrix import any_url  # noqa: F401

PURGE = "/dead/confirm?service=s&action=purge"


@pytest.fixture
def transport():
    return "memory"


@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])
async def test_a_browser_needs_the_token_our_host_name_and_our_own_page(
    bus, raw, url, start_console, page
):
    await bury(raw, letter("a", "a secret error"))
    link = await start_console(url, services=["s"])
    origin = URL(link).origin()
    assert (await page.goto(f"{origin}/dead?service=s")).status == 403
    await expect(page.locator("main")).to_contain_text("Open the link that moorline console")
    # Chromium takes any name under localhost for the loopback address.
    assert (await page.goto(str(URL(link).with_host("other.localhost")))).status == 421

    await page.goto(at(link, "/dead/confirm", service="s", action="purge"))
    assert "token" not in page.url
    seen = await page.locator("[name=seen]").get_attribute("value")
    form = (
        f'<form method="post" action="{origin}{PURGE}">'
        f'<input name="seen" value="{seen}"><button>Win a prize</button></form>'
    )

    async def other_page(_):
        return web.Response(text=form, content_type="text/html")

    # Another port is the same site, so the browser does send the cookie.
    await (runner := web.ServerRunner(web.Server(other_page), shutdown_timeout=0.1)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        await page.goto(f"http://127.0.0.1:{runner.addresses[0][1]}/")
        await page.get_by_role("button").click()
        await expect(page.locator("main")).to_contain_text("one of the console's own pages")
    finally:
        await runner.cleanup()
    assert await bus.dead_letters("s").count() == 1


async def test_every_address_but_the_style_is_refused_without_the_token(start_console, url):
    origin = URL(await start_console(url, services=["billing"])).origin()
    async with aiohttp.ClientSession(origin) as session:
        for path in (*PAGES, "/status", "/dead/body", PURGE, "/absent", "/?token=", "/?token=é"):
            for method in ("GET", "POST"):
                async with session.request(method, path) as response:
                    assert (response.status, "billing" in await response.text()) == (403, False)
        async with session.get("/static/console.css") as response:
            assert response.status == 200


@pytest.mark.parametrize(
    ("names", "host", "status"),
    [
        ((), "localhost:9000", 200),  # through a tunnel
        ((), "[::1]", 200),
        ((), "console.example", 421),
        ((), "localhost.example", 421),
        ((), "192.0.2.1", 421),
        ((), "[", 421),
        (["Console.example"], "console.EXAMPLE:443", 200),
        (["console.example:8672"], "console.example:8672", 200),
        (["https://console.example/"], "console.example", 200),
        (["2001:DB8::1"], "[2001:db8::1]:8672", 200),
    ],
)
async def test_only_loopback_and_allowed_host_names_are_answered(visit, names, host, status):
    visitor = await visit(names=names)
    async with visitor.session.get(visitor.origin, headers={"Host": host}) as response:
        assert response.status == status


async def test_a_change_without_our_origin_is_refused(bus, raw, visit):
    await bury(raw, letter("a", "E"))
    visitor = await visit()
    form = {"seen": re.search(r'name="seen" value="(.*?)"', await visitor.get(PURGE))[1]}
    for headers in (
        {},
        {"Origin": "null"},
        {"Origin": "http://other.example"},
        {"Origin": visitor.origin + "0"},
        {"Origin": visitor.origin, "Sec-Fetch-Site": "cross-site"},
    ):
        async with visitor.session.post(visitor.origin + PURGE, data=form, headers=headers) as sent:
            assert sent.status == 403, headers
    assert await bus.dead_letters("s").count() == 1


async def test_pages_have_a_strict_policy_and_load_nothing_from_elsewhere(visit):
    visitor = await visit()
    for path in (*PAGES, "/absent"):
        async with visitor.session.get(visitor.origin + path) as response:
            policy, text = response.headers["Content-Security-Policy"], await response.text()
        assert set(re.findall(r" ([^;]+?)(?:;|$)", policy.replace("; ", ";"))) == {
            "'none'",
            "'self'",
        }
        assert all(re.match("[/#?](?!/)", to) for to in re.findall(r'(?:src|href)="(.*?)"', text))


async def test_signing_in_leads_nowhere_but_to_the_console(start_console, url):
    link = URL(await start_console(url))
    async with aiohttp.ClientSession() as session:
        address = URL(f"{link.origin()}//other.example/?{link.query_string}", encoded=True)
        async with session.get(address, allow_redirects=False) as response:
            assert response.headers["Location"] == "/other.example/"
            assert link.query["token"] not in response.headers["Set-Cookie"]


async def test_what_cannot_be_reached_is_named_without_its_password_and_has_no_zeros(
    start_console, visit, caplog
):
    caplog.set_level(logging.DEBUG, "moorline")
    with reserve_port() as closed:
        where = f"app:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        link = links.Link(
            name="l", queue="q", upstream=f"amqp://{where}/a", downstream=f"amqp://{where}/b"
        )
        outbox = Outbox(f"postgresql://{where}/shop", create=False)
        visitor = await visit(
            await start_console(f"amqp://{where}/", services=["s"], outboxes=[outbox], links=[link])
        )
        await visitor.sees(
            "/", "The broker cannot be reached", "/shop cannot be read", "link l cannot be read"
        )
        pages = [await visitor.read(path) for path in PAGES]
    for text in pages:
        assert "Broker unreachable" in text
        assert not re.search(r"hunter2|\s0\s(?!s\b)", text), text
    assert "hunter2" not in caplog.text
