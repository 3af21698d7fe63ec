"""Users' functions around handlers and around sends."""

import asyncio
import contextvars
import threading
from contextlib import closing, suppress

import pytest
import sqlalchemy as sa

import moorline
from moorline.inbox import Inbox
from moorline.testing import eventually
from tests.support.matrix import both_apis, on_database
from tests.support.tools import waiting_dead

kinds = pytest.mark.parametrize("outer", ["plain", "async"])
handlers = pytest.mark.parametrize("inner", ["plain", "async"])
user = contextvars.ContextVar("user")


@pytest.fixture
def url(moorline_broker):
    return moorline_broker.url


@pytest.fixture
def service():
    return moorline.Service("s")


def noting(kind, seen, label):
    def plain(subject, call_next):
        seen.append(f"{label} {subject.kind} {subject.name}")
        try:
            return call_next()
        finally:
            seen.append(f"/{label}")

    async def on_loop(subject, call_next):
        seen.append(f"{label} {subject.kind} {subject.name}")
        try:
            return await call_next()
        finally:
            seen.append(f"/{label}")

    return plain if kind == "plain" else on_loop


def of_kind(kind, function):
    async def on_loop(n: int = 0):
        return function(n)

    def plain(n: int = 0):
        return function(n)

    return plain if kind == "plain" else on_loop


@both_apis
@kinds
@handlers
async def test_middleware_runs_around_methods_and_handlers_outermost_first(
    bus, service, outer, inner
):
    service.middleware(noting(outer, seen := [], "a"))
    service.middleware(noting(inner, seen, "b"))
    service.method(of_kind(inner, lambda n: n + 1), name="m")
    service.on("e", name="h")(of_kind(outer, seen.append))
    async with bus.serve(service):
        assert await bus.client("s").call("m", n=1) == 2
        await bus.publish("e", 7)
        await eventually(lambda: len(seen) == 9)
    assert seen == ["a call m", "b call m", "/b", "/a", "a event e", "b event e", 7, "/b", "/a"]


@handlers
async def test_middleware_can_refuse_replace_and_map_errors(bus, service, inner):
    @service.middleware
    async def guard(context, call_next):
        if "user" not in context.request_context:
            raise PermissionError("who?")
        user.set(context.request_context["user"])
        try:
            return await call_next()
        except ZeroDivisionError:
            return "infinite"

    service.method(of_kind(inner, lambda n: f"{user.get()} {1 / n}"), name="m")
    async with bus.serve(service):
        known = bus.client("s", context={"user": "u1"})
        assert [await known.call("m", n=n) for n in (2, 0)] == ["u1 0.5", "infinite"]
        with pytest.raises(moorline.RemoteError, match="who"):
            await bus.client("s").call("m", n=1)


@kinds
async def test_middleware_cannot_run_a_method_twice_nor_after_it_has_returned(bus, service, outer):
    ran, kept = [], []

    def plain(context, call_next):
        kept.append(call_next)
        return context.name == "m" and [call_next(), call_next()]

    async def on_loop(context, call_next):
        kept.append(call_next)
        return context.name == "m" and await asyncio.gather(call_next(), call_next())

    service.middleware(plain if outer == "plain" else on_loop)
    service.method(of_kind(outer, ran.append), name="m")
    service.method(of_kind(outer, ran.append), name="skipped")
    async with bus.serve(service):
        with pytest.raises(moorline.RemoteError, match="can be called once"):
            await bus.client("s").call("m")
        await bus.client("s").call("skipped")
        with pytest.raises(moorline.ConfigError, match="until its middleware returns"):
            await kept[-1]()
    assert ran == [0]


async def test_plain_stages_share_a_thread_even_with_an_async_one_between(bus, service):
    threads = []

    @service.middleware
    def outer(context, call_next):
        threads.append(threading.get_ident())
        return call_next()

    service.middleware(noting("async", [], "between"))
    service.method(of_kind("plain", lambda n: threads.append(threading.get_ident())), name="m")
    async with bus.serve(service):
        await bus.client("s").call("m")
    assert threads[0] == threads[1] != threading.get_ident()


@on_database("sqlite")
async def test_a_failure_that_middleware_swallows_still_rolls_the_transaction_back(
    bus, service, db, db_url
):
    (table := sa.Table("t", sa.MetaData(), sa.Column("n", sa.Integer))).create(db)

    @service.middleware
    async def lenient(context, call_next):
        try:
            return await call_next()
        except ZeroDivisionError:
            return -1

    @service.method
    def m(n: int, db: sa.Connection) -> int:
        db.execute(table.insert(), {"n": n})
        return 1 // n

    with closing(Inbox(db_url)) as inbox:
        async with bus.serve(service, inbox=inbox):
            assert [await bus.client("s").call("m", n=n) for n in (0, 1)] == [-1, 1]
    with db.connect() as connection:
        assert connection.scalars(table.select()).all() == [1]


