from playwright.async_api import expect


async def test_the_link_signs_a_browser_in_and_leaves_the_address_bar(start_console, page):
    await page.goto(await start_console("memory://shell"))
    await expect(page.locator("#status")).to_have_text("Connected")
    assert "token" not in page.url
