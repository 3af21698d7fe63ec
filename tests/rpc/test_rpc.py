import asyncio
import contextvars
import enum
import functools
import sys
import threading
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

import msgspec
import pydantic
import pytest

import moorline
from moorline._broker import declarations
from moorline.testing import eventually
from tests.support.matrix import any_url, everywhere  # noqa: F401
from tests.support.raw import envelope, opened
from tests.support.tools import Gate, ends_by, waiting_dead

pytestmark = [everywhere, pytest.mark.oldest_broker]


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Plain:
    when: datetime
    colour: Colour


class Packed(msgspec.Struct):
    id: uuid.UUID
    data: bytes


class Model(pydantic.BaseModel):
    count: pydantic.PositiveInt


@pytest.fixture
def service():
    service = moorline.Service("s")

    @service.method
    async def add(a: int, b: Annotated[int, msgspec.Meta(ge=0)] = 1) -> int:
        return a + b

    return service


async def test_a_call_by_function_returns_the_annotated_type_and_by_name_json(bus, service):
    @service.method
    def turn(plain: Plain, packed: list[Packed], model: Model) -> tuple[Model, Packed, Plain]:
        return model, packed[0], plain

    plain = Plain(datetime(2030, 1, 2, tzinfo=UTC), Colour.RED)
    packed, model = Packed(uuid.UUID(int=1), b"\xff"), Model(count=2)
    async with bus.serve(service):
        client = bus.client("s")
        assert await client.call(turn, plain, [packed], model=model) == (model, packed, plain)
        assert await client.call("turn", plain=plain, packed=[packed], model={"count": 2}) == [
            {"count": 2},
            {"id": str(packed.id), "data": "/w=="},
            {"when": "2030-01-02T00:00:00Z", "colour": "red"},
        ]


async def test_a_stub_types_a_call_without_the_service_code(bus, service):
    def add(a: int) -> int: ...

    async with bus.serve(service):
        assert await bus.client("s").call(add, 2) == 3


async def test_wrong_arguments_and_names_are_refused_with_the_cause(bus, service):
    async with bus.serve(service):
        client = bus.client("s")
        for arguments, cause in [
            ({"a": "1"}, "argument 'a': Expected `int`, got `str`"),
            ({"a": True}, "got `bool`"),
            ({"a": 1, "b": -1}, ">= 0"),
            ({}, "missing argument 'a'"),
            ({"a": 1, "c": 1}, "unexpected argument 'c'; it takes a, b"),
            ({"a": 1, "timeout": 1}, r"use client\(\.\.\., timeout=\)"),
        ]:
            with pytest.raises(moorline.InvalidArguments, match=cause):
                await client.call("add", **arguments)
        with pytest.raises(moorline.NoSuchMethod, match="no method 'ad'; it has add"):
            await client.call("ad")
        assert bus.health().counters.handled == 0


async def test_whatever_a_handler_raises_reaches_the_caller_and_harms_nothing(bus, service):
    errors = [KeyError("k"), SystemExit(3), asyncio.CancelledError(), OSError("\ud800" * 10**6)]

    @service.method
    async def in_loop(n: int):
        raise errors[n]

    @service.method
    def in_thread(n: int):
        raise errors[n]

    async with bus.serve(service):
        client = bus.client("s")
        for method in ("in_loop", "in_thread"):
            for n, error in enumerate(errors):
                with pytest.raises(moorline.RemoteError) as caught:
                    await client.call(method, n=n)
                assert caught.value.exc_type == type(error).__name__
        assert "in in_thread" in caught.value.traceback
        assert await client.call("add", a=1) == 2


async def test_a_refusal_further_down_does_not_say_that_nothing_ran(bus, service):
    @service.method
    async def relay(context: moorline.Context):
        await context.bus.client("s").call("missing")

    async with bus.serve(service):
        with pytest.raises(moorline.RemoteError, match="NoSuchMethod") as caught:
            await bus.client("s").call("relay")
    assert type(caught.value) is moorline.RemoteError


async def test_a_result_that_does_not_fit_is_an_error_not_a_timeout(connect, service):
    @service.method
    def wrong(kind: str) -> list[int] | str:
        return {"type": ["1"], "json": object(), "size": "x" * 5000}[kind]

    bus = await connect(max_message_size=4096)
    async with bus.serve(service):
        for kind, cause in [("type", "Expected `int`"), ("json", "JSON"), ("size", "4096")]:
            with pytest.raises(moorline.InvalidResult, match=cause):
                await bus.client("s").call("wrong", kind=kind)


