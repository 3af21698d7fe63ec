"""Names and topic patterns, as AMQP defines them."""

from functools import lru_cache

from moorline._errors import ConfigError, InvalidMessage

MAX_KEY_BYTES = 255


def check_name(kind: str, name: str, limit: int = 100) -> str:
    """Check a name that becomes part of a queue's name and of a binding."""
    if not _is_key(name, limit) or _has_wildcard(name) or name.startswith("amq."):
        raise ConfigError(
            f"{name!r} cannot be a {kind} name: use 1 to {limit} bytes of printable text, "
            "without * or #, that does not start with 'amq.'"
        )
    return name


def check_event_name(name: str) -> str:
    if not isinstance(name, str) or not _is_event_name(name):
        raise InvalidMessage(
            f"{name!r} cannot be an event name: use 1 to {MAX_KEY_BYTES} bytes of printable text "
            "without * or #"
        )
    return name


def check_pattern(pattern: str) -> str:
    if not _is_key(pattern, MAX_KEY_BYTES):
        raise ConfigError(f"a pattern is 1 to {MAX_KEY_BYTES} bytes of text, not {pattern!r}")
    if any(len(word) > 1 and _has_wildcard(word) for word in pattern.split(".")):
        raise ConfigError(
            f"the pattern {pattern!r} would match nothing: * and # stand for whole words "
            "between dots, as in 'order.*'"
        )
    return pattern


@lru_cache(maxsize=4096)
def matches(pattern: str, name: str) -> bool:
    """``*`` stands for one word and ``#`` for any number of them, even none."""
    words = name.split(".") if name else []
    reached = {0}  # how many of the words the pattern so far can have covered
    for part in pattern.split(".") if pattern else []:
        if part == "#":
            reached = set(range(min(reached), len(words) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(words) and part in ("*", words[at])}
        if not reached:
            return False
    return len(words) in reached


@lru_cache(maxsize=1024)
def _is_event_name(name: str) -> bool:
    return _is_key(name, MAX_KEY_BYTES) and not _has_wildcard(name)


def _is_key(text: object, limit: int) -> bool:
    return isinstance(text, str) and text.isprintable() and 0 < len(text.encode()) <= limit


def _has_wildcard(text: str) -> bool:
    return "*" in text or "#" in text
