"""Finds the message that kills its worker, without blaming those that died with it.

A crash returns every message that the worker held, so a count of deliveries cannot tell the guilty
from the innocent. Those that keep coming back move to a queue that is taken one message at a time,
where the innocent are handled. One that comes back there too is run in isolation.
"""

from moorline._broker import declarations
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.session import Session
from moorline._core import header
from moorline._handling.acknowledger import Acknowledger, queue_destination
from moorline._handling.own_copies import OwnCopies
from moorline._handling.scheduler import Job
from moorline._transport.interface import Deliver, Delivery, Topology

#: A message that has come back this often is moved to quarantine.
SUSPECT = 2
#: The same for a call, whose deadline may pass while it waits there.
SUSPECT_CALL = 3
#: The same where order matters. A move breaks it, and clean restarts count as coming back too.
SUSPECT_IN_ORDER = 10


def returns_in_quarantine(delivery: Delivery, quarantined: bool) -> int | None:
    """How often it has come back since it was moved there. None if it never was."""
    stays = header.number(delivery.message.headers, header.QUARANTINED)
    if stays is None and not quarantined:
        return None
    return (stays or 1) - 1 + delivery.redeliveries


def source_for(service: str, name: str) -> QueueSpec:
    dead = declarations.dead_letters(service)
    queue = declarations.quorum(
        f"moorline.quarantine.{name}", declarations.forwarding_to(dead.name)
    )
    return QueueSpec(queue.name, Topology(queues=(dead, queue)), probe=True)


class Quarantine:
    def __init__(
        self, session: Session, service: str, name: str, acknowledger: Acknowledger
    ) -> None:
        self.source = source_for(service, name)
        self.deliver_to: dict[str, Deliver] = {}  # by the queue of origin
        self._destination = queue_destination(self.source.topology.queues[-1])
        self._acknowledger = acknowledger
        self._copies = OwnCopies(session, acknowledger, self.source.queue, self._dispatch)
        self.deliver = self._copies.deliver

    def admit(self, job: Job, origin: str) -> None:
        then = self._copies.begin_move(job.delivery)
        self._acknowledger.set_aside(job, origin, self._destination, {header.RESENT: True}, then)

    def _dispatch(self, delivery: Delivery) -> None:
        origin = header.text(delivery.message.headers, header.QUEUE)
        if origin is None or origin == self.source.queue:
            reason = "it was in quarantine, and does not say which queue it came from"
            self._acknowledger.dead_letter(Job(delivery), self.source.queue, reason)
        elif origin in self.deliver_to:
            self.deliver_to[origin](delivery)
        else:  # another version of the service reads that queue
            stays = {header.QUARANTINED: 1 + (returns_in_quarantine(delivery, True) or 0)}
            self._acknowledger.put_back(Job(delivery), origin, stays)
