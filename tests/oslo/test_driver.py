"""The plugin's contract with oslo.messaging, and its recovery."""

import asyncio
import logging
import math
import threading
from asyncio import to_thread
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime

import oslo_messaging
import pytest
from oslo_messaging import MessageDeliveryFailure, MessagingTimeout, Target

import moorline
from moorline._broker import reconciler
from moorline._transport.interface import Binding
from moorline.testing import eventually
from tests.support.fleet import INSIST, QUORUM, Held, fleet_fixture, running, serve  # noqa: F401
from tests.support.matrix import STRICT, sized
from tests.support.tools import ends_by, logged


async def test_undeliverable_reaches_only_a_caller_that_asked_for_it(fleet):
    client = fleet.client("plugin", "nobody", timeout=1)
    await to_thread(client.cast, {}, "m")
    with ends_by(1), pytest.raises(MessagingTimeout):
        await to_thread(client.call, {}, "m")
    for send in (client.prepare(**INSIST).call, client.prepare(**INSIST).cast):
        with pytest.raises(oslo_messaging.MessageUndeliverable) as caught:
            await to_thread(send, {}, "m")
        assert (caught.value.exchange, caught.value.routing_key) == ("cloud", "nobody")
    await to_thread(client.prepare(fanout=True, **INSIST).cast, {}, "m")


@pytest.mark.parametrize("returns", [True, False])
async def test_a_returned_reply_is_retried_raises_nothing_and_delays_nobody(
    fleet, cluster, moorline_vhost, proxy, proxy_url, raw, caplog, returns
):
    held = Held()
    options = {
        "kombu_missing_consumer_retry_timeout": 60 if returns else 1,
        "rabbit_qos_prefetch_count": 1,
    }
    with serve(fleet, held, **options):
        away = fleet.client("plugin", "t", proxy_url, timeout=30 if returns else 4)
        call = asyncio.ensure_future(to_thread(away.call, {}, "hold", who="away"))
        await eventually(lambda: held.started)
        [queue] = (
            q["name"]
            for q in cluster.api("GET", f"queues/{moorline_vhost}")
            if "reply_" in q["name"]
        )
        proxy.refuse()
        await raw.delete(queue)
        held.release.set()
        assert await to_thread(fleet.client("stock", "t").call, {}, "echo", value=1) == 1
        if returns:
            proxy.resume()
            assert await call == "away"
        else:
            await eventually(lambda: logged(caplog, "gave up on the reply", logging.INFO))
            with pytest.raises(MessagingTimeout):
                await call
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


async def test_timeouts_and_retry_hold_with_no_broker_and_only_oslo_errors_leave(
    fleet, proxy, proxy_url, url
):
    client = fleet.client("plugin", "t", proxy_url, timeout=1)
    proxy.refuse()
    with ends_by(1), pytest.raises(MessagingTimeout, match="not connected"):
        await to_thread(client.call, {}, "m")
    for send in (client.prepare(retry=0).cast, client.prepare(retry=0, timeout=60).call):
        with ends_by(3), pytest.raises(MessageDeliveryFailure, match="not connected"):
            await to_thread(send, {}, "m")
    patient = asyncio.ensure_future(to_thread(client.prepare(fanout=True).cast, {}, "m"))
    proxy.resume()
    await patient
    wrong = fleet.client("plugin", "t", url + "typo")
    for use in (lambda: wrong.call({}, "m"), serve(fleet, Held(), url=url + "typo").__enter__):
        with pytest.raises(MessageDeliveryFailure, match="virtual host"):
            await to_thread(use)


@pytest.mark.parametrize("sender", ["plugin", "native"])
async def test_a_request_whose_confirm_is_lost_is_not_sent_to_a_stock_server_again(
    fleet, proxy, proxy_url, sender, monkeypatch
):
    monkeypatch.setattr("moorline._transport.amqp091.sender.QUIET", 60)
    await asyncio.gather(fleet.server("stock", "t", "a"), fleet.server("stock", "t", "b"))
    if sender == "plugin":
        client = fleet.client("plugin", "t", proxy_url)
        call, cast = (
            (lambda m, **kw: client.call({}, m, **kw)),
            lambda m, **kw: client.cast({}, m, **kw),
        )
    else:
        bus = fleet.enter_context(
            moorline.blocking.connect(oslo_config=fleet.file("native", proxy_url))
        )
        call, cast = bus.client("t", version="2.0").call, bus.client("t", version="2.0").cast
    await to_thread(lambda: (call("echo", value=1), cast("echo", value=1)))
    proxy.stall(to_broker=False)
    sends = (
        to_thread(call, "slow", seconds=1, what="call"),
        to_thread(cast, "slow", seconds=0, what="cast"),
    )
    outcomes = asyncio.gather(*sends, return_exceptions=True)
    await eventually(lambda: len(fleet.processes.noted("slow")) == 2)
    proxy.cut()
    proxy.resume()
    result, error = await outcomes
    assert (result, "not sent again" in str(error)) == ("done", True)
    assert sorted(fleet.processes.noted("slow")) == ["call", "cast"]


