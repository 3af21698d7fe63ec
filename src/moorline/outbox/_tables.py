"""The outbox's tables: a stored format. Times are milliseconds since 1970, by the database."""

from typing import Any, TypedDict

import sqlalchemy as sa

from moorline._database.clock import NOW
from moorline._database.schema import BYTES, TABLE_OPTIONS, Schema, define_versions


class Properties(TypedDict, total=False):
    """Those of a message's that are stored in the column of this name."""

    content_type: str | None
    content_encoding: str | None
    type: str | None
    priority: int | None
    correlation_id: str | None
    reply_to: str | None


class StoredProperties(Properties, total=False):
    """A delayed row has one of these besides, in seconds."""

    delay: float  # from its created_at
    at: float  # since 1970


def define_tables(metadata: sa.MetaData) -> None:
    """Add the outbox's tables to an application's metadata, for Alembic to create."""
    _define_events(metadata)
    _define_messages(metadata)


def _define_events(metadata: sa.MetaData) -> None:
    define_versions(metadata)
    sa.Table(
        "moorline_outbox",
        metadata,
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *_event_columns(),
        sqlite_autoincrement=True,  # an id is never used again, since held rows return with theirs
        **TABLE_OPTIONS,
    )
    # Rows that cannot go now are moved aside, so that reading the rest never has to skip them.
    sa.Table(
        "moorline_outbox_held",
        metadata,
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        *_event_columns(),
        sa.Column("parked", sa.Boolean, nullable=False),  # otherwise it waits for a subscriber
        sa.Column("reason", sa.Text, nullable=False),
        sa.Index("moorline_outbox_held_by_key", "event_key", "id"),
        **TABLE_OPTIONS,
    )
    sa.Table(
        "moorline_outbox_relay",
        metadata,
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),  # one row
        sa.Column("relay", sa.String(255)),
        sa.Column("lease_until", sa.BigInteger, nullable=False),
        sa.Column("state", sa.String(32), nullable=False),
        sa.Column("flowed_at", sa.BigInteger, nullable=False),
        sa.Column("last_error", sa.Text),
        sa.Column("last_error_at", sa.BigInteger),
        **TABLE_OPTIONS,
    )


def _define_messages(metadata: sa.MetaData) -> None:
    """For all but JSON events that go at once, since a relay of 0.1.0 would send those wrongly."""
    define_versions(metadata)
    sa.Table(
        "moorline_outbox_messages",
        metadata,
        # It is drawn from moorline_outbox's, so that rows of one key have an order across both.
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        *_event_columns(),  # whose name is the routing key
        sa.Column("exchange", sa.String(255), nullable=False),
        sa.Column("properties", BYTES, nullable=False),  # JSON
        sa.Column("parked", sa.Boolean),  # as in moorline_outbox_held, or null while it can go
        sa.Column("reason", sa.Text),
        sa.Index("moorline_outbox_messages_by_state", "parked", "id"),
        sa.Index("moorline_outbox_messages_by_key", "event_key", "parked", "id"),
        **TABLE_OPTIONS,
    )


def _event_columns() -> list[sa.Column[Any]]:
    return [
        sa.Column("message_id", sa.String(255), nullable=False),
        sa.Column("name", sa.String(255), nullable=False),
        sa.Column("event_key", sa.String(255)),
        sa.Column("headers", BYTES),  # JSON
        sa.Column("body", BYTES, nullable=False),
        sa.Column("require_subscriber", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False, default=NOW),
    ]


SCHEMA = Schema("outbox", _define_events)
QUEUED = SCHEMA.tables["moorline_outbox"]
HELD = SCHEMA.tables["moorline_outbox_held"]
RELAY = SCHEMA.tables["moorline_outbox_relay"]

MESSAGES_SCHEMA = Schema("outbox messages", _define_messages)
MESSAGES = MESSAGES_SCHEMA.tables["moorline_outbox_messages"]
