"""The ``moorline`` command. It parses, forwards and prints."""

import io
import re
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import typer

from moorline._cli import logs
from moorline._cli.common import exit_code
from moorline._errors import MoorlineError

_SINGLE = ("run", "call", "publish", "tail", "relay", "doctor", "console", "drill", "asyncapi")
_GROUPS = ("outbox", "link", "dead", "topology", "cluster")
_COMMANDS = _SINGLE + _GROUPS
#: The others are in a module of their own name.
_MODULES = {"call": "messages", "publish": "messages", "tail": "messages", "relay": "outbox"}


def make_app(commands: Iterable[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(
        help="RPC and events over RabbitMQ that survive a broker node dying.",
        epilog=(
            "Exit codes: 0 done; 1 the operation failed; 2 a mistake in the command or its "
            "settings; 3 not sent, so safe to repeat; 4 outcome unknown."
        ),
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # they can show local variables, such as a URL
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(lambda: None)  # or a single command would lose its name
    for name in commands:
        module = import_module(f"moorline._cli.commands.{_MODULES.get(name, name)}")
        if name in _GROUPS:
            app.add_typer(module.app, name=name)
        else:
            app.command()(getattr(module, name))
    return app


def main() -> None:
    """Only the command that is named is loaded, since a worker would carry the rest for good."""
    app = make_app([name for name in sys.argv[1:2] if name in _COMMANDS] or _COMMANDS)
    try:
        sys.exit(app(prog_name="moorline", standalone_mode=False))
    except MoorlineError as error:
        logs.fail(_redacted(str(error)))
        sys.exit(exit_code(error))
    except typer.Abort:
        sys.exit("Aborted!")
    except typer.TyperException as error:
        usage: Any = error  # typer does not export the class of its usage errors
        usage.show(text := io.StringIO())
        sys.stderr.write(_redacted(text.getvalue()))
        sys.exit(usage.exit_code)


def _redacted(text: str) -> str:
    """Errors quote the argument that they are about, which may be a URL in the wrong place."""
    for argument in sys.argv[1:]:
        for login in re.findall(r"(?<=://).*:.*@", argument, re.DOTALL):
            escaped = repr(login)[1:-1]
            for spelling in (login, escaped, escaped.replace("'", r"\'")):
                text = text.replace(spelling, "***@")
    return text
