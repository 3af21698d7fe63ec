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
        self._links: dict[str, tuple[LinkSupervisor, asyncio.Task[None]]] = {}
        self._changing = asyncio.Lock()
        self._stopped = False

    @property
    def states(self) -> dict[str, str]:
        return {name: each.state for name, (each, _) in self._links.items()}

    @property
    def refusals(self) -> dict[str, ConfigError]:
        """By link, why a broker will not have it. It is tried again every 30 seconds."""
        return {name: each.refusal for name, (each, _) in self._links.items() if each.refusal}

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
            for name, (each, _) in self._links.items():
                if name in wanted and not each.refusal:
                    _check_change(each.link, wanted[name])
            await self._end(
                {
                    name: each.link.cleanup != "never" and name not in wanted
                    for name, (each, _) in self._links.items()
                    if each.link != wanted.get(name) or each.refusal
                }
            )
            for name in [name for name in wanted if name not in self._links]:
                self.left_behind.pop(name, None)
                link = LinkSupervisor(wanted[name], self._grace)
                self._links[name] = link, self._supervisor.start(f"link {name}", link.run)

    async def stop(self) -> None:
        """Cancelling this cuts the grace period short."""
        self._stopped = True
        try:
            async with self._changing:
                await self._end(
                    {n: each.link.cleanup == "on-stop" for n, (each, _) in self._links.items()}
                )
        finally:
            await self._supervisor.stop()

    async def _end(self, clean: dict[str, bool]) -> None:
        for name in clean:
            self._links[name][0].stop(clean[name])
        if clean:
            await asyncio.wait([self._links[name][1] for name in clean])
        for name in clean:
            if (left := self._links.pop(name)[0].left_behind) is not None:
                self.left_behind[name] = left


def _check_change(old: Link, new: Link) -> None:
    for key in ("expires", "message_ttl"):
        if getattr(old, key) != getattr(new, key):
            raise ConfigError(
                f"link {new.name!r}: {key} is part of its buffer. Remove the link first, or give "
                "it another name"
            )
