"""What each policy does to moorline's queues, and that it is named first."""

import asyncio
import json
import logging
import shlex
import time

import pytest

import moorline
from moorline._broker import declarations, policies
from moorline._broker.policies import Policy, QueueInfo
from moorline._cli.doctor import examine
from moorline.testing import eventually
from tests.support.logins import operator_fixture  # noqa: F401
from tests.support.tools import logged, waiting_dead

DEAD, EVENTS = "moorline.dead.s", "moorline.events.s.fail"
HARMFUL = {
    "expires": {"expires": 3000},
    "message-ttl": {"message-ttl": 500},
    "max-length": {"max-length": 3},
    "overflow": {"overflow": "drop-head"},
    "delivery-limit": {"delivery-limit": 2},
}


def failing(retry=moorline.Retry(attempts=1), attempts=None):  # noqa: B008
    service = moorline.Service("s")

    @service.on("e", retry=retry)
    def fail(context: moorline.Context):
        ([] if attempts is None else attempts).append((context.attempt, time.monotonic()))
        raise ValueError("on purpose")

    return service


async def problems(bus, operator):
    found = await examine(bus._settings, [operator.management])
    return [each for each in found if each.check == "policies" and each.level == "problem"]


def obey(operator, cure):
    """What rabbitmqctl would do with it."""
    for command in cure.split(" && "):
        _, verb, *_, priority, name, pattern, definition = shlex.split(command)
        kind = {"set_policy": "policies", "set_operator_policy": "operator-policies"}[verb]
        policy = {"pattern": pattern, "definition": json.loads(definition), "apply-to": "queues"}
        path = f"{kind}/{operator.vhost}/{name}"
        operator.cluster.api("PUT", path, policy | {"priority": int(priority)})


@pytest.mark.each_broker
@pytest.mark.parametrize("key", HARMFUL)
async def test_the_doctor_names_a_policy_before_there_is_a_queue_to_harm(bus, operator, key):
    operator.set_policy(HARMFUL[key] | {"queue-leader-locator": "balanced"})
    [problem] = await problems(bus, operator)
    assert f"the policy 'theirs' breaks moorline's guarantees: {key} = " in problem.text
    obey(operator, problem.cure)
    assert await problems(bus, operator) == []
    assert "queue-leader-locator" in problem.cure


@pytest.mark.each_broker
async def test_a_worker_names_an_operators_policy_and_the_command_exempts_every_queue(
    connect, cluster, operator, processes, caplog
):
    operator.set_policy({"max-length": 3}, kind="operator-policies")
    bus, service = await connect(management=operator.management), failing()
    service.method(lambda: 0, name="m")
    async with bus.serve(service):
        [said] = await eventually(lambda: logged(caplog, "breaks moorline's", logging.ERROR))
        assert "the operator policy 'theirs'" in said
        assert "max-length = 3 deletes the oldest messages" in said
        code, printed, _ = await processes.command("doctor", "--management", operator.management)
        assert (code, "the operator policy 'theirs'" in printed) == (1, True)
        for command in said.split("rabbitmqctl")[1:]:
            await asyncio.to_thread(cluster.nodes[0].ctl, *shlex.split(command.rstrip(" &")))
        for n in range(10):
            await bus.publish("e", n)
        assert len(await waiting_dead(bus, "s", 10)) == 10

        async def is_cured():
            return not await problems(bus, operator)

        await eventually(is_cured)


@pytest.mark.each_broker
async def test_a_length_limit_that_rejects_loses_nothing_and_is_no_problem(bus, operator, raw):
    operator.set_policy({"max-length": 3, "overflow": "reject-publish"})
    async with bus.serve(failing(), grace=0):
        for n in range(10):
            await bus.publish("e", n)
            await eventually(lambda: bus.health().counters.handled > n)  # noqa: B023
        assert await problems(bus, operator) == []
        bodies = set()

        async def all_are_taken():
            bodies.add(getattr(await raw.take(DEAD), "body", b"0"))
            return len(bodies) == 10

        await eventually(all_are_taken)


@pytest.mark.slow
@pytest.mark.each_broker
async def test_under_expires_a_worker_that_can_tell_keeps_retries_and_dead_letters(
    connect, operator, raw
):
    operator.set_policy({"expires": 20_000})
    bus, attempts = await connect(management=operator.management), []
    await raw.declare(declarations.quorum("unattended"))
    async with bus.serve(failing(moorline.Retry(attempts=2, delay=45), attempts)):
        await raw.publish("moorline.events", "e", b"{")
        await bus.publish("e", 1)
        await eventually(lambda: len(attempts) == 2, 80)
        assert await raw.lacks("unattended")
        assert [each.body for each in await waiting_dead(bus, "s", 2)] == [b"{", b"1"]
    assert attempts[1][1] - attempts[0][1] >= 45


