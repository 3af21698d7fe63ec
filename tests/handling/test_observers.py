"""Listing dead letters and asking for a link's status change nothing for anybody else."""

import asyncio
import json
import logging
import signal
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline import links
from moorline._broker import declarations
from moorline._cli.commands import link as link_commands
from moorline._cli.doctor.cluster import of_queues
from moorline._handling.dead_letters.order import Held, arrange, places
from moorline._handling.dead_letters.reader import Reader
from moorline._transport.interface import Fault, Message, Queue, QueueState, Unencodable
from moorline._transport.memory import MemoryConnection, MemoryReceiver, MemorySender
from moorline.testing import MemoryBroker, eventually
from tests.support.matrix import AMQP10, any_url  # noqa: F401
from tests.support.raw import envelope, send
from tests.support.sites import between, numbered, running, status_when, write
from tests.support.tools import logged, waiting_dead

DEAD = "moorline.dead.s"

real = pytest.mark.parametrize(
    "transport", [pytest.param("rabbitmq", marks=pytest.mark.broker), AMQP10]
)


@pytest.fixture
def transport():
    return "memory"


@pytest.fixture
def limit(transport, request):
    """Makes the broker drop a message of any queue after 20 deliveries."""
    if transport == "memory":
        request.getfixturevalue("monkeypatch").setattr(declarations, "NO_DELIVERY_LIMIT", 20)
    else:
        policy = {"pattern": "", "apply-to": "queues", "definition": {"delivery-limit": 20}}
        vhost = request.getfixturevalue("moorline_vhost")
        request.getfixturevalue("cluster").api("PUT", f"policies/{vhost}/limit", policy)


@pytest.fixture
async def dead(limit, bus, raw):
    await raw.declare(declarations.dead_letters("s"), declarations.quorum("q"))
    return bus.dead_letters("s")


@pytest.fixture
def link(url):
    downstream = MemoryBroker("observed-downstream")
    yield between(url, downstream.url, unroutable="drop")
    downstream.discard()


async def bury(raw, *numbers, **headers):
    async with raw.connection() as connection:
        sender = await connection.sender()
        own = headers | {"x-moorline-queue": "q"}
        messages = (
            Message("", DEAD, b"%d" % n, headers=own | {"x-moorline-dead-id": f"id{n}"})
            for n in numbers
        )
        await asyncio.gather(*(send(sender, message) for message in messages))


async def expire(raw, *bodies):
    """The broker dead-letters them, so they have no id of ours."""
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": DEAD}
    await raw.declare(Queue("brief", arguments))
    before = (await raw.state(DEAD)).ready
    await raw.publish("", "brief", *bodies, expiration=1, headers={"h": 1})
    await eventually(lambda: raw.holds(DEAD, ready=before + len(bodies)))


def bodies(letters):
    return [letter.body for letter in letters]


@real
async def test_letters_outlast_a_delivery_limit_with_their_ids_and_order(dead, raw):
    await bury(raw, *range(7))
    await expire(raw, b"7", b"twin", b"twin")
    letters = await dead.list()
    assert bodies(letters) == [*numbered(8), b"twin", b"twin"]
    assert abs(letters[7].time.timestamp() - time.time()) < 600
    for _ in range(30):
        assert await dead.list() == letters
    assert await dead.count() == 10
    assert (await raw.take(DEAD)).body == b"0"


@real
async def test_reading_or_removing_some_keeps_the_order_of_the_rest(dead, raw, monkeypatch):
    monkeypatch.setattr("moorline._handling.dead_letters.reader._PAGE", 70)
    await bury(raw, *range(100))
    assert bodies(await dead.list()) == numbered(100)
    assert bodies(await dead.list(3)) == numbered(3)
    assert (await dead.get("id4")).body == b"4"
    assert (await dead.purge(["id1"]), await dead.replay(["id2"])) == (("id1",), ("id2",))
    assert bodies(await dead.list()) == [b"0", *numbered(3, 100)]
    assert len(await dead.replay()) == 98
    assert (await dead.count(), (await raw.state("q")).ready) == (0, 99)