@pytest.mark.parametrize("ours", ["plugin", "native"])
async def test_a_server_that_is_cut_off_leaves_no_started_request_to_a_stock_peer(
    fleet, proxy, proxy_url, ours
):
    await fleet.server(ours, "t", url=proxy_url)
    client = fleet.client("plugin", "t")
    call = asyncio.ensure_future(to_thread(client.call, {}, "slow", seconds=3, what="once"))
    await eventually(lambda: fleet.processes.noted("slow"))
    await fleet.server("stock", "t", "other")
    proxy.cut()
    assert (await call, fleet.processes.noted("slow")) == ("done", ["once"])


async def test_an_option_that_conflicts_with_the_broker_is_named(fleet):
    fleet.options = QUORUM
    with serve(fleet, Held()):
        for options, cause in [
            (
                {"rabbit_quorum_queue": False},
                "'durable' for exchange 'cloud'.*'false'.*'true'.*amqp_durable_queues",
            ),
            (
                {"rabbit_quorum_delivery_limit": 3},
                "x-delivery-limit' for queue 't'.*rabbit_quorum_delivery_limit",
            ),
            (
                {"rabbit_transient_quorum_queue": False},
                "exchange 't_fanout'.*rabbit_transient_quorum_queue",
            ),
        ]:
            with pytest.raises(MessageDeliveryFailure, match=cause):
                await to_thread(serve(fleet, Held(), **options).__enter__)
        assert await to_thread(fleet.client("stock", "t").call, {}, "echo", value=1) == 1
    with pytest.raises(oslo_messaging.DriverLoadFailure, match="rabbit_ha_queues"):
        fleet.transport("plugin", rabbit_ha_queues=True)


@pytest.mark.parametrize(
    "strict",
    [pytest.param(False, marks=pytest.mark.transient_queues), pytest.param(True, marks=STRICT)],
)
async def test_default_queues_work_or_are_refused_with_the_options_to_set(
    fleet, proxy, proxy_url, strict
):
    fleet.options = {}
    server = serve(fleet, Held(), url=proxy_url)
    if strict:
        with pytest.raises(MessageDeliveryFailure, match="Set rabbit_quorum_queue"):
            await to_thread(server.__enter__)
    else:
        with server:
            assert await to_thread(fleet.client("plugin", "t").call, {}, "echo", value=1) == 1
    assert proxy.accepted <= 4


@pytest.mark.parametrize("caller", ["stock", "plugin"])
async def test_values_cross_as_they_do_with_the_stock_driver(fleet, caller):
    deep = [[0]]
    for _ in range(100):
        deep = [deep]
    sent = {
        "when": datetime(2030, 1, 2, tzinfo=UTC),
        "bytes": b"b",
        "inf": math.inf,
        "deep": deep,
        "half": "\ud800",
    }
    with serve(fleet, Held(), kombu_compression="bz2"):
        got = await to_thread(fleet.client(caller, "t").call, {}, "echo", value=sent)
    assert got == sent | {"when": "2030-01-02T00:00:00.000000", "bytes": "b"}


async def test_notifications_come_in_batches_and_can_be_requeued(fleet, raw):
    batches = []

    class Endpoint:
        def info(self, messages):
            batches.append([each["payload"] for each in messages])
            return oslo_messaging.NotificationResult.REQUEUE if len(batches) == 1 else None

    notifier = oslo_messaging.Notifier(fleet.notifications("stock", notifier="messaging"), "p")
    when = datetime(2030, 1, 2, tzinfo=UTC)
    for payload in (0, 1, 2, when):
        await to_thread(notifier.info, {}, "e", payload)
    await raw.publish("cloud", "notifications.info", b"junk")
    listener = oslo_messaging.get_batch_notification_listener(
        fleet.notifications("plugin"),
        [Target(topic="notifications")],
        [Endpoint()],
        allow_requeue=True,
        batch_size=3,
        batch_timeout=0.5,
    )
    with running(listener):
        await eventually(lambda: sum(map(len, batches)) == 7)
    assert batches[0] == [0, 1, 2]
    assert Counter(each for batch in batches[1:] for each in batch) == Counter([0, 1, 2, when])
    assert await raw.holds("notifications.info", ready=0)
    assert (await eventually(lambda: raw.take("moorline.dead.notifications"))).body == b"junk"


