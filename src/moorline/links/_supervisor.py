"""One link in one runner, from its start to its clean-up."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from moorline._broker.backoff import Backoff
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.session import Session
from moorline._core.waiting import CLOSE_TIMEOUT, OPERATION_TIMEOUT, at_most
from moorline._errors import ConfigError, MoorlineError
from moorline._transport.interface import Connection, Delivery, Fault, Feature, Refused, Topology
from moorline.links._config import Link
from moorline.links._exchange import ExchangeLeader
from moorline.links._forwarder import complain
from moorline.links._leader import REFUSED_PAUSE, LinkLeader
from moorline.links._queue import QueueLeader
from moorline.links._removal import ANOTHER_RUNNER, delete
from moorline.links._upstream import Queues

log = logging.getLogger("moorline")

TICK = 1.0


class LinkSupervisor:
    """``run`` returns once the link is stopped. If it crashes, it can be run again."""

    def __init__(self, link: Link, grace: float) -> None:
        self.link = link
        self._refusal: ConfigError | None = None
        self.left_behind: str | None = None
        self._grace = grace
        self.queues = Queues(link)
        self._stop = asyncio.Event()
        self._clean = False
        self.leader: LinkLeader | None = None
        self._waiting = "starting"
        self._up: Session | None = None

    @property
    def refusal(self) -> ConfigError | None:
        return self._refusal or (self.leader.refusal if self.leader else None)

    @property
    def state(self) -> str:
        if self._refusal is not None:
            return "refused"
        if self.leader is not None:
            return self.leader.state
        if self._up is not None and self._up.consuming.trouble:
            return "upstream-down"
        # No runner can be chosen while ticks do not get through, so none may be at work.
        return "flow-stopped" if self._up is not None and self._up.blocked else self._waiting

    @property
    def upstream(self) -> Connection | None:
        return self._up.consuming.connection if self._up else None

    def stop(self, clean: bool) -> None:
        self._clean = clean
        self._stop.set()

    async def run(self) -> None:
        while True:
            try:
                await self._attempt()
            except (ConfigError, Refused) as error:
                if str(error) != str(self._refusal):
                    log.error("link %r cannot run: upstream: %s", self.link.name, error)
                self._refusal = ConfigError(str(error))
            if self._stop.is_set():
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), REFUSED_PAUSE)

    async def _attempt(self) -> None:
        """The order of stopping: take no more, settle, give up the lead, clean up, disconnect."""
        up, down = (
            Session(self.link.settings("upstream")),
            Session(self.link.settings("downstream")),
        )
        self._up, self._chosen, self._lost = up, asyncio.Event(), asyncio.Event()
        try:
            lead = None
            if not self._stop.is_set():
                needs = {Feature.MANAGEMENT: "A link keeps its buffer and its record upstream"}
                topology = Topology(queues=(self.queues.lead,), needs=needs)
                source = QueueSpec(self.queues.lead.name, topology, probe=True)
                lead = up.consume(source, self._on_tick, 10)
                lead.on_lost = self._on_lost
                down.publishing.start()
                await self._lead_when_chosen(up, down, lead.wait_started)
                await lead.close()
            if self._clean:
                await self._clean_up(up)
        finally:
            await asyncio.gather(up.close(), down.close())

    async def _lead_when_chosen(
        self, up: Session, down: Session, started: Callable[[], Awaitable[None]]
    ) -> None:
        async def be_chosen() -> None:
            await started()
            while not self._chosen.is_set():
                waiting = "standby"
                try:
                    await self.queues.tick(up, TICK)
                except ConfigError:
                    raise
                except MoorlineError:
                    waiting = "upstream-down" if up.publishing.trouble else "retrying"
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._chosen.wait(), TICK)
                if not self._chosen.is_set():
                    self._refusal = None
                    self._waiting = waiting
            self._lost.clear()
            connection = await up.consuming.wait_connected()
            async with asyncio.timeout(OPERATION_TIMEOUT):
                record = await self.queues.read_record(up, connection)
            kind = ExchangeLeader if self.link.exchange else QueueLeader
            self.leader = kind(self.link, up, down, self.queues, record)

        backoff = Backoff()
        while not self._stop.is_set():
            try:
                await self._until(self._stop, be_chosen)
                if self.leader is not None:
                    await self._work(self.leader, up)
            except (Fault, TimeoutError) as error:
                if isinstance(error, Refused):
                    raise
                await self._until(self._stop, backoff.wait)
            finally:
                self.leader = None

    async def _work(self, leader: LinkLeader, up: Session) -> None:
        async def report() -> None:
            logged = None
            while not self._lost.is_set():
                if (state := leader.state) == "running":
                    self._refusal = None
                if state != logged:
                    log.info("link %r is %s", self.link.name, logged := state)
                with suppress(MoorlineError):
                    await leader.write_record(TICK)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._lost.wait(), TICK if leader.ready else TICK / 10)

        async def identify_ends() -> None:
            await leader.identify_ends()
            await asyncio.Event().wait()

        try:
            await self._until(
                self._stop, leader.feed, identify_ends, report, not_during=leader.busy
            )
        except (ConfigError, Refused) as error:
            complain(leader.record, error)
            raise
        finally:
            await leader.end(self._grace / 2)

    async def _until(
        self,
        event: asyncio.Event,
        *works: Callable[[], Awaitable[None]],
        not_during: asyncio.Lock | None = None,
    ) -> None:
        """Run them until the event is set or one of them ends, and raise what that one raised."""
        tasks = [asyncio.ensure_future(work()) for work in (event.wait, *works)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            async with at_most(CLOSE_TIMEOUT), not_during or asyncio.Lock():
                pass
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for task in done:
            task.result()

    async def _clean_up(self, up: Session) -> None:
        try:
            async with asyncio.timeout(self._grace / 2):
                connection = await up.consuming.wait_connected(0)
                self.left_behind = await delete(up, connection, self.queues, force=False)
        except (MoorlineError, Fault, TimeoutError) as error:
            why = up.consuming.trouble or str(error) or up.blocked or "the upstream does not answer"
            self.left_behind = f"its queues, moorline.link.{self.link.name} and the rest: {why}"
        if self.left_behind is not None:
            level = logging.INFO if self.left_behind == ANOTHER_RUNNER else logging.WARNING
            log.log(level, "link %r left behind %s", self.link.name, self.left_behind)

    def _on_tick(self, delivery: Delivery) -> None:
        delivery.receiver.ack(delivery.tag)
        self._chosen.set()

    def _on_lost(self) -> None:
        self._chosen.clear()
        self._lost.set()
        self._waiting = "upstream-down"
