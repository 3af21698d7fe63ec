"""Schedules as a user sees them, mostly on the in-memory broker's clock."""

import asyncio
import json
from contextlib import closing
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa

import moorline
from moorline._cli.asyncapi.document import document
from moorline.inbox import Inbox
from moorline.testing import eventually
from tests.support.matrix import both_apis, on_database
from tests.support.ticking import CLAIMS, STATUS, WrongClock, gaps, ticking
from tests.telemetry.conftest import spans  # noqa: F401

HOUR, DAY = 3600, 86400


@pytest.fixture
def broker(moorline_broker):
    """Its clock is a second past midnight, in UTC."""
    moorline_broker.jump(DAY - moorline_broker.now().timestamp() % DAY + 1)
    return moorline_broker


@pytest.fixture
def url(broker):
    return broker.url


@pytest.fixture
def ticks():
    return []


@both_apis
async def test_a_day_passes_with_each_tick_run_once_by_three_workers(connect, broker, ticks):
    a, b, c = [(await connect()).serve(ticking(ticks, HOUR)) for _ in range(3)]
    async with a, b, c:
        await broker.advance(DAY)
        assert gaps(ticks) == [HOUR] * 23
        assert ticks[0].timestamp() % DAY == HOUR
    assert broker.sent() == broker.published() == []


async def test_a_tick_passes_through_middleware_and_dependencies(bus, broker, spans):  # noqa: F811
    service, seen = moorline.Service("s"), []

    @service.middleware
    async def note(context, call_next):
        seen.append(context)
        return await call_next()

    @service.cron("0 12 * * *", tz="Asia/Tokyo", timeout=5)
    def lunch(context: moorline.Context, menu: str = moorline.Depends(lambda: "rice"), n: int = 2):
        seen.append((menu, n, 0 < context.time_left <= 5))

    async with bus.serve(service):
        await broker.advance(3 * HOUR - 5)
        assert not seen
        await broker.advance(5)
    context, arguments = seen
    assert arguments == ("rice", 2, True)
    assert (context.kind, context.name, context.tick.hour) == ("tick", "lunch", 12)
    assert context.tick.tzinfo == ZoneInfo("Asia/Tokyo")
    assert context.id == f"s.lunch@{context.tick.astimezone(UTC).isoformat()}"
    assert [each.name for each in spans.get_finished_spans()] == ["process moorline.ticks.s.lunch"]


@on_database("sqlite")
async def test_a_tick_writes_in_the_inboxs_transaction(bus, broker, db, db_url):
    service = moorline.Service("s")
    (table := sa.Table("t", sa.MetaData(), sa.Column("minute", sa.Integer))).create(db)

    @service.every(60)
    def job(context: moorline.Context, connection: sa.Connection):
        connection.execute(table.insert().values(minute=context.tick.minute))
        assert context.tick.minute != 2

    with closing(Inbox(db_url)) as inbox:
        async with bus.serve(service, inbox=inbox):
            await broker.advance(180)
    with db.connect() as connection:
        assert list(connection.scalars(table.select())) == [1, 3]


async def test_a_tick_may_call_its_own_service(bus, broker):
    service, results = moorline.Service("s"), []
    service.method(name="double")(lambda n: 2 * n)

    @service.every(60)
    async def job(context: moorline.Context):
        results.append(await context.bus.client("s").call("double", n=context.tick.minute))

    async with bus.serve(service):
        await broker.advance(120)
    assert results == [2, 4]


async def test_a_handler_that_wants_a_payload_is_refused(bus):
    service = moorline.Service("s")
    service.every(1, name="job")(lambda order: None)
    with pytest.raises(moorline.ConfigError, match="takes order, but a tick has no payload"):
        await bus.serve(service).__aenter__()


@pytest.mark.parametrize("month", [3, 10])
async def test_a_nightly_job_runs_once_a_night_when_the_clocks_change(bus, broker, ticks, month):
    start = datetime(broker.now().year + 1, month, 23, 12, tzinfo=UTC)
    broker.jump((start - broker.now()).total_seconds())
    async with bus.serve(ticking(ticks, "30 2 * * *", tz="Europe/Paris")):
        await broker.advance(9 * DAY)
    assert [each.day for each in ticks] == [*range(24, 32), 1]
    assert len({each.utcoffset() for each in ticks}) == 2


@pytest.mark.parametrize(("away", "runs"), [(35, [10, 20, 30]), (HOUR + 5, [HOUR])])
async def test_missed_ticks_all_run_after_a_restart_and_as_one_after_an_outage(
    bus, broker, ticks, away, runs
):
    async with bus.serve(ticking(ticks, 10)):
        pass
    await broker.advance(away)
    async with bus.serve(ticking(ticks, 10)):
        await broker.wait_idle()
    assert [each.timestamp() % DAY for each in ticks] == runs


