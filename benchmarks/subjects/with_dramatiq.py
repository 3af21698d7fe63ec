"""Events only, since its results need Redis or Memcached. No middleware but that for retries.

Its queues take their type from the virtual host. It waits for each confirm, on a connection for
each publishing thread. For so short a task, one worker thread is faster than eight.
"""

from contextlib import contextmanager

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.middleware import Retries
from msgspec import json


class Encoder(dramatiq.Encoder):
    encode, decode = staticmethod(json.encode), staticmethod(json.decode)


def new_actor(url, heard=None):
    dramatiq.set_encoder(Encoder())
    broker = RabbitmqBroker(url=url, confirm_delivery=True, middleware=[Retries()])

    @dramatiq.actor(broker=broker)
    def tick(event):
        heard(event)

    broker.declare_queue(tick.queue_name, ensure=True)
    return tick


@contextmanager
def server(url, heard):
    worker = dramatiq.Worker(new_actor(url, heard).broker, worker_threads=1)
    worker.queue_prefetch = 128  # as the variable dramatiq_queue_prefetch does
    worker.start()
    yield


@contextmanager
def events(url):
    yield new_actor(url).send
