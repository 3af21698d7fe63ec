"""More replies than a worker's send buffer holds."""

import asyncio
import weakref
from dataclasses import dataclass

import moorline
from moorline.testing import eventually

MIB = 1024 * 1024


async def test_a_full_send_buffer_slows_the_worker_and_drops_no_reply(
    bus, connect, proxy, proxy_url, monkeypatch
):
    monkeypatch.setattr("moorline._broker.publisher.MAX_PENDING_BYTES", 4 * MIB)
    monkeypatch.setattr("moorline._rpc.replier._MAX_UNCONFIRMED_BYTES", 4 * MIB, raising=False)
    service, ran, worker = moorline.Service("s"), [], await connect(proxy_url)

    @service.method
    async def large() -> str:
        ran.append(True)
        return "x" * MIB

    async with worker.serve(service):
        await bus.client("s").call(large)
        proxy.stall(to_client=False)
        calls = asyncio.gather(*(bus.client("s", timeout=20).call(large) for _ in range(16)))
        await eventually(lambda: worker.health().unconfirmed >= 3)
        await eventually(lambda: worker._opened[0]._consumers[0].received == 17)
        held_at = len(ran)
        proxy.resume()
        assert [len(each) for each in await calls] == [MIB] * 16
    assert held_at == 1 + 4


@dataclass
class Upload:
    text: str


async def test_a_large_request_is_let_go_while_its_reply_waits_to_be_confirmed(
    bus, connect, proxy, proxy_url
):
    service, seen, worker = moorline.Service("s"), [], await connect(proxy_url)

    @service.method
    async def measure(upload: Upload) -> int:
        seen.append(weakref.ref(upload))
        return len(upload.text)

    async with worker.serve(service):
        await bus.client("s").call(measure, Upload(""))
        proxy.stall(to_client=False)
        call = asyncio.create_task(bus.client("s").call(measure, Upload("x" * MIB)))
        try:
            await eventually(lambda: len(seen) == 2 and seen[1]() is None, 3)
        finally:
            proxy.resume()
        assert await call == MIB
