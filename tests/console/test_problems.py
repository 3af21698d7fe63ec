"""What the console concludes from a queue's figures over time."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorline._broker import declarations
from moorline._cli.web import problems
from moorline._cli.web.history import HEIGHT, HOUR, WIDTH, History
from moorline._cli.web.listing import Figures, Listing
from moorline._cli.web.snapshot import arrange

OURS = declarations.quorum("q").arguments


def problems_after(backlogs, consumers=1, rate=5.0, held=0):
    """With a sample every 5 s."""
    histories = {}
    for n, ready in enumerate(backlogs):
        queues = [
            Figures("moorline.workers.s", OURS, 0, 0, 1),
            Figures("moorline.events.s.h", OURS, ready, held, consumers, rate),
        ]
        snapshot = arrange(Listing(queues, ()), (), histories, 1e9 + 5 * n)
    return [each.text for each in problems.of_services(snapshot, ())]


@pytest.mark.parametrize(
    ("backlogs", "figures", "expected"),
    [
        (range(0, 300, 10), {}, "s: the backlog of h grows by 120 a minute"),
        ([7] * 30, {"rate": 0}, "s: the queue of h has not moved for 2\N{NO-BREAK SPACE}min"),
        (
            [7] * 5,
            {"consumers": 0},
            "s: no worker consumes the queue of h, which has 7 messages waiting",
        ),
        (
            [0] * 30,
            {"rate": 0, "held": 9},
            "s: the queue of h has not moved for 2\N{NO-BREAK SPACE}min",
        ),
        ([7] * 2, {"consumers": 0}, None),  # a restart
        ([0] * 25 + [900] * 5, {}, None),  # one burst
        (range(900, 0, -30), {}, None),
        ([0] * 30, {"rate": 0, "consumers": 0}, None),
        ([None] * 30, {"rate": None, "consumers": None}, None),
    ],
)
def test_only_a_lasting_backlog_is_a_problem(backlogs, figures, expected):
    assert problems_after(backlogs, **figures) == ([expected] if expected else [])


def test_a_queue_goes_to_the_service_that_gets_its_dead_letters_when_names_have_dots():
    queues = [Figures(f"moorline.dead.{name}", OURS, 0) for name in ("a", "a.b")]
    for name, owner in {"a.b.c": "a", "a.b.d": "a.b"}.items():
        arguments = {**OURS, **declarations.forwarding_to(f"moorline.dead.{owner}")}
        queues.append(Figures(f"moorline.events.{name}", arguments, 0))
    services = arrange(Listing(queues, ()), (), {}, 0).services
    assert {s.name: [q.title for q in s.queues] for s in services} == {"a": ["b.c"], "a.b": ["d"]}


@given(st.lists(st.tuples(st.floats(0, 2000), st.none() | st.integers(0, 10**9)), max_size=60))
def test_a_chart_stays_in_its_frame_and_holds_an_hour_at_most(samples):
    history, now = History(), 1e9
    for step, ready in samples:
        history.add(Figures("q", {}, ready), now := now + step)
        assert history.start >= now - HOUR
    for x, y in re.findall(r"[ML](\S+) (\S+?)h0", history.path(HOUR)):
        assert 0 <= float(x) <= WIDTH
        assert 0 <= float(y) <= HEIGHT
