"""Passwords and certificates that are replaced while a bus runs."""

import asyncio

import oslo_messaging
import pytest
import trustme

import moorline
from moorline.testing import eventually
from tests.support.fleet import fleet_fixture  # noqa: F401
from tests.support.names import Doors, server_context
from tests.support.tools import logged, recovered


class Site:
    """A TLS port that wants a client certificate, and the files that a client needs for it."""

    def __init__(self, folder):
        self.folder = folder
        self.rotate()
        self.context = self._current.pop()
        self.context.sni_callback = self._switch

    def rotate(self):
        authority, ca, own = trustme.CA(), self.folder / "ca.pem", self.folder / "server.pem"
        authority.cert_pem.write_to_path(ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
        client = authority.issue_cert("client.example")
        client.cert_chain_pems[0].write_to_path(self.folder / "cert.pem")
        client.private_key_pem.write_to_path(self.folder / "key.pem")
        self._current = [server_context(own, ca) for _ in range(2)]

    def _switch(self, connection, *_):
        connection.context = self._current[0]


@pytest.fixture
async def site(cluster, tmp_path):
    async with Doors(cluster.nodes[0].address) as doors:
        site = Site(tmp_path)
        site.door = await doors.open("127.0.0.1", site.context)
        site.address = f"127.0.0.1:{doors.port}"
        yield site


async def test_new_certificates_are_used_and_half_written_ones_are_not(
    site, connect, moorline_vhost, monkeypatch, caplog
):
    with monkeypatch.context() as patch:
        patch.chdir(site.folder)
        files = {"ca_file": "ca.pem", "cert_file": "cert.pem", "key_file": "key.pem"}
        bus = await connect(f"amqps://{site.address}/{moorline_vhost}", **files)
    site.rotate()
    site.door.cut()
    await eventually(lambda: bus.health().counters.reconnects == 1, 10)
    (key := site.folder / "key.pem").write_bytes(key.read_bytes()[:50])
    site.door.cut()
    await recovered(bus, 2)
    assert logged(caplog, "cannot load cert_file")


async def test_the_oslo_driver_uses_new_certificates_with_the_same_options(
    site, fleet, moorline_vhost
):
    files = {f"ssl_{each}_file": site.folder / f"{each}.pem" for each in ("ca", "cert", "key")}
    options = {"ssl": True, "ssl_enforce_hostname_verification": False, **files}
    url = f"amqp://{site.address.replace('127.0.0.1', 'localhost')}/{moorline_vhost}"
    transport = fleet.transport("plugin", url, **options)
    site.rotate()
    client = oslo_messaging.get_rpc_client(transport, oslo_messaging.Target(topic="t"), retry=0)
    await asyncio.to_thread(client.prepare(fanout=True).cast, {}, "m")
    await asyncio.to_thread(transport.cleanup)


@pytest.mark.parametrize("meanwhile", [None, "", "gue"])
async def test_a_password_file_that_is_being_replaced_fails_no_later_connection(
    connect, proxy, proxy_url, tmp_path, monkeypatch, meanwhile
):
    (file := tmp_path / "password").write_text("guest")
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        bus = await connect(proxy_url, password_file="password")
    file.unlink() if meanwhile is None else file.write_text(meanwhile)
    watching = asyncio.ensure_future(bus.watch().__aenter__())  # on the second connection
    await eventually(lambda: proxy.sent["Connection.StartOk"] > 1 or watching.done())
    file.write_text("guest")
    await watching


async def test_a_password_file_may_come_late_but_must_come(tmp_path, monkeypatch):
    bus = moorline.connect("memory://", password_file=tmp_path / "late")
    entering = asyncio.ensure_future(bus.__aenter__())
    await eventually(lambda: "cannot read" in str(bus.health().problems) or entering.done())
    (tmp_path / "late").write_text("secret")
    await (await entering).close()
    monkeypatch.setattr("moorline._broker.connector._REPLACING", 0.01)
    with pytest.raises(moorline.ConfigError, match="cannot read password_file"):
        await moorline.connect("memory://", password_file=tmp_path / "never")


async def test_health_recovers_from_a_refusal_without_any_use(connect, monkeypatch):
    monkeypatch.setattr("moorline._broker.connector._REFUSED_PAUSE", 0.01, raising=False)
    login = ["guest", "wrong"]
    bus = await connect(credentials=lambda: tuple(login), wait=0)
    await eventually(lambda: "login was refused" in str(bus.health().problems))
    login[1] = "guest"
    await eventually(bus.health, 10)
