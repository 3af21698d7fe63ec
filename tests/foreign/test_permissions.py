"""Logins that may do little, and the commands that prepare a broker for them."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

import moorline
from moorline._transport.interface import Binding, Exchange, Queue
from moorline.testing import eventually
from tests.support.logins import operator_fixture  # noqa: F401
from tests.support.matrix import AMQP10
from tests.support.raw import over_amqp10
from tests.support.services import shop
from tests.support.tools import waiting_dead

pytestmark = pytest.mark.each_broker

TARGET = "tests.support.services:everything"
either_protocol = pytest.mark.parametrize("protocol", ["amqp091", AMQP10])


@pytest.fixture
def login(operator, protocol):
    def login(*rights, **named):
        url = operator.login(*rights, **named)
        return over_amqp10(url) if protocol == "amqp10" else url

    return login


async def test_a_service_runs_with_exactly_what_export_prints(
    bus, raw, cluster, operator, processes
):
    await raw.declare(Queue("legacy"), Queue("theirs"), exchanges=[Exchange("theirs", "fanout")])
    await raw.declare(bindings=[Binding("theirs", "theirs", "")])
    user = operator.add_user()
    sends = "--publishes", "--calls", "shop", "--sends-to", "theirs"
    _, printed, _ = await processes.command(
        "topology", "export", TARGET, "--user", user, "--vhost", operator.vhost, *sends
    )
    await asyncio.to_thread(cluster.api, "POST", "definitions", json.loads(printed))
    plan = "topology", "plan", TARGET, "--publishes", "--management", operator.management
    code, said, _ = await processes.command(*plan)
    assert (code, said.count("warning")) == (0, 0), said

    worker = await processes.worker("everything", "--url", f"{operator.url_of(user)}?declare=false")
    async with bus.serve(shop), bus.watch() as events:
        assert await bus.client("s").call("relay", n=1) == 1
        assert (await anext(events)).payload == 1
    await bus.client("s").broadcast("reload")
    eta = (datetime.now(UTC) + timedelta(seconds=0.5)).isoformat()
    await bus.send([2], queue="legacy", codec="celery", name="task", headers={"eta": eta})
    [letter] = await waiting_dead(bus, "s", 1)
    await eventually(lambda: processes.noted("task") == [2] and processes.noted("reloaded"))
    await worker.drain()
    assert "in attempt 3" in letter.error
    assert await raw.holds("theirs", ready=1)
    assert "refused" not in worker.output
    await raw.delete("moorline.retry.s.refuse.50")
    again = processes.launch("everything", "--url", f"{operator.url_of(user)}?declare=false")
    await again.says("there is no queue 'moorline.retry.s.refuse.50'")
    [granted] = json.loads(printed)["permissions"]
    assert granted["configure"] == (
        r"^(s_fanout_[0-9a-f]{32}|reply_[0-9a-f]{32}|moorline\.tally\.[0-9a-f]{32})$"
    )


async def test_partitions_are_taken_with_exactly_what_export_prints(
    bus, cluster, operator, processes
):
    target, user = "tests.faults.test_order_under_faults:service", operator.add_user()
    export = "topology", "export", target, "--user", user, "--vhost", operator.vhost
    _, printed, _ = await processes.command(*export, PARTITIONS="2")
    await asyncio.to_thread(cluster.api, "POST", "definitions", json.loads(printed))
    url = f"{operator.url_of(user)}?declare=false"
    worker = processes.start("-m", "moorline", "run", target, "--url", url, PARTITIONS="2")
    await worker.says("serving")
    await bus.publish("e", 1, key="k")
    assert await eventually(lambda: processes.noted("ran"))


@pytest.fixture(autouse=True)
def _journal(monkeypatch, tmp_path):
    monkeypatch.setenv("JOURNAL", str(tmp_path / "journal"))


@either_protocol
async def test_a_publisher_need_not_configure_an_exchange_that_exists(connect, raw, login):
    publisher = await connect(login(write=r"^moorline\.events$"))
    with pytest.raises(
        moorline.ConfigError, match=r"no exchange 'moorline.events'.*may not create"
    ):
        await publisher.publish("e", 1)
    exchange = Exchange("moorline.events", "topic")
    await raw.declare(Queue("q"), exchanges=[exchange], bindings=[Binding(exchange.name, "q", "#")])
    await publisher.publish("e", 2)
    assert (await raw.take("q")).body == b"2"


@either_protocol
async def test_a_missing_permission_is_named(connect, raw, login):
    await raw.declare(Queue("theirs"), exchanges=[Exchange("outlet", "fanout")])
    bus, service = await connect(login(*[r"^moorline\."] * 3)), moorline.Service("s")
    service.consume("theirs")(ignore)
    with pytest.raises(moorline.ConfigError, match=r"access to queue 'theirs'.*set_permissions"):
        await bus.serve(service).__aenter__()
    with pytest.raises(moorline.ConfigError, match=r"access to exchange 'outlet'"):
        await bus.send(1, exchange="outlet")
    with pytest.raises(moorline.ConfigError, match=r"access to exchange 'amq.default'"):
        await bus.send(1, queue="theirs")


def ignore(): ...


async def test_without_declaring_a_worker_names_what_a_retry_would_miss(url, connect, operator):
    service = moorline.Service("s")
    service.on("e", retry=moorline.Retry(attempts=2))(ignore)
    async with (await connect()).serve(service):
        before = operator.names("queues"), operator.names("exchanges")
    bus = await connect(f"{url}?declare=false")
    with pytest.raises(moorline.ConfigError, match=r"'moorline.retry.s.ignore.1000'.*apply"):
        await bus.serve(service).__aenter__()
    await bus.publish("e")
    assert (operator.names("queues"), operator.names("exchanges")) == before


async def test_plan_apply_and_prune_follow_a_service_as_it_changes(
    bus, raw, operator, processes, tmp_path
):
    def write(*subscriptions):
        lines = (f"service.on({p!r}, name={n!r}, retry=R)(lambda: 0)" for n, p in subscriptions)
        head = "import moorline", "service, R = moorline.Service('s'), moorline.Retry(attempts=2)"
        (tmp_path / "app.py").write_text("\n".join((*head, *lines)))

    async def run(command, *options):
        management = () if command == "apply" else ("--management", operator.management)
        arguments = "topology", command, "app:service", *management, *options
        return (await processes.command(*arguments, cwd=tmp_path, PYTHONDONTWRITEBYTECODE="1"))[:2]

    write(("kept", "a"), ("empty", "b"), ("full", "c"))
    code, said = await run("plan")
    assert (code, "queue moorline.events.s.full" in said, ".retry." in said) == (1, True, False)
    assert "moorline.retry.s.full.1000" in (await run("plan", "--url", f"{raw.url}?declare=0"))[1]
    assert await run("apply") == (0, "1 exchanges, 9 queues and 3 bindings are in place\n")
    await bus.publish("c")
    await raw.declare(Queue("moorline.events.s.theirs"))
    before = operator.names("queues")

    write(("kept", "d"))
    code, said = await run("prune")
    assert (code, said.count("listed"), operator.names("queues")) == (0, 5, before)
    code, said = await run("prune", "--yes")
    assert (code, "kept     queue moorline.events.s.full: it holds 1 messages" in said) == (1, True)
    assert "deleted  binding moorline.events -> moorline.events.s.kept by 'a'" in said
    await bus.publish("c", require_subscriber=True)
    assert (await run("prune", "--yes", "--force"))[0] == 0
    gone = ("events.s.empty", "events.s.full", "retry.s.empty.1000", "retry.s.full.1000")
    assert before - operator.names("queues") == {f"moorline.{each}" for each in gone}


async def test_a_service_delays_with_exactly_what_export_prints(
    connect, raw, cluster, operator, processes
):
    user, options = operator.add_user(), ("--delays", "--publishes", "--vhost", operator.vhost)
    _, printed, _ = await processes.command(
        "topology", "export", "tests.support.services:shop", "--user", user, *options
    )
    await asyncio.to_thread(cluster.api, "POST", "definitions", json.loads(printed))
    bus = await connect(operator.url_of(user), declare=False)
    async with bus.serve(shop):
        await bus.publish("tick", 1, delay=0.1)
        await bus.client("shop", delay=0.1).cast("once", n=2)
        await eventually(lambda: processes.noted("tick") == [1] and processes.noted("once") == [2])
    with pytest.raises(moorline.ConfigError, match=r"moorline\.delay"):
        await (await connect(operator.login(write=r"^moorline\.events$"))).publish("e", delay=1)
