"""The solo pool, its fastest for short tasks, with late acknowledgements and no gossip or events.

It waits for each confirm, so callers draw on a pool of 64 connections. An event is a task whose
result is ignored. Less safe in calls: each thread's ``rpc://`` results come through a transient
classic queue, unacknowledged.
"""

import threading
from contextlib import contextmanager

from celery import Celery, signals
from kombu import serialization
from msgspec.json import decode, encode

serialization.register("msgspec", encode, decode, "application/x-msgspec", "binary")


def new_app(url):
    app = Celery(broker=url, backend="rpc://")
    app.conf.update(
        accept_content=["msgspec"],
        broker_native_delayed_delivery_queue_type="classic",  # unused, and quicker to declare
        broker_pool_limit=64,
        broker_transport_options={"confirm_publish": True},
        result_serializer="msgspec",
        task_acks_late=True,
        task_default_queue_type="quorum",
        task_serializer="msgspec",
        worker_disable_rate_limits=True,
        worker_enable_remote_control=False,
    )
    return app


@contextmanager
def server(url, heard):
    app, ready = new_app(url), threading.Event()

    @app.task(name="echo")
    def echo(text):
        return text

    @app.task(name="tick", ignore_result=True)
    def tick(event):
        heard(event)

    signals.worker_ready.connect(lambda **_: ready.set(), weak=False)
    worker = app.Worker(
        pool_cls="solo",
        concurrency=1,
        prefetch_multiplier=128,
        without_gossip=True,
        without_heartbeat=True,
        without_mingle=True,
        loglevel="ERROR",
        quiet=True,
        redirect_stdouts=False,
    )
    threading.Thread(target=worker.start, daemon=True).start()
    ready.wait()
    yield


@contextmanager
def calls(url):
    app = new_app(url)
    yield lambda text: app.send_task("echo", (text,)).get()


@contextmanager
def events(url):
    app = new_app(url)
    yield lambda event: app.send_task("tick", (event,), ignore_result=True)
