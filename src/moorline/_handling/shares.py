"""How many of a subscription's queues each of its workers is to have. No I/O."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Share:
    """Workers know only how many they are, and how many have less than the least share."""

    queues: int
    workers: int
    held: int  # by this one
    others_short: bool

    @property
    def is_short(self) -> bool:
        return self.held < self.queues // self.workers

    @property
    def room(self) -> int:
        """How many free ones it is to take, or if negative, how many of its own to give up."""
        least, spare = divmod(self.queues, self.workers)
        return least + (bool(spare) and not self.others_short) - self.held
