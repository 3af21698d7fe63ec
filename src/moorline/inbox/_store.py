"""The inbox's tables, which are a stored format, and all of its SQL."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from moorline._database.clock import NOW, POSTGRESQL_NOW, from_now
from moorline._database.schema import (
    BYTES,
    TABLE_OPTIONS,
    Schema,
    among,
    define_versions,
    delete_rows,
    insert_all_new,
    insert_new,
    insert_new_nowait,
)
from moorline._handling.once import BatchSpec, NotRun

SWEEP_BATCH = 500
#: Seconds for which a record that is written ahead of its handler's run is kept besides.
AHEAD = 1.0

_Milliseconds = int | sa.ColumnElement[int]


def define_tables(metadata: sa.MetaData) -> None:
    """Add the inbox's tables to an application's metadata, for Alembic to create."""
    define_versions(metadata)
    sa.Table(
        "moorline_inbox",
        metadata,
        sa.Column("id", sa.String(64), primary_key=True),  # SHA-256 of the queue and the message id
        sa.Column("worker", sa.String(32), nullable=False),
        sa.Column("token", sa.String(32), nullable=False),
        sa.Column("outcome", BYTES),  # NULL while it runs
        sa.Column("expires_at", sa.BigInteger, nullable=False),
        sa.Index("moorline_inbox_by_expiry", "expires_at"),
        **TABLE_OPTIONS,
    )
    sa.Table(
        "moorline_inbox_workers",
        metadata,
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("expires_at", sa.BigInteger, nullable=False),
        **TABLE_OPTIONS,
    )


SCHEMA = Schema("inbox", define_tables)
_CLAIMS = SCHEMA.tables["moorline_inbox"]
_WORKERS = SCHEMA.tables["moorline_inbox_workers"]


@dataclass(frozen=True, slots=True)
class Claim:
    id: str
    worker: str
    token: str  # tells our own claim, if its commit was in doubt, from another's
    keep: float  # seconds
    #: Whether a lease that has run out shows that its worker is dead.
    trusts_leases: Callable[[], bool]
    #: A time in milliseconds until which the record of every copy is kept, whenever it ran.
    kept_until: int = 0
    #: A copy may have run, so the lack of a record proves nothing after ``kept_until``.
    doubtful: bool = False
    #: With this it stands for a row for each of these ids, all with its token.
    batch: BatchSpec | None = field(default=None, compare=False)
    #: Those of the batch's ids that it took at the last try.
    taken: list[str] = field(default_factory=list, compare=False)
    #: Its record may have been written ahead of the handler's run, and then proves nothing.
    is_ahead: bool = field(default=False, compare=False)

    @property
    def expiry(self) -> sa.ColumnElement[int]:
        if not self.kept_until:
            return from_now(self.keep)
        return _expiry(int(self.keep * 1000), self.kept_until)


def take(db: sa.Connection, claim: Claim, rerunnable: bool) -> bytes | NotRun | None:
    """None if the claim is ours now. Otherwise the stored outcome, or why there is none.

    It needs no transaction.
    """
    ours = {"worker": claim.worker, "token": claim.token, "expires_at": claim.expiry}
    if claim.batch is not None:
        return _take_batch(db, claim, claim.batch, ours)
    if (new := insert_new_nowait(db, _CLAIMS, id=claim.id, **ours)) is None:
        return NotRun.BUSY
    if new:
        return _vouch(db, claim)
    if (found := db.execute(_STATE.where(_CLAIMS.c.id == claim.id)).first()) is None:
        return NotRun.BUSY  # it was released just now
    _, outcome, token, lease_left = found
    if outcome is not None:
        return bytes(outcome)
    if token == claim.token:
        return _vouch(db, claim)
    if (lease_left or 0) > 0 or not claim.trusts_leases():
        return NotRun.BUSY
    if not rerunnable:
        return NotRun.ABANDONED
    take_over = sa.update(_CLAIMS).where(_unfinished(claim.id, token)).values(ours)
    return None if db.execute(take_over).rowcount else NotRun.BUSY


def can_group(engine: sa.Engine) -> bool:
    """Whether it can use ``take_all`` and ``finish_all``."""
    return engine.dialect.name == "sqlite" or _can_use_text(engine)


def _can_use_text(db: sa.Engine | sa.Connection) -> bool:
    """SQLAlchemy translates no schema in a text, which would then write to another table."""
    translates = db.get_execution_options().get("schema_translate_map")
    return db.dialect.name == "postgresql" and not translates


def take_all(db: sa.Connection, claims: Sequence[Claim]) -> list[bool]:
    """Whether each was new, and is ours now. None is doubtful or a batch. Not for MariaDB."""
    if db.dialect.name == "sqlite":
        return [take(db, claim, False) is None for claim in claims]
    ours = _write_all(db, _TAKE_ALL, [(claim, None) for claim in claims])
    return [claim.token in ours for claim in claims]


def finish_all(db: sa.Connection, records: Sequence[tuple[Claim, bytes]]) -> list[bool]:
    """As ``finish`` for each. None is a batch. Not for MariaDB."""
    if db.dialect.name == "sqlite":
        for record in records:
            finish(db, *record)
    else:
        _write_all(db, _FINISH_ALL, records)
    return [True] * len(records)


def _write_all(
    db: sa.Connection, statement: sa.TextClause, records: Sequence[tuple[Claim, bytes | None]]
) -> set[str]:
    """The tokens of the rows that were written."""
    rows = [
        {
            "id": claim.id,
            "worker": claim.worker,
            "token": claim.token,
            "outcome": None if outcome is None else outcome.hex(),
            "keep": int(claim.keep * 1000),
            "kept_until": claim.kept_until,
        }
        for claim, outcome in records
    ]
    return set(db.scalars(statement, {"rows": json.dumps(rows)}).all())


def _take_batch(
    db: sa.Connection, claim: Claim, batch: BatchSpec, ours: dict[str, Any]
) -> bytes | NotRun | None:
    """None if any is ours. It takes none while another transaction is inserting one of them."""
    ids = _ids_of(batch)
    if (inserted := insert_all_new(db, _CLAIMS, ids, **ours) if ids else 0) is None:
        return NotRun.BUSY
    states = dict.fromkeys(ids) if inserted == len(ids) else _contend(db, claim, ids, ours)
    claim.taken[:] = (id for id, outcome in states.items() if outcome is None)
    # A second copy within the batch waits for the outcome of the first.
    found = [None if id is None else states.pop(id, NotRun.BUSY) for id in batch.ids]
    batch.claimed(found)
    if None in found:
        return None
    return b"" if any(isinstance(each, bytes) for each in found) else NotRun.BUSY


def _contend(
    db: sa.Connection, claim: Claim, ids: Sequence[str], ours: dict[str, Any]
) -> dict[str, bytes | None]:
    """Takes over from dead workers. Those that are busy are left out."""
    query = _STATE.where(among(db, _CLAIMS.c.id, ids))
    rows = db.execute(query).all()
    abandoned: dict[str, list[str]] = {}
    for id, outcome, token, lease_left in rows if claim.trusts_leases() else ():
        if outcome is None and token != claim.token and (lease_left or 0) <= 0:
            abandoned.setdefault(token, []).append(id)
    for token, theirs in abandoned.items():
        db.execute(_update_unfinished(db, theirs, token).values(ours))
    return {
        id: None if outcome is None else bytes(outcome)
        for id, outcome, token, _ in (db.execute(query) if abandoned else rows)
        if outcome is not None or token == claim.token
    }


def _finish_batch(db: sa.Connection, claim: Claim, ids: list[str], outcome: bytes | None) -> None:
    if outcome is not None:
        finished = _update_unfinished(db, ids, claim.token)
        db.execute(finished.values(outcome=outcome, expires_at=claim.expiry))
        return
    held = db.scalars(sa.select(_CLAIMS.c.id).where(_unfinished_among(db, ids, claim.token))).all()
    delete_rows(db, _CLAIMS, id=held, token=[claim.token] * len(held))


def _ids_of(batch: BatchSpec) -> list[str]:
    """Sorted, so that two batches lock their rows in the same order."""
    return sorted(set(filter(None, batch.ids)))


def _update_unfinished(db: sa.Connection, ids: Sequence[str], token: str) -> sa.Update:
    update = sa.update(_CLAIMS).where(_unfinished_among(db, ids, token))
    if db.dialect.name in ("mysql", "mariadb"):  # a scan would wait on every uncommitted row
        return update.with_hint("FORCE INDEX (PRIMARY)")
    return update


def _unfinished_among(db: sa.Connection, ids: Sequence[str], token: str) -> sa.ColumnElement[bool]:
    c = _CLAIMS.c
    return among(db, c.id, ids) & (c.token == token) & c.outcome.is_(None)


def _vouch(db: sa.Connection, claim: Claim) -> NotRun | None:
    """After the insert, so that no sweep can come between the two."""
    if not claim.doubtful or db.execute(sa.select(NOW)).scalar_one() < claim.kept_until:
        return None
    finish(db, claim, None)
    return NotRun.FORGOTTEN


def lock_and_insert(db: sa.Connection, claim: Claim, outcome: bytes | None) -> bool:
    """``try_lock`` and ``take`` in one round trip, on PostgreSQL. If False, ask those."""
    if not _can_use_text(db) or claim.batch is not None:
        return False
    values = {
        "id": claim.id,
        "worker": claim.worker,
        "token": claim.token,
        "outcome": outcome,
        "keep": int((claim.keep + AHEAD) * 1000),
        "kept_until": claim.kept_until,
        "key": _lock_of(claim),
    }
    return db.execute(_LOCK_AND_INSERT, values).rowcount == 1


def try_lock(db: sa.Connection, claim: Claim) -> bool:
    """Before ``take`` in a handler's transaction. PostgreSQL has no insert that does not wait.

    A batch takes no such locks: the server has room for only some thousands.
    """
    if db.dialect.name != "postgresql" or claim.batch is not None:
        return True
    return bool(db.scalar(_TRY_LOCK, {"key": _lock_of(claim)}))


def _lock_of(claim: Claim) -> int:
    return int(claim.id[:15], 16)


def finish(db: sa.Connection, claim: Claim, outcome: bytes | None) -> None:
    """Store the outcome. With none, give the claim up."""
    if claim.batch is not None:
        if ids := _ids_of(claim.batch):
            _finish_batch(db, claim, ids, outcome)
        return
    if claim.is_ahead:
        ours = (_CLAIMS.c.id == claim.id) & (_CLAIMS.c.token == claim.token)
        db.execute(sa.update(_CLAIMS).where(ours).values(outcome=None))
    if outcome is None:
        db.execute(sa.delete(_CLAIMS).where(_unfinished(claim.id, claim.token)))
        return
    times = {"keep": int(claim.keep * 1000), "kept_until": claim.kept_until}
    db.execute(_FINISH, {"claim": claim.id, "ours": claim.token, "outcome": outcome, **times})


def finish_failed(db: sa.Connection, claim: Claim, failure: bytes) -> bytes:
    """After a transaction failed. If only its commit's answer was lost, its own outcome stands."""
    # This waits for a commit that is still under way.
    for id in claim.taken if claim.batch else [claim.id]:
        insert_new(
            db, _CLAIMS, id=id, worker=claim.worker, token=claim.token, expires_at=claim.expiry
        )
    finish(db, claim, failure)
    stored = db.scalar(sa.select(_CLAIMS.c.outcome).where(_CLAIMS.c.id == claim.id))
    return failure if stored is None else bytes(stored)


