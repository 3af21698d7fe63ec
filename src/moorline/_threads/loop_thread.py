"""An event loop in a thread of its own, and a way for other threads to wait on it."""

import asyncio
import contextvars
import logging
import math
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeVar

from moorline._errors import BusClosed, ConfigError, OutcomeUnknown, OutcomeUnknownTimeout
from moorline._threads import logs
from moorline._threads.mailbox import Mailbox

log = logging.getLogger("moorline")

T = TypeVar("T")

_LATE = 1.0  # how long past a deadline the loop is given to report it
_STUCK = 30.0  # how long work with no deadline waits for a loop that does not turn

HELD_UP = (
    "the bus's event loop is stopped or held up: "
    "look for an async handler or a lifespan that blocks"
)


class LoopThread:
    """``loop`` is run in a new thread, unless it is ``borrowed`` from somebody who runs it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, *, borrowed: bool = False) -> None:
        self.loop = loop
        self._submissions: dict[asyncio.Task[None], _Submission] = {}
        self._mailbox = Mailbox(loop)
        self._first_close = threading.Lock()
        self._closed = self._stopped = self._stuck = False
        self._thread: threading.Thread | None = None
        if not borrowed:
            self._logs = logs.LogForwarder(loop)
            self._thread = threading.Thread(target=self._serve, name="moorline", daemon=True)
            self._thread.start()

    @classmethod
    def start(cls, make: Callable[[], asyncio.AbstractEventLoop] | None = None) -> Self:
        return cls(logs.muted(make or asyncio.new_event_loop))

    @property
    def is_current(self) -> bool:
        if self._thread is not None:  # green threads all see one running loop
            return threading.get_ident() == self._thread.ident
        return asyncio._get_running_loop() is self.loop

    def check_thread(self) -> None:
        if self.is_current:
            raise ConfigError(
                "a blocking call from an async handler would deadlock: await context.bus instead"
            )

    def run(self, work: Callable[[], Awaitable[T]], timeout: float | None = math.inf) -> T:
        """Wait for ``work()`` on the loop. An interruption, such as Ctrl-C, cancels it.

        ``timeout`` is the work's own, which it cannot keep while the loop is held up. Work that has
        no limit is given up once the loop is stuck, unless ``timeout`` is None.
        """
        self.check_thread()
        submission = _Submission(work)
        try:
            if not self._ended:
                self._mailbox.post(self._begin, submission)
            if not self._ended:
                self._wait(submission, timeout)
            elif self._thread is not None:
                self._thread.join()  # by then it has run, or never will
        except BaseException:
            self._mailbox.post(submission.cancel)
            raise
        if submission.task is None:
            raise BusClosed
        if submission.error is not None:
            raise submission.error
        if not submission.returned:
            ended = submission.task.done() and not submission.task.cancelled()
            cause = submission.task.exception() if ended else None
            raise OutcomeUnknown("the bus was closed or interrupted meanwhile") from cause
        result: T = submission.result
        return result

    def close(self) -> None:
        """Anybody still waiting gets an error."""
        if self._thread is not None and self._first_close.acquire(blocking=False):
            self._closed = True
            self._mailbox.post(self._stop)
            self._thread.join(_LATE if self._stuck else _STUCK)
            self._logs.close()

    def _wait(self, submission: "_Submission", timeout: float | None) -> None:
        if timeout is not None and timeout <= threading.TIMEOUT_MAX:
            # In two steps, so that the loop still has its turn after a pause of the whole process.
            if any(submission.finished.acquire(timeout=each) for each in (max(0, timeout), _LATE)):
                return
        else:
            stalls: list[float] = []  # since the loop last turned
            while timeout is None or sum(stalls) < _STUCK:
                if submission.finished.acquire(timeout=_LATE) or self.loop.is_closed():
                    return
                stalls.append(_LATE)
                if len(stalls) == 1:
                    self._mailbox.post(stalls.clear)
            self._stuck = True
        raise OutcomeUnknownTimeout(HELD_UP)

    @property
    def _ended(self) -> bool:
        return self._closed or self.loop.is_closed()

    def _stop(self) -> None:
        self._stopped = True
        self.loop.stop()

    def _serve(self) -> None:
        try:
            self._run_loop()
        finally:
            self._closed = self._stopped = True
            self._mailbox.empty()
            while self._submissions:  # that ended in the loop's last turn, or refuse to
                self._submissions.popitem()[1].finished.release()
            self.loop.close()

    def _run_loop(self) -> None:
        while not self._stopped:
            try:
                self.loop.run_forever()
            except (SystemExit, KeyboardInterrupt) as error:
                self._interrupted(error)
        if left := asyncio.all_tasks(self.loop):
            for task in left:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(left, timeout=1))

    def _interrupted(self, error: BaseException) -> None:
        log.warning("a task tried to exit from moorline's thread", exc_info=error)

    def _begin(self, submission: "_Submission") -> None:
        if self._stopped:
            submission.finished.release()
        else:
            submission.task = self.loop.create_task(submission.run(), context=submission.context)
            self._submissions[submission.task] = submission
            submission.task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[None]) -> None:
        self._submissions.pop(task).finished.release()


class _Submission:
    def __init__(self, work: Callable[[], Awaitable[Any]]) -> None:
        self.finished = threading.Lock()
        self.finished.acquire()
        self.context = contextvars.copy_context()
        self.task: asyncio.Task[None] | None = None
        self.returned = False
        self.result: Any = None
        self.error: BaseException | None = None
        self._work = work

    async def run(self) -> None:
        try:
            self.result = await self._work()
            self.returned = True
        except (Exception, SystemExit) as error:
            self.error = error

    def cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()
