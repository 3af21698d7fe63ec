"""Services with one schedule, and hosts whose clocks are wrong."""

import itertools

import moorline

CLAIMS, STATUS = "moorline.ticks.s.job", "moorline.schedule.s.job"


def ticking(ticks, when=60, then=None, **options):
    """``when`` is an interval or a cron expression. Each run notes its tick and awaits ``then``."""
    service = moorline.Service("s")

    @(service.cron if isinstance(when, str) else service.every)(when, **options)
    async def job(context: moorline.Context):
        ticks.append(context.tick)
        if then is not None:
            await then()

    return service


def gaps(ticks):
    return [round(b.timestamp() - a.timestamp(), 3) for a, b in itertools.pairwise(ticks)]


class WrongClock:
    def __init__(self, bus, ahead):
        session = bus._opened[0]
        self.ahead, self._true, session.clock = ahead, session.clock, self

    def time(self):
        return self._true.time() + self.ahead

    def __getattr__(self, name):
        return getattr(self._true, name)
