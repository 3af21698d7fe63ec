"""The examples, run as their headers say."""

import asyncio
import json
import shutil

import pytest

from moorline import links
from moorline.testing import eventually
from tests.support.processes import ROOT
from tests.support.sites import far_url_fixture, status_when  # noqa: F401
from tests.support.web import port_fixture, request  # noqa: F401

pytestmark = pytest.mark.oldest_broker


@pytest.fixture
def example(processes):
    def enter(name):
        processes.cwd = shutil.copytree(ROOT / "examples" / name, processes.folder / name)
        return processes.cwd

    return enter


async def test_the_fastapi_shop_takes_orders_in_an_outage_and_ships_each_once(
    example, processes, port, proxy, proxy_url
):
    example("fastapi_shop")
    proxy.refuse()
    web = processes.start("-m", "uvicorn", "shop:app", f"--port={port}", MOORLINE_URL=proxy_url)
    assert (await eventually(lambda: request(port, "problems")))[1]
    for id in (1, 2):
        assert await request(port, "orders", {"item": "anchor"}) == (201, {"id": id})
    proxy.resume()
    worker = processes.start("-m", "moorline", "run", "shop:warehouse", "--inbox=sqlite:///shop.db")

    async def shipped():
        return [(await request(port, f"orders/{id}"))[1]["parcels"] for id in (1, 2)] == [1, 1]

    await eventually(shipped, 60)
    await worker.drain()
    web.terminate()
    await web.says("shutdown complete")
    assert "Traceback" not in web.output + worker.output


async def test_flask_under_a_preloading_gunicorn_calls_from_every_worker(example, processes, port):
    example("flask_prices")
    options = "--preload", "--workers=2", "--threads=8", f"--bind=127.0.0.1:{port}"
    web = processes.start("-m", "gunicorn", *options, "prices:app")
    assert await eventually(lambda: request(port, "price/x")) == (503, {"error": "try again"})
    await processes.start("-m", "moorline", "run", "prices:pricing").says("serving")
    pids = set()

    async def both_have_answered():
        answers = await asyncio.gather(*(request(port, f"price/{'x' * n}") for n in range(1, 30)))
        assert [answer["cents"] for _, answer in answers] == list(range(100, 3000, 100))
        pids.update(answer["pid"] for _, answer in answers)
        return len(pids) == 2

    await eventually(both_have_answered)
    await web.drain()
    assert "Traceback" not in web.output


@pytest.mark.transient_queues
async def test_an_openstack_service_switches_drivers_one_side_at_a_time(example, processes, url):
    folder = example("openstack_service")
    conf = (folder / "service.conf").read_text()
    hosts, _, vhost = url.removeprefix("amqp://").partition("/")
    conf = conf.replace("guest:guest@localhost:5672/", f"{hosts.partition(',')[0]}/{vhost}")
    for driver in ("rabbit", "moorline"):
        (folder / driver).write_text(conf.replace("rabbit://", f"{driver}://"))
    for serving, calling in (("rabbit", "moorline"), ("moorline", "rabbit")):
        server = processes.start("service.py", "--config-file", serving, "serve")
        await server.says("serving")
        await processes.start("service.py", "--config-file", calling, "call").says("vm1 for demo")
        await server.drain()


async def test_two_sites_see_each_others_orders_once(example, processes, url, far_url):
    file = example("two_sites") / "links.toml"
    text = file.read_text().replace("amqp://eu.example/", url)
    file.write_text(text.replace("amqp://us.example/", far_url))
    runner = processes.start("-m", "moorline", "link", "run", "links.toml")
    tail = "-m", "moorline", "tail", "order.#", "--json", "--url"
    tails = [processes.start(*tail, site) for site in (url, far_url)]
    await asyncio.gather(*(each.says("watching") for each in tails))
    await asyncio.gather(*(status_when(link, state="running") for link in links.load(file)))
    for id, site in enumerate((url, far_url)):
        await processes.command("publish", "order.placed", str(id), "--url", site)
    for link in links.load(file):
        await status_when(link, forwarded=1, skipped=1)
    for each in tails:
        await eventually(lambda: each.output.count("\n") == 3)  # noqa: B023
        assert sorted(json.loads(line)["payload"] for line in each.output.splitlines()[1:]) == [
            0,
            1,
        ]
    await runner.drain()
