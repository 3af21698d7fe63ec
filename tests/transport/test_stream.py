"""Large messages through a real socket."""

import asyncio
import random
import socket
import tracemalloc

from moorline._transport.amqp091 import frames
from moorline._transport.amqp091.stream import Stream
from moorline._transport.interface import Fault, Message

MIB = 1024 * 1024


async def test_what_a_full_socket_cannot_take_waits_uncopied_and_goes_in_order():
    loop, body = asyncio.get_running_loop(), random.Random(0).randbytes(MIB)
    near, far = socket.socketpair()
    messages = [Message("", "q", body[: MIB if n % 2 else n], str(n)) for n in range(32)]
    _, stream = await loop.create_connection(lambda: Stream(5), sock=near)
    tracemalloc.start()
    try:
        for message in messages:
            stream.write(frames.publication(1, message, True, stream.frame_max))
        stream.flush()
        held = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    reader, writer = await asyncio.open_connection(sock=far)
    sent = b"".join(p for m in messages for p in frames.publication(1, m, True, stream.frame_max))
    is_same = await reader.readexactly(len(sent)) == sent
    stream.abort(Fault("the test is over"))
    writer.close()
    await asyncio.gather(stream.ended, writer.wait_closed())
    assert is_same
    assert held < 2 * MIB
