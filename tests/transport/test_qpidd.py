"""The Qpid C++ broker: as the scripted peer plays it, and the real one if its URL is given."""

import asyncio
import time
from contextlib import asynccontextmanager, closing
from itertools import groupby

import pytest

import moorline
from moorline._broker import publisher
from moorline._broker.routes import ROUTE_WINDOW
from moorline._core.ids import new_id
from moorline._transport.interface import Exchange, NotFound, Queue, Topology
from moorline.outbox import Outbox
from moorline.testing import eventually
from tests.support import outside
from tests.support.matrix import slow
from tests.support.outside import EVENTS, Admin
from tests.support.products import Qpidd
from tests.support.stores import status_when
from tests.support.tools import Gate, in_batches

ONCE = moorline.Retry(attempts=1)
STOPS_EARLY = {"flow_stop_count": 5, "flow_resume_count": 2}


@pytest.fixture(params=["scripted", pytest.param("real", marks=pytest.mark.outside)])
def peer(request, set_timings):
    """None for the real broker, which is met with the real timings."""
    if request.param == "real":
        yield None
        return
    set_timings(tick=0.03, flow_stop=0.15)
    with Qpidd() as peer:
        yield peer


@pytest.fixture
def url(peer):
    return peer.url if peer else outside.URL


@pytest.fixture
def name():
    return f"t{new_id()[:12]}"


@pytest.fixture
async def admin(connect, name):
    admin = Admin(await (await connect())._link()[0].publishing.wait_connected())
    admin.queues += [name, f"moorline.events.{name}.hear"]
    admin.queues += [f"moorline.{kind}.{name}" for kind in ("dead", "quarantine")]
    yield admin
    await admin.clean_up()
    await admin.delete("exchange", f"{name}_fanout")


@pytest.fixture
def heard():
    return []


@pytest.fixture
def service(admin, name, heard):
    service = moorline.Service(name)

    @service.on(f"{name}.#", retry=ONCE)
    async def hear(n):
        heard.append(n)

    @service.method(idempotent=True)
    async def ping(n=None):
        return "pong"

    @service.method(idempotent=True)
    async def note(n):
        heard.append(n)

    return service


@asynccontextmanager
async def watching_health(bus):
    """Gives a list that ends up with each change of health, and the first state."""
    states = []

    async def look():
        while True:
            states.append(bool(bus.health()))
            await asyncio.sleep(0.01)

    looking = asyncio.create_task(look())
    try:
        yield states
    finally:
        looking.cancel()
        states[:] = [state for state, _ in groupby([*states, bool(bus.health())])]


async def timed(work):
    started = time.monotonic()
    await work
    return round(time.monotonic() - started, 3)


def reply_queue(bus):
    return bus._link()[1]._consumer.address


async def test_a_service_creates_all_that_it_needs(peer, admin, bus, service, name, heard):
    admin.queues += [f"{name}.a", f"moorline.quarantine.{name}.a"]
    async with bus.serve(service, server="a"):
        assert await bus.client(name, server="a").call("ping") == "pong"
        await bus.client(name).broadcast("note", n=0)
        await eventually(lambda: heard)
    await asyncio.gather(bus.publish("unrelated", -1), bus.publish(f"{name}.a/b", 1))
    async with bus.serve(service):
        await eventually(lambda: len(heard) == 2)
    assert (heard, bus.health().counters.dead_lettered) == ([0, 1], 0)
    assert all([await admin.has(each) for each in admin.queues])
    if peer:
        assert all(peer.settings[each]["durable"] for each in (*admin.queues, EVENTS.name))


