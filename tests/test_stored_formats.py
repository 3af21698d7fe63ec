"""What version 1 leaves on a broker, spelt out, so that no later change can strand it."""

import pytest

import moorline
from moorline._transport.interface import Queue
from moorline.testing import eventually
from tests.support.raw import envelope

pytestmark = pytest.mark.each_broker


def quorum(name, onward=None, **more):
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 1_000_000_000}
    if onward:
        arguments |= {
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": onward,
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
        }
    return Queue(name, arguments | {f"x-{k.replace('_', '-')}": v for k, v in more.items()})


async def test_version_one_queues_and_messages_are_served(bus, raw):
    events, retry = "moorline.events.s.handle", "moorline.retry.s.handle.10"
    await raw.declare(
        quorum("s"),
        quorum("moorline.dead.s"),
        quorum("moorline.quarantine.s", "moorline.dead.s"),
        quorum(events, "moorline.dead.s"),
        quorum(retry, events, message_ttl=10),
    )
    aside = {"x-moorline-format": 1, "x-moorline-queue": events, "x-moorline-routing-key": "e"}
    dead = {
        "x-moorline-dead-id": "d1",
        "x-moorline-dead-at": 1_800_000_000,
        "x-moorline-error": "E",
    }
    await raw.publish("", "s", envelope(method="handle", args={"what": "cast"}, _unique_id="1"))
    await raw.publish("", retry, b'"retried"', headers=aside | {"x-moorline-attempt": 3})
    await raw.publish("", "moorline.quarantine.s", b'"quarantined"', headers=aside)
    await raw.publish("", "moorline.dead.s", b'"dead"', headers=aside | dead)
    service, seen = moorline.Service("s"), set()

    @service.on("e", retry=moorline.Retry(delay=0.01))
    @service.method
    def handle(what: str, context: moorline.Context):
        assert (what, context.attempt) != ("dead", 1)  # which declares the retry queue again
        seen.add((what, context.name, context.attempt))

    async with bus.serve(service):
        [letter] = await bus.dead_letters("s").list()
        assert (letter.id, letter.error, letter.time.year) == ("d1", "E", 2027)
        await bus.dead_letters("s").replay()
        await eventually(lambda: len(seen) == 4)
    assert seen == {
        ("cast", "handle", 1),
        ("retried", "e", 3),
        ("quarantined", "e", 1),
        ("dead", "e", 2),
    }
