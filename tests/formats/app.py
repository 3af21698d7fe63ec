"""A shop that runs on every release, as a process that takes its orders in lines of JSON.

Until ``repair()``, each handler fails on an order that starts with "bad", and does not return from
one that starts with "slow".
"""

import asyncio
import itertools
import json
import sys
import traceback
from contextlib import AsyncExitStack

import msgspec
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

import moorline
import moorline.inbox
import moorline.links
import moorline.outbox

PATIENCE = 60


class App:
    def __init__(self, bus):
        self._bus = bus
        self._stack = AsyncExitStack()
        self._repaired = asyncio.Event()
        self._runs = []
        self._finished = []
        self._tasks = []

    def _service(self, transactional):
        shop = moorline.Service("shop")
        hourly = moorline.Retry(attempts=2, delay=3600)

        @shop.method
        @shop.method(name="look_up", idempotent=True)
        @shop.method(name="refund", version="2.1", namespace="admin")
        @shop.on("order.placed", name="placed", retry=hourly)
        @shop.on("order.shipped", "parcel.#", name="shipped", retry=moorline.Retry(attempts=1))
        @shop.on("audit.*", name="audit", single_active=True)
        async def charge(order: str, context: moorline.Context) -> dict[str, str | int]:
            seen = ("id", "name", "key", "attempt", "headers", "request_context")
            self._runs.append({"order": order} | {each: getattr(context, each) for each in seen})
            if order.startswith("slow"):
                await self._repaired.wait()
            if order.startswith("bad") and not self._repaired.is_set():
                raise ValueError("card declined")
            self._finished.append(order)
            return {"order": order, "cents": 7}

        @shop.method
        async def miscount() -> int:
            return "seven"

        @shop.method
        async def fail_with(error: str) -> None:
            raise getattr(moorline, error)("card declined")

        if transactional:

            @shop.on("order.paid")
            async def paid(order: str, context: moorline.Context, db: AsyncConnection) -> None:
                await charge(order, context)

        return shop

    async def serve_in_order(self):
        steps = moorline.Service("steps")

        @steps.on("step", ordered=True, concurrency=4)
        async def step(n: int) -> None:
            await self._repaired.wait()
            await asyncio.sleep(n % 3 / 500)
            self._finished.append(n)

        self._worker = await self._stack.enter_async_context(self._bus.serve(steps))

    async def in_order(self):
        return self._finished

    async def serve(self, inbox=None, create=True, transactional=False, **options):
        if inbox is not None:
            options["inbox"] = moorline.inbox.Inbox(inbox, create=create)
            self._stack.callback(options["inbox"].close)
        worker = self._bus.serve(self._service(transactional), **options)
        self._worker = await self._stack.enter_async_context(worker)

    async def stop(self):
        await self._worker.stop()

    async def repair(self):
        self._repaired.set()

    async def runs(self):
        """Each start of a handler, with what it was given."""
        return self._runs

    async def finished(self):
        return sorted(self._finished)

    async def send(self, how, method, arguments, **options):
        """A call, cast or broadcast. A failure is described, not raised."""
        try:
            result = await getattr(self._bus.client("shop", **options), how)(method, **arguments)
        except moorline.RemoteError as error:
            return [type(error).__name__, error.exc_type, error.module]
        except moorline.MoorlineError as error:
            return [type(error).__name__]
        return result

    async def publish(self, name, payload, **options):
        await self._bus.publish(name, payload, **options)

    async def begin(self, command, *args, **kwargs):
        """Start another command, and return what ``outcome`` takes."""
        self._tasks.append(asyncio.create_task(getattr(self, command)(*args, **kwargs)))
        return len(self._tasks) - 1

    async def outcome(self, task):
        return await self._tasks[task]

    async def load(self, label):
        """Calls, casts and events until ``end_load``. Returns their orders."""
        self._loading, sent = True, []

        async def keep_sending(kind, lane):
            for number in itertools.takewhile(lambda _: self._loading, itertools.count()):
                sent.append(order := f"{kind}-{label}-{lane}-{number}")
                if kind == "event":
                    await self._bus.publish("order.placed", order)
                else:
                    result = await getattr(self._bus.client("shop"), kind)("charge", order=order)
                    assert kind == "cast" or result["order"] == order

        lanes = itertools.product(("call", "cast", "event"), range(2))
        await asyncio.gather(*itertools.starmap(keep_sending, lanes))
        return sent

    async def end_load(self):
        self._loading = False

    async def watch(self, pattern):
        self._watch = await self._stack.enter_async_context(self._bus.watch(pattern))

    async def watched(self):
        return await anext(self._watch)

    async def dead_letters(self):
        letters = await self._bus.dead_letters("shop").list()
        fields = ("id", "message_id", "name", "queue", "error", "traceback", "attempts", "worker")
        return [
            {field: getattr(each, field) for field in fields}
            | {"time": each.time.timestamp(), "headers": each.headers, "body": each.body.decode()}
            for each in letters
        ]

    async def replay(self):
        return await self._bus.dead_letters("shop").replay()

    async def create_tables(self, database):
        """Returns the statements that did it."""
        statements, engine = [], sa.create_engine(database)
        sa.event.listen(engine, "after_cursor_execute", lambda *sent: statements.append(sent[2]))
        moorline.outbox.Outbox(engine)
        moorline.inbox.Inbox(engine)
        engine.dispose()
        return [" ".join(each.split()) for each in statements if each.lstrip().startswith("CREATE")]

    async def open_outbox(self, database, **options):
        self._outbox = moorline.outbox.Outbox(database, **options)
        self._stack.callback(self._outbox.close)

    async def outbox(self, method, *args, **kwargs):
        return await asyncio.to_thread(getattr(self._outbox, method), *args, **kwargs)

    async def relay(self):
        self._relay = await self._stack.enter_async_context(self._bus.relay(self._outbox))

    async def relay_state(self):
        return self._relay.state

    async def stop_relay(self):
        await self._relay.stop()

    async def run_links(self, *links):
        runner = moorline.links.Runner([moorline.links.Link(**each) for each in links])
        self._runner = await self._stack.enter_async_context(runner)

    async def link_states(self):
        return sorted(set(self._runner.states.values()))

    async def stop_links(self):
        await self._runner.stop()

    async def link(self, function, link):
        return await getattr(moorline.links, function)(moorline.links.Link(**link))

    async def close(self):
        self._repaired.set()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._stack.aclose()
        await self._bus.close()


class Process:
    def __init__(self):
        self.apps = []

    async def connect(self, url, **options):
        self.apps.append(App(await moorline.connect(url, wait=PATIENCE, **options)))
        return len(self.apps) - 1

    async def close(self):
        apps, self.apps = self.apps, []
        await asyncio.gather(*(app.close() for app in apps))

    async def files(self):
        """Of every module of moorline's that this process has imported."""
        modules = list(sys.modules.items())
        return [module.__file__ for name, module in modules if name.split(".")[0] == "moorline"]


async def main():
    process = Process()
    while line := await asyncio.to_thread(sys.stdin.readline):
        number, app, command, args, kwargs = json.loads(line)
        try:
            target = process if app is None else process.apps[app]
            async with asyncio.timeout(PATIENCE):
                result = await getattr(target, command)(*args, **kwargs)
            answer = [number, result, None]
        except Exception:
            answer = [number, None, traceback.format_exc()]
        print(json.dumps(answer, default=msgspec.to_builtins), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