async def test_a_stopped_queue_holds_up_nobody_and_the_outbox_drains(
    peer, admin, connect, service, name, heard, tmp_path, record_property, set_timings
):
    if peer:
        set_timings(flow_stop=0.6)  # which a busy machine does not reach
    rows, others = (500, 5) if peer else (5000, 20)
    limits = {"max_count": 340, "flow_stop_count": 200, "flow_resume_count": 100}
    await admin.create(
        stopped := f"{name}.slow", stopped, **limits if peer else {"max_count": 1000}
    )
    worker, bus = await connect(), await connect(timeout=0.5 if peer else 3)
    ping = bus.client(name, timeout=10)
    with closing(Outbox(f"sqlite:///{tmp_path}/outbox.db")) as outbox:
        for n in range(rows):
            outbox.add(stopped, n)
        async with (
            worker.serve(service),
            watching_health(bus) as health,
            bus.relay(outbox) as relay,
        ):
            assert stopped in await eventually(lambda: bus.health().blocked)
            await status_when(outbox, state="flow-stopped")
            held = list(relay._sender._outgoing.values())
            await eventually(lambda: all(each.deadline + 0.2 < time.monotonic() for each in held))
            publishes = [
                await timed(bus.publish(f"{name}.x", -1, timeout=10)) for _ in range(others)
            ]
            calls = [await timed(ping.call("ping")) for _ in range(others)]
            assert worker.health()
            async with admin.draining(stopped) as drained:
                drain = await timed(status_when(outbox, state="flowing", backlog=0))
                await eventually(lambda: len(drained) >= rows and len(heard) >= rows + others)
            await eventually(bus.health)
    record_property("seconds", {"publish": max(publishes), "call": max(calls), "drain": drain})
    assert sorted(int(each.body) for each in drained) == list(range(rows))
    assert sorted(heard) == [-1] * others + list(range(rows))
    assert (worker.health().counters.duplicates, bus.health().counters.resent) == (0, 0)
    assert health == [True, False, True]


@pytest.mark.parametrize("kind", ["events", slow("requests")])
async def test_a_backlog_for_a_stopped_queue_lets_other_messages_past(
    admin, bus, service, name, heard, kind, record_property
):
    await admin.create(stopped := f"slow.{name}", stopped, **STOPS_EARLY)
    backlog = range(1100)  # more than one window for all would take

    def send(to, n):
        if kind == "events":
            return bus.publish(to, n, timeout=60)
        return bus.client(to, timeout=60).cast("note", n=n)

    async with bus.serve(service):
        sending = asyncio.gather(*(send(stopped, n) for n in backlog))
        await eventually(lambda: bus.health().unconfirmed > 1024)
        record_property("seconds", await asyncio.wait_for(timed(send(name, 1)), 10))
        assert await bus.client(name, timeout=10).call("ping") == "pong"
        await eventually(lambda: heard)
        assert repr(stopped) in await eventually(lambda: bus.health().blocked)
        assert not sending.done()
        async with admin.draining(stopped) as drained:
            await sending
            await eventually(lambda: len(drained) >= len(backlog))
    assert len({each.message_id for each in drained}) == len(drained) == len(backlog)


async def test_a_stopped_queue_leaves_room_for_others_to_wait(admin, bus, name, monkeypatch):
    monkeypatch.setattr(publisher, "MAX_PENDING", 20)
    await admin.create(name, name, **STOPS_EARLY)
    sending = asyncio.gather(*(bus.publish(name, n) for n in range(15)))
    await eventually(lambda: bus.health().blocked)
    with pytest.raises(moorline.NotSent, match=r"waiting already.*stopped the flow"):
        await bus.publish(name, -1)
    await asyncio.gather(*(bus.publish("other", n) for n in range(10)))
    async with admin.draining(name):
        await sending


async def test_a_caller_whose_queue_is_stopped_holds_up_no_other(admin, connect, service, name):
    await admin.create(stalled := f"{name}.replies", **STOPS_EARLY)
    worker, caller = await connect(), await connect()
    async with worker.serve(service), watching_health(worker) as health:
        client = caller.client(name, timeout=20)
        await client.call("ping")
        consumer, own = caller._link()[1]._consumer, reply_queue(caller)
        consumer.address = stalled  # as if some other program had sent the requests
        unanswered = [asyncio.create_task(client.call("ping")) for _ in range(ROUTE_WINDOW + 50)]
        await eventually(lambda: worker.health().counters.handled > 5)
        consumer.address = own
        assert await client.call("ping") == "pong"
        async with admin.draining(stalled) as replies:
            await eventually(lambda: len({each.body for each in replies}) >= len(unanswered))
        for each in unanswered:
            each.cancel()
    assert health == [True]


