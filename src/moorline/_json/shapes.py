"""An annotation as a graph of containers and records, whichever library defines the records."""

import dataclasses
from collections import abc
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec

from moorline._json import models
from moorline._json.models import Path

_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")


class Kind(Enum):
    LEAF = auto()
    ARRAY = auto()  # of its one part
    TUPLE = auto()  # of its parts
    MAP = auto()  # from any key to its one part
    UNION = auto()
    RECORD = auto()
    ROOT = auto()  # a RootModel, which is written as its one part
    PYDANTIC = auto()  # its one part, which Pydantic validates although it is no model


@dataclass(eq=False, slots=True)
class Field:
    name: str
    key: str  # where we write it
    paths: tuple[Path, ...]  # where its class reads it
    shape: "Shape"
    required: bool = False


@dataclass(eq=False, slots=True)
class Shape:
    kind: Kind
    cls: Any = None
    parts: list["Shape"] = field(default_factory=list)
    fields: list[Field] = field(default_factory=list)
    computed: frozenset[str] = frozenset()  # keys that are written and never read
    tags: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # keys with fixed values
    reads_others: bool = False  # whether it keeps or refuses keys that are not its fields'
    values: tuple[Any, ...] = ()  # of a Literal
    base64: bool = False  # bytes that msgspec writes, and Pydantic would read as text

    @property
    def keys(self) -> set[str]:
        read = {path[0] for each in self.fields for path in each.paths}
        return read | {each.key for each in self.fields} | self.computed | self.tags.keys()

    def reachable(self) -> list["Shape"]:
        found, seen = [self], {self}
        for shape in found:
            for part in (*shape.parts, *(each.shape for each in shape.fields)):
                if part not in seen:
                    seen.add(part)
                    found.append(part)
        return found


@dataclass(frozen=True, slots=True)
class _Scope:
    schemas: dict[Any, dict[str, Any]] | None = None  # where Pydantic reads
    in_model: bool = False  # where it also writes
    variables: dict[Any, Any] = field(default_factory=dict)


def shape_of(annotation: Any) -> Shape:
    builder = _Builder()
    if models.needs_pydantic(annotation):
        return builder.pydantic(annotation)
    return builder.build(annotation, _Scope())


