"""Mistakes in a service's definition are found before any message is taken."""

import asyncio
import socket

import pytest

import moorline


def generator():
    yield


def unknown_type(value: "Missing"): ...  # noqa: F821


def socket_argument(value: socket.socket): ...


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda s: moorline.Service("a.*"), "cannot be a service name"),
        (lambda s: moorline.Service("a", concurrency=0), "concurrency must be"),
        (lambda s: moorline.Service("a", version="1"), "a version is"),
        (lambda s: moorline.Retry(attempts=0), "attempts must be"),
        (lambda s: s.method(generator), "is a generator"),
        (lambda s: s.method("name"), "not a function"),
        (lambda s: s.method(lambda: 1), "no name of its own"),
        (lambda s: s.method(lambda *a: 1, name="m"), "by name"),
        (lambda s: [s.method(unknown_type) for _ in "12"], "already has a method"),
        (lambda s: [s.on("e")(unknown_type) for _ in "12"], "already has a subscription"),
        (lambda s: s.on(unknown_type), "needs a pattern"),
        (lambda s: s.on("order*"), "would match nothing"),
        (lambda s: s.on("e", retry=3), "takes a moorline.Retry"),
    ],
)
def test_a_bad_definition_is_refused_at_once(mistake, cause):
    with pytest.raises(moorline.ConfigError, match=cause):
        mistake(moorline.Service("s"))


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda s: None, "no methods, event handlers or schedules"),
        (lambda s: s.method(unknown_type), "'Missing' is not defined"),
        (lambda s: s.method(socket_argument), "JSON cannot carry"),
        (lambda s: s.on("e", name="h")(lambda a, b: 1), "only the payload"),
    ],
)
async def test_a_bad_annotation_is_refused_when_served(moorline_bus, mistake, cause):
    mistake(service := moorline.Service("s"))
    with pytest.raises(moorline.ConfigError, match=cause):
        await moorline_bus.serve(service).__aenter__()
    assert not moorline_bus.health().subscriptions


async def test_a_bus_that_is_closed_or_on_another_loop_says_so(moorline_bus):
    with pytest.raises(moorline.ConfigError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, moorline_bus.publish("e"))
    await moorline_bus.close()
    await moorline_bus.close()
    with pytest.raises(moorline.ConfigError, match="closed"):
        await moorline_bus.publish("e")
    assert not moorline_bus.health()
