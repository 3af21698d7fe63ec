"""``moorline dead``, with groups and filters. It runs in a thread, on the in-memory broker."""

import asyncio
import json
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import typer

import moorline
from moorline._cli import make_app
from tests.support.letters import bury, cast, letter
from tests.support.matrix import any_url  # noqa: F401


@pytest.fixture
def transport():
    return "memory"


@pytest.fixture
async def dead(url, raw, capsys):
    async def run(command, *arguments):
        arguments = ["dead", command, "s", *arguments, "--url", url]
        await asyncio.to_thread(partial(make_app(), arguments, standalone_mode=False))
        return capsys.readouterr()

    await bury(
        raw,
        *(letter(f"a{n}", f"Gone: order {n}", dead_at=86400 * n) for n in (1, 2, 3)),
        cast("c", "not run here", resent=True),
    )
    return run


@pytest.fixture
def terminal(monkeypatch, capsys):
    """Makes the command believe that it can ask. The test gives the function that answers."""

    def answer_with(answer):
        monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        monkeypatch.setattr("moorline._cli.commands.dead.showing", nullcontext)
        monkeypatch.setattr(typer, "confirm", lambda question, err: answer(question))

    return answer_with


async def left(dead, *filters):
    return [each["id"] for each in json.loads((await dead("list", "--json", *filters)).out)]


async def test_a_group_is_counted_listed_and_replayed(dead, raw):
    group, other = json.loads((await dead("groups", "--json")).out)
    assert (group["error"], group["letters"], other["may_have_run"]) == ("Gone: order #", 3, 1)
    assert "1970-01-02T00:00:00Z  1970-01-04T00:00:00Z  h" in (await dead("groups")).out
    assert await left(dead, "--group", group["id"], "--since", "1970-01-03") == ["a2", "a3"]
    assert (await dead("list", "--search", "nothing")).out == "no dead letters match\n"
    assert await dead("replay", "--group", group["id"]) == ("replayed 3\n", "")
    assert (await left(dead), (await raw.state("moorline.events.s.h")).ready) == (["c"], 3)


async def test_a_script_is_warned_of_a_cast_that_may_have_run_and_not_asked(dead):
    out, error = await dead("replay", "--all")
    assert (out, "1 cast may already have run" in error) == ("replayed 4\n", True)


async def test_a_person_is_asked_before_such_a_cast_is_replayed(dead, terminal, capsys):
    terminal(lambda question: False)
    with pytest.raises(moorline.MoorlineError, match="nothing was changed"):
        await dead("replay", "c")
    assert "may already have run" in capsys.readouterr().err
    assert (await dead("replay", "c", "--yes")).out == "replayed 1\n"


async def test_what_comes_while_a_person_is_asked_is_not_purged(dead, terminal, raw):
    def answer(question):
        asyncio.run(bury(raw, letter("late", "Gone: order 4")))
        return question == "Purge 3 of s's dead letters?"

    terminal(answer)
    assert (await dead("purge", "--handler", "h")).out == "purged 3\n"
    assert await left(dead) == ["c", "late"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--search", " "], "filter is empty"),
        (["--all", "--handler", "h"], "only one of these"),
        (["--until", "soon"], "an age such as"),
    ],
)
async def test_a_doubtful_choice_purges_nothing(dead, arguments, cause):
    with pytest.raises(moorline.ConfigError, match=cause):
        await dead("purge", *arguments)
    assert len(await left(dead)) == 4
