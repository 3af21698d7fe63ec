"""What only the blocking API has to get right: idleness, threads, fork and Ctrl-C."""

import asyncio
import inspect
import logging
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import get_args, get_type_hints

import pytest

import moorline
from moorline.testing import eventually

pytestmark = pytest.mark.oldest_broker


green_threads = pytest.mark.parametrize(
    "patch",
    ["from eventlet import monkey_patch", "from gevent.monkey import patch_all as monkey_patch"],
)


@pytest.mark.parametrize("name", ["Bus", "Client", "DeadLetters", "Worker"])
def test_it_has_the_same_names_and_parameters(name):
    def parameters(method):
        """Those of a TypedDict have their defaults where they are passed on to."""
        for each in inspect.signature(method).parameters.values():
            if each.name == "options":
                yield from get_type_hints(get_args(get_type_hints(method)["options"])[0])
            elif each.kind is each.KEYWORD_ONLY and method.__name__ in ("publish", "send"):
                yield each.name
            else:
                yield each.name, each.kind, each.default

    def surface(cls):
        methods = inspect.getmembers(cls, inspect.isfunction)
        properties = inspect.getmembers(cls, lambda each: isinstance(each, property))
        return {
            name: set(parameters(method))
            for name, method in (*methods, *((name, each.fget) for name, each in properties))
            if not name.startswith("_")
        }

    assert surface(getattr(moorline.blocking, name)) == surface(getattr(moorline, name))


def test_an_idle_connection_stays_alive_without_pumping(proxy, proxy_url):
    with moorline.blocking.connect(proxy_url, heartbeat=1) as bus:
        bus.publish("e")
        time.sleep(5)  # the application's silence is what is being tested
        bus.publish("e")
    assert proxy.accepted == 1


def test_many_threads_share_a_bus_that_none_of_them_opened(proxy, proxy_url):
    service = moorline.Service("s")
    service.method(lambda n: -n, name="negate")
    bus = moorline.blocking.connect(proxy_url)
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(bus.publish, ["e"] * 32))
        with bus.serve(service):
            results = list(pool.map(lambda n: bus.client("s").call("negate", n=n), range(500)))
    bus.close()
    assert (results, proxy.accepted) == ([-n for n in range(500)], 2)


def test_a_blocking_call_from_an_async_handler_fails_instead_of_deadlocking(moorline_blocking_bus):
    bus, service = moorline_blocking_bus, moorline.Service("s")

    @service.method
    async def careless():
        bus.publish("e")

    with bus.serve(service), pytest.raises(moorline.RemoteError, match="would deadlock"):
        bus.client("s").call(careless)


def test_closing_wakes_threads_that_are_waiting(moorline_blocking_bus):
    with ThreadPoolExecutor(1) as pool, moorline_blocking_bus.watch() as events:
        reading = pool.submit(list, events)
        moorline_blocking_bus.close()
        assert reading.exception(30) is None or "closed" in str(reading.exception())
    with pytest.raises(moorline.ConfigError, match="closed"):
        moorline_blocking_bus.publish("e")


async def test_forked_children_use_their_own_connections_and_leave_the_parent_alone(processes):
    await processes.worker("shop")
    parent = processes.script("""
        import gc, os, sys, threading, moorline
        from tests.support.processes import note

        def work(count):
            for n in range(count):
                assert client.call("echo", pid=os.getpid(), n=n) == {"pid": os.getpid(), "n": n}
            note("worked", *bus.health().subscriptions, bus.health().counters.reconnects)

        with moorline.blocking.connect() as bus:
            client = bus.client("shop")
            client.call("echo")
            busy = threading.Thread(target=work, args=[200])  # so that fork catches it mid-call
            busy.start()
            for child in range(4):
                if os.fork() == 0:
                    gc.collect()
                    work(1 if child == 0 else 50)
                    sys.exit()  # through the with block and the exit handlers
            assert [os.wait()[1] for _ in range(4)] == [0] * 4
            busy.join()
            work(10)
    """)
    assert await parent.exit_code() == 0
    worked = processes.noted("worked")
    assert (len(worked), len(set(worked))) == (6, 5)
    assert {reconnects for _, reconnects in worked} == {0}
    assert "Traceback" not in parent.output


async def test_a_handler_can_start_a_process_pool(processes):
    script = processes.script("""
        import multiprocessing, moorline

        bus, service = moorline.blocking.connect(), moorline.Service("s")

        def in_child(n):
            return bus.client("s").call("square", n=n)

        @service.method
        def square(n: int) -> int:
            return n * n

        @service.method
        def total() -> int:
            with multiprocessing.get_context("fork").Pool(2) as pool:
                return sum(pool.map(in_child, range(4)))

        with bus, bus.serve(service):
            assert [bus.client("s").call(total) for _ in range(2)] == [14, 14]
            assert bus.health().counters.reconnects == 0
    """)
    assert await script.exit_code() == 0


async def test_ctrl_c_interrupts_a_call_and_leaves_the_bus_usable(processes):
    await processes.worker("shop")
    script = processes.script("""
        import moorline

        client = moorline.blocking.connect().client("shop", timeout=999)
        try:
            client.call("once", n=1, seconds=999)
        except KeyboardInterrupt:
            print(client.call("echo", still="working"))
    """)
    await eventually(lambda: processes.noted("once"))
    script.send_signal(signal.SIGINT)
    assert (await script.exit_code(), script.output) == (0, "{'still': 'working'}\n")