@pytest.mark.slow
@pytest.mark.each_broker
class TestTheHarmIsAsDocumented:
    async def test_expires_deletes_dead_letters_however_often_they_are_declared(
        self, bus, operator, raw
    ):
        operator.set_policy(HARMFUL["expires"])
        async with bus.serve(failing()):
            await bus.publish("e")
            await eventually(lambda: raw.holds(DEAD, ready=1))

            async def is_lost():
                await raw.declare(declarations.dead_letters("s"))
                return await raw.holds(DEAD, ready=0)

            await eventually(is_lost)

    async def test_message_ttl_cuts_a_retry_short_and_deletes_its_dead_letter(
        self, bus, operator, raw
    ):
        operator.set_policy(HARMFUL["message-ttl"])
        async with bus.serve(failing(moorline.Retry(attempts=2, delay=600), attempts := [])):
            await bus.publish("e")
            await eventually(lambda: raw.holds(DEAD, ready=1))
            await eventually(lambda: raw.holds(DEAD, ready=0))
        assert len(attempts) == 2

    async def test_max_length_rejects_events_and_deletes_dead_letters(self, bus, operator, raw):
        operator.set_policy(HARMFUL["max-length"])
        async with bus.serve(failing()):
            for n in range(10):
                await bus.publish("e", n)
                await eventually(lambda: bus.health().counters.dead_lettered > n)  # noqa: B023
        assert [each.body for each in await bus.dead_letters("s").list()] == [b"7", b"8", b"9"]
        with pytest.raises(moorline.Rejected):  # noqa: PT012
            for n in range(10):
                await bus.publish("e", n)

    async def test_drop_head_dead_letters_events_that_never_ran(self, bus, operator, raw):
        operator.set_policy(HARMFUL["overflow"] | HARMFUL["max-length"], pattern=EVENTS)
        async with bus.serve(failing()):
            pass
        for n in range(10):
            await bus.publish("e", n)
        assert len(await waiting_dead(bus, "s", 7)) == 7

    async def test_delivery_limit_dead_letters_events_and_deletes_casts(self, bus, operator, raw):
        operator.set_policy(HARMFUL["delivery-limit"])
        (service := failing()).method(lambda: 0, name="m")
        async with bus.serve(service):
            pass
        await bus.publish("e")
        await bus.client("s").cast("m")
        for queue in (EVENTS, "s") * 3:  # as a worker that dies would
            async with raw.connection() as connection:
                receiver = await connection.receiver(queue)
                await eventually(receiver.get)
        [letter] = await waiting_dead(bus, "s", 1)
        assert (letter.queue, await raw.holds("s", ready=0)) == (EVENTS, True)


RETRY = declarations.forwarding_to("q") | {"x-message-ttl": 1000}


@pytest.mark.parametrize(
    ("arguments", "policy", "keys"),
    [
        (RETRY, {"message-ttl": 1000, "max-length": 3}, set()),
        (RETRY, {"overflow": "reject-publish-dlx"}, {"overflow"}),
        (RETRY, {"overflow": "drop-head", "max-length-bytes": 9}, {"overflow", "max-length-bytes"}),
        ({}, {"overflow": "drop-head", "delivery-limit": -1}, set()),
        ({"x-expires": 300_000}, {"expires": 20_000}, set()),
        ({"x-overflow": "drop-head"}, {"max-length": 1}, set()),
    ],
)
def test_only_what_a_queue_is_open_to_is_a_harm(arguments, policy, keys):
    assert harms("q", arguments, policy) == keys


def harms(name, arguments, policy):
    arguments = dict(declarations.quorum(name, arguments).arguments)
    return policies.harms(QueueInfo(name, arguments, effective_policy_definition=policy)).keys()


def test_a_limit_that_rejects_is_a_harm_where_delays_end():
    assert harms("moorline.requeued.s.q", RETRY, {"max-length": 3}) == {"max-length"}


def test_a_harm_is_put_down_to_the_policy_that_has_it():
    queue = QueueInfo("a b'", dict(declarations.quorum("").arguments))
    users = [Policy("low", "", {"expires": 1}), Policy("high", "^a", {"max-length": 9}, priority=5)]
    operators = [Policy("limit", "", {"max-in-memory-length": 1}), Policy("x", "(", {}, priority=9)]
    planned = policies.as_planned(queue, users, operators)
    [harm] = policies.survey([planned], "/", users, operators)
    assert (harm.text.split("'")[1], shlex.split(harm.cure)[7]) == ("high", "6")
    assert shlex.split(harm.cure)[-3:-1] == ["moorline-a b'", "^a\\ b'$"]


async def test_exempting_one_service_leaves_another_exempt(bus, operator):
    operator.set_policy(HARMFUL["message-ttl"])
    for name in ("shop", "billing"):
        (service := moorline.Service(name)).method(lambda: 0, name="m")
        async with bus.serve(service):
            [problem] = await problems(bus, operator)
        obey(operator, problem.cure)
    assert await problems(bus, operator) == []
