import os
import shutil
import subprocess
import sys

import pytest

import moorline
from tests.support.processes import ROOT


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart_runs_from_an_installed_copy(source, tmp_path):
    uv = os.environ.get("UV", "uv")
    if source == "wheel":
        run(uv, "build", "--out-dir", tmp_path, ROOT, cwd=tmp_path)
        [package] = tmp_path.glob("*.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    run(uv, "venv", "--python", sys.executable, cwd=tmp_path)
    run(uv, "pip", "install", package, cwd=tmp_path)
    shutil.copy(ROOT / "examples/quickstart.py", tmp_path)
    assert "invoiced" in run(".venv/bin/python", "quickstart.py", cwd=tmp_path)
    assert "Exit codes" in run(".venv/bin/moorline", "--help", cwd=tmp_path)
    publish = [".venv/bin/moorline", "publish", "e", "--url", "amqp10://localhost/"]
    assert b"[amqp10] extra" in subprocess.run(publish, cwd=tmp_path, capture_output=True).stderr
    console = subprocess.run([".venv/bin/moorline", "console"], cwd=tmp_path, capture_output=True)
    assert b"[console] extra" in console.stderr
    for file in ("py.typed", "_cli/web/templates/dead/letter.html", "_cli/web/static/console.js"):
        assert list(tmp_path.glob(f".venv/**/moorline/{file}"))


def test_every_public_name_is_exported_and_every_error_is_in_the_manual():
    public = {name for name in vars(moorline) if not name.startswith("_")}
    lazy = {"django", "testing", "inbox", "links", "outbox", "telemetry"}
    assert (public - lazy) | {"CloudEvents"} == set(moorline.__all__)
    manual = (ROOT / "docs/rpc.md").read_text()
    for name in moorline.__all__:
        if isinstance(error := getattr(moorline, name), type) and issubclass(error, Exception):
            assert issubclass(error, moorline.MoorlineError) != (name in ("GiveUp", "RetryLater"))
            assert f"{name}`" in manual


@pytest.mark.parametrize(
    "checker", [("mypy", "--strict"), ("pyright", "--pythonpath", sys.executable)]
)
def test_calls_by_function_are_checked_statically(checker, tmp_path):
    """Each line that is marked as wrong must be refused, or its comment is an error."""
    (tmp_path / "pyrightconfig.json").write_text('{"reportUnnecessaryTypeIgnoreComment": "error"}')
    (tmp_path / "app.py").write_text("""
from collections.abc import AsyncIterator, Iterator
from typing import assert_type
import moorline
from moorline import Depends

service = moorline.Service("s")

class Db: ...
async def session() -> AsyncIterator[Db]: yield Db()
def user(context: moorline.Context, db: Db = Depends(session)) -> Iterator[str]: yield ""

@service.method
async def charge(cents: int) -> str: return ""

@service.method(idempotent=True)
def balance(context: moorline.Context, account: str) -> int: return 0

@service.method(raises=[KeyError], timeout=1)
async def reserve(sku: str, db: Db = Depends(session), by: str = Depends(user)) -> list[int]:
    return []

def mistaken(db: int = Depends(session)) -> None: ...  # type: ignore

async def use(client: moorline.Client, blocking: moorline.blocking.Client) -> None:
    assert_type(await client.call(charge, cents=1), str)
    assert_type(await client.call(balance, account="a"), int)
    assert_type(blocking.call(charge, 1), str)
    assert_type(await client.call(reserve, sku="a"), list[int])
    assert_type(blocking.call(reserve, "a"), list[int])
    await client.call(charge, cents="1")  # type: ignore
    blocking.cast(balance, acount="a")  # type: ignore
    await client.call(reserve, sku=1)  # type: ignore
    blocking.call(reserve)  # type: ignore
""")
    report = run(sys.executable, "-m", *checker, "app.py", cwd=tmp_path)
    assert "no issues" in report or "0 errors" in report
