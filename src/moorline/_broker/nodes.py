"""The nodes that a URL's hosts stand for, in the order in which to try them.

A name is replaced in the list by one entry for each of its addresses, so a name for a whole cluster
behaves as the list of its nodes. Those entries also serve while the resolver is away.
"""

import asyncio
import ipaddress
import random
import socket
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from moorline._core.settings import Settings
from moorline._core.url import Host
from moorline._core.waiting import loop_timeout
from moorline._threads.detached import Detached

_REFRESH = 0.5  # how long to wait for the resolver, with its last answer at hand


class Nodes:
    """``hosts`` is shared with the bus's other connector, so each learns from the other."""

    def __init__(self, settings: Settings, hosts: list[Host]) -> None:
        self._settings = settings
        self._hosts = hosts
        self._lookups: defaultdict[str, Detached] = defaultdict(Detached)

    def address(self, node: Host) -> str:
        """As in the URL, with the IP address if that is needed to tell the name's nodes apart."""
        address = self._settings.address(node)
        if node.ip is not None:
            others = (each.ip for each in self._of(node) if each.ip not in (None, node.ip))
            if any((":" in str(ip)) == (":" in node.ip) for ip in others):  # not just dual-stack
                return f"{address} ({node.ip})"
        return address

    def demote(self, node: Host) -> None:
        if node in self._hosts:
            self._hosts.remove(node)
            self._hosts.append(node)

    async def round(self, on_failure: Callable[[Host, str], None]) -> AsyncGenerator[Host]:
        """Each node once. A name is resolved anew when its turn comes."""
        tried: set[Host] = set()
        resolved: set[Host] = set()
        while node := next((each for each in self._hosts if each not in tried), None):
            host = replace(node, ip=None)
            if host in resolved or not self._is_name(host):
                tried.add(node)
                yield node
                continue
            resolved.add(host)
            tried.add(host)
            if (why := await self._resolve(host)) and host in self._hosts:
                on_failure(host, why)

    def _of(self, host: Host) -> list[Host]:
        return [each for each in self._hosts if replace(each, ip=host.ip) == host]

    def _is_name(self, host: Host) -> bool:
        try:
            ipaddress.ip_address(host.name)
        except ValueError:
            return self._settings.url.scheme != "memory"
        return False

    async def _resolve(self, host: Host) -> str | None:
        """Why it failed, if it did."""
        loop, timeout = asyncio.get_running_loop(), self._settings.tuning.connect_timeout

        def look_up() -> None:
            try:
                found = socket.getaddrinfo(host.name, None, type=socket.SOCK_STREAM)
            except socket.gaierror as error:
                if error.errno == socket.EAI_NONAME:  # its addresses may be somebody else's by now
                    loop.call_soon_threadsafe(self._update, host, [])
                raise
            ips = [_ip(*each[4]) for each in found]
            loop.call_soon_threadsafe(self._update, host, ips)  # also if it comes late

        try:
            async with loop_timeout(timeout if host in self._hosts else min(timeout, _REFRESH)):
                await self._lookups[host.name].call(look_up)
        except TimeoutError:
            return f"the resolver gave no answer for its name within {timeout:g} s"
        except (OSError, UnicodeError, RuntimeError) as error:  # the last: no more threads
            return f"cannot resolve its name: {error}"
        return None

    def _update(self, host: Host, ips: list[str]) -> None:
        """Known addresses keep their places, and new ones come before them in a random order."""
        known = self._of(host)
        wanted = [replace(host, ip=ip) for ip in dict.fromkeys(ips)] or [host]
        new = [each for each in wanted if each not in known]
        random.shuffle(new)
        if ips:  # the resolver knows which of IPv4 and IPv6 is likelier to work
            new.sort(key=lambda each: (":" in str(each.ip)) != (":" in ips[0]))
        at = self._hosts.index(known[0])
        self._hosts[at:] = new + [e for e in self._hosts[at:] if e in wanted or e not in known]


def _ip(address: object, port: object, flow: object = 0, scope: object = 0) -> str:
    return f"{address}%{scope}" if scope else str(address)
