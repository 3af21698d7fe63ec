"""Links between separate real brokers."""

import asyncio
import json
import signal
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from msgspec.structs import replace

import moorline
from moorline import links
from moorline._broker import declarations
from moorline._transport.interface import Binding, Message, Outcome
from moorline.links._queue import QueueLeader
from moorline.testing import Cluster, MemoryBroker, eventually
from tests.conftest import BROKER_MESSAGE_LIMIT
from tests.support.raw import Raw, send
from tests.support.sites import (  # noqa: F401
    Sink,
    X,
    between,
    far_url_fixture,
    numbered,
    running,
    status_when,
    write,
)
from tests.support.tools import Gate, logged


@pytest.fixture
async def far(connect, far_url):
    return await connect(far_url)


@pytest.mark.each_broker
async def test_a_message_crosses_unchanged_but_for_its_hop_record(
    cluster, moorline_vhost, url, far_url, far, raw
):
    headers = {
        "n": 2**40,
        "f": 0.5,
        "d": Decimal("1.5"),
        "t": datetime(2030, 1, 1, tzinfo=UTC),
        "b": b"\xff",
        "l": [{"a": None}],
    }
    sent = Message(
        "x",
        "order.a",
        b"\x00\xff",
        "id",
        headers,
        "a/b",
        "enc",
        60_000,
        1,
        "type",
        "corr",
        "back",
        "app",
        3,
        1,
    )
    sink, link = await Sink.on(far, "#"), between(url, far_url, bindings=["order.#"])
    async with running(link), raw.connection() as connection:
        await raw.publish("x", "order.z", b"", headers={"x-received-from": [{}]})  # out of hops
        await send(await connection.sender(), sent)
        status = await status_when(link, state="running", forwarded=1, skipped=1, backlog=0)
        origin = connection.cluster
    [got] = sink.messages
    [hop] = got.headers.pop("x-received-from")
    assert replace(got) == sent
    assert "guest" not in hop.pop("uri")
    assert hop == {
        "exchange": "x",
        "redelivered": False,
        "cluster-name": origin,
        "vhost": moorline_vhost,
    }
    assert (status.upstream, status.downstream, status.last_transfer is None) == ("up", "up", False)


async def test_what_cannot_be_delivered_is_parked_counted_and_replayed(bus, url, far_url):
    link, source = between(far_url, url), Raw(far_url)
    async with running(link):
        await source.publish("x", "early", b"1", headers={"h": 1})
        await source.publish("x", "early", b"2" + b" " * BROKER_MESSAGE_LIMIT)
        await status_when(link, parked=2, backlog=0, forwarded=0)
        await eventually(lambda: _last_error(link))
        sink = await Sink.on(bus, "#")
        assert await links.replay(link) == 2
        await status_when(link, parked=1, forwarded=1)
        await sink.has(1)
    got = sink.messages[0]  # its confirm can go with the channel that the other one ends
    assert (got.routing_key, got.headers.keys()) == ("early", {"h", "x-received-from"})
    assert {each.body for each in sink.messages} == {b"1"}
    assert "1 parked" in await links.remove(link)
    assert await links.remove(link, force=True) is None
    assert await source.lacks("moorline.dead.link.l")


async def test_a_full_queue_downstream_stops_the_flow_and_loses_nothing(url, far_url, far, raw):
    full = declarations.quorum("full", {"x-max-length": 5, "x-overflow": "reject-publish"})
    await Raw(far_url).declare(full, exchanges=(X,), bindings=(Binding("x", "full", "#"),))
    link, taken = between(url, far_url), set()
    async with running(link), Raw(far_url).connection() as connection:
        await raw.publish("x", "k", *numbered(300))
        assert (await status_when(link, state="flow-stopped", parked=0)).backlog > 250
        receiver = await connection.receiver("full")
        await receiver.consume(lambda d: (taken.add(d.message.body), receiver.ack(d.tag)), 100)
        await eventually(lambda: taken == set(numbered(300)), 60)


