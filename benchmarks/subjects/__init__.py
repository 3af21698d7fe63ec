"""Who is measured, and at what. Each subject's module has its settings."""

from typing import NamedTuple

WORK = "calls", "events"


class Subject(NamedTuple):
    module: str
    work: tuple[str, ...] = WORK
    #: Measured at every load by default: the yardsticks, moorline and the fastest peers.
    every_load: bool = False
    #: Why its calls are less safe than the others'.
    less_safe: str = ""
    #: It cannot choose a queue's type, so its virtual host has quorum queues by default.
    quorum_by_default: bool = False
    #: It can neither declare nor choose a virtual host, so these are made in ``/`` as VHOST.NAME.
    queues: tuple[str, ...] = ()


SUBJECTS = {
    "bare pika": Subject("bare_pika", every_load=True),
    "bare pika, joining": Subject("bare_pika_joining", ("calls",), every_load=True),
    "moorline": Subject("with_moorline", every_load=True),
    "moorline, middleware": Subject("with_moorline_middleware", every_load=True),
    "moorline, blocking": Subject("with_moorline_blocking", every_load=True),
    "oslo.messaging on moorline": Subject("with_oslo_on_moorline", every_load=True),
    "aio-pika": Subject(
        "with_aio_pika",
        every_load=True,
        less_safe="has a classic reply queue that dies with its connection",
    ),
    "amqp-rs": Subject(
        "with_amqp_rs",
        every_load=True,
        less_safe="has a classic reply queue that dies with its node",
        quorum_by_default=True,
    ),
    "Celery": Subject(
        "with_celery",
        less_safe="has classic reply queues that die with their connections",
    ),
    "Dramatiq": Subject("with_dramatiq", ("events",), quorum_by_default=True),
    "FastStream": Subject(
        "with_faststream",
        less_safe="uses direct reply-to, which stores nothing and allows one call at a time",
    ),
    "kombu": Subject("with_kombu", ("events",)),
    "oslo.messaging": Subject(
        "with_oslo", less_safe="acknowledges a request before running it, on either driver"
    ),
    "repid": Subject("with_repid", every_load=True, queues=("requests", "replies", "events")),
    "Taskiq": Subject("with_taskiq", ("events",)),
}
