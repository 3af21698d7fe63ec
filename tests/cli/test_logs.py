import json
import logging
import sys
from datetime import UTC, datetime

import pytest
from opentelemetry.sdk.trace import TracerProvider

from moorline._cli.logs import JsonFormatter
from tests.support.processes import Processes


def formatted(message, *arguments, exc_info=None, **extra):
    logger = logging.getLogger("app")
    record = logger.makeRecord("app", logging.ERROR, "", 0, message, arguments, exc_info, "", extra)
    line = JsonFormatter().format(record)
    assert "\n" not in line
    return json.loads(line, parse_constant=pytest.fail)


def lines(process):
    return [json.loads(each) for each in process.output.splitlines()]


def test_a_record_is_one_object_with_its_exception_extra_fields_and_span():
    with TracerProvider().get_tracer("test").start_as_current_span("work") as span:
        try:
            raise ValueError("two\nlines")
        except ValueError:
            line = formatted("order %d", 7, exc_info=sys.exc_info(), items=[1], level="gold")
    ids = span.get_span_context()
    assert abs(datetime.fromisoformat(line.pop("time")) - datetime.now(UTC)).total_seconds() < 60
    assert line.pop("exception").endswith("ValueError: two\nlines")
    assert (int(line.pop("trace_id"), 16), int(line.pop("span_id"), 16)) == ids[:2]
    assert line == {"level": "ERROR", "logger": "app", "message": "order 7"} | {
        "pid": line["pid"],
        "items": [1],
        "extra_level": "gold",
    }
    assert list(formatted("idle")) == ["time", "level", "logger", "message", "pid"]


def test_no_value_costs_the_line_that_it_is_in():
    class Unprintable:
        def __repr__(self):
            raise RuntimeError

    (cycle := []).append(cycle)
    line = formatted("%d", "\udc80", nan=float("nan"), cycle=cycle, odd=Unprintable(), k={(1,): 2})
    assert (line["message"], line["nan"], line["cycle"]) == ("%d % ['\\udc80']", "nan", "[[...]]")
    assert ("Unprintable" in line["odd"], line["k"]) == (True, "{(1,): 2}")


async def test_every_line_is_json_and_a_handlers_has_its_messages_id(bus, processes):
    service = "tests.support.supervised:service"
    run = processes.start("-m", "moorline", "run", service, "--log-format=json", "--processes=1")
    await run.says("serving")
    await bus.publish("plain", id="first")
    await bus.publish("async", id="second")
    await run.says("careful")
    await run.says("on the loop")
    await run.drain()
    ids = {each["message"]: each.get("message_id") for each in lines(run)}
    assert [ids["in a thread"], ids["on the loop"], ids["stopping"]] == ["first", "second", None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        ("run app:service", 1, "ZeroDivisionError"),
        ("run none:service --processes=2", 2, "no module 'none'"),
        ("relay sqlite:///x.db --url=localhost", 2, "starts with"),
        ("link run none.toml", 2, "none.toml"),
    ],
)
async def test_the_error_that_ends_a_command_is_json_too(tmp_path, command, code, cause):
    (tmp_path / "app.py").write_text("import logging; logging.basicConfig(); 1 / 0")
    with Processes("memory://", tmp_path) as processes:
        processes.cwd = tmp_path
        run = processes.start("-m", "moorline", *command.split(), "--log-format=json")
        assert (await run.exit_code(), cause in str(lines(run)[-1])) == (code, True)
