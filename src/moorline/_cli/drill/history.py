"""What happened in a drill, as each role saw it. Times are seconds on the machine's own clock."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

#: ``once`` and ``again`` are calls of an ordinary and of an idempotent method.
Stream = Literal["once", "again", "cast", "event", "link", "outbox", "ordered", "delayed"]
Outcome = Literal["ok", "not sent", "unknown", "wrong", "hung", "rolled back"]

STREAMS: tuple[Stream, ...] = (
    "once",
    "again",
    "cast",
    "event",
    "link",
    "outbox",
    "ordered",
    "delayed",
)


class _Entry(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class Sent(_Entry):
    stream: Stream
    n: int
    start: float
    end: float
    outcome: Outcome
    error: str = ""


class Seen(_Entry):
    """A method began, an event's handler ended, or the message was found in a queue."""

    stream: Stream
    n: int
    at: float
    dead: bool = False


class Tick(_Entry):
    second: int  # since 1970, when it was due
    at: float


class Fault(_Entry):
    kind: str
    target: str
    start: float
    struck: float  # when it was in full effect
    end: float
    recovered: bool  # all traffic flowed again afterwards


class Sample(_Entry):
    role: str
    pid: int
    at: float
    memory: int
    descriptors: int
    connections: int
    reconnects: int
    resent: int = 0


class Crash(_Entry):
    role: str
    what: str


Entry = Sent | Seen | Tick | Fault | Sample | Crash
Note = Callable[[Entry], None]

_decode = msgspec.json.Decoder(Entry).decode


@dataclass
class History:
    timeout: float
    sent: dict[Stream, list[Sent]] = field(default_factory=lambda: {s: [] for s in STREAMS})
    seen: dict[Stream, list[Seen]] = field(default_factory=lambda: {s: [] for s in STREAMS})
    ticks: list[Tick] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    crashes: list[Crash] = field(default_factory=list)

    def note(self, entry: Entry) -> None:
        match entry:
            case Sent():
                self.sent[entry.stream].append(entry)
            case Seen():
                self.seen[entry.stream].append(entry)
            case Tick():
                self.ticks.append(entry)
            case Fault():
                self.faults.append(entry)
            case Sample():
                self.samples.append(entry)
            case Crash():
                self.crashes.append(entry)

    def is_flowing(self, since: float) -> bool:
        """Whether some of every stream, sent since then, has gone all the way through.

        Not the delayed casts, which RabbitMQ may hold up for three minutes after a fault.
        """
        for stream in (each for each in STREAMS if each != "delayed"):
            fresh = {
                e.n for e in self.sent[stream][-200:] if e.start >= since and e.outcome == "ok"
            }
            if stream != "outbox":  # whose events are read at the end
                fresh &= {each.n for each in self.seen[stream][-2000:]}
            if not fresh and (stream != "outbox" or self.sent[stream]):
                return False
        return any(each.at >= since for each in self.ticks[-10:])


class Journal:
    """A file that processes append to. One entry is one write, so a SIGKILL tears nothing."""

    def __init__(self, path: Path) -> None:
        self._writer = path.open("ab", buffering=0)
        self._reader = path.open("rb")
        self._partial = b""

    def note(self, entry: Entry) -> None:
        self._writer.write(msgspec.json.encode(entry) + b"\n")

    def news(self) -> Iterator[Entry]:
        *lines, self._partial = (self._partial + self._reader.read()).split(b"\n")
        return map(_decode, lines)

    def close(self) -> None:
        self._writer.close()
        self._reader.close()