async def test_followed_bindings_come_and_go_with_no_gap_for_the_others(
    cluster, far_cluster, moorline_vhost, url, far_url, far, raw, monkeypatch
):
    monkeypatch.setattr("moorline.links._exchange.FOLLOW_INTERVAL", 0.05)
    management = f"http://127.0.0.1:{far_cluster.nodes[0].management_port}"
    link = between(url, far_url, follow=management, unbind_after=0.2)

    def bound():
        return {
            each["routing_key"]
            for each in cluster.api("GET", f"exchanges/{moorline_vhost}/x/bindings/source")
        }

    steady, count = await Sink.on(far, "steady"), 0

    async def after_more_traffic(keys):
        nonlocal count
        await raw.publish("x", "steady", *numbered(count, count := count + 10))
        return bound() == keys

    async with running(link):
        await eventually(lambda: bound() == {"steady"})
        passing = await Sink.on(far, "passing.*", "other", queue="passing")
        await eventually(lambda: after_more_traffic({"steady", "passing.*", "other"}))
        await passing.consumer.close()
        async with Raw(far_url).connection() as connection:
            await connection.unbind(Binding("x", "passing", "other"))
        await eventually(lambda: after_more_traffic({"steady", "passing.*"}))
    async with running(between(url, far_url, bindings=["steady"])):  # another runner, later
        await eventually(lambda: after_more_traffic({"steady"}))
        await steady.has(count)
    assert steady.numbers == list(range(count))


async def test_a_queue_link_moves_only_what_the_downstream_wants_and_the_upstream_cannot_take(
    bus, url, far_url, far, raw
):
    services, gates = [], [Gate(), Gate()]
    for gate, each in zip(gates, (bus, far), strict=True):
        services.append(service := moorline.Service("jobs", concurrency=1, prefetch=2))
        service.method(gate.wait)
        async with each.serve(service):
            pass
    near_gate, far_gate = gates
    link = between(url, far_url, queue="jobs")
    async with running(link), bus.serve(services[0]):
        for n in range(200):
            await bus.client("jobs").cast("wait", who=n)
        await status_when(link, state="running", backlog=198, forwarded=0)
        async with far.serve(services[1]):
            await far_gate.reached()
            await eventually(lambda: _has_waiting(far_url))
            assert (await raw.state("jobs")).ready > 180
            far_gate.open()
            await far_gate.reached(198)
        near_gate.open()
        await near_gate.reached(2)
    assert (near_gate.arrived, far_gate.arrived) == ([0, 1], list(range(2, 200)))


async def _last_error(link):
    return (await links.status(link)).last_error


async def _has_waiting(url):
    return (await Raw(url).state("jobs")).ready


@pytest.mark.oldest_broker
async def test_a_ring_with_one_hop_by_the_plugin_delivers_once_to_each(
    connect, bus, far, url, far_url, far_cluster
):
    with Cluster(1, plugins=["rabbitmq_federation"]) as third:
        last = await connect(third.url)
        sinks = [await Sink.on(each, "#") for each in (bus, far, last)]
        vhost, uri = far_url.rpartition("/")[2], third.url + "%2F"
        far_cluster.api(
            "PUT",
            f"parameters/federation-upstream/{vhost}/up",
            {"value": {"uri": uri, "max-hops": 5}},
        )
        policy = {
            "pattern": "^x$",
            "apply-to": "exchanges",
            "definition": {"federation-upstream": "up"},
        }
        far_cluster.api("PUT", f"policies/{vhost}/federate", policy)
        ours = [between(far_url, url, max_hops=5), between(url, third.url, max_hops=5)]
        await eventually(
            lambda: any(
                each["destination_type"] == "exchange"
                for each in third.api("GET", "exchanges/%2F/x/bindings/source")
            )
        )
        async with running(ours[0]), running(ours[1]):
            for start, site in enumerate((url, far_url, third.url)):
                await Raw(site).publish("x", "k", *numbered(100 * start, 100 * start + 100))
            for link in ours:  # each has had all 300, and has stopped those of its downstream
                await status_when(link, forwarded=200, skipped=100, backlog=0)
            for sink in sinks:
                await sink.has(300)
        await last.close()
    assert [sorted(sink.numbers) for sink in sinks] == [list(range(300))] * 3


