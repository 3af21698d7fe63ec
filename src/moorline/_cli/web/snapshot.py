"""From a list of queues to the services that own them, by the names of docs/wire-format.md."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from moorline._broker import delays
from moorline._cli.doctor.findings import Finding
from moorline._cli.web.history import HOUR, History
from moorline._cli.web.listing import DEAD, Figures, Listing
from moorline._handling.service import label_of

_WORKERS = "moorline.workers."
_FORWARDS_TO = "x-dead-letter-routing-key"
_KINDS = "joined", "events", "partition", "requeued", "quarantine", "retry", "ticks"
_SHORTEST_CHART = 120.0


@dataclass(slots=True)
class WorkQueue:
    """A queue that a service's workers consume."""

    figures: Figures
    kind: str  # "requests", "existing", or the second word of its name
    label: str  # the rest of its name, after the service's
    history: History
    chart: str
    patterns: Sequence[str]
    retries: Sequence[Figures]

    @property
    def title(self) -> str:
        if self.kind == "partition":
            return "{} (partition {})".format(*self.label.rsplit(".", 1))
        if self.kind in ("requests", "quarantine"):
            return f"{self.kind} for {self.label}" if self.label else self.kind
        if self.kind == "joined":
            return "joined calls, by the message"
        return f"{self.label} (requeued)" if self.kind == "requeued" else self.label

    @property
    def is_of_interest(self) -> bool:
        is_busy = bool(self.figures.total or self.figures.rate or self.retrying)
        return is_busy or self.kind not in ("joined", "quarantine", "requeued")

    @property
    def retrying(self) -> int | None:
        return total(each.total for each in self.retries)


@dataclass(slots=True)
class ServiceState:
    name: str
    exists: bool = False
    workers: int | None = None
    dead: int | None = None
    queues: list[WorkQueue] = field(default_factory=list)
    schedules: dict[str, Figures] = field(default_factory=dict)  # each one's queue of claims

    @property
    def rates(self) -> list[float | None]:
        """Without the queues whose events only pass on to partitions."""
        split = {q.label.rpartition(".")[0] for q in self.queues if q.kind == "partition"}
        return [q.figures.rate for q in self.queues if q.kind != "events" or q.label not in split]

    @property
    def backlog(self) -> int | None:
        return total(each.figures.ready for each in self.queues)


@dataclass(frozen=True, slots=True)
class Snapshot:
    services: Sequence[ServiceState]
    dead: Mapping[str, int | None]  # by owner, which may be a link or the delays too
    delays: Sequence[Figures]
    chart_span: float
    is_complete: bool
    findings: Sequence[Finding]


_Place = tuple[Figures, ServiceState, str, str]  # a queue, with its service, kind and label


def total(figures: Iterable[float | None]) -> int | None:
    """Of those that are known. None if there are some, and none is."""
    given = list(figures)
    known = [each for each in given if each is not None]
    return round(sum(known)) if known or not given else None


def arrange(
    listing: Listing, told: Collection[str], histories: dict[str, History], now: float
) -> Snapshot:
    """It adds this sample to the ``histories``, and drops those of queues that have gone."""
    queues = {each.name: each for each in listing.queues}
    dead = {name.removeprefix(DEAD): q.total for name, q in queues.items() if name.startswith(DEAD)}
    services = {name: ServiceState(name) for name in sorted({*told, *_service_names(queues, dead)})}
    owned = [(each, *place) for each in listing.queues if (place := _place(each, services))]
    owned = list(_with_existing(owned, listing.queues))
    retries: dict[str, list[Figures]] = {}
    for each in (q for q, _, kind, _ in owned if kind == "retry"):
        retries.setdefault(each.arguments.get(_FORWARDS_TO, ""), []).append(each)
    patterns: dict[str, list[str]] = {}
    for binding in listing.bindings:
        if not (binding.to_exchange or binding.arguments):  # a spare one has an argument
            patterns.setdefault(binding.queue, []).append(binding.key)

    work = [each for each in owned if each[2] not in ("retry", "ticks")]
    for name in histories.keys() - {queue.name for queue, *_ in work}:
        del histories[name]
    for queue, *_ in work:
        histories.setdefault(queue.name, History()).add(queue, now)
    span = min(HOUR, max([_SHORTEST_CHART, *(now - each.start for each in histories.values())]))

    for queue, service, kind, label in sorted(work, key=_order):
        history, bound = histories[queue.name], sorted(patterns.get(queue.name, ()))
        waits = retries.get(queue.name, ())
        service.queues.append(
            WorkQueue(queue, kind, label, history, history.path(span), bound, waits)
        )
    for queue, service, _, label in (each for each in owned if each[2] == "ticks"):
        service.schedules[label] = queue
    for service in services.values():
        presence = queues.get(_WORKERS + service.name)
        service.exists = bool(presence or service.queues or service.name in dead)
        service.dead = dead.get(service.name, 0) if service.exists else None
        service.workers = _workers(presence, service.queues)
    levels = [q for q in listing.queues if q.name.removeprefix(delays.PREFIX).isdecimal()]
    levels = [each for each in levels if each.name.startswith(delays.PREFIX)]
    return Snapshot([*services.values()], dead, levels, span, listing.is_complete, listing.findings)


def _service_names(queues: Collection[str], dead: Iterable[str]) -> Iterator[str]:
    yield from (each.removeprefix(_WORKERS) for each in queues if each.startswith(_WORKERS))
    for name in dead:
        if f"{name}." != delays.PREFIX and f"moorline.{name}.record" not in queues:  # or a link's
            yield name


def _place(
    queue: Figures, services: Mapping[str, ServiceState]
) -> tuple[ServiceState, str, str] | None:
    """Its service, kind and label. Names may have dots, so its dead letters' owner comes first."""
    kind, rest = "requests", queue.name
    if rest.startswith("moorline.") and rest.count(".") > 1:
        _, kind, rest = rest.split(".", 2)
    target = str(queue.arguments.get(_FORWARDS_TO, ""))
    if kind not in (*_KINDS, "requests") or "x-delivery-limit" not in queue.arguments:
        return None
    if kind == "partition" and not target:  # it only counts the workers
        return None
    words = rest.split(".")
    owners = [".".join(words[:count]) for count in range(len(words), 0, -1)]
    if kind == "ticks":  # whose name never ends with the service's
        owners.pop(0)
    for name in (target.removeprefix(DEAD), *owners):
        if name in services and name in owners:
            return services[name], kind, rest[len(name) + 1 :]
    return None


def _with_existing(owned: Iterable[_Place], queues: Iterable[Figures]) -> Iterator[_Place]:
    """A service that consumes somebody else's queue has one of its own, which is named after it."""
    by_label = {label_of(each.name): each for each in queues}
    for queue, service, kind, label in owned:
        existing = by_label.get(label) if kind == "requeued" else None
        if existing:
            yield existing, service, "existing", existing.name
        yield queue, service, kind, existing.name if existing else label


def _order(place: _Place) -> tuple[object, ...]:
    """Requests come first, and a subscription's partitions after it by number."""
    _, _, kind, label = place
    name, _, number = label.rpartition(".") if kind == "partition" else (label, "", "")
    return kind != "requests", kind != "joined", kind == "quarantine", name, len(number), number


def _workers(presence: Figures | None, queues: Sequence[WorkQueue]) -> int | None:
    """A worker that may not consume the queue that counts them still shows on the others."""
    if presence and presence.consumers:
        return presence.consumers
    counts = [each.figures.consumers for each in queues] + [presence.consumers if presence else 0]
    return max(filter(None, counts), default=None if None in counts else 0)
