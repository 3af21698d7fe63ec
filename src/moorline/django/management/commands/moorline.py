"""``manage.py moorline``: the ``moorline`` command, with its URLs taken from the settings."""

import argparse
import os
import sys
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections

from moorline import _cli
from moorline._errors import ConfigError
from moorline.django import _settings


class Command(BaseCommand):
    help = "Runs a moorline command, such as run or relay, on this project's broker and databases."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--database", default="default", help="The alias of the outbox.")
        parser.add_argument("command", help="Such as run, relay, outbox or dead.")
        parser.add_argument("arguments", nargs=argparse.REMAINDER, help="See COMMAND --help.")

    def handle(self, *, database: str, command: str, arguments: list[str], **_: Any) -> None:
        ours = CommandParser(
            add_help=False,
            allow_abbrev=False,
            called_from_command_line=self._called_from_command_line,  # type: ignore[attr-defined]
        )
        ours.add_argument("--database", default=database)
        for applied_already in ("--settings", "--pythonpath"):
            ours.add_argument(applied_already)
        given, arguments = ours.parse_known_args(arguments)
        try:
            # Not as arguments, where any user of the host could read the passwords.
            os.environ.update(_environment(command, given.database))
        except ConfigError as error:
            raise CommandError(str(error), returncode=2) from None
        if command == "relay":
            arguments.insert(0, "--no-create")  # that is for migrations to do
        connections.close_all()  # those of the system checks
        sys.argv[1:] = command, *arguments
        _cli.main()


def _environment(command: str, outbox: str) -> dict[str, str]:
    settings = _settings.read()
    found = {"MOORLINE_URL": settings.url} if settings.url else {}
    if command == "run" and settings.inbox is not None:
        found["MOORLINE_INBOX"] = _with_password(settings.inbox)
    if command in ("relay", "outbox"):
        found["MOORLINE_OUTBOX"] = _with_password(outbox)
    return found


def _with_password(alias: str) -> str:
    return _settings.database_url(alias).render_as_string(hide_password=False)
