"""How long a caller will still wait, whatever the two hosts' clocks say.

A call carries its deadline by the caller's clock, and the time that was left when it was sent, as
its expiration. If more seems to be left, this host's clock is behind. If none is, it is either
ahead or the request is late, as after a pause or an alarm. Only the caller can tell, so it is asked
for its time of day, and its requests are read with that offset.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from moorline._broker.consumer import Consumer
from moorline._broker.session import Session
from moorline._core import header
from moorline._core.ids import new_id
from moorline._errors import MoorlineError
from moorline._rpc import wire
from moorline._rpc.format import RpcFormat
from moorline._rpc.replier import Replier
from moorline._transport.interface import Delivery, Message

_MAX_CALLERS = 10_000
_ANSWER_TIMEOUT = 3.0
_TOLERANCE = 1.0  # a clock that is behind by less is not asked about
_ANSWER_LASTS = 10.0  # and so does the lack of one


@dataclass(slots=True)
class _Caller:
    offset: float = 0.0  # by how much our clock is ahead
    behind: bool = False  # so its requests run, answer or not, and should not wait long for one
    silent: bool = False  # it did not answer the last time
    asked_until: float = -math.inf
    waiting: list[Callable[[], None]] = field(default_factory=list)


class CallerClocks:
    """Callers go by their reply queues and their ids, with which a question's id starts."""

    def __init__(self, session: Session, rpc_format: RpcFormat, replier: Replier) -> None:
        self._session = session
        self._rpc_format = rpc_format
        self._replier = replier
        self._callers: dict[tuple[str, str], _Caller] = {}
        self._questions: dict[str | None, asyncio.Future[int]] = {}
        self._answers: Consumer | None = None
        self._closed = False

    def time_left(self, message: Message, queue: str) -> float:
        """If it is not above 0, ``check`` first."""
        allowed = math.inf if message.expiration is None else message.expiration / 1000
        if (deadline := header.number(message.headers, header.DEADLINE)) is None:
            return allowed
        if (caller := self._callers.get(who := _who(message, queue))) is None:
            if len(self._callers) >= _MAX_CALLERS:
                self._callers.clear()
            caller = self._callers[who] = _Caller()
        left = deadline / 1000 + caller.offset - time.time()
        if left <= allowed:
            return left
        unexplained = left > allowed + _TOLERANCE and not caller.silent and not self._closed
        caller.behind = unexplained and self._session.loop.time() >= caller.asked_until
        return 0.0 if caller.behind else allowed

    def check(self, message: Message, queue: str, then: Callable[[], None]) -> bool:
        """Ask a caller for its time, and call ``then``. False if that would tell nothing new."""
        caller = self._callers.get(who := _who(message, queue))
        if caller is None or self._closed or self._session.loop.time() < caller.asked_until:
            return False
        if not caller.waiting:
            self._session.supervisor.start("check of a clock", partial(self._ask, caller, *who))
        caller.waiting.append(then)
        return True

    async def close(self) -> None:
        self._closed = True
        if self._answers is not None:
            await self._answers.close()

    async def _ask(self, caller: _Caller, queue: str, caller_id: str) -> None:
        """The answer is taken to be from the moment of asking, so that no deadline is stretched."""
        answer = self._questions[id := caller_id + new_id()] = self._session.loop.create_future()
        try:
            with suppress(MoorlineError, TimeoutError):
                address, asked_at = await self._listen(), time.time()
                self._replier.notify(queue, wire.clock_question(id, address))
                timeout = _TOLERANCE if caller.behind else _ANSWER_TIMEOUT
                caller.offset = asked_at - await asyncio.wait_for(answer, timeout) / 1000
        finally:
            del self._questions[id]
        caller.silent = not answer.done() or answer.cancelled()
        caller.asked_until = self._session.loop.time() + _ANSWER_LASTS
        waiting, caller.waiting = caller.waiting, []
        for then in waiting:
            then()

    async def _listen(self) -> str:
        if not self._closed and (self._answers is None or self._answers.ended):
            self._answers = self._session.consume(self._rpc_format.replies(), self._receive, 64)
            self._answers.is_awaited = lambda: False
        if self._answers is None:
            raise TimeoutError
        await self._session.wait_started(self._answers, _ANSWER_TIMEOUT)
        return self._answers.address

    def _receive(self, delivery: Delivery) -> None:
        delivery.receiver.ack(delivery.tag)
        answer = self._questions.get(delivery.message.message_id)
        told = header.number(delivery.message.headers, header.CLOCK)
        if answer is not None and told is not None and not answer.done():
            answer.set_result(told)


def _who(call: Message, queue: str) -> tuple[str, str]:
    return queue, (header.text(call.headers, header.CALLER) or "")[:32]