async def test_a_stream_gives_no_old_fanout_and_misses_none_in_a_cut(fleet, proxy, proxy_url):
    fleet.options = QUORUM | {"rabbit_stream_fanout": True, "rabbit_qos_prefetch_count": 8}
    first, second, client = Held(), Held(), fleet.client("plugin", "t").prepare(fanout=True)
    first.release.set()
    second.release.set()
    with serve(fleet, first, server="a"):
        await to_thread(client.cast, {}, "hold", who="old")
        await eventually(lambda: first.started)
        with serve(fleet, second, server="b", url=proxy_url):
            await to_thread(client.cast, {}, "hold", who="before")
            await eventually(lambda: second.started)
            proxy.refuse()
            await to_thread(client.cast, {}, "hold", who="during")
            proxy.resume()
            await eventually(lambda: len(second.started) == 2)
    assert second.started == ["before", "during"]


async def test_stopping_under_load_fails_no_call_and_troubles_no_stock_peer(fleet):
    fleet.options, errors, done = QUORUM, [], threading.Event()
    stock, client = await fleet.server("stock", "t"), fleet.client("plugin", "t", timeout=20)

    def call():
        while not done.is_set():
            try:
                client.call({}, "echo", value=1)
            except oslo_messaging.MessagingException as error:
                errors.append(error)

    class Counting(Held):
        def echo(self, ctxt, value):
            self.started.append(value)

    callers = [threading.Thread(target=call) for _ in range(16)]
    for thread in callers:
        thread.start()
    with serve(fleet, Held(), server="staying"):
        for _ in range(5):
            with serve(fleet, leaving := Counting(), server="leaving"):
                await eventually(lambda: len(leaving.started) > 20)
        done.set()
        await to_thread(lambda: [thread.join() for thread in callers])
    assert (errors, "ERROR" in stock.output) == ([], False)


APPLICATION = """
    from tests.support import oslo_peer  # which patches first, if told to
    import os, threading, oslo_messaging

    target = oslo_messaging.Target(topic="t", version="2.0")
    transports = [oslo_peer.rpc_transport(os.environ["FILE"]) for _ in range(2)]
    client, other = (oslo_messaging.get_rpc_client(each, target, timeout=20) for each in transports)

    def work():
        def call(n):
            client.call({}, "slow", seconds=0.5)
            results.append(client.call({}, "echo", value=[os.getpid(), n]))

        results, threads = [], [threading.Thread(target=call, args=[n]) for n in range(20)]
        [each.start() for each in threads], [each.join() for each in threads]
        assert sorted(results) == [[[os.getpid(), n], None] for n in range(20)]
        other.cast({}, "record", what="done")

    def child():
        work()
        transports[0].cleanup()
        os._exit(0)

    work()
    children = [os.fork() or child() for _ in range(int(os.environ["FORKS"]))]
    work()
    assert [os.waitpid(each, 0)[1] for each in children] == [0] * len(children)
"""


@pytest.mark.parametrize(
    "env",
    [
        {"FORKS": "2"},
        {"GREEN": "1", "FORKS": "2"},
        {"GREEN": "1", "EVENTLET_HUB": "asyncio", "FORKS": "0"},
    ],
    ids=["threads", "eventlet", "eventlet on asyncio"],
)
@pytest.mark.oldest_broker
async def test_it_works_under_threads_and_eventlet_and_across_a_fork(fleet, url, env):
    by_name = url.replace("127.0.0.1", "localhost")
    server = await fleet.server("plugin", "t", url=by_name, **env)
    application = fleet.processes.script(
        APPLICATION, FILE=str(fleet.file("plugin", by_name)), **env
    )
    assert await application.exit_code() == 0
    await eventually(lambda: len(fleet.processes.noted("record")) == 2 + int(env["FORKS"]))
    await server.drain()
    assert "Traceback" not in application.output + server.output


@pytest.mark.usefixtures("frequent_checks")
async def test_a_server_whose_binding_is_deleted_answers_again(fleet, raw):
    client = fleet.client("stock", "t").prepare(server="host", **INSIST)

    async def answers():
        with suppress(oslo_messaging.MessageUndeliverable):
            return await to_thread(client.call, {}, "echo", value=True)

    with serve(fleet, Held()):
        async with raw.connection() as connection:
            await connection.unbind(Binding("cloud", "t.host", "t.host"))
        await eventually(answers)


# What a slow clean-up after a dead node does: the names go, and the queues' processes live on.
FORGET_QUEUES = (
    "[rabbit_db_queue:delete(Name, normal) || "
    '{_, _, _, <<"%s", _/binary>>} = Name <- rabbit_amqqueue:list_names(<<"%s">>)], ok.'
)


