"""Looking at the console over HTTP, or in a browser."""

import html
import re

from playwright.async_api import expect
from yarl import URL

from moorline.testing import eventually

MARKUP = """"'></pre></title><i id=injected>{{7*7}}<script>alert(1)</script>"""

PAGES = "/", "/dead", "/outboxes", "/links", "/timers", "/tail", "/map"


class Visitor:
    """Signed in, with no browser."""

    def __init__(self, session, origin):
        self.session, self.origin = session, origin

    async def get(self, path, status=200):
        """The page, once it no longer shows a scan's or a change's progress."""
        while True:
            async with self.session.get(self.origin + path) as response:
                text, path = await response.text(), str(response.url.relative())
            if 'id="working"' not in text:
                assert response.status == status, text
                return text

    async def read(self, path):
        """Its words alone."""
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", await self.get(path))).split())

    async def sees(self, path, *texts):
        found = ""

        async def is_there():
            nonlocal found
            found = await self.read(path)
            return all(text in found for text in texts)

        try:
            await eventually(is_there, 40)
        except (AssertionError, TimeoutError):
            raise AssertionError(f"{texts} not in {found}") from None
        return found

    async def submit(self, confirmation):
        action = html.unescape(re.search(r'method="post" action="(.*?)"', confirmation)[1])
        form = dict(re.findall(r'name="(seen)" value="(.*?)"', confirmation))
        headers = {"Origin": self.origin}
        async with self.session.post(self.origin + action, data=form, headers=headers) as response:
            return await self.get(str(response.url.relative()))

    async def read_again(self):
        link = re.search(r'href="([^"]*again=.*?)"', await self.get("/dead?service=s"))[1]
        return await self.get(html.unescape(link))


def at(link, path, **query):
    """The link that signs in, for another page."""
    return str(URL(link).with_path(path).with_query(URL(link).query).update_query(query))


async def shows(page, *texts):
    """Each as text, and none as markup."""
    for text in texts:
        await expect(page.locator("main")).to_contain_text(text)
    assert not await page.locator("#injected, body script").count()


def management_of(cluster):
    return f"http://127.0.0.1:{cluster.nodes[0].management_port}"
