"""The outbox's and inbox's tables, against the literals, on each database."""

import pytest

from tests.formats import scenarios
from tests.formats.broker import opened, resent, wait_for
from tests.formats.literals import assert_matches, load
from tests.formats.scenarios import DEAD, odd_event, reply_to


def messages(release):
    return load(release, "serving") | load(release, "sending")


def test_tables_rows_and_keys_are_written_as_before(release, new, broker, database):
    frozen, given = load(release, database.kind), messages(release)
    database.execute(*frozen.pop("ddl"))
    before = database.structure()
    database.execute(*(f"DROP TABLE {name}" for name in before))

    assert_matches(scenarios.storing(new, broker, database, given), frozen, given)
    now = database.structure()
    assert len(before) == 6
    assert_matches(now, before)
    for name, table in before.items():  # the release's own inserts have to go on working
        for added in now[name]["columns"].keys() - table["columns"].keys():
            assert now[name]["columns"][added]["nullable"] or now[name]["columns"][added]["default"]


def test_frozen_tables_open_unchanged_and_their_rows_count(release, new, broker, database):
    frozen, given = load(release, database.kind), messages(release)
    sent, rows = given["sent"], frozen["rows"]
    database.execute(*frozen["ddl"])
    database.insert(rows)
    before = database.structure()
    app = new.connect(broker.url)
    app.repair()
    app.serve(inbox=database.url, create=False)

    broker.add_queue(sent["call"]["reply_to"])
    stored = [row["outcome"] for row in rows["moorline_inbox"].values() if row["outcome"]]
    for name in ("call", "failing call"):
        broker.publish(resent(sent[name]))
        reply = opened(reply_to(broker, sent[name])) | {"_unique_id": None}
        assert reply in [opened({"body": each}) | {"_unique_id": None} for each in stored]
    for request in (sent["failing cast"], given["moved"]["replayed cast"]):
        broker.publish(resent(request))
        broker.take(DEAD, "bad-cast", "carddeclined")
    broker.publish(sent["cast"], sent["event"], odd_event(sent))
    app.send("cast", "charge", {"order": "last cast"})
    app.publish("order.shipped", "last event")

    app.open_outbox(database.url, create=False)
    status = app.outbox("status")
    assert (status["backlog"], status["waiting"], status["parked"]) == (2, 1, 1)
    assert [row["id"] for row in app.outbox("parked")] == ["o2"]
    app.outbox("add", "order.placed", "added", key="k")
    app.outbox("retry")
    low = broker.add_queue("test.stock", "moorline.events", "stock.low")
    app.relay()
    waiting = broker.take(low)
    assert (waiting["message_id"], waiting["body"]) == ("o1", '"waiting"')
    wait_for(lambda: not app.outbox("status")["backlog"] and len(app.finished()) >= 5)
    app.stop()

    assert app.finished() == ["added", "last cast", "last event", scenarios.PARKED, "queued-é"]
    [queued] = scenarios.started(app, "queued-é")
    assert (queued["id"], queued["key"], queued["headers"]) == ("o4", "k", {"s": "é", "b": True})
    assert_matches(database.structure(), before)
    assert_matches(database.rows()["moorline_schema"], rows["moorline_schema"])


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_a_frozen_claim_of_a_dead_worker_is_answered_as_before(release, new, broker, database):
    given = messages(release) | load(release, "sqlite")
    written = scenarios.abandoning(new, broker, database, given)
    assert_matches(written, load(release, "abandoning"), given["sent"])
