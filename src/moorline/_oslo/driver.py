"""The ``moorline://`` driver for oslo.messaging: its contract, on moorline's recovery layer."""

import logging
import math
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import oslo_messaging
from kombu.utils import json as kombu_json
from oslo_config import cfg
from oslo_messaging._drivers import amqp, amqpdriver, base
from oslo_serialization import jsonutils

from moorline import _json
from moorline._broker.session import Session
from moorline._core.ids import new_id
from moorline._errors import (
    ConfigError,
    MoorlineError,
    RemoteError,
    Undeliverable,
)
from moorline._oslo import errors
from moorline._oslo.format import FleetRpcFormat
from moorline._oslo.listeners import Listener
from moorline._oslo.notification_listener import NotificationListener
from moorline._oslo.options import RabbitOptions
from moorline._oslo.rpc_listener import RpcListener
from moorline._oslo.sender import Sender
from moorline._rpc import wire
from moorline._rpc.format import routing_key
from moorline._threads import hub
from moorline._transport.interface import Message

log = logging.getLogger("moorline")

T = TypeVar("T")

# oslo.messaging sets no limits of its own. These are the most that RabbitMQ and Python take.
_MAX_SIZE = 512 * 1024 * 1024
_MAX_DEPTH = 900
_NOTIFICATION_PREFETCH = 128
# Small, since what a server holds when it crashes is not run by another.
_REQUEST_PREFETCH = 32