async def test_the_limits_on_size_and_nesting_hold_exactly(bus, service):
    @service.method
    async def echo(value):
        return value

    deepest = functools.reduce(lambda inner, _: [inner], range(64), 0)
    async with bus.serve(service):
        client = bus.client("s")
        assert await client.call("echo", value=deepest) == deepest
        with pytest.raises(moorline.TooLarge, match="64 levels"):
            await client.call("echo", value=[deepest])
        with pytest.raises(moorline.TooLarge, match="max_message_size"):
            await client.call("echo", value="x" * 2**24)


async def test_a_request_over_the_workers_limit_is_answered(bus, connect, service):
    async with (await connect(max_message_size=1024)).serve(service):
        with pytest.raises(moorline.InvalidArguments, match="max_message_size is 1024"):
            await bus.client("s").call("add", a="x" * 2000)


async def test_a_service_that_never_ran_is_undeliverable(bus):
    client = bus.client("nobody", timeout=30)
    for send in (client.call, client.cast):
        with ends_by(1), pytest.raises(moorline.Undeliverable, match="'nobody'"):
            await send("m")
    await client.broadcast("m")


async def test_a_cast_reaches_one_worker_a_broadcast_all_and_server_the_named(connect, bus):
    seen = []
    for name in ("one", "two"):
        service = moorline.Service("s")
        service.method(lambda tag, name=name: seen.append((tag, name)), name="see")
        await (await connect()).serve(service, server=name).__aenter__()
    await bus.client("s").cast("see", tag="cast")
    await bus.client("s").broadcast("see", tag="all")
    for _ in range(4):
        await bus.client("s", server="two").call("see", tag="named")
    await eventually(lambda: len(seen) == 7)
    assert {name for tag, name in seen if tag == "all"} == {"one", "two"}
    assert [name for tag, name in seen if tag == "named"] == ["two"] * 4