class _Builder:
    def __init__(self) -> None:
        self._named: dict[Any, Shape] = {}  # which may refer to themselves
        self._scopes: list[_Scope] = []  # kept alive, since their ids are among the keys

    def pydantic(self, annotation: Any) -> Shape:
        adapter = models.adapter(annotation)
        self._scopes.append(scope := _Scope(models.field_schemas(adapter.core_schema)))
        return Shape(Kind.PYDANTIC, adapter, [self.build(annotation, scope)])

    def build(self, annotation: Any, scope: _Scope) -> Shape:
        annotation = _substitute(annotation, scope.variables)
        cls, args = get_origin(annotation) or annotation, get_args(annotation)
        if cls is Annotated and any(hasattr(each, "encoder") for each in args[1:]):
            return Shape(Kind.LEAF)  # such as Base64Bytes, which decodes itself
        if cls is Annotated or (args and getattr(cls, "_name", None) in _QUALIFIERS):
            return self.build(args[0], scope)
        if cls is Literal:
            return Shape(Kind.LEAF, cls, values=tuple(getattr(v, "value", v) for v in args))
        if cls in (Union, UnionType):
            return _union([self.build(each, scope) for each in args])
        if isinstance(cls, TypeVar):
            return self.build(cls.__bound__ or Any, scope)
        if hasattr(cls, "__supertype__"):
            return self.build(cls.__supertype__, scope)
        if type(cls).__name__ == "TypeAliasType" or is_record(cls):
            return self._by_name(cls, args, scope)
        if cls is tuple and args and args[-1] is not ...:
            return Shape(Kind.TUPLE, cls, [self.build(each, scope) for each in args])
        if isinstance(cls, type) and issubclass(cls, abc.Mapping):
            return Shape(Kind.MAP, cls, [self.build(args[1] if args[1:] else Any, scope)])
        if isinstance(cls, type) and args and issubclass(cls, abc.Iterable):
            return Shape(Kind.ARRAY, cls, [self.build(args[0], scope)])
        crosses = scope.schemas is not None and not scope.in_model
        return Shape(Kind.LEAF, cls, base64=cls is bytes and crosses)

    def _by_name(self, cls: Any, args: tuple[Any, ...], scope: _Scope) -> Shape:
        key = cls if models.is_model(cls) else (cls, repr(args), id(scope.schemas), scope.in_model)
        if key in self._named:
            return self._named[key]
        shape = self._named[key] = Shape(Kind.RECORD, cls)
        variables = dict(zip(getattr(cls, "__parameters__", ()), args, strict=False))
        scope = dataclasses.replace(scope, variables=variables)
        if not isinstance(cls, type):
            shape.kind, shape.parts = Kind.UNION, [self.build(cls.__value__, scope)]
        elif models.is_model(cls):
            self._model(shape)
        else:
            self._record(shape, scope)
        return shape

    def _model(self, shape: Shape) -> None:
        model = shape.cls
        model.model_rebuild(raise_errors=False)
        self._scopes.append(
            scope := _Scope(models.field_schemas(model.__pydantic_core_schema__), True)
        )
        hints = {name: each.annotation for name, each in model.model_fields.items()}
        if model.__pydantic_root_model__:
            shape.kind, shape.parts = Kind.ROOT, [self.build(hints["root"], scope)]
            return
        computed = model.model_computed_fields.items()
        shape.computed = frozenset(each.alias or name for name, each in computed)
        self._add_fields(shape, hints, scope, model.model_config)

    def _record(self, shape: Shape, scope: _Scope) -> None:
        cls = shape.cls
        hints = _hints(cls, scope.variables)
        if issubclass(cls, tuple):
            shape.kind = Kind.TUPLE
            shape.parts = [self._field(hints.get(n, Any), scope) for n in shape.cls._fields]
        elif issubclass(cls, msgspec.Struct):
            config = cls.__struct_config__
            for name, key in zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True):
                part = self._field(hints.get(name, Any), scope)
                shape.fields.append(Field(name, key, ((key,),), part))
            shape.tags = {} if config.tag_field is None else {config.tag_field: (config.tag,)}
            shape.reads_others = config.forbid_unknown_fields
        else:
            if dataclasses.is_dataclass(cls):
                names = [each.name for each in dataclasses.fields(cls)]
            elif issubclass(cls, dict):
                names = list(cls.__annotations__)
            else:
                names = [each.name for each in cls.__attrs_attrs__]
            config = getattr(cls, "__pydantic_config__", {})
            self._add_fields(shape, {n: hints.get(n, Any) for n in names}, scope, config)

    def _add_fields(self, shape: Shape, hints: dict[str, Any], scope: _Scope, config: Any) -> None:
        schemas = (scope.schemas or {}).get(shape.cls, {})
        for name, hint in hints.items():
            schema, part = schemas.get(name, {}), self._field(hint, scope)
            key = schema.get("serialization_alias", name) if scope.in_model else name
            paths = models.paths_read(name, schema, config)
            required = bool(schema) and schema.get(
                "required", schema["schema"]["type"] != "default"
            )
            shape.fields.append(Field(name, key, paths, part, required))
            if part.values:
                shape.tags |= dict.fromkeys((key, *(p[0] for p in paths if not p[1:])), part.values)
        decorators = getattr(shape.cls, "__pydantic_decorators__", None)
        validators = decorators.model_validators.values() if decorators else ()
        shape.reads_others = config.get("extra") in ("allow", "forbid") or any(
            each.info.mode != "after" for each in validators
        )

    def _field(self, hint: Any, scope: _Scope) -> Shape:
        hint = _substitute(hint, scope.variables)
        if scope.schemas is None and models.has_rules(hint):
            with suppress(TypeError, RuntimeError):  # it also holds a type that only msgspec knows
                return self.pydantic(hint)
        return self.build(hint, dataclasses.replace(scope, variables={}))


def is_record(cls: Any) -> bool:
    marks = "__dataclass_fields__", "__struct_fields__", "__attrs_attrs__", "__required_keys__"
    return isinstance(cls, type) and (
        models.is_model(cls)
        or any(hasattr(cls, mark) for mark in marks)
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


def _hints(cls: Any, variables: dict[Any, Any]) -> dict[str, Any]:
    """The annotations of its fields, with the type arguments that it gives its generic bases."""
    try:
        hints = get_type_hints(cls, include_extras=True)
    except NameError:  # Pydantic also sees the names in the function that defines a class
        return {n: each.annotation for n, each in getattr(cls, "__pydantic_fields__", {}).items()}
    given = {cls: variables}
    for each in cls.__mro__:
        for base in vars(each).get("__orig_bases__", ()):
            args = (_substitute(arg, given.get(each, {})) for arg in get_args(base))
            parameters = getattr(get_origin(base), "__parameters__", ())
            given[get_origin(base)] = dict(zip(parameters, args, strict=False))
    for name, hint in hints.items():
        owner = next((c for c in cls.__mro__ if name in getattr(c, "__annotations__", ())), cls)
        if owner is not cls:
            hints[name] = _substitute(hint, given.get(owner, {}))
    return hints


def _substitute(hint: Any, variables: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return variables.get(hint, hint)
    if variables and get_origin(hint) and (parameters := getattr(hint, "__parameters__", ())):
        return hint[tuple(variables.get(each, each) for each in parameters)]
    return hint


def _union(parts: list[Shape]) -> Shape:
    """With at most one array and one map, so that only records are left to tell apart."""
    members = [m for part in parts for m in ((part.kind is Kind.UNION and part.parts) or [part])]
    for kind in (Kind.ARRAY, Kind.MAP):
        if len(alike := [each for each in members if each.kind is kind]) > 1:
            members = [each for each in members if each.kind is not kind]
            members.append(Shape(kind, None, [_union([each.parts[0] for each in alike])]))
    return Shape(Kind.UNION, None, members)
