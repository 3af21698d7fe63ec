"""Reading RabbitMQ's management API. It blocks, and raises ``Fault``."""

import base64
import http.client
import re
import urllib.request
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from moorline._broker.policies import Policy, QueueInfo, as_planned
from moorline._core.settings import Endpoint
from moorline._transport.interface import Binding, Exchange, Fault, Forbidden, Queue
from moorline._transport.rabbitmq import version_of

T = TypeVar("T")
Row = dict[str, Any]

_TIMEOUT = 10.0
_NAMES_IN_A_QUERY = 10  # which keeps it within the server's limit on a request's first line


@dataclass(frozen=True, slots=True)
class Inventory:
    """What one virtual host has. Its policies are empty if the login may not list them."""

    vhost: str
    version: tuple[int, ...]
    nodes: list[str]
    queues: list[QueueInfo]
    exchanges: list[Exchange]
    bindings: list[Binding]
    policies: list[Policy]
    operator_policies: list[Policy]

    def planned(self, queue: Queue) -> QueueInfo:
        bare = QueueInfo(queue.name, dict(queue.arguments))
        return as_planned(bare, self.policies, self.operator_policies)


class _Page(msgspec.Struct):
    items: list[QueueInfo]


class Api:
    """It asks the first node that answers, with the endpoint's login."""

    def __init__(self, urls: Sequence[str], endpoint: Endpoint) -> None:
        self._urls = urls
        self._endpoint = endpoint
        self.vhost = endpoint.vhost

    def get(self, kind: type[T], *path: str, **query: object) -> T:
        secret = ":".join(self._endpoint.login or ()).encode(errors="surrogateescape")
        login = base64.b64encode(secret).decode()
        tail = (
            "/".join(quote(each, safe="") for each in path) + "?" * bool(query) + urlencode(query)
        )
        failures, refused = [], False
        for url in self._urls:
            request = urllib.request.Request(f"{url.rstrip('/').removesuffix('/api')}/api/{tail}")
            request.add_unredirected_header("Authorization", f"Basic {login}")
            try:
                with urllib.request.urlopen(
                    request, timeout=_TIMEOUT, context=self._endpoint.tls
                ) as response:
                    return msgspec.json.decode(response.read(), type=kind)
            except (OSError, ValueError, http.client.HTTPException, msgspec.DecodeError) as error:
                failures.append(f"{url}, for {path[0]}: {error}")
                refused = refused or getattr(error, "code", None) in (401, 403)
        raise (Forbidden if refused else Fault)("; ".join(failures))

    def queues(self, names: Collection[str]) -> list[QueueInfo]:
        """Those that exist, without listing all the others."""
        found, ordered = [], sorted(names)
        for start in range(0, len(ordered), _NAMES_IN_A_QUERY):
            chosen = "|".join(map(re.escape, ordered[start : start + _NAMES_IN_A_QUERY]))
            query = {"page": 1, "use_regex": "true", "name": f"^({chosen})$"}
            found += self.get(_Page, "queues", self._endpoint.vhost, **query).items
        return [each for each in found if each.name in names]

    def bindings_from(self, exchange: str) -> list[Binding]:
        rows = self.get(list[Row], "exchanges", self.vhost, exchange, "bindings", "source")
        return list(map(_binding, rows))

    def inventory(self) -> Inventory:
        vhost = self._endpoint.vhost
        lists = self._policies("policies"), self._policies("operator-policies")
        policies = lists[0] or [], lists[1] or []
        # What a queue says of its policy can be 10 s old, so it is worked out where it can be.
        knows = None not in lists and all(each.is_readable for each in chain(*policies))
        return Inventory(
            vhost,
            version_of(self.get(Row, "overview").get("rabbitmq_version")),
            [each["name"] for each in self.get(list[Row], "nodes")],
            [
                as_planned(each, *policies) if knows and each.is_ours else each
                for each in self.get(list[QueueInfo], "queues", vhost)
            ],
            list(map(_exchange, self.get(list[Row], "exchanges", vhost))),
            [_binding(each) for each in self.get(list[Row], "bindings", vhost) if each["source"]],
            *policies,
        )

    def _policies(self, kind: str) -> list[Policy] | None:
        with suppress(Fault):
            return self.get(list[Policy], kind, self._endpoint.vhost)
        return None


def _exchange(row: Row) -> Exchange:
    alternate = dict(row["arguments"]).get("alternate-exchange")
    return Exchange(
        row["name"], row["type"], row["durable"], row["auto_delete"], alternate=alternate
    )


def _binding(row: Row) -> Binding:
    to_exchange = row["destination_type"] == "exchange"
    route = row["source"], row["destination"], row["routing_key"]
    return Binding(*route, dict(row["arguments"]), to_exchange)