async def test_a_link_that_crashes_or_is_refused_troubles_no_other(
    url, far_url, far, raw, monkeypatch, caplog
):
    from_source, crashes = links._exchange.ExchangeLeader._source, [RuntimeError()]

    def crashing(turn, wanted):
        if turn._link.name == "on purpose" and crashes:
            raise crashes.pop()
        return from_source(turn, wanted)

    monkeypatch.setattr(links._exchange.ExchangeLeader, "_source", crashing)
    alias = url.replace("127.0.0.1", "localhost")
    chosen = [
        between(url, far_url, name="on purpose"),
        between(url, far_url + "typo", name="typo"),
        between(url, alias, name="self"),
    ]
    async with links.Runner(chosen) as runner:
        await eventually(
            lambda: runner.states == {"on purpose": "running", "typo": "refused", "self": "refused"}
        )
        assert (
            "virtual host" in str(runner.refusals["typo"]),
            "onto itself" in str(runner.refusals["self"]),
        ) == (True, True)
    assert (len(logged(caplog, "crashed")), len(logged(caplog, "cannot run"))) == (1, 2)


@pytest.mark.oldest_broker
async def test_a_reload_touches_only_what_changed_and_a_bad_file_nothing(
    url, far_url, far, raw, processes, tmp_path
):
    def table(name, key):
        return {
            "name": name,
            "upstream": url,
            "downstream": far_url,
            "exchange": "x",
            "bindings": [key],
        }

    async def states():
        _, out, _ = await processes.command("link", "status", file, "--json")
        return {each["state"] for each in json.loads(out)} == {"running"}

    sink = await Sink.on(far, "#")
    file = write(
        tmp_path / "links.toml", table("same", "a"), table("changed", "b"), table("gone", "c")
    )
    runner = processes.start("-m", "moorline", "link", "run", file)
    await eventually(states)
    write(tmp_path / "links.toml", table("same", "a") | {"bindngs": []})
    runner.send_signal(signal.SIGHUP)
    await runner.says("unknown key 'bindngs'")
    write(tmp_path / "links.toml", table("same", "a"), table("changed", "d"), table("new", "e"))
    runner.send_signal(signal.SIGHUP)
    await runner.says("reloaded /")
    await eventually(states)
    assert await raw.lacks("moorline.link.gone")
    async with raw.connection() as connection:
        sender = await connection.sender()
        for n, key in enumerate("abcde"):
            await send(sender, Message("x", key, b"%d" % n))
    await sink.has(3)
    assert (sorted(sink.numbers), runner.output.count("link 'same' is running")) == ([0, 3, 4], 1)
    assert "another runner" in (await processes.command("link", "remove", file, "new"))[2]
    await runner.drain()
    await raw.publish("x", "a", b"9")
    code, out, error = await processes.command("link", "remove", file, "--all")
    assert (code, out, "backlog of 1" in error) == (1, "changed: removed\nnew: removed\n", True)
    assert "no-runner" in (await processes.command("link", "status", file))[1]
    assert await asyncio.wait_for(raw.holds("moorline.link.same", ready=1), 30)


async def test_a_link_that_the_downstream_refuses_still_collects(url, far_url, raw):
    link = between(url, far_url + "typo")
    async with links.Runner([link]) as runner:
        await eventually(lambda: runner.states == {"l": "refused"})
        await raw.publish("x", "k", b"1")
        await status_when(link, state="refused", backlog=1)
        statuses = await asyncio.gather(*(links.status(link) for _ in range(6)))
        assert {each.state for each in statuses} == {"refused"}


