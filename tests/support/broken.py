"""Builds that are broken on purpose, for the drill to catch."""

from unittest.mock import patch

from moorline._broker.reconciler import WantedQueue
from moorline._events.processor import EventProcessor
from moorline._rpc.admission import Verdict
from moorline._rpc.receiver import RequestReceiver
from moorline._rpc.resend import CallResend


def early_acknowledgement():
    deliver = EventProcessor.deliver

    def acknowledging(self, delivery, **options):
        delivery.receiver.ack(delivery.tag)
        deliver(self, delivery, **options)

    return [patch.object(EventProcessor, "deliver", acknowledging)]


def no_duplicate_check():
    return [
        patch("moorline._rpc.receiver.verdict", lambda **_: Verdict.RUN),
        patch.object(RequestReceiver, "_is_copy", lambda *_: False),
    ]


def no_rebinding():
    async def nothing(*_): ...

    return [patch.object(WantedQueue, "_run", nothing)]


def no_asking_again():
    return [patch.object(CallResend, "tick", lambda _: False)]


#: Each with a fault that shows it, and a word of the guarantee that it breaks.
BUILDS = [
    (early_acknowledgement, "killed-worker", "confirmed event"),
    (no_duplicate_check, "killed-worker", "never runs twice"),
    (no_rebinding, "deleted-exchange", "restart"),
]
