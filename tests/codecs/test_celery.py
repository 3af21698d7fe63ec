"""Against Celery itself: its client with a moorline worker, and its worker with an outbox."""

import asyncio
import time
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import celery
import pydantic
import pytest
from celery.exceptions import InvalidTaskError, TaskRevokedError

import moorline
from moorline._transport.interface import Queue
from moorline.testing import eventually
from tests.support.celery_app import app_for
from tests.support.tools import Gate, waiting_dead

pytestmark = pytest.mark.transient_queues  # which the results of rpc:// need

ONCE = moorline.Retry(attempts=1)
TYPED = [
    datetime(2030, 1, 2, 3, tzinfo=UTC),
    date(2030, 1, 2),
    Decimal("1.10"),
    UUID(int=7),
    b"\xff",
]


class File(pydantic.BaseModel):
    content: bytes


@dataclass
class Total:
    cents: int


class Client:
    """Celery's results belong to the thread that sent the task."""

    def __init__(self, app):
        self.app = app

    async def run(self, name, *args, kwargs=None, **options):
        def run():
            return self.app.send_task(name, args, kwargs, queue="moved", **options).get(timeout=30)

        return await asyncio.to_thread(run)


@pytest.fixture
async def client(url, raw):
    await raw.declare(Queue("moved"))
    with app_for(url) as app:
        yield Client(app)


@pytest.fixture
def runs():
    return []


@pytest.fixture
def service(runs):
    service = moorline.Service("s")

    def task(name, retry=ONCE):
        return service.consume("moved", name, codec="celery", retry=retry)

    @task("shop.add")
    async def add(a: int, b: int = 10) -> Total:
        runs.append(time.time())
        return Total(a + b)

    @task("shop.echo")
    def echo(value):
        return value

    @task("shop.size")
    def size(file: File, when: datetime):
        return [len(file.content), when.year]

    @task("shop.fail", moorline.Retry(attempts=2, delay=0.05))
    def fail(context: moorline.Context):
        runs.append(context.attempt)
        raise KeyError("on purpose")

    @task("shop.opaque")
    def opaque():
        return object()

    return service


@pytest.mark.each_broker
async def test_a_client_gets_results_and_errors(bus, client, service, runs):
    async with bus.serve(service):
        assert await client.run("shop.echo", TYPED) == TYPED
        assert await client.run("shop.echo", "x" * 999, compression="gzip") == "x" * 999
        assert await client.run("shop.echo", b"\xff", serializer="msgpack") == b"\xff"
        assert await client.run("shop.size", {"content": b"\xff\xfe"}, TYPED[0]) == [2, 2030]
        with pytest.raises(KeyError, match="on purpose"):
            await client.run("shop.fail")
        assert runs == [1, 2]
        assert await client.run("shop.add", 1) == {"cents": 11}
        assert await client.run("shop.add", 1, kwargs={"b": 2}) == {"cents": 3}
        with pytest.raises(InvalidTaskError, match="argument 'a': Expected `int`"):
            await client.run("shop.add", "one")
        with pytest.raises(InvalidTaskError, match="no handler takes"):
            await client.run("shop.unknown")
        with pytest.raises(Exception, match="cannot encode for Celery"):
            await client.run("shop.opaque")
        letters = await waiting_dead(bus, "s", 3)
    assert [each.name for each in letters] == ["shop.fail", "shop.add", "shop.unknown"]
    assert all(each.message_id == each.headers["id"] for each in letters)


@pytest.mark.each_broker
async def test_a_countdown_waits_on_the_broker_and_behind_no_longer_one(
    bus, connect, raw, client, service, runs
):
    async with bus.serve(service):
        await asyncio.to_thread(
            client.app.send_task, "shop.add", (0,), queue="moved", countdown=60, ignore_result=True
        )
        await eventually(lambda: raw.holds("moorline.delay.32000", ready=1))
        sent, result = time.time(), asyncio.create_task(client.run("shop.add", 1, countdown=1.6))
        await eventually(lambda: raw.holds("moorline.delay.1000", ready=1))
    async with (await connect()).serve(service):
        assert await result == {"cents": 11}
    assert len(runs) == 1
    assert runs[0] >= sent + 1.6


