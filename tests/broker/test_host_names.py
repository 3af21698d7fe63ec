"""A name with several addresses, and a resolver that fails."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._core.settings import load_settings
from moorline.testing import eventually
from tests.support.names import NAME, Doors, Resolver, server_context
from tests.support.tools import recovered

ONE, TWO = "127.0.0.1", "127.0.0.2"


@pytest.fixture
def resolver(monkeypatch, url):
    resolver = Resolver(monkeypatch)
    yield resolver
    resolver.answering.set()


@pytest.fixture
async def doors(cluster):
    async with Doors(cluster.nodes[0].address) as doors:
        yield doors


@pytest.fixture
def named(doors, moorline_vhost):
    return lambda scheme="amqp": f"{scheme}://{NAME}:{doors.port}/{moorline_vhost}"


@pytest.mark.parametrize(
    "scheme", ["amqp", "amqps", pytest.param("amqp10s", marks=pytest.mark.amqp10)]
)
async def test_an_address_that_never_answers_is_passed_over(
    resolver, doors, named, connect, certificates, monkeypatch, scheme
):
    monkeypatch.setattr("random.shuffle", lambda _: None)
    secure = scheme.endswith("s")
    tls = server_context(certificates.issue(NAME)) if secure else None
    mute, _ = await doors.open(ONE), await doors.open(TWO, tls)
    mute.mute, resolver.addresses = True, [ONE, TWO]
    ca_file = certificates.ca if secure else None
    bus = await connect(named(scheme), connect_timeout=0.5, wait=3, ca_file=ca_file)
    await bus.publish("e")
    assert mute.accepted
    assert bus.health().connections == {"publishing": f"{NAME}:{doors.port} ({TWO})"}


async def test_a_certificate_for_the_address_does_not_do_for_the_name(
    resolver, doors, named, connect, certificates
):
    await doors.open(ONE, server_context(certificates.issue(ONE)))
    resolver.addresses = [ONE]
    with pytest.raises(moorline.ConfigError, match=f"not valid for '{NAME}'"):
        await connect(named("amqps"), ca_file=certificates.ca)


async def test_clients_spread_over_a_names_nodes_and_leave_one_that_hangs(
    resolver, doors, named, connect
):
    one, two = await doors.open(ONE), await doors.open(TWO)
    resolver.addresses, buses = [ONE, TWO], []
    while not (one.accepted and two.accepted):
        assert len(buses) < 30
        buses.append(await connect(named(), heartbeat=1))
    one.mute, before = True, one.accepted
    await eventually(lambda: all(TWO in str(bus.health().connections) for bus in buses))
    assert one.accepted == before


async def test_a_name_is_resolved_anew_and_its_last_answer_outlasts_a_hung_resolver(
    resolver, doors, named, connect
):
    one, two = await doors.open(ONE), await doors.open(TWO)
    resolver.addresses = [ONE]
    bus = await connect(named())
    resolver.addresses = []
    one.cut()
    await eventually(lambda: "not known" in str(bus.health().problems))
    resolver.addresses = [TWO]
    await recovered(bus, 1)
    resolver.answering.clear()
    two.cut()
    await eventually(lambda: bus.health().counters.reconnects == 2, 10)
    assert (one.accepted, two.accepted) == (1, 2)


async def test_the_default_executor_is_not_needed(resolver, doors, named, connect):
    await doors.open(ONE)
    resolver.addresses = [ONE]
    asyncio.get_running_loop().set_default_executor(executor := ThreadPoolExecutor())
    executor.shutdown()
    async with asyncio.timeout(10):
        assert (await connect(named())).health()


def test_a_hung_resolver_is_named_and_holds_up_no_exit(monkeypatch):
    resolver = Resolver(monkeypatch)
    resolver.answering.clear()

    async def connect():
        await moorline.connect(f"amqp://{NAME}/", connect_timeout=0.01, wait=0.1)

    try:
        with pytest.raises(moorline.NotSentTimeout, match="resolver gave no answer"):
            asyncio.run(connect())
    finally:
        resolver.answering.set()


@given(st.lists(st.lists(st.sampled_from([ONE, TWO, "127.0.0.3", "::1"])), min_size=1))
def test_the_nodes_are_the_latest_answer_and_a_failed_one_stays_last(answers):
    from moorline._broker.nodes import Nodes

    settings = load_settings(f"amqp://other,{NAME}/", {})
    other, host = hosts = list(settings.url.hosts)
    nodes = Nodes(settings, hosts)
    for answer in answers:
        nodes.demote(failed := hosts[0])
        nodes._update(host, answer)
        ips = [each.ip for each in hosts if each != other]
        assert (len(ips), set(ips)) == (len(set(ips)), set(answer) or {None})
        assert hosts.count(other) == 1
        assert failed not in hosts[:-1] or failed == other