@real
async def test_readers_at_once_see_the_same(dead, raw, connect):
    await bury(raw, *range(40))
    others = [(await connect()).dead_letters("s") for _ in range(2)]
    *lists, count = await asyncio.gather(*(each.list() for each in [dead, *others]), dead.count())
    assert (list(map(bodies, lists)), count) == ([numbered(40)] * 3, 40)


@real
async def test_a_login_that_may_only_read_lists_and_is_warned(
    dead, raw, url, cluster, moorline_vhost, connect, caplog
):
    await bury(raw, *range(3))
    cluster.api("PUT", "users/reader", {"password": "p", "tags": ""})
    rights = {"configure": "", "write": "", "read": r"^moorline\.dead\."}
    cluster.api("PUT", f"permissions/{moorline_vhost}/reader", rights)
    reader = (await connect(url, credentials=("reader", "p"))).dead_letters("s")
    for _ in range(4):
        assert bodies(await reader.list(2)) == numbered(2)
    assert logged(caplog, "delivery-limit")


async def test_an_alarm_stops_no_listing_and_repeats_no_letter(dead, raw, moorline_broker):
    await expire(raw, *numbered(3))
    moorline_broker.block()
    for _ in range(5):
        assert bodies(await dead.list()) == numbered(3)
    moorline_broker.unblock()
    for _ in range(30):
        assert bodies(await dead.list()) == numbered(3)
    assert await dead.count() == 3


@pytest.mark.parametrize("acknowledged", range(5))
async def test_a_reader_that_is_cut_off_loses_repeats_and_reorders_nothing(
    dead, raw, moorline_broker, monkeypatch, acknowledged
):
    await bury(raw, 0, 1, 2)
    await expire(raw, b"twin", b"twin")
    letters, ack, calls = await dead.list(), MemoryReceiver.ack, iter(range(10**6))

    def ack_or_cut(receiver, tag):
        moorline_broker.disconnect() if next(calls) == acknowledged else ack(receiver, tag)

    monkeypatch.setattr(MemoryReceiver, "ack", ack_or_cut)
    await dead.list()
    with pytest.raises(moorline.OutcomeUnknown):
        await dead.list()  # the third reading rewrites them
    assert (await dead.list(), await dead.count()) == (letters, 5)


@given(st.data())
def test_rewrites_that_stop_anywhere_leave_the_same_letters_in_the_same_order(data):
    queue, ids = [], []
    for _ in range(4):
        new = data.draw(st.lists(st.sampled_from("abc"), max_size=3))
        queue, ids = queue + [Held(id, None, 0, True, None, 0, 0, 0) for id in new], ids + new
        entries = arrange(queue)
        assert [each.id for each in entries] == ids
        copied = entries[: data.draw(st.integers(0, len(entries)))]
        for entry in copied[: data.draw(st.integers(0, len(copied)))]:
            queue = [held for held in queue if held not in entry.messages]
        for held in queue:
            held.redeliveries += 1
        queue += [Held(each.id, places(entries)[each], 0, True, None, 0, 0, 0) for each in copied]


async def test_a_letter_that_comes_during_a_rewrite_is_listed_last(dead, raw, monkeypatch):
    await expire(raw, b"twin", b"1")
    [twin, _], original, late = await dead.list(), MemorySender.send, []

    def send_late_one_first(sender, message, mandatory, done):
        if not late:
            headers = {"x-death": [{"queue": "brief", "routing-keys": ["brief"]}]}
            late.append(Message("", DEAD, b"twin", headers=headers))
            original(sender, late[0], True, lambda _: None)
        return original(sender, message, mandatory, done)

    monkeypatch.setattr(MemorySender, "send", send_late_one_first)
    for _ in range(30):
        letters = await dead.list()
    assert (bodies(letters), letters[2].id) == ([b"twin", b"1", b"twin"], twin.id)


