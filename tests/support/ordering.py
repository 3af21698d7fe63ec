"""Events whose numbers show their order: number n has the key n modulo the number of keys."""

import asyncio
import random
from collections import Counter

import moorline


async def publish_in_order(bus, count, keys):
    async def one_key(key):
        for n in range(key, count, keys):
            await bus.publish("e", n, key=str(key))

    await asyncio.gather(*map(one_key, range(keys)))


def overtaken(numbers, count, keys):
    """In what was handled, in that order. A repeat overtakes nothing."""
    following = list(range(keys))
    for n in numbers:
        if n > following[n % keys]:
            yield f"{n} ran before {following[n % keys]}"
        following[n % keys] = max(following[n % keys], n + keys)
    yield from (f"{n} never ran" for n in following if n < count)


class Runs:
    def __init__(self):
        self._numbers, self._running, self._overlaps = [], Counter(), []

    def __len__(self):
        return len(self._numbers)

    def has(self, n):
        return n in self._numbers

    @property
    def went_back(self):
        return sum(a >= b for a, b in zip(self._numbers, self._numbers[1:], strict=False))

    def handler(self, seconds, keys=None, failing=0, is_alive=lambda: True):
        async def handle(n: int, context: moorline.Context):
            key = context.key if keys is None else n % keys
            if self._running[key]:
                self._overlaps.append(f"{n} overlapped another")
            self._running[key] += 1
            try:
                await asyncio.sleep(random.uniform(0, 2 * seconds))
            finally:
                self._running[key] -= 1
            if random.random() < failing or not is_alive():
                raise OSError("on purpose")
            self._numbers.append(n)

        return handle

    def faults(self, count, keys, overlaps=True):
        return [*overtaken(self._numbers, count, keys), *(self._overlaps if overlaps else ())]
