"""The scripted peer as each broker.

``Qpidd`` passes the same tests as the real one, in tests/transport/test_qpidd.py. ``BrokerJ`` and
``Artemis`` follow those brokers' source.
"""

import json
import time
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

from proton import UNDESCRIBED, Array, Data, Delivery, Message, symbol

from moorline._transport.amqp10.values import symbols
from tests.support.peer import Detach, Peer, conclude

_DENIED = "amqp:unauthorized-access"
_ACL = [
    (*words[3:5], dict(each.split("=") for each in words[5:]))
    for words in map(str.split, Path(__file__).with_name("qpidd.acl").read_text().splitlines())
    if words[1] == "deny"
]


class Qpidd(Peer):
    """It never withholds credit. A queue in flow stop takes a message, and withholds outcomes."""

    product = "qpid-cpp"
    credit = 500
    counts_detaches = True

    def __init__(self, max_connections=500):
        super().__init__(max_connections)
        self.settings = {}  # of each queue or exchange that a link created
        self.flush_timeout = 0.0  # how long its store takes to confirm a durable message
        self._stopped = set()
        self._owed = {}  # for each delivery: its link, when it is stored, and the stopped queues
        self._unused = set()  # the dynamic queues that go with their last link

    def _resolve(self, link, terminus, name):
        asked, settings = symbols(_value(terminus.capabilities)), _value(terminus.properties) or {}
        if name == "qmf.default.direct":
            return name
        nodes = self.exchanges if "topic" in asked else self.queues
        if name not in nodes and (terminus.dynamic or "create-on-demand" in asked):
            if nodes is self.queues:
                _authorise("create", "queue", name, "ACL denied queue create request from test")
            self.create(exchange=name) if "topic" in asked else self.create(name)
            self.settings[name] = settings
            if "lifetime-policy" in settings:
                self._temporary[link] = name
            elif terminus.dynamic:
                self._unused.add(name)
        if name not in nodes:
            raise Detach("amqp:not-found", f"Node not found: {name}")
        if nodes is self.queues and link.is_receiver:
            _authorise("publish", "exchange", "amq.default", f"test cannot publish to {name}", name)
        elif "shared" in asked:
            [key] = [each.value for each in _value(terminus.filter).values()]
            self.create(link.name)
            _authorise("bind", "exchange", name, "ACL denied exchange bind request from test", key)
            is_fanout = self.settings[name].get("exchange-type") == "fanout"
            self.create(link.name, exchange=name, pattern="#" if is_fanout else key)
            return link.name
        elif link.is_sender and nodes is self.exchanges:
            return super()._resolve(link, terminus, name)
        return name

    def _route(self, delivery, name, message):
        if name == "qmf.default.direct":
            self._delete(**message.body["_arguments"])
        elif name in self.exchanges:
            why = f"test cannot publish to {name} with routing-key {message.subject}"
            _authorise("publish", "exchange", name, why, message.subject)
        elif "topic" in symbols(_value(delivery.link.remote_target.capabilities)):
            raise Detach("amqp:precondition-failed", f"Exchange {name} has been deleted.")
        elif name not in self.queues:
            raise Detach("amqp:resource-deleted", f"Queue {name} has been deleted")
        queues = self._routes(name, message)
        if all([self._enqueue(each, message) for each in queues]):  # noqa: C419
            pause = self.flush_timeout if message.durable else 0
            self._owed[delivery] = delivery.link, time.monotonic() + pause, queues & self._stopped
            if pause:
                self._container.schedule(pause + 0.01, self)
        else:  # though the queues with room have it
            conclude(delivery, Delivery.RELEASED)

    def _enqueue(self, name, message):
        settings, depth = self.settings.get(name, {}), self._depth(name)
        limit, is_ring = settings.get("qpid.max_count"), settings.get("qpid.policy_type") == "ring"
        if limit and depth >= limit:
            if not is_ring:
                return False
            self.queues[name].popleft()
        self.queues[name].append(message)
        if not is_ring and 0 < settings.get("qpid.flow_stop_count", 0.8 * (limit or 0)) <= depth:
            self._stopped.add(name)
        return True

    def _depth(self, name):
        return len(self.queues[name]) + sum(each == name for each, _ in self._unsettled.values())

    def _dispatch(self):
        super()._dispatch()
        for name in list(self._stopped):
            if name not in self.queues or self._depth(name) < self._resume_count(name):
                self._stopped.remove(name)
        for delivery, (_, stored_at, queues) in list(self._owed.items()):
            if not queues & self._stopped and stored_at <= time.monotonic():
                del self._owed[delivery]
                conclude(delivery, Delivery.ACCEPTED)

    def _resume_count(self, name):
        settings = self.settings[name]
        return settings.get("qpid.flow_resume_count") or 0.7 * settings["qpid.max_count"]

    def _delete(self, type, name):
        if type == "queue":
            self._delete_queue(name)
        else:
            self.exchanges.pop(name, None)

    def _forget(self, link):
        super()._forget(link)
        self._owed = {each: owed for each, owed in self._owed.items() if owed[0] != link}
        for name in self._unused - {*self._incoming.values(), *self._outgoing.values()}:
            self._unused.discard(name)
            self._delete_queue(name)