@pytest.mark.parametrize("limited", [True, False])
async def test_a_letter_whose_headers_cannot_be_copied_is_kept(bus, raw, monkeypatch, limited):
    monkeypatch.setattr(declarations, "NO_DELIVERY_LIMIT", 20 if limited else 1000)
    await raw.declare(declarations.dead_letters("s"))
    await bury(raw, 0)
    await bury(raw, 1, odd=True)
    await bury(raw, 2)
    original = MemorySender.send

    def refuse_odd(sender, message, *rest):
        if message.header("odd"):
            raise Unencodable("no form for it")
        return original(sender, message, *rest)

    monkeypatch.setattr(MemorySender, "send", refuse_odd)
    for _ in range(30):
        letters = await bus.dead_letters("s").list()
        assert [each.id for each in letters] == ["id0", "id1", "id2"]
    assert letters[1].headers == ({} if limited else {"odd": True})


async def test_counting_a_queue_that_wrongly_seems_empty_keeps_its_order(dead, raw, monkeypatch):
    await bury(raw, *range(3))
    await dead.list()
    inspect = MemoryConnection.inspect

    async def blank_unless_held(connection, queue):
        held = any(getattr(end, "received", 0) for end in connection.ends)
        return await inspect(connection, queue) if held or queue != DEAD else QueueState(0, 0)

    with monkeypatch.context() as patch:
        patch.setattr(MemoryConnection, "inspect", blank_unless_held)
        patch.setattr("moorline._handling.dead_letters.reader.CLOSE_TIMEOUT", 0.2)
        assert await dead.count() == 3
    assert bodies(await dead.list()) == numbered(3)


async def test_a_letter_of_a_newer_format_holds_up_no_other_replay(dead, raw):
    await bury(raw, 0, **{"x-moorline-format": 2})
    await bury(raw, 1)
    with pytest.raises(moorline.ConfigError, match="newer moorline"):
        await dead.replay()
    assert bodies(await dead.list()) == [b"0"]


@pytest.mark.parametrize(
    ("kind", "marks"),
    [
        ({}, {"x-received-from": [{"queue": "s", "redelivered": True}]}),
        ({"_msg_id": "m", "_reply_q": "gone"}, {"x-moorline-deadline": 1}),
    ],
)
async def test_no_mark_keeps_a_replayed_request_from_running(bus, raw, kind, marks):
    service, ran = moorline.Service("s"), []
    service.method(lambda: ran.append(1), name="m")
    async with bus.serve(service):
        body = envelope(method="m", args={}, _unique_id="u", **kind)
        await raw.publish("", DEAD, body, headers=marks | {"x-moorline-queue": "s"})
        await waiting_dead(bus, "s", 1)
        await bus.dead_letters("s").replay()
        await eventually(lambda: ran, 5)


@real
async def test_a_stopped_links_record_outlasts_a_delivery_limit(limit, link, raw):
    async with running(link):
        await raw.publish("x", "k", b"1")
        await status_when(link, skipped=1)
    for _ in range(25):
        assert (await links.status(link)).skipped == 1


async def test_a_record_of_a_newer_format_is_named_whatever_its_fields(link, raw):
    await raw.declare(declarations.quorum("moorline.link.l.record"))
    await raw.publish("", "moorline.link.l.record", b'{"format": 2, "bindings": {}}')
    assert "newer moorline" in (await links.status(link)).upstream


async def test_a_runner_whose_clock_is_wrong_is_seen_to_run(link, monkeypatch):
    monkeypatch.setattr(
        "moorline.links._leader.time", SimpleNamespace(time=lambda: time.time() - 300)
    )
    async with running(link):
        await eventually(lambda: _has_state(link, "running"), 5)


async def _has_state(link, state):
    return (await links.status(link)).state == state


async def test_a_runner_that_cannot_ask_for_the_lead_does_not_claim_to_stand_by(
    link, moorline_broker
):
    moorline_broker.stop()
    async with links.Runner([link], grace=0.1) as runner:
        await eventually(lambda: runner.states == {"l": "upstream-down"}, 5)
        moorline_broker.block()
        moorline_broker.start()
        await eventually(lambda: runner.states == {"l": "flow-stopped"}, 10)
        moorline_broker.unblock()
        await eventually(lambda: runner.states == {"l": "running"})


