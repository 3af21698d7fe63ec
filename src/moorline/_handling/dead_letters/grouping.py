"""Which dead letters failed for the same reason. No I/O."""

import hashlib
import re
from functools import lru_cache

_LONGEST = 500

_TYPE = re.compile(r"[A-Za-z_][\w.]*(?::|$)")  # whose digits are part of a name, as in Http404
_WORD = re.compile(r"[\w.+-]{1,64}@[\w.-]+|\w+(?:-\w+)*")
_NUMBER = re.compile(r"[\d@]")
_HEX = re.compile(r"[a-fA-F]{8,}")  # an id that happens to have no digit
_RUN = re.compile(r"-?#(?:(?:[.:+/]|, ?)-?#)*")  # a decimal, a time, an address or a list


@lru_cache(maxsize=64)
def pattern_of(error: str) -> str:
    """The error with # for each id or number: a word with a digit or @, or long hexadecimal."""
    kind = found[0] if (found := _TYPE.match(error)) else ""
    # Cut twice, so that where the pattern ends does not depend on how long its ids were.
    rest = _WORD.sub(_masked, error[len(kind) : 8 * _LONGEST])
    return (kind + _RUN.sub("#", rest))[:_LONGEST]


def group_id(handler: str, pattern: str) -> str:
    return hashlib.sha256(ascii((handler, pattern)).encode()).hexdigest()[:12]


def _masked(word: re.Match[str]) -> str:
    return "#" if _NUMBER.search(word[0]) or _HEX.fullmatch(word[0]) else word[0]
