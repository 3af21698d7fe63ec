import pytest

import moorline

TASK = {"queue": "q", "codec": "celery", "name": "t"}


class Waiting(moorline.Codec):
    def encode(self, value): ...

    async def decode(self, body, annotation): ...


def handler(payload): ...


def other(payload): ...


@pytest.mark.parametrize(
    ("options", "error", "reason"),
    [
        ({}, moorline.ConfigError, "takes queue=, or else exchange="),
        ({"queue": "q", "exchange": "x"}, moorline.ConfigError, "takes queue="),
        ({"queue": "q", "routing_key": "k"}, moorline.ConfigError, "takes queue="),
        ({"queue": ""}, moorline.InvalidMessage, "a queue's name is a string of 1 to 255"),
        ({"exchange": "x" * 256}, moorline.InvalidMessage, "an exchange's name"),
        ({"queue": "q", "priority": 256}, moorline.InvalidMessage, "from 0 to 255"),
        ({"queue": "q", "headers": {"CC": "q2"}}, moorline.InvalidMessage, "belongs to"),
        ({"queue": "q", "codec": "pickle"}, moorline.ConfigError, "never unpickles"),
        ({"queue": "q", "codec": "xml"}, moorline.ConfigError, "use json, msgpack"),
        ({"queue": "q", "codec": moorline.Codec}, moorline.ConfigError, "an instance of"),
        ({"queue": "q", "codec": "celery"}, moorline.InvalidMessage, "name="),
        (TASK | {"headers": {"timelimit": 5}}, moorline.InvalidMessage, "timelimit cannot be"),
        (TASK | {"headers": {"countdown": 5}}, moorline.InvalidMessage, "give eta"),
        (TASK | {"headers": {"expires": 60}}, moorline.InvalidMessage, "ISO 8601"),
        ({"queue": "q", "codec": Waiting()}, moorline.ConfigError, "cannot be async"),
        ({"queue": "q", "codec": "cloudevents"}, moorline.InvalidMessage, "name="),
    ],
)
async def test_a_mistaken_send_names_its_cause(moorline_bus, options, error, reason):
    with pytest.raises(error, match=reason):
        await moorline_bus.send({}, **options)


@pytest.mark.parametrize(
    ("patterns", "options", "reason"),
    [
        ((), {}, "takes the same messages"),
        (("a",), {}, "takes the same messages"),
        (("b",), {"codec": "msgpack"}, "only retry and timeout may differ"),
        (("b",), {"concurrency": 1}, "only retry and timeout may differ"),
    ],
)
def test_functions_that_cannot_share_a_queue_are_refused(patterns, options, reason):
    service = moorline.Service("s")
    service.consume("q", *(["a"] if patterns else []))(handler)
    with pytest.raises(moorline.ConfigError, match=reason):
        service.consume("q", *patterns, **options)(other)


def test_consume_without_a_queue_is_refused():
    with pytest.raises(moorline.ConfigError, match="needs a queue"):
        moorline.Service("s").consume(handler)
