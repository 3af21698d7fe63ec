"""What a worker's RPC server and event processors share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from moorline._broker.session import Session
from moorline._handling.acknowledger import Acknowledger
from moorline._handling.isolation import Isolation
from moorline._handling.once import InboxProtocol
from moorline._handling.presence import Presence
from moorline._handling.runner import Runner

if TYPE_CHECKING:
    from moorline._app.bus import Bus


@dataclass(frozen=True, slots=True)
class WorkerContext:
    bus: "Bus"  # only to pass on to handlers
    session: Session
    runner: Runner
    acknowledger: Acknowledger
    isolation: Isolation
    presence: Presence
    inbox: InboxProtocol | None
