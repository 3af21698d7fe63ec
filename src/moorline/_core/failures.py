"""Error texts that may leave the process: short, and without the values that were refused."""

import re
import traceback

_TRACEBACK_LIMIT = 8_000

# How Pydantic's errors quote their input, which may be a whole record with its password.
_INPUT = re.compile(r", input_value=.{0,200}?(?=, input_type=)", re.DOTALL)


class Malformed(ValueError):
    """Received bytes are not JSON within the limits, or not of the annotated type."""

    def __init__(self, text: str) -> None:
        super().__init__(clip(text, 1000))


def _without_inputs(text: str) -> str:
    return _INPUT.sub("", text)


def clip(text: str, limit: int = 2000) -> str:
    """Valid Unicode, with the middle cut out if it is long."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def message_of(error: BaseException) -> str:
    try:
        return clip(_without_inputs(str(error)))
    except Exception:
        return "<its __str__ failed>"


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {message_of(error)}"


def traceback_of(error: BaseException) -> str:
    try:
        lines = traceback.format_exception(error)
    except Exception:  # from an attribute of its own, such as __notes__
        lines = traceback.format_tb(error.__traceback__)
    return clip(_without_inputs("".join(lines)), _TRACEBACK_LIMIT)


def class_name(kind: type) -> str:
    """With the classes around it, as in ``User.DoesNotExist``."""
    return kind.__qualname__.rpartition("<locals>.")[2]
