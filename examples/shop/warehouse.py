"""The service that ships orders, with SQLAlchemy."""

from collections.abc import Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import sqlalchemy as sa
from api import Charged, Forbidden, NotCharged, authenticate, receipt
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import moorline

engine = sa.create_engine("postgresql+psycopg://", pool_pre_ping=True)  # PGDATABASE and so on


class Table(DeclarativeBase):
    pass


class Unit(Table):
    """One piece of stock. No constraint keeps an order from getting two. The inbox does."""

    __tablename__ = "units"

    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]
    shipped_for: Mapped[int | None] = mapped_column(sa.BigInteger, index=True)


@dataclass
class Progress:
    cents: int
    parcels: int


@asynccontextmanager
async def lifespan(bus: moorline.Bus):
    Table.metadata.create_all(engine)
    yield
    engine.dispose()


def reading() -> Iterator[Session]:
    with Session(engine) as session:
        yield session


def writing(db: sa.Connection) -> Iterator[Session]:
    """In the inbox's transaction, which commits it."""
    with Session(db) as session:
        yield session
        session.flush()


warehouse = moorline.Service("warehouse", lifespan=lifespan)
warehouse.middleware(authenticate)


@warehouse.method(idempotent=True, raises=[Forbidden], timeout=10)
def restock(item: str, count: int, session: Session = moorline.Depends(writing)) -> None:
    session.add_all(Unit(item=item) for _ in range(count))


@warehouse.on("order.charged", timeout=60)
def ship(charged: Charged, session: Session = moorline.Depends(writing)) -> None:
    free = sa.select(Unit).filter_by(item=charged.item, shipped_for=None)
    if (unit := session.scalar(free.limit(1).with_for_update(skip_locked=True))) is None:
        raise moorline.RetryLater(1)  # for as long as the item is out of stock
    unit.shipped_for = charged.order


@warehouse.method(idempotent=True, raises=[Forbidden, NotCharged], timeout=10)
def track(
    context: moorline.Context, order: int, session: Session = moorline.Depends(reading)
) -> Progress:
    # Billing gets the caller's token, and what is left of the caller's time.
    cents = moorline.blocking.bus_of(context).client("billing").call(receipt, order)
    return Progress(cents, session.query(Unit).filter_by(shipped_for=order).count())