@pytest.mark.rabbitmq4
@pytest.mark.parametrize(("prefix", "auto_delete"), [("reply_", False), ("agents", True)])
@pytest.mark.transient_queues
async def test_an_agent_recovers_when_the_broker_forgets_its_new_queues_and_says_nothing(
    fleet, cluster, moorline_vhost, proxy, proxy_url, prefix, auto_delete, monkeypatch, set_timings
):
    forgotten, findings = threading.Event(), []
    check_consumer = reconciler.WantedQueue._check_consumer

    async def check_after_the_fault(*arguments):
        await eventually(forgotten.is_set, 60)
        try:
            await check_consumer(*arguments)
        except Exception as finding:
            findings.append(str(finding))
            raise

    # However late the fault lands, the checks after the reconnect follow it, and no routine one.
    monkeypatch.setattr(reconciler.WantedQueue, "_check_consumer", check_after_the_fault)
    set_timings(check_period=3600, check_after_burst=3600)
    fleet.options = {"amqp_auto_delete": auto_delete}
    server = await to_thread(fleet.enter_context, serve(fleet, Held(), "agents", "a", proxy_url))
    target = Target(topic="agents", server="a", version="2.0")
    client = oslo_messaging.get_rpc_client(server.transport, target, timeout=2)

    async def works():
        with suppress(oslo_messaging.MessagingException):
            return await to_thread(client.call, {}, "echo", value=True)

    await eventually(works)
    proxy.cut()
    await eventually(works)
    await to_thread(cluster.nodes[0].ctl, "eval", FORGET_QUEUES % (prefix, moorline_vhost))
    forgotten.set()
    await eventually(works, 60)
    # Declaring a forgotten queue again can crash the connection, and that would mend it too.
    assert reconciler.REMOVED_SILENTLY in findings


@sized("size", (8, 1), (30, 10))
@pytest.mark.own_cluster
@pytest.mark.oldest_broker
@pytest.mark.transient_queues
async def test_agents_with_auto_delete_queues_survive_node_kills(cluster, fleet, size):
    agents, kills = size
    fleet.threads = 2  # the agents share one process, and idle threads poll
    fleet.options, clients, endpoints = (
        {"amqp_auto_delete": True},
        [],
        [Held() for _ in range(agents)],
    )
    for number, endpoint in enumerate(endpoints):
        endpoint.release.set()
        server = await to_thread(
            fleet.enter_context, serve(fleet, endpoint, "agents", f"a{number}")
        )
        clients.append(
            oslo_messaging.get_rpc_client(
                server.transport, Target(topic="agents", version="2.0"), timeout=3
            )
        )

    async def everyone_works(turn):
        async def works(number):
            try:
                to_next = clients[number].prepare(server=f"a{(number + 1) % agents}")
                await to_thread(to_next.call, {}, "echo", value=1)
                await to_thread(clients[number].call, {}, "echo", value=1)
                await to_thread(
                    clients[number].prepare(fanout=True, retry=0).cast, {}, "hold", who=turn
                )
            except oslo_messaging.MessagingException as error:
                print(turn, number, error)
                return False
            return turn in endpoints[number].started

        for number in range(agents):
            await eventually(lambda: works(number), 100)  # noqa: B023

    await everyone_works("before")
    for turn, node in enumerate((cluster.nodes * 4)[:kills]):
        node.kill()
        # Later versions hold a dead node's queue names until it returns.
        if cluster.version < (4, 0):
            await everyone_works(f"down {turn}")
        await to_thread(node.start)
        await everyone_works(f"up {turn}")
    print(f"{agents} agents, {kills} kills: every agent answers and is answered")


async def test_a_log_handler_that_sends_notifications_deadlocks_nothing(fleet, raw):
    notifier = oslo_messaging.Notifier(fleet.notifications("plugin"), "p")
    handler = logging.Handler(logging.ERROR)  # as oslo.log's publish_errors does
    handler.emit = lambda record: notifier.error({}, "error_notification", record.getMessage())
    logging.getLogger().addHandler(handler)
    try:
        with serve(fleet, Held()):
            await raw.publish("cloud", "t", b"junk")
            assert (
                b"malformed"
                in (await eventually(lambda: _take_if_there(raw, "notifications.error"))).body
            )
    finally:
        logging.getLogger().removeHandler(handler)


async def _take_if_there(raw, queue):
    return await raw.state(queue) and await raw.take(queue)


async def test_a_zero_timeout_and_a_name_too_long_fail_at_once(fleet):
    with pytest.raises(MessagingTimeout):
        await to_thread(fleet.client("plugin", "t").prepare(timeout=0).call, {}, "m")
    with pytest.raises(MessageDeliveryFailure, match="255 bytes"):
        await to_thread(serve(fleet, Held(), topic="t" * 220).__enter__)
