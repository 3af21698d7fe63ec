"""Keeps one connection open: the only reconnect loop.

A round tries each node once. A refusal, such as a wrong password, fails those who wait only if no
connection has ever worked: later it is more likely a broker that is being rebuilt.
"""

import asyncio
import logging
import math
import random
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial

from moorline._broker import declaring, tokens
from moorline._broker.backoff import Backoff
from moorline._broker.liveness import Liveness
from moorline._broker.monitor import Monitor
from moorline._broker.nodes import Nodes
from moorline._broker.supervisor import Supervisor
from moorline._broker.timings import Timings
from moorline._core.health import Counters
from moorline._core.settings import Settings, Unreadable
from moorline._core.url import Host
from moorline._core.waiting import CLOSE_TIMEOUT, Condition, at_most, loop_timeout
from moorline._errors import ConfigError, NotSentTimeout
from moorline._threads.detached import Detached
from moorline._transport import dialler
from moorline._transport.interface import Connection, Fault, Refused, Silence, Topology

log = logging.getLogger("moorline")

_REFUSED_PAUSE = 5.0  # between tries that nobody waits for, by which health recovers
_REPLACING = 2.0  # how long a file may be unreadable before that counts as a mistake


class Connector:
    """``hosts`` is shared with the bus's other connector, so each learns from the other."""

    def __init__(
        self,
        role: str,
        settings: Settings,
        timings: Timings,
        hosts: list[Host],
        supervisor: Supervisor,
        counters: Counters,
    ) -> None:
        self.role = role
        self.connection: Connection | None = None
        self.address: str | None = None
        self.liveness = Liveness(timings)
        self.monitor = Monitor(self.liveness, supervisor)
        self.on_silent: Callable[[str, Silence], None] = lambda *_: None
        self.on_unblocked: Callable[[], None] = lambda: None
        self._settings = settings
        self._hosts = hosts
        self._last_host = hosts[0]
        self._nodes = Nodes(settings, hosts)
        self._detached = Detached()
        self._supervisor = supervisor
        self._counters = counters
        self._now = asyncio.get_running_loop().time
        self._task: asyncio.Task[None] | None = None
        self._changed = Condition()
        self._asked = asyncio.Event()
        self._failures: dict[Host, str] = {}
        self._held_up = 0.0  # seconds for which the loop stood still while dialling
        self._first_unreadable = math.inf
        self._has_worked = False
        self._refused = False
        self._outage_logged = False

    @property
    def wanted(self) -> bool:
        return self._task is not None

    @property
    def server(self) -> tuple[str, int | None]:
        """The host and port that it last reached, or else those that it dials first."""
        return self._last_host.name, self._settings.port_of(self._last_host)

    @property
    def trouble(self) -> str | None:
        """Why nothing can be sent on it now."""
        if self.connection is None:
            failures = (f"{self._nodes.address(n)}: {why}" for n, why in self._failures.items())
            causes = "; ".join(dict.fromkeys(failures))
            return f"not connected to a broker ({causes or 'still dialling'})"
        if self.connection.blocked is not None:
            return f"the broker at {self.address} blocks publishers: {self.connection.blocked}"
        return None

    def start(self) -> None:
        if self._task is None:
            self._task = self._supervisor.start(f"{self.role} connection", self._keep_open)
            self._supervisor.start(f"{self.role} liveness", self._keep_ticking)
        elif self._refused:
            self._refused = False
            self._asked.set()

    async def wait_connected(self, patience: float = math.inf) -> Connection:
        """Wait for a connection that the broker reads. Gives up only at the end of a round."""
        self.start()
        deadline = self._now() - self._held_up + patience
        while (open_ := self.connection) is None or open_.closed.done() or open_.blocked:
            await self._changed.wait()
            if self._refused:
                raise ConfigError(self.trouble)
            if self.connection is None and self._now() - self._held_up >= deadline:
                raise NotSentTimeout(f"{self.trouble}. Check the URL, and that the broker is up")
        return open_

    async def declare(self, connection: Connection, topology: Topology) -> None:
        await declaring.declare(connection, topology, shared=self._settings.tuning.declare)

    def leave(self, address: str, silence: Silence) -> None:
        """The bus's other connection has found a node silent."""
        self.liveness.note_silence()
        if self.connection is not None and self.address == address:
            self.connection.abort(silence)

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(self.liveness.timings.tick)
            self.monitor.tick(self.connection)

    async def _keep_open(self) -> None:
        backoff = Backoff()
        while True:
            found = await self._dial_round()
            started = self._now()
            if found is not None:
                await self._use(*found)
                if any(delay := self._settings.reconnect_delay):
                    await asyncio.sleep(random.uniform(*delay))
            else:
                self._changed.notify()
                if self._refused and await self._wait_asked():
                    continue
                self._log_outage("no %s connection: %s; still trying", self.role, self.trouble)
            await backoff.wait(self._now() - started)

    async def _wait_asked(self) -> bool:
        self._asked.clear()
        async with at_most(_REFUSED_PAUSE):
            await self._asked.wait()
        return self._asked.is_set()

    async def _dial_round(self) -> tuple[Host, Connection] | None:
        timeout, refused = self._settings.tuning.connect_timeout, False
        if self.liveness.is_recovering and not self._failures.keys() >= set(self._hosts):
            # The next node may be the one that has hung.
            timeout = min(timeout, self.liveness.timings.new_channel)
        async with aclosing(self._nodes.round(self._note_failure)) as nodes:
            async for node in nodes:
                try:
                    return node, await self._dial(node, timeout)
                except Unreadable as error:
                    self._first_unreadable = min(self._first_unreadable, self._now())
                    refused = refused or self._now() > self._first_unreadable + _REPLACING
                    self._note_failure(node, str(error))
                except (Fault, ConfigError) as error:
                    refused = refused or isinstance(error, Refused | ConfigError)
                    self._note_failure(node, str(error))
                except Exception as error:  # the round must still end, for those who wait
                    log.exception("dialling %s crashed", self._nodes.address(node))
                    self._note_failure(node, f"dialling crashed with {type(error).__name__}")
        rotating = self._settings.password_file and self._settings.password_file.changed
        self._refused = refused and not self._has_worked and not rotating
        return None

    async def _dial(self, node: Host, timeout: float) -> Connection:
        endpoint = None
        try:
            async with loop_timeout(timeout, self._note_held_up):
                endpoint = await self._settings.endpoint(node, self.role, self._detached.call)
                connection = await dialler(self._settings.url.scheme)(endpoint)
        except TimeoutError:
            what = "answer" if endpoint else "credentials from the callback or the files"
            raise Fault(f"no {what} within {timeout:g} s") from None
        if endpoint.login is not None and self._settings.rotates_password:
            fetch = partial(self._settings.login, node, self._detached.call)
            renew = partial(tokens.keep_renewed, connection, endpoint.login[1], fetch, timeout)
            self._supervisor.start("renewal of a token", renew)
        return connection

    async def _use(self, host: Host, connection: Connection) -> None:
        self.connection, self.address = connection, self._nodes.address(host)
        self._last_host = host
        connection.on_unblocked = self._unblocked
        self.liveness.connected(again=self._has_worked)
        self._counters.reconnects += self._has_worked
        verb = "restored" if self._outage_logged else "opened"
        level = logging.WARNING if self._outage_logged else logging.INFO
        log.log(level, "%s connection %s, to %s", self.role, verb, self.address)
        self._has_worked, self._refused, self._outage_logged = True, False, False
        self._failures.clear()
        self._changed.notify()
        fault = None
        try:
            fault = await asyncio.shield(connection.closed)
            self._note_failure(host, str(fault))
            if isinstance(fault, Silence):
                self.on_silent(self.address, fault)
            self._log_outage("%s connection lost, to %s: %s", self.role, self.address, fault)
        finally:
            self.connection = self.address = None
            self.liveness.lost(silently=isinstance(fault, Silence))
            with suppress(TimeoutError):
                async with loop_timeout(CLOSE_TIMEOUT):
                    await connection.close()

    def _note_failure(self, host: Host, why: str) -> None:
        self._failures = {node: old for node, old in self._failures.items() if node in self._hosts}
        self._failures[host] = why
        self._nodes.demote(host)

    def _note_held_up(self, seconds: float) -> None:
        self._held_up += seconds

    def _log_outage(self, text: str, *arguments: object) -> None:
        if not self._outage_logged:
            self._outage_logged = True
            log.warning(text, *arguments)

    def _unblocked(self) -> None:
        self._changed.notify()
        self.on_unblocked()
