"""Holds a history to each guarantee. No I/O."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, pairwise

from moorline._cli.drill.history import STREAMS, History, Sample, Sent, Stream
from moorline._cli.drill.workload import DELAY, KEYS
from moorline._schedules.due import CATCH_UP

SLACK = 2.0  # on a deadline, for a busy machine

_CALM = 15.0  # an idempotent call with this much of its time free of faults must succeed
_IN_THE_QUEUE = 5.0  # what was sent so long before a queue's deletion may have gone with it
_LAST_PAUSE = 3.0  # a sender gives up when its next try would be too late
_TICKS_MISSED = 3  # for each fault
_SHOWN = 10
_WARM_UP = 180.0  # memory is judged after this, by when caches have filled
_MAX_CONNECTIONS = 4  # a role has two buses at most


@dataclass(frozen=True, slots=True)
class Verdict:
    guarantee: str
    checked: int
    violations: int
    examples: tuple[str, ...]

    @property
    def verdict(self) -> str:
        return "VIOLATED" if self.violations else "held"


def check(history: History) -> list[Verdict]:
    sent, everything = history.sent, list(chain(*history.sent.values()))
    requests = len(sent["once"]) + len(sent["cast"])
    warm = _warm_samples(history)
    checks = {
        "A confirmed event is handled or dead-lettered": (
            len(sent["event"]),
            lost(history, "event"),
        ),
        "A confirmed cast runs or is dead-lettered": (len(sent["cast"]), lost(history, "cast")),
        "A link delivers or parks what it takes": (len(sent["link"]), lost(history, "link")),
        "An ordinary method never runs twice": (requests, _run_twice(history)),
        "A result is right, and NotSent means not run": (requests, _untruthful(history)),
        "Everything ends by its deadline": (len(everything), _late(everything, history.timeout)),
        "Faults do not fail an idempotent call": (len(sent["again"]), _failed_again(history)),
        "The outbox sends what was committed, in order, and no more": (
            len(sent["outbox"]),
            chain(lost(history, "outbox"), _outbox_disorder(history)),
        ),
        "No ordered event is lost or overtaken": (
            len(sent["ordered"]),
            chain(lost(history, "ordered"), _overtaken(history)),
        ),
        "A delayed cast runs or is dead-lettered, and never early": (
            len(sent["delayed"]),
            chain(lost(history, "delayed"), _early(history)),
        ),
        "No tick runs twice, and a fault costs three at most": (
            len(history.ticks),
            _bad_ticks(history),
        ),
        "Nothing needs a restart": (len(history.faults), _stuck(history)),
        "Connections stay few": (len(history.samples), _hoarding(history)),
        "Memory and descriptors stay level": (sum(map(len, warm)), _growth(warm)),
    }
    if not history.faults:
        checks["Without a fault, nothing fails or fails over"] = len(everything), _restless(history)
    found = {name: (count, list(violations)) for name, (count, violations) in checks.items()}
    return [
        Verdict(name, count, len(violations), tuple(violations[:_SHOWN]))
        for name, (count, violations) in found.items()
        if count or violations
    ]


def lost(history: History, stream: Stream, until: float = math.inf) -> Iterator[str]:
    seen = {each.n for each in history.seen[stream]}
    deletions = [
        f for f in history.faults if f.kind == "deleted-queue" and stream in _fed(f.target)
    ]
    for each in history.sent[stream]:
        missing = each.n not in seen and each.outcome == "ok" and each.end <= until
        if missing and not any(
            each.start < f.end and f.start < each.end + _IN_THE_QUEUE for f in deletions
        ):
            yield f"{_name(each)} was confirmed and never arrived"


def _fed(queue: str) -> tuple[Stream, ...]:
    return ("event",) if queue.startswith("moorline.events.") else ("cast",)


def _run_twice(history: History) -> Iterator[str]:
    for stream in ("once", "cast", "delayed"):
        for n, runs in Counter(each.n for each in history.seen[stream] if not each.dead).items():
            if runs > 1:
                yield f"{stream} {n} ran {runs} times"


def _untruthful(history: History) -> Iterator[str]:
    for stream in STREAMS:
        ran = {each.n for each in history.seen[stream]}
        for each in history.sent[stream]:
            if each.outcome == "wrong":
                yield f"{_name(each)} ended in {each.error or 'the wrong result'}"
            elif each.outcome == "not sent" and stream in ("once", "cast") and each.n in ran:
                yield f"{_name(each)} ran, yet raised {each.error}"
            elif each.outcome == "ok" and stream in ("once", "again") and each.n not in ran:
                yield f"{_name(each)} was answered without running"


def _late(everything: list[Sent], timeout: float) -> Iterator[str]:
    for each in everything:
        if each.end - each.start > timeout + SLACK:
            yield f"{_name(each)} took {each.end - each.start:.1f} s of {timeout:g}"


def _failed_again(history: History) -> Iterator[str]:
    """One may time out only if a fault lasted for most of its time."""
    for each in history.sent["again"]:
        if each.outcome != "ok":
            early = each.end - each.start < history.timeout - _LAST_PAUSE
            if early or not any(f.start < each.end < f.end + _CALM for f in history.faults):
                yield f"{_name(each)} failed after {each.end - each.start:.1f} s: {each.error}"


def _outbox_disorder(history: History) -> Iterator[str]:
    rolled_back = {each.n for each in history.sent["outbox"] if each.outcome == "rolled back"}
    seen = [each.n for each in history.seen["outbox"]]
    yield from (f"outbox {n} was rolled back, yet sent" for n in rolled_back.intersection(seen))
    yield from _disorder("outbox", seen)


def _overtaken(history: History) -> Iterator[str]:
    """One whose outcome is unknown may reach the broker at any time."""
    confirmed = {each.n for each in history.sent["ordered"] if each.outcome == "ok"}
    handled = (each.n for each in history.seen["ordered"] if not each.dead)
    return _disorder("ordered", filter(confirmed.__contains__, handled))


def _disorder(stream: Stream, numbers: Iterable[int]) -> Iterator[str]:
    latest: dict[int, int] = {}
    for n in dict.fromkeys(numbers):
        if n < latest.get(n % KEYS, 0):
            yield f"{stream} {n} came after {latest[n % KEYS]}, which has the same key"
        latest[n % KEYS] = n


def _early(history: History) -> Iterator[str]:
    due = {each.n: each.start + DELAY for each in history.sent["delayed"]}
    for each in history.seen["delayed"]:
        if each.at < due.get(each.n, 0):
            yield f"delayed {each.n} ran {due[each.n] - each.at:.3f} s early"


def _bad_ticks(history: History) -> Iterator[str]:
    runs = Counter(each.second for each in history.ticks)
    yield from (f"the tick of {second} ran {n} times" for second, n in runs.items() if n > 1)
    ticks, missed = sorted(history.ticks, key=lambda each: each.second), 0
    offset = min((each.at - each.second for each in ticks), default=0)
    for before, after in pairwise(ticks):
        if after.at - offset - before.second <= CATCH_UP.total_seconds():
            missed += max(0, after.second - before.second - 1)
    if missed > _TICKS_MISSED * len(history.faults):
        yield f"{missed} ticks were missed in {len(history.faults)} faults"


def _stuck(history: History) -> Iterator[str]:
    for fault in history.faults:
        if not fault.recovered:
            yield f"traffic did not come back after {fault.kind} of {fault.target}"
    for crash in history.crashes:
        yield f"{crash.role}: {crash.what}"


def _hoarding(history: History) -> Iterator[str]:
    for each in history.samples:
        if each.connections > _MAX_CONNECTIONS:
            yield f"{each.role} held {each.connections} connections"


def _warm_samples(history: History) -> list[list[Sample]]:
    """For each process that lived long enough to be judged."""
    lives = [list(each) for _, each in groupby(sorted(history.samples, key=_process), _process)]
    warm = ([each for each in life if each.at > life[0].at + _WARM_UP] for life in lives)
    return [samples for samples in warm if len(samples) >= 3]


def _growth(warm: list[list[Sample]]) -> Iterator[str]:
    for samples in warm:
        third = len(samples) // 3
        for name, allowance in {"memory": 10 * 2**20, "descriptors": 2}.items():
            before, after = (
                statistics.median(getattr(each, name) for each in part)
                for part in (samples[:third], samples[-third:])
            )
            if after > before + allowance:
                yield f"the {name} of {samples[0].role} grew from {before:.0f} to {after:.0f}"


def _restless(history: History) -> Iterator[str]:
    for role in sorted({each.role for each in history.samples if each.reconnects or each.resent}):
        yield f"{role} reconnected, or sent something again"
    for each in chain(*history.sent.values()):
        if each.error:
            yield f"{_name(each)} raised {each.error}"


def _process(sample: Sample) -> tuple[str, int]:
    return sample.role, sample.pid


def _name(sent: Sent) -> str:
    return f"{sent.stream} {sent.n}"