def renew(db: sa.Connection, worker: str, lease: float) -> None:
    until = from_now(lease)
    if not db.execute(
        sa.update(_WORKERS).where(_WORKERS.c.id == worker).values(expires_at=until)
    ).rowcount:
        insert_new(db, _WORKERS, id=worker, expires_at=until)


def leave(db: sa.Connection, worker: str) -> None:
    delete_rows(db, _WORKERS, id=[worker])


def sweep(db: sa.Connection) -> bool:
    """Delete one batch of what has expired. True if there may be more."""
    more = False
    alive = sa.select(_WORKERS.c.id).where(_WORKERS.c.expires_at >= NOW)
    not_running = _CLAIMS.c.outcome.is_not(None) | _CLAIMS.c.worker.not_in(alive)
    for table, done in ((_CLAIMS, not_running), (_WORKERS, sa.true())):
        expired = sa.select(table.c.id).where(table.c.expires_at < NOW, done).limit(SWEEP_BATCH)
        ids = list(db.scalars(expired.with_for_update(skip_locked=True)))
        delete_rows(db, table, id=ids)
        more = more or len(ids) == SWEEP_BATCH
    return more


def _expiry(keep: _Milliseconds, kept_until: _Milliseconds) -> sa.ColumnElement[int]:
    return sa.case((NOW + keep > kept_until, NOW + keep), else_=kept_until)


