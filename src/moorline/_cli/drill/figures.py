"""A history second by second, and how long each fault held traffic up. No I/O."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass

from moorline._cli.drill.history import STREAMS, Fault, History, Stream

_PROMPT = 1.0  # a message that takes longer does not count towards a recovery
_BACK = 0.8
_STEADY = 3  # seconds in a row


@dataclass(frozen=True, slots=True)
class Timeline:
    """One stream. An event is done when it has been handled, and the outbox's when committed."""

    outcomes: dict[str, int]
    done: list[int]  # in each second
    latency: list[float | None]  # the 99th percentile of those begun in each second
    prompt: list[int]  # begun in each second, and done promptly


@dataclass(frozen=True, slots=True)
class Impact:
    kind: str
    target: str
    start: float
    end: float
    back_after: dict[Stream, float | None]  # seconds until 80% of the usual rate, None if never


def timelines(history: History, origin: float, seconds: int) -> dict[Stream, Timeline]:
    return {stream: _timeline(history, stream, origin, seconds) for stream in STREAMS}


def impacts(history: History, lines: dict[Stream, Timeline], origin: float) -> list[Impact]:
    return [
        Impact(
            fault.kind,
            fault.target,
            round(fault.start - origin, 1),
            round(fault.end - origin, 1),
            {s: _back_after(lines[s], fault, origin) for s in ("once", "again", "event", "link")},
        )
        for fault in history.faults
    ]


def _timeline(history: History, stream: Stream, origin: float, seconds: int) -> Timeline:
    one_way = stream in ("cast", "event", "link", "ordered", "delayed")
    arrived = {e.n: e.at for e in reversed(history.seen[stream]) if one_way and not e.dead}
    done, begun = [0] * seconds, [list[float]() for _ in range(seconds)]
    for each in history.sent[stream]:
        end = arrived.get(each.n) if one_way else each.end
        if each.outcome == "ok" and end is not None and end - origin < seconds:
            done[int(end - origin)] += 1
            begun[int(each.start - origin)].append(end - each.start)
    return Timeline(
        dict(Counter(each.outcome for each in history.sent[stream])),
        done,
        [round(sorted(times)[int(0.99 * len(times))], 4) if times else None for times in begun],
        [sum(each < _PROMPT for each in times) for times in begun],
    )


def _back_after(line: Timeline, fault: Fault, origin: float) -> float | None:
    struck = fault.struck - origin
    usual = statistics.median([count for count in line.prompt if count] or [math.inf])
    first = math.ceil(struck)
    for second in range(first, len(line.prompt) - _STEADY + 1):
        if min(line.prompt[second : second + _STEADY]) >= _BACK * usual:
            return round(second - struck, 1)
    return None
