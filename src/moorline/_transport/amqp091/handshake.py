"""Channel 0 of an AMQP 0-9-1 connection: logging in, alarms, and the goodbye."""

from collections.abc import Callable
from typing import Any

from pika import spec

from moorline._core.settings import Endpoint
from moorline._transport import sockets
from moorline._transport.amqp091 import frames, tables
from moorline._transport.amqp091.channel import Channel
from moorline._transport.amqp091.faults import ClosedByBroker
from moorline._transport.interface import Fault, Refused

_PROTOCOL = b"AMQP\0\0\x09\x01"
_CAPABILITIES = (
    *("authentication_failure_close", "basic.nack", "connection.blocked"),
    *("consumer_cancel_notify", "publisher_confirms"),
)


class ControlChannel(Channel):
    #: With the broker's reason when it stops reading the connection, and None when it goes on.
    on_blocked: Callable[[str | None], None] = staticmethod(lambda _: None)

    async def log_in(self, endpoint: Endpoint) -> dict[str, Any]:
        """Returns the broker's properties."""
        stream, start = self._stream, await self.round_trip(_PROTOCOL)
        properties = {
            "product": "moorline",
            "connection_name": endpoint.label,
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
        }
        login = _login(endpoint, start.mechanisms)
        try:
            tune = await self.request(spec.Connection.StartOk(properties, *login))
        except Fault:
            hung_up = not isinstance(stream.ended.result(), ClosedByBroker)
            if hung_up and (refusal := sockets.login_too_long(endpoint.login)):
                raise refusal from None
            raise
        stream.channel_max = tune.channel_max or stream.channel_max
        stream.frame_max = min(stream.frame_max, tune.frame_max or stream.frame_max)
        agreed = spec.Connection.TuneOk(
            stream.channel_max, stream.frame_max, endpoint.broker_heartbeat
        )
        self._write(frames.method(0, agreed))
        await self.request(spec.Connection.Open(endpoint.vhost))
        return dict(start.server_properties)

    def on_method(self, method: Any) -> None:
        match method:
            case spec.Connection.Close():
                self._stream.abort(ClosedByBroker(method))
            case spec.Connection.Blocked():
                self.on_blocked(str(method.reason))
            case spec.Connection.Unblocked():
                self.on_blocked(None)
            case _:
                self._answer(method)


def _login(endpoint: Endpoint, mechanisms: str | bytes) -> tuple[str, bytes]:
    offered = (mechanisms.decode() if isinstance(mechanisms, bytes) else mechanisms).split()
    responses = {"EXTERNAL": b""}
    if endpoint.login is not None:
        user, password = endpoint.login
        responses = {
            "PLAIN": f"\0{user}\0{password}".encode(),
            "AMQPLAIN": tables.encode({"LOGIN": user, "PASSWORD": password})[4:],
        }
    for name in responses:
        if name in offered:
            return name, responses[name]
    raise Refused(f"it does not offer {next(iter(responses))} login", "Check auth_mechanism")
