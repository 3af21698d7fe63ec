"""What the status server says of one process."""

import asyncio
from collections.abc import Iterable, Iterator

import prometheus_client
from prometheus_client.core import Metric

from moorline._app.bus import Bus
from moorline.links import Runner
from moorline.telemetry import _figures, _metrics
from moorline.telemetry._figures import Figures

_FRESH = 1.0  # however many ask, the broker and the database are asked no more often


class ProcessReport:
    def __init__(self, subject: Bus | Runner) -> None:
        self._subjects = (subject, None) if isinstance(subject, Bus) else (None, subject)
        self._collector = _metrics.Collector(subject) if isinstance(subject, Bus) else None
        self._latest: tuple[float, Figures] | None = None
        self._asking = asyncio.Lock()

    async def blocked(self) -> list[str]:
        return []  # or this would not run

    async def problems(self) -> list[str]:
        return _figures.problems(*self._subjects)

    async def status(self) -> Figures:
        now = asyncio.get_running_loop().time
        async with self._asking:
            if self._latest is None or now() > self._latest[0] + _FRESH:
                figures = await _figures.gather(*self._subjects)
                self._latest = now(), figures
            return self._latest[1]

    async def metrics(self) -> str:
        return "".join(await self._metrics())

    async def answer(self, question: str) -> object:
        """For a ``GroupReport`` in another process."""
        if question == "metrics":
            return await self._metrics()
        return await (self.status() if question == "status" else self.problems())

    async def _metrics(self) -> tuple[str, str]:
        """Those of the broker and the database, and those of this process and its application."""
        shared = [*_metrics.of_figures(await self.status())]
        own = [*self._collector.collect()] if self._collector else []
        ours = {family.name for family in shared + own}
        own += (each for each in prometheus_client.REGISTRY.collect() if each.name not in ours)
        return exposition(shared), exposition(own)


def exposition(families: Iterable[Metric]) -> str:
    class Given(prometheus_client.CollectorRegistry):
        def collect(self) -> Iterator[Metric]:
            return iter(families)

    return prometheus_client.generate_latest(Given()).decode()
