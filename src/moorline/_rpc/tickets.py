"""Tickets tell delayed casts apart, and a ledger says which have been claimed. No I/O.

A sender numbers its casts that fall due in one minute as a *group*, so the ledger needs one bit for
each of a burst. Both are stored formats.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from moorline._core.ids import new_id

_GROUP_SIZE = 4096
_OPEN_GROUPS = 4096  # of one sender
_TICKET = re.compile(r"(\w{1,32}) ([0-9]{1,10}) ([0-9]{1,4})")

#: The ledger keeps so many groups, and besides all that fell due within so many minutes.
GROUPS_KEPT, MINUTES_KEPT = 1024, 60
_MOST_GROUPS = 100_000


class Ticket(NamedTuple):
    group: str
    minute: int  # since 1970, in which it is due by its sender's clock
    number: int

    @classmethod
    def parse(cls, text: str) -> "Ticket | None":
        found = _TICKET.fullmatch(text)
        return found and cls(found[1], int(found[2]), int(found[3]))

    def __str__(self) -> str:
        return f"{self.group} {self.minute} {self.number}"


class Issuer:
    def __init__(self) -> None:
        self._last: dict[int, Ticket] = {}  # by minute, the least recently used first

    def issue(self, due: float) -> Ticket:
        last = self._last.pop(minute := int(due // 60), None)
        if last is None or last.number + 1 == _GROUP_SIZE:
            last = Ticket(new_id()[:16], minute, -1)
        ticket = self._last[minute] = last._replace(number=last.number + 1)
        if len(self._last) > _OPEN_GROUPS:
            del self._last[next(iter(self._last))]
        return ticket


class _Stored(msgspec.Struct):
    forgotten: int
    groups: list[tuple[int, str, str]]  # each one's minute, name, and bits in hexadecimal
    format: int = 1


@dataclass(slots=True)
class Ledger:
    """It only grows: whatever has once counted as claimed does so after any merge or trim."""

    forgotten: int = -1  # all that was due up to this minute counts as claimed
    groups: dict[tuple[int, str], int] = field(default_factory=dict)

    @classmethod
    def decode(cls, body: bytes) -> "Ledger":
        """What is no ledger counts as an empty one."""
        try:
            stored = msgspec.json.decode(body, type=_Stored)
            return cls(stored.forgotten, {(m, g): int(bits, 16) for m, g, bits in stored.groups})
        except (ValueError, msgspec.DecodeError):
            return cls()

    def encode(self) -> bytes:
        groups = [(*key, f"{bits:x}") for key, bits in self.groups.items()]
        return msgspec.json.encode(_Stored(self.forgotten, groups))

    def has(self, ticket: Ticket) -> bool:
        bits = self.groups.get((ticket.minute, ticket.group), 0)
        return ticket.minute <= self.forgotten or bool(bits >> ticket.number & 1)

    def add(self, ticket: Ticket) -> None:
        if ticket.minute > self.forgotten:
            key = ticket.minute, ticket.group
            self.groups[key] = self.groups.get(key, 0) | 1 << ticket.number

    def merged(self, *others: "Ledger") -> "Ledger":
        ledger = Ledger(max(each.forgotten for each in (self, *others)))
        for each in (self, *others):
            for key, bits in each.groups.items():
                if key[0] > ledger.forgotten:
                    ledger.groups[key] = ledger.groups.get(key, 0) | bits
        return ledger

    def trimmed(self, minute: int) -> "Ledger":
        """``minute`` is how far the casts that are now being run have got."""
        newest_first = sorted((due for due, _ in self.groups), reverse=True)
        forgotten = max(
            [
                *(min(due, minute - MINUTES_KEPT) for due in newest_first[GROUPS_KEPT:][:1]),
                *newest_first[_MOST_GROUPS:][:1],
                self.forgotten,
            ]
        )
        return self.merged(Ledger(forgotten))
