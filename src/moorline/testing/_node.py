"""One RabbitMQ process in a private folder."""

import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from moorline._errors import ConfigError, MoorlineError

LOOPBACK = "127.0.0.1"
BOOT_TIMEOUT = 120.0

# Debian's /usr/sbin/rabbitmq-server is a wrapper that switches user; this is the real script.
_DEBIAN_SERVER = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")

# The shell waits on a pipe from this process and kills its own process group when the pipe closes,
# so that not even SIGKILL of a test run leaves a server behind.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-'

# Whether each quorum queue's replica on this node reaches the log index that its leader had.
_CAUGHT_UP = """
Index = fun(Member) ->
    case ra:local_query(Member, fun(_) -> ok end, 1000) of {ok, {{I, _}, _}, _} -> I; _ -> -1 end
end,
Leaders = [amqqueue:get_pid(Q) || Q <- rabbit_amqqueue:list_by_type(rabbit_quorum_queue)],
Goals = [{Name, Index(Leader)} || {Name, _} = Leader <- Leaders],
timer:sleep(100),
Behind = [Name || {Name, Goal} <- Goals, is_pid(whereis(Name)), Index({Name, node()}) < Goal],
Behind == [].
""".replace("\n", " ")


class ClusterError(MoorlineError):
    """A throw-away broker did not start, or did not do as it was told."""


def find_server(path: str | os.PathLike[str] | None) -> Path:
    """The rabbitmq-server script: the one given, $MOORLINE_RABBITMQ_SERVER or the installed one."""
    wanted = path or os.environ.get("MOORLINE_RABBITMQ_SERVER")
    found = shutil.which(
        wanted or (_DEBIAN_SERVER if _DEBIAN_SERVER.exists() else "rabbitmq-server")
    )
    if found is None:
        raise ConfigError(
            f"{wanted or 'rabbitmq-server'} was not found. Install RabbitMQ (apt-get install "
            "rabbitmq-server, or brew install rabbitmq), or set MOORLINE_RABBITMQ_SERVER to its "
            "rabbitmq-server script"
        )
    return Path(found).absolute()


def reserve_port() -> socket.socket:
    """Hold a free port. A server can still listen on it, but no client socket is given it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((LOOPBACK, 0))
    return holder


class Process:
    """A process group that cannot outlive this process."""

    def __init__(self, command: Sequence[str | Path], env: Mapping[str, str], log: Path) -> None:
        with log.open("ab") as output:
            self._popen = subprocess.Popen(
                ["sh", "-c", _TETHER, "sh", *command],
                env=env,
                cwd=log.parent,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.group = self._popen.pid
        self._killed = False

    @property
    def running(self) -> bool:
        return self._popen.poll() is None

    def signal(self, number: int) -> None:
        if not self._killed:
            with suppress(ProcessLookupError):
                os.killpg(self.group, number)

    def terminate(self, timeout: float) -> None:
        self._popen.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(timeout)
        self.kill()

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self._killed = True
        self._popen.communicate()


class Node:
    """A node of a :class:`Cluster`. Methods block; in async code use ``asyncio.to_thread``."""

    def __init__(self, name: str, server: Path, folder: Path, env: Mapping[str, str]) -> None:
        self.name = name
        self.folder = folder
        self._server = server
        self._process: Process | None = None
        self._log_start = 0
        self._holders = [reserve_port() for _ in range(4)]
        self.port: int
        self.port, self.tls_port, self.management_port, distribution_port = (
            holder.getsockname()[1] for holder in self._holders
        )
        self._env = {
            **env,
            "RABBITMQ_NODENAME": name,
            "RABBITMQ_DIST_PORT": str(distribution_port),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder),
            "RABBITMQ_LOGS": "-",
        }

    @property
    def address(self) -> tuple[str, int]:
        return LOOPBACK, self.port

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.running

    @property
    def process_group(self) -> int | None:
        return self._process.group if self._process else None

    @property
    def log(self) -> Path:
        return self.folder / "node.log"

    def launch(self) -> None:
        """Begin to boot, unless running already."""
        if not self.running:
            self.kill()
            self._log_start = self.log.stat().st_size if self.log.exists() else 0
            self._process = Process([self._server], self._env, self.log)

    def wait_ready(self) -> None:
        """Wait for the end of the boot. An open port is too early: peers do not count it yet."""
        deadline = time.monotonic() + BOOT_TIMEOUT
        while b"Server startup complete" not in self.log.read_bytes()[self._log_start :]:
            if not self.running or time.monotonic() > deadline:
                tail = self.log.read_text(errors="replace")[-3000:]
                raise ClusterError(f"{self.name} did not start. Its log ends:\n{tail}")
            time.sleep(0.05)

    def start(self) -> None:
        """Boot with the data that it had, and wait until it takes connections."""
        self.launch()
        self.wait_ready()

    def wait_caught_up(self) -> None:
        """Wait until its replicas are current. Until then, losing another node stalls queues."""
        deadline = time.monotonic() + BOOT_TIMEOUT
        while self.ctl("eval", _CAUGHT_UP).strip() != "true":
            if time.monotonic() > deadline:
                raise ClusterError(f"the replicas on {self.name} did not catch up")

    def kill(self) -> None:
        """SIGKILL: a crash. Peers and clients see their sockets close."""
        if self._process is not None:
            self._process.kill()
            self._process = None

    def stop(self) -> None:
        """SIGTERM: an orderly shutdown, as for an upgrade."""
        if self._process is not None:
            self._process.terminate(BOOT_TIMEOUT)
            self._process = None

    def restart(self) -> None:
        self.stop()
        self.start()

    def freeze(self) -> None:
        """SIGSTOP: a hung host. Sockets stay open and nothing answers."""
        if self._process is not None:
            self._process.signal(signal.SIGSTOP)

    def thaw(self) -> None:
        if self._process is not None:
            self._process.signal(signal.SIGCONT)

    def raise_alarm(self) -> None:
        """A memory alarm, which blocks publishers on every node."""
        self.ctl("set_vm_memory_high_watermark", "0.000001")

    def clear_alarm(self) -> None:
        self.ctl("set_vm_memory_high_watermark", "0.6")

    def wipe(self) -> None:
        """Kill the node and delete all that it stored."""
        self.kill()
        shutil.rmtree(self.folder / "data", ignore_errors=True)

    def ctl(self, *arguments: str, tool: str = "rabbitmqctl") -> str:
        """Run rabbitmqctl, or another such tool, on this node and return what it printed."""
        done = subprocess.run(
            [self._server.with_name(tool), "--node", self.name, "--quiet", *arguments],
            env=self._env,
            capture_output=True,
            text=True,
            timeout=BOOT_TIMEOUT,
        )
        if done.returncode:
            raise ClusterError(f"{tool} {arguments[0]} failed: {done.stderr}{done.stdout}")
        return done.stdout

    def close(self) -> None:
        self.kill()
        for holder in self._holders:
            holder.close()
