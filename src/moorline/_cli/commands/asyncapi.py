"""``moorline asyncapi``."""

from typing import Annotated

import typer

from moorline._cli.asyncapi.document import document
from moorline._cli.commands.run import load_service
from moorline._cli.common import AsJson
from moorline._cli.output import print_json


def asyncapi(
    target: Annotated[str, typer.Argument(metavar="MODULE:SERVICE")], as_json: AsJson = False
) -> None:
    """Print an AsyncAPI 3 document of a service, from its annotations."""
    print_json(document(load_service(target)), compact=as_json)
