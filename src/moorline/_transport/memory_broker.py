"""A broker's routing and queues, as plain data: the test double behind ``memory://``.

It follows RabbitMQ's quorum queues in what moorline relies on: acknowledgements, redelivery counts,
prefetch, length limits, expiry and dead-lettering. It has no clock and no loop of its own. Callers
hold ``lock`` and pass the time in.
"""

import dataclasses
import math
import threading
import time
from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain

from msgspec.structs import replace

from moorline._core.topics import matches
from moorline._transport.interface import (
    Binding,
    Cancelled,
    Conflict,
    Exchange,
    Fault,
    Message,
    NotFound,
    Outcome,
    Queue,
    Topology,
)


@dataclass(slots=True)
class Stored:
    message: Message
    expires: float
    returns: int = 0


@dataclass(eq=False, slots=True)
class ReceiverState:
    """A receiver, as the broker sees it."""

    queue: str
    push: Callable[[int, Stored], None]
    evict: Callable[[Fault], None]
    prefetch: int = 0  # while it consumes
    priority: int = 0
    last_tag: int = 0
    held: dict[int, tuple["_Queue", Stored]] = field(default_factory=dict)

    @property
    def room(self) -> int:
        return max(0, self.prefetch - len(self.held))


@dataclass(eq=False, slots=True)
class _Queue:
    spec: Queue
    last_used: float
    ready: deque[Stored] = field(default_factory=deque)
    consumers: deque[ReceiverState] = field(default_factory=deque)
    unforwarded: list[Message] = field(default_factory=list)  # until the next declaration

    def seconds(self, argument: str) -> float:
        return float(self.spec.arguments.get(argument, math.inf)) / 1000

    @property
    def full(self) -> bool:
        return bool(len(self.ready) >= self.spec.arguments.get("x-max-length", math.inf))

    @property
    def expires(self) -> float:
        return math.inf if self.consumers else self.last_used + self.seconds("x-expires")