async def test_an_expired_task_is_revoked_and_does_not_run(bus, client, runs):
    service, gate = moorline.Service("s", concurrency=1), Gate()

    @service.consume("moved", "shop.wait", codec="celery")
    async def wait():
        await gate.wait()

    async with bus.serve(service):
        first = asyncio.create_task(client.run("shop.wait"))
        await gate.reached()
        with pytest.raises(TaskRevokedError, match="expired"):
            await client.run("shop.wait", countdown=60, expires=30)
        late = asyncio.create_task(client.run("shop.wait", expires=1))
        await eventually(lambda: bus._opened[0]._tick_consumers() == 3)
        expired = time.time() + 1
        await eventually(lambda: time.time() > expired)
        gate.open()
        await first
        with pytest.raises(TaskRevokedError):
            await late
    assert (len(gate.arrived), bus.health().counters.expired) == (1, 2)


async def test_a_feature_that_is_not_honoured_is_refused_by_name_and_kept(
    bus, client, service, runs
):
    def add(**options):
        return celery.signature("shop.add", (1,), app=client.app).set(queue="moved", **options)

    def send():
        add(chord=add()).apply_async()
        with pytest.raises(InvalidTaskError, match="a chain"):
            (add() | add()).apply_async().get(timeout=30)
        add().apply_async(link=add())
        add().apply_async(link_error=add())
        add(time_limit=5).apply_async()
        add(compression="bzip2").apply_async()
        add(serializer="pickle").apply_async()

    async with bus.serve(service):
        await asyncio.to_thread(send)
        errors = sorted(each.error for each in await waiting_dead(bus, "s", 7))
    named = "a chain,", "a chord,", "a link,", "a link_error,", "x-bz2", "time_limit", "pickle"
    assert all(name in error for name, error in zip(named, errors, strict=True)), errors
    assert runs == []


async def test_without_a_pattern_a_function_takes_the_task_that_celery_would_name(bus, client):
    service = moorline.Service("s")

    @service.consume("moved", codec="celery")
    def double(n: int):
        return 2 * n

    async with bus.serve(service):
        assert await client.run(f"{__name__}.double", 4) == 8


async def test_with_an_inbox_a_repeated_task_is_answered_and_not_run(
    bus, client, service, runs, tmp_path
):
    async with bus.serve(service, inbox=f"sqlite:///{tmp_path}/inbox.db"):
        assert await client.run("shop.add", 1, task_id="same") == {"cents": 11}
        with app_for(client.app.conf.broker_url) as other:
            assert await Client(other).run("shop.add", 1, task_id="same") == {"cents": 11}
            assert len(runs) == 1
        with app_for(client.app.conf.broker_url) as other:
            assert await Client(other).run("shop.add", 2, task_id="same") == {"cents": 12}


async def test_a_celery_worker_runs_tasks_from_an_outbox(bus, processes, tmp_path):
    options = "--pool=solo", "--without-mingle", "--without-gossip", "--without-heartbeat"
    processes.start("-m", "celery", "-A", "tests.support.celery_app", "worker", *options)
    with closing(moorline.outbox.Outbox(f"sqlite:///{tmp_path}/outbox.db")) as outbox:
        for payload in (TYPED, Total(3), None):
            outbox.send(payload, queue="celery", codec="celery", name="shop.record", key="k")
        async with bus.relay(outbox, max_pause=0.5):  # the rows wait for the worker's queue
            await eventually(lambda: len(processes.noted("task")) == 3, 60)
    expected = [(repr(tuple(TYPED)), "{}"), ("()", "{'cents': 3}"), ("()", "{}")]
    assert processes.noted("task") == expected
