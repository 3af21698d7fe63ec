"""Reading RabbitMQ's management API."""

import base64
import http.client
import urllib.request
from collections.abc import Sequence
from typing import TypeVar
from urllib.parse import quote

import msgspec

from moorline._core.settings import Endpoint
from moorline._transport.interface import Fault

T = TypeVar("T")

_TIMEOUT = 10.0


def get(urls: Sequence[str], endpoint: Endpoint, kind: type[T], *path: str) -> T:
    """From the first node that answers, with the endpoint's login. Blocks. Raises ``Fault``."""
    secret = ":".join(endpoint.login or ()).encode(errors="surrogateescape")
    login = base64.b64encode(secret).decode()
    failures = []
    for url in urls:
        parts = (
            url.rstrip("/").removesuffix("/api"),
            "api",
            *(quote(each, safe="") for each in path),
        )
        request = urllib.request.Request("/".join(parts))
        request.add_unredirected_header("Authorization", f"Basic {login}")
        try:
            with urllib.request.urlopen(
                request, timeout=_TIMEOUT, context=endpoint.tls
            ) as response:
                return msgspec.json.decode(response.read(), type=kind)
        except (OSError, ValueError, http.client.HTTPException, msgspec.DecodeError) as error:
            failures.append(f"{url}: {error}")
    raise Fault("; ".join(failures))