class BrokerJ(Peer):
    """It offers delays on each link, and rejects only where the link's source lists that."""

    product = "Apache Qpid Broker-J Core"
    capabilities = ("ANONYMOUS-RELAY",)

    def __init__(self):
        super().__init__()
        self.rejects_unroutable = False  # its exchanges' unroutableMessageBehaviour
        self.full = set()  # queues whose overflow policy rejects

    def _resolve(self, link, terminus, name):
        if link.is_receiver:
            unroutable = "REJECT_UNROUTABLE" if self._rejects(name) else "DISCARD_UNROUTABLE"
            offered = map(symbol, (unroutable, "DELAYED_DELIVERY"))
            link.target.capabilities.put_object(Array(UNDESCRIBED, Data.SYMBOL, *offered))
        return name and super()._resolve(link, terminus, name)

    def _route(self, delivery, name, message):
        queues = self._routes(name, message)
        condition = "amqp:resource-limit-exceeded" if queues else "amqp:not-found"
        if queues and not queues & self.full:
            super()._route(delivery, name, message)
        elif not self._rejects(name):
            conclude(delivery, Delivery.ACCEPTED)
        elif "amqp:rejected:list" in symbols(_value(delivery.link.remote_source.outcomes)):
            conclude(delivery, Delivery.REJECTED, condition)
        else:
            raise Detach(condition, "no queue has taken it")

    def _rejects(self, name):
        return self.rejects_unroutable or name not in self.exchanges


class Artemis(Peer):
    """It creates what a link names, and ends a message after ten failed deliveries."""

    product = "apache-activemq-artemis"
    capabilities = ("DELAYED_DELIVERY",)

    def __init__(self):
        super().__init__()
        self.auto_creates = self.lets_manage = True
        self.settings = defaultdict(dict)  # of each queue, where they are not the default

    def _resolve(self, link, terminus, name):
        if name == "activemq.management":
            return name
        address, _, name = name.rpartition("::")
        known = terminus.dynamic or name in self.queues or name in self.exchanges
        if self.auto_creates and not known:
            if "topic" in symbols(_value(terminus.capabilities)) and not address:
                self.create(exchange=name)
            else:
                self.create(name, exchange=address or None)
        return super()._resolve(link, terminus, name)

    def _routes(self, name, message):
        """A queue's filter applies also to what is sent straight to it."""
        filters = [each for bound in self.exchanges.values() for each in bound if each[1] == name]
        queues = super()._routes(name, message)
        if filters:
            queues &= super()._routes("moorline.events", message)
        return {each for each in queues if not self.settings[each]}

    def _route(self, delivery, name, message):
        if name != "activemq.management":
            super()._route(delivery, name, message)
        elif self.lets_manage:
            answer = self._answer(**message.properties)
            body = None if answer is None else json.dumps([answer])
            reply = Message(body, properties={"_AMQ_OperationSucceeded": True})
            super()._route(delivery, message.reply_to, reply)
        else:
            conclude(delivery, Delivery.REJECTED, _DENIED)

    def _answer(self, **question):
        if operation := question.get("_AMQ_OperationName"):
            return list(
                {"getQueueNames": self.queues, "getAddressNames": self.exchanges}[operation]
            )
        settings = self.settings[question["_AMQ_ResourceName"].removeprefix("queue.")]
        defaults = {"enabled": True, "purgeOnNoConsumers": False, "filter": None}
        return (defaults | settings)[question["_AMQ_Attribute"]]

    def _give_back(self, name, message, failed):
        if message.delivery_count + failed < 10:
            super()._give_back(name, message, failed)


def _value(data):
    data.rewind()
    return data.get_object() if data.next() else None


def _authorise(action, kind, name, why, key=""):
    for *denied, rule in _ACL:
        keys = rule.get("routingkey", "#").replace("#", "*")
        if denied == [action, kind] and fnmatchcase(name, rule["name"]) and fnmatchcase(key, keys):
            raise Detach(_DENIED, f"{why} (qpid/broker/amqp/Authorise.cpp:126)")
