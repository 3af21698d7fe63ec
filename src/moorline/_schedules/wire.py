"""What a schedule keeps on the broker. The names and the record are a stored format."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated

import msgspec

from moorline._broker import declarations
from moorline._broker.queue_spec import QueueSpec
from moorline._core.ids import new_id
from moorline._transport.interface import Feature, Message, Topology

#: The ``type`` of each kind of message.
RECORD, PROBE = "moorline.schedule", "moorline.clock"

_Time = Annotated[datetime, msgspec.Meta(tz=True)]


class Record(msgspec.Struct, kw_only=True):
    format: int = 1
    rule: dict[str, float | str]
    through: _Time  # no tick up to this time is to be started again
    last: _Time | None = None  # the tick that was claimed last
    next: list[_Time] = []
    worker: str = ""
    written: _Time | None = None


class Queues:
    def __init__(self, service: str, schedule: str) -> None:
        name = f"moorline.ticks.{service}.{schedule}"
        to_itself = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": name}
        alone = {"x-single-active-consumer": True, "x-overflow": "reject-publish"}
        self.claims = declarations.quorum(name, alone | to_itself)
        #: Has a copy of the record, since nobody but the leader can read the claims.
        self.status = declarations.quorum(
            f"moorline.schedule.{service}.{schedule}",
            {"x-max-length": 1, "x-overflow": "drop-head"},
        )
        needs = {Feature.SINGLE_ACTIVE: "A schedule needs RabbitMQ"}
        topology = Topology(queues=(self.claims, self.status), needs=needs)
        self.source = QueueSpec(name, topology, probe=True)


def record_for(queue: str, record: Record) -> Message:
    return Message("", queue, msgspec.json.encode(record), new_id(), type=RECORD)


def probe_for(queue: str) -> Message:
    return Message("", queue, b"", new_id(), type=PROBE)


def record_in(message: Message) -> Record | None:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(message.body, type=Record) if message.type == RECORD else None
    return None


def stamp_of(message: Message) -> float | None:
    """When the broker dead-lettered it, in whole seconds since 1970."""
    match message.header("x-death"):
        case [{"time": datetime() as when}, *_] | [{"last-time": datetime() as when}, *_]:
            return when.timestamp() // 1
    return None
