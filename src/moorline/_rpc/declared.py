"""The exceptions that a method declares, with their fields, on the way to a caller by function.

The caller looks a name up only among the classes of its own declaration, so no message can have
anything imported or built.
"""

import inspect
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar, get_origin, get_type_hints

from moorline import _json
from moorline._core import failures
from moorline._errors import ConfigError, NotSent, RemoteError

KEY = "_moorline_declared"

_MAX_SIZE = 1024 * 1024

Declared = Sequence[type]


def check(declared: Declared) -> None:
    """Raises ``ConfigError`` for a field that no message could carry."""
    for kind in declared:
        _converters(kind)


def describe(error: BaseException, declared: Declared) -> dict[str, Any] | None:
    """As its nearest declared class. Raises ``NotSent`` if a field would not arrive as it is."""
    if (kind := next((each for each in type(error).__mro__ if each in declared), None)) is None:
        return None
    converters = _converters(kind)
    own = [name for name in vars(error) if not name.startswith("_")] if type(error) is kind else []
    fields = {name: getattr(error, name) for name in (*converters, *own) if hasattr(error, name)}
    plain = {}
    for name, value in fields.items():
        plain[name] = _plain(value)
        with suppress(_json.Malformed):
            if converters.get(name, _json.unchecked)(plain[name]) == value:
                continue
        raise NotSent(f"its field {name!r} would not arrive as it is: annotate that with its type")
    args = [failures.message_of(error)]
    with suppress(NotSent):
        args = found if (found := _plain(error.args)) == list(error.args) else args
    return {"class": failures.class_name(kind), "fields": plain, "args": args}


async def raising(declared: Declared, calling: Awaitable[Any]) -> Any:
    try:
        return await calling
    except RemoteError as error:
        if (own := _rebuild(error, declared)) is not None:
            raise own from error
        raise


def _rebuild(remote: RemoteError, declared: Declared) -> Exception | None:
    """Without its ``__init__``, whose arguments are not known. None if it does not fit."""
    match remote._fields.get(KEY):
        case {"class": str(name), "fields": dict(fields), "args": list(args)}:
            for kind in (each for each in declared if failures.class_name(each) == name):
                with suppress(_json.Malformed, AttributeError, TypeError):
                    return _built(kind, fields, args)
    return None


def _built(kind: Any, fields: dict[str, Any], args: list[Any]) -> Exception:
    error: Exception = kind.__new__(kind, *args)
    converters = _converters(kind)
    object.__setattr__(error, "args", tuple(args))
    for name, value in fields.items():
        if name in converters or not (name.startswith("_") or hasattr(kind, name)):
            object.__setattr__(error, name, converters.get(name, _json.unchecked)(value))
    str(error)  # which may need an attribute that is not sent
    return error


def _plain(value: object) -> Any:
    return _json.decode(_json.check_size(_json.encode(value), _MAX_SIZE))


@cache
def _converters(kind: Any) -> dict[str, _json.Converter]:
    """By the annotations of the class, and of its ``__init__`` for attributes of the same names."""
    try:
        hints = get_type_hints(kind, include_extras=True)
        if inspect.isfunction(kind.__init__):
            hints = get_type_hints(kind.__init__, include_extras=True) | hints
    except NameError as error:
        raise ConfigError(f"cannot read the annotations of {kind.__name__}: {error}") from None
    return {
        name: _json.converter(hint, f"the field {name!r} of {kind.__name__}")
        for name, hint in hints.items()
        if name not in ("return", "args") and not name.startswith("_")
        if ClassVar not in (hint, get_origin(hint))
    }
