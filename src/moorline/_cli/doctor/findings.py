"""What a check says."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from moorline._cli.output import print_json, printable

Level = Literal["ok", "warning", "problem"]

_NAMED = 5


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    check: str
    text: str
    cure: str | None = None
    subjects: tuple[str, ...] = ()


def about(subjects: Iterable[str], level: Level, check: str, text: str, cure: str) -> Finding:
    """One finding for any number of like cases, which says so if there are none."""
    if not (names := tuple(sorted(subjects))):
        return Finding("ok", check, f"no {text}")
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return Finding(level, check, f"{text}: {', '.join(names[:_NAMED])}{more}", cure, names)


def print_findings(findings: list[Finding], as_json: bool, in_full: bool = False) -> None:
    """``in_full`` lists every subject, where the text has only the first few."""
    if as_json:
        print_json(findings, compact=True)
        return
    for each in findings:
        listed = each.subjects if in_full else ()
        text = each.text.rpartition(f": {listed[0]}")[0] + ":" if listed else each.text
        lines = (*(f"  {name}" for name in listed), *([f"→ {each.cure}"] if each.cure else []))
        print(f"{each.level:8} {printable(text)}")
        for line in lines:
            print(f"{'':8} {printable(line)}")
