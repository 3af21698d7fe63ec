import pytest

import moorline
from moorline.testing import eventually
from tests.support.matrix import any_url, everywhere  # noqa: F401
from tests.support.tools import waiting_dead

pytestmark = [everywhere, pytest.mark.each_broker]

QUEUE = "moorline.events.s.handle"


class Shop:
    def __init__(self):
        self.broken, self.handled, self.bystander = True, [], []
        self.service = moorline.Service("s")
        self.service.method(self.handle)
        self.service.on("e.*", retry=moorline.Retry(attempts=2, delay=0.01))(self.handle)
        self.service.on("e.*", name="bystander")(lambda n: self.bystander.append(n))

    def handle(self, n: int, context: moorline.Context):
        if self.broken:
            raise ValueError(f"no {n}")
        self.handled.append((n, context.name, context.attempt, context.headers))


@pytest.fixture
async def shop(bus):
    shop = Shop()
    async with bus.serve(shop.service):
        for n in range(3):
            await bus.publish("e.x", n, id=f"id{n}", headers={"h": n})
            await waiting_dead(bus, "s", n + 1)
        yield shop


async def test_a_dead_letter_tells_its_error_and_origin_and_reading_keeps_it(bus, shop):
    dead = bus.dead_letters("s")
    for _ in range(25):
        letters = await dead.list()
    assert [each.message_id for each in letters] == ["id0", "id1", "id2"]
    assert await dead.list(limit=2) == letters[:2]
    letter = await dead.get(letters[1].id)
    assert (letter.name, letter.queue, letter.attempts) == ("e.x", QUEUE, 2)
    assert (letter.error, letter.body, letter.headers) == ("ValueError: no 1", b"1", {"h": 1})
    assert "raise ValueError" in letter.traceback
    assert await dead.get("missing") is None


async def test_replay_reaches_only_the_failed_subscription_with_fresh_attempts(bus, shop):
    dead = bus.dead_letters("s")
    first, second, third = await dead.list()
    shop.broken = False
    assert await dead.replay([second.id, "missing"]) == (second.id,)
    await eventually(lambda: shop.handled == [(1, "e.x", 1, {"h": 1})])
    assert await dead.purge([third.id]) == (third.id,)
    assert await dead.replay() == (first.id,)
    await eventually(lambda: len(shop.handled) == 2)
    assert (shop.bystander, await dead.list()) == ([0, 1, 2], [])


async def test_replaying_what_still_fails_ends_and_loses_nothing(bus, shop):
    assert len(await bus.dead_letters("s").replay()) == 3
    assert len(await waiting_dead(bus, "s", 3)) == 3


async def test_a_replayed_cast_runs_on_the_worker_that_remembers_it(bus, shop):
    await bus.dead_letters("s").purge()
    await bus.client("s").cast("handle", n=9)
    await waiting_dead(bus, "s", 1)
    shop.broken = False
    await bus.dead_letters("s").replay()
    await eventually(lambda: shop.handled == [(9, "handle", 1, {})])


async def test_what_cannot_be_replayed_stays(bus, shop, raw):
    dead = bus.dead_letters("s")
    await dead.purge()
    await raw.publish("", "moorline.dead.s", b"1", headers={"x-moorline-queue": "gone"})
    assert await dead.replay() == ()
    newer = {"x-moorline-queue": QUEUE, "x-moorline-format": 2}
    await raw.publish("", "moorline.dead.s", b"2", headers=newer)
    with pytest.raises(moorline.ConfigError, match="newer moorline"):
        await dead.replay()
    assert len(await dead.list()) == 2


async def test_an_unknown_service_is_named(bus):
    with pytest.raises(moorline.ConfigError, match="no service named 'nobody'"):
        await bus.dead_letters("nobody").list()
