import shutil
from contextlib import AsyncExitStack

import aiohttp
import pytest
from playwright.async_api import async_playwright, expect
from yarl import URL

import moorline
from moorline._cli.web.console import Console, Subjects
from moorline._cli.web.server import serving
from tests.support.console import Visitor

TOKEN = "a-token-for-the-tests"
QUIET = "--disable-gpu", "--disable-quic"  # Playwright turns off background networking itself

expect.set_options(timeout=30_000)


@pytest.fixture
async def start_console(monkeypatch):
    """Serves a console on the test's loop, and returns the link that signs in."""
    monkeypatch.setattr("moorline._cli.web.console.PERIOD", 0.3)
    async with AsyncExitStack() as stack:

        async def start(url, *, read_only=False, host="127.0.0.1", names=(), **subjects):
            bus = moorline.connect(url)
            stack.push_async_callback(bus.close)
            console = Console(bus, Subjects(**subjects), read_only)
            return await stack.enter_async_context(serving(console, TOKEN, host, 0, names))

        yield start


@pytest.fixture
async def visit(start_console, url):
    """Signs in by that link, or else to a new console with those options."""
    async with AsyncExitStack() as stack:

        async def visit(link=None, **options):
            link = link or await start_console(url, **options)
            jar = aiohttp.CookieJar(unsafe=True)  # which allows an address for a host
            session = await stack.enter_async_context(aiohttp.ClientSession(cookie_jar=jar))
            (await session.get(link)).close()
            return Visitor(session, str(URL(link).origin()))

        yield visit


@pytest.fixture
async def page():
    """A tab in Chromium. A script's error, a dialog or a breach of the policy fails the test."""
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH: scripts/test installs it"
    complaints = []

    def on_message(message):
        if "Content Security Policy" in message.text:
            complaints.append(message.text)

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = await (await browser.new_context()).new_page()
        page.on("console", on_message)
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("dialog", lambda dialog: complaints.append(dialog))
        yield page
        await browser.close()
    assert not complaints
