"""A database as SQLAlchemy sees it. Rows are dicts that JSON can hold."""

import sqlalchemy as sa

from tests.formats.broker import without_ids


class Database:
    def __init__(self, url):
        self.url = url
        self._engine = sa.create_engine(url, poolclass=sa.NullPool)
        self.kind = sa.make_url(url).get_backend_name()

    def execute(self, *statements):
        with self._engine.begin() as db:
            for statement in statements:
                db.exec_driver_sql(statement)

    def structure(self):
        with self._engine.connect() as db:
            inspector = sa.inspect(db)
            return {name: _describe(db, inspector, name) for name in inspector.get_table_names()}

    def rows(self):
        """By table and primary key."""
        with self._engine.connect() as db:
            return {
                name: {
                    without_ids(str(row[0])): {
                        column: value.decode() if isinstance(value, bytes) else value
                        for column, value in row._mapping.items()
                    }
                    for row in db.execute(sa.select(table).order_by(table.c[0]))
                }
                for name, table in sorted(_tables(db).items())
            }

    def insert(self, rows):
        with self._engine.begin() as db:
            for name, table in _tables(db).items():
                binary = [each.name for each in table.c if each.type.python_type is bytes]
                for row in rows[name].values():
                    encoded = {key: row[key].encode() for key in binary if row[key] is not None}
                    db.execute(sa.insert(table), row | encoded)
            if self.kind == "postgresql":  # the others follow the highest id by themselves
                last = max(map(int, rows["moorline_outbox"]))
                db.execute(sa.select(sa.func.setval("moorline_outbox_id_seq", last)))

    def advisory_locks(self):
        query = """
            SELECT (classid::bigint << 32) | objid::bigint FROM pg_locks
            JOIN pg_database ON pg_database.oid = database
            WHERE locktype = 'advisory' AND objsubid = 1 AND datname = current_database()
        """
        with self._engine.connect() as db:
            return list(db.scalars(sa.text(query)))


def _tables(db):
    metadata = sa.MetaData()
    metadata.reflect(db)
    return metadata.tables


def _describe(db, inspector, table):
    if db.dialect.name == "sqlite":
        query = sa.text("SELECT sql LIKE '%AUTOINCREMENT%' FROM sqlite_master WHERE name = :name")
        options = {"autoincrement": db.scalar(query, {"name": table})}
    else:
        options = inspector.get_table_options(table) if db.dialect.name == "mariadb" else {}
    return {
        "columns": {
            each["name"]: each | {"type": each["type"].compile(db.dialect)}
            for each in inspector.get_columns(table)
        },
        "primary key": inspector.get_pk_constraint(table)["constrained_columns"],
        "indexes": {each["name"]: each for each in inspector.get_indexes(table)},
        "options": options,
    }