async def test_a_removal_takes_no_confirmed_message_with_it(url, far_url, raw):
    link = between(url, far_url)
    async with raw.connection() as connection:
        for moment in range(0, 180, 30):
            async with running(link) as runner:
                with pytest.raises(moorline.ConfigError, match="message_ttl is part of its buffer"):
                    await runner.update([between(url, far_url, message_ttl=1)])
            removing = asyncio.create_task(links.remove(link))
            await asyncio.sleep(moment / 1000)
            outcome = await send(await connection.sender(), Message("x", "k", b"1"))
            assert (await removing is not None) == (outcome is Outcome.ACCEPTED)
            await links.remove(link, force=True)


@pytest.fixture
async def stopped():
    """A link that has run on ``memory://``, and its upstream."""
    up, down = MemoryBroker("stopped-up"), MemoryBroker("stopped-down")
    async with running(link := between(up.url, down.url)):
        pass
    yield link, up
    up.discard(), down.discard()


async def test_of_two_removals_at_once_one_does_it_all(stopped):
    link, up = stopped
    left = await asyncio.gather(links.remove(link), links.remove(link))
    assert set(left) == {None, "its queues, because another runner is on them"}
    assert await Raw(up.url).lacks("moorline.link.l.lead")


async def test_during_an_alarm_only_force_removes_a_link(stopped, monkeypatch):
    link, up = stopped
    monkeypatch.setattr("moorline.links._removal.OPERATION_TIMEOUT", 0.2)
    up.block("low on disk")
    with pytest.raises(moorline.MoorlineError, match="low on disk"):
        await links.remove(link)
    assert await links.remove(link, force=True) is None
    assert await Raw(up.url).lacks("moorline.link.l")


async def test_a_clean_up_that_an_alarm_holds_up_names_it(stopped, caplog):
    link, up = stopped
    async with running(between(link.upstream, link.downstream, cleanup="on-stop"), grace=1):
        up.block("low on disk")
    [warning] = logged(caplog, "left behind its queues")
    assert "low on disk" in warning


async def test_messages_whose_confirms_are_lost_still_go_before_those_not_yet_written():
    up, down = MemoryBroker("order-up"), MemoryBroker("order-down")
    link = between(up.url, down.url)
    async with moorline.connect(down.url) as bus, running(link):
        sink = await Sink.on(bus, "#")
        await Raw(up.url).publish("x", "k", *numbered(50))
        await sink.has(50)
        down.block()
        await Raw(up.url).publish("x", "k", *numbered(50, 60))
        await status_when(link, state="flow-stopped", backlog=10)
        down.disconnect()
        down.unblock()
        await sink.has(60)
    up.discard(), down.discard()
    assert list(dict.fromkeys(sink.numbers)) == list(range(60))


@pytest.mark.parametrize("protocol", ["amqp", pytest.param("amqp10", marks=pytest.mark.amqp10)])
@pytest.mark.each_broker
async def test_a_batch_that_came_out_short_takes_no_later_messages(
    connect, url, raw, moorline_broker, monkeypatch, protocol
):
    """As when upstream workers take most of a backlog just after the link has counted it."""
    sizes, taken = iter([50]), asyncio.Event()

    async def wanted(*_):
        return next(sizes, 0)

    async def take(*arguments, take=QueueLeader._take):
        await take(*arguments)
        taken.set()

    monkeypatch.setattr(QueueLeader, "_wanted", wanted)
    monkeypatch.setattr(QueueLeader, "_take", take)
    await raw.declare(declarations.quorum("jobs"))
    await raw.publish("", "jobs", *numbered(2))
    sink = await Sink.on(await connect(moorline_broker.url), queue="jobs")
    moorline_broker.block()
    link = between(url.replace("amqp", protocol, 1), moorline_broker.url, queue="jobs")
    async with links.Runner([link]):
        await taken.wait()
        await raw.publish("", "jobs", *numbered(2, 10))
        moorline_broker.unblock()
        await sink.has(2)
    assert sink.numbers == [0, 1]
    await eventually(lambda: raw.holds("jobs", ready=8, consumers=0))
