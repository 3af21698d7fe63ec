"""The manual's examples run, and its links lead somewhere."""

import importlib
import inspect
import json
import re
import shlex
import subprocess
import sys
from operator import attrgetter

import pytest

from moorline.testing import eventually
from tests.support.processes import ROOT

pytestmark = pytest.mark.oldest_broker

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TESTING, TUTORIAL = ROOT / "docs/testing.md", ROOT / "docs/tutorial.md"

# The blocks of a page share one namespace, and may await at their top level.
RUN_PAGE = """
import ast, asyncio, json, sys

loop = asyncio.new_event_loop()
for block in json.load(sys.stdin):
    code = compile(block, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if (awaitable := eval(code)) is not None:
        loop.run_until_complete(awaitable)
"""


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


def save_files(page, folder):
    """Each block's first line names its file."""
    for block in blocks(page):
        (folder / block.split()[1]).write_text(block)


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=200, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p) and p not in (TESTING, TUTORIAL)], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path):
    python("-c", RUN_PAGE, input=json.dumps(blocks(page)), cwd=tmp_path)


ON_A_CLUSTER = [pytest.mark.broker, pytest.mark.own_cluster, pytest.mark.slow]


@pytest.mark.parametrize("which", ["memory", pytest.param("not memory", marks=ON_A_CLUSTER)])
def test_the_example_tests_pass(tmp_path, which):
    save_files(TESTING, tmp_path)
    assert " passed" in python("-m", "pytest", "-k", which, cwd=tmp_path)


async def test_the_tutorial_works_as_told(processes, tmp_path):
    save_files(TUTORIAL, tmp_path)
    processes.cwd = tmp_path
    lines = re.findall(r"^moorline (.*)", TUTORIAL.read_text(), re.M)
    _, run, call, publish, spoil, dead, replay = map(shlex.split, lines)
    worker = processes.start("-m", "moorline", *run)
    await worker.says("serving")
    assert await processes.command(*call) == (0, "500\n", "")
    await processes.command(*publish)
    await worker.says("order 1: 50%")
    await processes.start("shop.py").says("order 3 costs 250")
    await processes.command(*spoil)

    async def is_dead():
        return "ZeroDivisionError" in (await processes.command(*dead))[1]

    await eventually(is_dead)
    await worker.drain()
    service = tmp_path / "billing.py"
    service.write_text(service.read_text().replace("// order.items", "// (order.items or 1)"))
    await processes.command(*replay)
    await processes.start("-m", "moorline", *run).says("order 0: 100%")


def test_the_reference_has_every_public_name_with_its_true_signature():
    for section in (ROOT / "docs/api.md").read_text().split("\n## ")[1:]:
        module = importlib.import_module(section.split()[0])
        assert set(module.__all__) <= set(re.findall(r"`(\w+)", section))
        for name, told in re.findall(r"^\| `([\w.]+)(\(.*?)` \|", section, re.M):
            parameters = inspect.signature(attrgetter(name)(module)).parameters.values()
            bare = [
                each.replace(annotation=each.empty) for each in parameters if each.name != "self"
            ]
            assert told == re.sub(r"Retry\(.*?\)", "Retry()", str(inspect.Signature(bare))), name


def test_the_quickstart_runs_on_a_real_broker(url):
    assert "invoiced Order(id=1, cents=250)" in python(ROOT / "examples/quickstart.py", url)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (path or page.name)).read_text(errors="replace")  # or a picture
        headings = re.findall(r"^#+ (.*)", text, re.M)
        assert anchor in [
            "",
            *(re.sub(r"[.,]", "", heading.lower()).replace(" ", "-") for heading in headings),
        ]
