"""What the broker will never accept gives one prompt error, not a reconnect loop."""

import asyncio
import socket
import ssl
from contextlib import nullcontext

import pytest

import moorline
from moorline._transport.interface import Oversized, Queue
from moorline._transport.memory import MemorySender
from moorline.testing import eventually
from tests.conftest import BROKER_MESSAGE_LIMIT
from tests.support.matrix import STRICT, both_apis
from tests.support.raw import over_amqp10
from tests.support.tools import ends_by, recovered, waiting_dead

pytestmark = pytest.mark.each_broker


@pytest.fixture
def service():
    service = moorline.Service("s")
    service.method(lambda text="": len(text), name="size")
    return service


@pytest.fixture
def user(cluster, moorline_vhost):
    def set_user(password="pw", write=".*"):
        cluster.api("PUT", f"users/{moorline_vhost}", {"password": password, "tags": ""})
        rights = {"configure": ".*", "write": write, "read": ".*"}
        cluster.api("PUT", f"permissions/{moorline_vhost}/{moorline_vhost}", rights)
        return moorline_vhost, password

    return set_user


@both_apis
async def test_a_wrong_password_or_vhost_is_tried_once(connect, proxy, proxy_url, caplog):
    caplog.set_level("DEBUG")
    with pytest.raises(moorline.ConfigError, match="refused for user 'guest'") as caught:
        await connect(proxy_url.replace(":guest@", ":hunter2@"))
    with pytest.raises(moorline.ConfigError, match=r"typo not found.*Check the virtual host"):
        await connect(proxy_url + "typo")
    assert proxy.accepted == 2
    assert "hunter2" not in f"{caught.value!r} {caplog.text}"


async def test_a_bus_that_connects_in_the_background_reports_a_refusal_at_each_use(connect, url):
    bus = await connect(url + "typo", wait=0)
    for _ in range(2):
        with ends_by(0), pytest.raises(moorline.ConfigError, match="virtual host"):
            await bus.publish("e")
        with ends_by(0), pytest.raises(moorline.ConfigError, match="virtual host"):
            await bus.client("s").call("m")


async def test_the_management_port_is_not_mistaken_for_a_broker(connect, cluster):
    url = f"amqp://127.0.0.1:{cluster.nodes[0].management_port}/"
    with pytest.raises(moorline.MoorlineError, match=r"Check the (port|URL)"):
        await connect(url, wait=0.1, connect_timeout=1)


async def test_a_rotated_password_is_picked_up_at_the_next_connection(
    connect, proxy, proxy_url, user, tmp_path
):
    name, password = user("first")
    (file := tmp_path / "password").write_text(password)
    bus = await connect(proxy_url.replace("guest:guest", name), password_file=file)
    user("second")
    proxy.cut()
    await eventually(lambda: "login was refused" in str(bus.health().problems))
    file.write_text("second")
    await recovered(bus, 1)
    assert await bus.publish("e")


async def test_a_missing_permission_is_named(connect, user, proxy_url):
    bus = await connect(proxy_url, credentials=user(write="^$"))
    errors = await asyncio.gather(*(bus.publish("e") for _ in range(5)), return_exceptions=True)
    assert all("set_permissions" in str(error) for error in errors)
    assert all(isinstance(error, moorline.ConfigError) for error in errors)


@both_apis
async def test_a_queue_with_other_attributes_is_reported_and_left_alone(bus, service, raw):
    await raw.declare(Queue("s", {"x-queue-type": "classic"}))
    await raw.publish("", "s", b"precious")
    with (
        ends_by(0),
        pytest.raises(moorline.ConfigError, match=r"queue 's'.*inequivalent arg.*drain"),
    ):
        await bus.serve(service).__aenter__()
    assert (await raw.take("s")).body == b"precious"
    assert bus.health()


async def test_a_message_over_the_brokers_limit_harms_only_itself(bus, service):
    sizes = [1, 2, BROKER_MESSAGE_LIMIT, 3, 4]

    @service.method
    def huge():
        return "x" * BROKER_MESSAGE_LIMIT

    async with bus.serve(service):
        client = bus.client("s", timeout=10)
        calls = (client.call("size", text="x" * size) for size in sizes)
        results = await asyncio.gather(*calls, return_exceptions=True)
        with pytest.raises(moorline.InvalidResult, match="larger than"):
            await client.call(huge)
        with pytest.raises(moorline.TooLarge, match="headers"):
            await bus.publish("e", headers={"h": "x" * 200_000})
    assert isinstance(results.pop(2), moorline.TooLarge)
    assert (results, bus.health().counters.reconnects) == ([1, 2, 3, 4], 0)


async def test_an_event_with_awkward_headers_is_dead_lettered_once(bus, raw, monkeypatch):
    service, nested = moorline.Service("s"), {}
    service.on("e", name="h", retry=moorline.Retry(attempts=2, delay=0.01))(lambda: 1 / 0)
    for _ in range(100):
        nested = {"a": nested}
    await raw.declare(Queue("bystander"))
    async with bus.serve(service):
        pass
    with monkeypatch.context() as patch:
        patch.setattr("moorline._transport.amqp091.tables.MAX_DEPTH", 999)
        for headers in ({"CC": ["bystander"]}, {"big": "x" * 130_900}, nested):
            await raw.publish("moorline.events", "e", b"1", headers=headers)
    async with bus.serve(service):
        assert [each.body for each in await waiting_dead(bus, "s", 3)] == [b"1"] * 3
    assert await raw.holds("bystander", ready=0)
    assert bus.health().counters.reconnects == 0


