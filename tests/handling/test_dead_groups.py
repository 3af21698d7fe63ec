"""Grouping, searching and selecting dead letters."""

import gzip
import uuid
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import moorline
from moorline._handling.dead_letters.grouping import pattern_of
from moorline._handling.dead_letters.progress import Progress, Stage
from moorline._handling.dead_letters.selection import Filter, parse_time
from moorline.testing import eventually
from tests.support.letters import DEAD, bury, cast, letter
from tests.support.matrix import any_url  # noqa: F401
from tests.support.raw import envelope
from tests.support.tools import waiting_dead

real = pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])


@pytest.fixture
def transport():
    return "memory"


@pytest.fixture
async def dead(bus):
    return bus.dead_letters("s")


def at(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def ids(scan, limit=100, offset=0, **filter):
    return [each.id for each in scan.summaries(Filter(**filter), limit, offset)]


_VALUES = st.one_of(
    st.integers(),
    st.floats(-1e9, 1e9).map("{:.3f}".format),
    st.uuids(),
    st.uuids().map(lambda id: id.hex),
    st.integers(0).map("ord_{}".format),
    st.integers(0).map(hex),
    st.ip_addresses(v=4),
    st.datetimes(timezones=st.just(UTC)).map(datetime.isoformat),
    st.lists(st.integers(), min_size=1, max_size=5).map(lambda each: str(each)[1:-1]),
)


@given(_VALUES, _VALUES)
def test_errors_that_differ_only_in_ids_and_numbers_have_one_pattern(one, other):
    error = f"Http404: no order '{one}' at /orders ({other})"
    assert pattern_of(error) == "Http404: no order '#' at /orders (#)"


def test_errors_that_differ_in_a_type_or_a_word_do_not():
    errors = ["Http404: x", "Http500: x", "KeyError: 'sku'", "KeyError: 'face'", "KeyError: 7"]
    assert len(set(map(pattern_of, errors))) == len(errors)


async def test_groups_are_by_handler_and_error_with_counts_and_times(dead, raw):
    await bury(
        raw,
        letter("a", "KeyError: 'sku'", dead_at=50),
        *(letter(f"b{n}", f"Gone: {uuid.uuid4()}", dead_at=n) for n in (20, 10, 30)),
        letter("c", "Gone: 1", handler="other"),
        *(letter(f"d{n}", "Gone: 1", queue=f"moorline.partition.s.a.b.{n}") for n in (0, 11)),
    )
    scan = await dead._scan(Progress())
    assert [each[1:] for each in scan.groups(Filter())] == [
        ("h", "Gone: #", 3, 0, at(10), at(30)),
        ("a.b", "Gone: #", 2, 0, None, None),
        ("h", "KeyError: 'sku'", 1, 0, at(50), at(50)),
        ("other", "Gone: #", 1, 0, None, None),
    ]
    assert scan.count(Filter()) == (7, 4)
    assert ids(scan, group=(await dead.get("b10")).group) == ["b20", "b10", "b30"]


async def test_a_scan_is_searched_and_paged_without_the_broker(dead, raw, moorline_broker):
    await bury(
        raw,
        letter("a", "E: 100%", '{"city": "MÜNCHEN"}'.encode(), dead_at=10),
        letter("b", "E", b"\xff\0", headers={"tenant": "acme"}, traceback="in pay", dead_at=20),
        replace(letter("c", "E", gzip.compress(b'"acme"'), handler="x"), content_encoding="gzip"),
        cast("d", "E"),
    )
    scan = await dead._scan(Progress())
    moorline_broker.stop()
    searches = ["münchen", "ACME", "acme pay", "%", '"cents":', "\udc80", "' OR 1 --"]
    found = [ids(scan, search=each) for each in searches]
    assert found == [["a"], ["b", "c"], ["b"], ["a"], ["d"], [], []]
    assert (ids(scan, since=at(20)), ids(scan, until=at(20))) == (["b"], ["a"])
    assert (ids(scan, handler="charge"), ids(scan, 2, 1), ids(scan, ids=())) == (
        ["d"],
        ["b", "c"],
        [],
    )


async def test_a_letter_that_comes_after_the_count_is_not_purged_even_with_the_same_id(dead, raw):
    await bury(raw, letter("a", "E: 1"), letter("twin", "F"), letter("twin", "E: 2", b"counted"))
    scan = await dead._scan(Progress())
    selection = scan.select(Filter(group=scan.groups(Filter())[0].id))
    await bury(raw, letter("late", "E: 3"), letter("twin", "E: 2", b"late"))
    await dead.purge(["a"])
    result = await dead._apply("purge", selection, Progress())
    assert (result.ids, result.missing) == (("twin",), 1)
    assert [(each.error, each.body) for each in await dead.list()] == [
        ("F", b"{}"),
        ("E: 3", b"{}"),
        ("E: 2", b"late"),
    ]
    scan.forget(selection.keys)
    assert (scan.total, [each.error for each in scan.groups(Filter())]) == (1, ["F"])


async def test_only_a_cast_that_no_worker_could_vouch_for_may_have_run(bus, dead, raw):
    service = moorline.Service("s")
    service.method(lambda: 1 / 0, name="m")
    async with bus.serve(service):
        await bus.client("s").cast("m")
        await waiting_dead(bus, "s", 1)
        copy = envelope(method="m", args={}, _unique_id="u")
        await raw.publish("", "s", copy, headers={"x-moorline-resent": True})
        await waiting_dead(bus, "s", 2)
    await bury(raw, letter("event", "E", resent=True))
    for _ in range(4):  # through a rewrite
        letters = await dead.list()
    marks = [(each.handler, each.may_have_run) for each in letters]
    assert marks == [("m", False), ("m", True), ("h", False)]
    scan = await dead._scan(Progress())
    assert scan.select(Filter()).warning.startswith("1 cast may already have run")


async def test_progress_counts_every_letter_at_each_stage(dead, raw):
    await bury(raw, *(letter(str(n), "E") for n in range(5)))
    seen = []

    class Recorded(Progress):
        def begin(self, stage, total):
            seen.append((self.stage, self.done, self.total))
            super().begin(stage, total)

    await dead._apply_if("replay", Filter(), lambda _: True, Recorded())
    assert seen[1:] == [(each, 5, 5) for each in (Stage.READING, Stage.GROUPING, Stage.REPLAYING)]


def test_a_time_is_an_age_or_in_utc_unless_it_says_otherwise():
    now = at(10**6)
    assert parse_time("2h", now) == now - timedelta(hours=2)
    assert parse_time("1970-01-02", now) == parse_time("1970-01-02T01:00+01:00", now) == at(86400)
    with pytest.raises(moorline.ConfigError, match="an age such as 2h"):
        parse_time("yesterday", now)


@real
@pytest.mark.slow
@pytest.mark.each_broker
async def test_removing_every_other_of_many_leaves_exactly_the_rest_in_order(dead, raw):
    every = [str(n) for n in range(12_000)]
    await bury(raw, *(letter(id, "E") for id in every))
    for action in dead.purge, dead.replay, dead.purge, dead.replay:
        assert await action(every[::2]) == tuple(every[::2])
        every = every[1::2]
        await eventually(partial(raw.holds, DEAD, ready=len(every)), 30)
    assert [each.id for each in await dead.list(len(every) + 1)] == every
