"""A handler's parameters and result, as its annotations describe them."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, get_args, get_origin, get_type_hints

from moorline import _json
from moorline._core.failures import summary_of
from moorline._errors import ConfigError
from moorline._handling.context import Context
from moorline._handling.depends import Dependency

_KINDS = inspect.Parameter
_CLIENT_OPTIONS = ("timeout", "delay", "at")  # which are easily given to call() or cast() instead


class Signature:
    """Annotations are read on first use, so they may name classes defined further down."""

    def __init__(
        self,
        function: Callable[..., Any],
        converter: Callable[[Any, str], _json.Converter] = _json.converter,
        *,
        provides: bool = False,
    ) -> None:
        """``provides`` is for a dependency, to which a message gives no arguments."""
        self.function, self._provides = function, provides
        self._converter = converter
        self.name: str = getattr(function, "__qualname__", None) or _name_within(function)
        if not callable(function):
            raise ConfigError(f"{function!r} is not a function. Pass options by keyword")
        if provides:
            self._parameters: Mapping[str, inspect.Parameter] = _parameters_of(function)
            return
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"{self.name} is a generator, which cannot be a handler")
        self._parameters = inspect.signature(function).parameters
        if next(iter(self._parameters), None) == "self":
            raise ConfigError(f"{self.name} takes self: register the method of an instance")
        for parameter in self._parameters.values():
            if parameter.kind in (_KINDS.POSITIONAL_ONLY, _KINDS.VAR_POSITIONAL):
                raise ConfigError(
                    f"{self.name} cannot take {parameter} by position: arguments travel by name"
                )

    @cached_property
    def _hints(self) -> dict[str, Any]:
        source: Any = self.function
        while isinstance(source, partial):
            source = source.func
        try:
            if not inspect.isroutine(source):
                source = getattr(source, "__init__" if isinstance(source, type) else "__call__")
            return get_type_hints(source, include_extras=True)
        except (NameError, TypeError, AttributeError, SyntaxError) as error:
            raise ConfigError(
                f"cannot read the annotations of {self.name}: {error}. "
                "Each type must be visible at the top level of its module"
            ) from None

    @cached_property
    def dependencies(self) -> dict[str, Callable[..., Any]]:
        """By the parameters that they fill."""
        return {
            name: each.function
            for name, parameter in self._parameters.items()
            for each in (*getattr(self._hints.get(name), "__metadata__", ()), parameter.default)
            if isinstance(each, Dependency)
        }

    @cached_property
    def is_supplied(self) -> bool:
        """Whether it takes anything that no message carries."""
        return any(self._supplied)

    @cached_property
    def context_parameter(self) -> str | None:
        wanting = (n for n in self._parameters if self._hints.get(n) in (Context, Context | None))
        return next(wanting, None)

    @cached_property
    def transaction_parameter(self) -> str | None:
        """The one that asks for the inbox's transaction."""
        own = (name for name in self._parameters if name not in self.dependencies)
        return next((name for name in own if _connection_kind(self._hints.get(name))), None)

    @cached_property
    def transaction_is_async(self) -> bool:
        return (
            _connection_kind(self._hints.get(self.transaction_parameter or "")) == "AsyncConnection"
        )

    @cached_property
    def transaction_is_djangos(self) -> bool:
        return _connection_kind(self._hints.get(self.transaction_parameter or "")) == "Django"

    @cached_property
    def runs_on_loop(self) -> bool:
        is_async = inspect.iscoroutinefunction(self.function)
        if self.transaction_parameter is None:
            return is_async
        if is_async and self.transaction_is_djangos:
            raise ConfigError(f"{self.name} takes Django's connection, so it cannot be async")
        if is_async != self.transaction_is_async and not hasattr(self.function, "__wrapped__"):
            raise ConfigError(
                f"{self.name}: async handlers take an AsyncConnection, plain ones a Connection"
            )
        return self.transaction_is_async

    @cached_property
    def _supplied(self) -> tuple[str | None, ...]:
        return self.context_parameter, self.transaction_parameter, *self.dependencies

    @cached_property
    def converters(self) -> dict[str, _json.Converter]:
        """By name, for the parameters that a message fills."""
        return {
            name: self._checked(name, f"parameter {name!r}")
            for name, parameter in self._parameters.items()
            if name not in self._supplied and parameter.kind is not _KINDS.VAR_KEYWORD
        }

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset(
            name
            for name in self.converters
            if name not in self.defaults
            and (name in self._fields or self._parameters[name].default is _KINDS.empty)
        )

    @cached_property
    def _fields(self) -> dict[str, _json.Declared]:
        found = {
            name: _json.declared(self._hints.get(name, Any), p.default, p.default is not p.empty)
            for name, p in self._parameters.items()
            if name not in self._supplied
        }
        return {name: field for name, field in found.items() if field is not None}

    @cached_property
    def defaults(self) -> dict[str, Callable[[dict[str, Any]], Any]]:
        """Those that a ``Field`` gives, which Python would not supply."""
        return {name: each.default for name, each in self._fields.items() if each.default}

    @cached_property
    def projectors(self) -> dict[str | None, _json.Projector]:
        """For the parameters that hold records. That of ``**kwargs`` is under None."""
        _ = self.converters, self.other_converter  # which refuse a type that JSON cannot carry
        found = {
            None if each.kind is _KINDS.VAR_KEYWORD else name: _json.projector(
                self.annotation(name)
            )
            for name, each in self._parameters.items()
            if name not in self._supplied
        }
        return {name: project for name, project in found.items() if project is not None}

    @cached_property
    def texts(self) -> list[tuple[str, type]]:
        """The parameters that are ``str`` or ``bytes``."""
        annotated = ((name, self.annotation(name)) for name in self.converters)
        return [(name, kind) for name, kind in annotated if kind is str or kind is bytes]

    @cached_property
    def result_projector(self) -> _json.Projector | None:
        _ = self.result_converter  # which refuses a type that JSON cannot carry
        return _json.projector(self.annotation("return"))

    @cached_property
    def other_converter(self) -> _json.Converter | None:
        """That of ``**kwargs``, or None if it has none."""
        rest = (n for n, each in self._parameters.items() if each.kind is _KINDS.VAR_KEYWORD)
        return next((self._checked(name, f"**{name}") for name in rest), None)

    @cached_property
    def result_converter(self) -> _json.Converter:
        return self._checked("return", "the result")

    def annotation(self, name: str) -> Any:
        field = self._fields.get(name)
        return self._hints.get(name, Any) if field is None else field.annotation

    def check(self) -> None:
        """Raise ``ConfigError`` now, where the first message would have."""
        if not self._provides:
            _ = self.converters, self.other_converter, self.runs_on_loop
            return
        for name, each in self._parameters.items():
            is_rest = each.kind in (_KINDS.VAR_POSITIONAL, _KINDS.VAR_KEYWORD)
            if name not in self._supplied and each.default is each.empty and not is_rest:
                raise ConfigError(
                    f"the dependency {self.name} takes {name!r}, which nothing gives it. It can "
                    "take a moorline.Context, the inbox's transaction and other dependencies"
                )

    def bind(self, values: Mapping[str, Any], reread: _json.Reread | None = None) -> dict[str, Any]:
        """JSON values as keyword arguments. Raises ``Malformed``."""
        arguments: dict[str, Any] = {}
        verbatim: dict[str, Any] = {}
        for name, value in values.items():
            convert = self.converters.get(name, self.other_converter)
            if convert is None or name in self._supplied:
                takes = ", ".join(self.converters) or "none"
                hint = f". For the option, use client(..., {name}=)" * (name in _CLIENT_OPTIONS)
                raise _json.Malformed(f"unexpected argument {name!r}; it takes {takes}{hint}")
            try:
                arguments[name] = convert(value, partial(_reread, verbatim, values, reread, name))
            except _json.Malformed as error:
                raise _json.Malformed(f"argument {name!r}: {error}") from None
        if not values.keys() >= self.required:
            raise _json.Malformed(f"missing argument {min(self.required - values.keys())!r}")
        if self.defaults:
            self.add_defaults(arguments)
        return arguments

    def add_defaults(self, arguments: dict[str, Any]) -> None:
        """Raises ``Malformed``."""
        for name, make in self.defaults.items():
            if name not in arguments:
                try:
                    arguments[name] = make(arguments)
                except Exception as error:
                    raise _json.Malformed(f"the default of {name!r}: {summary_of(error)}") from None

    def project(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments with only their annotated types' fields. Raises ``NotSent``."""
        projected = {}
        for name, value in arguments.items():
            project = self.projectors.get(name if name in self.converters else None)
            projected[name] = value if project is None else project(value)
        return projected

    def by_name(self, values: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        """Give names to arguments that a caller passed by position. Raises ``Malformed``."""
        arguments = dict(zip(self.converters, values, strict=False))
        if len(arguments) < len(values) or arguments.keys() & named.keys():
            raise _json.Malformed(
                f"too many arguments; it takes {', '.join(self.converters) or 'none'}"
            )
        return arguments | named

    def _checked(self, name: str, what: str) -> _json.Converter:
        return self._converter(self.annotation(name), f"{what} of {self.name}")


class BatchSignature(Signature):
    """It takes a list, and describes one item: each event is checked and converted by itself."""

    def annotation(self, name: str) -> Any:
        whole = self._hints.get(name, list)
        if whole is Any:
            return Any
        if (get_origin(whole) or whole) not in (list, Sequence, Collection, Iterable):
            raise ConfigError(
                f"{self.name} has batch=, so {name!r} gets a list: annotate it as list[...]"
            )
        return next(iter(get_args(whole)), Any)

    def check(self) -> None:
        _ = self.runs_on_loop
        if not self.converters:
            raise ConfigError(f"{self.name} has batch=, so it needs a parameter for the list")


def _parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # one that is built in, such as dict
        return {}


def _name_within(function: object) -> str:
    """Its ``repr`` could have an address, or the arguments of a ``partial``."""
    inner = getattr(function, "func", None)
    return getattr(inner, "__qualname__", None) or type(function).__qualname__


def _connection_kind(annotation: object) -> str | None:
    """Recognised by name, since SQLAlchemy and Django are extras."""
    if isinstance(annotation, type) and annotation.__module__ == "django.db.backends.base.base":
        return "Django"
    if not isinstance(annotation, type) or not annotation.__module__.startswith("sqlalchemy."):
        return None
    if annotation.__name__ not in ("Connection", "AsyncConnection"):
        raise ConfigError(
            f"a handler cannot take SQLAlchemy's {annotation.__name__}: annotate a Connection or "
            "an AsyncConnection, and bind a session to that"
        )
    return annotation.__name__


def _reread(
    cache: dict[str, Any], values: Mapping[str, Any], reread: _json.Reread | None, name: str
) -> Any:
    """It parses once, however many arguments ask."""
    if not cache:
        cache.update(reread() if reread else _json.decode(_json.dumps(values), verbatim=True))
    return cache[name]