@pytest.mark.broker
@pytest.mark.parametrize("transport", ["rabbitmq"])
async def test_a_runner_that_may_not_publish_upstream_is_refused(link, cluster, moorline_vhost):
    rights = {"configure": ".*", "write": "^moorline", "read": ".*"}
    cluster.api("PUT", f"permissions/{moorline_vhost}/guest", rights)
    async with links.Runner([link]) as runner:
        await eventually(lambda: runner.states == {"l": "refused"}, 10)
        assert "set_permissions" in str(runner.refusals["l"])


async def test_a_reload_of_a_half_written_file_removes_no_link(link, tmp_path, monkeypatch, caplog):
    ends = {"upstream": link.upstream, "downstream": link.downstream}
    tables = [ends | {"name": name, "exchange": "x", "bindings": ["#"]} for name in "ab"]
    file, load = tmp_path / "links.toml", links.load
    runner, stop = links.Runner(load(write(file, *tables))), asyncio.Future()

    def load_and_finish_writing(path):
        found = load(path)
        write(file, *tables)
        return found

    monkeypatch.setattr(links, "load", load_and_finish_writing)
    monkeypatch.setattr(link_commands, "on_signal", lambda _: stop)
    monkeypatch.setattr(link_commands, "_UNCHANGED_FOR", 0.01)
    command = asyncio.create_task(link_commands._run(runner, file, 1, nullcontext()))
    try:
        await eventually(lambda: runner.states == {"a": "running", "b": "running"})
        write(file, tables[0])
        signal.raise_signal(signal.SIGHUP)
        await eventually(lambda: logged(caplog, "reloaded", logging.INFO))
        assert runner.states == {"a": "running", "b": "running"}
    finally:
        stop.set_result(None)
        await command


@pytest.mark.broker
@pytest.mark.parametrize("transport", ["rabbitmq"])
async def test_a_letter_whose_headers_cannot_be_read_is_kept_in_its_place(dead, raw, monkeypatch):
    await bury(raw, 0)
    with monkeypatch.context() as patch:
        patch.setattr("moorline._transport.amqp091.tables.MAX_DEPTH", 100)
        await bury(raw, 1, deep=json.loads("[" * 40 + "]" * 40))
    await bury(raw, 2)
    letters = await dead.list()
    assert (bodies(letters), letters[1].queue) == (numbered(3), None)
    for _ in range(22):
        assert await dead.list() == letters


def test_the_doctor_wants_no_consumer_for_a_queue_that_only_delays_or_counts():
    row = {"consumers": 0, "messages": 1, "exclusive": False, "auto_delete": False}
    names = ["moorline.tally.0", "s"]
    backlog = next(of_queues([row | {"name": name} for name in names], 1, []))
    assert backlog.subjects == ("s (1)",)


@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])
async def test_readings_that_are_interrupted_lose_nothing(dead, raw, connect, monkeypatch):
    await bury(raw, *range(10))
    hold, taken = Reader._hold, asyncio.Event()
    monkeypatch.setattr(Reader, "_hold", lambda *arguments: (hold(*arguments), taken.set()))
    for _ in range(23):
        taken.clear()
        listing = asyncio.create_task((bus := await connect()).dead_letters("s").list())
        await asyncio.wait_for(taken.wait(), 10)
        listing.cancel()
        await bus.close()
    assert [each.id for each in await dead.list()] == [f"id{n}" for n in range(10)]
    assert await dead.count() == 10


async def test_a_reader_waits_for_a_lock_queue_that_another_is_still_creating(
    dead, raw, monkeypatch
):
    """RabbitMQ lists a new quorum queue a moment before it can be consumed."""
    consume, failures = MemoryReceiver.consume, [Fault("failed consuming: noproc")]

    async def failing_once(self, *arguments, **options):
        if failures and self.address.startswith("moorline.lock."):
            raise failures.pop()
        await consume(self, *arguments, **options)

    monkeypatch.setattr(MemoryReceiver, "consume", failing_once)
    await bury(raw, 0)
    assert (bodies(await dead.list()), failures) == ([b"0"], [])
