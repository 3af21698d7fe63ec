"""The yardstick: confirms and single acknowledgements, with no checks, deadlines or recovery.

It does not join messages: each request, reply and event is one AMQP message. So it is not the limit
for calls, which ``bare_pika_joining`` is.
"""

import asyncio
import itertools
import json
from contextlib import asynccontextmanager

import pika
from pika.adapters.asyncio_connection import AsyncioConnection

PERSISTENT = pika.BasicProperties(delivery_mode=2)


async def answer(method, *args, callback="callback", **kwargs):
    future = asyncio.get_running_loop().create_future()
    method(*args, **kwargs, **{callback: future.set_result})
    return await future


async def open_channel(url, consumers, on_confirm=lambda _: None):
    parameters = pika.URLParameters(url)
    connection = await answer(AsyncioConnection, parameters, callback="on_open_callback")
    channel = await answer(connection.channel, callback="on_open_callback")
    await answer(channel.confirm_delivery, on_confirm)
    await answer(channel.basic_qos, prefetch_count=128)
    for queue, on_message in consumers.items():
        quorum = {"x-queue-type": "quorum"}
        await answer(channel.queue_declare, queue, durable=True, arguments=quorum)
        await answer(channel.basic_consume, queue, on_message)
    return channel


@asynccontextmanager
async def server(url, heard):
    def on_request(channel, method, request, body):
        reply = pika.BasicProperties(correlation_id=request.correlation_id, delivery_mode=2)
        channel.basic_publish("", request.reply_to, json.dumps(json.loads(body)["text"]), reply)
        channel.basic_ack(method.delivery_tag)

    def on_event(channel, method, _, body):
        heard(json.loads(body))
        channel.basic_ack(method.delivery_tag)

    channel = await open_channel(url, {"requests": on_request, "events": on_event})
    await answer(channel.queue_bind, "events", "amq.topic", "tick")
    yield


@asynccontextmanager
async def calls(url):
    waiting, ids = {}, map(str, itertools.count())

    def on_reply(channel, method, reply, body):
        waiting.pop(reply.correlation_id).set_result(json.loads(body))
        channel.basic_ack(method.delivery_tag)

    def call(text):
        request = pika.BasicProperties(
            correlation_id=next(ids), reply_to="replies", delivery_mode=2
        )
        waiting[request.correlation_id] = reply = asyncio.get_running_loop().create_future()
        channel.basic_publish("", "requests", json.dumps({"text": text}), request)
        return reply

    channel = await open_channel(url, {"replies": on_reply})
    yield call


@asynccontextmanager
async def events(url):
    waiting, numbers = {}, itertools.count(1)

    def on_confirm(frame):
        last = frame.method.delivery_tag
        for number in range(next(iter(waiting)) if frame.method.multiple else last, last + 1):
            if confirmed := waiting.pop(number, None):
                confirmed.set_result(None)

    def publish(event):
        waiting[next(numbers)] = confirmed = asyncio.get_running_loop().create_future()
        channel.basic_publish("amq.topic", "tick", json.dumps(event), PERSISTENT)
        return confirmed

    channel = await open_channel(url, {}, on_confirm)
    yield publish
