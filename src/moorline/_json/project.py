"""Before a value is written, leaves out the fields that its annotation does not have."""

from contextlib import suppress
from functools import reduce
from operator import or_
from typing import Any

import msgspec

from moorline._core.failures import Malformed, summary_of
from moorline._errors import InvalidMessage, NotSent, TooLarge
from moorline._json import models
from moorline._json.convert import converter
from moorline._json.shapes import Kind, Shape, is_record, shape_of
from moorline._json.text import encode, loads
from moorline._json.walk import Step, Walk, by_position, is_positional, same

Projector = Step


def projector(annotation: Any) -> Projector | None:
    """None if no value could have too many fields. A projector raises ``NotSent``."""
    step = _Projection().step(shape_of(annotation))

    def project(value: Any) -> Any:
        try:
            return step(value)
        except NotSent:
            raise
        except RecursionError:
            raise TooLarge("it contains itself, or nests too deeply") from None
        except Exception as error:
            raise InvalidMessage(f"cannot encode as JSON: {summary_of(error)}") from None

    return None if step is same else project


def check_text(annotation: Any, value: Any) -> None:
    """Both are a string in JSON, so the receiver could not tell. Raises ``InvalidMessage``."""
    if (annotation, type(value)) in ((str, bytes), (bytes, str)):
        raise InvalidMessage(
            f"{type(value).__name__} would arrive as {annotation.__name__}, changed by base64"
        )


class _Projection(Walk):
    def _has_work(self, shape: Shape) -> bool:
        return shape.kind in (Kind.RECORD, Kind.ROOT)

    def _array(self, item: Shape) -> Step:
        """A long list of records of just the right class takes one pass, in C."""
        each_item = super()._array(item)
        if item.kind is not Kind.RECORD or issubclass(item.cls, dict):
            return each_item
        unbound = getattr(item.cls, "__parameters__", ())
        if unbound or any(self.step(each.shape) is not same for each in item.fields):
            return each_item
        holds = frozenset([item.cls]).issuperset
        return lambda v: v if type(v) is list and holds(map(type, v)) else each_item(v)

    def _make(self, shape: Shape) -> Step:
        if shape.kind is Kind.PYDANTIC:
            return self.step(shape.parts[0])
        if shape.kind is Kind.UNION:
            return self._union(shape)
        cls = shape.cls
        plain = self.step(shape.parts[0]) if shape.kind is Kind.ROOT else self._plain(shape)
        if issubclass(cls, dict):
            return lambda value: plain(_opened(value))
        if not models.is_model(cls):
            return self._instance(shape, plain)
        base, unbound = _generic_base(cls), cls.__pydantic_generic_metadata__["parameters"]
        if any(each.__bound__ for each in unbound):  # Pydantic would write those fields as Any
            cls = cls[tuple(each.__bound__ or Any for each in unbound)]

        def model(value: Any) -> Any:
            if type(value) is cls:
                return value  # Pydantic writes each field as its annotation says
            return models.Upcast(cls, value) if isinstance(value, base) else plain(_opened(value))

        return model

    def _plain(self, shape: Shape) -> Step:
        if is_positional(shape):
            steps = [same] * len(shape.tags) + [self.step(each.shape) for each in shape.fields]
            each_part = by_position(*steps)
            return lambda v: each_part(v[: len(steps)] if isinstance(v, list | tuple) else v)
        known: dict[str, Step] = dict.fromkeys(shape.keys, same)
        for each in shape.fields:
            keys = each.key, *(path[0] for path in each.paths if len(path) == 1)
            known |= dict.fromkeys(keys, self.step(each.shape))

        flat = frozenset(key for key, step in known.items() if step is same)

        def select(value: Any) -> Any:
            if not isinstance(value, dict) or flat.issuperset(value):
                return value
            return {
                key: known.get(key, same)(part)
                for key, part in value.items()
                if key in known or shape.reads_others
            }

        return select

    def _instance(self, shape: Shape, plain: Step) -> Step:
        cls = shape.cls
        steps = ((each.name, self.step(each.shape)) for each in shape.fields)
        nested = [(name, step) for name, step in steps if step is not same]

        def instance(value: Any) -> Any:
            if type(value) is cls and not nested:
                return value
            if not isinstance(value, cls):
                return plain(_opened(value))
            changed = {}
            for name, step in nested:
                if (part := step(old := getattr(value, name, None))) is not old:
                    changed[name] = part
            return _written(shape, value, changed) if changed or type(value) is not cls else value

        return instance

    def _union(self, shape: Shape) -> Step:
        if any(each.cls in (Any, object) for each in shape.parts):
            return same
        classes: dict[Any, Step] = {}
        generics: dict[Any, list[Step]] = {}
        for each in filter(self._has_work, shape.parts):
            classes[each.cls] = self.step(each)
            generics.setdefault(_generic_base(each.cls), []).append(self.step(each))
        classes = {base: steps[0] for base, steps in generics.items() if len(steps) == 1} | classes
        if len(alike := [e.cls for e in shape.parts if models.is_model(e.cls)]) > 1:
            choose = converter(reduce(or_, alike), "a union")
            classes |= {cls: _chosen_again(classes[cls], cls, choose) for cls in alike}
        by_form = self._by_form(shape)

        def member(value: Any) -> Any:
            if value is None:
                return None
            for cls in type(value).__mro__:
                if cls in classes:
                    return classes[cls](value)
            return by_form(_opened(value))

        return member

    def _among(self, records: list[tuple[Shape, set[str], Step]], value: dict[str, Any]) -> Any:
        """The receiver may choose another of them, which must then find its fields."""
        wanted = {k: v for k, v in value.items() if any(k in each[1] for each in records)}
        chosen: dict[str, Any] = super()._among(records, value)
        return wanted | chosen


def _chosen_again(step: Step, cls: Any, choose: Step) -> Step:
    """JSON has no class names, so the receiver takes the first model of a union that fits best."""

    def checked(value: Any) -> Any:
        projected = step(value)
        with suppress(Malformed):  # which the receiver will say
            if not isinstance(chosen := choose(loads(encode(projected))), cls):
                raise InvalidMessage(
                    f"a {cls.__qualname__} would arrive as a {type(chosen).__qualname__}: give the "
                    "union's models a Literal field that tells them apart"
                )
        return projected

    return checked


def _generic_base(cls: Any) -> Any:
    """``Page`` for the model ``Page[User]``, whose instances are often made without brackets."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def _opened(value: Any) -> Any:
    """A record of some other class than the annotated one, as the object that it is written as."""
    unrelated = not isinstance(value, dict | tuple) and is_record(type(value))
    return loads(encode(value)) if unrelated else value


def _written(shape: Shape, value: Any, changed: dict[str, Any]) -> Any:
    """An instance as msgspec would write one of exactly this class."""
    fields, omitted = {}, {}
    if config := getattr(shape.cls, "__struct_config__", None):
        fields = {} if config.tag_field is None else {config.tag_field: config.tag}
        if config.omit_defaults:
            defaults = reversed(shape.cls.__struct_defaults__)
            omitted = dict(zip(reversed(shape.cls.__struct_fields__), defaults, strict=False))
    for each in shape.fields:
        part = changed.get(each.name, getattr(value, each.name, msgspec.UNSET))
        if is_positional(shape) or not (
            part is msgspec.UNSET or part is omitted.get(each.name, msgspec.UNSET)
        ):
            fields[each.key] = part
    return list(fields.values()) if is_positional(shape) else fields
