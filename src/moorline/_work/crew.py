"""What a worker's responder and consumers share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from moorline._session.session import Session
from moorline._work.isolation import Isolation
from moorline._work.once import Once
from moorline._work.presence import Presence
from moorline._work.runner import Runner
from moorline._work.settler import Settler

if TYPE_CHECKING:
    from moorline._bus import Bus


@dataclass(frozen=True, slots=True)
class Crew:
    bus: "Bus"  # only to pass on to handlers
    session: Session
    runner: Runner
    settler: Settler
    isolation: Isolation
    presence: Presence
    inbox: Once | None
