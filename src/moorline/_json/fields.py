"""A parameter that is declared like a field: ``size: int = Field(default=20, gt=0)``."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple, get_origin

import msgspec

from moorline._json import models

_STRUCT_FIELD = type(msgspec.field())
_ABSENT = msgspec.NODEFAULT, dataclasses.MISSING


class Declared(NamedTuple):
    annotation: Any  # with the field's constraints
    #: From the other arguments to this one's default. Without it, the parameter is required.
    default: Callable[[dict[str, Any]], Any] | None


def declared(annotation: Any, default: Any, has_default: bool) -> Declared | None:
    """None for a parameter whose default, if it has one, Python will supply."""
    if models.is_field(default):
        rules = [*default.metadata]
        if default.discriminator is not None:
            rules.append(type(default)(discriminator=default.discriminator))
        return Declared(Annotated[annotation, *rules] if rules else annotation, _maker(default))
    if isinstance(default, _STRUCT_FIELD | dataclasses.Field):
        field: Any = default
        if field.default_factory not in _ABSENT:
            return Declared(annotation, lambda _: field.default_factory())
        return Declared(annotation, None if field.default in _ABSENT else lambda _: field.default)
    if not has_default and get_origin(annotation) is Annotated:
        makers = (_maker(each) for each in annotation.__metadata__ if models.is_field(each))
        return Declared(annotation, next(filter(None, makers), None))
    return None


def _maker(field: Any) -> Callable[[dict[str, Any]], Any] | None:
    if field.is_required():
        return None
    get = partial(field.get_default, call_default_factory=True)  # which copies a mutable one
    if getattr(field, "default_factory_takes_validated_data", False):
        return lambda arguments: get(validated_data=arguments)
    return lambda _: get()
