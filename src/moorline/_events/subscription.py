"""A subscription's handlers and queues. The queues' names and arguments are a stored format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from moorline._broker import declarations
from moorline._broker.queue_spec import QueueSpec
from moorline._errors import ConfigError
from moorline._events.format import EventFormat, ForeignFormat
from moorline._events.partitions import Partitions
from moorline._handling.lead import lead_queue
from moorline._handling.service import EventHandler, Service
from moorline._transport.interface import Feature, Queue, Topology


@dataclass(frozen=True, slots=True)
class Subscription:
    """To events, with one handler, or to a foreign queue, with any number.

    Nothing is written to a foreign queue, whose other consumers would get it. What is to be handled
    again waits in the subscription's own.
    """

    service: str
    handlers: Sequence[EventHandler]  # which differ only in function, patterns and retries
    event_format: EventFormat
    own: QueueSpec
    foreign: QueueSpec | None = None

    @property
    def queue(self) -> str:
        """The one by which its users know it."""
        return (self.foreign or self.own).queue

    @property
    def partitions(self) -> Partitions:
        return Partitions(self.service, self.handlers[0].name, self.handlers[0].partitions)

    @property
    def led(self) -> list[tuple[QueueSpec, QueueSpec]]:
        """If it is ordered, the queues on which workers take turns, each with its lead queue."""
        name = f"{self.service}.{self.handlers[0].name}"
        pairs = [(self.own, lead_queue(name))] if self.own.exclusive else []
        if pairs and self.foreign is not None:
            pairs.insert(0, (self.foreign, lead_queue(f"{name}-foreign")))
        return pairs

    def retry_queue(self, seconds: float) -> Queue:
        """One for each delay, since a queue expires only the message at its head."""
        milliseconds = max(1, round(seconds * 1000))
        return declarations.unconsumed(
            f"moorline.retry.{self.service}.{self.handlers[0].name}.{milliseconds}",
            declarations.forwarding_to(self.own.queue) | {"x-message-ttl": milliseconds},
        )


def subscriptions(service: Service, event_format: EventFormat) -> Iterator[Subscription]:
    for handler in service.handlers.values():
        if not event_format.routes_by_name and handler.codec.name != "json":
            raise ConfigError(f"{handler.signature.name}: notifications take no codec")
        name = f"moorline.events.{service.name}.{handler.name}"
        own = _own(service.name, name, [handler], event_format.bind(name, handler.patterns))
        yield Subscription(service.name, [handler], event_format, own)
    for queue, handlers in service.consumers.items():
        name = f"moorline.requeued.{service.name}.{handlers[0].name}"
        own = _own(service.name, name, handlers, Topology())
        passive = Topology(queues=(Queue(queue, passive=True),))
        foreign = QueueSpec(queue, passive, exclusive=own.exclusive)
        yield Subscription(service.name, handlers, ForeignFormat(), own, foreign)


def _own(service: str, name: str, handlers: Sequence[EventHandler], bound: Topology) -> QueueSpec:
    dead = declarations.dead_letters(service)
    arguments = declarations.forwarding_to(dead.name)
    if handlers[0].single_active:
        arguments["x-single-active-consumer"] = True
    retries = any(each.retry.attempts > 1 for each in handlers)
    needs = {Feature.DELAYS: "Subscribe with retry=Retry(attempts=1)"} if retries else {}
    if is_ordered := bool(handlers[0].ordered):
        needs[Feature.MANAGEMENT] = "In place of ordered, serve it in one worker with concurrency=1"
    queues = dead, declarations.quorum(name, arguments)
    return QueueSpec(name, replace(bound, queues=queues, needs=needs), exclusive=is_ordered)
