"""ActiveMQ Artemis, where attaching a link proves little.

By default it creates whatever a link names, such as a subscription's queue without its filter. And
it accepts and drops a message that a queue does not take. So its management address is asked, and
only a login that may not do so makes do with a link.
"""

import json
from typing import Any

from proton import Disposition

from moorline._transport.amqp10 import values
from moorline._transport.amqp10.brokers import DYNAMIC, TOPIC, Qpid, label
from moorline._transport.amqp10.channel import Channel, Node, is_attached, take, transmit
from moorline._transport.amqp10.stream import Stream
from moorline._transport.interface import Exchange, Fault, NotFound, Queue, Refused

_EVENTS = "moorline.events"


class Artemis(Qpid):
    def __init__(self, stream: Stream, product: str) -> None:
        super().__init__(stream, product)
        self._may_ask = True  # after one refusal, no more are put in the broker's log

    def _queue(self, name: str) -> Node:
        """A queue on a multicast address is reached by its fully qualified name."""
        if name.startswith(f"{_EVENTS}."):
            return Node(f"{_EVENTS}::{name}", TOPIC)
        return super()._queue(name)

    async def _find(self, wanted: Queue | Exchange) -> None:
        fault = None
        if self._may_ask:
            async with _Management(self._stream) as management:
                try:
                    fault = await self._examine(management, wanted)
                except (NotFound, Refused):
                    self._may_ask = False
        if fault is not None:
            raise fault
        if not self._may_ask:
            await super()._find(wanted)

    async def _examine(self, management: "_Management", wanted: Queue | Exchange) -> Fault | None:
        listing = "getQueueNames" if isinstance(wanted, Queue) else "getAddressNames"
        if wanted.name not in await management.ask("broker", _AMQ_OperationName=listing):
            return self._missing(wanted)
        if isinstance(wanted, Exchange) or wanted.passive:
            return None
        harmless: dict[str, object] = {"enabled": True, "purgeOnNoConsumers": False}
        if self.is_queue(self._queue(wanted.name)):
            harmless["filter"] = None
        for setting, value in harmless.items():
            if (
                found := await management.ask(f"queue.{wanted.name}", _AMQ_Attribute=setting)
            ) != value:
                return Refused(
                    f"{self._product} would accept and drop messages for {label(wanted)}, whose "
                    f"{setting} is {json.dumps(found)}",
                    "Change that setting",
                )
        return None


class _Management(Channel):
    _link: Any = None
    _answer: bytes | None = None

    async def ask(self, resource: str, **question: str) -> Any:
        """Raises ``Refused`` or ``NotFound`` if this login gets no answers."""
        if self._link is None:
            self._link = self._attach_sender(Node("activemq.management"))
            self._answers = self._attach_receiver(DYNAMIC)
        await self._wait(lambda: self._link.credit > 0 and is_attached(self._answers))
        self._answer = None
        self._answers.flow(1)
        request = values.write_sections(
            (values.PROPERTIES, [None, None, None, None, self._answers.remote_source.address]),
            (values.APPLICATION, {"_AMQ_ResourceName": resource, **question}),
            (values.VALUE, "[]"),
        )
        transmit(self._link, request)
        self._stream.touch()
        await self._wait(lambda: self._answer is not None)
        sections = values.read_sections(self._answer or b"")
        if not sections.get(values.APPLICATION, {}).get("_AMQ_OperationSucceeded"):
            raise Refused(str(sections.get(values.VALUE)))
        return json.loads(sections.get(values.VALUE) or "[null]")[0]

    def on_delivery(self, delivery: Any) -> None:
        if delivery.link == self._link:
            if delivery.settled:
                if delivery.remote_state != Disposition.ACCEPTED:
                    self.abandon(Refused("the question was rejected"))
                delivery.settle()
        elif taken := take(self._answers):
            taken[0].update(Disposition.ACCEPTED)
            taken[0].settle()
            self._answer = taken[1]
            self.on_change()
