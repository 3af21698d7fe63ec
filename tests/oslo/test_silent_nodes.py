"""When a connection is lost, a request runs if that is safe. If not, its sender soon hears."""

import asyncio
from asyncio import to_thread

import pytest
from oslo_messaging import MessageDeliveryFailure, MessagingTimeout

from moorline._oslo import sole_consumer
from moorline._transport.amqp091 import sender
from moorline.testing import eventually
from tests.support.fleet import QUORUM, Held, fleet_fixture, serve  # noqa: F401
from tests.support.tools import ends_by


@pytest.fixture
def held(fleet, monkeypatch):
    monkeypatch.setattr(sole_consumer, "_RECONNECT", 0.5)
    fleet.options, held = QUORUM, Held()
    held.release.set()
    return held


@pytest.mark.each_broker
async def test_an_agent_runs_what_was_on_its_way_but_not_what_it_had_run(
    fleet, held, proxy, proxy_url
):
    client = fleet.client("plugin", "t").prepare(server="host")
    with serve(fleet, held, url=proxy_url):
        proxy.stall(to_client=False)
        await to_thread(client.cast, {}, "hold", who="its acknowledgement is lost")
        await eventually(lambda: held.started)
        proxy.stall()
        await to_thread(client.cast, {}, "hold", who="on its way")
        proxy.cut()
        proxy.resume()
        await eventually(lambda: "on its way" in held.started)
    assert held.started == ["its acknowledgement is lost", "on its way"]


@pytest.mark.parametrize("joins", ["before", "after"])
async def test_a_process_that_shares_its_host_runs_nothing_that_the_other_may_have(
    fleet, held, proxy, proxy_url, set_timings, joins
):
    set_timings(recovery=2.0)
    client = fleet.client("plugin", "t").prepare(server="host")
    cut_off, other = serve(fleet, held, url=proxy_url), serve(fleet, held, url=proxy_url)
    for each in (other, cut_off) if joins == "before" else (cut_off, other):
        fleet.enter_context(each)
    proxy.stall(to_client=False)
    for n in range(10):
        await to_thread(client.cast, {}, "hold", who=n)
    await eventually(lambda: len(held.started) == 10)
    proxy.cut()
    proxy.resume()
    counters = [each.counters for each in fleet.sessions]
    await eventually(lambda: sum(each.unvouched + each.duplicates for each in counters) == 10)
    assert sorted(held.started) == list(range(10))


async def test_a_call_to_an_agent_is_run_though_it_was_on_its_way_in_a_cut(
    fleet, held, proxy, proxy_url
):
    client = fleet.client("plugin", "t", timeout=30).prepare(server="host")
    with serve(fleet, held, url=proxy_url):
        proxy.stall()
        calling = asyncio.ensure_future(to_thread(client.call, {}, "hold", who="once"))
        await eventually(lambda: len(fleet.sessions) == 2 and fleet.sessions[0].counters.confirmed)
        proxy.cut()
        proxy.resume()
        assert await calling == "once"
    assert held.started == ["once"]


async def test_a_call_that_no_worker_may_run_fails_in_seconds_and_not_as_a_timeout(
    fleet, held, proxy, proxy_url
):
    client = fleet.client("plugin", "t", timeout=60)
    with serve(fleet, held, url=proxy_url):
        proxy.stall()
        calling = asyncio.ensure_future(to_thread(client.call, {}, "hold"))
        await eventually(lambda: len(fleet.sessions) == 2 and fleet.sessions[0].counters.confirmed)
        proxy.cut()
        proxy.resume()
        with pytest.raises(MessageDeliveryFailure, match="another worker may have run it"):
            await calling
    assert held.started == []


@pytest.mark.parametrize("arrives", [False, True], ids=["lost", "arrived"])
async def test_a_call_whose_confirm_is_lost_is_answered_or_fails_in_seconds(
    fleet, held, proxy, proxy_url, monkeypatch, arrives
):
    monkeypatch.setattr(sender, "QUIET", 60)
    client = fleet.client("plugin", "t", proxy_url, timeout=60).prepare(server="host")
    with serve(fleet, held):
        await to_thread(client.call, {}, "echo", value=1)
        proxy.stall(to_broker=not arrives)
        calling = asyncio.gather(to_thread(client.call, {}, "hold", who=1), return_exceptions=True)
        await eventually(
            lambda: held.started if arrives else fleet.sessions[0].health().unconfirmed
        )
        proxy.cut()
        proxy.resume()
        [outcome] = await calling
    assert outcome == 1 if arrives else isinstance(outcome, MessageDeliveryFailure)
    assert held.started == [1] * arrives


