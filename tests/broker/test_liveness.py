"""The liveness machine, tick by tick."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorline._broker.liveness import TRANSITIONS, WINDOW, Action, Liveness, Operation, State
from moorline._broker.timings import DEFAULTS, for_heartbeat

TICK = DEFAULTS.tick


class Connection:
    """A machine with one publisher, whose channel is replaced when the machine says so."""

    def __init__(self, timings=DEFAULTS):
        self.machine, self.publisher = Liveness(timings), Operation(waiting=False)
        self.now, self.replaced, self.actions = 0.0, [], []
        self.machine.connected(again=False)
        self.machine.opened(self.publisher)

    def tick(self, waiting=True, answered=False, traffic=0, blocked=False, can_probe=False):
        self.now += TICK
        self.publisher.waiting, self.publisher.answered = waiting, answered
        action, expired = self.machine.tick(
            [self.publisher], traffic, blocked=blocked, can_probe=can_probe
        )
        assert expired in ([], [self.publisher])
        if expired:
            self.replaced.append(self.now)
            self.machine.opened(self.publisher)
        if action:
            self.actions.append((self.now, action))
        return action

    def run(self, seconds, **inputs):
        for _ in range(round(seconds / TICK)):
            self.tick(**inputs)


stretches = st.lists(
    st.tuples(
        st.integers(1, 40),
        st.fixed_dictionaries(
            {
                "waiting": st.booleans(),
                "answered": st.sampled_from([False, False, True]),
                "traffic": st.sampled_from([0, 0, 0, 1, 50]),
                "blocked": st.sampled_from([False] * 5 + [True]),
                "can_probe": st.booleans(),
            }
        ),
        st.sampled_from([None, None, None, "cut", "silence", "alarm"]),
    ),
    max_size=20,
)


def play(stretches):
    """Yields the connection and the inputs after each tick. A node that is left is replaced."""
    connection = Connection()
    for ticks, inputs, fault in stretches:
        if fault == "alarm":
            connection.machine.note_silence(1)
        for tick in range(ticks):
            reconnects = connection.machine.state is State.DOWN or (
                not tick and fault in ("cut", "silence")
            )
            if reconnects:
                connection.machine.lost(silently=fault != "cut")
                connection.machine.connected(again=True)
            yield connection, inputs, connection.tick(**inputs), reconnects


@given(stretches)
def test_a_node_is_never_left_soon_after_it_answered_or_blocked_publishers(stretches):
    heard = 0.0
    for connection, inputs, action, reconnected in play(stretches):
        heard = connection.now - TICK if reconnected else heard
        if inputs["answered"] or inputs["traffic"] or inputs["blocked"]:
            heard = connection.now
        assert action is not Action.LEAVE or connection.now - heard >= DEFAULTS.node
        assert action is not Action.PROBE or inputs["can_probe"]
        assert 1 <= connection.publisher.window <= WINDOW


@given(stretches, st.booleans())
def test_a_node_that_has_stopped_answering_is_left_whatever_came_before(stretches, publishes):
    *_, (connection, *_) = [(Connection(),), *play(stretches)]
    connection.machine.lost(silently=False)
    connection.machine.connected(again=True)
    since = connection.now
    while connection.tick(waiting=publishes, can_probe=True) is not Action.LEAVE:
        assert connection.now - since <= DEFAULTS.node + DEFAULTS.probe_period * (not publishes) + 1


@given(stretches)
def test_a_node_that_answers_ends_the_recovery_and_the_priority(stretches):
    *_, (connection, *_) = [(Connection(),), *play(stretches)]
    machine = connection.machine
    machine.lost(silently=True)
    machine.connected(again=True)
    assert (machine.is_recovering, machine.priority > 0) == (True, True)
    connection.run(DEFAULTS.recovery, answered=True)
    assert (machine.state, machine.is_recovering, machine.priority) == (State.HEALTHY, False, 0)


def test_only_a_suspect_node_is_left():
    leaving = [state for (state, _), (_, action) in TRANSITIONS.items() if action is Action.LEAVE]
    assert leaving == [State.SUSPECT]


def test_a_silent_channel_is_replaced_before_its_node_is_left():
    connection = Connection()
    connection.tick(answered=True)
    connection.run(13)
    assert (connection.replaced, connection.actions) == ([11.5], [(12.5, Action.LEAVE)])


def test_a_longer_heartbeat_gives_a_node_longer():
    connection = Connection(for_heartbeat(60))
    connection.run(12 * DEFAULTS.node)
    assert connection.actions == []


@pytest.mark.parametrize(("traffic", "after"), [(19, 15), (20, 1)])
def test_a_quiet_node_is_probed_soon_after_a_burst_and_again_while_silent(traffic, after):
    connection = Connection()
    connection.tick(waiting=False, traffic=traffic)
    connection.run(after + 2, waiting=False, can_probe=True)
    assert connection.actions == [(TICK + after + more, Action.PROBE) for more in (0, 2)]


def test_a_probe_whose_time_is_up_as_traffic_returns_is_no_channel_to_replace():
    connection = Connection()
    connection.machine.note_silence()
    connection.run(
        DEFAULTS.probe_period + DEFAULTS.new_channel - TICK, waiting=False, can_probe=True
    )
    connection.tick(waiting=False, traffic=1)
    assert (connection.replaced, connection.machine.probe) == ([], None)


@pytest.mark.parametrize(("age", "waited"), [(0, 2), (9, 2), (20, 11)])
def test_a_channel_opened_in_an_election_is_not_trusted_for_its_first_answer(age, waited):
    """That may be from one queue, while the next message hangs on another's old leader."""
    connection = Connection()
    connection.machine.note_silence()
    connection.run(age + TICK, answered=True)
    connection.run(11)
    assert connection.replaced[0] == age + TICK + waited


def test_short_stalls_after_a_silence_do_not_prolong_the_recovery():
    connection = Connection()
    connection.machine.note_silence()
    for _ in range(10):
        connection.run(5, answered=True)
        connection.run(3)
    assert (connection.replaced, connection.machine.is_recovering) == ([7], False)
