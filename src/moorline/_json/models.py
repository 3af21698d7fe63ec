"""What we know of Pydantic. It is in use only once the application has imported it: we never do."""

import sys
from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec

from moorline._core.failures import Malformed

#: Keys and indexes that lead into a JSON object.
Path = tuple[Any, ...]

_ERRORS_SHOWN = 5
_ERRORS_READ = 10_000


class Upcast:
    """An instance, to be written with the fields of one of its base classes."""

    __slots__ = ("model", "value")  # no dataclass, which msgspec would write by itself

    def __init__(self, model: Any, value: Any) -> None:
        self.model, self.value = model, value


def is_model(cls: object) -> bool:
    return isinstance(cls, type) and hasattr(cls, "__pydantic_root_model__")


def is_dataclass(cls: object) -> bool:
    return isinstance(cls, type) and "__pydantic_fields__" in vars(cls) and not is_model(cls)


def is_field(value: object) -> bool:
    fields = sys.modules.get("pydantic.fields")
    return fields is not None and isinstance(value, fields.FieldInfo)


def adapter(annotation: Any) -> Any:
    return sys.modules["pydantic"].TypeAdapter(annotation)


def dump(value: Any, mode: str) -> Any:
    if type(value) is Upcast:
        return value.model.__pydantic_serializer__.to_python(
            value.value, mode=mode, by_alias=True, warnings=False
        )
    if is_model(type(value)):
        return value.model_dump(mode=mode, by_alias=True)
    raise TypeError(f"a value of type {type(value).__qualname__} has no JSON form")


def validated(validate: Any, data: Any) -> Any:
    """Raises ``Malformed``, which names the first few errors and none of their inputs."""
    try:
        return validate(data)
    except sys.modules["pydantic_core"].ValidationError as error:
        count = error.error_count()
        found = error.errors(include_url=False) if count <= _ERRORS_READ else []
        shown = [
            ".".join(map(str, each["loc"])) + ": " * bool(each["loc"]) + each["msg"]
            for each in found[:_ERRORS_SHOWN]
        ]
        if count > len(shown):
            shown.append(f"{count} errors in all")
        raise Malformed(f"not a valid {error.title}: {'; '.join(shown)}") from None


def needs_pydantic(annotation: Any) -> bool:
    """msgspec would ignore Pydantic's constraints, and cannot choose between its models."""
    return has_rules(annotation) or any(
        get_origin(part) in (Union, UnionType) and any(map(is_model, get_args(part)))
        for part in _parts(annotation)
    )


def has_rules(annotation: Any) -> bool:
    """Whether it has constraints or dataclasses of Pydantic's, outside any class's fields."""
    if "pydantic" not in sys.modules:
        return False
    parts = list(_parts(annotation))
    homes = {
        type(each).__module__.partition(".")[0]
        for part in parts
        if get_origin(part) is Annotated
        for each in part.__metadata__
    }
    if homes & {"pydantic", "annotated_types"}:
        return True
    structs = (isinstance(part, type) and issubclass(part, msgspec.Struct) for part in parts)
    return any(map(is_dataclass, parts)) and not any(structs)


def field_schemas(schema: Any) -> dict[Any, dict[str, Any]]:
    """By class and name, every field in a core schema: only there are all aliases worked out."""
    found: dict[Any, dict[str, Any]] = {}

    def visit(node: Any, owner: Any) -> None:
        if isinstance(node, list | tuple):
            for each in node:
                visit(each, owner)
        elif isinstance(node, dict):
            kind, owner = node.get("type"), node.get("cls", owner)
            if kind in ("model-fields", "typed-dict"):
                found.setdefault(owner, fields := node["fields"])
                visit(list(fields.values()), None)
            elif kind == "dataclass-args":
                found.setdefault(owner, {each["name"]: each for each in node["fields"]})
                visit(node["fields"], None)
            else:
                visit([v for k, v in node.items() if k not in ("default", "metadata")], owner)

    visit(schema, None)
    return found


def paths_read(name: str, field: dict[str, Any], config: dict[str, Any]) -> tuple[Path, ...]:
    """Where Pydantic looks for a field, in order."""
    alias = field.get("validation_alias")
    if alias is None or config.get("validate_by_alias") is False:
        return ((name,),)
    choices = [[alias]] if isinstance(alias, str) else alias
    paths = [tuple(choices)] if isinstance(choices[0], str) else list(map(tuple, choices))
    by_name = config.get("validate_by_name") or config.get("populate_by_name")
    return (*paths, (name,)) if by_name else tuple(paths)


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for part in get_args(annotation):
        yield from _parts(part)