class Driver(base.BaseDriver):
    def __init__(
        self, conf: Any, url: Any, default_exchange: str = "", allowed_remote_exmods: Any = None
    ) -> None:
        super().__init__(conf, url, default_exchange, allowed_remote_exmods)
        self._options = options = RabbitOptions(conf, url)
        self.prefetch_size = options.rabbit_qos_prefetch_count
        unique = None
        if options.use_queue_manager:
            unique = partial(_next_name, amqpdriver.QManager(options.hostname, options.processname))
        try:
            name = os.path.basename(sys.argv[0])[:100]
            self._settings = options.settings(
                {"name": name, "max_message_size": _MAX_SIZE}, green=hub.is_green()
            )
            self._rpc_format = FleetRpcFormat(
                self._settings.tuning, options.fleet(), default_exchange, unique, _MAX_DEPTH
            )
        except ConfigError as error:
            raise RuntimeError(str(error)) from None  # which becomes DriverLoadFailure
        self._senders: dict[int, Sender] = {}  # by process
        self._listeners: set[Listener] = set()
        self._unwanted = False
        if unused := options.not_needed():
            log.info("the moorline driver has no use for %s", ", ".join(unused))

    def require_features(self, requeue: bool = False) -> None:
        pass

    def send(
        self,
        target: Any,
        ctxt: Any,
        message: dict[str, Any],
        wait_for_reply: bool | None = None,
        timeout: float | None = None,
        call_monitor_timeout: float | None = None,
        retry: int | None = None,
        transport_options: Any = None,
    ) -> Any:
        started, patience = time.monotonic(), self._options.patience(retry)
        insist = bool(transport_options and transport_options.at_least_once) and not target.fanout
        if target.fanout:
            destination, key = self._rpc_format.broadcast_destination(target.topic), ""
        else:
            # A queue can be missing for a moment while its server recovers from a dead node.
            exchange = target.exchange or self._default_exchange
            destination = self._rpc_format.destination_through(exchange, 0 if insist else math.inf)
            key = routing_key(target.topic, target.server or None)
        kind = "call" if wait_for_reply else "fanout" if target.fanout else "cast"
        label = f"the {kind} of {message.get('method')!r} on topic {key or target.topic!r}"
        # Here, and not on the loop that all threads share.
        head = jsonutils.dumps(_with_context(message, ctxt))[:-1]

        def write(more: dict[str, Any]) -> Message:
            body = wire.envelope(f"{head}, {_json.dumps(more).decode()[1:]}")
            return self._rpc_format.message(destination.exchange, key, body)

        try:
            if wait_for_reply:
                left, monitor = math.inf if timeout is None else timeout, call_monitor_timeout
                return self._run(
                    lambda s: s.call(destination, write, label, left, monitor, patience), left
                )
            cast = write({"_unique_id": (id := new_id())})
            cast.message_id, cast.timestamp = id, int(time.time())
            if target.fanout:
                self._run(lambda sender: sender.fanout(destination, cast, label, patience))
            else:
                self._run(lambda sender: sender.cast(cast, label, patience, insist))
        except Undeliverable as error:
            if insist:
                raise oslo_messaging.MessageUndeliverable(
                    error, destination.exchange, key, message
                ) from None
            time.sleep(max(0, started + (timeout or 0) - time.monotonic()))
            raise oslo_messaging.MessagingTimeout(f"{label}: {error}") from None
        except RemoteError as error:
            raise errors.rebuild(error, self._allowed_remote_exmods) from None
        except MoorlineError as error:
            if not wait_for_reply:
                log.warning("%s failed: %s", label, error)
            elif isinstance(error, TimeoutError):  # after which Neutron sleeps for up to a minute
                raise oslo_messaging.MessagingTimeout(str(error)) from None
            raise oslo_messaging.MessageDeliveryFailure(f"{label}: {error}") from None
        return None

    def send_notification(
        self,
        target: Any,
        ctxt: Any,
        message: dict[str, Any],
        version: float,
        retry: int | None = None,
    ) -> None:
        fields = _with_context(message, ctxt) | {"_unique_id": new_id()}
        body = (
            wire.envelope(jsonutils.dumps(fields))
            if version == 2.0
            else kombu_json.dumps(fields).encode()
        )
        destination = self._rpc_format.notification_destination(
            target.exchange or self._default_exchange, target.topic
        )
        sent = self._rpc_format.message(destination.exchange, target.topic, body)
        label = f"the notification {message.get('event_type')!r} on topic {target.topic!r}"
        patience = self._options.patience(retry)
        with errors.as_delivery_failure():
            self._run(lambda sender: sender.notify(destination, sent, label, patience))

    def listen(self, target: Any, batch_size: int, batch_timeout: float | None) -> Listener:
        prefetch = self.prefetch_size or _REQUEST_PREFETCH
        return self._listen(
            lambda session: RpcListener(session, self._rpc_format, target, prefetch)
        )

    def listen_for_notifications(
        self,
        targets_and_priorities: Iterable[tuple[Any, str]],
        pool: str | None,
        batch_size: int | None,
        batch_timeout: float | None,
    ) -> Listener:
        size = batch_size or 1
        prefetch = self.prefetch_size or min(65_535, max(_NOTIFICATION_PREFETCH, 2 * size))
        wanted = [
            (target.exchange or self._default_exchange, f"{target.topic}.{priority}")
            for target, priority in targets_and_priorities
        ]
        return self._listen(
            lambda session: NotificationListener(
                session,
                self._rpc_format,
                wanted,
                pool,
                prefetch,
                min(size, prefetch),
                batch_timeout,
            )
        )

    def cleanup(self) -> None:
        """Listeners that are still running keep the connections until their own clean-up."""
        self._unwanted = True
        self._release(None)

    def _listen(self, make: Callable[[Session], Listener]) -> Listener:
        async def listen(sender: Sender) -> Listener:
            listener = make(sender.session)
            await listener.open(self._release)
            self._listeners.add(listener)
            return listener

        with errors.as_delivery_failure():
            return self._run(listen)

    def _release(self, listener: Listener | None) -> None:
        async def release() -> None:
            self._listeners = {e for e in self._listeners if e is not listener and e.is_ours}
            if self._unwanted and not self._listeners:
                self._unwanted = False  # a transport can be used again
                if sender := self._senders.pop(os.getpid(), None):
                    await sender.close()

        hub.loop_thread().run(release)

    def _run(self, work: Callable[[Sender], Awaitable[T]], timeout: float = math.inf) -> T:
        def on_loop() -> Awaitable[T]:  # where all of the driver's state is changed
            if (pid := os.getpid()) not in self._senders:
                self._senders[pid] = Sender(self._settings, self._rpc_format)
            return work(self._senders[pid])

        return hub.loop_thread().run(on_loop, timeout)


def _next_name(manager: Any) -> str:
    try:
        return str(manager.get())
    except (OSError, cfg.Error) as error:
        raise ConfigError(f"use_queue_manager cannot keep its counter: {error}") from None


def _with_context(message: dict[str, Any], ctxt: Any) -> dict[str, Any]:
    fields = dict(message)  # a notifier reuses it for each topic
    amqp.pack_context(fields, ctxt)
    return fields
