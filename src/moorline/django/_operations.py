"""The operation that migrations create moorline's tables with."""

from collections.abc import Sequence

import sqlalchemy as sa
from django.db import router
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.operations.base import Operation

from moorline import inbox, outbox
from moorline._database.django import dialect_of


class CreateTables(Operation):
    """From the same definitions as without Django. A table that exists is left as it is.

    They have no models, since no model gives the same columns on every database.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def describe(self) -> str:
        return f"Create {', '.join(self.names)}"

    def state_forwards(self, *_: object) -> None:
        """There are no models to change."""

    def database_forwards(
        self, app_label: str, schema_editor: BaseDatabaseSchemaEditor, *_: object
    ) -> None:
        connection = schema_editor.connection
        if not router.allow_migrate(connection.alias, app_label):
            return
        metadata, dialect = sa.MetaData(), dialect_of(connection)
        outbox.define_tables(metadata)
        inbox.define_tables(metadata)
        existing = [] if schema_editor.collect_sql else connection.introspection.table_names()
        for table in (metadata.tables[name] for name in self.names if name not in existing):
            statements: list[sa.ClauseElement] = [sa.schema.CreateTable(table)]
            statements += map(sa.schema.CreateIndex, table.indexes)
            for statement in statements:
                schema_editor.execute(str(statement.compile(dialect=dialect)).strip())

    def database_backwards(self, *_: object) -> None:
        """The tables stay: they may hold unsent events, and other programs may be using them."""