@pytest.mark.slow
async def test_a_long_call_on_a_stock_server_runs_once_and_is_answered_beside_one_of_ours(
    fleet, held
):
    stock = await fleet.server("stock", "t")
    client = fleet.client("plugin", "t", timeout=60)
    calling = asyncio.ensure_future(to_thread(client.call, {}, "slow", seconds=15, what="once"))
    await eventually(lambda: fleet.processes.noted("slow"))
    with serve(fleet, held, server="other"):
        assert await calling == "done"
    await stock.drain()
    assert fleet.sessions[0].counters.resent >= 2
    assert (fleet.processes.noted("slow"), "Traceback" in stock.output) == (["once"], False)


async def test_a_cast_waits_out_a_new_channel_that_hangs_after_a_silence(
    fleet, held, proxy, proxy_url, monkeypatch
):
    monkeypatch.setattr(sender, "QUIET", 60)
    client = fleet.client("plugin", "t", proxy_url)
    with serve(fleet, held):
        await to_thread(client.cast, {}, "echo", value=1)
        fleet.sessions[0].publishing.liveness.note_silence()
        sends, send = [], sender.Sender.send
        monkeypatch.setattr(
            sender.Sender, "send", lambda *call: sends.append(1) or len(sends) == 1 or send(*call)
        )
        proxy.cut()
        await eventually(lambda: fleet.sessions[0].counters.reconnects)
        await to_thread(client.cast, {}, "hold", who="once")
        await eventually(lambda: held.started)
    assert held.started == ["once"]


async def test_a_request_is_not_written_to_a_node_that_went_silent_before_it(
    fleet, held, proxy, proxy_url
):
    client = fleet.client("plugin", "t", proxy_url, timeout=20)
    with serve(fleet, held):
        await to_thread(
            lambda: (client.cast({}, "echo", value=1), client.call({}, "echo", value=1))
        )
        ours = fleet.sessions[0]
        proxy.stall()
        await asyncio.sleep(2 * sender.QUIET)
        sends = (to_thread(send, {}, "hold", who=1) for send in (client.cast, client.call))
        sending = asyncio.gather(*sends)
        await eventually(lambda: ours.health().unconfirmed == 2)
        proxy.cut()
        proxy.resume()
        assert await sending == [None, 1]
        await eventually(lambda: len(held.started) == 2)


async def test_a_second_worker_that_dies_in_a_call_leaves_it_to_nobody(fleet, held):
    client = fleet.client("plugin", "t", timeout=12).prepare(server="host")
    ran = []
    held.slow = lambda ctxt, **_: ran.append(1)
    with serve(fleet, held):
        second = await fleet.server("plugin", "t")
        while not fleet.processes.noted("slow"):
            before = len(ran)
            calling = asyncio.ensure_future(to_thread(client.call, {}, "slow", seconds=60))
            await eventually(lambda: calling.done() or fleet.processes.noted("slow"))  # noqa: B023
        second.kill()
        with pytest.raises(MessagingTimeout):
            await calling
    assert len(ran) == before


@pytest.mark.slow
async def test_a_healthy_long_call_is_sent_once(fleet, held):
    await fleet.server("plugin", "t")
    await to_thread(fleet.client("plugin", "t", timeout=60).call, {}, "slow", seconds=10)
    assert fleet.sessions[0].counters.resent == 0


@pytest.mark.slow
async def test_asking_after_a_call_does_not_put_off_its_monitor(fleet, held):
    client = fleet.client("plugin", "t", timeout=60, call_monitor_timeout=8)
    with serve(fleet, held, server="other") as server:
        server.listener.receiver._admit = server.listener.receiver.expire  # as if it had died
        with ends_by(12), pytest.raises(MessagingTimeout, match="no sign of life"):
            await to_thread(client.prepare(server="other").call, {}, "hold")
    assert fleet.sessions[0].counters.resent


async def test_a_request_that_is_refused_during_a_recovery_fails_and_holds_up_no_other(
    fleet, held, cluster, moorline_vhost
):
    client = fleet.client("plugin", "t")
    await to_thread(client.prepare(fanout=True).cast, {}, "echo")
    fleet.sessions[0].publishing.liveness.note_silence()
    with ends_by(5), pytest.raises(MessageDeliveryFailure, match="cannot send"):
        await to_thread(client.prepare(server="x" * 300).cast, {}, "echo")
    rights = {"configure": ".*", "write": "^$", "read": ".*"}
    cluster.api("PUT", f"permissions/{moorline_vhost}/guest", rights)
    with ends_by(5), pytest.raises(MessageDeliveryFailure, match="refused"):
        await to_thread(client.prepare(exchange="other").cast, {}, "echo")
