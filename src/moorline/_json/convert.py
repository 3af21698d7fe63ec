"""Received JSON values as their annotated types."""

import json
import math
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any, Protocol

import msgspec

from moorline._core.failures import Malformed, summary_of
from moorline._errors import ConfigError
from moorline._json import aliases, models
from moorline._json.models import Path
from moorline._json.shapes import Kind, Shape, shape_of
from moorline._json.text import Verbatim, decode, dumps, loads
from moorline._json.walk import Step, Walk, by_position, is_positional, same

#: Types whose every value comes back from JSON as it went in.
SCALARS = (str, int, bool, type(None))

#: Gives a received value again, with ``Verbatim`` numbers in place of floats.
Reread = Callable[[], Any]


class Converter(Protocol):
    def __call__(self, value: Any, reread: Reread | None = None, /) -> Any: ...


class _Rounded(Exception):
    """A ``Decimal`` was sent as a number, and has been parsed as a float."""


def unchecked(value: Any, reread: Reread | None = None, /) -> Any:
    return value


def converter(annotation: Any, where: str, *, native: bool = False) -> Converter:
    """Turns plain values into ``annotation``, or raises ``Malformed``.

    A type that no message could ever be converted to is refused here, with ``ConfigError``.
    ``native`` is for a format that has bytes, times and floats of its own, where JSON has text.
    """
    if annotation is Any:
        return unchecked
    if annotation is Verbatim:
        return lambda value, reread=None: reread() if reread else value
    convert: Step = partial(
        msgspec.convert,
        type=annotation,
        dec_hook=partial(_load_model, native),
        builtin_types=(bytes, bytearray) if native else None,
        str_keys=True,
    )
    try:
        if models.needs_pydantic(annotation):
            convert = same  # preparing it ends with Pydantic's validation
        else:
            msgspec.json.schema(annotation, schema_hook=_describe_model)
        prepare = _Preparation(native).step(shape_of(annotation))
    except (TypeError, NameError, RuntimeError) as error:
        raise ConfigError(f"{where} has a type that JSON cannot carry: {error}") from None
    exact = annotation if annotation in SCALARS else None

    def checked(value: Any, reread: Reread | None = None, /) -> Any:
        if type(value) is exact:
            return value
        try:
            if prepare is same:
                return convert(value)
            try:
                prepared = prepare(value)
            except _Rounded:
                again = reread() if reread else decode(dumps(value), verbatim=True)
                prepared = _with_floats(prepare(again))
            return convert(prepared)
        except (msgspec.ValidationError, Malformed) as error:
            raise Malformed(str(error)) from None
        except Exception as error:  # from the type's own validation code
            raise Malformed(summary_of(error)) from None

    return checked


class _Preparation(Walk):
    """Does what msgspec and Pydantic would get wrong, each on its own."""

    def __init__(self, native: bool) -> None:
        super().__init__()
        self._native = native

    def _has_work(self, shape: Shape) -> bool:
        return (
            (not self._native and (shape.cls is Decimal or shape.base64))
            or shape.kind is Kind.PYDANTIC
            or bool(aliases.moved_fields(shape) or aliases.unwanted_keys(shape))
        )

    def _make(self, shape: Shape) -> Step:
        if shape.kind is Kind.LEAF:
            return _bytes if shape.base64 else _digits
        if shape.kind is Kind.RECORD:
            return self._record(shape)
        if shape.kind is Kind.UNION:
            return self._union(shape)
        part = self.step(shape.parts[0])
        if shape.kind is Kind.ROOT:
            return part
        if any(each.base64 for each in shape.reachable()):  # which no JSON could give it
            return lambda v: models.validated(shape.cls.validate_python, _with_floats(part(v)))
        ways = shape.cls.validate_json, shape.cls.validate_python
        return lambda value: _validated(self._native, *ways, part(value))

    def _record(self, shape: Shape) -> Step:
        steps = [(each, self.step(each.shape)) for each in shape.fields]
        if is_positional(shape):
            return by_position(*[same] * len(shape.tags), *(step for _, step in steps))
        move = aliases.mover(shape)
        work = [
            (each, each.key if each.paths == ((each.key,),) else None, step)
            for each, step in steps
            if step is not same
        ]

        def record(value: Any) -> Any:
            if type(value) is not dict:
                return value
            if move is not same:
                value = move(value)
            for field, key, step in work:
                try:
                    if key in value:
                        if (part := step(value[key])) is not value[key]:
                            value = value | {key: part}
                    elif key is None and (path := aliases.found(field, value)):
                        value = _applied(step, path, value)
                except Malformed as error:
                    raise Malformed(f"{field.name}: {error}") from None
            return value

        return record

    def _union(self, shape: Shape) -> Step:
        by_form, classes = self._by_form(shape), [each.cls for each in shape.parts]
        if Any in classes or object in classes:
            return same
        number: Step = same
        if Decimal in classes and float not in classes and not self._native:
            number = _digits_unless_text if str in classes else _digits
        encoded = any(each.base64 for each in shape.parts) and not self._native
        text = _bytes if encoded and str not in classes else same
        roots = [self.step(each) for each in shape.parts if each.kind in (Kind.ROOT, Kind.UNION)]
        if len([each for each in classes if each is not type(None)]) == 1 and roots:
            return roots[0]

        def member(value: Any) -> Any:
            if type(value) is str:
                return text(value)
            return number(value) if isinstance(value, float) else by_form(value)

        return member


def _digits(value: Any) -> Any:
    """Both libraries read every digit of a string."""
    if type(value) is float and math.isfinite(value):
        raise _Rounded
    return value.text if type(value) is Verbatim and value.text != repr(value) else value


def _digits_unless_text(value: Any) -> Any:
    """Where a string would stay a string."""
    if isinstance(digits := _digits(value), str) and Decimal(digits) != Decimal(repr(value)):
        raise Malformed("Pydantic would round this number: send it as a string")
    return value


def _bytes(value: Any) -> Any:
    try:
        return msgspec.convert(value, bytes) if type(value) is str else value
    except msgspec.ValidationError as error:
        raise Malformed(str(error)) from None


def _applied(step: Step, path: Path, value: Any) -> Any:
    if not path:
        return step(value)
    copy = value.copy()
    copy[path[0]] = _applied(step, path[1:], value[path[0]])
    return copy


def _with_floats(value: Any) -> Any:
    if type(value) is dict:
        return {key: _with_floats(part) for key, part in value.items()}
    if type(value) is list:
        return list(map(_with_floats, value))
    return float(value) if type(value) is Verbatim else value


def _text(value: Any) -> bytes | str:
    data = dumps(value)
    if b"null" in data and loads(data) != value:  # NaN, which oslo.messaging sends
        return json.dumps(value, default=msgspec.to_builtins)
    return data


def _load_model(native: bool, cls: Any, value: Any) -> Any:
    if not models.is_model(cls) or isinstance(value, cls):
        return value
    return _validated(native, cls.model_validate_json, cls.model_validate, value)


def _validated(native: bool, from_json: Any, from_python: Any, value: Any) -> Any:
    """As JSON, bytes would reach Pydantic in base64, which it takes for their text."""
    if native and not _is_json(value):
        return models.validated(from_python, value)
    return models.validated(from_json, _text(value))


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(each) for key, each in value.items())
    return all(map(_is_json, value)) if type(value) is list else type(value) in (*SCALARS, float)


def _describe_model(cls: Any) -> dict[str, Any]:
    if models.is_model(cls) or cls is object:
        return {"type": "object"}
    raise TypeError(f"{cls.__qualname__} is not a dataclass, a msgspec struct or a Pydantic model")
