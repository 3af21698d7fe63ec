"""An ordinary oslo.messaging application. Only its configuration file says which driver it uses.

python -m tests.support.oslo_peer FILE TOPIC [SERVER]
"""

import os

if os.environ.get("GREEN"):
    import eventlet

    eventlet.monkey_patch()

import signal
import sys
import time

import oslo_messaging
from oslo_config import cfg
from oslo_messaging._metrics import client as metrics

from tests.support.processes import note


class Overdrawn(Exception):
    def __init__(self, account, limit=0):
        super().__init__(account)
        self.kwargs = {"limit": limit}


def load(file):
    conf = cfg.ConfigOpts()
    # Older releases put these in the global configuration alone, and look for them here.
    conf.register_opts(metrics.oslo_messaging_metrics, "oslo_messaging_metrics")
    conf([f"--config-file={file}"], default_config_files=[], default_config_dirs=[])
    return conf


def rpc_transport(file):
    return oslo_messaging.get_rpc_transport(
        load(file), allowed_remote_exmods=["tests.support.oslo_peer"]
    )


class Endpoint:
    target = oslo_messaging.Target(version="2.1")

    def __init__(self, topic, server):
        self.topic, self.server = topic, server

    def echo(self, ctxt, value):
        return [value, ctxt.get("user")]

    def record(self, ctxt, what):
        note("record", self.topic, self.server, what)

    def fail(self, ctxt):
        from tests.support.oslo_peer import Overdrawn  # not __main__'s

        raise Overdrawn("cash", limit=5)

    def slow(self, ctxt, seconds, what=None):
        note("slow", what)
        time.sleep(seconds)
        return "done"

    def warn(self, ctxt, publisher_id, event_type, payload, metadata):
        note("notified", self.topic, publisher_id, event_type, payload)


def main(file, topic, server="host"):
    endpoints, stop = [Endpoint(topic, server)], []
    running = [
        oslo_messaging.get_rpc_server(
            rpc_transport(file), oslo_messaging.Target(topic=topic, server=server), endpoints
        )
    ]
    if os.environ.get("LISTEN"):
        notifications = oslo_messaging.get_notification_transport(load(file))
        targets = [oslo_messaging.Target(topic="notifications")]
        running.append(
            oslo_messaging.get_notification_listener(
                notifications, targets, endpoints, pool=f"pool-{topic}"
            )
        )
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    for each in running:
        each.start()
    print("serving")
    while not stop:
        time.sleep(0.05)
    for each in running:
        each.stop()
        each.wait()


if __name__ == "__main__":
    import logging

    logging.basicConfig(level=logging.WARNING)
    main(*sys.argv[1:])
