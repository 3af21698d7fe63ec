"""A Celery application, for a real worker to serve: ``celery -A tests.support.celery_app``."""

import os

from celery import Celery

from tests.support.processes import note


def app_for(url):
    app = Celery("shop", broker=url, backend="rpc://", set_as_current=False)
    # RabbitMQ 4.3 refuses the transient queues of remote control.
    app.conf.update(task_acks_late=True, worker_enable_remote_control=False)
    return app


app = app_for(os.environ.get("MOORLINE_URL"))


@app.task(name="shop.record")
def record(*args, **kwargs):
    note("task", repr(args), repr(kwargs))