def _unfinished(id: object, token: object) -> sa.ColumnElement[bool]:
    return (_CLAIMS.c.id == id) & (_CLAIMS.c.token == token) & _CLAIMS.c.outcome.is_(None)


_STATE = sa.select(
    _CLAIMS.c.id, _CLAIMS.c.outcome, _CLAIMS.c.token, _WORKERS.c.expires_at - NOW
).select_from(_CLAIMS.outerjoin(_WORKERS, _CLAIMS.c.worker == _WORKERS.c.id))

# Built once, since building it takes longer than running it.
_FINISH = (
    sa.update(_CLAIMS)
    .where(_unfinished(sa.bindparam("claim"), sa.bindparam("ours")))
    .values(
        expires_at=_expiry(
            sa.bindparam("keep", type_=sa.BigInteger),
            sa.bindparam("kept_until", type_=sa.BigInteger),
        )
    )
)

# The rest are PostgreSQL's. They are text, since SQLAlchemy 2.0 compiles ON CONFLICT every time.
_INSERT = "INSERT INTO moorline_inbox AS old (id, worker, token, outcome, expires_at)"
_TRY_LOCK = sa.text("SELECT pg_try_advisory_xact_lock(:key)")
_LOCK_AND_INSERT = sa.text(f"""
    {_INSERT}
    SELECT :id, :worker, :token, CAST(:outcome AS bytea),
        GREATEST({POSTGRESQL_NOW} + :keep, :kept_until)
    WHERE pg_try_advisory_xact_lock(:key)
    ON CONFLICT DO NOTHING
""")

# In order, so that two groups cannot deadlock. A row that stays locked fails the group, or it would
# hold up the other members. The setting ends with the statement, which is its own transaction.
_INSERT_ALL = f"""
    {_INSERT}
    SELECT id, worker, token, decode(outcome, 'hex'), GREATEST({POSTGRESQL_NOW} + keep, kept_until)
    FROM json_to_recordset(CAST(:rows AS json))
        AS given (id text, worker text, token text, outcome text, keep bigint, kept_until bigint)
    WHERE (SELECT set_config('lock_timeout', '50ms', true)) IS NOT NULL
    ORDER BY id COLLATE "C"
"""
_TAKE_ALL = sa.text(f"{_INSERT_ALL} ON CONFLICT DO NOTHING RETURNING token")
# An UPDATE with a join would keep the plan that was made while the table was small, and scan it.
_FINISH_ALL = sa.text(f"""
    {_INSERT_ALL}
    ON CONFLICT (id) DO UPDATE SET outcome = excluded.outcome, expires_at = excluded.expires_at
    WHERE old.token = excluded.token AND old.outcome IS NULL
    RETURNING token
""")
