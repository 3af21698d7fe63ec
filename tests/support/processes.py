"""Workers and scripts in processes of their own, which report through a shared journal."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

from moorline.testing import eventually

ROOT = Path(__file__).parents[2]


def note(*entry):
    """Called in the child. One append is one write, so a SIGKILL tears nothing."""
    with open(os.environ["JOURNAL"], "ab", buffering=0) as journal:
        journal.write(json.dumps(entry).encode() + b"\n")


class Process(subprocess.Popen):
    log: Path

    @property
    def output(self):
        return self.log.read_text()

    async def says(self, text):
        await eventually(lambda: text in self.output or self.poll() is not None, 60)
        assert text in self.output, self.output

    async def exit_code(self, timeout=60):
        await eventually(lambda: self.poll() is not None, timeout)
        return self.returncode

    async def drain(self):
        self.terminate()
        assert await self.exit_code() == 0, self.output


class Processes:
    def __init__(self, url, folder, quiet=False):
        self.folder, self.cwd, self._quiet = folder, ROOT, quiet
        self._journal = folder / "journal"
        self._journal.touch()
        self._env = {**os.environ, "MOORLINE_URL": url, "JOURNAL": str(self._journal)}
        self._env["OSLO_LOCK_PATH"] = str(folder)
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for process in self._started:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            if not self._quiet:
                print(f"--- {process.args[1:5]}\n{process.output[-3000:]}")

    def noted(self, kind):
        """What the children noted as ``kind``: single values bare, several as tuples."""
        entries = map(json.loads, self._journal.read_bytes().split(b"\n")[:-1])
        return [
            rest[0] if len(rest) == 1 else tuple(rest) for first, *rest in entries if first == kind
        ]

    def start(self, *arguments, **env):
        log = self.folder / f"process-{len(self._started)}.log"
        with log.open("wb") as output:
            process = Process(
                [sys.executable, "-u", *arguments],
                env=self._env | env,
                cwd=self.cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process.log = log
        self._started.append(process)
        return process

    def script(self, source, **env):
        return self.start("-c", textwrap.dedent(source), **env)

    def launch(self, service, *options, **env):
        return self.start(
            "-m", "moorline", "run", f"tests.support.services:{service}", *options, **env
        )

    async def worker(self, service, *options, **env):
        process = self.launch(service, *options, **env)
        await process.says("serving")
        return process

    async def command(self, *arguments, stdin=b"", cwd=ROOT, **env):
        done = await asyncio.to_thread(
            subprocess.run,
            [sys.executable, "-m", "moorline", *arguments],
            env=self._env | env,
            cwd=cwd,
            input=stdin,
            capture_output=True,
            timeout=60,
        )
        assert b"Traceback" not in done.stderr
        return done.returncode, done.stdout.decode(), done.stderr.decode()
