"""Pydantic may write a field under one key, and look for it under another.

Other programs read the keys that are written, so they stay. The receiver moves each value to where
the class looks for it, unless one is there already.
"""

from typing import Any

from moorline._json.models import Path
from moorline._json.shapes import Field, Shape
from moorline._json.walk import Step, same


def moved_fields(shape: Shape) -> list[Field]:
    return [each for each in shape.fields if (each.key,) not in each.paths]


def unwanted_keys(shape: Shape) -> frozenset[str]:
    """Those of computed fields, where the class would refuse them or keep them as extras."""
    read = {path[0] for each in shape.fields for path in each.paths}
    return shape.computed - read if shape.reads_others else frozenset()


def mover(shape: Shape) -> Step:
    """Raises ``TypeError`` if the two layouts cannot be told apart."""
    moved, unwanted = moved_fields(shape), unwanted_keys(shape)
    if not moved and not unwanted:
        return same
    readers = [(each, path[0]) for each in shape.fields for path in each.paths]
    contested = {f.key for f in moved for other, key in readers if other is not f and key == f.key}
    only_ours = {each.key for each in moved} - {key for _, key in readers}
    if contested and not only_ours:
        raise TypeError(
            f"{shape.cls.__qualname__} writes one field as {min(contested)!r}, and reads another "
            "from that key"
        )

    def move(value: dict[str, Any]) -> dict[str, Any]:
        if contested and not only_ours.isdisjoint(value):
            moving = [each for each in moved if each.key in value]
        else:
            moving = [
                each
                for each in moved
                if each.key in value and each.key not in contested and not found(each, value)
            ]
        gone = unwanted.union(each.key for each in moving)
        rest = {key: part for key, part in value.items() if key not in gone}
        return (
            _nested({each.paths[0]: value[each.key] for each in moving}) | rest if moving else rest
        )

    return move


def found(field: Field, value: dict[str, Any]) -> Path | None:
    """The first of the field's paths that leads to something."""
    for path in field.paths:
        part: Any = value
        for key in path:
            if isinstance(key, str):
                if not isinstance(part, dict) or key not in part:
                    break
            elif not isinstance(part, list) or not -len(part) <= key < len(part):
                break
            part = part[key]
        else:
            return path
    return None


def _nested(values: dict[Path, Any]) -> Any:
    """Objects and arrays with each value at the end of its path."""
    if () in values:
        return values[()]
    groups: dict[Any, dict[Path, Any]] = {}
    for (key, *rest), value in values.items():
        groups.setdefault(key, {})[tuple(rest)] = value
    if not all(isinstance(key, int) for key in groups):
        return {key: _nested(group) for key, group in groups.items()}
    items = [None] * (max(-1, *groups) + 1 - min(0, *groups))
    for index, group in groups.items():
        items[index] = _nested(group)
    return items
