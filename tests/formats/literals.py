"""Reads the files under ``frozen/``, and compares what today's code writes with them."""

import json
import math
import re
import time
from pathlib import Path

FROZEN = Path(__file__).parent / "frozen"

_ID = re.compile(r"(?<![0-9a-f])(?:[0-9a-f]{32}|[0-9a-f]{16})(?![0-9a-f])")
# A release would not ignore one more key in these.
_CLOSED = {"args", "arguments", "kwargs", "result"}
# For people to read. Only the application's own words have to stay.
_PROSE = {"message", "args", "x-moorline-error", "_moorline_note", "reason", "last_error"}
_OWN_WORDS = "card declined"
_TRACEBACKS = {"tb", "x-moorline-traceback"}
_PROCESSES = {"x-moorline-worker", "runner", "relay"}


def load(release, name):
    """With its times moved on, as if it had been written just now."""
    document = json.loads((FROZEN / release / f"{name}.json").read_text())
    age = int(time.time()) - document.pop("frozen_at")

    def move_on(value):
        if isinstance(value, dict):
            return {key: move_on(each) for key, each in value.items()}
        return value + age * unit if (unit := _ticks_per_second(value)) else value

    return move_on(document)


def assert_matches(written, frozen, given=None):
    """Keys may be added, and none may change or go.

    Times have to keep their unit. An id that is in ``given``, the input, has to be the same. Any
    other is random, and has to be repeated wherever the release repeated it.
    """
    ids = {each: each for each in _ID.findall(json.dumps(given))}
    written = json.loads(json.dumps(written))  # pika has types of its own
    differences = list(_differences(written, frozen, (), ids))
    assert not differences, "\n".join(["the format has changed:", *differences])


def _differences(new, old, path, ids):
    key, where = path[-1] if path else None, " > ".join(path)
    if isinstance(old, str) and isinstance(new, str) and old[:1] == new[:1] == "{":
        old, new = json.loads(old), json.loads(new)
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old:
            if name in new:
                yield from _differences(new[name], old[name], (*path, name), ids)
            else:
                yield f"{where}: {name!r} is missing"
        if key in _CLOSED:
            yield from (f"{where}: {name!r} is new" for name in new.keys() - old.keys())
    elif _is_table_list(old) and _is_table_list(new) and len(old) == len(new):
        for place, pair in enumerate(zip(new, old, strict=True)):
            yield from _differences(*pair, (*path, str(place)), ids)
    elif type(new) is not type(old) or not _same(new, old, key, ids):
        yield f"{where}: {new!r} was {old!r}"


def _same(new, old, key, ids):
    if unit := _ticks_per_second(old):
        return _ticks_per_second(new) == unit
    if not old:
        return new == old
    if key in _TRACEBACKS:
        return (_OWN_WORDS in str(new)) == (_OWN_WORDS in str(old))
    if key in _PROCESSES:
        return re.match(r".+:\d+", new)
    if key in _PROSE and _OWN_WORDS not in str(old):
        return bool(new)
    if key == "expiration":  # what was left of the timeout
        return math.isclose(int(new), int(old), rel_tol=0.1)
    if isinstance(old, str) and _ID.sub("ID", new) == _ID.sub("ID", old):
        pairs = zip(_ID.findall(old), _ID.findall(new), strict=True)
        return all(len(a) == len(b) and ids.setdefault(a, b) == b for a, b in pairs)
    return new == old


def _is_table_list(value):
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _ticks_per_second(value):
    """1 or 1000 for a time since 1970, in seconds or in milliseconds. Otherwise None."""
    is_number = isinstance(value, int | float)
    return next((unit for unit in (1, 1000) if is_number and 1.5e9 < value / unit < 1e10), None)
