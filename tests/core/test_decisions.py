"""The parsers and state machines, against seeded random input."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline import _json
from moorline._broker import backoff
from moorline._broker.supervisor import Supervisor
from moorline._core import versions
from moorline._core.topics import matches
from moorline._handling.dedup import DedupCache
from moorline._handling.scheduler import Job, Scheduler
from moorline._rpc import wire
from moorline.testing import eventually
from tests.support.raw import envelope

strings = st.text('[]{}"\\aé', max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3),
    max_leaves=12,
)


def depth(value):
    if isinstance(value, dict | list):
        return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)
    return 0


@given(values, st.integers(0, 4), st.sampled_from([0, 8200, 10_000]))
def test_nesting_is_measured_without_parsing(value, limit, width):
    text = json.dumps(value).encode().rjust(width)
    assert _json.nests_deeper(text, limit) == (depth(value) > limit)


@given(st.dictionaries(strings, values), st.dictionaries(strings, values))
def test_a_request_comes_back_as_it_was_written(arguments, context):
    body = wire.request_body(wire.context_fields(context) | {"_unique_id": "id"}, "m", arguments)
    request = wire.parse_request(wire.unwrap(body))
    assert (request.arguments, wire.context_of(request.fields), request.id) == (
        arguments,
        context,
        "id",
    )


KEYS = "method args version namespace _msg_id _reply_q _timeout _unique_id failure ending result"


@given(
    st.binary()
    | st.dictionaries(st.sampled_from(KEYS.split()), values).map(lambda f: envelope(**f))
)
def test_any_message_parses_or_is_malformed(body):
    with suppress(_json.Malformed):
        assert isinstance(wire.parse_request(wire.unwrap(body)).method, str)
    with suppress(_json.Malformed):
        assert isinstance(wire.parse_reply(wire.unwrap(body)).call_id, str)


def slowly_matches(pattern, words):
    if not pattern:
        return not words
    if pattern[0] == "#":
        return any(slowly_matches(pattern[1:], words[skip:]) for skip in range(len(words) + 1))
    return bool(words) and pattern[0] in ("*", words[0]) and slowly_matches(pattern[1:], words[1:])


@given(st.lists(st.sampled_from("ab*#"), max_size=5), st.lists(st.sampled_from("ab"), max_size=5))
def test_patterns_match_by_the_definition(pattern, words):
    assert matches(".".join(pattern), ".".join(words)) == slowly_matches(pattern, words)


def test_a_version_serves_itself_and_older_ones_of_its_major():
    served = [
        v
        for v in ("1.9", "2.0", "2.3", "2.3.1", "2.3.2", "2.10", "3.0", "2", "x")
        if versions.serves("2.3.1", v)
    ]
    assert served == ["2.0", "2.3", "2.3.1"]


def test_back_off_grows_to_a_cap_and_is_spread():
    delays = {(n, chance): backoff.delay(n, chance) for n, chance in product((0, 1, 9999), (0, 1))}
    assert list(delays.values()) == [0.025, 0.05, 0.05, 0.1, 1.5, 3.0]


def test_the_default_retry_waits_about_a_minute_and_a_half_in_all():
    assert [moorline.Retry().delay_after(n) for n in range(1, 6)] == [1, 4, 16, 64, None]


@given(st.floats(1, 1000), st.integers(1, 999_999))
def test_retry_delays_stay_within_their_bounds(factor, attempt):
    retry = moorline.Retry(attempts=1_000_000, delay=0.5, factor=factor, max_delay=60)
    assert 0.5 <= retry.delay_after(attempt) <= 60


@given(st.lists(st.tuples(st.sampled_from("abcdefgh"), st.binary(max_size=12))))
def test_the_dedup_cache_is_bounded_and_knows_when_it_has_forgotten(records):
    dedup, everything = DedupCache(max_entries=5, max_bytes=40), {}
    for time, (key, reply) in enumerate(dict(records).items(), 1):
        dedup.record(key, reply, time)
        everything[key] = reply
        kept = {key: dedup.get(key) for key in everything if dedup.get(key) is not None}
        assert kept.items() <= everything.items()
        assert len(kept) <= 5
        assert sum(map(len, kept.values())) <= 40
        assert dedup.would_know(None) == (kept == everything)
        assert all(key in kept for at, key in enumerate(everything, 1) if dedup.would_know(at))
        assert dedup.would_know(time + 1)


@given(
    st.lists(st.tuples(st.sampled_from([None, "a", "b", "c"]), st.integers(0, 4))),
    st.integers(1, 4),
)
def test_the_scheduler_runs_every_job_within_its_bound_and_in_order_of_key(jobs, concurrency):
    running, started, violations = [], defaultdict(list), []

    async def run(job):
        number, turns = job.delivery
        if len(running) >= concurrency or (job.key and job.key in running):
            violations.append(number)
        running.append(job.key)
        started[job.key].append(number)
        for _ in range(turns):
            await asyncio.sleep(0)
        running.remove(job.key)

    async def main():
        scheduler = Scheduler("test", concurrency, run)
        for number, (key, turns) in enumerate(jobs):
            scheduler.submit(Job((number, turns), key))
            if turns == 1:
                await asyncio.sleep(0)
        while scheduler.running:
            await asyncio.sleep(0)

    asyncio.run(main())
    assert not violations
    for key in (None, "a", "b", "c"):
        assert started[key] == [number for number, job in enumerate(jobs) if job[0] == key]


async def test_the_supervisor_restarts_only_a_crash_and_stops_in_reverse():
    supervisor, history = Supervisor(), []

    def work(name):
        async def run():
            history.append(f"start {name}")
            if name == "crashes on purpose" and history.count(f"start {name}") == 1:
                raise RuntimeError
            try:
                await asyncio.sleep(0 if name == "returns" else 999)
            except asyncio.CancelledError:
                await asyncio.sleep(0)
                history.append(f"stop {name}")
                raise

        return run

    for name in ("first", "returns", "crashes on purpose"):
        supervisor.start(name, work(name))
    await eventually(lambda: len(history) == 4)
    await supervisor.stop()
    assert history[3:] == ["start crashes on purpose", "stop crashes on purpose", "stop first"]


@pytest.mark.parametrize("value", [float("nan"), [float("inf")], {"a": object()}, "\ud800"])
def test_a_value_that_json_would_change_is_refused(value):
    long = "x" * 10_000
    for whole in (value, {"text": long, "in": [value]}, [long, (value,)], [long] * 70 + [value]):
        with pytest.raises(moorline.InvalidMessage):
            _json.encode(whole)
