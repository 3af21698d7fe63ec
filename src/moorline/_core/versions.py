"""RPC versions, as oslo.messaging compares them."""

import re
from functools import lru_cache

from moorline._errors import ConfigError

DEFAULT = "1.0"

_VERSION = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})(?:\.([0-9]{1,9}))?")


def check(version: str) -> str:
    if not isinstance(version, str) or _parse(version) is None:
        raise ConfigError(f"a version is a string such as '1.0' or '2.3.1', not {version!r}")
    return version


def serves(implemented: str, requested: str) -> bool:
    """The same major version, and no newer than what is implemented."""
    if implemented == requested:
        return True
    ours, theirs = _parse(implemented), _parse(requested[:32])
    return ours is not None and theirs is not None and ours[0] == theirs[0] and theirs <= ours


def major(version: str) -> int:
    return int(version.partition(".")[0])


@lru_cache(maxsize=256)
def _parse(version: str) -> tuple[int, ...] | None:
    match = _VERSION.fullmatch(version)
    return match and tuple(int(part) for part in match.groups("0"))
