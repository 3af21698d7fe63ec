"""What the status server says of several worker processes, from the report of each."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from moorline.telemetry._report import exposition

_TIMEOUT = 3.0  # more than a process waits for its figures
_SILENT = object()


class Member(Protocol):
    number: int
    restarts: int
    state: str

    @property
    def pid(self) -> int | None: ...

    async def ask(self, question: str) -> Any:
        """What its ``ProcessReport`` answers, or None if it has none now."""


class GroupReport:
    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members

    async def blocked(self) -> list[str]:
        """A process that is down is not one of them: it is being replaced."""
        answers = await self._ask("problems")
        return [_absence(member, answer) for member, answer in answers if answer is _SILENT]

    async def problems(self) -> list[str]:
        return [line for each in await self._ask("problems") for line in _problems(*each)]

    async def status(self) -> dict[str, object]:
        problems, processes = [], []
        queues: dict[str, object] = {}
        for member, answer in await self._ask("status"):
            figures = answer if isinstance(answer, dict) else {}
            found = _problems(member, figures.get("problems", answer))
            problems += found
            for name, state in figures.get("queues", {}).items():
                queues[name] = queues.get(name) or state
            processes.append(
                {
                    "process": member.number,
                    "pid": member.pid,
                    "restarts": member.restarts,
                    "ready": not found,
                    "health": figures.get("health"),
                }
            )
        return {
            "ready": not problems,
            "problems": problems,
            "queues": queues,
            "processes": processes,
        }

    async def metrics(self) -> str:
        """A process's own are labelled with its number, so a replacement is a counter's reset."""
        up = GaugeMetricFamily("moorline_process_up", "Whether it answers", labels=["process"])
        restarts = CounterMetricFamily(
            "moorline_process_restarts", "How often it was replaced", labels=["process"]
        )
        families: dict[str, Metric] = {up.name: up, restarts.name: restarts}
        shared: dict[object, tuple[Metric, Sample]] = {}

        def samples(text: str) -> Iterator[tuple[Metric, Sample]]:
            for each in text_string_to_metric_families(text):
                empty = Metric(each.name, each.documentation, each.type)
                family = families.setdefault(each.name, empty)
                yield from ((family, sample) for sample in each.samples)

        for member, answer in await self._ask("metrics"):
            number = str(member.number)
            up.add_metric([number], isinstance(answer, list))
            restarts.add_metric([number], member.restarts)
            if not isinstance(answer, list):
                continue
            # Each process sees the same queues, which a sum must not count several times.
            for family, sample in samples(answer[0]):
                key = sample.name, *sample.labels.items()
                if key not in shared or sample.value > shared[key][1].value:
                    shared[key] = family, sample
            for family, sample in samples(answer[1]):
                labels = dict(sample.labels)
                if "process" in labels:  # the application's, renamed as Prometheus would
                    labels["exported_process"] = labels["process"]
                family.samples.append(sample._replace(labels=labels | {"process": number}))
        for family, sample in shared.values():
            family.samples.append(sample)
        return exposition(families.values())

    async def _ask(self, question: str) -> list[tuple[Member, Any]]:
        async def ask(member: Member) -> tuple[Member, Any]:
            try:
                return member, await asyncio.wait_for(member.ask(question), _TIMEOUT)
            except TimeoutError:
                return member, _SILENT

        return await asyncio.gather(*map(ask, self._members))


def _problems(member: Member, answer: object) -> list[str]:
    if isinstance(answer, list):
        return [f"process {member.number}: {each}" for each in answer]
    return [_absence(member, answer)]


def _absence(member: Member, answer: object) -> str:
    silent = answer is _SILENT or member.state == "serving"
    return f"process {member.number} " + ("does not answer" if silent else f"is {member.state}")
