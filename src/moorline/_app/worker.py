"""A service being served: its start, and its stop."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from moorline._app import needs
from moorline._broker import delays, supervisor
from moorline._broker.session import Session
from moorline._core.numbers import seconds
from moorline._core.topics import check_name
from moorline._core.waiting import CLOSE_TIMEOUT, OPERATION_TIMEOUT, at_most
from moorline._errors import ConfigError
from moorline._events.format import EventFormat
from moorline._events.partitions import Partitions
from moorline._events.processor import EventProcessor
from moorline._events.subscription import Subscription, subscriptions
from moorline._handling.acknowledger import Acknowledger
from moorline._handling.chain import Chain
from moorline._handling.consumer_group import ConsumerGroup
from moorline._handling.context import Context
from moorline._handling.isolation import Isolation
from moorline._handling.pipeline import Pipeline, WorkerContext
from moorline._handling.presence import Presence
from moorline._handling.quarantine import Quarantine
from moorline._handling.runner import HandlerRunner
from moorline._handling.self_calls import SelfCalls
from moorline._handling.service import Service
from moorline._rpc.format import RpcFormat, joined_queue, routing_key
from moorline._rpc.server import RpcServer
from moorline._transport.interface import Fault, Refused, Topology

if TYPE_CHECKING:
    from moorline._database.engines import Target
    from moorline._schedules.ticker import Ticker
    from moorline.inbox import Inbox

log = logging.getLogger("moorline")

DEFAULT_GRACE = 25.0  # within the 30 s that Kubernetes gives a pod


@dataclass(frozen=True, slots=True)
class _LifespanFailed:
    """A problem in the bus's health, until that service is served again."""

    service: str

    def __call__(self) -> str:
        return f"{self.service}: its lifespan failed"


@dataclass(frozen=True, slots=True)
class Host:
    """What a worker needs of its bus."""

    bus: Any  # only to pass on to the lifespan and the handlers
    register: Callable[["Worker"], Session]
    rpc_format: RpcFormat
    event_format: EventFormat
    isolation: Isolation


