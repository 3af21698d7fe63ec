"""What the network transports have in common: dialling, reading, noticing silence, ``fork()``."""

import asyncio
import os
import socket
import ssl
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from moorline._core import fork
from moorline._core.settings import Endpoint, Login
from moorline._transport.interface import Fault, Refused, Silence

# RabbitMQ looks twice per timeout for a quiet connection, so a healthy one can be silent for one
# whole timeout. Silence is counted in checks that ran, not in time that passed: a pause of this
# process is then not mistaken for the broker's.
_CHECKS_PER_TIMEOUT = 4
_SILENT_CHECKS = 6

_SURE_LOGIN = 3500  # bytes that fit, with the rest, in the 4096 of a handshake's frame

_READ_SIZE = 256 * 1024
_buffers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, memoryview]
_buffers = weakref.WeakKeyDictionary()


class Reader(asyncio.BufferedProtocol, ABC):
    """Reads into one buffer for each loop. asyncio would map and unmap a new one for each read."""

    def __init__(self) -> None:
        self._loop = loop = asyncio.get_running_loop()
        if loop not in _buffers:
            _buffers[loop] = memoryview(bytearray(_READ_SIZE))
        self._buffer = _buffers[loop]

    @abstractmethod
    def data_received(self, data: memoryview) -> None:
        """The next read, of any connection, overwrites it."""

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(self._buffer[:nbytes])


async def connect(protocol: Reader, endpoint: Endpoint) -> None:
    try:
        await asyncio.get_running_loop().create_connection(
            lambda: protocol,
            endpoint.ip or endpoint.host,
            endpoint.port,
            ssl=endpoint.tls,
            server_hostname=endpoint.host if endpoint.tls else None,  # verified, and sent as SNI
        )
    except (OSError, UnicodeError) as error:
        raise translate_opening(error) from None


def translate(error: BaseException) -> Fault:
    if isinstance(error, Fault):
        return error
    return Fault(str(error) or type(error).__name__ if isinstance(error, OSError) else repr(error))


def translate_opening(error: BaseException) -> Fault:
    """As ``translate``, for a connection that never opened: the cure is in its settings."""
    match error:
        case ssl.SSLCertVerificationError():
            return Refused(
                f"its certificate was refused: {error.verify_message.rstrip('.')}",
                "Give the authority that signed it as ca_file, and dial a name that it lists",
            )
        case ssl.SSLError() if not isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError):
            return Refused(
                f"TLS failed: {error.reason}",
                "Check that this is the broker's TLS port, and whether it wants a client "
                "certificate (cert_file and key_file) that it trusts",
            )
    return translate(error)


def login_refused(endpoint: Endpoint) -> Refused:
    nameless = "the client certificate" if endpoint.mechanism == "external" else "anonymous users"
    who = f"user {endpoint.login[0]!r}" if endpoint.login else nameless
    return Refused(f"login was refused for {who}", "Check the credentials")


def login_too_long(login: Login | None) -> Refused | None:
    """For a broker that hung up on reading the login, as RabbitMQ does at too large a frame."""
    if (size := len("".join(login or ()).encode())) <= _SURE_LOGIN:
        return None
    return Refused(
        f"it hung up on a login of {size} bytes",
        "Check the credentials. For a token of that size, raise RabbitMQ's initial_frame_max",
    )


class Watchdog:
    """Calls ``abort`` unless ``silent_checks`` is reset, as it is to be by any bytes that come."""

    def __init__(
        self,
        heartbeat: int,
        abort: Callable[[Fault], None],
        on_check: Callable[[], None] = lambda: None,
    ) -> None:
        self.silent_checks = 0
        self.leniency = 1.0  # a silence may be so many times as long as usual
        self._on_check = on_check
        self._interval = heartbeat / _CHECKS_PER_TIMEOUT
        self._abort = abort
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._on_check()
        if self.silent_checks >= _SILENT_CHECKS * self.leniency:
            self._abort(Silence(f"no heartbeat for {self._interval * self.silent_checks:g} s"))
        else:
            self.silent_checks += 1
            self._timer = asyncio.get_running_loop().call_later(self._interval, self.start)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()


# The descriptors that a forked child must let go of, and what each of them is open on.
_owned: weakref.WeakKeyDictionary[Reader, tuple[int, os.stat_result]]
_owned = weakref.WeakKeyDictionary()


def own(protocol: Reader, transport: asyncio.BaseTransport) -> None:
    if (opened := transport.get_extra_info("socket")) and (descriptor := opened.fileno()) >= 0:
        _owned[protocol] = descriptor, os.fstat(descriptor)


def release(protocol: Reader) -> None:
    _owned.pop(protocol, None)


def abort(protocol: Reader, transport: asyncio.Transport) -> None:
    """End the connection, which closing does not while a forked child has the descriptor too."""
    fork.check()
    if _owned.pop(protocol, None) and (opened := transport.get_extra_info("socket")):
        with suppress(OSError), opened.dup() as copy:  # uvloop lends only a part of a socket
            copy.shutdown(socket.SHUT_RDWR)
    transport.abort()


def _disown() -> None:
    """Point a forked child's copies of our descriptors at a socket that leads nowhere.

    The child can then neither write to its parent's connections nor keep them open, and whatever
    its clean-up does to those descriptors, the parent's entries in a shared epoll set stay.
    """
    if _owned:
        with socket.socket() as nowhere:
            for descriptor, opened in list(_owned.values()):
                with suppress(OSError):  # the child may have closed it, and used its number again
                    if os.path.samestat(opened, os.fstat(descriptor)):
                        os.dup2(nowhere.fileno(), descriptor, inheritable=False)
        _owned.clear()


fork.in_child(_disown)
