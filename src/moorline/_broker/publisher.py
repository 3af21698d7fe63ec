"""Confirmed, pipelined publishing to one destination, through any number of reconnects.

A message is *waiting* (to be written), *unconfirmed* (written) or *retrying* (returned or rejected,
and soon to wait again). When the channel ends, the unconfirmed go back to the front of the waiting,
marked as re-sent so that a worker can tell. The destination's topology is declared once for each
connection, and again only when the broker shows it to be missing.

On RabbitMQ 3.10, a channel that first meets a queue while its leader is dead has its messages
rejected until that node returns. So a rejection also moves the publisher to a new channel. So does
silence, unless the broker is holding the sender back on purpose.

A message that may be joined waits for the end of the loop's turn, when the transport would write it
anyway. It is joined only at its first writing, and is then settled like any other.

Other brokers stop the flow to each queue by itself, so there the waiting pass through ``Routes``.
"""

import asyncio
import math
import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

from moorline._broker import joining
from moorline._broker import outgoing as decide
from moorline._broker.backoff import Backoff, delay
from moorline._broker.connector import Connector
from moorline._broker.deadlines import Deadlines
from moorline._broker.event_hold import GRACE, EventHold
from moorline._broker.liveness import WINDOW, Operation
from moorline._broker.outgoing import Destination, OnStop, Outgoing
from moorline._broker.routes import Routes
from moorline._broker.watcher_copies import WatcherCopies
from moorline._core import header
from moorline._core.health import Counters
from moorline._core.waiting import Condition, at_most
from moorline._errors import ConfigError, MoorlineError, NotSent
from moorline._transport.interface import (
    Connection,
    Fault,
    Message,
    NotFound,
    Outcome,
    Oversized,
    Refused,
    Sender,
    Verdict,
)

WINDOW_BYTES = 32 * 1024 * 1024
MAX_PENDING = 100_000
MAX_PENDING_BYTES = 256 * 1024 * 1024

_LOOK_AHEAD = 2 * joining.MOST_PARTS  # for those that can be joined with the first
_DRAIN_TIME = 1.0  # how long writing pauses for confirms, before a change of channel is put off
_MAX_TRIALS = 5  # which outlast an election
_REJECTION_MEMORY = 10.0  # after so long without one, the next changes the channel at once

_ACCEPTED = Outcome.ACCEPTED  # a member of an enum is slow to look up


