"""A handler's exception as text that is safe to send."""

import traceback

from moorline._json import clip as clip
from moorline._json import without_inputs

_TRACEBACK_LIMIT = 8_000


def message_of(error: BaseException) -> str:
    try:
        return clip(without_inputs(str(error)))
    except Exception:
        return "<its __str__ failed>"


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {message_of(error)}"


def traceback_of(error: BaseException) -> str:
    try:
        lines = traceback.format_exception(error)
    except Exception:  # from an attribute of its own, such as __notes__
        lines = traceback.format_tb(error.__traceback__)
    return clip(without_inputs("".join(lines)), _TRACEBACK_LIMIT)
