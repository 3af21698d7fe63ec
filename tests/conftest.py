import dataclasses
import functools
import gc
import logging
import os
import re
import signal
from contextlib import AsyncExitStack, ExitStack

import pytest
import sqlalchemy as sa
from hypothesis import settings

import moorline
from moorline._broker import timings
from moorline.testing import REFUSALS_OF_4_3, Cluster
from moorline.testing._node import find_server
from tests.support.awaiting import Awaiting
from tests.support.certificates import Certificates
from tests.support.databases import KINDS, Servers
from tests.support.processes import Processes
from tests.support.raw import Raw, over_amqp10

pytest_plugins = ["moorline.testing.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell ignores SIGINT in background jobs, and the processes that we interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Without cached bytecode, each of the tests' many processes would compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

REFUSE_DEPRECATED = bool(os.environ.get("REFUSE_DEPRECATED"))
BROKER_MESSAGE_LIMIT = 4 * 1024 * 1024


def rabbitmq_version():
    """With no broker at all, the tests that need one are kept, and fail."""
    try:
        server = find_server(None).resolve()
    except moorline.ConfigError:
        return 4, 2
    patterns = "plugins/rabbit-[0-9]*", "*/**/plugins/rabbit-[0-9]*"
    found = (each for pattern in patterns for each in server.parents[1].glob(pattern))
    return tuple(map(int, re.findall(r"\d+", next(found).name)[:2]))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"moorline_cluster", "far_cluster"} & set(item.fixturenames):
            item.add_marker("broker")
        for costly in {"far_cluster", "old_process"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(costly))  # so that one process sets it up
        if item.get_closest_marker("amqp10"):
            item.add_marker("rabbitmq4")
    version = rabbitmq_version()
    ruled_out = {
        "transient_queues": REFUSE_DEPRECATED,
        "rabbitmq4": version < (4, 0),
        "rabbitmq43": version < (4, 3),
        "outside": not os.environ.get("MOORLINE_TEST_AMQP10_URL"),
    }
    for mark, unwanted in ruled_out.items():
        left_out = [item for item in items if unwanted and item.get_closest_marker(mark)]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """xdist cannot pass on output that has a lone surrogate, and tests log those on purpose."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


def cluster_options(certificates, nodes=1, strict=False):
    refusals = REFUSALS_OF_4_3 if strict or REFUSE_DEPRECATED else {}
    return {
        "nodes": nodes,
        "plugins": ["rabbitmq_auth_mechanism_ssl"],
        "config": lambda node: {
            "max_message_size": BROKER_MESSAGE_LIMIT,
            **certificates.settings_of(node),
            **refusals,
        },
    }


@pytest.fixture(scope="session")
def moorline_cluster_options(certificates):
    return cluster_options(certificates)


@pytest.fixture(scope="session")
def own_clusters(certificates):
    """Gives the cluster of some options, which is started at its first use."""
    with ExitStack() as stack:
        yield functools.cache(
            lambda **options: stack.enter_context(
                Cluster(**cluster_options(certificates, **options))
            )
        )


@pytest.fixture
def moorline_cluster(request, own_clusters):
    """The shared node, which no test may stop, unless a marker asks for another."""
    if mark := request.node.get_closest_marker("own_node"):
        cluster = own_clusters(**mark.kwargs)
    elif request.node.get_closest_marker("own_cluster"):
        cluster = own_clusters(nodes=3)
    else:
        cluster = request.getfixturevalue("_moorline_shared_cluster")
    yield cluster
    cluster.start()


@pytest.fixture
def cluster(moorline_cluster):
    return moorline_cluster


@pytest.fixture
def proxy(moorline_proxy):
    return moorline_proxy


@pytest.fixture
def proxy_url(moorline_proxy_url):
    return moorline_proxy_url


@pytest.fixture
def url(moorline_url):
    return moorline_url


@pytest.fixture
def url10(moorline_url):
    return over_amqp10(moorline_url)


@pytest.fixture
def api():
    return "asyncio"


@pytest.fixture
async def connect(api, url):
    """Opens buses, by default on the test's broker, that are closed when the test ends."""
    async with AsyncExitStack() as stack:

        async def connect(to=url, **options):
            if api == "blocking":
                bus = Awaiting(moorline.blocking.connect(to, **options))
            else:
                bus = moorline.connect(to, **options)
            return await stack.enter_async_context(bus)

        yield connect


@pytest.fixture
async def bus(connect):
    return await connect()


@pytest.fixture
def set_timings(monkeypatch):
    """For buses that are opened afterwards."""
    return lambda **times: monkeypatch.setattr(
        timings, "DEFAULTS", dataclasses.replace(timings.DEFAULTS, **times)
    )


@pytest.fixture
def frequent_checks(set_timings):
    """RabbitMQ 3.10 does not always tell a consumer of a deletion, which then takes a minute."""
    set_timings(check_period=3.0)


@pytest.fixture
def raw(url):
    return Raw(url)


@pytest.fixture
def processes(url, tmp_path):
    with Processes(url, tmp_path) as processes:
        yield processes


@pytest.fixture(scope="session")
def far_cluster():
    """Another site, with the federation plugin and AMQP 1.0."""
    with Cluster(1, plugins=["rabbitmq_federation", "rabbitmq_amqp1_0"]) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def database_servers():
    with Servers() as servers:
        yield servers


@pytest.fixture(params=KINDS)
def db_url(request, database_servers):
    """An empty database of each kind in turn."""
    return database_servers.new_database(request.param)


@pytest.fixture
def db(db_url):
    """The application's own engine."""
    engine = sa.create_engine(db_url)
    yield engine
    engine.dispose()


@pytest.fixture(autouse=True)
def _nothing_crashes(caplog):
    """A task that crashes is restarted, which must not hide it from the tests."""
    caplog.set_level(logging.INFO, "moorline")
    yield
    gc.collect(1)
    records = caplog.get_records("call") + caplog.get_records("teardown")
    # The second is how oslo.messaging reports a request that a fault took back before it started.
    # The others are handlers' own failures.
    failed = "failed on request", "failed on event", "failed on tick"
    expected = ("on purpose", "Can not acknowledge message", *failed)
    errors = [record for record in records if record.exc_info and record.levelno >= logging.ERROR]
    crashes = [each for each in errors if not any(text in each.getMessage() for text in expected)]
    assert not crashes
