"""AMQP 1.0 on RabbitMQ 4. The suites of calls, events and dead letters run over it too."""

import asyncio
import gc
from contextlib import AsyncExitStack, closing
from uuid import UUID

import cproton
import pytest
from proton import Message, Session, int32, symbol, ulong

import moorline
from moorline import links
from moorline._broker import declarations
from moorline._transport.interface import Binding, Exchange, Topology
from moorline.outbox import Outbox
from moorline.testing import Proxy, eventually
from tests.conftest import BROKER_MESSAGE_LIMIT
from tests.support.matrix import slow
from tests.support.raw import Raw, over_amqp10
from tests.support.sites import X, between, far_url_fixture, numbered, running  # noqa: F401
from tests.support.stores import Subscriber, status_when
from tests.support.strangers import Pika, Proton
from tests.support.tools import in_batches, logged, memory_alarm, recovered, waiting_dead
from tests.support.traffic import Traffic

pytestmark = pytest.mark.amqp10

EVENTS = Exchange("moorline.events", "topic")


@pytest.fixture
def url(url10):
    return url10


@pytest.fixture
def proxy_url(moorline_proxy_url):
    return over_amqp10(moorline_proxy_url)


@pytest.fixture
def near(cluster, moorline_vhost):
    return cluster.nodes[0], moorline_vhost


@pytest.fixture
def far(far_cluster, far_url):
    return far_cluster.nodes[0], far_url.rpartition("/")[2]


@pytest.fixture
def outbox(tmp_path):
    with closing(Outbox(f"sqlite:///{tmp_path}/outbox.db")) as outbox:
        yield outbox


async def declare_sink(url, key="#"):
    await Raw(url).declare(
        declarations.quorum("sink"), exchanges=(X,), bindings=(Binding("x", "sink", key),)
    )


@pytest.mark.own_cluster
async def test_a_killed_node_loses_no_event_and_repeats_no_method(cluster, url, processes):
    await asyncio.gather(processes.worker("shop"), processes.worker("shop"))
    async with Traffic(url, processes) as traffic:
        cluster.nodes[0].kill()  # where most queues' leaders, and a third of the connections, are
        await traffic.flowing(200)
    await traffic.check_guarantees()
    assert traffic.errors["again"] == traffic.errors["tick"] == []


@pytest.mark.parametrize("fault", ["full queue", "memory alarm"])
async def test_a_stopped_flow_costs_no_connection_and_drains_by_itself(
    cluster, connect, proxy, proxy_url, raw, outbox, fault
):
    limit = {"x-max-length": 5, "x-overflow": "reject-publish"} if fault == "full queue" else {}
    await raw.declare(
        declarations.quorum("q", limit),
        exchanges=(EVENTS,),
        bindings=(Binding(EVENTS.name, "q", "#"),),
    )
    bus, taken = await connect(proxy_url, timeout=0.5), set()
    async with bus.relay(outbox, max_pause=0.01) as relay, raw.connection() as reader:
        outbox.add("e", 0)
        await status_when(outbox, backlog=0)
        async with AsyncExitStack() as stack:
            if not limit:
                await stack.enter_async_context(memory_alarm(cluster.nodes[0]))
            await asyncio.to_thread(lambda: [outbox.add("e", n) for n in range(1, 1000)])
            await status_when(outbox, state="flow-stopped")
            if limit:
                refusals, complain = [], relay._sender._complain
                relay._sender._complain = lambda error: (refusals.append(error), complain(error))
                await eventually(lambda: len(refusals) >= 200)
            else:
                assert "window is closed" in await eventually(lambda: bus.health().blocked)
            assert outbox.status().backlog > 0
            assert (await connect()).health()
        receiver = await reader.receiver("q")
        await receiver.consume(lambda d: (taken.add(int(d.message.body)), receiver.ack(d.tag)), 500)
        await eventually(lambda: taken == set(range(1000)), 90)
        await status_when(outbox, state="flowing", backlog=0)
    assert (proxy.accepted, proxy.peak) == (1, 1)


