"""What ``Depends`` gives a handler, and when it is cleaned up."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing
from typing import Annotated

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

import moorline
from moorline import Depends
from moorline.inbox import Inbox
from moorline.testing import eventually
from tests.support.matrix import both_apis, on_database


@pytest.fixture
def url(moorline_broker):
    return moorline_broker.url


@pytest.fixture
def service():
    return moorline.Service("s")


def resource(kind, seen):
    def plain():
        try:
            yield "it"
        except BaseException as error:
            seen.append(type(error))
        else:
            seen.append(None)

    async def on_loop():
        try:
            yield "it"
        except BaseException as error:
            seen.append(type(error))
        else:
            seen.append(None)

    return plain if kind == "plain" else on_loop


@both_apis
async def test_nested_dependencies_are_made_once_for_each_message_and_closed_in_reverse(
    bus, service
):
    seen = []

    def base(context: moorline.Context):
        seen.append(f"base for {context.name}")
        yield 1
        seen.append("/base")

    @asynccontextmanager
    async def left(b: Annotated[int, Depends(base)]):
        yield b + 10
        seen.append("/left")

    async def right(b: int = Depends(base)):
        return b + 100

    class Both:
        def __init__(self, a: int = Depends(left), b: int = Depends(right)):
            self.total = a + b

    @service.method
    def m(n: int, both: Annotated[Both, Depends(Both)], empty: dict = Depends(dict)) -> int:
        return n + both.total + len(empty)

    @service.on("e")
    async def h(n: int, b: int = Depends(right)):
        seen.append(n + b)

    async with bus.serve(service):
        assert await bus.client("s").call(m, 1000) == 1112
        await bus.publish("e", 5)
        await eventually(lambda: len(seen) == 6)
    assert seen == ["base for m", "/left", "/base", "base for e", 106, "/base"]


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_clean_up_follows_success_failure_and_cancellation_and_swallows_none(
    bus, service, kind
):
    seen = []

    @service.method(timeout=0.05)
    async def m(n: int, it: str = Depends(resource(kind, seen))) -> str:
        await asyncio.sleep(n)
        return it[2] if n else it

    @service.method
    def fails(it: str = Depends(resource(kind, seen))):
        raise KeyError(it)

    async with bus.serve(service):
        assert await bus.client("s").call(m, 0) == "it"
        with pytest.raises(moorline.RemoteError, match="KeyError"):
            await bus.client("s").call(fails)
        with pytest.raises(moorline.OutcomeUnknown):
            await bus.client("s").call(m, 100)
    assert seen == [None, KeyError, asyncio.CancelledError]


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_clean_up_follows_the_cancellation_at_a_stop(bus, service, kind):
    seen, started = [], asyncio.Event()

    @service.on("e")
    async def h(it: str = Depends(resource(kind, seen))):
        started.set()
        await asyncio.sleep(100)

    worker = await bus.serve(service, grace=0.01).__aenter__()
    await bus.publish("e")
    await started.wait()
    await worker.stop()
    await eventually(lambda: seen == [asyncio.CancelledError])


async def test_a_failure_of_the_clean_up_is_the_messages(bus, service):
    def commits():
        yield
        raise RuntimeError("could not commit")

    @service.method
    def m(_: None = Depends(commits)) -> int:
        return 1

    async with bus.serve(service):
        with pytest.raises(moorline.RemoteError, match="could not commit"):
            await bus.client("s").call(m)


async def test_a_plain_handler_runs_in_the_thread_of_its_plain_dependency(bus, service):
    def connection():
        with closing(sqlite3.connect(":memory:")) as db:
            yield db

    @service.method
    def m(db: sqlite3.Connection = Depends(connection), _: str = Depends(resource("async", []))):
        return db.execute("SELECT 1").fetchone()[0]

    async with bus.serve(service):
        assert await asyncio.gather(*(bus.client("s").call(m) for _ in range(50))) == [1] * 50


async def test_no_message_can_fill_a_dependency(bus, service):
    @service.method
    async def m(is_admin: bool = Depends(lambda: False), **rest: int) -> bool:
        return is_admin

    async with bus.serve(service):
        with pytest.raises(moorline.InvalidArguments, match="unexpected argument 'is_admin'"):
            await bus.client("s").call("m", is_admin=True)


async def test_a_test_overrides_a_dependency_of_a_running_worker_for_a_while(bus, service):
    def gateway():
        return "real"

    def payments(name: str = Depends(gateway)):
        return name

    @service.method
    async def m(name: str = Depends(payments)) -> str:
        return name

    async with bus.serve(service):
        with service.override(gateway, resource("async", [])):
            assert await bus.client("s").call(m) == "it"
        assert await bus.client("s").call(m) == "real"


async def refuses():
    raise PermissionError


class Guard:
    def __call__(self):
        raise PermissionError
        yield


@pytest.mark.parametrize("guard", [Guard(), lambda: refuses(), lambda: Guard()()])
async def test_a_guard_of_any_shape_runs_or_is_refused(bus, service, guard):
    @service.method
    async def m(_: None = Depends(guard)): ...

    async with bus.serve(service):
        with pytest.raises(moorline.RemoteError, match=r"PermissionError|returns a generator"):
            await bus.client("s").call(m)


async def test_a_replacement_that_cannot_work_is_named_at_once(bus, service):
    @service.method
    async def m(it: dict = Depends(dict)): ...

    with pytest.raises(moorline.ConfigError, match="nothing gives"), service.override(dict, needy):
        pass
    async with bus.serve(service):
        with service.override(dict, egg), pytest.raises(moorline.RemoteError, match="cycle"):
            await bus.client("s").call(m)


def chicken(egg: "Annotated[int, Depends(egg)]"): ...
def egg(chicken: "Annotated[int, Depends(chicken)]"): ...
def needy(order_id: int): ...


@pytest.mark.parametrize(
    ("dependency", "problem"),
    [(egg, "cycle of dependencies: egg -> chicken -> egg"), (needy, "'order_id', which nothing")],
)
async def test_what_cannot_be_resolved_is_an_error_at_the_start(bus, service, dependency, problem):
    @service.method
    async def m(it: int = Depends(dependency)): ...

    with pytest.raises(moorline.ConfigError, match=problem):
        await bus.serve(service).__aenter__()


@on_database("sqlite")
async def test_a_dependency_makes_a_session_of_the_inboxs_transaction(bus, service, db, db_url):
    (table := sa.Table("t", sa.MetaData(), sa.Column("n", sa.Integer))).create(db)

    def session(connection: sa.Connection):
        with Session(connection) as made:
            yield made
            made.flush()

    @service.method
    def m(n: int, db: Session = Depends(session)) -> int:
        db.execute(table.insert(), {"n": n})
        return 1 // n

    with pytest.raises(moorline.ConfigError, match="serve it with an inbox"):
        await bus.serve(service).__aenter__()
    with closing(Inbox(db_url)) as inbox:
        async with bus.serve(service, inbox=inbox):
            await bus.client("s").call(m, 1)
            with pytest.raises(moorline.RemoteError):
                await bus.client("s").call(m, 0)
    with db.connect() as connection:
        assert connection.scalars(table.select()).all() == [1]
