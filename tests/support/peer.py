"""Scripted AMQP 1.0 peers, for what Qpid's and Artemis's brokers do and RabbitMQ does not.

They are built on Proton's own reactor. ``Peer`` has what the brokers have in common: queues and
exchanges go by bare names, and the subject is the routing key. tests/support/products.py has what
each does in its own way.
"""

import threading
import time
import uuid
from collections import Counter, deque
from queue import SimpleQueue

from proton import Condition, Delivery, Endpoint, Handler, Message, symbol
from proton.reactor import ApplicationEvent, Container, EventInjector

from moorline._core.topics import matches
from moorline.testing._node import reserve_port


class Detach(Exception):
    """Ends the link in hand, with a condition and its description."""


class Peer(Handler):
    product = "an unknown broker"
    capabilities = ()  # of the connection
    credit = 100
    counts_detaches = False  # as failed deliveries of what the link held

    def __init__(self, max_connections=5):
        self.queues = {}
        self.exchanges = {}  # each is a set of (pattern, queue)
        self.script = deque()  # functions that settle the next deliveries in place of routing them
        self.delays_settlement = False
        self.count = Counter()
        self.connections = set()
        self.addresses = set()  # that links were attached to
        self._max = max_connections
        self._withholding = False
        self._incoming, self._outgoing = {}, {}  # the node of each link
        self._temporary = {}  # by the link that each queue goes with
        self._unsettled, self._delayed = {}, []
        self._jobs = SimpleQueue()

    def __enter__(self):
        with reserve_port() as holder:
            self.address = holder.getsockname()
            self.url = "amqp10://{}:{}/?auth_mechanism=anonymous".format(*self.address)
            self._container, self._injector = Container(self), EventInjector()
            self._container.selectable(self._injector)
            self._acceptor = self._container.listen("{}:{}".format(*self.address))
        self._thread = threading.Thread(target=self._container.run, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        def stop():
            self._acceptor.close()
            self._injector.close()
            self._container.stop()

        self.do(stop)
        self._thread.join()

    def do(self, job):
        """Run it in the peer's thread."""
        done = threading.Event()
        self._jobs.put(lambda: (job(), done.set()))
        self._injector.trigger(ApplicationEvent("job"))
        assert done.wait(30)

    def create(self, *queues, exchange=None, pattern="#"):
        self.queues |= {name: deque() for name in queues if name not in self.queues}
        if exchange is not None:
            self.exchanges.setdefault(exchange, set()).update((pattern, name) for name in queues)

    def withhold_credit(self, withhold=True):
        def change():
            self._withholding = withhold
            for link in self._incoming:
                link.flow(-link.credit if withhold else self.credit - link.credit)

        self.do(change)

    def starve(self, *, but):
        """Withhold credit on links attached so far, except to one address."""
        self.do(lambda: [k.flow(-k.credit) for k, name in self._incoming.items() if name != but])

    def settle_delayed(self):
        def settle():
            self.delays_settlement = False
            while self._delayed:
                conclude(self._delayed.pop(0), Delivery.ACCEPTED)

        self.do(settle)

    def force_detach(self, condition="amqp:link:detach-forced"):
        def detach():
            for link in [*self._incoming, *self._outgoing]:
                self._detach(link, condition, "by an administrator")

        self.do(detach)

    def disconnect(self):
        def close():
            for connection in list(self.connections):
                connection.condition = Condition("amqp:connection:forced", "shutting down")
                self._drop(connection)
                connection.close()

        self.do(close)

    def on_job(self, event):
        self._jobs.get()()
        self._dispatch()

    def on_timer_task(self, event):
        self._dispatch()

    def on_connection_remote_open(self, event):
        connection = event.connection
        self.count["connections"] += 1
        connection.container = "peer"
        connection.offered_capabilities = list(self.capabilities) or None
        connection.properties = {symbol("product"): self.product}
        full = len(self.connections) >= self._max
        if full:
            connection.properties[symbol("amqp:connection-establishment-failed")] = True
        connection.open()
        if full:
            connection.condition = Condition("amqp:resource-limit-exceeded", "too many connections")
            connection.close()
        else:
            self.connections.add(connection)

    def on_session_remote_open(self, event):
        self.count["sessions"] += 1
        event.session.open()

    def on_link_remote_open(self, event):
        link = event.link
        self.count["links"] += 1
        theirs, ours = (
            (link.remote_source, link.source)
            if link.is_sender
            else (link.remote_target, link.target)
        )
        ours.address = address = str(uuid.uuid4()) if theirs.dynamic else theirs.address
        self.addresses.add(address)
        try:
            name = self._resolve(link, theirs, address)
        except Detach as refusal:
            link.target.type = link.source.type = link.source.UNSPECIFIED
            link.open()
            self._detach(link, *refusal.args)
            return
        if link.is_sender:
            self._outgoing[link] = name
        else:
            self._incoming[link] = name
            link.flow(0 if self._withholding else self.credit)
        link.open()

    def on_link_flow(self, event):
        self._dispatch()

    def on_delivery(self, event):
        delivery, link = event.delivery, event.link
        if link.is_sender:
            if delivery.settled and (held := self._unsettled.pop(delivery, None)):
                if delivery.remote_state in (Delivery.RELEASED, Delivery.MODIFIED):
                    self._give_back(*held, delivery.remote.failed)
                delivery.settle()
        elif delivery.readable and not delivery.partial and link in self._incoming:
            message = Message()
            message.recv(link)
            self.count["transfers"] += 1
            link.flow(0 if self._withholding else 1)
            try:
                if self.script:
                    self.script.popleft()(delivery)
                else:
                    self._route(delivery, self._incoming[link], message)
            except Detach as refusal:
                self._detach(link, *refusal.args)
        self._dispatch()

    def on_link_remote_close(self, event):
        self._forget(event.link)
        event.link.close()
        self._dispatch()

    def on_session_remote_close(self, event):
        event.session.close()

    def on_connection_remote_close(self, event):
        self._drop(event.connection)
        event.connection.close()

    def on_transport_closed(self, event):
        if event.connection is not None:
            self._drop(event.connection)

    def _resolve(self, link, terminus, name):
        """The queue or exchange that a link is to be attached to."""
        if terminus.dynamic or (link.is_sender and name in self.exchanges):
            queue = self._temporary[link] = name if terminus.dynamic else str(uuid.uuid4())
            self.create(queue, exchange=None if terminus.dynamic else name)
            return queue
        if name not in self.queues and name not in self.exchanges:
            raise Detach("amqp:not-found", f"Node not found: {name}")
        return name

    def _routes(self, name, message):
        bound = self.exchanges.get(name, [("#", name)])
        return {q for key, q in bound if q in self.queues and matches(key, message.subject or "x")}

    def _route(self, delivery, name, message):
        for queue in self._routes(name, message):
            self.queues[queue].append(message)
        if (due := _due(message)) > 0:
            self._container.schedule(due + 0.05, self)
        if self.delays_settlement:
            self._delayed.append(delivery)
        else:
            conclude(delivery, Delivery.ACCEPTED)

    def _dispatch(self):
        for link, name in self._outgoing.items():
            queue = self.queues[name]
            while link.credit and (due := next((m for m in queue if _due(m) <= 0), None)):
                queue.remove(due)
                self._unsettled[due.send(link)] = name, due
            if link.drain_mode and link.state & Endpoint.LOCAL_ACTIVE:
                link.drained()

    def _give_back(self, name, message, failed):
        if name in self.queues:
            message = _copy(message)  # other queues may have it too
            message.delivery_count += failed
            self.queues[name].appendleft(message)

    def _delete_queue(self, name):
        self.queues.pop(name, None)
        for bound in self.exchanges.values():
            bound -= {each for each in bound if each[1] == name}
        for link in [link for link, source in self._outgoing.items() if source == name]:
            self._detach(link, "amqp:resource-deleted", f"Queue {name} has been deleted.")

    def _detach(self, link, condition, description):
        link.condition = Condition(condition, description)
        self._forget(link)
        link.close()

    def _forget(self, link):
        self._incoming.pop(link, None)
        self._outgoing.pop(link, None)
        for delivery in reversed([each for each in self._unsettled if each.link == link]):
            self._give_back(*self._unsettled.pop(delivery), self.counts_detaches)
        if link in self._temporary:
            self._delete_queue(self._temporary.pop(link))

    def _drop(self, connection):
        self.connections.discard(connection)
        for link in [*self._incoming, *self._outgoing]:
            if link.connection == connection:
                self._forget(link)
        self._dispatch()


def conclude(delivery, state=None, condition=None, failed=False):
    delivery.local.condition = condition and Condition(condition, "scripted")
    delivery.local.failed = failed
    if state is not None:
        delivery.update(state)
    delivery.settle()


def _copy(message):
    copy = Message()
    copy.decode(message.encode())
    return copy


def _due(message):
    return (message.annotations or {}).get("x-opt-delivery-time", 0) / 1000 - time.time()
