"""How soon the console's pages appear, and in how much memory, with many queues and dead letters.

    uv run python -m benchmarks.console [--queues 200] [--letters 50000]

The console runs as its command does, and a page counts as there once Chromium has loaded it. Then
getting or replaying the last letter is compared with a bare read of them all, by pika. That is done
three times, since every third reading rewrites the queue. It needs Linux, and chromium on the PATH.
"""

import argparse
import asyncio
import json
import re
import shutil
import statistics
import sys
import time
import uuid
from contextlib import asynccontextmanager
from itertools import islice
from pathlib import Path

import pika
from playwright.async_api import async_playwright

import moorline
from moorline.testing import Cluster

SERVICE, DEAD, HANDLERS = "s0", "moorline.dead.s0", 8
QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 10**9}
ERRORS = "LookupError: no address for order {}", "TimeoutError: after {} ms", "KeyError: 'sku{}'"
FRAME = '  File "/srv/shop/handlers.py", line 41, in ship\n    address = addresses.lookup(order)\n'


def connection(url):
    return pika.BlockingConnection(pika.URLParameters(url))


def wait_ready(channel, count):
    while channel.queue_declare(DEAD, passive=True).method.message_count < count:
        time.sleep(0.05)


def fill(url, options):
    """Each letter has a traceback of 1 kB, and a payload of 200 bytes."""
    with connection(url) as link:
        channel = link.channel()
        channel.exchange_declare("moorline.events", "topic", durable=True)
        for name in (f"s{n}" for n in range(options.queues // (HANDLERS + 2))):
            events = [f"moorline.events.{name}.h{n}" for n in range(HANDLERS)]
            for queue in (f"moorline.dead.{name}", f"moorline.workers.{name}", *events):
                channel.queue_declare(queue, durable=True, arguments=QUORUM)
            for queue in events:
                channel.queue_bind(queue, "moorline.events", "order.paid")
        for n in range(options.letters):
            record = {
                "dead-id": f"{n:016x}",
                "dead-at": int(time.time()) - options.letters + n,
                "queue": f"moorline.events.{SERVICE}.h{n % HANDLERS}",
                "routing-key": "order.paid",
                "error": ERRORS[n % len(ERRORS)].format(n),
                "traceback": 12 * FRAME,
            }
            headers = {f"x-moorline-{name}": value for name, value in record.items()}
            properties = pika.BasicProperties(
                headers=headers, delivery_mode=2, message_id=uuid.uuid4().hex
            )
            channel.basic_publish("", DEAD, json.dumps({"id": n, "note": "x" * 175}), properties)
        wait_ready(channel, options.letters)


@asynccontextmanager
async def console(cluster):
    management = f"http://127.0.0.1:{cluster.nodes[0].management_port}"
    command = "-m", "moorline", "console", "--port", "0", "--log-level", "warning"
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, *command, "--url", cluster.url, "--management", management),
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        yield process.pid, (await process.stdout.readline()).decode().strip()
    finally:
        process.terminate()
        await process.wait()


async def until_shown(page, what, text):
    """Meanwhile, it notes each state of the progress bar."""
    started, states = time.perf_counter(), set()
    while not await page.get_by_text(text).count():
        states.update(await page.locator(".progress span").all_inner_texts())
        await asyncio.sleep(0.2)
    print(f"{what}: {time.perf_counter() - started:.1f} s, with {len(states)} steps of progress")


async def measure_pages(cluster, options):
    async with console(cluster) as (pid, link), async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        )
        page, origin = await browser.new_page(), link.partition("/?")[0]
        await page.goto(link)
        await page.get_by_text(f"{options.letters:,}").first.wait_for(state="attached")
        await page.goto(f"{origin}/dead?service={SERVICE}")
        await until_shown(page, "first scan", f"{options.letters:,} letters in")
        for name, path in {
            "overview": "/",
            "groups": f"/dead?service={SERVICE}",
            "first page of letters": f"/dead/letters?service={SERVICE}",
            "last page of letters": f"/dead/letters?service={SERVICE}&page={options.letters}",
            "search": f"/dead/letters?service={SERVICE}&search=address+{options.letters - 2}",
            "one letter": f"/dead/letter?service={SERVICE}&id={options.letters - 1:016x}",
            "confirmation": f"/dead/confirm?service={SERVICE}&action=replay",
        }.items():
            times = []
            for _ in range(5):
                started = time.perf_counter()
                assert (await page.goto(origin + path)).ok
                times.append(time.perf_counter() - started)
                assert not await page.locator("#working, .empty").count(), name
            print(f"{name}: median {statistics.median(times):.2f} s, most {max(times):.2f} s")
        await page.get_by_role("button", name="Replay").click()
        await until_shown(page, "replay of all", f"Replayed {options.letters:,} dead")
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
        print(f"the console's peak memory: {int(peak) * 1024 / 1e6:.0f} MB")
        await browser.close()


def read_bare(url, count):
    with connection(url) as link:
        channel, started = link.channel(), time.perf_counter()
        channel.basic_qos(prefetch_count=65_535)
        for number, (method, _, _) in enumerate(islice(channel.consume(DEAD), count), 1):
            if number == count:
                took = time.perf_counter() - started
            if number == count or number % 65_535 == 0:
                channel.basic_ack(method.delivery_tag, multiple=True)
    return took


async def measure_readings(url, options):
    times = {}
    async with moorline.connect(url) as bus:
        dead, left = bus.dead_letters(SERVICE), options.letters
        for name in ("get", "replay"):
            for _ in range(3):
                started = time.perf_counter()
                assert await getattr(dead, name)(f"{left - 1:016x}")
                times.setdefault(name, []).append(time.perf_counter() - started)
                left -= name == "replay"
    bare = read_bare(url, left)
    print(f"a bare read of all: {bare:.2f} s")
    for name, each in times.items():
        ratios = ", ".join(f"{took / bare:.1f}" for took in each)
        print(f"{name} of the last: {ratios} times that, mean {statistics.mean(each) / bare:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"queues": 200, "letters": 50_000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with Cluster(1) as cluster:
        print(f"RabbitMQ {'.'.join(map(str, cluster.version))}, {vars(options)}")
        fill(cluster.url, options)
        asyncio.run(measure_pages(cluster, options))
        fill(cluster.url, options)
        asyncio.run(measure_readings(cluster.url, options))


if __name__ == "__main__":
    main()
