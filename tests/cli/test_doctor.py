import json
import socket
from contextlib import AsyncExitStack

import pytest

from moorline._broker import declarations
from moorline._cli.doctor import cluster as checks
from moorline._transport.interface import Exchange, Queue
from moorline.testing import eventually
from tests.support.raw import dial
from tests.support.tools import memory_alarm


@pytest.fixture
def doctor(cluster, processes):
    async def doctor(*options, management=f"http://127.0.0.1:{cluster.nodes[0].management_port}"):
        code, out, _ = await processes.command(
            "doctor", "--json", "--management", management, *options
        )
        found = [each for each in json.loads(out) if each["level"] != "ok"]
        assert all(each["cure"] for each in found)
        return code, {each["check"]: each for each in found}

    return doctor


@pytest.mark.own_cluster
async def test_each_ailment_is_found_with_its_cure_and_nothing_is_changed(
    cluster, moorline_vhost, url, raw, processes, doctor
):
    await processes.worker("shop")
    assert await doctor() == (0, {})
    await raw.declare(
        declarations.quorum("forgotten"),
        Queue("reply_abc", {"x-queue-type": "classic"}),
        exchanges=(Exchange("passing", "fanout", auto_delete=True),),
    )
    await raw.publish("", "forgotten", b"1", b"2")
    await raw.publish("", "moorline.dead.shop", b"1")
    wanted = {
        "backlog",
        "replication",
        "auto-delete",
        "leaks",
        "dead letters",
        "connections",
        "alarms",
    }
    async with AsyncExitStack() as stack:
        for _ in range(checks.HOARD + 1):
            stack.push_async_callback((await dial(url)).close)
        await stack.enter_async_context(memory_alarm(cluster.nodes[0]))

        async def all_found():  # the broker gathers its statistics every few seconds
            code, found = await doctor()
            return found.keys() == wanted and (code, found)

        code, found = await eventually(all_found, 60)
    assert (code, found["backlog"]["subjects"]) == (1, ["forgotten (2)"])
    assert found["replication"]["subjects"] == found["leaks"]["subjects"] == ["reply_abc"]
    assert await raw.holds("forgotten", ready=2)


@pytest.mark.own_cluster
async def test_each_host_login_and_certificate_is_checked(
    cluster, url, certificates, doctor, processes
):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        hosts = cluster.url_for(cluster.nodes[0].address, mute.getsockname())
        code, out, _ = await processes.command("doctor", "--url", hosts + "?connect_timeout=1")
    assert (code, "logged in" in out, "no answer within 1 s" in out) == (1, True, True)

    code, found = await doctor("--url", url.replace(":guest@", ":hunter2@"))
    assert (code, found.keys(), "hunter2" in str(found)) == (1, {"login", "management"}, False)

    hosts = f"localhost:{cluster.nodes[0].tls_port},127.0.0.1:{cluster.nodes[2].tls_port}"
    code, out, _ = await processes.command(
        "doctor", "--url", f"amqps://{hosts}/?ca_file={certificates.ca}"
    )
    assert (code, "is trusted, and expires" in out, "certificate was refused" in out) == (
        1,
        True,
        True,
    )

    code, _, error = await processes.command("doctor", "--management", "http://u:hunter2@h")
    assert (code, "hunter2" in error) == (2, False)
