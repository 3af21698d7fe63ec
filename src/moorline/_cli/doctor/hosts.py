"""Whether each host of a URL can be reached, trusted and logged in to."""

import asyncio
import ipaddress
import ssl
import time
from contextlib import suppress

from moorline._cli.doctor.findings import Finding
from moorline._core.settings import Endpoint, Settings
from moorline._core.url import Host
from moorline._transport import dialler
from moorline._transport.interface import Fault, Refused

_EXPIRING = 30  # days
_UNREACHABLE = "Check that the node runs, that this is its AMQP port, and the firewalls between"


async def examine(settings: Settings) -> list[Finding]:
    visits = await asyncio.gather(*(_visit(settings, host) for host in settings.url.hosts))
    found = [finding for _, findings in visits for finding in findings]
    if len(names := sorted({cluster for cluster, _ in visits if cluster})) > 1:
        text = f"the hosts are in different clusters, which share no queues: {', '.join(names)}"
        found.append(Finding("problem", "hosts", text, "List the nodes of one cluster only"))
    remote = [host.name for host in settings.url.hosts if not _is_local(host.name)]
    if remote and settings.tls is None and settings.url.scheme != "memory":
        text = "the password and all messages cross the network as plain text"
        found.append(Finding("warning", "tls", text, "Use TLS, as with amqps://"))
    return found


async def _visit(settings: Settings, host: Host) -> tuple[str | None, list[Finding]]:
    address, timeout = settings.address(host), settings.tuning.connect_timeout
    endpoint, started = await settings.endpoint(host, "doctor"), time.monotonic()
    try:
        async with asyncio.timeout(timeout):
            connection = await dialler(settings.url.scheme)(endpoint)
    except TimeoutError:
        text = f"{address}: no answer within {timeout:g} s, as from a node that has hung"
        return None, [Finding("problem", "hosts", text, _UNREACHABLE)]
    except Refused as refusal:
        text = f"{address}: {refusal.reason}"
        return None, [Finding("problem", "login", text, refusal.cure or "Check the URL")]
    except Fault as fault:
        return None, [Finding("problem", "hosts", f"{address}: {fault}", _UNREACHABLE)]
    took = round((time.monotonic() - started) * 1000)
    found = [Finding("ok", "hosts", f"{address}: logged in to {connection.cluster} in {took} ms")]
    with suppress(OSError):  # which a timeout is too
        async with asyncio.timeout(timeout):
            await connection.close()
            found += [await _certificate(address, endpoint)] if endpoint.tls else []
    return connection.cluster, found


async def _certificate(address: str, endpoint: Endpoint) -> Finding:
    transport, _ = await asyncio.get_running_loop().create_connection(
        asyncio.Protocol, endpoint.host, endpoint.port, ssl=endpoint.tls
    )
    expires = ssl.cert_time_to_seconds(transport.get_extra_info("peercert")["notAfter"])
    transport.abort()
    days = int((expires - time.time()) / 86400)
    text = f"{address}: its certificate is trusted, and expires in {days} days"
    if days < _EXPIRING:
        return Finding("warning", "tls", text, "Renew it")
    return Finding("ok", "tls", text)


def _is_local(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
