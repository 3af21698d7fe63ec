"""Tables of an older version, with a made-up version 2 and 3."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import moorline
from moorline._database.engines import Database
from moorline._database.schema import Schema, define_versions


def define_old(metadata):
    define_versions(metadata)
    return sa.Table("things", metadata, sa.Column("n", sa.Integer))


def define_new(metadata):
    define_old(metadata).append_column(sa.Column("colour", sa.String(9)))
    sa.Table("others", metadata, sa.Column("n", sa.Integer))


def add_colour(db):
    db.exec_driver_sql("ALTER TABLE things ADD COLUMN colour VARCHAR(9)")


def paint(db):
    db.exec_driver_sql("UPDATE things SET colour = 'red', n = n + 1")


NEW = Schema("made-up", define_new, [add_colour, paint])


@pytest.fixture
def database(db_url):
    with closing(Database(db_url)) as database:
        yield database


def rows(database, table):
    return database.run(lambda db: db.exec_driver_sql(f"SELECT * FROM {table}").all())


def make_old(database, stamped):
    if stamped:
        Schema("made-up", define_old).create(database)
    else:
        database.run(define_old(sa.MetaData()).metadata.create_all)
    database.run(lambda db: db.exec_driver_sql("INSERT INTO things VALUES (1)"))


@pytest.mark.parametrize("before", ["stamped", "unstamped", "empty"])
def test_many_processes_migrate_once_and_the_tables_match_fresh_ones(database, before):
    if before != "empty":
        make_old(database, before == "stamped")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(NEW.create, [database] * 4))
    assert rows(database, "moorline_schema") == [("made-up", 3)]
    assert rows(database, "things") == ([] if before == "empty" else [(2, "red")])
    define_new(metadata := sa.MetaData())
    assert database.run(lambda db: compare_metadata(MigrationContext.configure(db), metadata)) == []


def test_old_tables_that_may_not_be_changed_are_refused_and_not_stamped_as_current(database):
    make_old(database, stamped=False)
    with pytest.raises(moorline.ConfigError, match=r"at version 1.*create=True"):
        database.run(Schema("made-up", define_old, [paint]).stamp)
    assert rows(database, "moorline_schema") == []


def test_a_migration_that_failed_is_taken_up_again(database):
    make_old(database, stamped=True)
    with pytest.raises(ZeroDivisionError):
        Schema("made-up", define_new, [add_colour, lambda db: 1 / 0]).create(database)
    NEW.create(database)
    assert rows(database, "things") == [(2, "red")]
