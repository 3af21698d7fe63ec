"""The ``moorline`` command. It parses, forwards and prints."""

import io
import re
import sys
from typing import Any

import typer

from moorline._cli import logs
from moorline._cli.commands import (
    asyncapi,
    cluster,
    console,
    dead,
    doctor,
    drill,
    link,
    messages,
    outbox,
    run,
    topology,
)
from moorline._cli.common import exit_code
from moorline._errors import MoorlineError

app = typer.Typer(
    help="RPC and events over RabbitMQ that survive a broker node dying.",
    epilog=(
        "Exit codes: 0 done; 1 the operation failed; 2 a mistake in the command or its settings; "
        "3 not sent, so safe to repeat; 4 outcome unknown."
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can show local variables, such as a URL
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(messages.call)
app.command()(messages.publish)
app.command()(messages.tail)
app.command()(outbox.relay)
app.command()(doctor.doctor)
app.command()(console.console)
app.command()(drill.drill)
app.command()(asyncapi.asyncapi)
app.add_typer(outbox.app, name="outbox")
app.add_typer(link.app, name="link")
app.add_typer(dead.app, name="dead")
app.add_typer(topology.app, name="topology")
app.add_typer(cluster.app, name="cluster")


def main() -> None:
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
