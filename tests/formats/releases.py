"""The releases, and processes that run one of them or today's code."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import moorline

RELEASES = {"0.1.0": "d168cdc67dc46763fb35067a0b4df8aa089602cf"}

HERE = Path(__file__).resolve().parent


def install(release, folder):
    """From git history, and without its dependencies, for which today's stand in.

    The package is pure Python, so its source folder is all that an installer would copy.
    """
    commit = RELEASES[release]
    archive = subprocess.run(
        ["git", "-C", HERE.parents[1], "archive", f"{commit}:src"], capture_output=True
    )
    if archive.returncode:
        raise RuntimeError(
            f"release {release} is commit {commit}, which this copy's git history lacks. Use a "
            f"full clone, or run git fetch --unshallow. git said: {archive.stderr.decode()}"
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder.resolve()


@contextmanager
def running(installed=None):
    """A process on the release that is installed there, or by default on today's code."""
    env = os.environ | ({"PYTHONPATH": str(installed)} if installed else {})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", HERE / "app.py"], env=env, **pipes) as child:
        try:
            process = Process(child, installed or Path(moorline.__file__).resolve().parents[1])
            process.reset()
            yield process
        finally:
            child.kill()


class Process:
    def __init__(self, child, source):
        self._child = child
        self._source = source
        self._asked = 0

    def connect(self, url, **options):
        """A new ``App`` in this process, with a bus of its own."""
        return Remote(self, self.ask(None, "connect", url, **options))

    def reset(self):
        """Close every ``App``, and check that no module so far came from another version."""
        self.ask(None, "close")
        files = {Path(each).resolve() for each in self.ask(None, "files")}
        strays = [each for each in files if not each.is_relative_to(self._source)]
        assert not strays, f"it should run the code in {self._source}"

    def ask(self, app, command, /, *args, **kwargs):
        self._asked += 1
        print(json.dumps([self._asked, app, command, args, kwargs]), file=self._child.stdin)
        self._child.stdin.flush()
        for line in self._child.stdout:
            number, result, error = json.loads(line)
            if number == self._asked:  # and not one that a test gave up on
                assert error is None, error
                return result
        raise AssertionError("the application's process has ended")


class Remote:
    """Has the methods of ``app.App``."""

    def __init__(self, process, number):
        self._ask = partial(process.ask, number)

    def __getattr__(self, command):
        return partial(self._ask, command)
