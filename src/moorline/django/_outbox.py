"""The outbox, on Django's connections."""

from typing import Any, Unpack

from asgiref.sync import sync_to_async
from django.db import transaction

from moorline._database.django import borrowed, connection_of
from moorline._events.sending import StoredOptions
from moorline._events.wire import EventOptions
from moorline.django import _settings
from moorline.outbox import _rows, _store


def publish(
    name: str, payload: object = None, *, using: str = "default", **options: Unpack[EventOptions]
) -> str:
    """Store an event for a relay to publish, and return its id.

    In an ``atomic()`` block of that database, it is published if and only if the block commits.
    Outside one, it is committed before this returns.
    """
    return _keep(_rows.of_event(name, payload, options, _settings.read().max_message_size), using)


def send(payload: object, *, using: str = "default", **options: Unpack[StoredOptions]) -> str:
    """As ``publish``, for a message that ``bus.send()`` would send to a queue or an exchange."""
    return _keep(_rows.of_message(payload, options, _settings.read().max_message_size), using)


async def apublish(
    name: str, payload: object = None, *, using: str = "default", **options: Unpack[EventOptions]
) -> str:
    """``publish`` for async code. If it is cancelled, the event may be stored all the same."""
    return await sync_to_async(publish)(name, payload, using=using, **options)


async def asend(
    payload: object, *, using: str = "default", **options: Unpack[StoredOptions]
) -> str:
    """``send`` for async code. If it is cancelled, the message may be stored all the same."""
    return await sync_to_async(send)(payload, using=using, **options)


def _keep(values: dict[str, Any], alias: str) -> str:
    connection = connection_of(alias)
    # As with Model.save(), a failure dooms the block: the data must not commit without its event.
    with transaction.atomic(alias, savepoint=False), borrowed(connection) as db:
        _store.add(db, values)
    return str(values["message_id"])
