"""Forks that run none of Python's hooks, as uWSGI makes them."""

import textwrap

import pytest

from moorline.testing import eventually
from tests.support.fleet import fleet_fixture  # noqa: F401
from tests.support.processes import Processes
from tests.support.raw import over_amqp10

PRELUDE = """
import ctypes, gc, os, queue, sys, time, moorline
from moorline._threads import hub, logs
from tests.support.processes import note

def fork():
    if sys.version_info >= (3, 14) and logs._diversions and not hub.is_green():
        # Without its hooks, the collector would write to the stacks of the parent's threads,
        # which the child's threads reuse.
        return os.fork()
    # Python itself deadlocks in the child if another thread was waiting for the GIL just then.
    sys.setswitchinterval(60)
    arrived, forked = queue.SimpleQueue(), queue.SimpleQueue()
    loops = [] if hub.is_green() else list(logs._diversions)
    for loop in loops:
        loop.call_soon_threadsafe(lambda: (arrived.put(None), forked.get()))
        arrived.get()
    pid = ctypes.PyDLL(None).fork()
    sys.setswitchinterval(0.005)
    for loop in loops if pid else ():
        forked.put(None)
    return pid

def in_children(count, work):
    for _ in range(count):
        if not (pid := fork()):
            work()
            gc.collect()
            sys.exit()  # through with blocks and exit handlers
        assert os.waitpid(pid, 0)[1] == 0
"""


async def run(processes, source, first="", **env):
    process = processes.script(f"{first}\n{PRELUDE}{textwrap.dedent(source)}", **env)
    assert await process.exit_code(30) == 0
    assert "Traceback" not in process.output


async def test_each_child_has_its_own_ids_and_its_own_order_of_hosts(tmp_path):
    source = """
        import asyncio
        outbox = moorline.outbox.Outbox(os.environ["DB"])
        outbox.add("e")
        in_children(3, lambda: note("id", outbox.add("e")))

        async def connect():
            async with moorline.connect("memory://" + ",".join(f"h{n}" for n in range(30))) as bus:
                note("order", str(bus._opened[0].publishing._hosts))

        in_children(2, lambda: asyncio.run(connect()))
    """
    with Processes("memory://", tmp_path) as processes:
        await run(processes, source, DB=f"sqlite:///{tmp_path}/outbox.db")
    assert (len(set(processes.noted("id"))), len(set(processes.noted("order")))) == (3, 2)


@pytest.mark.parametrize(
    "first",
    [
        "",
        "import gevent.monkey; gevent.monkey.patch_all()",
        pytest.param("# AMQP 1.0", marks=pytest.mark.amqp10),
    ],
)
async def test_a_blocking_bus_starts_afresh_and_leaves_the_parent_alone(processes, url, first):
    source = """
        service = moorline.Service("s")
        service.method(os.getpid, name="pid")
        with moorline.blocking.connect(timeout=10) as bus, bus.serve(service):
            client = bus.client("s")
            client.call("pid")

            def work():
                assert bus.health().counters.confirmed == 0
                note("id", bus.publish("e"))

            in_children(2, work)
            in_children(1, lambda: None)
            assert client.call("pid") == os.getpid()
            assert bus.health().counters.reconnects == 0
    """
    await run(processes, source, first, MOORLINE_URL=over_amqp10(url) if "1.0" in first else url)
    assert len(set(processes.noted("id"))) == 2


async def test_a_child_neither_holds_a_connection_open_nor_loses_files_of_its_own(
    processes, proxy, proxy_url
):
    source = """
        def descriptor():
            return bus._core._opened[0].publishing.connection._stream._socket._sock_fd

        def reuse():
            os.dup2(os.open(os.devnull, os.O_RDONLY), number)
            moorline.blocking.connect().publish("e")
            assert os.path.samestat(os.fstat(number), os.stat(os.devnull))

        bus = moorline.blocking.connect(heartbeat=600)
        bus.publish("e")
        number = descriptor()
        in_children(1, reuse)
        if not fork():
            time.sleep(600)
        bus.close()
        print("closed")
    """
    process = processes.script(PRELUDE + textwrap.dedent(source), MOORLINE_URL=proxy_url)
    await process.says("closed")
    await eventually(lambda: proxy.open == 0)


async def test_the_oslo_driver_starts_afresh(fleet, processes):
    source = """
        import oslo_messaging
        from tests.support import oslo_peer
        transport = oslo_messaging.get_notification_transport(oslo_peer.load(os.environ["FILE"]))
        notifier = oslo_messaging.Notifier(transport, "p")

        def work():
            notifier.info({}, "e", 1)
            note("id", moorline._core.ids.new_id())
            transport.cleanup()

        notifier.info({}, "e", 1)
        in_children(2, work)
        notifier.info({}, "e", 1)
        assert transport._driver._senders[os.getpid()].session.counters.reconnects == 0
    """
    await run(processes, source, FILE=str(fleet.file("plugin")))
    assert len(set(processes.noted("id"))) == 2


async def test_a_handlers_child_can_use_the_handlers_bus(tmp_path):
    source = """
        service = moorline.Service("s")

        @service.method
        def work(context: moorline.Context):
            if not (pid := os.fork()):
                try:
                    note("id", moorline.blocking.bus_of(context).publish("e", timeout=2))
                finally:
                    os._exit(0)
            os.waitpid(pid, 0)

        with moorline.blocking.connect() as bus, bus.serve(service):
            bus.client("s").call(work)
    """
    with Processes("memory://", tmp_path) as processes:
        await run(processes, source)
    assert processes.noted("id")


async def test_a_child_has_memory_brokers_of_its_own(tmp_path):
    source = """
        from moorline.testing import MemoryBroker
        broker = MemoryBroker("b")
        broker.stop()
        in_children(1, lambda: moorline.blocking.connect(broker.url).publish("e", timeout=2))
        in_children(1, lambda: MemoryBroker("b"))
    """
    with Processes("memory://", tmp_path) as processes:
        await run(processes, source)
