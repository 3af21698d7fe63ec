"""Transports speak one wire protocol each. They report failure and never retry."""

from moorline._core.clock import Clock
from moorline._transport.interface import Dial


def dialler(scheme: str) -> Dial:
    """The function that opens connections for a URL scheme. Its library is imported on demand."""
    if scheme == "memory":
        from moorline._transport.memory import dial
    elif scheme.startswith("amqp10"):
        from moorline._transport.amqp10.connection import dial
    else:
        from moorline._transport.amqp091.connection import dial
    return dial


def clock_for(scheme: str, host: str) -> Clock:
    if scheme != "memory":
        return Clock()
    from moorline._transport.memory import clock_of

    return clock_of(host)
