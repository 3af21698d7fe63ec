"""Which messages of a dead-letter queue are the same letter, and in what order. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from moorline._transport.interface import Receiver


class Place(NamedTuple):
    position: int
    alike: int  # how many letters had its id, itself included


@dataclass(eq=False, slots=True)
class Held:
    """A message that has been delivered and not settled."""

    id: str
    place: Place | None  # None unless it is a rewritten copy
    redeliveries: int
    readable: bool
    receiver: Receiver
    tag: int
    offset: int  # of the message, in the reader's file
    size: int
    time: int | None = None  # of its death


@dataclass(eq=False, slots=True)
class Entry:
    """A letter: its oldest message, and any copies that an unfinished rewrite has left."""

    position: int
    messages: list[Held]

    @property
    def id(self) -> str:
        return self.messages[0].id


def arrange(messages: Iterable[Held]) -> list[Entry]:
    """From the queue's order to that of arrival: by position, then those that have none yet.

    An id alone cannot tell a copy from a second letter that is just like the first. The original
    of a copy has been delivered before, lies ahead of it, and makes one letter too many.
    """
    placed: defaultdict[str, dict[int, Entry]] = defaultdict(dict)
    unplaced: dict[Held, None] = {}
    ahead: defaultdict[str, list[Held]] = defaultdict(list)
    extra: dict[str, int] = {}
    for held in messages:
        if held.place is None:
            unplaced[held] = None
            if held.redeliveries or not held.readable:
                ahead[held.id].append(held)
        else:
            position, found = held.place.position, placed[held.id]
            found.setdefault(position, Entry(position, [])).messages.append(held)
            extra[held.id] = len(found) + len(ahead.get(held.id, ())) - held.place.alike
    for id, found in placed.items():
        copied = sorted(found)[-extra[id] :] if extra[id] > 0 else []
        for position, original in zip(copied, ahead.get(id, ()), strict=False):
            found[position].messages.insert(0, original)
            del unplaced[original]
    entries = [entry for found in placed.values() for entry in found.values()]
    entries.sort(key=lambda entry: entry.position)
    first_free = entries[-1].position + 1 if entries else 0
    return entries + [Entry(position, [held]) for position, held in enumerate(unplaced, first_free)]


def places(entries: list[Entry]) -> dict[Entry, Place]:
    """What the copy of each is to carry."""
    alike = Counter(entry.id for entry in entries)
    return {entry: Place(entry.position, alike[entry.id]) for entry in entries}
