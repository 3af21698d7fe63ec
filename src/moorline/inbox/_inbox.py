"""An inbox's settings."""

from moorline._core.numbers import seconds, whole_number
from moorline._database.engines import Database, Target
from moorline.inbox._store import SCHEMA

#: Connections for claims and leases, beside those that handlers hold.
BOOKKEEPING_CONNECTIONS = 4


class Inbox:
    """Give the same database to every worker of a service. Times are in seconds.

    Ids are kept for ``retention``. A worker that has not been heard from for ``lease`` counts as
    dead. At most ``transactions`` handlers hold the inbox's transaction at once.
    """

    def __init__(
        self,
        database: Target,
        *,
        create: bool = True,
        retention: float = 7 * 24 * 3600.0,
        lease: float = 15.0,
        transactions: int = 8,
    ) -> None:
        self.retention = seconds("retention", retention)
        self.lease = seconds("lease", lease)
        self.transactions = whole_number("transactions", transactions, 1000)
        self._database = Database(
            database, transactions + 1, autocommit=BOOKKEEPING_CONNECTIONS + 1, retries=True
        )
        if create:
            SCHEMA.create(self._database)
            self.close()  # a server that forks next hands no connection down

    def __repr__(self) -> str:
        return f"Inbox({str(self._database)!r})"

    def close(self) -> None:
        """Close idle connections, unless the engine is the application's."""
        self._database.close()
