"""The inbox's transaction as an ``atomic()`` block, for handlers that write with Django's ORM."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from django.db import connections, transaction

from moorline._database.django import borrowed
from moorline._database.django_urls import alias_of
from moorline._database.engines import Database
from moorline._errors import ConfigError
from moorline.inbox._transactions import Transaction

log = logging.getLogger("moorline")


def transactions_in(database: Database) -> Callable[..., Transaction]:
    alias = alias_of(database.url)
    if not connections[alias].settings_dict["AUTOCOMMIT"]:
        raise ConfigError(f"atomic() commits nothing on {alias!r}, since its AUTOCOMMIT is off")
    return partial(DjangoTransaction, alias)


class DjangoTransaction(Transaction):
    def __init__(self, alias: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._alias = alias

    def run(self) -> bytes | None:
        connection, committed = connections[self._alias], list[bool]()
        try:
            with self._until_started(), transaction.atomic(self._alias), borrowed(connection) as db:
                connection.on_commit(partial(committed.append, True))  # before the handler's own
                self._begin(db)
                outcome = self._end(db, self._call_plain(connection))
        except Exception:
            if not committed:
                raise
            log.exception("%s is committed, but its on_commit() failed", self._work.name)
        return outcome
