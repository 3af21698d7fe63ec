"""What a check says."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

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