@pytest.mark.parametrize("count", [1_500, slow(10_000)])
async def test_links_bridge_the_protocols_both_ways_through_a_cut(
    far_cluster, moorline_url, far_url, near, far, count
):
    there, back, prefetch = "there", "back", count // 50  # so that it takes 50 round trips
    await asyncio.gather(declare_sink(far_url, there), declare_sink(moorline_url, back))
    with Proxy(far[0].address, delay=0.05) as wan:
        wan_url = over_amqp10(far_cluster.url_for(wan.address, vhost=far[1]))
        async with running(
            between(moorline_url, wan_url, name=there, bindings=[there], prefetch=prefetch),
            between(wan_url, moorline_url, name=back, bindings=[back], prefetch=prefetch),
        ):
            wan.refuse()
            messages = (Message(body, inferred=True, durable=True) for body in numbered(count))
            await asyncio.to_thread(Pika(*near).send, "x", there, numbered(count))
            await asyncio.to_thread(Proton(*far).send, f"/exchanges/x/{back}", messages)
            wan.resume()

            async def cut_under_way(url):
                async def arrived():
                    return (await Raw(url).state("sink")).ready

                assert await eventually(arrived, 60) < count
                wan.cut()

            await asyncio.gather(cut_under_way(far_url), cut_under_way(moorline_url))
            by_proton = await asyncio.to_thread(Proton(*far).read, "sink", count)
            by_pika = await asyncio.to_thread(Pika(*near).read, "sink", count)
    print(f"duplicates: {len(by_proton) - count} there, {len(by_pika) - count} back")
    assert list(dict.fromkeys(bytes(each.body) for each in by_proton)) == numbered(count)
    assert list(dict.fromkeys(body for _, body in by_pika)) == numbered(count)


@pytest.mark.parametrize("middle", ["amqp", "amqp10"])
async def test_what_a_jms_client_sends_survives_two_crossings(cluster, url, far_url, near, middle):
    end = cluster.nodes[0], cluster.add_vhost()
    await declare_sink(end_url := over_amqp10(cluster.url_for(vhost=end[1])))
    fields = {
        "subject": "type",
        "reply_to": "elsewhere",
        "group_id": "group",
        "group_sequence": 3,
        "creation_time": 1_700_000_000.25,
        "priority": 7,
        "durable": True,
        "properties": {"text": "é", "int": int32(5), "long": 2**40, "on": True, "raw": b"\xff"},
    }
    bodies = ["text", {"map": [1, 2.5]}, [1, "stream"], b"value"]
    ids = ["ID:1", UUID(int=2), ulong(3), b"\xff\x04"]
    sent = [
        Message(body, id=id, correlation_id=id, annotations={symbol("x-opt-a"): 1}, **fields)
        for body, id in zip(bodies, ids, strict=True)
    ]
    far_url = far_url.replace("amqp", middle, 1)
    async with running(
        between(url, far_url, name="out"),
        between(far_url, end_url, name="on", max_hops=2),
    ):
        await asyncio.to_thread(Proton(*near).send, "/exchanges/x/k", sent)
        got = await asyncio.to_thread(Proton(*end).read, "sink", len(sent))
    cluster.api("DELETE", f"vhosts/{end[1]}")
    for before, after in zip(sent, got, strict=True):
        for name in ("body", "id", "correlation_id", "inferred", *fields):
            assert getattr(after, name) == getattr(before, name), name
        assert (after.annotations["x-opt-a"], type(after.properties["int"])) == (1, int32)


