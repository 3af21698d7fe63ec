"""How long a caller will still wait, whatever the two hosts' clocks say. No I/O.

A call carries its deadline by the caller's clock, and the time that was left when it was sent, as
its expiration. The broker delivers nothing that has outlasted its expiration, by its own clock. So
a request that seems to be older than that, or to come from the future, shows how far the clocks
differ, and the caller's later requests are read with that offset.

A request can also seem too old because it lay in a socket. That is allowed for when this process
has just been paused, and when the caller's clock has lately been seen to be right.
"""

import math
from dataclasses import dataclass

from moorline import _headers
from moorline._transport.interface import Message

#: How often ``tick`` is to be called, in seconds.
TICK = 0.25

_MAX_CALLERS = 10_000
_LATE_TICK = 0.1
_BACKLOG_READ = 2.0  # how long after a pause messages may still be from before its end
_PROMPT = 1.0  # a request of this age confirms the offset
_CONFIRMED_FOR = 15.0
_NETWORK_STALL = 7.5  # after a longer one the connection is given up


@dataclass(slots=True)
class _Caller:
    offset: float = 0.0  # by how much our clock is ahead
    confirmed_at: float = -math.inf


class ClockOffsets:
    """``now`` is on the loop's clock, and ``wall`` is the time of day."""

    def __init__(self, now: float) -> None:
        self._callers: dict[str | None, _Caller] = {}  # by reply queue
        self._ticked_at = now
        self._paused_at = self._resumed_at = -math.inf

    def tick(self, now: float) -> None:
        if now - self._ticked_at > TICK + _LATE_TICK:
            if self._ticked_at > self._resumed_at + _BACKLOG_READ:
                self._paused_at = self._ticked_at
            self._resumed_at = now
        self._ticked_at = now

    def time_left(self, message: Message, now: float, wall: float) -> float:
        allowed = math.inf if message.expiration is None else message.expiration / 1000
        if (deadline := _headers.number(message.headers, _headers.DEADLINE)) is None:
            return allowed
        if (caller := self._callers.get(message.reply_to)) is None:
            if len(self._callers) >= _MAX_CALLERS:
                self._callers.clear()
            caller = self._callers[message.reply_to] = _Caller()
        left = deadline / 1000 + caller.offset - wall
        if message.expiration is None:
            return left
        if left > allowed or (left <= 0 and -left > self._longest_in_transit(caller, now)):
            caller.offset += allowed - left
            return allowed
        if allowed - left < _PROMPT:
            caller.confirmed_at = now
        return left

    def _longest_in_transit(self, caller: _Caller, now: float) -> float:
        stall = _NETWORK_STALL if now < caller.confirmed_at + _CONFIRMED_FOR else 0.0
        if now - self._ticked_at > TICK + _LATE_TICK:
            return stall + now - self._ticked_at
        return stall + (now - self._paused_at if now < self._resumed_at + _BACKLOG_READ else 0.0)
