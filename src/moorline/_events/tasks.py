"""A subscription to Celery's tasks: their arguments, countdowns, expiry and results."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from moorline import _json
from moorline._broker.outgoing import Destination, OnStop, Outgoing
from moorline._codecs import celery
from moorline._errors import InvalidResult, MoorlineError, NotSent
from moorline._events.ordered import OrderedProcessor
from moorline._events.processor import EventJob, EventProcessor
from moorline._handling.pipeline import Outcome
from moorline._handling.scheduler import Job
from moorline._handling.service import EventHandler
from moorline._transport.interface import Message

log = logging.getLogger("moorline")

_RESULTS = Destination("results of tasks", limited=False, on_stop=OnStop.GIVE_UP, vital=False)


class TaskProcessor(EventProcessor):
    def _binder(self, handler: EventHandler) -> Callable[[EventJob], Any]:
        signature = handler.signature
        signature.check()
        _ = signature.result_projector

        def bind(job: EventJob) -> Any:
            task: celery.Task = job.event.payload
            job.arguments = signature.bind(signature.by_name(tuple(task.args), task.kwargs))
            return job.arguments

        return bind

    def _submit(self, job: EventJob) -> None:
        task: celery.Task = job.event.payload
        if task.eta is not None and (wait := task.eta - self._session.clock.time()) > 0:
            if task.expires is not None and task.expires <= task.eta:
                self._expire(job)
            else:
                self._delayer.postpone(job, wait, partial(self._dead_letter, job))
        else:
            super()._submit(job)

    def _begin(self, job: EventJob) -> bool:
        task: celery.Task = job.event.payload
        if (
            task.expires is not None
            and task.expires <= self._session.clock.time()
            and job.delivery.live
        ):
            self._expire(job)
            return False
        return super()._begin(job)

    def _expire(self, job: EventJob) -> None:
        log.info("not running %s, which has expired", str(job))
        self._session.counters.expired += 1
        task = job.delivery.message
        self._answer(task, celery.revocation(task), lambda: self._acknowledger.ack(job.delivery))

    def _conclude(self, job: EventJob, result: object, error: BaseException | None) -> bytes | None:
        """The result is what an inbox keeps, to answer a copy of the task with."""
        task, project = job.delivery.message, job.handler.result_projector
        if error is not None or not celery.reply_to(task):
            return super()._conclude(job, result, error)
        try:
            body = celery.success(task, result if project is None else project(result))
            return _json.check_size(body, self._session.tuning.max_message_size)
        except NotSent as unfit:  # the task has run, and must not be retried for that
            log.error("the result of %s cannot be sent: %s", str(job), unfit)
            return celery.failure(task, InvalidResult(InvalidResult.__name__, str(unfit)))

    def _settle(self, job: EventJob, outcome: Outcome) -> None:
        settle = partial(super()._settle, job, outcome)
        if isinstance(outcome, bytes) and outcome:
            self._answer(job.delivery.message, outcome, settle)
        else:
            settle()

    def _malformed(self, job: Job, error: _json.Malformed) -> None:
        """A chain's client waits for its last task."""
        for task in error.followers if isinstance(error, celery.Unsupported) else ():
            self._answer(task, celery.refusal(task, str(error)), lambda: None)
        super()._malformed(job, error)

    def _dead_letter(self, job: Job, reason: str, traceback: str = "") -> None:
        task, error = job.delivery.message, job.error if isinstance(job, EventJob) else None
        body = celery.refusal(task, reason) if error is None else celery.failure(task, error)
        self._answer(task, body, partial(super()._dead_letter, job, reason, traceback))

    def _answer(self, task: Message, body: bytes, then: Callable[[], None]) -> None:
        """The task stays unacknowledged until the broker has its result, or will not take that."""
        session = self._session
        if not (queue := celery.reply_to(task)) or session.closed:
            then()
            return

        def done(error: MoorlineError | None) -> None:
            if error is not None:
                session.counters.abandoned_replies += 1
                log.error("gave up on the result of task %.300r: %s", task.header("id"), error)
            then()
            self._acknowledger.end()

        self._acknowledger.begin()
        deadline = session.loop.time() + session.tuning.reply_retry
        # A client with another result backend names a queue too, which does not exist.
        result = Outgoing(celery.result_message(task, queue, body), deadline, done, mandatory=False)
        session.publisher(_RESULTS).submit(result)


class OrderedTaskProcessor(TaskProcessor, OrderedProcessor):
    pass
