"""What is wrong, in words that name the cause and the next step. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from moorline._cli.doctor.findings import Finding, Level
from moorline._cli.web.render import count, duration, number, url
from moorline._cli.web.snapshot import ServiceState, Snapshot, WorkQueue

if TYPE_CHECKING:
    from moorline import links, outbox

# An ordered queue has no consumer between two workers' turns, and a restart takes a moment.
_UNCONSUMED, _STALLED = 15.0, 10.0
_STILL = 120.0
_MANY_RETRIES = 20

_OF_OUTBOXES = {
    "no-relay": ("no relay is running", "Start one with moorline relay."),
    "broker-down": ("its relay cannot reach the broker", "It goes on by itself once it can."),
    "flow-stopped": (
        "the broker turns its events away",
        "Look for a full queue or an alarm. The relay goes on by itself once that is gone.",
    ),
}
_OF_LINKS = {
    "no-runner": ("has no runner", "Start one with moorline link run."),
    "stopped": ("is stopped", "Start it with moorline link run."),
    "downstream-down": ("cannot reach its downstream broker", "It goes on once that is back."),
    "flow-stopped": ("is held back by a broker", "Look for a full queue or an alarm."),
    "retrying": ("fails, and keeps trying", "Read its runner's log."),
    "refused": ("is refused by a broker", "Check its login and its settings."),
    "unresponsive": ("has a runner that records nothing", "Look for an alarm upstream."),
}


@dataclass(frozen=True, slots=True)
class Problem:
    level: Level
    text: str
    cure: str = ""
    cause: str | None = None  # in the words of a broker, a database or a runner
    command: str | None = None
    link: tuple[str, str] | None = None  # its text and address
    subject: str | None = None  # the service or queue


def of_findings(findings: Iterable[Finding]) -> Iterator[Problem]:
    for each in (each for each in findings if each.level != "ok"):
        text, cure = each.text[0].upper() + each.text[1:], each.cure or ""
        if cure.startswith("rabbitmq"):
            yield Problem(each.level, text, "To put it right, run:", command=cure)
        else:
            yield Problem(each.level, text, cure and f"{cure}.")


def of_services(snapshot: Snapshot, links: Iterable[str]) -> Iterator[Problem]:
    """The dead letters of these links are their parked messages, which ``of_link`` tells of."""
    told = {f"link.{name}" for name in links}
    for service in snapshot.services:
        yield from _of_service(service)
    for name, letters in snapshot.dead.items():
        if letters and name not in told:
            yield Problem(
                "warning",
                f"{name} has {count(letters, 'dead letter')}",
                "Read why they failed, fix the cause, and replay them.",
                link=("See the dead letters", url("/dead", service=name)),
            )


def _of_service(service: ServiceState) -> Iterator[Problem]:
    name, waiting = service.name, service.backlog
    if not service.exists:
        cure = "Check its name and the virtual host, or start its first worker."
        yield Problem("warning", f"{name} has never run on this broker", cure, subject=name)
    elif service.workers == 0:
        text = f"{name} has no worker"
        text += f", and {count(waiting, 'message is', 'messages are')} waiting" if waiting else ""
        cure = "Start one with moorline run. If one should be running, its log says why it is not."
        yield Problem("problem" if waiting else "warning", text, cure, subject=name)
    else:
        yield from filter(None, (_of_queue(name, each) for each in service.queues))


def _of_queue(service: str, queue: WorkQueue) -> Problem | None:
    history, figures, title = queue.history, queue.figures, queue.title
    backlog = count(figures.total or 0, "message")
    level: Level = "warning"
    if history.unconsumed_for >= _UNCONSUMED:
        level = "problem"
        text = f"no worker consumes the queue of {title}, which has {backlog} waiting"
        cure = (
            f"Start the worker with --server {queue.label}."
            if queue.kind == "requests" and queue.label
            else "The workers that run have no such handler. Deploy one that has, or remove an "
            "old subscription with moorline topology prune."
        )
    elif history.still_for >= _STILL:
        level = "problem" if figures.ready else "warning"  # or it may be one long job
        text = f"the queue of {title} has not moved for {duration(history.still_for)}"
        cure = (
            f"It has {backlog}. Look in the workers' logs for a handler that hangs, or an ordered "
            "event that waits for its retry."
        )
    elif (growth := history.growth) is not None:
        text = f"the backlog of {title} grows by {number(growth)} a minute"
        cure = f"It has {backlog}. Add workers or concurrency, or find what slows it down."
    elif (retrying := queue.retrying or 0) >= _MANY_RETRIES:
        text = f"{title} has failed on {count(retrying, 'event')}, which wait for another attempt"
        cure = "The workers' logs say why. Those that keep failing become dead letters."
    else:
        return None
    return Problem(level, f"{service}: {text}", cure, subject=queue.figures.name)


def of_outbox(name: str, status: "outbox.Status | None", trouble: str | None) -> Iterator[Problem]:
    link = "See the outbox", "/outboxes"
    if trouble:
        cure = "Check that the database is up, and that the console's login may read it."
        yield Problem("problem", f"The outbox {name} cannot be read", cure, trouble, link=link)
    if trouble or status is None:
        return
    if status.state in _OF_OUTBOXES and (status.stalled_for >= _STALLED or not status.relay):
        why, cure = _OF_OUTBOXES[status.state]
        text = f"The outbox {name} is stalled: {why}"
        if status.backlog:
            waiting = count(status.backlog, "event is", "events are")
            cure += f" {waiting} waiting, the oldest for {duration(status.oldest_age)}."
        cause = status.last_error if status.relay else None
        yield Problem("problem" if status.backlog else "warning", text, cure, cause, link=link)
    if status.waiting:
        text = f"The outbox {name} has {count(status.waiting, 'event')} without a subscriber"
        cure = "Start the service that handles them. Later events with the same keys wait too."
        yield Problem("warning", text, cure, link=link)
    if status.parked:
        text = f"The outbox {name} has {count(status.parked, 'parked event')}"
        yield Problem("warning", text, "Read why, fix the cause, and send them again.", link=link)


def of_link(name: str, status: "links.Status | None", trouble: str | None) -> Iterator[Problem]:
    link = "See the link", "/links"
    if trouble:
        cure = "Check that its upstream broker is up, and the link's URL and login."
        yield Problem("problem", f"The link {name} cannot be read", cure, trouble, link=link)
    if trouble or status is None:
        return
    if status.state in _OF_LINKS:
        what, cure = _OF_LINKS[status.state]
        if status.backlog:
            cure += f" {count(status.backlog, 'message is', 'messages are')} waiting."
        cause = status.last_error if status.runner else None
        yield Problem("problem", f"The link {name} {what}", cure, cause, link=link)
    if status.parked:
        text = f"The link {name} has {count(status.parked, 'parked message')}"
        link = "See them", url("/dead", service=f"link.{name}")
        yield Problem("warning", text, "Read why, fix the cause, and replay them.", link=link)
