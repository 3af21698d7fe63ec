"""A drill's result, as JSON and as one HTML page that needs nothing else."""

import math
from collections import Counter
from dataclasses import dataclass
from importlib.resources import files
from itertools import chain
from pathlib import Path

import jinja2
import msgspec

from moorline._cli.drill import figures
from moorline._cli.drill.checker import Verdict, check
from moorline._cli.drill.figures import Impact, Timeline
from moorline._cli.drill.history import History, Stream

_TITLES: dict[Stream, str] = {
    "once": "Ordinary calls",
    "again": "Idempotent calls",
    "cast": "Casts",
    "event": "Events",
    "link": "Events over a link",
    "ordered": "Ordered events",
    "delayed": "Delayed casts",
    "outbox": "Outbox commits",
}


@dataclass(frozen=True, slots=True)
class Resources:
    """Of one process, a quarter of the way through its life, at its end, and at most."""

    role: str
    megabytes: tuple[float, float, float]
    descriptors: tuple[float, float, float]
    connections: tuple[float, float, float]
    reconnects: int


@dataclass(frozen=True, slots=True)
class Report:
    passed: bool
    broker: str
    seed: int
    seconds: int
    verdicts: list[Verdict]
    faults: list[Impact]
    resources: list[Resources]
    streams: dict[Stream, Timeline]

    @classmethod
    def of(cls, history: History, broker: str, seed: int) -> "Report":
        sent = list(chain(*history.sent.values()))
        origin = min(each.start for each in sent)
        seconds = math.ceil(max(each.end for each in sent) - origin)
        verdicts, lines = check(history), figures.timelines(history, origin, seconds)
        passed = not any(each.violations for each in verdicts)
        faults = figures.impacts(history, lines, origin)
        return cls(passed, broker, seed, seconds, verdicts, faults, _resources(history), lines)

    def write(self, folder: Path) -> None:
        (folder / "report.json").write_bytes(msgspec.json.encode(self))
        template = jinja2.Template(
            files(__package__).joinpath("report.html").read_text(encoding="utf-8"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
        )
        page = template.render(report=self, titles=_TITLES, log10=math.log10)
        (folder / "report.html").write_text(page, encoding="utf-8")


def _resources(history: History) -> list[Resources]:
    """For each role, its longest-lived process."""

    def course(values: list[float]) -> tuple[float, float, float]:
        return values[len(values) // 4], values[-1], max(values)

    found = []
    for role in sorted({each.role for each in history.samples}):
        [(pid, _)] = Counter(e.pid for e in history.samples if e.role == role).most_common(1)
        own = [each for each in history.samples if each.pid == pid]
        found.append(
            Resources(
                role,
                course([round(each.memory / 2**20, 1) for each in own]),
                course([each.descriptors for each in own]),
                course([each.connections for each in own]),
                own[-1].reconnects,
            )
        )
    return found
