"""The command that started this process, to run it again."""

import os
import sys
from dataclasses import dataclass
from typing import NoReturn, Self


@dataclass(frozen=True, slots=True, repr=False)  # it may hold passwords
class CommandLine:
    arguments: list[str]
    environment: dict[str, str]
    folder: str

    @classmethod
    def of_this_process(cls) -> Self:
        """Take it before the application is imported, which may change any of the three."""
        environment = dict(os.environ)
        # Older releases of opentelemetry-instrument take their hook off the path once it has run.
        hook = os.path.dirname(getattr(sys.modules.get("sitecustomize"), "__file__", None) or "")
        path = [each for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each]
        if hook.endswith("opentelemetry/instrumentation/auto_instrumentation") and hook not in path:
            environment["PYTHONPATH"] = os.pathsep.join([hook, *path])
        return cls([sys.executable, *sys.orig_argv[1:]], environment, os.getcwd())

    def execute(self) -> NoReturn:
        """In place of this process, which keeps its id and loses its threads."""
        os.chdir(self.folder)
        os.execve(self.arguments[0], self.arguments, self.environment)