async def test_ticks_that_pass_during_a_run_become_one_after_it(connect, broker, ticks):
    end = asyncio.Event()
    a, b = [(await connect()).serve(ticking(ticks, 10, end.wait)) for _ in range(2)]
    async with a, b:
        broker.jump(10)
        await eventually(lambda: ticks)
        broker.jump(35)
        with pytest.raises(AssertionError, match=r"s\.job is running a tick"):
            await broker.wait_idle(0.05)
        assert len(ticks) == 1
        end.set()
        await broker.advance(10)
    assert gaps(ticks) == [30, 10]


async def test_a_stopping_worker_leads_until_its_run_ends(connect, broker, ticks):
    end = asyncio.Event()
    a, b = [(await connect()).serve(ticking(ticks, 10, end.wait)) for _ in range(2)]
    async with a, b:
        broker.jump(10)
        await eventually(lambda: ticks)
        stopping = asyncio.create_task(a.stop())
        broker.jump(10)
        await asyncio.wait([stopping], timeout=0.1)
        assert len(ticks) == 1
        end.set()
        await stopping
        await broker.wait_idle()
    assert gaps(ticks) == [10]


@pytest.mark.parametrize("error", [ValueError("no"), moorline.RetryLater(1)])
async def test_a_failed_run_is_logged_and_not_repeated(bus, broker, ticks, caplog, error):
    async def fail():
        raise error

    async with bus.serve(ticking(ticks, 60, fail)):
        await broker.advance(180)
        assert bus.health()
    assert gaps(ticks) == [60, 60]
    assert bus.health().counters.failed == caplog.text.count("job failed on tick") == 3


async def test_a_run_is_cancelled_at_its_time_limit(bus, broker, ticks, caplog):
    async with bus.serve(ticking(ticks, 60, asyncio.Event().wait, timeout=5), grace=0):
        broker.jump(60)
        await eventually(lambda: ticks)
        broker.jump(5)
        await broker.wait_idle()
        assert "ran past its timeout of 5 s" in caplog.text
        broker.jump(55)
        await eventually(lambda: len(ticks) == 2)


async def test_a_changed_schedule_makes_up_for_nothing_before_it(bus, broker, ticks):
    async with bus.serve(ticking(ticks, "0 3 * * *")):
        await broker.advance(4 * HOUR)
    await broker.advance(8 * HOUR)
    async with bus.serve(ticking(ticks, "0 9 * * *")):
        await broker.advance(DAY)
    assert gaps(ticks) == [30 * HOUR]


async def test_in_a_deploy_the_new_schedule_follows_the_old(connect, broker, ticks):
    old, new = [(await connect()).serve(ticking(ticks, each)) for each in (60, 20)]
    async with old, new:
        await broker.advance(130)
        await old.stop()
        await broker.advance(50)
    assert gaps(ticks) == [60, 20, 20, 20]


async def test_a_removed_schedule_stops_and_piles_nothing_up(bus, broker, raw, ticks):
    async with bus.serve(ticking(ticks)):
        await broker.advance(600)
    await broker.advance(DAY)
    assert len(ticks) == 10
    assert [(await raw.state(each)).ready for each in (CLAIMS, STATUS)] == [1, 1]


@pytest.mark.parametrize("ahead", [300, -300])
async def test_a_wrong_clock_moves_no_tick(connect, broker, ticks, ahead, caplog):
    async def note_time():
        late.append((broker.now() - ticks[-1]).total_seconds())

    buses, late = [await connect() for _ in range(3)], []
    wrong = WrongClock(buses[1], ahead)
    workers = [await bus.serve(ticking(ticks, 10, note_time)).__aenter__() for bus in buses]
    for worker in workers:
        await broker.advance(30)
        wrong.ahead *= -1  # it is set wrong the other way, also while it leads
        await broker.advance(31)
        await worker.stop()
    assert gaps(ticks) == [10] * 17
    assert max(map(abs, late)) < 1.1
    assert "this host's clock differs from the broker's by" in caplog.text


async def test_the_broker_tells_a_schedules_next_ticks(bus, broker, raw, ticks):
    async with bus.serve(ticking(ticks, "0 3 * * *", tz="UTC")):
        await broker.advance(DAY)
        record = json.loads((await raw.take(STATUS)).body)
    coming = [ticks[0] + timedelta(days=n) for n in range(1, 6)]
    assert list(map(datetime.fromisoformat, record["next"])) == coming
    assert record["last"] == record["through"] == f"{ticks[0]:%FT%TZ}"
    assert (record["format"], record["rule"]) == (1, {"cron": "0 3 * * *", "tz": "UTC"})


async def test_a_strangers_message_is_dropped(bus, broker, raw, ticks):
    async with bus.serve(ticking(ticks)):
        await raw.publish("", CLAIMS, b"", b"{}", b'{"through": 1}', type="moorline.schedule")
        await broker.advance(120)
    assert len(ticks) == 2


def test_asyncapi_lists_schedules():
    assert document(ticking([]))["x-schedules"] == {"job": {"every": 60}}