async def test_an_event_that_middleware_fails_is_retried_and_dead_lettered(bus, service):
    attempts = []

    @service.middleware
    def fails(context, call_next):
        attempts.append(context.attempt)
        raise KeyError("no tenant")

    service.on("e", name="h", retry=moorline.Retry(attempts=2, delay=0.01))(of_kind("async", print))
    async with bus.serve(service):
        await bus.publish("e", 1)
        [letter] = await waiting_dead(bus, "s", 1)
    assert attempts == [1, 2]
    assert "no tenant" in letter.error


@both_apis
@kinds
async def test_a_buses_middleware_sees_each_send_and_adds_to_it(
    connect, service, moorline_broker, outer
):
    bus, got = await connect(), []
    moorline_broker.add_queue("q")
    core = getattr(bus, "_blocking", bus)
    core.middleware(noting(outer, seen := [], "a"))

    @core.middleware
    async def stamp(send, call_next):
        send.headers["tenant"] = "t1"
        send.request_context["token"] = "secret"
        return await call_next()

    @service.method(name="m")
    @service.on("e")
    @service.consume("q")
    async def note(context: moorline.Context) -> int:
        got.append((context.kind, context.headers["tenant"], context.request_context))
        return 1

    async with bus.serve(service):
        assert await bus.client("s").call("m") == 1
        await bus.client("s").cast("m")
        await bus.client("s").broadcast("m")
        assert await bus.publish("e", id="given") == "given"
        await bus.send(None, queue="q")
        await eventually(lambda: len(got) == 5)
    assert seen[::2] == ["a call m", "a cast m", "a broadcast m", "a publish e", "a send q"]
    assert sorted(got, key=lambda each: each[0]) == [
        *((kind, "t1", {"token": "secret"}) for kind in ("broadcast", "call", "cast")),
        *[("event", "t1", {})] * 2,
    ]


async def test_a_send_can_be_tried_again_only_if_it_was_not_sent(bus, service):
    ran = []

    @bus.middleware
    async def insists(send, call_next):
        try:
            return await call_next()
        except moorline.NotSent:
            await bus.serve(service).__aenter__()
            return await call_next()
        except moorline.RemoteError:
            return await call_next()

    service.method(of_kind("async", lambda n: ran.append(n) or 1 // n), name="m")
    assert await bus.client("s").call("m", n=1) == 1
    with pytest.raises(moorline.ConfigError, match="only if nothing was sent"):
        await bus.client("s").call("m", n=0)
    assert ran == [1, 0]


async def test_not_sent_from_a_middleware_after_the_send_is_neither_repeated_nor_believed(
    bus, service
):
    @bus.middleware
    async def audit(send, call_next):
        await call_next()
        raise moorline.NotSent("the audit event")

    service.method(of_kind("async", (ran := []).append), name="m")
    async with bus.serve(service):
        with pytest.raises(moorline.OutcomeUnknown, match="the audit event"):
            await bus.client("s").call("m")
    assert ran == [0]


async def forgets_await(subject, call_next):
    return call_next()


async def skips(send, call_next): ...


async def swallows(send, call_next):
    with suppress(moorline.NotSent):
        await call_next()


async def dawdles(send, call_next):
    await asyncio.sleep(100)


@pytest.mark.parametrize(
    ("middleware", "error"),
    [
        (forgets_await, moorline.ConfigError),
        (skips, moorline.NotSent),
        (swallows, moorline.Undeliverable),
        (dawdles, moorline.NotSentTimeout),
    ],
)
async def test_no_middleware_makes_a_success_of_what_was_not_confirmed(bus, middleware, error):
    bus.middleware(middleware)
    with pytest.raises(error):
        await bus.publish("e", require_subscriber=True, timeout=0.1 if middleware is dawdles else 5)


async def test_a_missing_await_does_not_acknowledge_an_event(bus, service):
    service.middleware(forgets_await)
    service.on("e", name="h", retry=moorline.Retry(attempts=1))(of_kind("async", print))
    async with bus.serve(service):
        await bus.publish("e", 1)
        [letter] = await waiting_dead(bus, "s", 1)
    assert "lacks an await" in letter.error


def yielding(context, call_next):
    yield


@pytest.mark.parametrize("wrong", [lambda context: None, yielding, 5])
def test_what_cannot_be_a_middleware_is_refused_at_once(service, wrong):
    with pytest.raises(moorline.ConfigError, match="a middleware"):
        service.middleware(wrong)
