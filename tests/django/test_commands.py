"""``manage.py moorline`` passes on the plain commands' options."""

import json

from moorline.testing import eventually
from tests.support.django import entries, on


@on(slow=["postgresql"])
async def test_each_of_several_processes_sets_django_up_and_has_the_inbox(project, bus, db):
    project.settings = {"MOORLINE": {"INBOX": "default"}}
    await project.run()
    worker = await project.worker("books", "--processes", "2", "--log-format=json")
    await eventually(lambda: worker.output.count("serving books") == 2)
    for number in range(10):
        assert await bus.client("books").call("enter", number=number) == 1
    await worker.drain()
    assert entries(db) == [*range(10)]
    assert all(json.loads(line) for line in worker.output.splitlines())
    assert "hunter2" not in worker.output