async def test_a_cast_waits_for_a_worker_and_one_that_fails_is_dead_lettered(bus, service):
    done = []

    @service.method
    def divide(by: int):
        done.append(6 // by)

    async with bus.serve(service):
        pass
    client = bus.client("s")
    await client.cast(divide, by=0)
    await client.cast("divide", by="x")
    await client.cast(divide, by=2)
    with pytest.raises(moorline.InvalidMessage, match="Expected `int`"):
        await client.cast(divide, by="x")
    async with bus.serve(service):
        letters = await waiting_dead(bus, "s", 2)
        await eventually(lambda: done == [3])
    assert sorted(each.error.split(":")[0] for each in letters) == [
        "InvalidArguments",
        "ZeroDivisionError",
    ]


async def test_versions_and_namespaces_choose_the_method(bus):
    service = moorline.Service("s", version="2.3")

    @service.method(name="m", version="1.1")
    def old():
        return "old"

    service.method(lambda: "new", name="m")
    service.method(lambda: "admin", name="m", namespace="admin")
    async with bus.serve(service):
        assert await bus.client("s").call("m") == "old"
        assert await bus.client("s").call(old) == "old"
        assert await bus.client("s", version="2.1").call("m") == "new"
        assert await bus.client("s", version="2.3", namespace="admin").call("m") == "admin"
        for options in ({"version": "2.4"}, {"namespace": "other"}):
            with pytest.raises(moorline.UnsupportedVersion, match=r"it serves version '1\.1'"):
                await bus.client("s", **options).call("m")


async def test_a_handler_sees_the_request_context_and_its_time(bus, service):
    @service.method
    def who(context: moorline.Context, **rest: int):
        return context.request_context, context.name, len(context.id), context.time_left, rest

    async with bus.serve(service):
        client = bus.client("s", timeout=60, context={"project": "p1", "roles": ["admin"]})
        context, name, id_length, left, rest = await client.call("who", n=1)
        with pytest.raises(moorline.InvalidArguments, match="unexpected argument 'context'"):
            await client.call("who", context=1)
    assert (context, name, id_length) == ({"project": "p1", "roles": ["admin"]}, "who", 32)
    assert (30 < left <= 60, rest) == (True, {"n": 1})


async def test_calls_overlap_and_each_reply_finds_its_caller(bus):
    service, gate = moorline.Service("s", concurrency=200), Gate()

    @service.method
    async def wait(n: int) -> int:
        await gate.wait()
        return n

    async with bus.serve(service):
        calls = asyncio.gather(*(bus.client("s").call(wait, n) for n in range(200)))
        await gate.reached(200)
        gate.open()
        assert await calls == list(range(200))


async def test_a_late_reply_is_counted_and_discarded(bus, service):
    gate = Gate()
    service.method(gate.wait)
    async with bus.serve(service):
        await bus.client("s").call("add", a=1)
        with ends_by(0.5), pytest.raises(moorline.OutcomeUnknown, match="no reply") as caught:
            await bus.client("s", timeout=0.5).call("wait")
        gate.open()
        await eventually(lambda: bus.health().counters.late_replies == 1)
    assert isinstance(caught.value, TimeoutError)


async def test_a_request_that_expires_in_the_broker_or_the_buffer_never_starts(bus):
    service, gate, ran = moorline.Service("s", concurrency=1, prefetch=10), Gate(), []
    service.method(gate.wait)
    service.method(lambda n: ran.append(n), name="run")

    async def give_up(count):
        calls = (bus.client("s", timeout=0.5).call("run", n=n) for n in range(count))
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert all(isinstance(error, TimeoutError) for error in errors)

    async with bus.serve(service):
        pass
    await give_up(250)
    async with bus.serve(service):
        await bus.client("s").cast("wait")
        await gate.reached()
        await give_up(5)
        gate.open()
        await bus.client("s").call("run", n="live")
    assert ran == ["live"]


async def test_progress_keeps_a_monitored_call_alive_and_silence_ends_it(bus, service):
    @service.method
    async def long():
        await asyncio.sleep(2.2)
        return "done"

    client = bus.client("s", timeout=60, monitor=1.5)
    async with bus.serve(service):
        assert await client.call("long") == "done"
    with ends_by(1.5), pytest.raises(moorline.OutcomeUnknownTimeout, match="no sign of life"):
        await client.call("long")


async def test_the_wire_format_is_oslos_and_a_bad_request_harms_only_itself(bus, service, raw):
    await raw.declare(declarations.quorum("back"))
    address = {"_reply_q": "back", "_timeout": None}
    async with bus.serve(service):
        junk = [b"", b"\xff", b"{", b"[]", envelope(args={}), b"[" * 100_000]
        await raw.publish("moorline.rpc", "s", *junk, envelope(_msg_id="bad", method=1, **address))
        bad = opened(await eventually(lambda: raw.take("back")))
        request = envelope(method="add", args={"a": 1}, _msg_id="good", _unique_id="u", **address)
        await raw.publish("moorline.rpc", "s", request)
        good = opened(await eventually(lambda: raw.take("back")))
        letters = await waiting_dead(bus, "s", len(junk))
    assert len(good.pop("_unique_id")) == 32
    assert good == {"_msg_id": "good", "result": 2, "failure": None, "ending": True}
    assert (bad["_msg_id"], "names no method" in bad["failure"]) == ("bad", True)
    assert sorted(each.body for each in letters) == sorted(junk)


async def test_plain_functions_run_in_threads_with_the_lifespans_context(bus):
    pool, history = contextvars.ContextVar("pool"), []

    @asynccontextmanager
    async def lifespan(bus):
        token = pool.set("open")
        yield
        pool.reset(token)
        history.append("closed")

    service = moorline.Service("s", lifespan=lifespan)
    service.method(lambda: history.append((pool.get(), threading.current_thread().name)), name="m")
    async with bus.serve(service):
        await bus.client("s").call("m")
    assert history == [("open", "moorline s 1"), "closed"]


async def test_an_async_function_behind_a_plain_decorator_is_awaited(bus, service):
    async def answer() -> int:
        return 42

    service.method(functools.wraps(answer)(lambda: answer()))
    async with bus.serve(service):
        assert await bus.client("s").call("answer") == 42


async def test_pydantic_constraints_and_unions_hold_and_no_secret_is_mangled(bus, service):
    class Login(pydantic.BaseModel):
        password: pydantic.SecretStr

    @service.method
    def check(n: Annotated[int, pydantic.Field(gt=0)], either: Model | int | None = None) -> str:
        return type(either).__name__

    async with bus.serve(service):
        client = bus.client("s")
        assert [await client.call(check, 1, each) for each in (Model(count=1), 2)] == [
            "Model",
            "int",
        ]
        with pytest.raises(moorline.InvalidArguments, match="greater than 0"):
            await client.call(check, -1)
        with pytest.raises(moorline.InvalidMessage, match="asterisks"):
            await client.call("check", n=[Login(password="p")])


async def test_a_lifespan_that_exits_reaches_whoever_serves(bus, service):
    service.lifespan = lambda _: sys.exit("no database")
    with pytest.raises(SystemExit, match="no database"):
        await bus.serve(service).__aenter__()
    assert await bus.publish("still.working")
