"""What a codec is, to a user and to moorline."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from moorline import _json
from moorline._codecs.limits import body_of
from moorline._core import header
from moorline._transport.interface import Message

_PICKLES = ("application/x-python-serialize", "application/python-pickle")

NO_PICKLE = "moorline never unpickles, since that would run its sender's code"


class Codec(ABC):
    """A format of your own. Its methods run on the event loop, so they must not block."""

    content_type: str = "application/octet-stream"

    @abstractmethod
    def encode(self, value: Any) -> bytes:
        """If it raises, nothing is sent and the sender gets ``InvalidMessage``."""

    @abstractmethod
    def decode(self, body: bytes, annotation: Any) -> Any:
        """An instance of the handler's ``annotation``, or plain values to be converted to it.

        If it raises, the message is dead-lettered with that reason.
        """


@dataclass(slots=True)
class Contents:
    name: str | None  # None leaves it to the message's properties
    id: str | None
    payload: Any
    metadata: dict[str, Any] = field(default_factory=dict)  # shown among its headers
    request_context: dict[str, Any] = field(default_factory=dict)
    reread: _json.Reread | None = None  # the payload
    source: str | None = None  # within which its id is unique

    def headers(self, message: Message) -> dict[str, Any]:
        return header.users(message.headers) | self.metadata


class MessageCodec(ABC):
    """It may use a message's headers and properties too."""

    name: str
    content_type: str
    is_for_tasks = False  # its payload is a call's arguments

    def body_of(self, message: Message, max_size: int) -> bytes:
        """No longer compressed. Raises ``Malformed``."""
        return body_of(message, max_size)

    @abstractmethod
    def write(self, message: Message, payload: Any) -> None:
        """Give a body to a message that has its id, name and headers. Raises ``NotSent``."""

    @abstractmethod
    def read(self, message: Message, body: bytes) -> Contents:
        """``body`` is what ``body_of`` gave. Raises ``Malformed``."""

    def converter(self, annotation: Any, where: str) -> _json.Converter:
        """Raises ``ConfigError`` for a type that no message could be converted to."""
        return _json.converter(annotation, where)

    def __repr__(self) -> str:
        return f"<the {self.name} codec>"


def media_type(message: Message) -> str:
    """Its content type without parameters. A pickle is refused."""
    found = str(message.content_type or "").partition(";")[0].strip().lower()
    if found in _PICKLES:
        raise _json.Malformed(f"it is a pickle, and {NO_PICKLE}")
    return found
