"""Random ids."""

import os

from moorline._core import fork

_ready: list[str] = []  # asking the kernel for each costs more, and gives up the interpreter

fork.in_child(_ready.clear)


def new_id() -> str:
    if os.getpid() != fork.pid:  # spares each message a call
        fork.check()
    while True:
        try:
            return _ready.pop()
        except IndexError:
            _ready.extend(os.urandom(16 * 256).hex(" ", 16).split())
