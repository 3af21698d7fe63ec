import os
import signal
import threading
from contextlib import suppress
from functools import partial

from django.db import IntegrityError, transaction

import moorline
import moorline.django
from tests.django.project.models import Entry
from tests.support.processes import note

books = moorline.Service("books")


@books.on("payment", retry=moorline.Retry(attempts=2, delay=0.01))
def book(number: int, db: moorline.django.Connection, context: moorline.Context) -> None:
    """Its key says what goes wrong, and only at the first attempt."""
    fault = context.key if context.attempt == 1 and not context.redelivered else None
    entry = Entry.objects.using(db.alias).create(number=number)
    moorline.django.publish("booked", number, using=db.alias)
    db.on_commit(partial(note, "booked", number))
    match fault:
        case "raise":
            raise ValueError("on purpose")
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "commit":
            db.commit()
        case "set_rollback":
            transaction.set_rollback(True, db.alias)
        case "swallow":
            with suppress(IntegrityError):
                Entry.objects.using(db.alias).create(id=entry.id, number=number)
        case "hook":
            db.on_commit(lambda: 1 / 0)


@books.method
def enter(number: int, db: moorline.django.Connection) -> int:
    Entry.objects.create(number=number)
    return Entry.objects.filter(number=number).count()


guarded = moorline.Service("guarded")


def first_entry(db: moorline.django.Connection):
    yield Entry.objects.create(number=1)


@guarded.middleware
async def passing(context, call_next):
    return await call_next()


@guarded.method(timeout=30)
def enter_twice(fail: bool, first: Entry = moorline.Depends(first_entry)) -> None:
    Entry.objects.create(number=first.number + 1)
    if fail:
        raise ValueError("on purpose")


journal = moorline.Service("journal")
together = threading.Barrier(10)


@journal.on("plain", retry=moorline.Retry(attempts=1), concurrency=10)
def plain(number: int) -> None:
    together.wait(30)  # so that ten threads have a connection each
    Entry.objects.create(number=number)
    note("entered", number)


@journal.on("async", retry=moorline.Retry(attempts=1))
async def with_async_orm(number: int) -> None:
    await Entry.objects.acreate(number=number)
    note("entered", number)


bulk = moorline.Service("bulk")


@bulk.on("payment", batch=8, retry=moorline.Retry(attempts=1))
def book_all(numbers: list[int], db: moorline.django.Connection) -> None:
    Entry.objects.bulk_create(Entry(number=number) for number in numbers)
    db.on_commit(partial(note, "booked", max(numbers)))
    if 3 in numbers:
        raise ValueError("on purpose")
