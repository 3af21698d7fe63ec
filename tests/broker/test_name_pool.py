"""The names of reply, broadcast and watch queues pass from process to process."""

import asyncio

import pytest

import moorline
from moorline.testing import eventually
from tests.support.logins import operator_fixture  # noqa: F401
from tests.support.matrix import sized
from tests.support.raw import over_amqp10
from tests.support.simulated import process
from tests.support.tools import Gate, in_batches, recovered
from tests.support.virtual import URL, in_virtual_time

COUNT_ATOMS = "erlang:system_info(atom_count)."


def echoing(runs=None):
    service = moorline.Service("s")
    service.method(lambda n: n, name="echo", idempotent=True)
    service.method(lambda n: runs.append(n), name="note")
    return service


def reply_queue(bus):
    return next(each for each in bus.health().subscriptions if each.startswith("reply_"))


@pytest.mark.each_broker
@sized("jobs", 10, 200, 2000)
async def test_processes_that_have_gone_cost_no_atom(bus, url, cluster, operator, jobs):
    async def atoms():
        return int(await asyncio.to_thread(cluster.nodes[0].ctl, "eval", COUNT_ATOMS))

    async def job(n):
        async with moorline.connect(url) as cron, cron.watch("e") as events:
            async with cron.serve(echoing()):
                assert await cron.client("s").call("echo", n=n) == n
            await cron.publish("e", n)
            assert (await anext(events)).payload == n

    await job(0)
    before = await atoms() if jobs > 20 else 0
    for n in range(jobs):
        await job(n)
    # A name may be passed over while the broker still counts the consumer that has just left it.
    assert len(operator.names("queues")) <= 4 + 4 * 3
    if jobs > 20:
        print(f"{(grown := await atoms() - before)} more atoms after {jobs} processes")
        assert grown < 100  # each call of rabbitmqctl costs some, and loading code does


@pytest.mark.each_broker
async def test_callers_that_start_together_get_a_queue_each(bus, connect, url, cluster):
    urls = [url, over_amqp10(url) if cluster.version >= (4, 0) else url]
    async with bus.serve(echoing()):
        callers = [await connect(urls[n % 2]) for n in range(8)]
        calls = (each.client("s").call("echo", n=n) for n, each in enumerate(callers))
        assert await asyncio.gather(*calls) == list(range(8))
    assert len(set(map(reply_queue, callers))) == 8
    assert [each.health().counters.reconnects for each in callers] == [0] * 8


@pytest.mark.each_broker
async def test_a_caller_that_is_away_keeps_its_name_and_its_reply(
    bus, connect, raw, proxy, proxy_url
):
    service, gate, away = echoing(), Gate(), await connect(proxy_url)
    service.method(gate.wait)
    async with bus.serve(service):
        call = asyncio.create_task(away.client("s").call("wait"))
        await gate.reached()
        await eventually(lambda: not away.health().unconfirmed)
        proxy.refuse()
        await eventually(lambda: raw.holds(reply_queue(away), consumers=0))
        await bus.client("s").call("echo", n=1)
        gate.open()
    assert reply_queue(bus) != reply_queue(away)
    proxy.resume()
    assert await call is None


@pytest.mark.each_broker
async def test_a_caller_whose_name_was_taken_moves_and_is_answered(
    bus, connect, raw, proxy, proxy_url
):
    service, gate, away = echoing(), Gate(), await connect(proxy_url)
    service.method(gate.wait)
    async with bus.serve(service):
        call = asyncio.create_task(away.client("s").call("wait"))
        await gate.reached()
        await eventually(lambda: not away.health().unconfirmed)
        proxy.refuse()
        await raw.delete(name := reply_queue(away))  # as its expiry would
        await bus.client("s").call("echo", n=1)
        proxy.resume()
        await recovered(away, 2)
        gate.open()
        assert await call is None
    assert reply_queue(away) != name == reply_queue(bus)
    assert len(gate.arrived) == 1


@pytest.mark.each_broker
async def test_a_worker_gets_no_broadcast_of_the_names_last_holder(bus, raw):
    async with bus.serve(echoing(runs := [])):
        [queue] = (each for each in bus.health().subscriptions if "_fanout_" in each)
    await raw.publish("", queue, b'{"method": "note", "args": {"n": 0}}')
    await eventually(lambda: raw.holds(queue, ready=1, consumers=0))
    async with bus.serve(echoing(runs)):
        assert queue in bus.health().subscriptions
        await bus.client("s").broadcast("note", n=1)
        assert await eventually(lambda: runs) == [1]


async def test_a_failed_broadcast_is_replayed_only_while_its_queue_has_a_worker(moorline_bus):
    dead, runs = moorline_bus.dead_letters("s"), []
    service = moorline.Service("s")
    service.method(lambda: runs.append(1) or 1 / 0, name="fail")
    async with moorline_bus.serve(service):
        await moorline_bus.client("s").broadcast("fail")
        await eventually(dead.count)
        assert len(await dead.replay()) == 1
        await eventually(lambda: len(runs) == 2)
    assert (await dead.replay(), await dead.count()) == ((), 1)


async def test_a_login_that_may_not_claim_a_name_uses_one_once(bus, connect, operator, raw):
    async with bus.serve(echoing()):
        caller = await connect(operator.login("^reply_", r"^amq\.default$", "^reply_"))
        assert await caller.client("s").call("echo", n=1) == 1
        name = reply_queue(caller)
        await caller.close()
    assert await raw.lacks(name)


@in_virtual_time
async def test_the_pool_grows_with_those_alive_at_once_even_if_they_are_killed(net, broker):
    names = set()

    async def job(_):
        async with process(net, lambda _: echoing(), restart=False) as job:
            await job.bus.client("s").call("echo", n=1)
            names.update(job.bus.health().subscriptions)
            job.kill()
        await asyncio.sleep(400)

    async with moorline.connect(URL) as bus, bus.serve(echoing()):
        await in_batches(60, 3, job)
    assert len(names) < 40


async def test_a_broadcast_queue_has_its_services_consumer_timeout(bus, cluster, operator):
    for timeout in (7200, 3600):
        (service := moorline.Service("s", consumer_timeout=timeout)).method(lambda: 0, name="m")
        async with bus.serve(service):
            [name] = (each for each in bus.health().subscriptions if "_fanout_" in each)
            queue = cluster.api("GET", f"queues/{operator.vhost}/{name}")
            assert queue["arguments"]["x-consumer-timeout"] == 1000 * timeout
