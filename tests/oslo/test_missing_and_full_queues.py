"""What the driver does, and logs, when a message finds no room or no queue."""

import asyncio
import json
import logging
from asyncio import to_thread

import oslo_messaging
import pytest
from oslo_messaging import Target

from moorline._oslo import sender
from moorline.testing import eventually
from tests.support.fleet import QUORUM, Held, fleet_fixture, running, serve  # noqa: F401
from tests.support.tools import logged


def limit(cluster, vhost, pattern):
    definition = {"max-length": 5, "overflow": "reject-publish"}
    cluster.api("PUT", f"policies/{vhost}/full", {"pattern": pattern, "definition": definition})


class Heard:
    def __init__(self):
        self.payloads = []

    def info(self, ctxt, publisher_id, event_type, payload, metadata):
        self.payloads.append(payload)


def listen(fleet, endpoint):
    targets = [Target(topic="notifications")]
    return running(
        oslo_messaging.get_notification_listener(fleet.notifications("plugin"), targets, [endpoint])
    )


@pytest.mark.each_broker
@pytest.mark.parametrize(
    "options",
    [pytest.param({}, marks=pytest.mark.transient_queues), QUORUM],
    ids=["classic", "quorum"],
)
async def test_retry_covers_notifications_that_a_full_queue_rejects(
    fleet, cluster, moorline_vhost, caplog, options
):
    fleet.options, heard = options, Heard()
    limit(cluster, moorline_vhost, "^notifications")
    notifier = oslo_messaging.Notifier(fleet.notifications("plugin"), "p", retry=-1)
    sending = asyncio.ensure_future(
        to_thread(lambda: [notifier.info({}, "e", n) for n in range(20)])
    )
    await eventually(lambda: logged(caplog, "notification 'e' on topic 'notifications.info' waits"))
    with listen(fleet, heard):
        await sending
        await eventually(lambda: len(heard.payloads) >= 20)
    assert sorted(heard.payloads) == list(range(20))


async def test_retry_covers_a_rejected_cast_for_as_long_as_it_lasts(
    fleet, cluster, moorline_vhost, caplog
):
    fleet.options, held = QUORUM, Held()
    held.release.set()
    limit(cluster, moorline_vhost, "^t$")
    with serve(fleet, held):
        pass
    client = fleet.client("plugin", "t")

    def fill(retry):
        for n in range(100):
            client.prepare(retry=retry).cast({}, "echo", value=n)

    for retry in (0, 1):
        with pytest.raises(oslo_messaging.MessageDeliveryFailure, match=r"cast of 'echo'.*full"):
            await to_thread(fill, retry)
    patient = asyncio.ensure_future(to_thread(client.cast, {}, "hold", who="patient"))
    await eventually(lambda: logged(caplog, "cast of 'hold' on topic 't' waits"))
    with serve(fleet, held):
        await patient
        await eventually(lambda: held.started)
    assert held.started == ["patient"]


async def test_a_cast_for_a_missing_queue_is_offered_again_while_its_sender_goes_on(
    fleet, caplog, monkeypatch
):
    client, held = fleet.client("plugin", "t"), Held()
    held.release.set()
    await to_thread(client.prepare(server="host").cast, {}, "hold", who="early")
    with serve(fleet, held):
        await eventually(lambda: held.started)
    monkeypatch.setattr(sender, "FAILOVER", 0.5)
    await to_thread(client.prepare(server="removed").cast, {}, "hold")
    await eventually(lambda: logged(caplog, "cast of 'hold' on topic 't.removed' was dropped"))
    assert (held.started, len(logged(caplog, "dropped"))) == (["early"], 1)


@pytest.mark.usefixtures("frequent_checks")
async def test_both_sides_log_a_fanout_that_is_missed(
    fleet, cluster, moorline_vhost, proxy, proxy_url, raw, caplog
):
    client = fleet.client("plugin", "t").prepare(fanout=True)
    await to_thread(client.cast, {}, "unheard_of")
    with serve(fleet, Held(), url=proxy_url):
        await to_thread(client.cast, {}, "echo", value=1)
        proxy.refuse()
        for each in cluster.api("GET", f"queues/{moorline_vhost}"):
            if "_fanout_" in each["name"]:
                await raw.delete(each["name"])
        await to_thread(client.cast, {}, "update")
        proxy.resume()
        await eventually(lambda: logged(caplog, "fanouts on topic 't' may have been missed"))
    assert logged(caplog, "the fanout") == [
        "the fanout of 'update' on topic 't' reached no server: their queues are gone"
    ]


async def test_a_request_that_is_not_run_is_logged_by_method_and_topic(fleet, raw, caplog):
    with serve(fleet, held := Held()):
        for more in ({}, {"_msg_id": "m", "_reply_q": "nobody"}):
            body = json.dumps({"method": "hold", "version": "2.0", **more}).encode()
            await raw.publish("cloud", "t", body, headers={"x-moorline-resent": True})
        await eventually(lambda: len(logged(caplog, "of 'hold' from queue 't'")) == 2)
    assert held.started == []


async def test_a_copy_of_a_notification_is_dropped_however_long_its_id(fleet, raw):
    async def send(n):
        fields = {
            "event_type": "e",
            "priority": "INFO",
            "payload": n,
            "_unique_id": "x" * 200 + str(n),
        }
        await raw.publish("cloud", "notifications.info", json.dumps(fields).encode())

    heard = Heard()
    with listen(fleet, heard) as listener:
        await send(1)
        await eventually(lambda: listener.listener._handled._entries)
        await send(1)
        await send(2)
        await eventually(lambda: 2 in heard.payloads)
    assert heard.payloads == [1, 2]


async def test_a_start_and_an_outage_make_a_few_lines_all_ours(fleet, proxy, proxy_url, caplog):
    caplog.set_level(logging.INFO)
    with serve(fleet, Held(), url=proxy_url):
        proxy.refuse()
        await eventually(lambda: proxy.accepted > 6)
        proxy.resume()
        await eventually(lambda: logged(caplog, "restored"))
    assert [each.name for each in caplog.records] == ["moorline"] * 3
