"""Turns a shape into one function that visits only the parts of a value where there is work.

A step leaves alone a value that does not fit its shape, for the check that follows to refuse. It
never changes the value that it is given.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from operator import is_
from typing import Any

from moorline._json.shapes import Kind, Shape

Step = Callable[[Any], Any]

SEQUENCES = (list, tuple, set, frozenset)


def same(value: Any) -> Any:
    return value


class Walk(ABC):
    def __init__(self) -> None:
        self._steps: dict[Shape, Step] = {}

    @abstractmethod
    def _has_work(self, shape: Shape) -> bool:
        """Whether it has work of its own, apart from that in its parts."""

    @abstractmethod
    def _make(self, shape: Shape) -> Step:
        """For a shape that is not a plain container."""

    def step(self, shape: Shape) -> Step:
        """``same`` if there is nothing to do."""
        if shape not in self._steps:
            self._steps[shape] = lambda value: self._steps[shape](value)  # if it contains itself
            if not any(map(self._has_work, shape.reachable())):
                self._steps[shape] = same
            elif shape.kind is Kind.ARRAY:
                self._steps[shape] = self._array(shape.parts[0])
            elif shape.kind is Kind.MAP:
                self._steps[shape] = _by_value(self.step(shape.parts[0]))
            elif shape.kind is Kind.TUPLE:
                self._steps[shape] = by_position(*map(self.step, shape.parts))
            else:
                self._steps[shape] = self._make(shape)
        return self._steps[shape]

    def _array(self, item: Shape) -> Step:
        return _by_item(self.step(item))

    def _by_form(self, union: Shape) -> Step:
        """Takes a plain array or object to the member of a union that it is."""
        members = [(_unrooted(each), self.step(each)) for each in union.parts]
        arrays = [(each, step) for each, step in members if _is_array(each)]
        records = [
            (each, each.keys, step)
            for each, step in members
            if each.kind is Kind.RECORD and not _is_array(each)
        ]
        otherwise = next((step for each, step in members if each.kind is Kind.MAP), None)

        def choose(value: Any) -> Any:
            if isinstance(value, SEQUENCES):
                return next((step for each, step in arrays if _holds(each, value)), same)(value)
            if not isinstance(value, dict):
                return value
            if len(records) == 1 and otherwise is None:
                return records[0][2](value)
            fitting = [each for each in records if _fits(each[0], value)]
            if otherwise is not None:
                fitting = [each for each in fitting if each[1] >= value.keys()]
            if not fitting:
                return (otherwise or same)(value)
            return self._among(fitting, value)

        return choose

    def _among(self, records: list[tuple[Shape, set[str], Step]], value: dict[str, Any]) -> Any:
        """Like Pydantic, prefer the record that has a field for most of the keys."""
        return max(records, key=lambda each: len(each[1] & value.keys()))[2](value)


def is_positional(shape: Shape) -> bool:
    return getattr(getattr(shape.cls, "__struct_config__", None), "array_like", False)


def by_position(*steps: Step) -> Step:
    def each_part(value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return value
        done = [step(part) for step, part in zip(steps, value, strict=False)]
        return value if all(map(is_, done, value)) else [*done, *value[len(done) :]]

    return each_part


def _by_item(step: Step) -> Step:
    def each_item(value: Any) -> Any:
        if not isinstance(value, SEQUENCES):
            return value
        done = list(map(step, value))
        return value if all(map(is_, done, value)) else done

    return each_item


def _by_value(step: Step) -> Step:
    def each_value(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        done = list(map(step, value.values()))
        return value if all(map(is_, done, value.values())) else dict(zip(value, done, strict=True))

    return each_value


def _unrooted(shape: Shape) -> Shape:
    return _unrooted(shape.parts[0]) if shape.kind is Kind.ROOT else shape


def _is_array(shape: Shape) -> bool:
    return shape.kind in (Kind.ARRAY, Kind.TUPLE) or is_positional(shape)


def _holds(shape: Shape, items: Any) -> bool:
    if shape.kind is Kind.TUPLE and shape.cls is tuple:
        return len(items) == len(shape.parts)
    return all(next(iter(items), None) in values for values in shape.tags.values())


def _fits(record: Shape, value: dict[str, Any]) -> bool:
    return all(
        getattr(value[key], "value", value[key]) in values
        for key, values in record.tags.items()
        if key in value
    ) and all(
        each.key in value or any(path[0] in value for path in each.paths)
        for each in record.fields
        if each.required
    )