async def test_a_dead_letter_for_a_stopped_queue_is_written_once(peer, admin, connect, name):
    await admin.create(dead := f"moorline.dead.{name}", **STOPS_EARLY)
    service, bus = moorline.Service(name), await connect(timeout=0.2 if peer else 1.5)
    service.on(name, name="hear", retry=ONCE)(lambda: 1 / 0)
    async with bus.serve(service):
        await asyncio.gather(*(bus.publish(name, timeout=10) for _ in range(8)))
        await eventually(lambda: bus.health().blocked)
        held = list(bus._link()[0]._publishers[dead][0]._unconfirmed)
        await eventually(lambda: all(each.deadline + 0.1 < time.monotonic() for each in held))
        async with admin.draining(dead) as letters:
            await eventually(lambda: len(letters) >= 8 and not bus.health().unconfirmed)
    assert (len(letters), bus.health().counters.resent) == (8, 0)


async def test_slow_confirms_are_no_flow_stop(peer, admin, connect, name, set_timings):
    if peer:
        set_timings(flow_stop=1.0)
        peer.flush_timeout = 0.1
    await admin.create(name, name)
    async with watching_health(bus := await connect()) as health:
        await in_batches(4 if peer else 20, 1, lambda n: bus.publish(name, n))
    assert health == [True]


async def test_a_watcher_that_has_stalled_holds_up_no_publisher(admin, bus, name, monkeypatch):
    monkeypatch.setattr("moorline._events.topology.WATCH_BACKLOG", 20)
    async with bus.watch(name) as events:
        await events._consumer.cancel()
        await asyncio.gather(*(bus.publish(name, n, timeout=5) for n in range(50)))
        async with admin.draining(events._consumer.address) as kept:
            await eventually(lambda: len(kept) == 20)
    assert [int(each.body) for each in kept] == list(range(30, 50))


async def test_a_reply_queue_goes_with_its_caller(admin, bus, url, service, name):
    async with bus.serve(service):
        async with moorline.connect(url) as caller:
            await caller.client(name).call("ping")
            assert await admin.has(queue := reply_queue(caller))
        assert not await admin.has(queue)
        async with moorline.connect(url) as caller:
            await caller.client(name).call("ping")
            queue = reply_queue(caller)
            caller._link()[0].consuming.connection.abort(ConnectionError("as in a crash"))

            async def gone():
                return not await admin.has(queue)

            await eventually(gone)


async def test_a_call_outlives_its_reply_queue(admin, bus, name):
    service, gate = moorline.Service(name), Gate()
    service.method(gate.wait, idempotent=True)
    async with bus.serve(service):
        call = asyncio.create_task(bus.client(name).call("wait"))
        await gate.reached()
        await admin.delete("queue", first := reply_queue(bus))
        await eventually(lambda: reply_queue(bus) != first)
        gate.open()
        assert await call is None


async def test_a_queue_that_is_deleted_has_no_others_message_repeated(admin, bus, name):
    await admin.create(name, **STOPS_EARLY)
    await admin.create(doomed := f"{name}.doomed")
    await bus.client(doomed).cast("m")
    held = asyncio.gather(*(bus.client(name).cast("m") for _ in range(10)))
    await eventually(lambda: bus.health().blocked)
    await admin.delete("queue", doomed)
    with pytest.raises(moorline.MoorlineError, match="no queue takes"):
        await bus.client(doomed, timeout=0.5).cast("m")
    async with admin.draining(name) as casts:
        await held
        await eventually(lambda: len(casts) >= 10)
    assert [each.header("x-moorline-resent") for each in casts] == [None] * 10


async def test_what_is_deleted_comes_back(admin, connect, service, name, heard, set_timings):
    set_timings(check_period=0.2)
    bus = await connect()

    async def hears(send, n):
        await send(n)
        return n in heard

    def publish(n):
        return bus.publish(name, n)

    async with bus.serve(service), bus.watch(name) as events:
        await publish(0)
        await admin.delete("exchange", EVENTS.name)
        await eventually(lambda: hears(publish, 1))

        await admin.delete("exchange", f"{name}_fanout")
        await eventually(lambda: hears(lambda n: bus.client(name).broadcast("note", n=n), 2))

        await admin.delete("queue", f"moorline.events.{name}.hear")
        await admin.delete("queue", dead := f"moorline.dead.{name}")
        await eventually(lambda: hears(publish, 3))
        await eventually(lambda: admin.has(dead))
        async with asyncio.timeout(10):
            while (await anext(events)).payload != 3:
                pass


