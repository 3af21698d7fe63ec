"""Configuration files, servers and clients of an oslo.messaging fleet on the test's broker."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import oslo_messaging
import pytest
from oslo_concurrency import lockutils

from tests.conftest import REFUSE_DEPRECATED
from tests.support import oslo_peer

QUORUM = {"rabbit_quorum_queue": True, "rabbit_transient_quorum_queue": True}


def transport_url(driver, url):
    parts = urlsplit(url)
    hosts = parts.netloc.rpartition("@")[2].split(",")
    scheme = "moorline" if driver == "plugin" else "rabbit"
    return f"{scheme}://{','.join(f'guest:guest@{host}' for host in hosts)}{parts.path}"


INSIST = {"transport_options": oslo_messaging.TransportOptions(at_least_once=True)}


@contextmanager
def running(server):
    server.start()
    try:
        yield server
    finally:
        server.stop()
        server.wait()


def serve(fleet, endpoint, topic="t", server="host", url=None, **options):
    endpoint.target = oslo_messaging.Target(version="2.0")
    target = oslo_messaging.Target(topic=topic, server=server)
    return running(
        oslo_messaging.get_rpc_server(fleet.transport("plugin", url, **options), target, [endpoint])
    )


class Held:
    def __init__(self):
        self.started, self.release = [], threading.Event()

    def hold(self, ctxt, who=None):
        self.started.append(who)
        self.release.wait(60)
        return who

    def echo(self, ctxt, value):
        return value


class Fleet(ExitStack):
    def __init__(self, url, processes):
        super().__init__()
        self.url, self.processes = url, processes
        self.options = QUORUM if REFUSE_DEPRECATED else {}
        self._numbers = itertools.count()
        self.threads = 64
        self._transports = []
        self.callback(self._clean_up)

    def _clean_up(self):
        with ThreadPoolExecutor(32) as pool:  # each stock one takes seconds
            list(pool.map(lambda transport: transport.cleanup(), self._transports))

    @property
    def sessions(self):
        """Those of this process's transports, all on our driver, in the order of their making."""
        return [each.session for t in self._transports for each in t._driver._senders.values()]

    def file(self, driver, url=None, notifier="messagingv2", **options):
        folder, number = self.processes.folder, next(self._numbers)
        options = (
            {"hostname": folder.parent.name, "processname": f"{folder.name}{number}"}
            | self.options
            | options
        )
        if options.get("use_queue_manager"):
            counter = f"/dev/shm/{options['hostname']}_{options['processname']}_qmanager"
            self.callback(lambda: os.path.exists(counter) and os.remove(counter))
        lines = [
            f"[DEFAULT]\ntransport_url = {transport_url(driver, url or self.url)}",
            "control_exchange = cloud",
            f"executor_thread_pool_size = {self.threads}",
            f"[oslo_messaging_notifications]\ndriver = {notifier}",
            "[oslo_messaging_rabbit]",
            *(f"{name} = {value}" for name, value in options.items()),
        ]
        (path := folder / f"{driver}{number}.conf").write_text("\n".join(lines))
        return path

    async def server(self, driver, topic, server="host", url=None, **env):
        file = self.file(driver, url)
        if driver == "native":
            return await self.processes.worker(
                "peer", "--oslo-config", file, "--server", server, TOPIC=topic
            )
        process = self.processes.start("-m", "tests.support.oslo_peer", file, topic, server, **env)
        await process.says("serving")
        return process

    def transport(self, driver, url=None, **options):
        transport = oslo_peer.rpc_transport(self.file(driver, url, **options))
        self._transports.append(transport)
        return transport

    def client(self, driver, topic, url=None, **options):
        target = oslo_messaging.Target(topic=topic, version="2.0")
        return oslo_messaging.get_rpc_client(self.transport(driver, url), target, **options)

    def notifications(self, driver, **options):
        transport = oslo_messaging.get_notification_transport(
            oslo_peer.load(self.file(driver, **options))
        )
        self._transports.append(transport)
        return transport


@pytest.fixture(name="fleet")
def fleet_fixture(url, processes, monkeypatch):
    # The queue manager looks up the leader of our process group, which may have exited.
    monkeypatch.setattr(os, "getpgrp", os.getpid)
    lockutils.set_defaults(str(processes.folder))
    with Fleet(url, processes) as fleet:
        yield fleet
