"""The limit for calls: the bare loop, with those of one turn of the loop joined in one message.

Requests are joined, and so are replies. The caps are the fastest that were found, and its JSON is
msgspec's. A call has no deadline, error or dead letter of its own, and waits for its neighbours.
"""

import asyncio
import functools
import itertools
from contextlib import asynccontextmanager

import pika
from msgspec.json import decode, encode

from benchmarks.subjects.bare_pika import open_channel

MAX_CALLS, MAX_BYTES = 512, 1_000_000


class Joiner:
    def __init__(self, channel, queue, reply_to=None):
        self.channel, self.queue, self.parts, self.size = channel, queue, [], 0
        self.properties = pika.BasicProperties(reply_to=reply_to, delivery_mode=2)

    def add(self, number, text):
        if not self.parts:
            asyncio.get_running_loop().call_soon(self.flush)
        self.parts.append((number, text))
        self.size += len(text)
        if len(self.parts) >= MAX_CALLS or self.size >= MAX_BYTES:
            self.flush()

    def flush(self):
        if self.parts:
            self.channel.basic_publish("", self.queue, encode(self.parts), self.properties)
            self.parts, self.size = [], 0


@asynccontextmanager
async def server(url, heard):
    joiner_for, loop = functools.cache(Joiner), asyncio.get_running_loop()

    def on_requests(channel, method, request, body):
        replies = joiner_for(channel, request.reply_to)
        for number, text in decode(body):
            replies.add(number, text)
        loop.call_soon(channel.basic_ack, method.delivery_tag)  # after the replies have left

    await open_channel(url, {"requests": on_requests})
    yield


@asynccontextmanager
async def calls(url):
    waiting, numbers, loop = {}, itertools.count(), asyncio.get_running_loop()

    def on_replies(channel, method, _, body):
        for number, text in decode(body):
            waiting.pop(number).set_result(text)
        channel.basic_ack(method.delivery_tag)

    def call(text):
        waiting[number := next(numbers)] = reply = loop.create_future()
        requests.add(number, text)
        return reply

    requests = Joiner(await open_channel(url, {"replies": on_replies}), "requests", "replies")
    yield call