@pytest.mark.parametrize("default", ["quorum", pytest.param("classic", marks=STRICT)])
async def test_everything_works_whatever_queues_default_to(connect, cluster, service, default):
    vhost = cluster.add_vhost(default_queue_type=default)
    seen = []
    service.on("e", name="h")(lambda: seen.append("event"))
    service.method(lambda: seen.append("broadcast"), name="all")
    async with moorline.connect(cluster.url_for(vhost=vhost)) as bus, bus.serve(service):
        assert await bus.client("s").call("size", text="ab") == 2
        await bus.client("s").broadcast("all")
        await bus.publish("e")
        await eventually(lambda: len(seen) == 2)
    cluster.api("DELETE", f"vhosts/{vhost}")


@pytest.mark.own_cluster
class TestTls:
    @pytest.fixture
    def hosts(self, cluster):
        first, second, third = (node.tls_port for node in cluster.nodes)
        return f"localhost:{first}", f"127.0.0.1:{second}", f"localhost:{third}"

    async def test_each_node_is_verified_by_its_own_name_through_failover(
        self, connect, cluster, certificates, hosts, moorline_vhost
    ):
        url = f"amqps://{hosts[0]},{hosts[1]}/{moorline_vhost}"
        bus = await connect(url, ca_file=certificates.ca, cert_file=certificates.client)
        before = bus.health().connections["publishing"]
        node = cluster.nodes[hosts.index(before)]
        await asyncio.to_thread(
            node.ctl, "close_all_connections", "--vhost", moorline_vhost, "test"
        )
        await recovered(bus, 1)
        await bus.publish("e")
        assert {before, bus.health().connections["publishing"]} == set(hosts[:2])

    async def test_a_bad_certificate_is_refused_with_the_cause(self, connect, certificates, hosts):
        for host, ca, cause in [
            (hosts[2], certificates.ca, "not valid for 'localhost'"),
            (hosts[0], certificates.other_ca, "self-signed|unable to get local issuer"),
            (hosts[0], None, "ca_file"),
            (hosts[1], certificates.ca, "client certificate"),
        ]:
            with ends_by(0), pytest.raises(moorline.ConfigError, match=cause):
                await connect(f"amqps://{host}/", ca_file=ca)

    async def test_a_client_certificate_can_be_the_login(self, connect, certificates, hosts):
        files = f"cacertfile={certificates.ca}&certfile={certificates.client}"
        bus = await connect(f"amqps://nobody:wrong@{hosts[1]}/?auth_mechanism=external&{files}")
        assert bus.health()

    async def test_there_is_no_fall_back_to_plain_text(self, connect, proxy, proxy_url):
        with pytest.raises(moorline.MoorlineError, match=r"TLS|not connected"):
            await connect(proxy_url.replace("amqp:", "amqps:"), wait=0.1)
        assert not proxy.sent["Connection.StartOk"]

    async def test_the_dialled_name_is_sent_as_sni(self, certificates):
        names, context = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificates.issue("wrong.example"))
        context.sni_callback = lambda _, name, __: names.append(name)
        listener = socket.create_server(("127.0.0.1", 0))
        async with await asyncio.start_server(lambda *_: None, sock=listener, ssl=context):
            with pytest.raises(moorline.ConfigError, match="certificate"):
                await moorline.connect(f"amqps://localhost:{listener.getsockname()[1]}/")
        assert names == ["localhost"]


async def test_a_cast_too_large_to_be_moved_is_kept_until_it_can_be(moorline_bus, monkeypatch):
    """As when the broker's max_message_size is lowered. Its queue has no dead-letter target."""
    send, refusals = MemorySender.send, [1, 2]

    def refusing(sender, message, *rest):
        if message.routing_key == "moorline.dead.s" and refusals and refusals.pop():
            raise Oversized("message size is larger than configured max size")
        return send(sender, message, *rest)

    monkeypatch.setattr(MemorySender, "send", refusing)
    monkeypatch.setattr("moorline._handling.acknowledger.LONGEST", 0.01)
    service = moorline.Service("s")
    service.method(lambda: 1 / 0, name="fail")
    async with moorline_bus.serve(service):
        await moorline_bus.client("s").cast("fail")
        [letter] = await waiting_dead(moorline_bus, "s", 1)
    assert (refusals, "ZeroDivisionError" in letter.error) == ([], True)


async def test_the_amqp10_plugin_of_rabbitmq_3_is_refused(far_cluster):
    """It accepts what it cannot route. RabbitMQ 4 has no plugin, and is fine."""
    bus = moorline.connect(over_amqp10(far_cluster.url))
    old = far_cluster.version < (4, 0)
    with pytest.raises(moorline.ConfigError, match="loses them") if old else nullcontext():
        async with bus:
            assert bus.health()
