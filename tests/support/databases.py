"""Throw-away PostgreSQL and MariaDB servers on loopback, each started at its first use."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import sqlalchemy as sa

from moorline.testing._node import Process, reserve_port

KINDS = ["sqlite", "postgresql", "mariadb"]

# Neither runs as root.
_AS_USER = [] if os.geteuid() else ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


class Server:
    def __init__(self, folder):
        self.folder, self.data = folder, folder / "data"
        self._holder = reserve_port()
        self.port = self._holder.getsockname()[1]
        subprocess.run([*_AS_USER, *self.initialise()], check=True, capture_output=True, cwd=folder)
        self.start()

    def start(self):
        log = self.folder / "server.log"
        self._process = Process([*_AS_USER, *self.serve()], os.environ, log)
        deadline = time.monotonic() + 60
        while True:
            try:
                return self.execute("SELECT 1")
            except sa.exc.OperationalError:
                assert self._process.running, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)

    def stop(self):
        self._process.signal(self.stop_signal)
        self._process.terminate(60)

    def close(self):
        self.stop()
        self._holder.close()

    def execute(self, statement):
        engine = sa.create_engine(self.url(self.own_database), poolclass=sa.NullPool)
        with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
            connection.exec_driver_sql(statement)


class PostgreSQL(Server):
    own_database, stop_signal = "postgres", signal.SIGINT

    def url(self, database):
        return f"postgresql+psycopg://app:hunter2@127.0.0.1:{self.port}/{database}"

    def initialise(self):
        self.bin = max(Path("/usr/lib/postgresql").glob("*/bin"))
        return [
            self.bin / "initdb",
            "-D",
            self.data,
            "-U",
            "app",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "-N",
        ]

    def serve(self):
        where = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return [self.bin / "postgres", "-D", self.data, *where, "-N", "200"]


class MariaDB(Server):
    own_database, stop_signal = "mysql", signal.SIGTERM

    def url(self, database):
        return f"mariadb+pymysql://root@127.0.0.1:{self.port}/{database}"

    def _files(self):
        """As it starts, a server deletes all temporary tables in its tmpdir, whoever made them."""
        return ["--no-defaults", f"--datadir={self.data}", f"--tmpdir={self.folder}"]

    def initialise(self):
        options = ["--auth-root-authentication-method=normal", "--skip-test-db"]
        return ["mariadb-install-db", *self._files(), *options]

    def serve(self):
        where = [
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            f"--socket={self.folder}/socket",
        ]
        return ["/usr/sbin/mariadbd", *self._files(), *where]


class Servers(ExitStack):
    def __init__(self):
        super().__init__()
        self._servers, self._numbers = {}, itertools.count()

    def server(self, kind):
        if kind not in self._servers:
            folder = self._folder()
            if _AS_USER:
                os.chown(folder, 65534, 65534)
            self._servers[kind] = {"postgresql": PostgreSQL, "mariadb": MariaDB}[kind](folder)
            self.callback(self._servers[kind].close)
        return self._servers[kind]

    def new_database(self, kind):
        if kind == "sqlite":
            return f"sqlite:///{self._folder()}/app.db"
        name = f"app{next(self._numbers)}"
        self.server(kind).execute(f"CREATE DATABASE {name}")
        return self.server(kind).url(name)

    def _folder(self):
        folder = Path(tempfile.mkdtemp(prefix="moorline-database-"))
        self.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder
