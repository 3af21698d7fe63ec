"""A real, throw-away RabbitMQ cluster that shares nothing with the machine's own broker."""

import base64
import http.client
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from moorline._errors import ConfigError
from moorline.testing._node import LOOPBACK, ClusterError, Node, Process, find_server, reserve_port

#: Settings that make RabbitMQ 4.0 to 4.2 refuse what 4.3 refuses by default.
REFUSALS_OF_4_3 = {
    f"deprecated_features.permit.{feature}": "false"
    for feature in ("transient_nonexcl_queues", "global_qos", "amqp_address_v1")
}

_ERLANG_FLAGS = (
    "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} "
    # Several nodes share a few cores, so idle schedulers must sleep instead of spinning.
    "+sbwt none +sbwtdcpu none +sbwtdio none"
)

# Has some nodes stop reading from the others, and refuse new connections from them, or undoes that.
_LISTEN = """
Listen = fun(Peers) ->
    Ports = [Port || {Node, Port} <- erlang:system_info(dist_ctrl), lists:member(Node, Peers)],
    [inet:setopts(Port, [{active, %(listening)s}]) || Port <- Ports],
    [erlang:set_cookie(Peer, case %(listening)s of true -> erlang:get_cookie(); _ -> node() end)
     || Peer <- Peers]
end,
[rpc:call(Node, erlang, spawn, [fun() -> timer:sleep(100), Listen(Peers) end])
 || {Node, Peers} <- [%(sides)s]],
timer:sleep(100).
""".replace("\n", " ")


