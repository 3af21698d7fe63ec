"""How far a reading of dead letters has come."""

from dataclasses import dataclass
from enum import StrEnum


class Stage(StrEnum):
    WAITING = "waiting for a turn to read"
    READING = "reading"
    GROUPING = "grouping"
    REPLAYING = "replaying"
    PURGING = "purging"
    REWRITING = "rewriting the queue"
    RETURNING = "giving the letters back"


@dataclass(slots=True)
class Progress:
    """The operation writes it, and whoever started that may look at any time."""

    stage: Stage = Stage.WAITING
    done: int = 0
    total: int = 0

    def begin(self, stage: Stage, total: int) -> None:
        self.stage, self.done, self.total = stage, 0, total

    def __str__(self) -> str:
        return f"{self.stage}: {self.done:,} of {self.total:,}" if self.total else self.stage
