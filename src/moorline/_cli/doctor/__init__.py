"""Read-only checks of a broker, each finding with its cure."""

import asyncio
from collections.abc import Sequence

from moorline._cli.doctor import cluster, hosts
from moorline._cli.doctor.findings import Finding
from moorline._core.settings import Settings


async def examine(settings: Settings, management: Sequence[str]) -> list[Finding]:
    found = await hosts.examine(settings)
    if management:
        endpoint = await settings.endpoint(settings.url.hosts[0], "doctor")
        found += await asyncio.to_thread(
            cluster.examine, management, endpoint, len(settings.url.hosts)
        )
    else:
        text = "policies, alarms, queues and connections were not checked"
        found.append(Finding("warning", "management", text, "Give --management"))
    return found