async def test_pika_and_proton_read_a_published_event_alike(bus, raw, near):
    for name in ("a", "b"):
        binding = Binding(EVENTS.name, name, "#")
        await raw.declare(declarations.quorum(name), exchanges=(EVENTS,), bindings=(binding,))
    id = await bus.publish("order/créé 1", {"n": 1}, headers={"h": "v"}, key="k")
    [(properties, body)] = await asyncio.to_thread(Pika(*near).read, "a", 1)
    [message] = await asyncio.to_thread(Proton(*near).read, "b", 1)
    assert (body, properties.message_id, properties.type) == (b'{"n":1}', id, "order/créé 1")
    assert properties.headers.items() >= {"h": "v", "x-moorline-key": "k"}.items()
    assert (bytes(message.body), message.id, message.properties) == (body, id, {"h": "v"})
    assert (message.subject, message.content_type) == ("order/créé 1", "application/json")


@pytest.mark.parametrize("protocol", ["amqp", "amqp10"])
async def test_a_handler_gets_the_payload_of_a_value_body(connect, moorline_url, near, protocol):
    subscriber, bus = Subscriber(), await connect(moorline_url.replace("amqp", protocol, 1))
    bodies = ['{"text": 1}', {"map": [1, None]}, b"[2]", "not JSON", 7]
    async with bus.serve(subscriber.service):
        address = "/exchanges/moorline.events/e"
        await asyncio.to_thread(Proton(*near).send, address, map(Message, bodies))
        await eventually(lambda: len(subscriber.got) == 4)
        [letter] = await waiting_dead(bus, "subscriber", 1)
    assert subscriber.got == [{"text": 1}, {"map": [1, None]}, [2], 7]
    assert "not valid UTF-8 JSON" in letter.error


async def test_a_service_is_the_same_to_both_protocols(connect, moorline_url, bus):
    service, old = moorline.Service("s"), await connect(moorline_url)
    service.method(lambda: "pong", name="ping")
    service.on("e", name="h")(lambda: None)
    for server, caller in ((bus, old), (old, bus)):
        async with server.serve(service):
            assert await caller.client("s").call("ping") == "pong"


async def test_a_queue_link_moves_work_and_its_parts_can_be_removed(url, far_url, raw):
    far_url, got = over_amqp10(far_url), []
    await asyncio.gather(
        *(each.declare(declarations.quorum("jobs")) for each in (raw, Raw(far_url)))
    )
    await raw.publish("", "jobs", *numbered(50))
    async with (
        Raw(far_url).connection() as worker,
        running(link := between(url, far_url, queue="jobs")),
    ):
        receiver = await worker.receiver("jobs")
        await receiver.consume(lambda d: (got.append(d.message.body), receiver.ack(d.tag)), 10)
        await eventually(lambda: len(got) == 50)
        await eventually(lambda: raw.holds("jobs", ready=0, consumers=0))
    assert got == numbered(50)
    async with running(link := between(url, far_url, name="x", bindings=["a b", "c"])):
        assert (await links.status(link)).upstream == "up"
    assert (await links.remove(link), await raw.state("moorline.link.x")) == (None, None)


async def test_a_silent_connection_is_left_and_an_idle_one_kept(connect, proxy, proxy_url, caplog):
    idle, bus = await connect(heartbeat=1), await connect(proxy_url, heartbeat=1)
    proxy.stall()
    await eventually(lambda: logged(caplog, "no heartbeat"))
    proxy.resume()
    await recovered(bus, 1)
    await bus.publish("e")
    assert idle.health().counters.reconnects == 0


async def test_refusals_name_their_cure(cluster, connect, url, moorline_vhost, caplog):
    caplog.set_level("DEBUG")
    with pytest.raises(moorline.ConfigError, match="refused for user 'guest'") as caught:
        await connect(url.replace(":guest@", ":hunter2@"))
    assert "hunter2" not in f"{caught.value!r} {caplog.text}"
    with pytest.raises(moorline.ConfigError, match="Check the virtual host"):
        await connect(over_amqp10(cluster.url_for(cluster.nodes[0].address, vhost="typo")))
    bus = await connect()
    with pytest.raises(moorline.TooLarge, match="larger than"):
        await bus.publish("e", "x" * BROKER_MESSAGE_LIMIT)
    cluster.api("PUT", f"users/{moorline_vhost}", {"password": "pw", "tags": ""})
    rights = {"configure": ".*", "write": "^$", "read": ".*"}
    cluster.api("PUT", f"permissions/{moorline_vhost}/{moorline_vhost}", rights)
    with pytest.raises(moorline.ConfigError, match="set_permissions"):
        await (await connect(credentials=(moorline_vhost, "pw"))).publish("e")


