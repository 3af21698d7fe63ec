"""Checks of the numbers that users give as options."""

from moorline._errors import ConfigError

_LONGEST = 365 * 24 * 3600.0


def seconds(name: str, value: float) -> float:
    """Check a duration that the user gave. Every wait is finite."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= _LONGEST:
        raise ConfigError(
            f"{name} must be a number of seconds above 0, up to a year, not {value!r}"
        )
    return value


def whole_number(name: str, value: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
        raise ConfigError(f"{name} must be a whole number from 1 to {most}, not {value!r}")
    return value
