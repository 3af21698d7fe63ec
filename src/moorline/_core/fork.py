"""Noticing that this process is a forked child.

A fork that is made in C, as uWSGI's are, runs none of Python's hooks. So whoever is about to use
state that a child must not share calls ``check()`` first, and the hook is only the earliest check.
"""

import atexit
import os
import random
import threading
from collections.abc import Callable

#: The process that this package's state belongs to.
pid = os.getpid()

_resets: list[Callable[[], object]] = []
_locks: dict[int, threading.RLock] = {}  # by process, since a parent's may be held for ever


def in_child(reset: Callable[[], object]) -> None:
    """Have ``reset`` called once in each child, before any ``check()`` returns there."""
    check()  # a module that is first imported in a child has nothing of the parent's
    _resets.append(reset)


def check() -> None:
    if (now := os.getpid()) != pid:
        with _locks.setdefault(now, threading.RLock()):
            if now != pid:
                random.seed()  # as its own hook does: siblings would pick the same hosts and pauses
                _reset()


def _reset() -> None:
    global pid
    for reset in _resets:
        reset()
    pid = os.getpid()


os.register_at_fork(after_in_child=_reset)
atexit.register(check)  # before the interpreter finalises the parent's connections
