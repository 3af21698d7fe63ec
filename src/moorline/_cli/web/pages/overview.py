"""Whether work is moving, what is stuck, and why."""

from collections.abc import Iterator

from aiohttp import web

from moorline._cli.web import problems
from moorline._cli.web.console import Console, console_of
from moorline._cli.web.listing import Figures
from moorline._cli.web.problems import Problem
from moorline._cli.web.render import page
from moorline._cli.web.snapshot import ServiceState, total

# The doctor's findings that each sample has afresh, and in more detail.
_SAMPLED = "nodes", "alarms", "backlog", "dead letters"


def install(app: web.Application) -> None:
    app.router.add_get("/", _overview)
    app.router.add_get("/status", _status)


async def _overview(request: web.Request) -> web.Response:
    console, search = console_of(request), request.query.get("q", "").strip()
    snapshot = console.broker.value
    found = sorted(_problems(console), key=lambda each: each.level != "problem")
    levels = {each.subject: each.level for each in reversed(found)}

    def urgency(service: ServiceState) -> tuple[bool, bool]:
        own = {levels.get(service.name), *(levels.get(q.figures.name) for q in service.queues)}
        return "problem" not in own, "warning" not in own and not service.dead

    services = snapshot.services if snapshot else []
    figures = [queue.figures for each in services for queue in each.queues] or [Figures("", {})]
    return page(
        request,
        "overview.html",
        snapshot=snapshot,
        problems=found,
        advice=list(_of_doctor(console, "warning")),
        levels=levels,
        search=search,
        services=sorted((each for each in services if _has(each, search)), key=urgency),
        totals={
            "Workers": total(each.workers for each in services),
            "Waiting": total(each.ready for each in figures),
            "With workers": total(each.held for each in figures),
            "Finished a second": total([None, *(rate for s in services for rate in s.rates)]),
            "Dead letters": total(each.dead for each in services),
        },
    )


async def _status(request: web.Request) -> web.Response:
    return page(request, "status.html")


def _problems(console: Console) -> Iterator[Problem]:
    """Nothing is concluded from figures that are old."""
    broker = console.broker
    if cause := console.why_stale:
        cure = "Check that it is up, and the URL and login. The console keeps trying."
        yield Problem("problem", "The broker cannot be reached", cure, cause)
    elif broker.value:
        yield from problems.of_findings(broker.value.findings)
        yield from _of_doctor(console, "problem")
        yield from problems.of_services(broker.value, console.links)
    for name, outbox in console.outboxes.items():
        yield from problems.of_outbox(name, outbox.value, outbox.trouble)
    for name, link in console.links.items():
        yield from problems.of_link(name, link.value, link.trouble)


def _of_doctor(console: Console, level: str) -> Iterator[Problem]:
    """While the management API fails, the sample says so."""
    is_working = console.broker.value and console.broker.value.is_complete
    found = console.doctor.value or () if is_working else ()
    return problems.of_findings(f for f in found if f.level == level and f.check not in _SAMPLED)


def _has(service: ServiceState, text: str) -> bool:
    names = service.name, *(each.label for each in service.queues)
    return any(text.casefold() in each.casefold() for each in names)