@pytest.mark.own_cluster
async def test_tls_is_verified_and_a_certificate_can_be_the_login(cluster, connect, certificates):
    _, second, third = (f"amqp10s://127.0.0.1:{node.tls_port}/" for node in cluster.nodes)
    client = {"ca_file": certificates.ca, "cert_file": certificates.client}
    for mechanism in ("plain", "external"):
        assert await (await connect(second, auth_mechanism=mechanism, **client)).publish("e")
    with pytest.raises(moorline.ConfigError, match="certificate was refused"):
        await connect(third, **client)
    with pytest.raises(moorline.ConfigError, match="certificate was refused"):
        await connect(second, **client | {"ca_file": certificates.other_ca})


async def test_more_subscriptions_than_sessions_work_and_nothing_is_retained(bus):
    service, heard = moorline.Service("s"), []
    for n in range(70):
        service.on("e", name=f"h{n}")(lambda: heard.append(1))
    async with bus.serve(service):
        await bus.publish("e")
        await eventually(lambda: len(heard) == 70)

    async def churn():
        await in_batches(100, 4, lambda _: bus.dead_letters("s").count())
        await in_batches(500, 32, lambda _: bus.publish("other"))
        gc.collect()
        await bus.dead_letters("s").count()  # each connection frees sessions when it next writes
        await bus.publish("other")
        return cproton.retained_count()

    warm = await churn()
    assert await churn() - warm < 20


async def test_the_commands_publish_and_tail(processes):
    tail = processes.start("-m", "moorline", "tail", "order.*", "--count", "1")
    await tail.says("watching")
    assert (await processes.command("publish", "order.created", '{"n": 1}'))[0] == 0
    await tail.says('order.created {"n":1}')


async def test_a_session_is_not_freed_while_one_of_its_links_may_be_referred_to(url, monkeypatch):
    """Proton would later read that link after freeing it, and now and then abort the process."""
    freed, free = [], Session.free
    monkeypatch.setattr(Session, "free", lambda self: (freed.append(hash(self)), free(self)))
    async with Raw(url).connection() as connection:
        await connection.declare(Topology(queues=(declarations.quorum("q"),)))
        receiver = await connection.receiver("q")
        await receiver.consume(print, 1)
        await receiver.close()
        session = hash(receiver._session)

        async def is_freed():
            gc.collect()
            await connection.inspect("q")
            return session in freed

        assert [await is_freed(), await is_freed()] == [False, False]
        del receiver
        await eventually(is_freed)


async def test_a_receiver_that_ends_before_the_broker_has_answered_costs_no_connection(
    proxy, proxy_url
):
    proxy.delay = 0.05
    async with Raw(proxy_url).connection() as connection:
        await connection.declare(Topology(queues=(declarations.quorum("q"),)))
        for _ in range(3):
            (await connection.receiver("q")).abandon()
        assert (await connection.inspect("q")).is_blank


@pytest.mark.parametrize("receivers", [0, 80], ids=["own session", "shared session"])
async def test_a_round_trip_waits_for_the_broker(proxy, proxy_url, receivers):
    async with Raw(proxy_url).connection() as connection:
        for _ in range(receivers):
            await connection.receiver("q")
        proxy.stall()
        done, [trip] = await asyncio.wait(
            [asyncio.create_task(connection.round_trip("q"))], timeout=0.2
        )
        proxy.resume()
        await trip
        assert not done
