"""Calls and events, end to end.

scripts/quickstart                     # in memory
scripts/quickstart amqp://localhost/   # on a real broker
"""

import asyncio
import sys
from dataclasses import dataclass

import moorline


@dataclass
class Order:
    id: int
    cents: int


@dataclass
class Receipt:
    order_id: int
    cents: int


billing = moorline.Service("quickstart-billing")
invoiced = asyncio.Event()


@billing.method  # never runs twice for one request
async def charge(order_id: int, cents: int) -> Receipt:
    return Receipt(order_id, cents)


@billing.method(idempotent=True)  # may run again, so a broker fault never fails it
def balance(account: str) -> int:  # a plain function runs in a thread
    return 1200


@billing.on("quickstart.order.*", retry=moorline.Retry(attempts=5))  # at least once
async def invoice(order: Order, context: moorline.Context) -> None:
    print(f"{context.name}: invoiced {order}")
    invoiced.set()


async def main(url: str) -> None:
    async with moorline.connect(url) as bus, bus.serve(billing):
        client = bus.client("quickstart-billing", timeout=5)
        print("by function:", await client.call(charge, order_id=1, cents=250))
        print("by name:", await client.call("balance", account="cash"))
        try:
            await client.call("charge", order_id="one", cents=250)
        except moorline.RemoteError as error:
            print("refused:", error)

        await bus.publish("quickstart.order.created", Order(id=1, cents=250))
        await asyncio.wait_for(invoiced.wait(), 10)


if __name__ == "__main__":
    try:
        asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "memory://"))
    except moorline.MoorlineError as error:
        sys.exit(f"quickstart: {error}")