class Cluster:
    """Nodes on loopback with their own ports, epmd, cookie and data, all gone after ``close()``.

    ``config`` adds lines to each node's rabbitmq.conf; as a function it is given the node, for
    settings that differ between nodes. ``erlang_flags`` go to the Erlang VM.
    """

    def __init__(
        self,
        nodes: int = 3,
        *,
        server: str | os.PathLike[str] | None = None,
        config: Mapping[str, object] | Callable[[Node], Mapping[str, object]] | None = None,
        plugins: Iterable[str] = (),
        erlang_flags: str = "",
    ) -> None:
        if nodes < 1:
            raise ConfigError("a cluster needs at least one node")
        self.nodes: list[Node] = []
        self._size = nodes
        self._server = find_server(server)
        self._config = config or {}
        self._plugins = ["rabbitmq_management", *plugins]
        self._erlang_flags = erlang_flags
        self._cleanup = ExitStack()
        self._cut_off: Node | None = None
        self._folder, self._env = Path(), dict[str, str]()

    def __enter__(self) -> Self:
        try:
            self._create()
            self.nodes[0].start()  # the others join it
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    @property
    def url(self) -> str:
        return self.url_for()

    def url_for(self, *addresses: tuple[str, int], vhost: str = "/") -> str:
        """A URL for some nodes' or proxies' ``address``, by default for every node."""
        hosts = ",".join(f"{h}:{p}" for h, p in addresses or [node.address for node in self.nodes])
        return f"amqp://guest:guest@{hosts}/{'' if vhost == '/' else quote(vhost, safe='')}"

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, self.api("GET", "overview")["rabbitmq_version"].split(".")[:2]))

    def start(self) -> None:
        """Start every node that is down, together: after an outage they wait for each other."""
        for node in self.nodes:
            node.thaw()
            node.launch()
        for node in self.nodes:
            node.wait_ready()
        self.heal()

    def partition(self, node: Node) -> None:
        """Black-hole the traffic between a node and the rest. Its clients still reach it.

        Heal RabbitMQ 3 within 45 s, after which its two sides would go their own ways.
        """
        self.heal()
        self._cut_off = node
        self._listen(node, self.nodes, False)

    def heal(self) -> None:
        if (node := self._cut_off) is not None:
            for side in ([node], [each for each in self.nodes if each is not node]):
                self._listen(node, side, True)
            self._cut_off = None

    def kill(self) -> None:
        for node in self.nodes:
            node.kill()

    def wipe(self) -> None:
        """Kill every node, delete its data, and start the cluster afresh on the same ports."""
        for node in self.nodes:
            node.wipe()
        self.nodes[0].start()
        self.start()

    def add_node(self) -> Node:
        """One more, which joins through the last of the original nodes when it is started."""
        name = f"node{len(self.nodes) + 1}"
        node = Node(f"{name}@localhost", self._server, self._folder / name, self._env)
        self._cleanup.callback(node.close)
        self.nodes.append(node)
        node.folder.mkdir()
        lines = (f"{key} = {value}\n" for key, value in self._settings(node).items())
        (node.folder / "rabbitmq.conf").write_text("".join(lines))
        return node

    def add_vhost(self, **settings: object) -> str:
        """Create a virtual host with a new name, and return the name."""
        name = f"test-{secrets.token_hex(4)}"
        self.api("PUT", f"vhosts/{name}", settings)
        everything = dict.fromkeys(("configure", "write", "read"), ".*")
        self.api("PUT", f"permissions/{name}/guest", everything)
        return name

    def api(self, method: str, path: str, body: object = None) -> Any:
        """Call the management API on the first running node."""
        node = next((node for node in self.nodes if node.running), self.nodes[0])
        headers = {
            "Authorization": "Basic " + base64.b64encode(b"guest:guest").decode(),
            "Content-Type": "application/json",
        }
        with closing(http.client.HTTPConnection(LOOPBACK, node.management_port, timeout=60)) as api:
            api.request(method, f"/api/{path}", None if body is None else json.dumps(body), headers)
            response = api.getresponse()
            text = response.read().decode()
        if response.status >= 400:
            raise ClusterError(f"{method} /api/{path}: {response.status} {text}")
        return json.loads(text) if text else None

    def _listen(self, alone: Node, nodes: list[Node], listening: bool) -> None:
        def side(node: Node) -> str:
            peers = (each for each in self.nodes if (each is alone) != (node is alone))
            return f"{{{node.name!r}, {[each.name for each in peers]!r}}}"

        values = {"listening": str(listening).lower(), "sides": ", ".join(map(side, nodes))}
        nodes[0].ctl("eval", _LISTEN % values)

    def _create(self) -> None:
        folder = Path(tempfile.mkdtemp(prefix="moorline-cluster-"))
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        epmd_port = str(self._cleanup.enter_context(reserve_port()).getsockname()[1])
        (folder / "plugins").write_text(f"[{','.join(self._plugins)}].\n")
        (folder / "env.conf").touch()
        (folder / ".erlang.cookie").touch(mode=0o600)
        (folder / ".erlang.cookie").write_text(secrets.token_hex(16))
        env = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("RABBITMQ_", "ERL_"))},
            "PATH": f"{self._server.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "HOME": str(folder),
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": epmd_port,
            "RABBITMQ_CONF_ENV_FILE": str(folder / "env.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{_ERLANG_FLAGS} {self._erlang_flags}",
            "RABBITMQ_CTL_ERL_ARGS": _ERLANG_FLAGS,
        }
        if shutil.which("epmd", path=env["PATH"]) is None:
            raise ConfigError("Erlang's epmd is neither beside rabbitmq-server nor on PATH")
        self._cleanup.callback(Process(["epmd"], env, folder / "epmd.log").kill)
        self.nodes, self._folder, self._env = [], folder, env
        for _ in range(self._size):
            self.add_node()

    def _settings(self, node: Node) -> dict[str, object]:
        # A 4.x node waits 100 s for a listed peer that is down, so list one other and itself.
        seed = self.nodes[0 if len(self.nodes) <= self._size else self._size - 1]
        peers = dict.fromkeys((seed.name, node.name))
        return {
            "cluster_name": node.folder.parent.name,
            "listeners.tcp.1": f"{LOOPBACK}:{node.port}",
            "management.tcp.ip": LOOPBACK,
            "management.tcp.port": node.management_port,
            "cluster_formation.peer_discovery_backend": "classic_config",
            **{f"cluster_formation.classic_config.nodes.{i}": n for i, n in enumerate(peers, 1)},
            **(self._config(node) if callable(self._config) else self._config),
        }
