"""Confirmed publishing over AMQP 0-9-1."""

from collections.abc import Callable
from typing import Any

from pika import spec

from moorline._transport.amqp091 import frames
from moorline._transport.amqp091.channel import Channel
from moorline._transport.interface import Fault, Message, Outcome

QUIET = 0.02


class Sender(Channel):
    holding_back = None  # the broker blocks the whole connection instead

    async def _set_up(self) -> None:
        self.on_room: Callable[[], None] = lambda: None
        self._count = 0
        self._owed: dict[int, tuple[Message, bool, Callable[[Outcome], None]]] = {}
        self._returned: set[int] = set()
        await self.request(spec.Confirm.Select())

    def send(self, message: Message, mandatory: bool, done: Callable[[Outcome], None]) -> bool:
        if self.closed.done():
            raise Fault("the channel is closed")
        stream = self._stream
        stream.write(frames.publication(self.number, message, mandatory, stream.frame_max))
        self._count += 1
        self._owed[self._count] = message, mandatory, done
        return True

    def flush(self) -> None:
        self._stream.flush()

    def ping_if_quiet(self) -> bool:
        if not (heard := self._loop.time() < self._stream.heard_at + QUIET):
            self.ping()
        return heard

    def on_method(self, method: Any) -> None:
        super().on_method(method)
        if isinstance(method, spec.Channel.FlowOk) and not self.closed.done():
            self._stream.heard_at = self._loop.time()
            self.on_room()

    def on_content(self, method: Any, message: Message, defect: str | None) -> None:
        """A return carries no sequence number, but comes before its confirm."""
        for number, (sent, mandatory, _) in self._owed.items():
            if mandatory and number not in self._returned and _identity(sent) == _identity(message):
                self._returned.add(number)
                return

    def on_confirm(self, last: int, multiple: bool, positive: bool) -> None:
        outcome = Outcome.ACCEPTED if positive else Outcome.REJECTED
        first = next(iter(self._owed), last) if multiple else last
        for number in range(first, min(last, self._count) + 1):
            if (owed := self._owed.pop(number, None)) is None or self.closed.done():
                continue
            if number in self._returned:
                self._returned.remove(number)
                owed[2](Outcome.UNROUTABLE)
            else:
                owed[2](outcome)


def _identity(message: Message) -> object:
    """Two messages that are alike in all of this can stand in for each other."""
    return message.exchange, message.routing_key, message.message_id, message.body
