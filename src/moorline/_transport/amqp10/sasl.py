"""The login that comes before AMQP's own handshake. No I/O.

It is not left to Proton, which uses Cyrus SASL if that was there when it was compiled. Cyrus
declines EXTERNAL without an identity from Proton's own TLS, and here asyncio does the TLS.
"""

import struct

from proton import symbol

from moorline._core.settings import Endpoint
from moorline._transport import sockets
from moorline._transport.amqp10 import values
from moorline._transport.amqp10.values import symbols
from moorline._transport.interface import Fault, Refused

HEADER = b"AMQP\x03\x01\x00\x00"

_FRAME = struct.Struct(">IBBH")  # its size, where its body starts in words, its type, and nothing
_MAX_FRAME = 65_536
_MECHANISMS, _INIT, _CHALLENGE, _RESPONSE, _OUTCOME = range(0x40, 0x45)
_OK, _TEMPORARY_FAILURE = 0, 4


class Sasl:
    def __init__(self, endpoint: Endpoint) -> None:
        self.awaits_outcome = self.succeeded = False
        self.unread = b""  # once it has succeeded, the start of what follows
        self._endpoint = endpoint
        self._greeted = False

    def feed(self, data: bytes) -> bytes:
        """What to write in answer. Raises a ``Fault`` if the login has failed."""
        self.unread += data
        if not self._greeted:
            if not HEADER.startswith(self.unread[: len(HEADER)]):
                raise Refused(
                    "it does not answer in AMQP 1.0",
                    "Check the port, and amqp10:// or amqp10s://. For RabbitMQ 3, use amqp://",
                )
            if len(self.unread) < len(HEADER):
                return b""
            self._greeted, self.unread = True, self.unread[len(HEADER) :]
        answer = b""
        while not self.succeeded and len(self.unread) >= _FRAME.size:
            size, words, _, _ = _FRAME.unpack_from(self.unread)
            if not _FRAME.size <= 4 * words <= size <= _MAX_FRAME:
                raise Fault("it sent a malformed frame during the login")
            if len(self.unread) < size:
                break
            body, self.unread = self.unread[4 * words : size], self.unread[size:]
            answer += self._answer(memoryview(body)) if body else b""
        return answer

    def _answer(self, body: memoryview) -> bytes:
        code, (fields, _) = values.section_code(body), values.read_section(body)
        mechanism = self._endpoint.mechanism.upper()
        if code == _MECHANISMS:
            if mechanism not in symbols(fields[0]):
                raise Refused(f"it does not offer {mechanism} login", "Check auth_mechanism")
            self.awaits_outcome = True
            return _frame(_INIT, symbol(mechanism), self._credentials())
        if code == _CHALLENGE:  # from a broker that takes empty credentials for none
            return _frame(_RESPONSE, b"")
        self.awaits_outcome = False
        if code != _OUTCOME or fields[0] == _TEMPORARY_FAILURE:
            raise Fault("it cannot check the login now")
        if fields[0] != _OK:
            raise sockets.login_refused(self._endpoint)
        self.succeeded = True
        return b""

    def _credentials(self) -> bytes:
        if self._endpoint.mechanism == "plain":
            return "\0".join(("", *(self._endpoint.login or ()))).encode()
        return b"anonymous" if self._endpoint.mechanism == "anonymous" else b""


def _frame(code: int, *fields: object) -> bytes:
    body = values.write_sections((code, list(fields)))
    return _FRAME.pack(_FRAME.size + len(body), 2, 1, 0) + body
