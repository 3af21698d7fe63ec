"""For tests of web servers on loopback."""

import socket
from contextlib import contextmanager, suppress

import aiohttp
import pytest


@pytest.fixture(name="port")
def port_fixture():
    with reserved_port() as port:
        yield port


@contextmanager
def reserved_port():
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


async def request(port, path, body=None, method=None, **headers):
    """The status and the JSON, if it is that. None while the server does not listen."""
    method = method or ("POST" if body else "GET")
    with suppress(aiohttp.ClientConnectionError):
        url = f"http://127.0.0.1:{port}/{path}"
        async with aiohttp.request(method, url, json=body, headers=headers) as response:
            is_json = response.content_type == "application/json"
            return response.status, await response.json() if is_json else None