class Publisher:
    def __init__(
        self,
        destination: Destination,
        connector: Connector,
        counters: Counters,
        hold: EventHold | None = None,
        copies: WatcherCopies | None = None,
    ) -> None:
        self.destination = destination
        self._hold = hold
        self._copies = copies
        self._liveness = connector.liveness
        self._confirms, self._setup = Operation(destination.stream, waiting=False), Operation()
        connector.monitor.operations[self._confirms] = self._give_up_channel
        self._connector = connector
        self._counters = counters
        self._loop = asyncio.get_running_loop()
        self._pending: Deadlines[Outgoing] = Deadlines(self._expire)
        self._pending_bytes = 0
        self._waiting: OrderedDict[Outgoing, None] = OrderedDict()
        self._unconfirmed: dict[Outgoing, int] = {}  # with the size of the message that it went in
        self._unconfirmed_bytes = 0
        self._retrying: dict[Outgoing, asyncio.TimerHandle] = {}
        self._joined_bytes = joining.MOST_BYTES  # less, once the broker has refused so many
        self._turn_ends = False  # a pump is due then
        self._one_by_one = 0  # so many go one at a time, to find which the broker refuses
        self._sender: Sender | None = None
        self._routes: Routes | None = None  # of that sender
        self._stale = False  # the sender is to be changed, once all is confirmed
        self._untried = False  # the sender has had no answer yet, and a trial may get one
        self._refused = False  # the last sender ended in a refusal
        self._changes = 0
        self._next_change = 0.0
        self._declared_on: Connection | None = None
        self._trouble: str | None = None
        self._held_back: str | None = None
        self._wake: asyncio.Future[None] = self._loop.create_future()
        self._emptied = Condition()

    def __len__(self) -> int:
        return len(self._pending)

    @property
    def held_back(self) -> str | None:
        """Why the flow is stopped on purpose."""
        shown = self.destination.vital or self._routes is None
        return (self._hold and self._hold.reason) or (self._held_back if shown else None)

    def submit(self, outgoing: Outgoing) -> None:
        """``outgoing.done`` is called once, by its deadline, unless it is withdrawn."""
        size, pending = len(outgoing.message.body), len(self._pending.items)
        weight = 2 if self._routes and self._routes.stop_of(outgoing) else 1  # half is for the rest
        over = (
            pending * weight >= MAX_PENDING
            or (self._pending_bytes + size) * weight > MAX_PENDING_BYTES
        )
        if over and pending and self.destination.limited:
            error = NotSent(f"{pending} messages are waiting already: {self._why()}")
            outgoing.done(decide.as_outcome_unknown(error) if outgoing.maybe_sent else error)
            return
        if self._copies is not None and outgoing.mandatory:
            outgoing.message.headers = (outgoing.message.headers or {}) | header.IS_MANDATORY
        self._pending.set(outgoing, outgoing.deadline)
        self._pending_bytes += size
        self._waiting[outgoing] = None
        if (join := outgoing.join) is None or size > joining.LARGEST_PART:
            self.pump()
        elif len(self._waiting) >= join.size and join.until > self._loop.time():
            self._pump_to_socket()  # so that others can work on these while we make the next
        elif not self._turn_ends:
            self._turn_ends = True
            self._loop.call_soon(self._end_turn)

    def withdraw(self, outgoing: Outgoing) -> bool:
        """Write it no more. If written, it keeps its place in the window until it is confirmed."""
        if self._pending.items.pop(outgoing, None) is None:
            return False
        self._pending_bytes -= len(outgoing.message.body)
        self._waiting.pop(outgoing, None)
        if self._routes is not None:
            self._routes.withdraw(outgoing)
        if self._retrying and (timer := self._retrying.pop(outgoing, None)):
            timer.cancel()
        if not self._pending.items:
            self._emptied.notify()
        return True

    def is_unwritten(self, outgoing: Outgoing) -> bool:
        waits = outgoing in self._waiting or outgoing in self._retrying
        routed = self._routes is not None and self._routes.is_waiting(outgoing)
        return (waits or routed) and not outgoing.maybe_sent

    def overdue(self, outgoing: Outgoing) -> MoorlineError:
        """The error for a message whose time is up now."""
        written = outgoing.maybe_sent or outgoing in self._unconfirmed
        return decide.timed_out(outgoing.message, written, self._why())

    def pump(self) -> None:
        sender, connection = self._sender, self._connector.connection
        if sender is None or connection is None:
            self._wake_up()
            return
        while self._routes is not None and self._waiting:
            outgoing, _ = self._waiting.popitem(last=False)
            if not self._gives_up(self._routes, outgoing):
                self._routes.add(outgoing)
        while self._waiting and connection.blocked is None and not self._stale:
            if self._unconfirmed and (
                self._one_by_one
                or len(self._unconfirmed) >= self._confirms.window
                or self._unconfirmed_bytes >= WINDOW_BYTES
            ):
                return
            if self.destination.trial and not self._is_tried(sender, self.destination.trial):
                return
            outgoing, _ = self._waiting.popitem(last=False)
            if outgoing.join and len(parts := self._take_company(outgoing, outgoing.join)) > 1:
                if not self._write_joined(sender, outgoing.join.queue, parts):
                    return
            elif not self._write(sender, outgoing):
                self._waiting[outgoing] = None
                self._waiting.move_to_end(outgoing, last=False)
                return

    def sample(self) -> None:
        """Before each tick. A message that is past its deadline still shows a node's silence."""
        confirms, sender, routes = self._confirms, self._sender, self._routes
        if not (self._unconfirmed or self._waiting or (routes and routes.is_busy)):
            sender = None
        if routes is None:
            self._held_back = sender.holding_back if sender and not confirms.answered else None
        else:
            routes.tick(self._liveness.timings.tick, self._liveness.timings.flow_stop)
            self._held_back = routes.stop
            for outgoing in routes.stopped() if self.destination.on_stop is OnStop.GIVE_UP else ():
                self._gives_up(routes, outgoing)
        if sender is not None:
            self.pump()
        confirms.waiting = sender is not None and not sender.holding_back
        confirms.unconfirmed, confirms.size = len(self._unconfirmed), self._unconfirmed_bytes

    async def wait_empty(self) -> None:
        await self._emptied.wait_for(lambda: not self._pending)

    def close(self) -> None:
        """Fail whatever is left."""
        self._sender = self._routes = None
        self._connector.monitor.operations.pop(self._confirms, None)
        for outgoing in self._pending:
            outgoing.maybe_sent = outgoing.maybe_sent or outgoing in self._unconfirmed
            self._finish(outgoing, NotSent("the bus was closed"))
        self._pending.close()

    async def run(self) -> None:
        backoff = Backoff()
        while True:
            if not self._waiting:
                await self._next_wake()
            lasted = 0.0
            try:
                connection = await self._connector.wait_connected()
                if self._hold is not None:  # one begins only with a new connection
                    await self._hold.wait_released(connection)
                await self._declare(connection)
                sender = await self._open(connection)
                started = self._loop.time()
                fault = await self._use(connection, sender)
                lasted = self._loop.time() - started
                if fault is None or isinstance(fault, Refused):
                    continue  # a refusal is one message's fault, and the others need not wait
            except (ConfigError, Refused) as error:
                for outgoing in list(self._waiting):
                    self._finish(outgoing, ConfigError(str(error)))
                continue
            except (Fault, TimeoutError) as error:
                self._trouble = str(error) or "the broker does not answer"
            await backoff.wait(lasted)

    async def _declare(self, connection: Connection) -> None:
        topology, declared_on = self.destination.topology, self._declared_on
        # Declaring a queue can hang on a damaged cluster, and a return will show if it is needed.
        resumes = declared_on and topology and topology.queues and connection.manages
        if topology is not None and declared_on is not connection and not resumes:
            async with self._connector.monitor.attempt(self._setup):
                await self._connector.declare(connection, topology)
            if self._hold is not None:
                self._hold.exchange = self.destination.exchange
        self._declared_on = connection

    async def _open(self, connection: Connection) -> Sender:
        try:
            async with self._connector.monitor.attempt(self._setup):
                return await connection.sender()
        except TimeoutError:
            if self._confirms.tries + self._setup.tries > 1:
                connection.abort(Fault("a channel that has hung holds it up"))
            raise

    async def _use(self, connection: Connection, sender: Sender) -> Fault | None:
        """Write until the sender fails, or has gone stale."""
        self._sender, self._trouble = sender, None
        self._untried = not self._refused and self._confirms.tries < _MAX_TRIALS
        self._liveness.opened(self._confirms)
        if not connection.manages:
            self._routes = Routes(partial(self._write_in_turn, sender), self.destination.ordered)
        sender.on_room = self._routes.resume if self._routes else self.pump
        sender.closed.add_done_callback(lambda _: self._wake_up())
        try:
            while not sender.closed.done():
                if self._stale and await self._drain():
                    return None
                await self._declare(connection)
                self.pump()
                await self._next_wake()
            return sender.closed.result()
        finally:
            self._sender, self._stale = None, False
            if (routes := self._routes) is not None:
                self._routes = None
                self._wait_first(routes.waiting)
            sender.abandon()
            self._take_back(sender.closed.result() if sender.closed.done() else Fault())

    async def _drain(self) -> bool:
        """Whether to change the sender now: all is confirmed, or is likely never to be."""
        if self._unconfirmed:
            async with at_most(_DRAIN_TIME):
                while self._unconfirmed and self._sender and not self._sender.closed.done():
                    await self._next_wake()
            self._wake_up()
        self._stale = False
        return not self._unconfirmed or self._liveness.is_recovering

    def _is_tried(self, sender: Sender, trial: Callable[[Message], Message]) -> bool:
        """A channel that first meets a queue during its election hangs, with what it was given."""
        if self._liveness.is_recovering and self._untried:
            if not self._unconfirmed:  # it is not pending, so it ends with the channel
                message = trial(next(iter(self._waiting)).message)
                self._write(sender, Outgoing(message, math.inf, lambda _: None, mandatory=False))
            if self._unconfirmed or sender.closed.done():
                return False
        return bool(self._unconfirmed) or sender.ping_if_quiet()

    def _give_up_channel(self) -> None:
        if self._sender is not None:
            self._sender.abandon()

    def _go_stale(self, now: float) -> None:
        if now >= self._next_change:
            self._changes = 0 if now > self._next_change + _REJECTION_MEMORY else self._changes + 1
            self._next_change = now + delay(self._changes, 0)
            self._stale = True

    def _gives_up(self, routes: Routes, outgoing: Outgoing) -> bool:
        if self.destination.on_stop is OnStop.GIVE_UP and (why := routes.stop_of(outgoing)):
            written = outgoing in self._unconfirmed
            self._finish(outgoing, decide.stopped(outgoing.message, written, why))
            return True
        return False

    def _write_in_turn(self, sender: Sender, outgoing: Outgoing) -> bool:
        return not (self._one_by_one and self._unconfirmed) and self._write(sender, outgoing)

    def _end_turn(self) -> None:
        self._turn_ends = False
        if self._waiting:
            self._pump_to_socket()

    def _pump_to_socket(self) -> None:
        self.pump()
        if self._sender is not None:
            self._sender.flush()

    def _take_company(self, first: Outgoing, join: joining.Join) -> list[Outgoing]:
        now = self._loop.time()
        most = min(join.size, joining.MOST_PARTS, self._confirms.window - len(self._unconfirmed))
        limits = join.queue, most, self._joined_bytes, now
        if self._one_by_one or not decide.company([first], *limits):
            return []
        parts = decide.company([first, *islice(self._waiting, _LOOK_AHEAD)], *limits)
        for each in parts[1:]:
            del self._waiting[each]
        return parts

    def _write_joined(self, sender: Sender, queue: str, parts: list[Outgoing]) -> bool:
        """As ``_write``, but those that it does not write are waiting again."""
        now, messages = self._loop.time(), [each.message for each in parts]
        for each in parts if parts[0].perishable else ():
            each.set_expiration(now)
        try:
            joined = joining.join(queue, messages)
            if sender.send(joined, True, partial(self._settle, parts)):
                self._unconfirmed |= dict.fromkeys(parts, len(joined.body))
                self._unconfirmed_bytes += sum([len(each.body) for each in messages])
                return True
        except Refused:  # each will have its own answer
            for each in parts:
                each.join = None
        except Fault:
            pass
        self._wait_first(parts)
        return parts[0].join is None

    def _write(self, sender: Sender, outgoing: Outgoing) -> bool:
        """False if the sender has ended, or has no room."""
        message, outgoing.join = outgoing.message, None
        if outgoing.perishable:
            outgoing.set_expiration(self._loop.time())
        if outgoing.maybe_sent:
            message.headers = {**(message.headers or {}), header.RESENT: True}
        try:
            if not sender.send(message, outgoing.mandatory, partial(self._settle, (outgoing,))):
                return False
        except Refused as fault:
            self._finish(outgoing, decide.refused(fault, message))
        except Fault:
            return False
        else:
            if outgoing.maybe_sent:
                self._counters.resent += 1
            self._unconfirmed[outgoing] = len(message.body)
            self._unconfirmed_bytes += len(message.body)
            if self._routes is not None:
                self._routes.written(outgoing)
        return True

    def _settle(self, parts: Sequence[Outgoing], outcome: Verdict) -> None:
        """Of one message on the wire."""
        self._confirms.answered, self._confirms.window, self._untried = True, WINDOW, False
        if in_turn := self._one_by_one:
            self._one_by_one -= 1
        for outgoing in parts:
            del self._unconfirmed[outgoing]
            self._unconfirmed_bytes -= len(outgoing.message.body)
            if self._routes is not None:
                self._routes.settled(outgoing)
            if outcome is _ACCEPTED:
                self._counters.confirmed += 1
                if self._copies is not None and outgoing.mandatory:
                    self._copies.add(outgoing.message)
                if self.withdraw(outgoing):
                    outgoing.done(None)
            elif isinstance(outcome, Refused):
                self._finish(outgoing, decide.refused(outcome, outgoing.message))
            else:
                self._not_accepted(outgoing, outcome)
        if self._stale:
            self._wake_up()
        if self._routes is not None:
            self._routes.resume(None if in_turn else parts[0])
        if self._waiting:
            self.pump()

    def _not_accepted(self, outgoing: Outgoing, outcome: Outcome) -> None:
        now, error = self._loop.time(), decide.not_accepted(outcome, outgoing.message)
        rejected, connection = outcome is Outcome.REJECTED, self._connector.connection
        if outcome is Outcome.UNKNOWN or (rejected and self.destination.partial_rejections):
            outgoing.maybe_sent = True
        if rejected and connection is not None and connection.manages:
            self._go_stale(now)
        if outgoing not in self._pending:
            return
        if not outgoing.refusals:
            outgoing.first_refused = now
        pause = delay(outgoing.refusals, random.random())
        outgoing.refusals += 1
        hopeless = now + pause >= outgoing.deadline or (outgoing.maybe_sent and not outgoing.resend)
        if hopeless or not decide.worth_retrying(
            outcome,
            self.destination,
            waited=now + pause - outgoing.first_refused,
            settling=self._liveness.is_settling or (rejected and self._liveness.is_recovering),
            maybe_sent=outgoing.maybe_sent,
        ):
            self._finish(outgoing, error)
            return
        if (
            outcome is Outcome.UNROUTABLE
            and self.destination.topology
            and self.destination.topology.queues
        ):
            self._declared_on = None
            self._wake_up()
        self._retrying[outgoing] = self._loop.call_later(pause, self._retry, outgoing)

    def _retry(self, outgoing: Outgoing) -> None:
        del self._retrying[outgoing]
        self._waiting[outgoing] = None
        self.pump()

    def _take_back(self, fault: Fault) -> None:
        in_flight, culprit = list(self._unconfirmed), self._culprit(fault)
        self._unconfirmed, self._unconfirmed_bytes = {}, 0
        self._refused = isinstance(fault, Refused)
        if isinstance(fault, NotFound):
            self._declared_on = None
        if isinstance(fault, NotFound | Refused):
            self._confirms.end_silence()
        for outgoing in in_flight:
            if outgoing is culprit:
                if isinstance(fault, Oversized) and fault.limit and outgoing.join:
                    self._joined_bytes = min(self._joined_bytes, fault.limit) // 2
                elif isinstance(fault, Refused):
                    self._finish(outgoing, decide.refused(fault, outgoing.message))
                break  # the broker ignored what came after it
            outgoing.maybe_sent = True
            if outgoing.resend:
                continue
            if isinstance(fault, Refused) and not isinstance(fault, Oversized):
                self._finish(outgoing, decide.refused(fault, outgoing.message))
            else:  # another message's size is no fault of this one's
                self._finish(outgoing, decide.unconfirmed(outgoing.message))
        self._one_by_one = len(in_flight) if isinstance(fault, Refused) and not culprit else 0
        self._wait_first(in_flight)

    def _wait_first(self, messages: list[Outgoing]) -> None:
        for outgoing in reversed(messages):
            if outgoing in self._pending:
                self._pending.set(outgoing, outgoing.deadline)  # if it was outlasting a stop
                self._waiting[outgoing] = None
                self._waiting.move_to_end(outgoing, last=False)

    def _culprit(self, fault: Fault) -> Outgoing | None:
        """The message that the broker closed the channel over, where that is certain."""
        in_flight = list(self._unconfirmed)
        if isinstance(fault, Oversized) and fault.limit is not None:
            return next((each for each in in_flight if self._unconfirmed[each] > fault.limit), None)
        if isinstance(fault, NotFound) and fault.halts and in_flight:
            # An exchange that deleted itself had no queue left to have taken the earlier ones.
            exchanges = self.destination.topology.exchanges if self.destination.topology else ()
            return in_flight[0 if any(each.auto_delete for each in exchanges) else -1]
        return in_flight[0] if isinstance(fault, Refused) and len(in_flight) == 1 else None

    def _expire(self, outgoing: Outgoing) -> None:
        end = self._hold.until if self._hold and outgoing.outlasts_hold else math.inf
        outlasts = self._routes is not None and self.destination.on_stop is OnStop.OUTLAST
        if end - GRACE < outgoing.deadline < end + GRACE:
            outgoing.deadline = end + GRACE
            self._pending.set(outgoing, outgoing.deadline)
        elif outlasts and outgoing in self._unconfirmed:
            self._pending.set(outgoing, math.inf)
        else:
            self._finish(outgoing, self.overdue(outgoing))

    def _finish(self, outgoing: Outgoing, error: MoorlineError) -> None:
        if self.withdraw(outgoing):
            outgoing.done(decide.as_outcome_unknown(error) if outgoing.maybe_sent else error)

    def _why(self) -> str:
        stop = self.held_back or self._held_back
        held_back = stop and f"the broker has stopped the flow: {stop}"
        return (
            self._connector.trouble or held_back or self._trouble or "the broker is slow to answer"
        )

    def _wake_up(self) -> None:
        if not self._wake.done():
            self._wake.set_result(None)

    async def _next_wake(self) -> None:
        try:
            await self._wake
        finally:
            self._wake = self._loop.create_future()
