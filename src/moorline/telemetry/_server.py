"""Liveness, readiness, metrics and figures over HTTP, from the loop that does the work."""

import logging
from typing import Protocol, Self

import msgspec
import prometheus_client
from aiohttp import web

from moorline._app.bus import Bus
from moorline._errors import ConfigError
from moorline.links import Runner
from moorline.telemetry._report import ProcessReport

log = logging.getLogger("moorline")


class Report(Protocol):
    async def blocked(self) -> list[str]:
        """Why it is not live."""

    async def problems(self) -> list[str]:
        """Why it is not ready."""

    async def status(self) -> object: ...

    async def metrics(self) -> str: ...


class ReportServer:
    def __init__(self, report: Report, port: int, host: str) -> None:
        self.port = port
        self._host = host
        self._report = report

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
        return _verdict(await self._report.blocked(), "live")

    async def _ready(self, _: web.Request) -> web.Response:
        return _verdict(await self._report.problems(), "ready")

    async def _status(self, _: web.Request) -> web.Response:
        body = msgspec.json.encode(await self._report.status())
        return web.Response(body=body, content_type="application/json")

    async def _serve_metrics(self, _: web.Request) -> web.Response:
        body = (await self._report.metrics()).encode()
        return web.Response(
            body=body, headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        )


class StatusServer(ReportServer):
    """Serves while it is entered. Given port 0, it takes a free one and sets ``port``."""

    def __init__(self, subject: Bus | Runner, port: int, host: str = "127.0.0.1") -> None:
        if not isinstance(subject, Bus | Runner):
            raise ConfigError("StatusServer takes an asyncio bus or a links.Runner")
        super().__init__(ProcessReport(subject), port, host)


def _verdict(problems: list[str], otherwise: str) -> web.Response:
    text = "".join(f"{each}\n" for each in problems or [otherwise])
    return web.Response(text=text, status=503 if problems else 200)
