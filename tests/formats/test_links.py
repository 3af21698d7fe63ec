"""A link's queues, record and hops, against the literals."""

import pytest

from tests.formats import scenarios
from tests.formats.broker import wait_for
from tests.formats.literals import assert_matches, load


def test_queues_records_and_hops_are_written_as_before(release, downstream, new, broker):
    assert_matches(scenarios.linking(new, broker, downstream), load(release, "linking"))


@pytest.mark.amqp10
def test_what_a_protocol_has_no_place_for_crosses_as_before(release, downstream, new, broker):
    assert_matches(scenarios.bridging(new, broker, downstream), load(release, "bridging"))


def test_a_frozen_link_is_taken_over(release, downstream, new, broker):
    frozen = load(release, "linking")
    broker.declare(frozen["topology"])
    broker.publish(frozen["records"]["orders"], frozen["parked"], frozen["buffered"])
    broker.publish(frozen["forwarded"]["orders"])  # it has made its one hop
    link = scenarios.links_between(broker, downstream)["orders"] | {"bindings": ["us.#"]}
    far = scenarios.open_downstream(downstream, "orders", "#")
    app = new.connect(broker.url)

    def counts():
        status = app.link("status", link)
        return [status[each] for each in ("backlog", "forwarded", "parked", "skipped")]

    wait_for(lambda: counts() == [2, 1, 1, 0])
    app.run_links(link)
    wait_for(lambda: app.link_states() == ["running"])
    assert app.link("replay", link) == 1
    assert downstream.take(far, "buffered")["routing_key"] == "eu.wanted"
    assert downstream.take(far, "parked")["routing_key"] == "eu.other"
    app.stop_links()
    assert counts() == [0, 3, 0, 1]
    # Only the record says that the old binding is there to be removed.
    bound = [each for each in broker.topology()["bindings"] if each.startswith("orders |")]
    assert bound == ["orders | us.# | moorline.link.orders"]
