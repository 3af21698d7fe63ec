"""When a message whose handler has failed is tried again."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from moorline._core.numbers import seconds, whole_number
from moorline._errors import ConfigError

Kinds = Sequence[type[BaseException]]


class RetryLater(Exception):
    """Raised by a handler, to be run again after so many seconds. That uses up no attempt."""

    def __init__(self, delay: float) -> None:
        super().__init__(delay)
        self.delay = seconds("the delay of RetryLater", delay)


class GiveUp(Exception):
    """Raised by a handler, to have its message dead-lettered now, with that reason."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Retry:
    """``attempts`` counts the first run too. Delays grow by ``factor``, up to ``max_delay``.

    Only the exceptions in ``on`` are retried, if that is given, and none in ``never``. ``jitter``
    is the fraction by which each delay may be shorter, at random.
    """

    attempts: int = 5
    delay: float = 1.0
    factor: float = 4.0
    max_delay: float = 3600.0
    jitter: float = 0.0
    on: Kinds | None = None
    never: Kinds = ()

    def __post_init__(self) -> None:
        whole_number("attempts", self.attempts, 1_000_000)
        seconds("delay", self.delay)
        seconds("max_delay", self.max_delay)
        if not isinstance(self.factor, int | float) or not 1 <= self.factor <= 1000:
            raise ConfigError(f"factor must be from 1 to 1000, not {self.factor!r}")
        if not isinstance(self.jitter, int | float) or not 0 <= self.jitter <= 1:
            raise ConfigError(f"jitter must be a fraction from 0 to 1, not {self.jitter!r}")
        object.__setattr__(self, "never", exception_classes("never", self.never))
        if self.on is not None:
            object.__setattr__(self, "on", exception_classes("on", self.on))

    def verdict(self, error: BaseException | None, attempt: int) -> "Again | None":
        """None if the message is to be dead-lettered."""
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]  # as from a task group
        if isinstance(error, RetryLater):
            return Again(error.delay, attempt, is_regular=False)
        wanted = error is None or self.on is None or isinstance(error, tuple(self.on))
        if isinstance(error, (GiveUp, *self.never)) or not wanted:
            return None
        if (wait := self.delay_after(attempt)) is None:
            return None
        return Again(wait * (1 - self.jitter * random.random()), attempt + 1, not self.jitter)

    @property
    def delays(self) -> set[float]:
        """All the regular ones that it can give."""
        found: set[float] = set()
        if self.jitter:
            return found
        for attempt in range(1, self.attempts if self.factor > 1 else min(2, self.attempts)):
            found.add(wait := self.delay_after(attempt) or 0)
            if wait >= self.max_delay:
                break
        return found

    def delay_after(self, attempt: int) -> float | None:
        """Seconds from the failure of ``attempt`` to the next, or None if that was the last."""
        if attempt >= self.attempts:
            return None
        try:
            wait = self.delay * float(self.factor) ** (attempt - 1)
        except OverflowError:
            return self.max_delay
        # Each distinct delay is a queue on the broker, so growing delays keep two digits.
        return min(self.max_delay, wait if wait == self.delay else float(f"{wait:.2g}"))


@dataclass(frozen=True, slots=True)
class Again:
    delay: float
    attempt: int  # the number of the next run
    is_regular: bool  # it is one of a few delays, and so can have a queue of its own


def exception_classes(name: str, given: object) -> tuple[type[Any], ...]:
    kinds = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in kinds):
        raise ConfigError(f"{name} takes a list of exception classes, not {given!r:.100}")
    return kinds
