"""Exceptions that reach a caller by function as themselves."""

import logging
import sys
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest

import moorline
from tests.support.matrix import both_apis
from tests.support.tools import logged, waiting_dead


class OutOfStock(Exception):
    def __init__(self, sku: str, *, back: date, price: Decimal):
        super().__init__(f"no {sku}")
        self.sku, self.back, self.price = sku, back, price


class Discontinued(OutOfStock):
    pass


@dataclass(frozen=True)
class Refused(Exception):
    reasons: tuple[str, ...]


class Untyped(Exception):
    def __init__(self, value):
        self.value = value


DETAILS = {"back": date(2030, 1, 2), "price": Decimal("1.10")}


@pytest.fixture
def url(moorline_broker):
    return moorline_broker.url


async def raised(bus, error, declared, caller=None):
    service = moorline.Service("s")

    @service.method(raises=declared)
    def m():
        raise error

    async with bus.serve(service):
        with pytest.raises(Exception) as caught:  # noqa: PT011
            await bus.client("s").call(caller or m)
    return caught.value


@both_apis
@pytest.mark.parametrize(
    "error",
    [OutOfStock("a1", **DETAILS), Refused(("late",)), Untyped([1, "a"]), KeyError("k")],
    ids=type,
)
async def test_a_declared_exception_arrives_as_itself_with_its_fields(bus, error, caplog):
    got = await raised(bus, error, [OutOfStock, Refused, Untyped, KeyError])
    assert (type(got), str(got), vars(got)) == (type(error), str(error), vars(error))
    assert not logged(caplog, "")


async def test_a_subclass_arrives_as_the_class_that_is_declared(bus):
    got = await raised(bus, Discontinued("a1", **DETAILS), [OutOfStock])
    assert (type(got), got.back) == (OutOfStock, DETAILS["back"])
    assert got.__cause__.exc_type == "Discontinued"


async def test_a_caller_by_name_or_with_another_declaration_gets_a_remote_error(bus):
    @moorline.Service("s").method(raises=[KeyError])
    def m(): ...

    for caller in ("m", m):
        got = await raised(bus, Untyped(1), [Untyped], caller)
        assert (type(got), got.exc_type) == (moorline.RemoteError, "Untyped")


async def test_nothing_is_imported_or_built_because_a_message_names_it(bus):
    @moorline.Service("s").method(raises=[KeyError])
    def m(): ...

    named = type("SystemExit", (Exception,), {"__module__": "this"})
    assert type(await raised(bus, named(), [named], m)) is moorline.RemoteError
    assert "this" not in sys.modules


async def test_a_field_that_would_change_on_the_way_is_not_passed_off_as_right(bus, caplog):
    got = await raised(bus, Untyped(date(2030, 1, 2)), [Untyped])
    assert type(got) is moorline.RemoteError
    assert logged(caplog, "its field 'value' would not arrive as it is", logging.ERROR)


async def test_an_undeclared_exception_is_logged_as_an_error_with_its_traceback(bus, caplog):
    got = await raised(bus, ZeroDivisionError("x"), [KeyError])
    [record] = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert (got.exc_type, record.levelno) == ("ZeroDivisionError", logging.ERROR)
    assert record.exc_info[0] is ZeroDivisionError


async def test_classes_of_one_name_in_two_others_are_told_apart(bus):
    class User:
        class DoesNotExist(Exception): ...

    class Group:
        class DoesNotExist(Exception): ...

    got = await raised(bus, Group.DoesNotExist(), [User.DoesNotExist, Group.DoesNotExist])
    assert type(got) is Group.DoesNotExist


async def test_neither_a_declared_base_class_nor_a_failed_clean_up_hides_an_unknown_outcome(bus):
    doubt, later = moorline.OutcomeUnknownTimeout("below"), KeyError()
    later.__context__ = doubt
    for error in (doubt, later):
        assert isinstance(await raised(bus, error, [OSError]), moorline.OutcomeUnknown)
    assert type(await raised(bus, later, [KeyError])) is KeyError


async def test_a_cast_that_raises_a_declared_exception_is_still_kept(bus):
    service = moorline.Service("s")

    @service.method(raises=[KeyError])
    def m():
        raise KeyError("k")

    async with bus.serve(service):
        await bus.client("s").cast(m)
        [letter] = await waiting_dead(bus, "s", 1)
    assert "KeyError" in letter.error


@pytest.mark.parametrize(
    "wrong",
    [
        ["KeyError"],
        [KeyError()],
        [moorline.NotSent],
        [KeyError, type("KeyError", (Exception,), {})],
    ],
)
def test_raises_takes_classes_that_a_caller_can_tell_apart(wrong):
    with pytest.raises(moorline.ConfigError, match="raises"):
        moorline.Service("s").method(raises=wrong)
