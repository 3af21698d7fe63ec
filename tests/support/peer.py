"""A scripted AMQP 1.0 peer, for what Qpid's and Artemis's brokers do and RabbitMQ does not.

It is built on Proton's own reactor, and follows those brokers' documentation and source. Queues and
exchanges go by bare names, the subject is the routing key, and nothing can be declared.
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


class Peer(Handler):
    def __init__(self, product="qpid-cpp", capabilities=(), max_connections=5):
        self.queues = {}
        self.exchanges = {}  # each is a list of (pattern, queue)
        self.rejects_unroutable = False
        self.script = deque()  # functions that settle the next deliveries in place of routing them
        self.delays_settlement = False
        self.count = Counter()
        self.connections = set()
        self.addresses = set()  # that links were attached to
        self._product, self._capabilities, self._max = product, capabilities, max_connections
        self._withholding = False
        self._incoming, self._outgoing, self._unsettled, self._delayed = set(), {}, {}, []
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
            self.exchanges.setdefault(exchange, []).extend((pattern, name) for name in queues)

    def withhold_credit(self, withhold=True):
        def change():
            self._withholding = withhold
            for link in self._incoming:
                link.flow(-link.credit if withhold else 100 - link.credit)

        self.do(change)

    def starve(self, *, but):
        """Withhold credit on links attached so far, except to one address."""
        self.do(lambda: [k.flow(-k.credit) for k in self._incoming if k.target.address != but])

    def settle_delayed(self):
        def settle():
            self.delays_settlement = False
            while self._delayed:
                conclude(self._delayed.pop(0), Delivery.ACCEPTED)

        self.do(settle)

    def force_detach(self, condition="amqp:link:detach-forced"):
        def detach():
            for link in [*self._incoming, *self._outgoing]:
                link.condition = Condition(condition, "by an administrator")
                self._forget(link)
                link.close()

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
        connection.offered_capabilities = list(self._capabilities) or None
        connection.properties = {symbol("product"): self._product}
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
        address = str(uuid.uuid4()) if theirs.dynamic else theirs.address
        self.addresses.add(address)
        name = address.rpartition("::")[2]
        if theirs.dynamic:
            self.create(name)
        elif link.is_sender and name in self.exchanges:
            self.create(temporary := str(uuid.uuid4()), exchange=name)
            name = temporary
        if name not in self.queues and name not in self.exchanges:
            link.target.type = link.source.type = link.source.UNSPECIFIED
            link.open()
            link.condition = Condition("amqp:not-found", f"Node not found: {name}")
            link.close()
            return
        ours.address = address
        if link.is_sender:
            self._outgoing[link] = name, theirs.dynamic or name != address.rpartition("::")[2]
        else:
            if self.rejects_unroutable:
                ours.capabilities.put_object(symbol("REJECT_UNROUTABLE"))
            self._incoming.add(link)
            link.flow(0 if self._withholding else 100)
        link.open()

    def on_link_flow(self, event):
        self._dispatch()

    def on_delivery(self, event):
        delivery, link = event.delivery, event.link
        if link.is_sender:
            if delivery.settled and (held := self._unsettled.pop(delivery, None)):
                if delivery.remote_state in (Delivery.RELEASED, Delivery.MODIFIED):
                    self._give_back(*held)
                delivery.settle()
        elif delivery.readable and not delivery.partial:
            message = Message()
            message.recv(link)
            self.count["transfers"] += 1
            link.flow(0 if self._withholding else 1)
            if self.script:
                self.script.popleft()(delivery)
            else:
                self._route(delivery, link.target.address.rpartition("::")[2], message)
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

    def _route(self, delivery, name, message):
        filters = [each for bound in self.exchanges.values() for each in bound if each[1] == name]
        bound = self.exchanges.get(name, filters or [("#", name)])
        queues = {
            q for key, q in bound if q in self.queues and matches(key, message.subject or "x")
        }
        for queue in queues:
            self.queues[queue].append(message)
        if (due := _due(message)) > 0:
            self._container.schedule(due + 0.05, self)
        if not queues and self.rejects_unroutable:
            conclude(delivery, Delivery.REJECTED, "amqp:not-found")
        elif self.delays_settlement:
            self._delayed.append(delivery)
        else:
            conclude(delivery, Delivery.ACCEPTED)

    def _dispatch(self):
        for link, (name, _) in self._outgoing.items():
            queue = self.queues[name]
            while link.credit and (due := next((m for m in queue if _due(m) <= 0), None)):
                queue.remove(due)
                self._unsettled[due.send(link)] = name, due
            if link.drain_mode and link.state & Endpoint.LOCAL_ACTIVE:
                link.drained()

    def _give_back(self, name, message):
        if name in self.queues:
            self.queues[name].appendleft(message)  # unmarked, as some brokers leave it

    def _forget(self, link):
        self._incoming.discard(link)
        name, temporary = self._outgoing.pop(link, (None, False))
        if temporary:
            del self.queues[name]
        for delivery in reversed([each for each in self._unsettled if each.link == link]):
            self._give_back(*self._unsettled.pop(delivery))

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


def _due(message):
    return (message.annotations or {}).get("x-opt-delivery-time", 0) / 1000 - time.time()
