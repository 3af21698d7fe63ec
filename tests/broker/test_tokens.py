"""OAuth 2 tokens, with RabbitMQ's own plugin."""

import time

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._broker.tokens import pause_for
from moorline.testing import Cluster, eventually
from tests.support.raw import over_amqp10
from tests.support.tools import logged


def unsigned(**claims):
    return jwt.encode(claims, None, "none")


@pytest.mark.parametrize(
    ("password", "pause"),
    [
        (unsigned(exp=1100), 50),
        (unsigned(exp=10**6), 300),
        (unsigned(iat=2000, exp=2100), 50),  # our clock is behind
        (unsigned(iat=0, exp=100), 5),  # or ahead
        (unsigned(sub="no expiry"), None),
        ("a.b.c", None),
        ("secret", None),
    ],
    ids=lambda each: str(each)[:8],
)
def test_a_token_is_renewed_halfway_to_its_expiry(password, pause):
    assert pause_for(password, 1000) == pause


@given(st.text().map(lambda text: f"a.{text}.c"))
def test_no_password_upsets_the_renewal(password):
    assert pause_for(password, 0) is None


@pytest.mark.broker
@pytest.mark.each_broker
async def test_tokens_are_renewed_on_the_open_connections(tmp_path, caplog):
    key = rsa.generate_private_key(65537, 2048)
    formats = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    (tmp_path / "key.pem").write_bytes(key.public_key().public_bytes(*formats))
    config = {
        "auth_backends.1": "internal",
        "auth_backends.2": "rabbit_auth_backend_oauth2",
        "auth_oauth2.resource_server_id": "rabbitmq",
        "auth_oauth2.signing_keys.k": tmp_path / "key.pem",
    }
    issued, down = [], [True]

    def credentials():
        if len(issued) > 3 and down and down.pop():
            raise OSError("the identity provider is down")
        scope = [f"rabbitmq.{right}:*/*/*" for right in ("configure", "write", "read")]
        claims = {"sub": "app", "aud": "rabbitmq", "scope": scope, "exp": int(time.time()) + 5}
        issued.append(jwt.encode(claims, key, "RS256", {"kid": "k"}))
        return "app", issued[-1]

    with Cluster(1, plugins=["rabbitmq_auth_backend_oauth2"], config=config) as cluster:
        url, service = cluster.url, moorline.Service("s")
        service.method(lambda: "pong", name="ping")
        other = over_amqp10(url) if cluster.version >= (4, 1) else url
        async with (
            moorline.connect(url, credentials=credentials) as worker,
            moorline.connect(other, credentials=credentials) as caller,
            worker.serve(service),
        ):
            await caller.client("s").call("ping")
            expired = time.time() + 6
            await eventually(lambda: time.time() > expired)
            assert await caller.client("s").call("ping") == "pong"
            for bus in (worker, caller):  # a permission that no channel has in its cache
                await bus.publish("e")
                assert bus.health().counters.reconnects == 0
    assert logged(caplog, "cannot renew the token yet: the credentials callback raised OSError")
    assert not any(token in caplog.text for token in issued)
