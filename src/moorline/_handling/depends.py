"""How a handler asks for something that no message carries."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from moorline._errors import ConfigError

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Dependency:
    function: Callable[..., Any]


@overload
def Depends(function: type[T], /) -> T: ...
@overload
def Depends(function: Callable[..., AsyncIterator[T]], /) -> T: ...
@overload
def Depends(function: Callable[..., Iterator[T]], /) -> T: ...
@overload
def Depends(function: Callable[..., Awaitable[T]], /) -> T: ...
@overload
def Depends(function: Callable[..., T], /) -> T: ...
def Depends(function: Callable[..., Any], /) -> Any:
    """As a parameter's default, or in ``Annotated``: it gets what ``function`` returns or yields.

    As a default, type checkers leave the parameter out of a call by function.
    """
    if not callable(function):
        raise ConfigError(
            f"Depends takes a function, without calling it, and not {function!r:.100}"
        )
    return Dependency(function)
