"""Marks and queries for the tests of the Django app."""

import pytest
import sqlalchemy as sa

from tests.support.databases import KINDS


def on(*kinds, slow=()):
    cases = [*kinds, *(pytest.param(kind, marks=pytest.mark.slow) for kind in slow)]
    return pytest.mark.parametrize("db_url", cases, indirect=True)


def first_on(kind):
    """The other databases are tested too, as slow tests."""
    return on(kind, slow=[each for each in KINDS if each != kind])


def column(db, query):
    with db.connect() as connection:
        return list(connection.scalars(sa.text(query)))


def entries(db):
    return column(db, "SELECT number FROM project_entry ORDER BY number")


def stored(db):
    return column(db, "SELECT name FROM moorline_outbox ORDER BY id")
