"""A service as an AsyncAPI 3 document: what it takes on the wire, and what it answers."""

import inspect
from typing import Any

from moorline._cli.asyncapi.schemas import Schema, Schemas, key
from moorline._codecs import JSON, MessageCodec
from moorline._codecs.plain import Bytes, Custom
from moorline._core import versions
from moorline._events import topology
from moorline._events.format import EventFormat
from moorline._events.subscription import Subscription, subscriptions
from moorline._handling.methods import Method
from moorline._handling.service import EventHandler, Service
from moorline._handling.signature import Signature

_TEXT = {"type": "string"}


def document(service: Service) -> dict[str, Any]:
    for signature in service.signatures:
        signature.check()
    described = _Document(service)
    for method in (each for same_name in service.methods.values() for each in same_name):
        described.add_method(method)
    for subscription in subscriptions(service, EventFormat()):
        for handler in subscription.handlers:
            described.add_handler(subscription, handler)
    # No application sends a tick, so a schedule is not an operation.
    schedules = {
        name: each.timetable.rule | _prose(each.signature)
        for name, each in service.schedules.items()
    }
    return {
        "asyncapi": "3.0.0",
        "info": {"title": service.name, "version": service.version},
        "defaultContentType": "application/json",
        "channels": described.channels,
        "operations": described.operations,
        "components": {"schemas": described.schemas.named},
        **({"x-schedules": schedules} if schedules else {}),
    }


class _Document:
    def __init__(self, service: Service) -> None:
        self.channels: dict[str, Any] = {}
        self.operations: dict[str, Any] = {}
        self.schemas = Schemas("#/components/schemas/")
        self._service = service

    def add_method(self, method: Method) -> None:
        signature, version = method.signature, method.version or versions.DEFAULT
        _ = signature.result_converter
        name = key(".".join(filter(None, (method.namespace, method.name))))
        if len(self._service.methods[method.name]) > 1:
            name += f".v{versions.major(version)}"
        queue = {"is": "queue", "queue": {"name": self._service.name, "durable": True}}
        requests = {"address": self._service.name, "bindings": {"amqp": queue}}
        request = {
            "method": {"const": method.name},
            "args": self._arguments(signature),
            "version": _TEXT | {"description": f"Up to {version}, with the same major number"},
            "namespace": {"const": method.namespace},
            **dict.fromkeys(("_unique_id", "_msg_id", "_reply_q"), _TEXT),
        }
        reply = {
            "_msg_id": _TEXT,
            "result": {
                "anyOf": [self.schemas.written(signature.annotation("return")), {"type": "null"}]
            },
            "failure": {"type": ["string", "null"]},
            "ending": {"type": "boolean"},
        }
        replies = {"address": None, "description": "The queue that the request names in _reply_q"}
        self.operations[f"method.{name}"] = {
            "action": "receive",
            **self._carry("requests", requests, name, _enveloped(request, "method")),
            "reply": self._carry("replies", replies, name, _enveloped(reply, "_msg_id")),
            **_prose(signature),
            "x-idempotent": method.idempotent,
        }

    def add_handler(self, subscription: Subscription, handler: EventHandler) -> None:
        signature, payload = handler.signature, self._payload(handler)
        operation = {"action": "receive", **_prose(signature), "x-queue": subscription.queue}
        if subscription.foreign is not None:
            name = key(handler.patterns[0] if handler.codec.is_for_tasks else signature.name)
            queue = {"name": subscription.queue}
            binding = {"amqp": {"is": "queue", "queue": queue}}
            channel = {"address": subscription.queue, "bindings": binding}
            carried = self._carry(f"queues.{handler.name}", channel, name, payload, handler.codec)
            self.operations[f"queue.{handler.name}.{name}"] = operation | carried
            return
        exchange = {"name": topology.EXCHANGE.name, "type": "topic", "durable": True}
        binding, name = {"amqp": {"is": "routingKey", "exchange": exchange}}, key(handler.name)
        for pattern in handler.patterns:
            channel = {"address": pattern, "bindings": binding}
            carried = self._carry(f"events.{key(pattern)}", channel, name, payload, handler.codec)
            self.operations[f"event.{name}.{key(pattern)}"] = operation | carried

    def _payload(self, handler: EventHandler) -> Schema:
        signature = handler.signature
        if handler.codec.is_for_tasks:
            parts = [{"type": "array"}, self._arguments(signature) | {"required": []}, {}]
            return {"type": "array", "items": parts}
        parameter = next(iter(signature.converters), None)
        is_known = parameter and not isinstance(handler.codec, Bytes | Custom)
        return self.schemas.taken(signature.annotation(parameter or "") if is_known else Any)

    def _carry(
        self,
        id: str,
        channel: dict[str, Any],
        name: str,
        payload: Schema,
        codec: MessageCodec = JSON,
    ) -> dict[str, Any]:
        messages = self.channels.setdefault(id, channel | {"messages": {}})["messages"]
        messages[name] = {"name": name, "payload": payload}
        if codec.content_type != JSON.content_type:
            messages[name]["contentType"] = codec.content_type
        where = f"#/channels/{id}"
        return {"channel": {"$ref": where}, "messages": [{"$ref": f"{where}/messages/{name}"}]}

    def _arguments(self, signature: Signature) -> Schema:
        return {
            "type": "object",
            "properties": {
                n: self.schemas.taken(signature.annotation(n)) for n in signature.converters
            },
            "required": sorted(signature.required),
            "additionalProperties": signature.other_converter is not None,
        }


def _enveloped(fields: dict[str, Any], required: str) -> Schema:
    inner = {"type": "object", "properties": fields, "required": [required]}
    message = _TEXT | {"contentMediaType": "application/json", "contentSchema": inner}
    return {
        "type": "object",
        "properties": {"oslo.version": {"const": "2.0"}, "oslo.message": message},
        "required": ["oslo.version", "oslo.message"],
    }


def _prose(signature: Signature) -> dict[str, str]:
    text = inspect.isroutine(signature.function) and inspect.getdoc(signature.function)
    return {"description": text} if text else {}
