import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from moorline import ConfigError, OutcomeUnknown
from moorline._threads.loop_thread import LoopThread
from moorline._threads.mailbox import Mailbox
from moorline.testing import eventually


async def test_callbacks_run_in_order_after_one_wake_up_even_if_one_raises(monkeypatch):
    loop, ran, wakes, errors = asyncio.get_running_loop(), [], [], []
    monkeypatch.setattr(loop, "_write_to_self", lambda: wakes.append(1))
    monkeypatch.setattr(loop, "call_exception_handler", errors.append)
    mailbox = Mailbox(loop)
    for number in range(100):
        mailbox.post(lambda n: ran.append(n + 0 // (n - 50)), number)
    assert len(wakes) == 1
    await eventually(lambda: len(ran) == 99)
    assert ran == [*range(50), *range(51, 100)]
    assert [type(each["exception"]) for each in errors] == [ZeroDivisionError]


def test_closing_a_loop_thread_leaves_no_thread_waiting():
    async def nothing():
        pass

    def call_until_closed(loop_thread, calling):
        try:
            while True:
                loop_thread.run(nothing)
                calling.set()
        except (ConfigError, OutcomeUnknown) as error:
            return str(error)

    with ThreadPoolExecutor(16) as pool:
        for _ in range(50):
            loop_thread, calling = LoopThread(asyncio.new_event_loop()), threading.Event()
            callers = [pool.submit(call_until_closed, loop_thread, calling) for _ in range(16)]
            calling.wait()
            loop_thread.close()
            assert all("closed" in caller.result(30) for caller in callers)


def test_work_that_ends_in_the_last_turn_of_the_loop_is_not_left_waiting():
    loop_thread, results = LoopThread(asyncio.new_event_loop()), []

    async def last():
        loop_thread._stop()
        return "done"

    caller = threading.Thread(target=lambda: results.append(loop_thread.run(last)), daemon=True)
    caller.start()
    caller.join(30)
    loop_thread.close()
    assert results == ["done"]
