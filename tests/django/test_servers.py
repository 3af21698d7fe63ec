"""Views that publish, in web servers that fork after loading the project."""

import asyncio
import itertools
import sys
from pathlib import Path

import pytest

from moorline.testing import eventually
from tests.support.django import entries, first_on, stored
from tests.support.stores import Subscriber
from tests.support.web import port_fixture, request  # noqa: F401

APP = "tests.django.project.wsgi:application"


def gunicorn(port):
    return "-m", "gunicorn", "--preload", "--workers=2", "--threads=4", f"-b127.0.0.1:{port}", APP


def uwsgi(port):
    options = "--master", "--processes=2", "--threads=4", "--die-on-term", "--need-app"
    program = Path(sys.executable).with_name("uwsgi")
    return program, *options, f"--http-socket=127.0.0.1:{port}", f"--module={APP}"


@first_on("postgresql")
@pytest.mark.parametrize("server", [pytest.param(gunicorn, marks=pytest.mark.slow), uwsgi])
async def test_each_worker_publishes_what_it_commits(project, bus, db, port, server):
    await project.run()
    web, relay = project.start(*server(port)), project.manage("moorline", "relay")
    subscriber, numbers, answers = Subscriber(pattern="entered"), itertools.count(), []

    async def both_have_answered():
        asking = (request(port, f"enter/{next(numbers)}") for _ in range(10))
        answers.extend(answer for _, answer in await asyncio.gather(*asking))
        return len({each["pid"] for each in answers}) == 2

    async with bus.serve(subscriber.service):
        assert await eventually(lambda: request(port, "announce/0")) == (200, {})
        await eventually(both_have_answered)
        committed = [*range(0, len(answers), 2)]
        await subscriber.has(len(committed))
        await eventually(lambda: not stored(db))
    assert sorted(subscriber.got) == entries(db) == committed
    assert len({each["id"] for each in answers}) == len(answers)
    await relay.drain()
    assert "Traceback" not in web.output
