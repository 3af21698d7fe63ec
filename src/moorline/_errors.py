"""Every error that moorline raises. The branch tells the caller what is safe to do next.

MoorlineError
├── NotSent                      certainly did not happen: safe to try again
│   ├── Undeliverable            no queue would take it
│   ├── Rejected                 the broker refused it
│   ├── TooLarge                 over the limit on size or nesting
│   ├── InvalidMessage           cannot be put on the wire
│   ├── Suspended                the outbox takes no events for now
│   ├── BusClosed                also a ConfigError
│   └── NotSentTimeout           also a TimeoutError
├── OutcomeUnknown               may have happened
│   └── OutcomeUnknownTimeout    also a TimeoutError
├── RemoteError                  the worker answered with a failure
│   ├── NoSuchMethod
│   ├── UnsupportedVersion
│   ├── InvalidArguments
│   └── InvalidResult
├── DatabaseError                the outbox's or inbox's database failed
└── ConfigError                  will not work until something is changed
"""


class MoorlineError(Exception):
    """The root of moorline's errors."""


class ConfigError(MoorlineError):
    """A URL, credential, option, handler or existing queue is wrong. Trying again will not help."""


class MissingExtra(ConfigError, ImportError):
    def __init__(self, package: str, extra: str) -> None:
        super().__init__(f"{package} is not installed: install moorline with its [{extra}] extra")


class DatabaseError(MoorlineError):
    """The database failed, for the reason in ``__cause__``. If mid-commit, that may have worked."""


class NotSent(MoorlineError):
    """The message did not take effect, so it is safe to send it again."""


class Undeliverable(NotSent):
    """No queue is there to hold the message."""


class Rejected(NotSent):
    """The broker refused the message, usually because a queue is full.

    An event goes to many queues, and those with room did take it. Publish it again with the same
    ``id`` so that their handlers can tell.
    """


class TooLarge(NotSent):
    """The message is over the limit on size or nesting."""


class InvalidMessage(NotSent):
    """A name, header or value cannot be put on the wire."""


class Suspended(NotSent):
    """The outbox is in suspend mode, which ends by itself."""


class BusClosed(NotSent, ConfigError):
    """The bus is closed, or is closing."""

    def __init__(self, message: str = "the bus is closed") -> None:
        super().__init__(message)


class NotSentTimeout(NotSent, TimeoutError):
    """The deadline passed before the message could be written to a broker."""


class OutcomeUnknown(MoorlineError):
    """The message may or may not have taken effect."""


class OutcomeUnknownTimeout(OutcomeUnknown, TimeoutError):
    """The deadline passed after the message was written, with no confirm or no reply."""


class RemoteError(MoorlineError):
    """The worker answered with a failure. The remote exception is described, never rebuilt."""

    def __init__(self, exc_type: str, message: str, module: str = "", traceback: str = "") -> None:
        super().__init__(exc_type, message, module, traceback)
        self.exc_type = exc_type
        self.message = message
        self.module = module
        self.traceback = traceback
        self._fields: dict[str, object] = {}  # on the wire, for oslo.messaging to rebuild it from

    def __str__(self) -> str:
        return f"{self.exc_type}: {self.message}"


class NoSuchMethod(RemoteError):
    """The service has no method of that name. Nothing ran."""


class UnsupportedVersion(RemoteError):
    """The service does not serve that version in that namespace. Nothing ran."""


class InvalidArguments(RemoteError):
    """The arguments do not fit the method's annotations. Nothing ran."""


class InvalidResult(RemoteError):
    """The method ran, but its result does not fit its annotation or cannot be sent."""
