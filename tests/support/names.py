"""A resolver that the test controls, and nodes that share a port on several loopback addresses."""

import asyncio
import socket
import ssl
import threading
from contextlib import AsyncExitStack, suppress

NAME = "broker.test"


class Resolver:
    """Answers for ``NAME``, and passes numeric addresses on."""

    def __init__(self, monkeypatch):
        self.addresses = []
        self.answering = threading.Event()
        self.answering.set()
        self._real = socket.getaddrinfo
        monkeypatch.setattr(socket, "getaddrinfo", self._resolve)

    def _resolve(self, host, port, family=0, type=0, proto=0, flags=0):
        if host == NAME:
            self.answering.wait(60)
            if not self.addresses:
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        flags |= socket.AI_NUMERICHOST
        ips = self.addresses if host == NAME else [host]
        return [each for ip in ips for each in self._real(ip, port, family, type, proto, flags)]


class Door:
    """One address, which relays to the broker unless it is ``mute``."""

    def __init__(self, target):
        self.mute = False
        self.accepted = 0
        self._target = target
        self._writers = []

    def cut(self):
        while self._writers:
            self._writers.pop().transport.abort()

    async def serve(self, reader, writer):
        self.accepted += 1
        self._writers.append(writer)
        far_reader, far_writer = await asyncio.open_connection(*self._target)
        self._writers.append(far_writer)
        await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))

    async def _pump(self, reader, writer):
        with suppress(ConnectionError, ssl.SSLError):
            while data := await reader.read(65536):
                if not self.mute:
                    writer.write(data)
        writer.transport.abort()


class Doors(AsyncExitStack):
    """By IP address, all on one ``port``. With ``tls``, they end TLS themselves."""

    def __init__(self, target):
        super().__init__()
        self.port = 0
        self._target = target

    async def open(self, ip, tls=None):
        door = Door(self._target)
        server = await asyncio.start_server(door.serve, ip, self.port, ssl=tls)
        self.port = server.sockets[0].getsockname()[1]
        self.callback(server.close)
        self.callback(door.cut)
        return door


def server_context(pem, clients_ca=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    if clients_ca is not None:
        context.load_verify_locations(clients_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