class Worker:
    """Made by ``bus.serve()``. Entering returns once every queue is bound and being consumed."""

    def __init__(
        self,
        host: Host,
        service: Service,
        server: str | None,
        grace: float,
        inbox: "Inbox | Target | None",
    ) -> None:
        if not isinstance(service, Service):
            raise ConfigError(f"serve() takes a moorline.Service, not {service!r}")
        if not service.signatures:
            raise ConfigError(
                f"{service.name} has no methods, event handlers or schedules to serve"
            )
        self.service = service
        self._host = host
        self._inbox = inbox
        self._server = None if server is None else check_name("server", server)
        self._grace = grace and seconds("grace", grace)
        self._pipelines: list[Pipeline[Any]] = []
        self._tickers: list[Ticker] = []
        self._task: asyncio.Task[BaseException | None] | None = None
        self._self_calls = SelfCalls(service)
        self._serving = False
        self._asked_to_stop = asyncio.Event()
        self._stuck = asyncio.Event()  # handlers past their time limit hold up a queue

    @property
    def stopped(self) -> bool:
        return self._task is not None and self._task.done()

    @property
    def trouble(self) -> str | None:
        """Why it should be given no work now."""
        if self._serving and not self._asked_to_stop.is_set():
            return None
        return None if self.stopped else f"{self.service.name} is starting or stopping"

    async def __aenter__(self) -> Self:
        if self._task is not None:
            raise ConfigError("this worker has been started already: call serve() again")
        self._session = self._host.register(self)
        self._acknowledger = Acknowledger(self._session, self.service.name)
        self._consumers = ConsumerGroup(self._session, self._acknowledger)
        self._consumers.on_lost = self._drop_lost
        self._runner = HandlerRunner(self.service.name, self._session.counters)
        ready: asyncio.Future[None] = self._session.loop.create_future()
        self._task = asyncio.create_task(self._serve(ready), name=f"moorline {self.service.name}")
        try:
            either: list[asyncio.Future[Any]] = [ready, self._task]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not ready.done():
                await self.stop()
        if not ready.done():
            raise ConfigError(f"{self.service.name} was stopped while it was starting")
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    async def stop(self) -> None:
        """Drain and stop. Cancelling this cuts the grace period short. A second call only waits."""
        if self._task is None:
            return
        first = not self._asked_to_stop.is_set()
        self._asked_to_stop.set()
        if first and not self._serving:
            self._task.cancel()
        await supervisor.join(self._task)
        if first and not self._task.cancelled() and (error := self._task.result()) is not None:
            raise error

    def _on_stopped(self, callback: Callable[[], object]) -> None:
        """For a worker that has started: it can end without being asked to."""
        assert self._task is not None
        self._task.add_done_callback(lambda _: callback())

    async def _serve(self, ready: asyncio.Future[None]) -> BaseException | None:
        """One task from start to end, as a lifespan's context variables and task groups need."""
        checks, failed = self._session.checks, _LifespanFailed(self.service.name)
        try:
            async with AsyncExitStack() as stack:
                if self.service.lifespan is not None:
                    await stack.enter_async_context(self.service.lifespan(self._host.bus))
                worker = await self._assemble(stack)
                stack.push_async_callback(self._drain)
                await self._subscribe(worker, stack)
                await self._consumers.wait_started(self._session.start_timeout)
                for ticker in self._tickers:
                    await ticker.wait_started()
                log.info("serving %s", self.service.name)
                checks[:] = [each for each in checks if each != failed]
                self._serving = True
                ready.set_result(None)
                await self._asked_to_stop.wait()
        except (Exception, SystemExit) as error:
            if self._serving and not self._asked_to_stop.is_set():
                log.exception("%s has stopped, because its lifespan failed", self.service.name)
                checks.append(failed)
            return error
        return None

    async def _assemble(self, stack: AsyncExitStack) -> WorkerContext:
        runner, inbox = self._runner, None
        stack.callback(runner.close)
        chains = {each[0]: Chain(self.service, *each) for each in self.service.signatures.items()}
        takers = [each.transaction for each in chains.values() if each.transaction is not None]
        if takers and self._inbox is None:
            raise ConfigError(
                f"{takers[0].name} takes the inbox's transaction: serve it with an inbox"
            )
        if self._inbox is not None:
            from moorline.inbox._processor import InboxProcessor  # it needs an extra

            inbox = InboxProcessor(self._inbox, self._session, takers)
            await stack.enter_async_context(inbox)
        presence = Presence(self._session, self.service.name)
        stack.push_async_callback(presence.leave)
        isolation, make_context = self._host.isolation, partial(Context, bus=self._host.bus)
        return WorkerContext(
            self._session,
            runner,
            self._acknowledger,
            isolation,
            presence,
            inbox,
            make_context,
            chains,
            self._stuck.set,
            self._self_calls,
        )

    async def _subscribe(self, worker: WorkerContext, stack: AsyncExitStack) -> None:
        service, host, consumers = self.service, self._host, self._consumers
        quarantines = {
            server: Quarantine(
                self._session, service.name, routing_key(service.name, server), self._acknowledger
            )
            for server in dict.fromkeys((None, self._server))
        }
        # Building these checks the handlers, which must pass before anything is declared.
        processors = [
            _processor(each, worker, quarantines[None])
            for each in subscriptions(service, host.event_format)
        ]
        if service.schedules:
            from moorline._schedules.ticker import Ticker  # only for those who use it

            self._tickers += (Ticker(service.name, s, worker) for s in service.schedules.values())
        self._pipelines += *processors, *self._tickers
        if rpc_server := RpcServer(service, worker, host.rpc_format) if service.methods else None:
            self._pipelines.append(rpc_server)
            stack.push_async_callback(rpc_server.stop_asking)
        self._session.checks.append(self._problem)
        stack.callback(self._session.checks.remove, self._problem)
        await self._check_broker(stack)
        await worker.presence.join()
        await self._check_partitions()
        if rpc_server:
            rpc_server.consume(consumers, quarantines)
        for processor in processors:
            processor.consume(consumers)
        for ticker in self._tickers:
            ticker.start()
        for quarantine in quarantines.values():
            if quarantine.deliver_to:
                consumers.add(
                    quarantine.source, quarantine.deliver, 1, service.longest_consumer_timeout
                )

    async def _check_broker(self, stack: AsyncExitStack) -> None:
        """For what would otherwise show only when a retry or a dead letter needs it."""
        session, host = self._session, self._host
        if session.tuning.declare and session.tuning.management is None:
            return
        servers = [] if self._server is None else [self._server]
        wanted = needs.topology_of(self.service, servers, host.rpc_format, host.event_format)
        if not session.tuning.declare:
            optional = delays.PREFIX, joined_queue(self.service.name)
            own = tuple(q for q in wanted.queues if not q.name.startswith(optional))
            async with session.borrow() as connection, at_most(OPERATION_TIMEOUT):
                try:
                    if connection.manages:  # elsewhere, it needs only what it consumes
                        await session.consuming.declare(connection, Topology(queues=own))
                except Fault as fault:  # any other is for its consumers to wait out
                    if isinstance(fault, Refused):
                        raise
        if session.tuning.management is not None:
            from moorline._app.policy_check import PolicyCheck  # it needs an HTTP client

            check = PolicyCheck(session, {q.name for q in wanted.queues if not q.passive})
            task = session.supervisor.start("check of policies", check.run)
            stack.push_async_callback(supervisor.stop, task)

    async def _check_partitions(self) -> None:
        """That none are left with events by a subscription that is no longer ordered."""
        names = [name for name, each in self.service.handlers.items() if not each.ordered]
        if names and self._session.tuning.declare:
            async with self._session.borrow() as connection, at_most(OPERATION_TIMEOUT, Fault):
                for name in names if connection.manages else ():
                    await Partitions(self.service.name, name, 0).replace_others(connection)

    def _problem(self) -> str | None:
        return next(filter(None, (each.trouble for each in self._pipelines)), None)

    def _drop_lost(self) -> None:
        for pipeline in self._pipelines:
            pipeline.drop_lost()

    async def _drain(self) -> None:
        now = self._session.loop.time
        deadline, self._self_calls.is_draining = now() + self._grace, True
        try:
            for pipeline in self._pipelines:
                pipeline.scheduler.pause()
            await self._consumers.cancel()
            for pipeline in self._pipelines:
                pipeline.hand_back_all()
            for ticker in self._tickers:
                await ticker.stop_claiming(deadline - now())
            if self._stuck.is_set():
                await self._wait_handlers_in_time(deadline)
            else:
                await self._wait_handlers(deadline - now())
            for pipeline in self._pipelines:
                pipeline.fail_overdue()
            await self._acknowledger.wait_idle(max(deadline - now(), CLOSE_TIMEOUT))
        finally:
            if unfinished := self._handlers():
                log.warning(
                    "%s stops with %d handlers unfinished; what is unsettled is redelivered",
                    *(self.service.name, len(unfinished)),
                )
                self._runner.aborting = True
                for task in unfinished:
                    task.cancel()
                await self._wait_handlers(CLOSE_TIMEOUT)
            await asyncio.gather(self._consumers.close(), *(p.stop() for p in self._pipelines))

    def _handlers(self) -> list[asyncio.Task[Any]]:
        tasks = (task for each in self._pipelines for task in each.scheduler.running.values())
        return list(dict.fromkeys(tasks))  # the events of a batch share one

    async def _wait_handlers(self, timeout: float) -> None:
        if running := self._handlers():
            await asyncio.wait(running, timeout=max(0, timeout))

    async def _wait_handlers_in_time(self, deadline: float) -> None:
        """Not those past their time limit, which more of them may pass meanwhile."""
        while (left := deadline - self._session.loop.time()) > 0:
            running = (each for p in self._pipelines for each in p.scheduler.running.items())
            if not (in_time := [task for job, task in running if not job.overdue]):
                return
            await asyncio.wait(in_time, timeout=min(left, CLOSE_TIMEOUT))


def _processor(
    subscription: Subscription, worker: WorkerContext, quarantine: Quarantine
) -> EventProcessor:
    """Each kind is imported only by those who use it."""
    first, kind = subscription.handlers[0], EventProcessor
    if first.codec.is_for_tasks:
        from moorline._events.tasks import OrderedTaskProcessor, TaskProcessor

        kind = OrderedTaskProcessor if first.ordered else TaskProcessor
    elif first.ordered:
        from moorline._events.ordered import OrderedProcessor

        kind = OrderedProcessor
    return kind(subscription, worker, quarantine)
