import asyncio

import moorline
from tests.support.joining import joined_fixture  # noqa: F401


async def test_each_joined_call_is_processed_in_its_own_trace(joined, spans, moorline_bus):
    service = moorline.Service("s")
    service.method(name="m")(lambda n: n)
    client = moorline_bus.client("s")
    async with moorline_bus.serve(service):
        await joined.start(lambda n: client.call("m", n=n))
        spans.clear()
        await asyncio.gather(*(client.call("m", n=n) for n in range(5)))
    traces = {"PRODUCER": set(), "CONSUMER": set()}
    for span in spans.get_finished_spans():
        traces.get(span.kind.name, set()).add(span.context.trace_id)
    assert len(traces["PRODUCER"]) == 5
    assert traces["PRODUCER"] == traces["CONSUMER"]
