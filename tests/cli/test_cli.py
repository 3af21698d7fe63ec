import asyncio
import json
import signal
import socket
from datetime import UTC, datetime, timedelta

import pytest

import moorline
from moorline._transport.interface import Queue
from moorline.testing import eventually
from tests.support.processes import Processes
from tests.support.tools import waiting_dead

pytestmark = pytest.mark.oldest_broker


@pytest.fixture
def offline(tmp_path):
    with Processes("memory://", tmp_path) as processes:
        yield processes


async def test_call_prints_the_result_and_its_exit_code_says_what_is_safe(processes):
    await processes.worker("shop", "--server", "one")
    arguments = ("n=1", "s=text", "zip=01234", 'quoted="1"', "list=[1, null]", "empty=", "eq=a=b")
    code, out, _ = await processes.command(
        "call", "shop", "echo", *arguments, "--server=one", "--json"
    )
    values = {"n": 1, "s": "text", "zip": "01234", "quoted": "1", "list": [1, None]}
    assert (code, json.loads(out), out.count("\n")) == (0, values | {"empty": "", "eq": "a=b"}, 1)
    for command, expected_code, cause in [
        ("shop fail text=\x1b[2Jboom", 1, "ValueError: \\x1b[2Jboom"),
        ("shop once n=x", 1, "Expected `int`"),
        ("shop nothing", 1, "it has again, echo, fail, once"),
        ("nobody echo", 3, "no queue takes"),
        ("shop once n=1 seconds=9 --timeout 1", 4, "no reply"),
        ("shop once n=2 --broadcast", 0, ""),
    ]:
        code, out, error = await processes.command("call", *command.split())
        assert (code, out, cause in error) == (expected_code, "", True), error
    await eventually(lambda: 2 in processes.noted("once"))


async def test_tail_shows_what_publish_sends(processes):
    plain, as_json = (
        processes.start("-m", "moorline", "tail", "order.*", *options)
        for options in ([], ["--json", "--count=2"])
    )
    await asyncio.gather(plain.says("watching"), as_json.says("watching"))
    first = await processes.command(
        "publish", "order.a", '{"n": "é\u009b"}', "--id=i", "--header=h=v"
    )
    await processes.command("publish", "order.b", "-", stdin=b"\xef\xbb\xbf[1]\r\n")
    assert (first, await as_json.exit_code()) == ((0, "i\n", ""), 0)
    event = json.loads(as_json.output.splitlines()[1])
    assert (event["id"], event["payload"], event["headers"]) == ("i", {"n": "é\u009b"}, {"h": "v"})
    await plain.says('order.a {"n":"é\\u009b"}\norder.b [1]\n')
    plain.send_signal(signal.SIGINT)
    assert (await plain.exit_code(), "Traceback" in plain.output) == (130, False)


async def test_dead_letters_are_listed_shown_and_purged(bus, processes, raw):
    await processes.worker("shop")
    await bus.client("shop").cast("fail", text="[red]boom\x1b")
    await waiting_dead(bus, "shop", 1)
    await raw.publish("moorline.events", "tick", b"\xff")
    cast, event = await waiting_dead(bus, "shop", 2)
    _, table, _ = await processes.command("dead", "list", "shop")
    assert (cast.id in table, "ValueError: [red]boom\\x1b" in table) == (True, True)
    assert "raise ValueError(text)" in (await processes.command("dead", "show", "shop", cast.id))[1]
    _, listed, _ = await processes.command("dead", "list", "shop", "--json")
    assert {each["id"]: each for each in json.loads(listed)}[event.id]["body_base64"] == "/w=="
    code, out, error = await processes.command("dead", "purge", "shop", event.id, "typo")
    assert (code, out, error) == (1, "purged 1\n", "moorline: not found: typo\n")
    _, out, _ = await processes.command("dead", "purge", "shop", "--all", "--json")
    assert json.loads(out) == {"purged": [cast.id]}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("call s m --url localhost", "starts with"),
        ("call s m --url amqp://u:hunter#2@h/", "Percent-encode"),
        ("call s m novalue", "KEY=VALUE"),
        ("call s m a={broken", "bad value for 'a'"),
        ("call s m --timeout 0", "timeout must be"),
        ("publish e {broken", "bad payload"),
        ("tail order*", "would match nothing"),
        ("dead purge s", "--all"),
        ("run shop", "MODULE:SERVICE"),
        ("run no.such:s", "no module 'no.such'"),
        ("run ./tests/support/services.py:typo", "it has shop, slow"),
        ("cluster up --server /no/such", "was not found"),
        ("frobnicate", "No such command"),
    ],
)
async def test_a_mistake_gets_its_cause_and_no_traceback(offline, command, cause):
    code, out, error = await offline.command(*command.split())
    assert (code, out, cause in error, "hunter" in error) == (2, "", True, False), error


@pytest.mark.broker
async def test_cluster_up_prints_a_working_url_and_leaves_nothing_running(offline):
    up = offline.start("-m", "moorline", "cluster", "up", "--nodes", "1", "--json")
    await up.says("}]}")
    described = json.loads(up.output)
    async with moorline.connect(described["url"]) as bus:
        await bus.publish("e")
    await up.drain()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", described["nodes"][0]["port"]))


async def test_tail_goes_on_past_messagepack_that_json_has_no_form_for(bus, processes):
    tail = processes.start("-m", "moorline", "tail", "--count", "2")
    await tail.says("watching")
    await bus.publish("odd", {True: 1}, codec="msgpack")
    await bus.publish("plain", {"n": 1}, codec="msgpack")
    assert await tail.exit_code() == 0
    assert tail.output.splitlines()[-2:] == ["odd <not JSON: {True: 1}>", 'plain {"n":1}']


async def test_publish_and_cast_take_a_delay_or_a_time(processes, raw):
    await raw.declare(Queue("shop"))
    soon = (datetime.now(UTC) + timedelta(seconds=120)).isoformat()
    event, cast, naive, call = await asyncio.gather(
        processes.command("publish", "tick", "1", "--at", soon),
        processes.command("call", "shop", "once", "n=1", "--cast", "--delay=100"),
        processes.command("publish", "tick", "1", "--at=2030-01-01"),
        processes.command("call", "shop", "once", "--delay=1"),
    )
    assert (event[0], cast[0]) == (0, 0)
    assert "with its offset" in naive[2]
    assert "need --cast" in call[2]
    await eventually(lambda: raw.holds("moorline.delay.64000", ready=2))
