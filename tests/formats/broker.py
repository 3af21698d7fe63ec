"""A virtual host as pika and the management API see it. Messages are dicts that JSON can hold."""

import json
import re
import time
from collections import defaultdict

import pika

BALLAST = "moorline.ballast"

_COUNTS = ("x-delivery-count", "x-acquired-count")  # the broker's own


def wait_for(condition, pause=time.sleep):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still {value!r} after 30 s"
        pause(0.01)
    return value


def without_ids(name):
    return re.sub(r"(?<![0-9a-f])[0-9a-f]{32}$", "HEX", name)


def plain(exchange, routing_key, body, **properties):
    """A message that does not come from moorline."""
    return {"exchange": exchange, "routing_key": routing_key, "body": body, **properties}


def resent(message):
    return message | {"headers": message.get("headers", {}) | {"x-moorline-resent": True}}


def opened(message):
    """The keys of a request or a reply."""
    return json.loads(json.loads(message["body"])["oslo.message"])


class Broker:
    """A new virtual host, which is deleted on exit."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.node = cluster.nodes[0]
        self._taken = defaultdict(list)
        self._queues = set()

    def __enter__(self):
        self.vhost = self.cluster.add_vhost()
        self.url = self.cluster.url_for(self.node.address, vhost=self.vhost)
        self._connection = pika.BlockingConnection(pika.URLParameters(f"{self.url}?heartbeat=0"))
        self.channel = self._connection.channel()
        self.channel.confirm_delivery()
        return self

    def __exit__(self, *exc_info):
        self._connection.close()
        self.cluster.api("DELETE", f"vhosts/{self.vhost}")

    def topology(self):
        """All but the tests' own queues and exchanges."""
        found = {"exchanges": {}, "queues": {}, "bindings": {}}
        definitions = self._definitions()
        for kind, fields in {
            "exchanges": ("type", "durable", "auto_delete", "internal", "arguments"),
            "queues": ("durable", "auto_delete", "arguments"),
        }.items():
            for each in definitions[kind]:
                if not each["name"].startswith("test."):
                    each.setdefault("internal", False)  # RabbitMQ 4.3 leaves it out
                    each["arguments"].pop("x-consumer-disconnected-timeout", None)  # only 4.3's
                    found[kind][without_ids(each["name"])] = {key: each[key] for key in fields}
        for each in definitions["bindings"]:
            if not (target := without_ids(each["destination"])).startswith("test."):
                route = [each["source"], each["routing_key"], target]
                found["bindings"][" | ".join(route)] = {"arguments": each["arguments"]}
        return {kind: dict(sorted(named.items())) for kind, named in found.items()}

    def declare(self, topology):
        """What lasts of it: the queues of one process end with that process."""
        for name, each in topology.get("exchanges", {}).items():
            self.channel.exchange_declare(name, each["type"], **_but(each, "type"))
        for name, each in topology["queues"].items():
            if not name.endswith("HEX"):
                self.channel.queue_declare(name, **each)
        for route, each in topology.get("bindings", {}).items():
            exchange, key, queue = route.split(" | ")
            if not queue.endswith("HEX"):
                self.channel.queue_bind(queue, exchange, key, **each)

    def add_queue(self, name, exchange=None, key=""):
        self.channel.queue_declare(name, durable=True)
        self._queues.add(name)
        if exchange is not None:
            self.channel.queue_bind(name, exchange, key)
        return name

    def publish(self, *messages):
        for each in messages:
            properties = pika.BasicProperties(**_but(each, "exchange", "routing_key", "body"))
            self.channel.basic_publish(
                each["exchange"], each["routing_key"], each["body"], properties, mandatory=True
            )

    def count(self, queue):
        """The messages that wait in it."""
        return self._inspect(queue).message_count

    def listen(self, queue):
        """Move what arrives to where ``take`` finds it, until the returned channel is closed."""

        def arrive(channel, method, properties, body):
            fields = {key: value for key, value in vars(properties).items() if value is not None}
            if headers := _but(fields.pop("headers", {}), *_COUNTS):
                fields["headers"] = headers
            message = plain(method.exchange, method.routing_key, body.decode(), **fields)
            self._taken[queue].append(message)
            channel.basic_ack(method.delivery_tag)

        self._inspect(queue)
        channel = self._connection.channel()
        channel.basic_consume(queue, arrive)
        return channel

    def take(self, queue, *texts):
        """Wait for a message that has all the texts in it. Others leave the queue too."""

        def fits(message):
            text = json.dumps(message).replace("\\", "").replace(" ", "")
            wanted = BALLAST in texts or message.get("type") != BALLAST
            return wanted and all(each in text for each in texts)

        def find():
            return next(filter(fits, self._taken[queue]), None)

        if not find():
            with self.listen(queue):
                wait_for(find, self._connection.process_data_events)
        self._taken[queue].remove(message := find())
        return message

    def make_suspect(self, queue):
        """Lose its only message three times, as workers do that crash on it."""
        for _ in range(3):
            with self._connection.channel() as channel:
                wait_for(lambda: channel.basic_get(queue)[0])
        wait_for(lambda: self.count(queue))

    def _inspect(self, queue):
        """Waits for the queue first, since to ask for a missing one costs the channel."""
        if queue not in self._queues:
            wait_for(lambda: queue in (each["name"] for each in self._definitions()["queues"]))
            self._queues.add(queue)
        return self.channel.queue_declare(queue, passive=True).method

    def _definitions(self):
        return self.cluster.api("GET", f"definitions/{self.vhost}")


def _but(fields, *keys):
    return {key: value for key, value in fields.items() if key not in keys}
