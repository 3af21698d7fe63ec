"""pytest fixtures. In conftest.py: ``pytest_plugins = ["moorline.testing.fixtures"]``."""

import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Any

import pytest
import pytest_asyncio

import moorline
from moorline.testing import Cluster, MemoryBroker, Proxy


@pytest.fixture
def moorline_broker() -> Iterator[MemoryBroker]:
    """An in-memory broker of this test's own, with its clock and its record of messages."""
    broker = MemoryBroker(f"test-{secrets.token_hex(4)}")
    yield broker
    broker.discard()


@pytest_asyncio.fixture
async def moorline_bus(moorline_broker: MemoryBroker) -> AsyncIterator[moorline.Bus]:
    async with moorline.connect(moorline_broker.url) as bus:
        yield bus


@pytest.fixture
def moorline_blocking_bus(moorline_broker: MemoryBroker) -> Iterator[moorline.blocking.Bus]:
    with moorline.blocking.connect(moorline_broker.url) as bus:
        yield bus


@pytest.fixture(scope="session")
def moorline_cluster_options() -> dict[str, Any]:
    """Override this to give ``Cluster`` other arguments."""
    return {}


@pytest.fixture(scope="session")
def _moorline_shared_cluster(moorline_cluster_options: dict[str, Any]) -> Iterator[Cluster]:
    with Cluster(**moorline_cluster_options) as cluster:
        yield cluster


@pytest.fixture
def moorline_cluster(_moorline_shared_cluster: Cluster) -> Iterator[Cluster]:
    """Three real nodes, shared by the session. Those that a test stops are started after it."""
    yield _moorline_shared_cluster
    _moorline_shared_cluster.start()


@pytest.fixture
def moorline_vhost(moorline_cluster: Cluster) -> Iterator[str]:
    """The name of an empty virtual host of this test's own."""
    name = moorline_cluster.add_vhost()
    yield name
    moorline_cluster.start()
    if any(each["name"] == name for each in moorline_cluster.api("GET", "vhosts")):  # unless wiped
        moorline_cluster.api("DELETE", f"vhosts/{name}")


@pytest.fixture
def moorline_url(moorline_cluster: Cluster, moorline_vhost: str) -> str:
    """That virtual host, on every node."""
    return moorline_cluster.url_for(vhost=moorline_vhost)


@pytest.fixture
def moorline_proxy(moorline_cluster: Cluster) -> Iterator[Proxy]:
    """A proxy in front of the first node."""
    with Proxy(moorline_cluster.nodes[0].address) as proxy:
        yield proxy


@pytest.fixture
def moorline_proxy_url(
    moorline_cluster: Cluster, moorline_proxy: Proxy, moorline_vhost: str
) -> str:
    """The test's virtual host, through that proxy alone."""
    return moorline_cluster.url_for(moorline_proxy.address, vhost=moorline_vhost)
