"""The release itself leaves work everywhere, and today's code finishes it. And the way back."""

import pytest

from tests.formats import scenarios
from tests.formats.broker import resent, wait_for
from tests.formats.scenarios import DEAD, PARKED, PLACED, QUARANTINE, RETRY, started


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("way", ["upgrade", "rollback"])
def test_nothing_is_lost_or_run_twice(way, downstream, old, new, broker, database):
    first, second = (old, new) if way == "upgrade" else (new, old)
    before = first.connect(broker.url)
    before.serve(server="a")
    before.stop()
    before.publish("order.placed", "slow-suspect")
    broker.make_suspect(PLACED)
    before.send("cast", "charge", {"order": "done-cast"})
    broker.publish(done_cast := broker.take("shop"))
    before.serve(inbox=database.url, grace=0)
    before.publish("order.placed", "done-event", id="done")
    before.publish("order.placed", "bad-retry")
    before.publish("order.shipped", "bad-event")
    before.send("cast", "charge", {"order": "bad-cast"})
    started(before, "slow-suspect")
    wait_for(lambda: (broker.count(DEAD), broker.count(RETRY)) == (2, 1))
    wait_for(lambda: before.finished() == ["done-cast", "done-event"])
    wait_for(lambda: scenarios.outcomes(database).count(None) == 1)
    before.stop()
    wait_for(lambda: broker.count(QUARANTINE) == 1)

    broker.publish(resent(done_cast))
    before.publish("order.placed", "done-event", id="done")
    before.publish("order.placed", "waiting-event")
    before.send("cast", "charge", {"order": "waiting-cast"})
    before.send("cast", "charge", {"order": "waiting-for-a"}, server="a")
    scenarios.fill_outbox(first, broker, database)
    scenarios.fill_link(before, broker, downstream)
    letters = before.dead_letters()
    first.reset()

    after = second.connect(broker.url)
    after.repair()
    link = scenarios.links_between(broker, downstream)["orders"]
    downstream.channel.queue_bind("test.orders", "orders", "eu.other")
    after.run_links(link)
    after.serve(inbox=database.url, server="a")
    assert sorted(after.dead_letters(), key=str) == sorted(letters, key=str)
    after.replay()
    broker.publish(broker.take(RETRY) | {"expiration": "1"})  # its hour is over
    stock = broker.add_queue("test.stock", "moorline.events", "stock.low")
    after.open_outbox(database.url)
    after.outbox("retry")
    after.relay()
    assert after.link("replay", link) == 1

    expected = ["bad-cast", "bad-event", "bad-retry", PARKED, "queued-é", "relayed"]
    expected += ["slow-suspect", "waiting-cast", "waiting-event", "waiting-for-a"]
    wait_for(lambda: set(after.finished()) >= set(expected))
    wait_for(lambda: not after.outbox("status")["backlog"] and downstream.count("test.orders") >= 3)
    after.stop()
    after.stop_links()
    assert sorted(run["order"] for run in after.runs()) == expected
    assert started(after, "bad-retry")[0]["attempt"] == 2
    assert (after.dead_letters(), after.outbox("parked"), broker.count(stock)) == ([], [], 1)
    crossed = [downstream.take("test.orders")["body"] for _ in range(3)]
    assert sorted(crossed) == ["buffered", "forwarded", "parked"]
    status = after.link("status", link)
    assert (status["forwarded"], status["backlog"], status["parked"]) == (3, 0, 0)
