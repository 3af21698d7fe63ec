"""Ways to run one test more than once."""

import pytest

#: On RabbitMQ, through the asyncio API and through the blocking one.
both_apis = pytest.mark.parametrize("api", ["asyncio", "blocking"])

#: RabbitMQ 4 over AMQP 1.0.
AMQP10 = pytest.param("amqp10", marks=[pytest.mark.broker, pytest.mark.amqp10])

#: On RabbitMQ 4 with the refusals of 4.3, also in CI.
STRICT = [
    pytest.mark.rabbitmq4,
    pytest.mark.own_node(strict=True),
    pytest.mark.xdist_group("strict"),
]

#: For a module that imports the ``url`` fixture below.
everywhere = pytest.mark.parametrize(
    ("transport", "api"),
    [
        ("memory", "asyncio"),
        ("memory", "blocking"),
        pytest.param("rabbitmq", "asyncio", marks=pytest.mark.broker),
        pytest.param("amqp10", "asyncio", marks=AMQP10.marks),
    ],
)


@pytest.fixture(name="url")
def any_url(transport, request):
    if transport == "memory":
        return request.getfixturevalue("moorline_broker").url
    return request.getfixturevalue("url10" if transport == "amqp10" else "moorline_url")


def slow(*values, **options):
    """A case for ``scripts/test --all``."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def sized(name, *sizes):
    """The first size runs in CI, the last in scripts/drill, and one between them is slow."""
    quick, *larger, full = sizes
    cases = [quick, *map(slow, larger), pytest.param(full, marks=pytest.mark.drill)]
    return pytest.mark.parametrize(name, cases)


def on_database(*kinds):
    return pytest.mark.parametrize("db_url", kinds, indirect=True)
