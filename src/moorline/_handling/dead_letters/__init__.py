"""A service's dead letters: read, replay and purge them."""

from moorline._handling.dead_letters.letter import DeadLetter
from moorline._handling.dead_letters.operations import DeadLetters
from moorline._handling.dead_letters.reader import SPARE_DELIVERIES, count_letters

__all__ = ["SPARE_DELIVERIES", "DeadLetter", "DeadLetters", "count_letters"]
