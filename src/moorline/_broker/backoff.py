"""How long to wait before trying again."""

import asyncio
import random

FIRST = 0.05
LONGEST = 3.0

# What lasted this long worked; what ended sooner counts as one more failure.
_PROVEN = 1.0


def delay(failures: int, chance: float, longest: float = LONGEST) -> float:
    """Doubles up to a cap. ``chance``, from 0 to 1, spreads clients over the upper half."""
    return min(longest, FIRST * 2.0 ** min(failures, 32)) * (1 + chance) / 2


class Backoff:
    def __init__(self) -> None:
        self._failures = 0

    async def wait(self, lasted: float = 0.0) -> None:
        """Pause after a failure of something that had worked for ``lasted`` seconds."""
        if lasted > _PROVEN:
            self._failures = 0
        else:
            self._failures += 1
            await asyncio.sleep(delay(self._failures - 1, random.random()))
