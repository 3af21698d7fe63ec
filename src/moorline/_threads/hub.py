"""The one event loop that a whole process can share, under any kind of threads."""

import _thread
import asyncio
import importlib
import os
import selectors
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import Any

from moorline._core import fork
from moorline._threads import logs
from moorline._threads.loop_thread import LoopThread

# By process. A parent's stay, since closing them would harm it.
_loop_threads: dict[int, LoopThread] = {}
_locks: dict[int, threading.Lock] = {}


def is_green() -> bool:
    gevent = sys.modules.get("gevent.monkey")
    return _under_eventlet() or bool(gevent and gevent.is_module_patched("threading"))


def loop_thread() -> LoopThread:
    """One and not several, because green threads share the OS thread that a loop lays claim to."""
    fork.check()
    if (pid := fork.pid) not in _loop_threads:
        with _locks.setdefault(pid, threading.Lock()):
            if pid not in _loop_threads:
                _loop_threads[pid] = _green_loop_thread() if is_green() else LoopThread.start()
    return _loop_threads[pid]


def _under_eventlet() -> bool:
    patcher = sys.modules.get("eventlet.patcher")
    return bool(patcher and patcher.is_monkey_patched("thread"))


def _green_loop_thread() -> LoopThread:
    base: Any
    if _under_eventlet():
        from eventlet import hubs

        if isinstance(loop := getattr(hubs.get_hub(), "loop", None), asyncio.AbstractEventLoop):
            logs.LogForwarder(loop)
            return _SharedLoop(loop, borrowed=True)
        base = importlib.import_module("eventlet.green.selectors").SelectSelector
    else:
        base = _GeventSelector
    owner = os.getpid()

    class Selector(base):  # type: ignore[misc]
        """A green thread survives ``fork()``, and must not go on with the parent's work."""

        def select(self, timeout: float | None = None) -> Any:
            ready = super().select(timeout)
            if os.getpid() != owner:
                threading.Event().wait()
            return ready

    if any(each.loop is asyncio._get_running_loop() for each in _loop_threads.values()):
        asyncio._set_running_loop(None)  # the parent's, after a fork that ran no hooks
    made = _GreenLoopThread.start(lambda: asyncio.SelectorEventLoop(Selector()))
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        with suppress(ValueError):  # not the main thread, which alone gets signals
            signal.signal(signal.SIGINT, made.on_ctrl_c)
    return made


class _GeventSelector(selectors.SelectSelector):
    """gevent's ``select()`` asks the system's first, which is quick but ends at descriptor 1023."""

    def __init__(self) -> None:
        super().__init__()
        self._green = importlib.import_module("gevent.select")

    def _select(self, readers: Any, writers: Any, _: object, timeout: float | None = None) -> Any:
        if max(readers | writers) < 1024:
            return self._green.select(readers, writers, [], timeout)
        return self._green.SelectResult().select(readers, writers, timeout)


class _GreenLoopThread(LoopThread):
    """A signal handler raises in whichever green thread is running, but it means the main one."""

    def on_ctrl_c(self, number: int, frame: FrameType | None) -> None:
        """As the default handler, except that it never leaves the loop's work half done."""
        if not self.is_current:
            raise KeyboardInterrupt
        self._interrupted(KeyboardInterrupt())

    def _interrupted(self, error: BaseException) -> None:
        main = sys.modules["greenlet"].getcurrent()
        while main.parent is not None:
            main = main.parent
        _thread.start_new_thread(main.throw, (error,))


class _SharedLoop(LoopThread):
    """eventlet's asyncio hub, where every green thread sees the loop as running."""

    @property
    def is_current(self) -> bool:
        return False