def test_a_task_that_exits_does_not_take_the_bus_with_it(moorline_blocking_bus):
    bus, service = moorline_blocking_bus, moorline.Service("s")

    async def leave():
        raise SystemExit

    @service.method
    async def careless():
        assert bus.health()
        await asyncio.gather(leave())

    with bus.serve(service), pytest.raises(moorline.RemoteError, match="SystemExit"):
        bus.client("s").call(careless)


@green_threads
async def test_buses_under_green_threads_share_a_loop_and_survive_fork(processes, patch):
    process = processes.script(f"""
        {patch}
        monkey_patch()
        import os, moorline
        service = moorline.Service("s")

        @service.method
        def echo(n, context: moorline.Context):
            moorline.blocking.bus_of(context).publish("e")
            return n

        with moorline.blocking.connect() as one, one.serve(service):
            with moorline.blocking.connect() as two:
                assert two.client("s").call("echo", n=1) == 1
            if not (child := os.fork()):
                os._exit(one.client("s").call("echo", n=7))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
            assert one.client("s").call("echo", n=2) == 2
    """)
    assert await process.exit_code() == 0
    assert "Traceback" not in process.output


def test_a_log_handler_that_publishes_cannot_deadlock_the_bus(moorline_blocking_bus):
    bus, service, seen = moorline_blocking_bus, moorline.Service("s"), []

    @service.method
    async def fail():
        raise ValueError

    class Calling(logging.Handler):
        def emit(self, record):  # with its lock held, while the loop logs the method's failure
            seen.append(record.name)
            if record.name == "app":
                with pytest.raises(moorline.RemoteError):
                    bus.client("s").call("fail")

    handler = Calling(logging.WARNING)
    with bus.serve(service):
        logging.root.addHandler(handler)
        try:
            logging.getLogger("app").warning("a line")
            bus.close()
        finally:
            logging.root.removeHandler(handler)
    assert seen == ["app", "moorline"]


async def test_a_worker_made_before_a_fork_serves_and_stops_in_the_child(processes):
    process = processes.script("""
        import os, pytest, moorline
        service, bus = moorline.Service("s"), moorline.blocking.connect()
        service.method(os.getpid, name="pid")
        worker = bus.serve(service)
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        with worker:
            assert bus.client("s").call("pid") == os.getpid()
        with pytest.raises(TimeoutError):
            bus.client("s", timeout=1).call("pid")
    """)
    assert await process.exit_code() == 0


async def test_a_watch_made_before_a_fork_works_in_the_child(processes):
    process = processes.script("""
        import os, moorline
        bus = moorline.blocking.connect(timeout=10)
        events = bus.watch()
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        with events:
            bus.publish("e", 7)
            assert next(events).payload == 7
    """)
    assert await process.exit_code() == 0


async def test_a_debug_log_handler_can_be_the_first_to_use_the_bus(processes):
    process = processes.script("""
        import logging, threading, moorline
        bus, threads = moorline.blocking.connect(heartbeat=1), {}
        opened = threading.Event()

        class Publishing(logging.Handler):
            def emit(self, record):
                threads[threading.current_thread().name] = record.name
                bus.publish("log", record.getMessage())
                if "connection opened" in record.getMessage():
                    opened.set()

        logging.basicConfig(level=logging.DEBUG, handlers=[Publishing()])
        logging.info("first")
        assert opened.wait(30)
        assert "moorline" not in threads, threads
    """)
    assert await process.exit_code() == 0


@pytest.mark.parametrize("how", ["call", "cast", "broadcast", "publish"])
def test_a_deadline_holds_while_the_loop_is_held_up(moorline_blocking_bus, how):
    bus, service = moorline_blocking_bus, moorline.Service("s")
    holding, release = threading.Event(), threading.Event()

    @service.method
    async def hold():
        holding.set()
        release.wait(30)

    send = getattr(bus.client("s", timeout=0.1), how, partial(bus.publish, timeout=0.1))
    with bus.serve(service), ThreadPoolExecutor(1) as pool:
        pool.submit(bus.client("s").cast, hold)
        assert holding.wait(30)
        with pytest.raises(moorline.OutcomeUnknownTimeout, match="held up"):
            send("other")
        release.set()


@green_threads
async def test_ctrl_c_during_the_loops_turn_reaches_the_main_green_thread(processes, patch):
    process = processes.script(f"""
        {patch}
        monkey_patch()
        import signal, pytest, moorline
        service, finished = moorline.Service("s"), []

        @service.method
        async def interrupted():
            signal.raise_signal(signal.SIGINT)
            finished.append(True)

        with moorline.blocking.connect() as bus, bus.serve(service):
            with pytest.raises(KeyboardInterrupt):
                bus.client("s", timeout=10).call(interrupted)
            assert finished
            bus.publish("e")
    """)
    assert await process.exit_code() == 0
    assert "Traceback" not in process.output


def test_work_that_is_interrupted_on_the_loop_does_not_look_like_success(moorline_blocking_bus):
    async def interrupted(_):
        raise KeyboardInterrupt

    with pytest.raises(moorline.OutcomeUnknown):
        moorline_blocking_bus._run(interrupted)


def test_many_threads_can_close_one_bus():
    with ThreadPoolExecutor(6) as pool:
        for _ in range(200):
            bus = moorline.blocking.connect("memory://")
            bus.publish("e")
            assert list(pool.map(moorline.blocking.Bus.close, [bus] * 6)) == [None] * 6


def test_a_plain_with_points_to_the_blocking_api():
    with pytest.raises(TypeError, match=r"blocking\.connect"), moorline.connect("memory://"):
        pass
