"""Error texts that may leave the process: short, and without the values that were refused."""

import re

# How Pydantic's errors quote their input, which may be a whole record with its password.
_INPUT = re.compile(r", input_value=.{0,200}?(?=, input_type=)", re.DOTALL)


class Malformed(ValueError):
    """Received bytes are not JSON within the limits, or not of the annotated type."""

    def __init__(self, text: str) -> None:
        super().__init__(clip(text, 1000))


def without_inputs(text: str) -> str:
    return _INPUT.sub("", text)


def clip(text: str, limit: int = 2000) -> str:
    """Valid Unicode, with the middle cut out if it is long."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def reason(error: BaseException) -> str:
    """What the application's own validators, serializers or properties raised."""
    try:
        return f"{type(error).__name__}: {clip(without_inputs(str(error)))}"
    except Exception:
        return type(error).__name__
