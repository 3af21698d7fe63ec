import pytest

from tests.formats import releases
from tests.formats.broker import Broker
from tests.formats.database import Database


@pytest.fixture(scope="session", params=releases.RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def old_process(release, tmp_path_factory):
    installed = releases.install(release, tmp_path_factory.mktemp("release"))
    with releases.running(installed) as process:
        yield process


@pytest.fixture(scope="session")
def new_process():
    with releases.running() as process:
        yield process


@pytest.fixture
def broker(cluster):
    with Broker(cluster) as broker:
        yield broker


@pytest.fixture
def downstream(cluster):
    with Broker(cluster) as broker:
        yield broker


@pytest.fixture
def database(db_url):
    return Database(db_url)


@pytest.fixture
def old(old_process, broker):
    """A process that runs the release. It depends on the broker so as to close before it."""
    yield old_process
    old_process.reset()


@pytest.fixture
def new(new_process, broker):
    """A process that runs today's code."""
    yield new_process
    new_process.reset()
