"""The stock driver, the plugin and native code, each as client and as server of the others."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import oslo_messaging
import pytest

import moorline
from moorline.testing import eventually
from tests.support.fleet import QUORUM, fleet_fixture  # noqa: F401
from tests.support.oslo_peer import Overdrawn

TRANSIENT, OLDEST, SLOW = pytest.mark.transient_queues, pytest.mark.oldest_broker, pytest.mark.slow
ALL = ("stock", "plugin", "native")
VALUE = {"text": "é\U0001f600", "list": [1, 2.5, None, True]}
LIMITS = {"rabbit_quorum_delivery_limit": 50, "rabbit_quorum_max_memory_length": 10}


def use_oslo(fleet, driver, topic):
    client = fleet.client(driver, topic, timeout=30)
    assert client.call({"user": "u1"}, "echo", value=VALUE) == [VALUE, "u1"]
    client.prepare(server="host").cast({}, "record", what=f"cast by {driver}")
    client.prepare(fanout=True).cast({}, "record", what=f"fanout by {driver}")
    with pytest.raises(Overdrawn) as caught:
        client.call({}, "fail")
    assert (caught.value.args, caught.value.kwargs) == (("cash",), {"limit": 5})
    with pytest.raises(oslo_messaging.RemoteError, match="UnsupportedVersion"):
        client.prepare(version="2.2").call({}, "echo", value=1)
    assert client.prepare(call_monitor_timeout=3).call({}, "slow", seconds=3.5) == "done"


def use_native(fleet, _, topic):
    with moorline.blocking.connect(oslo_config=fleet.file("native")) as bus:
        client = bus.client(topic, version="2.0", context={"user": "u1"})
        assert client.call("echo", value=VALUE) == [VALUE, "u1"]
        bus.client(topic, version="2.0", server="host").cast("record", what="cast by native")
        client.broadcast("record", what="fanout by native")
        with pytest.raises(moorline.ConfigError, match="cannot be delayed"):
            bus.client(topic, delay=1).cast("record", what="never")
        with pytest.raises(moorline.RemoteError, match="Overdrawn: cash"):
            client.call("fail")
        with pytest.raises(moorline.UnsupportedVersion):
            bus.client(topic, version="2.2").call("echo", value=1)
        assert bus.client(topic, version="2.0", monitor=3).call("slow", seconds=3.5) == "done"


def notify(fleet, driver, notifier):
    if driver == "native":
        with moorline.blocking.connect(
            oslo_config=fleet.file(driver, notifier=notifier), name=driver
        ) as bus:
            bus.publish("instance.created", notifier, priority="warn")
    else:
        transport = fleet.notifications(driver, notifier=notifier)
        oslo_messaging.Notifier(transport, driver).warn({}, "instance.created", notifier)


def declared(cluster, vhost, topic):
    """What a server left on the broker, with its name and its random parts taken out."""

    def plain(name):
        return re.sub(r"_fanout_.*", "_fanout_*", name).replace(topic, "T")

    fields = "type", "durable", "auto_delete"
    return sorted(
        repr(
            (
                kind,
                plain(each.get("name") or each["routing_key"]),
                *map(each.get, fields),
                sorted(each["arguments"].items()),
            )
        )
        for kind in ("exchanges", "queues", "bindings")
        for each in cluster.api("GET", f"{kind}/{vhost}")
        if (each.get("name") or each.get("destination", "")).startswith(topic)
    )


@pytest.mark.parametrize(
    ("options", "drivers"),
    [
        pytest.param({}, ALL, id="default", marks=[TRANSIENT, OLDEST]),
        pytest.param(
            {"amqp_durable_queues": True, "kombu_compression": "gzip"},
            ALL,
            id="durable",
            marks=[TRANSIENT, SLOW],
        ),
        pytest.param(QUORUM | LIMITS, ALL, id="quorum"),
        pytest.param(
            QUORUM | {"rabbit_stream_fanout": True, "rabbit_qos_prefetch_count": 8},
            ALL,
            id="stream",
            marks=SLOW,
        ),
        pytest.param(
            {"use_queue_manager": True, "amqp_auto_delete": True},
            ALL[:2],
            id="manager",
            marks=[TRANSIENT, OLDEST],
        ),
    ],
)
async def test_every_client_works_with_every_server(
    cluster, moorline_vhost, fleet, options, drivers
):
    fleet.options, noted = options, fleet.processes.noted
    servers = await asyncio.gather(*(fleet.server(each, each, LISTEN="1") for each in drivers))
    # RabbitMQ 3.10 rejects what is sent to a quorum queue that another connection is still making,
    # and neither the stock driver nor native code sends it again.
    first, *notifiers = product(drivers, ("messaging", "messagingv2"))
    await asyncio.to_thread(notify, fleet, *first)
    with ThreadPoolExecutor(20) as pool:
        jobs = [
            *(
                pool.submit(use_native if by == "native" else use_oslo, fleet, by, to)
                for by, to in product(drivers, repeat=2)
            ),
            *(pool.submit(notify, fleet, *each) for each in notifiers),
        ]
        await asyncio.gather(*map(asyncio.wrap_future, jobs))
    records = [
        (to, "host", f"{how} by {by}")
        for to, by, how in product(drivers, drivers, ("cast", "fanout"))
    ]
    notices = [
        (to, by, "instance.created", v)
        for to, by, v in product(drivers, drivers, ("messaging", "messagingv2"))
    ]
    await eventually(
        lambda: (len(noted("record")), len(noted("notified"))) >= (len(records), len(notices))
    )
    assert (sorted(noted("record")), sorted(noted("notified"))) == (
        sorted(records),
        sorted(notices),
    )
    stock, *ours = (declared(cluster, moorline_vhost, topic) for topic in drivers)
    assert len(stock) == 10
    assert all(each == stock for each in ours)
    if options.get("use_queue_manager"):
        names = [each["name"] for each in cluster.api("GET", f"queues/{moorline_vhost}")]
        assert all(name.endswith(":1") for name in names if "_fanout_" in name or "reply_" in name)
    await asyncio.gather(*(server.drain() for server in servers[1:]))
