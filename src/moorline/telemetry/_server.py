"""Liveness, readiness, metrics and figures over HTTP, from the loop that does the work."""

import asyncio
import logging
from collections.abc import Iterator
from typing import Self

import msgspec
import prometheus_client
from aiohttp import web
from prometheus_client.core import Metric

from moorline._app.bus import Bus
from moorline._errors import ConfigError
from moorline.links import Runner
from moorline.telemetry import _figures, _metrics
from moorline.telemetry._figures import Figures

log = logging.getLogger("moorline")

_FRESH = 1.0  # however many ask, the broker and the database are asked no more often


class StatusServer:
    """Serves while it is entered. Given port 0, it takes a free one and sets ``port``."""

    def __init__(self, subject: Bus | Runner, port: int, host: str = "127.0.0.1") -> None:
        if not isinstance(subject, Bus | Runner):
            raise ConfigError("StatusServer takes an asyncio bus or a links.Runner")
        self.port = port
        self._host = host
        self._subjects = (subject, None) if isinstance(subject, Bus) else (None, subject)
        self._collector = _metrics.Collector(subject) if isinstance(subject, Bus) else None
        self._latest: tuple[float, Figures] | None = None
        self._asking = asyncio.Lock()

    async def __aenter__(self) -> Self:
        app = web.Application()
        app.router.add_get("/", self._index)
        app.router.add_get("/live", self._live)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._serve_metrics)
        app.router.add_get("/status", self._status)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, self._host, self.port).start()
        except (OSError, UnicodeError) as error:
            await self._runner.cleanup()
            raise ConfigError(f"cannot serve status on {self._host}:{self.port}: {error}") from None
        self.port = self._runner.addresses[0][1]
        log.info("status is at http://%s:%d/status", self._host, self.port)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._runner.cleanup()

    async def _index(self, _: web.Request) -> web.Response:
        return web.Response(text="/live\n/ready\n/status\n/metrics\n")

    async def _live(self, _: web.Request) -> web.Response:
        return web.Response(text="live\n")

    async def _ready(self, _: web.Request) -> web.Response:
        problems = _figures.problems(*self._subjects)
        text = "".join(f"{each}\n" for each in problems or ["ready"])
        return web.Response(text=text, status=503 if problems else 200)

    async def _status(self, _: web.Request) -> web.Response:
        body = msgspec.json.encode(await self._figures())
        return web.Response(body=body, content_type="application/json")

    async def _serve_metrics(self, _: web.Request) -> web.Response:
        families = [*_metrics.of_figures(await self._figures())]
        families += self._collector.collect() if self._collector else ()
        body = prometheus_client.generate_latest(_Beside(families))
        return web.Response(
            body=body, headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        )

    async def _figures(self) -> Figures:
        now = asyncio.get_running_loop().time
        async with self._asking:
            if self._latest is None or now() > self._latest[0] + _FRESH:
                figures = await _figures.gather(*self._subjects)
                self._latest = now(), figures
            return self._latest[1]


class _Beside(prometheus_client.CollectorRegistry):
    """Ours, and then the process's and the application's from the default registry."""

    def __init__(self, families: list[Metric]) -> None:
        super().__init__()
        self._families = families

    def collect(self) -> Iterator[Metric]:
        yield from self._families
        ours = {family.name for family in self._families}
        yield from (each for each in prometheus_client.REGISTRY.collect() if each.name not in ours)