async def test_a_denied_event_is_reported_and_its_neighbours_arrive(admin, bus, name):
    await admin.create(name, name)
    names = [name, name, "denied.a", name, "denied.b", "denied.a", name]
    sends = (bus.publish(each, n, timeout=10) for n, each in enumerate(names))
    for each, result in zip(
        names, await asyncio.gather(*sends, return_exceptions=True), strict=True
    ):
        assert isinstance(result, str if each == name else moorline.ConfigError)
        assert each == name or f"publish to moorline.events with routing-key {each}" in str(result)
    async with admin.draining(name) as events:
        await eventually(lambda: {int(each.body) for each in events} == {0, 1, 3, 6})


async def test_a_denial_names_what_was_denied(admin, bus, name):
    async def serve(service_name, pattern):
        service = moorline.Service(service_name)
        service.on(pattern, name="hear", retry=ONCE)(lambda: None)
        await bus.serve(service).__aenter__()

    with pytest.raises(
        moorline.ConfigError, match=r"'moorline.dead.uncreatable'.*ACL denied queue"
    ):
        await serve("uncreatable", "e")
    bind = rf"bind queue 'moorline.events.{name}.hear' to 'moorline.events' with 'unbindable.e'"
    with pytest.raises(moorline.ConfigError, match=rf"{bind}: ACL denied.*declare=False"):
        await serve(name, "unbindable.e")

    await admin.create("unwritable.q")
    with pytest.raises(moorline.ConfigError, match=r"cannot publish to.* unwritable.q"):
        await bus.client("unwritable", server="q").cast("m")
    assert await admin.has("unwritable.q")  # to one who may only read it


async def test_others_queues_are_consumed_and_sent_to(admin, bus, name, heard):
    await admin.create(theirs := f"{name}.theirs")
    service = moorline.Service(name)
    service.consume(theirs, retry=ONCE)(lambda n: heard.append(n))
    async with bus.serve(service):
        await bus.send(1, queue=theirs)
        assert await eventually(lambda: heard) == [1]


async def test_without_declaring_it_uses_what_is_there(admin, connect, service, name, heard):
    bus = await connect(declare=False)
    with pytest.raises(moorline.ConfigError, match="there is no"):
        await bus.serve(service).__aenter__()
    assert not await admin.has(name)
    async with (await connect()).serve(service):
        pass
    async with bus.serve(service):
        assert await bus.client(name).call("ping") == "pong"
        await bus.publish(name, 1)
        await bus.client(name).broadcast("note", n=2)
        await eventually(lambda: sorted(heard) == [1, 2])


async def test_what_is_passive_is_not_created(admin, name):
    for topology in 2 * (
        Topology(queues=(Queue(name, {"x-expires": 1}, passive=True),)),
        Topology((Exchange(name, "topic", passive=True),)),
    ):
        with pytest.raises(NotFound, match=name):
            await admin.connection.declare(topology)


@pytest.mark.parametrize(
    ("register", "reason"),
    [
        (lambda s: s.on("e", name="hear"), r"qpid-cpp cannot delay a retry.*attempts=1"),
        (lambda s: s.on("e", name="hear", retry=ONCE, single_active=True), "one consumer at a"),
    ],
)
async def test_what_it_cannot_give_is_refused_and_leaves_nothing(
    admin, bus, name, register, reason
):
    register(service := moorline.Service(name))(lambda: None)
    with pytest.raises(moorline.ConfigError, match=reason):
        await bus.serve(service).__aenter__()
    assert not await admin.has(f"moorline.events.{name}.hear")


async def test_a_delay_is_refused(bus):
    with pytest.raises(moorline.ConfigError, match="A delay needs RabbitMQ"):
        await bus.publish("e", delay=1)
