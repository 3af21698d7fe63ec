"""Django has one set of settings for each process, so it is never imported in pytest's own."""

import json
import textwrap

import pytest

PRELUDE = """
import django, io
django.setup()
from django.core.management import call_command
from django.db import connection, connections, transaction
import moorline.django
from moorline.django import publish, send
from tests.django.project.models import Entry

for alias in connections if {migrate} else ():
    call_command("migrate", run_syncdb=True, database=alias, verbosity=0, skip_checks=True)
"""


class Project:
    def __init__(self, processes, db_url):
        self._processes = processes
        self.databases, self.database_settings, self.settings = {"default": db_url}, {}, {}

    def start(self, *arguments, **env):
        return self._processes.start(
            *arguments,
            DJANGO_SETTINGS_MODULE="tests.django.project.settings",
            DATABASES=json.dumps(self.databases),
            DATABASE_SETTINGS=json.dumps(self.database_settings),
            SETTINGS=json.dumps(self.settings),
            **env,
        )

    def manage(self, *arguments, **env):
        return self.start("-m", "django", *arguments, **env)

    async def run(self, source="", migrate=True):
        script = self.start("-c", PRELUDE.format(migrate=migrate) + textwrap.dedent(source))
        assert await script.exit_code() == 0, script.output
        return script.output

    async def worker(self, service, *options):
        worker = self.manage(
            "moorline", "run", f"tests.django.project.services:{service}", *options
        )
        await worker.says("serving")
        return worker


@pytest.fixture
def project(processes, db_url):
    return Project(processes, db_url)
