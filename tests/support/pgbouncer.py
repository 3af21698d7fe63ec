"""PgBouncer in transaction mode, in front of the throw-away PostgreSQL."""

import os
import time

import pytest
import sqlalchemy as sa

from moorline.testing._node import Process, reserve_port

_CONFIG = """
[databases]
* = host=127.0.0.1 port={server} user=app

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
so_reuseport = 1
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
"""


@pytest.fixture(name="pooled_url")
def pooled_url_fixture(db_url, tmp_path):
    """``db_url`` by way of the pooler, which has so few sessions that all clients share them."""
    direct, log = sa.make_url(db_url), tmp_path / "pgbouncer.log"
    with reserve_port() as holder:
        url = direct.set(port=holder.getsockname()[1])
        (config := tmp_path / "pgbouncer.ini").write_text(
            _CONFIG.format(server=direct.port, port=url.port)
        )
        user = [] if os.geteuid() else ["--user", "nobody"]  # it does not run as root
        process = Process(["/usr/sbin/pgbouncer", *user, config], os.environ, log)
        try:
            deadline = time.monotonic() + 60
            while "process up" not in log.read_text():
                assert process.running, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.02)
            yield url.render_as_string(hide_password=False)
        finally:
            process.terminate(60)