class Broker:
    def __init__(self, time_of_day: Callable[[], float] = time.time) -> None:
        self.time_of_day = time_of_day  # only to stamp dead letters
        self.lock = threading.RLock()
        self.clear()

    def clear(self) -> None:
        self.exchanges: dict[str, Exchange] = {}
        self.queues: dict[str, _Queue] = {}
        self.bindings: dict[Binding, None] = {}
        self.exchange_bindings: dict[Binding, None] = {}

    def declare(self, topology: Topology, now: float) -> None:
        for exchange in topology.exchanges:
            if exchange.passive:
                self._exchange(exchange.name)
                continue
            existing = self.exchanges.setdefault(
                exchange.name, dataclasses.replace(exchange, if_missing=False)
            )
            if not exchange.if_missing:
                _same("exchange", existing, exchange)
        for spec in (each for each in topology.queues if each.passive):
            self.queue(spec.name)
        for spec in (_significant(each) for each in topology.queues if not each.passive):
            queue = self.queues.setdefault(spec.name, _Queue(spec, now))
            _same("queue", queue.spec, spec)
            queue.last_used = now
        for binding in topology.bindings:
            self._exchange(binding.exchange)
            if binding.to_exchange:
                self._exchange(binding.queue)
                self.exchange_bindings[binding] = None
            else:
                self.queue(binding.queue)
                self.bindings[binding] = None
        for queue in list(self.queues.values()):
            waiting, queue.unforwarded = queue.unforwarded, []
            for message in waiting:
                self._forward(queue, message, now)

    def unbind(self, unwanted: Callable[[Binding], bool]) -> None:
        removed = list(filter(unwanted, self._all_bindings()))
        for binding in removed:
            del (self.exchange_bindings if binding.to_exchange else self.bindings)[binding]
        for name in dict.fromkeys(binding.exchange for binding in removed):
            unused = all(binding.exchange != name for binding in self._all_bindings())
            if unused and name in self.exchanges and self.exchanges[name].auto_delete:
                self.delete_exchange(name)

    def queue(self, name: str) -> _Queue:
        if name not in self.queues:
            raise NotFound(f"no queue {name!r}")
        return self.queues[name]

    def delete(self, name: str) -> None:
        if (queue := self.queues.pop(name, None)) is not None:
            self.unbind(lambda each: each.queue == name and not each.to_exchange)
            for consumer in list(queue.consumers):
                consumer.evict(
                    Cancelled("the broker cancelled the consumer: the queue was deleted")
                )

    def delete_exchange(self, name: str) -> None:
        self.exchanges.pop(name, None)
        self.unbind(lambda each: each.exchange == name or (each.to_exchange and each.queue == name))

    def publish(self, message: Message, mandatory: bool, now: float) -> Outcome:
        queues = self._route(message)
        outcome = Outcome.UNROUTABLE if mandatory and not queues else Outcome.ACCEPTED
        for queue in queues:
            if queue.full and queue.spec.arguments.get("x-overflow") == "reject-publish":
                outcome = Outcome.REJECTED
                continue
            if queue.full and queue.ready:
                queue.ready.popleft()
            own = math.inf if message.expiration is None else message.expiration / 1000
            queue.ready.append(Stored(message, now + min(own, queue.seconds("x-message-ttl"))))
            self._dispatch(queue, now)
        return outcome

    def consume(self, receiver: ReceiverState, prefetch: int, now: float) -> None:
        queue = self.queue(receiver.queue)
        receiver.prefetch = prefetch
        if receiver not in queue.consumers:
            queue.consumers.append(receiver)
        self._dispatch(queue, now)

    def cancel(self, receiver: ReceiverState, now: float) -> None:
        receiver.prefetch = 0
        queue = self.queues.get(receiver.queue)
        if queue is not None and receiver in queue.consumers:
            queue.consumers.remove(receiver)
            queue.last_used = now
            self._dispatch(queue, now)

    def get(self, receiver: ReceiverState, now: float) -> tuple[int, Stored] | None:
        queue = self.queue(receiver.queue)
        self._dispatch(queue, now)
        return self._hand(queue, receiver) if queue.ready else None

    def settle(self, receiver: ReceiverState, tags: list[int], action: str, now: float) -> None:
        """``action`` is ack, requeue or reject."""
        touched = []
        for tag in tags:
            queue, stored = receiver.held.pop(tag)
            touched.append(queue)
            stored.returns += 1
            spent = stored.returns > queue.spec.arguments.get("x-delivery-limit", math.inf)
            if action == "requeue" and not spent:
                after_returned = bisect(queue.ready, False, key=lambda each: not each.returns)
                queue.ready.insert(after_returned, stored)
            elif action != "ack":
                self._dead_letter(queue, stored, now)
        for queue in dict.fromkeys(touched):
            self._dispatch(queue, now)

    def expire(self, now: float) -> None:
        for queue in list(self.queues.values()):
            self._dispatch(queue, now)
            if queue.expires <= now:
                self.delete(queue.spec.name)

    def next_expiry(self) -> float:
        heads = [queue.ready[0].expires for queue in self.queues.values() if queue.ready]
        return min([*heads, *(queue.expires for queue in self.queues.values())], default=math.inf)

    def _exchange(self, name: str) -> Exchange:
        if name not in self.exchanges:
            raise NotFound(f"no exchange {name!r}")
        return self.exchanges[name]

    def _route(self, message: Message) -> list[_Queue]:
        key = message.routing_key
        if not message.exchange:
            return [self.queues[key]] if key in self.queues else []
        reached = [self._exchange(message.exchange)]
        queues: dict[str, _Queue] = {}
        for exchange in reached:  # which grows
            taken = [
                bound
                for bound in self._all_bindings()
                if bound.exchange == exchange.name and _takes(exchange, bound, message)
            ]
            for name in (
                [b.queue for b in taken if b.to_exchange] if taken else [exchange.alternate]
            ):
                if name in self.exchanges and self.exchanges[name] not in reached:
                    reached.append(self.exchanges[name])
            queues |= {b.queue: self.queues[b.queue] for b in taken if not b.to_exchange}
        return list(queues.values())

    def _all_bindings(self) -> Iterator[Binding]:
        return chain(self.bindings, self.exchange_bindings)

    def _dispatch(self, queue: _Queue, now: float) -> None:
        while queue.ready:
            if queue.ready[0].expires <= now:
                self._dead_letter(queue, queue.ready.popleft(), now)
                continue
            single = queue.spec.arguments.get("x-single-active-consumer")
            eligible = list(queue.consumers)[: 1 if single else None]
            with_room = (each for each in eligible if each.room)
            receiver = max(with_room, key=lambda each: each.priority, default=None)
            if receiver is None:
                return
            if not single:
                queue.consumers.remove(receiver)
                queue.consumers.append(receiver)
            receiver.push(*self._hand(queue, receiver))

    def _hand(self, queue: _Queue, receiver: ReceiverState) -> tuple[int, Stored]:
        stored = queue.ready.popleft()
        receiver.last_tag += 1
        receiver.held[receiver.last_tag] = queue, stored
        return receiver.last_tag, stored

    def _dead_letter(self, queue: _Queue, stored: Stored, now: float) -> None:
        exchange = queue.spec.arguments.get("x-dead-letter-exchange")
        if exchange == "" or exchange in self.exchanges:
            message = stored.message
            key = queue.spec.arguments.get("x-dead-letter-routing-key", message.routing_key)
            when = datetime.fromtimestamp(self.time_of_day() // 1, UTC)
            death = {"queue": queue.spec.name, "time": when, "routing-keys": [message.routing_key]}
            headers = {**(message.headers or {}), "x-death": [death]}
            onward = replace(message, exchange=exchange, routing_key=key, headers=headers)
            self._forward(queue, replace(onward, expiration=None), now)

    def _forward(self, queue: _Queue, message: Message, now: float) -> None:
        insists = queue.spec.arguments.get("x-dead-letter-strategy") == "at-least-once"
        if self.publish(message, True, now) is not Outcome.ACCEPTED and insists:
            queue.unforwarded.append(message)


def _takes(exchange: Exchange, binding: Binding, message: Message) -> bool:
    if exchange.kind == "headers":
        wanted = dict(binding.arguments)
        mode, _, with_x = wanted.pop("x-match", "all").partition("-")
        return (any if mode == "any" else all)(
            message.header(name) == value
            for name, value in wanted.items()
            if with_x or not name.startswith("x-")
        )
    if exchange.kind == "topic":
        return matches(binding.key, message.routing_key)
    return exchange.kind == "fanout" or binding.key == message.routing_key


def _significant(queue: Queue) -> Queue:
    arguments = {k: v for k, v in queue.arguments.items() if not k.startswith("x-consumer-")}
    return Queue(queue.name, arguments, queue.durable, queue.auto_delete)


def _same(kind: str, existing: Exchange | Queue, wanted: Exchange | Queue) -> None:
    if existing != wanted:
        raise Conflict(
            f"{kind} {wanted.name!r} exists with other attributes: {existing}, not {wanted}. "
            "Use another name"
        )
