"""What operators set in ``[oslo_messaging_rabbit]`` means what it does to the stock driver."""

import asyncio
import logging
import ssl
import time
from asyncio import to_thread

import oslo_messaging
import pytest
from oslo_config import cfg
from oslo_messaging._drivers import amqp, impl_rabbit

import moorline
from moorline._oslo.options import RabbitOptions
from moorline.testing import Cluster, eventually
from tests.support.fleet import Held, fleet_fixture, running, serve  # noqa: F401
from tests.support.processes import ROOT
from tests.support.tools import logged, memory_alarm


def settings(query="", green=False):
    url = oslo_messaging.TransportURL.parse(conf := cfg.ConfigOpts(), f"moorline://h/?{query}")
    return RabbitOptions(conf, url).settings({}, green=green)


def test_the_guide_has_every_option_of_this_release():
    guide = (ROOT / "docs/oslo-driver.md").read_text()
    names = (each.dest for each in (*impl_rabbit.rabbit_opts, *amqp.amqp_opts))
    assert [name for name in names if f"`{name}`" not in guide] == []


@pytest.mark.parametrize("green", ["", "1"], ids=["threads", "eventlet"])
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "TLS"])
async def test_a_call_and_a_notification_get_through(
    fleet, cluster, moorline_vhost, certificates, tls, green
):
    if tls:
        fleet.url = cluster.url_for(("localhost", cluster.nodes[0].tls_port), vhost=moorline_vhost)
        fleet.options = fleet.options | {"ssl": True, "ssl_ca_file": certificates.ca}
    server = await fleet.server("plugin", "t", LISTEN="1", GREEN=green)
    assert await to_thread(fleet.client("plugin", "t").call, {}, "echo", value=1) == [1, None]
    notifier = oslo_messaging.Notifier(fleet.notifications("plugin"), "p")
    await to_thread(notifier.warn, {}, "e", 2)
    assert await eventually(lambda: fleet.processes.noted("notified")) == [("t", "p", "e", 2)]
    await server.drain()


async def test_tls_verifies_the_authority_and_unless_told_not_to_the_name(
    fleet, cluster, moorline_vhost, certificates
):
    url = cluster.url_for(("127.0.0.1", cluster.nodes[0].tls_port), vhost=moorline_vhost)

    def fanout(**options):
        transport = fleet.transport("plugin", url, ssl=True, **options)
        target = oslo_messaging.Target(topic="t", fanout=True)
        oslo_messaging.get_rpc_client(transport, target, retry=0).cast({}, "m")

    nameless = {"ssl_enforce_hostname_verification": False}
    await to_thread(fanout, ssl_ca_file=certificates.ca, **nameless)
    for options in (
        {"ssl_ca_file": certificates.ca},
        {"ssl_ca_file": certificates.other_ca} | nameless,
        {},
    ):
        with pytest.raises(oslo_messaging.MessageDeliveryFailure, match="certificate was refused"):
            await to_thread(fanout, **options)


def test_the_versions_of_tls_are_those_asked_for():
    pinned, newer = (
        settings(f"ssl=1&{q}").tls for q in ("ssl_version=TLSv1_2", "tls_minimum_version=1.3")
    )
    assert (pinned.minimum_version, pinned.maximum_version) == (ssl.TLSVersion.TLSv1_2,) * 2
    assert newer.minimum_version == ssl.TLSVersion.TLSv1_3


@pytest.mark.parametrize(
    "option",
    ["ssl_version=TLSv1", "ssl_enforce_fips_mode=true", "rabbit_login_method=RABBIT-CR-DEMO"],
)
def test_what_cannot_be_done_is_refused_by_name(option):
    with pytest.raises(moorline.ConfigError, match=option.partition("=")[0]):
        settings(f"ssl=true&{option}")


def test_options_for_what_the_driver_lacks_are_named_in_the_log(caplog):
    oslo_messaging.get_rpc_transport(
        cfg.ConfigOpts(), "moorline://h/?heartbeat_rate=2&conn_pool_ttl=9"
    )
    assert logged(caplog, "has no use for conn_pool_ttl, heartbeat_rate", logging.INFO)


@pytest.mark.parametrize(
    ("query", "green", "ours", "brokers"),
    [
        ("", False, 5, 5),
        ("", True, 5, 60),
        ("heartbeat_in_pthread=true", True, 5, 0),
        ("heartbeat_timeout_threshold=20", True, 20, 20),
        ("heartbeat_timeout_threshold=0", False, 60, 0),
    ],
)
async def test_each_side_judges_the_other_by_its_heartbeat(query, green, ours, brokers):
    found = settings(query, green)
    endpoint = await found.endpoint(found.url.hosts[0], "test")
    assert (endpoint.heartbeat, endpoint.broker_heartbeat) == (ours, brokers)


async def test_a_service_on_eventlet_leaves_a_silent_node_in_seconds(fleet, proxy, proxy_url):
    server = await fleet.server("plugin", "t", url=proxy_url, GREEN="1")
    proxy.stall()
    await eventually(lambda: "no heartbeat for 7.5 s" in server.output)


@pytest.mark.own_node
async def test_a_patient_broker_is_kept_through_idleness_a_busy_loop_and_an_alarm(cluster, url):
    bus = moorline.connect(url, heartbeat=1)
    object.__setattr__(bus._settings, "broker_heartbeat", 60)
    async with bus:
        await asyncio.sleep(2.5)  # the silences are what is being tested
        time.sleep(3.5)
        async with memory_alarm(cluster.nodes[0]):
            publish = asyncio.create_task(bus.publish("e"))
            await eventually(lambda: bus.health().blocked)
            await asyncio.sleep(2.5)
        await publish
        assert bus.health().counters.reconnects == 0


async def test_a_reconnect_waits_for_the_delay_that_was_set(fleet, proxy, proxy_url):
    with serve(fleet, Held(), url=proxy_url, kombu_reconnect_delay=1.5, kombu_reconnect_splay=0.5):
        before, started = proxy.accepted, time.monotonic()
        proxy.cut()
        await eventually(lambda: proxy.accepted > before)
        assert time.monotonic() - started >= 1.5


async def test_consumers_ask_to_be_cancelled_on_failover_if_told_to(fleet, cluster, moorline_vhost):
    with serve(fleet, Held(), enable_cancel_on_failover=True):
        listed = await to_thread(cluster.nodes[0].ctl, "list_consumers", "-p", moorline_vhost)
    assert listed.count("x-cancel-on-ha-failover") == 3


@pytest.mark.broker
@pytest.mark.slow
async def test_a_broker_that_offers_only_amqplain_is_logged_in_to():
    with Cluster(1, config={"auth_mechanisms.1": "AMQPLAIN"}) as cluster:
        async with moorline.connect(cluster.url) as bus:
            assert await bus.publish("e")
