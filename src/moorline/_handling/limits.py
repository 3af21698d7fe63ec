"""How much work a consumer takes, and how fast."""

import math
from dataclasses import dataclass

from moorline._core.numbers import seconds, whole_number
from moorline._errors import ConfigError

MAX_CONCURRENCY = 10_000
BATCH_WAIT = 0.1
_MAX_PREFETCH = 65_535
_BROKERS_TIMEOUT = 1800.0  # RabbitMQ's default for consumer_timeout
_MIN_RATE, _MAX_RATE = 1e-6, 100_000


@dataclass(frozen=True, slots=True)
class ConsumerLimits:
    concurrency: int
    prefetch: int | None  # if the user gave one
    consumer_timeout: float | None
    batch: int | None = None  # with it, concurrency and rate count batches
    batch_wait: float = BATCH_WAIT
    rate: float | None = None

    def __post_init__(self) -> None:
        whole_number("concurrency", self.concurrency, MAX_CONCURRENCY)
        if self.prefetch is not None:
            whole_number("prefetch", self.prefetch, _MAX_PREFETCH)
        if self.consumer_timeout is not None:
            seconds("consumer_timeout", self.consumer_timeout)
        if self.batch and self.prefetch and self.prefetch < self.batch:
            raise ConfigError(f"prefetch={self.prefetch} could never fill batch={self.batch}")
        if self.batch_wait != 0:
            seconds("batch_wait", self.batch_wait)
        is_number = isinstance(self.rate, int | float) and not isinstance(self.rate, bool)
        if self.rate is not None and not (is_number and _MIN_RATE <= self.rate <= _MAX_RATE):
            raise ConfigError(
                f"rate must be a number of starts a second, from {_MIN_RATE:f} to {_MAX_RATE}, "
                f"not {self.rate!r}"
            )
        longest = (self.consumer_timeout or _BROKERS_TIMEOUT) / 2
        if max(self.batch_wait if self.batch else 0, 2 / (self.rate or math.inf)) > longest:
            raise ConfigError(
                "with this batch_wait or rate an event would wait in a worker for over "
                f"{longest:g} s, and the broker would take it back. Raise consumer_timeout"
            )

    def prefetch_for(self, *, reads_ahead: bool) -> int:
        """A message that waits in a worker is kept from idle ones, and a crash marks it as run.

        This cannot follow the load: a quorum queue replaces each message that is acknowledged, even
        past a smaller prefetch, unless the consumer is cancelled, which is unsafe while it works.
        """
        runs = self.concurrency * (2 if reads_ahead else 1)
        if self.rate is not None:  # those of one second, and the next
            runs = min(runs, math.ceil(self.rate) + 1)
        return self.prefetch or min(runs * (self.batch or 1), _MAX_PREFETCH)
