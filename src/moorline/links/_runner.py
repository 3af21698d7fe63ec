"""The owner of a process's links."""

import asyncio
from collections.abc import Iterable
from typing import Self

from moorline._broker import supervisor
from moorline._core.numbers import seconds
from moorline._errors import ConfigError
from moorline.links._config import Link, distinct
from moorline.links._supervisor import LinkSupervisor

DEFAULT_GRACE = 10.0


class Runner:
    """Runs links while it is entered. One that crashes restarts alone, and none outlives it.

    ``grace`` is how long a stopping link may spend on settling and cleaning up.
    """

    def __init__(self, links: Iterable[Link], *, grace: float = DEFAULT_GRACE) -> None:
        #: By link, what a clean-up could not delete, and why.
        self.left_behind: dict[str, str] = {}
        self._initial = distinct(links)
        self._grace = seconds("grace", grace)
        self._supervisor = supervisor.Supervisor()
        self._supervised: dict[str, tuple[LinkSupervisor, asyncio.Task[None]]] = {}
        self._changing = asyncio.Lock()
        self._stopped = False

    @property
    def states(self) -> dict[str, str]:
        return {name: supervised.state for name, (supervised, _) in self._supervised.items()}

    @property
    def refusals(self) -> dict[str, ConfigError]:
        """By link, why a broker will not have it. It is tried again every 30 seconds."""
        return {
            name: supervised.refusal
            for name, (supervised, _) in self._supervised.items()
            if supervised.refusal
        }

    async def __aenter__(self) -> Self:
        await self.update(self._initial)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    async def update(self, links: Iterable[Link]) -> None:
        """Run these links from now on. Those that are the same as before are not touched."""
        wanted = {link.name: link for link in distinct(links)}
        async with self._changing:
            if self._stopped:
                raise ConfigError("the runner has been stopped")
            for name, (supervised, _) in self._supervised.items():
                if name in wanted and not supervised.refusal:
                    _check_change(supervised.link, wanted[name])
            await self._end(
                {
                    name: supervised.link.cleanup != "never" and name not in wanted
                    for name, (supervised, _) in self._supervised.items()
                    if supervised.link != wanted.get(name) or supervised.refusal
                }
            )
            for name in [name for name in wanted if name not in self._supervised]:
                self.left_behind.pop(name, None)
                supervised = LinkSupervisor(wanted[name], self._grace)
                self._supervised[name] = (
                    supervised,
                    self._supervisor.start(f"link {name}", supervised.run),
                )

    async def stop(self) -> None:
        """Cancelling this cuts the grace period short."""
        self._stopped = True
        try:
            async with self._changing:
                await self._end(
                    {
                        n: supervised.link.cleanup == "on-stop"
                        for n, (supervised, _) in self._supervised.items()
                    }
                )
        finally:
            await self._supervisor.stop()

    async def _end(self, clean: dict[str, bool]) -> None:
        for name in clean:
            self._supervised[name][0].stop(clean[name])
        if clean:
            await asyncio.wait([self._supervised[name][1] for name in clean])
        for name in clean:
            if (left := self._supervised.pop(name)[0].left_behind) is not None:
                self.left_behind[name] = left


def _check_change(old: Link, new: Link) -> None:
    for key in ("expires", "message_ttl"):
        if getattr(old, key) != getattr(new, key):
            raise ConfigError(
                f"link {new.name!r}: {key} is part of its buffer. Remove the link first, or give "
                "it another name"
            )
