"""The processes of the Neutron drill: ``python -m benchmarks.openstack.neutron_roles ROLE``.

They are Neutron's own, but for the two things that need root: dnsmasq and the metadata proxy.
"""

import neutron.cmd.server  # isort: skip. It chooses oslo.service's backend, so it comes first.

import os
import sys
import threading
import time
from socketserver import ThreadingMixIn
from typing import ClassVar
from wsgiref.simple_server import WSGIServer, make_server

import oslo_messaging
import sqlalchemy as sa
from neutron.agent import dhcp_agent
from neutron.agent.dhcp.agent import DhcpAgent
from neutron.agent.linux.dhcp import DhcpBase
from neutron.common import config
from oslo_config import cfg
from oslo_db.exception import DBDeadlock

from tests.support.processes import note


class RecordingDhcp(DhcpBase):
    """Notes what dnsmasq would have been told."""

    active = True
    noted: ClassVar = set()

    def __init__(self, conf, network, *_):
        self.network = network

    def enable(self):
        self._note("networks", self.network.id)
        self.reload_allocations()

    def disable(self, **_):
        self._note("deletions", self.network.id)

    def reload_allocations(self):
        for port in list(self.network.ports):
            self._note("ports", port.id)

    def _note(self, kind, id):
        if (kind, id) not in self.noted:
            self.noted.add((kind, id))
            note(kind, id, time.monotonic())

    def clean_devices(self):
        pass

    @classmethod
    def check_version(cls):
        return None

    @classmethod
    def existing_dhcp_networks(cls, conf):
        return []


class Notified:
    def info(self, ctxt, publisher_id, event_type, payload, metadata):
        if event_type == "port.create.end":
            note("notifications", payload["port"]["id"], time.monotonic())


def tables():
    from neutron.db.migration.models import head

    config.register_common_config_options()
    engine = sa.create_engine(os.environ["DATABASE"])
    with engine.connect() as db:
        db.exec_driver_sql("PRAGMA journal_mode = WAL")
    head.get_metadata().create_all(engine)


def api():
    from neutron.wsgi.api import application

    class Server(ThreadingMixIn, WSGIServer):
        pass

    server = make_server("127.0.0.1", 0, application, Server)
    note("api", server.server_port)
    server.serve_forever()


def dhcp():
    DhcpAgent.update_isolated_metadata_proxy = lambda *_: None
    DhcpAgent.disable_isolated_metadata_proxy = lambda *_: None
    dhcp_agent.main()


def listener():
    config.register_common_config_options()
    cfg.CONF(sys.argv[1:])
    config.setup_logging()
    transport = oslo_messaging.get_notification_transport(cfg.CONF)
    targets = [oslo_messaging.Target(topic="notifications")]
    oslo_messaging.get_notification_listener(transport, targets, [Notified()]).start()
    threading.Event().wait()


@sa.event.listens_for(sa.Engine, "handle_error")
def retry_if_locked(context):
    """Neutron tries a transaction again after a deadlock, which is what this is to SQLite."""
    if "database is locked" in str(context.original_exception):
        raise DBDeadlock(context.original_exception)


if __name__ == "__main__":
    roles = {each.__name__: each for each in (tables, api, dhcp, listener)}
    (roles | {"rpc": neutron.cmd.server.main_rpc})[sys.argv.pop(1)]()
