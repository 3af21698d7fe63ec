"""A service: named methods, event handlers and schedules. It does nothing until a bus serves it."""

import hashlib
import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, overload

from moorline._codecs import CodecLike, MessageCodec, lookup
from moorline._core import versions
from moorline._core.failures import class_name
from moorline._core.numbers import seconds, whole_number
from moorline._core.topics import check_name, check_pattern
from moorline._errors import ConfigError, MoorlineError
from moorline._handling.limits import BATCH_WAIT, ConsumerLimits
from moorline._handling.methods import Method, name_of, remember
from moorline._handling.middleware import Middleware, is_async
from moorline._handling.retry import Retry, exception_classes
from moorline._handling.signature import BatchSignature, Signature

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

    from moorline._handling.timetable import Schedule, Timetable

F = TypeVar("F", bound=Callable[..., Any])

_MAX_PARTITIONS = 256
_MAX_BATCH = 10_000


@dataclass(frozen=True, slots=True)
class EventHandler:
    name: str
    signature: Signature
    patterns: tuple[str, ...]
    retry: Retry
    limits: ConsumerLimits
    ordered: bool | Callable[[Any], Hashable]
    single_active: bool
    codec: MessageCodec
    timeout: float | None
    partitions: int = 0


class _SubscriptionOptions(TypedDict, total=False):
    codec: CodecLike
    retry: Retry
    concurrency: int | None
    prefetch: int | None
    ordered: bool | Callable[[Any], Hashable]
    consumer_timeout: float | None
    timeout: float | None
    batch: int | None
    batch_wait: float | None
    rate: float | None


class _MethodOptions(TypedDict, total=False):
    name: str | None
    idempotent: bool
    version: str | None
    namespace: str | None
    raises: Sequence[type[Exception]]
    timeout: float | None
    retry: Retry | None


class Service:
    """``concurrency`` bounds the methods running at once, and is each subscription's default.

    ``lifespan`` is called with the bus, and gives an async context manager that is entered before
    the first message and left after the last.
    """

    def __init__(
        self,
        name: str,
        *,
        concurrency: int = 64,
        prefetch: int | None = None,
        consumer_timeout: float | None = None,
        version: str = versions.DEFAULT,
        namespace: str | None = None,
        lifespan: Callable[[Any], AbstractAsyncContextManager[object]] | None = None,
    ) -> None:
        self.name = check_name("service", name)
        self.limits = ConsumerLimits(concurrency, prefetch, consumer_timeout)
        self.version = versions.check(version)
        self.namespace = namespace
        self.lifespan = lifespan
        self.methods: dict[str, list[Method]] = {}
        self.handlers: dict[str, EventHandler] = {}
        self.consumers: dict[str, list[EventHandler]] = {}  # by foreign queue
        self.schedules: dict[str, Schedule] = {}
        self.middlewares: list[Middleware] = []
        #: Replaced at each change, which is how workers notice one.
        self.overrides: Mapping[Callable[..., Any], Callable[..., Any]] = {}

    def __repr__(self) -> str:
        return f"Service({self.name!r})"

    @property
    def signatures(self) -> dict[Signature, float | None]:
        """Those of all its handlers, each with its time limit."""
        every: list[Method | EventHandler | Schedule] = [*chain(*self.methods.values())]
        every += *self.event_handlers, *self.schedules.values()
        return {each.signature: each.timeout for each in every}

    @property
    def takes_joined_calls(self) -> bool:
        """Not if it runs them in the order of its queue."""
        return bool(self.methods) and self.limits.concurrency > 1

    @property
    def has_idempotent_methods(self) -> bool:
        return any(each.idempotent for each in chain(*self.methods.values()))

    @property
    def longest_consumer_timeout(self) -> float | None:
        limits = self.limits, *(each.limits for each in self.event_handlers)
        return max(each.consumer_timeout or 0 for each in limits) or None

    @property
    def event_handlers(self) -> list[EventHandler]:
        return [*self.handlers.values(), *chain(*self.consumers.values())]

    def middleware(self, function: F, /) -> F:
        """Run ``function(context, call_next)`` around every handler. The first is the outermost."""
        self.middlewares.append(Middleware.of(function, "context"))
        return function

    @contextmanager
    def override(
        self, dependency: Callable[..., Any], replacement: Callable[..., Any]
    ) -> Iterator[None]:
        """For tests: meanwhile, ``replacement`` is called in place of the dependency."""
        if not callable(replacement):
            raise ConfigError("a dependency's replacement is a function, as in lambda: fake")
        Signature(replacement, provides=True).check()
        before, self.overrides = self.overrides, {**self.overrides, dependency: replacement}
        try:
            yield
        finally:
            self.overrides = before

    @overload
    def method(self, function: F, /, **options: Unpack[_MethodOptions]) -> F: ...
    @overload
    def method(self, /, **options: Unpack[_MethodOptions]) -> Callable[[F], F]: ...

    def method(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        idempotent: bool = False,
        version: str | None = None,
        namespace: str | None = None,
        raises: Sequence[type[Exception]] = (),
        timeout: float | None = None,
        retry: Retry | None = None,
    ) -> Callable[..., Any]:
        """Answer calls and casts with a function, which never runs twice for one request.

        An ``idempotent`` one may, and in return no broker fault or worker crash fails its calls.
        """
        declared = exception_classes("raises", raises)
        if len(set(map(class_name, declared))) < len(set(declared)):
            raise ConfigError("raises has two classes of one name, which a caller could not tell")
        if any(issubclass(each, MoorlineError) for each in declared):
            raise ConfigError("raises cannot have moorline's errors, which tell a caller what ran")
        if retry is not None and not (idempotent and isinstance(retry, Retry)):
            raise ConfigError("retry takes a moorline.Retry, and needs idempotent=True")
        limit = None if timeout is None else seconds("timeout", timeout)

        def register(function: F) -> F:
            method = Method(
                check_name("method", name or name_of(function), 255),
                Signature(function),
                idempotent,
                versions.check(self.version if version is None else version),
                self.namespace if namespace is None else namespace,
                declared,
                limit,
                retry,
            )
            same_name = self.methods.setdefault(method.name, [])
            if any(each.variant == method.variant for each in same_name):
                raise ConfigError(
                    f"{self.name} already has a method {method.name!r} in this namespace and "
                    "major version"
                )
            same_name.append(method)
            remember(function, self.name, method)
            return function

        return register if function is None else register(function)

    def on(
        self,
        *patterns: str,
        name: str | None = None,
        single_active: bool = False,
        partitions: int | None = None,
        **options: Unpack[_SubscriptionOptions],
    ) -> Callable[[F], F]:
        """Handle the events that match any of ``patterns``, at least once each.

        The subscription's durable queue is named after the function, unless ``name`` is given.
        With ``ordered``, events that share a key run one after another: the key is the
        publisher's, or what a function makes of the payload. One worker at a time handles them
        all, unless ``partitions`` shares the keys out.
        With ``batch``, the function takes a list of payloads. ``rate`` bounds its starts a second.
        """
        if not patterns or callable(patterns[0]):
            raise ConfigError('on() needs a pattern, as in @service.on("order.*")')
        if partitions is not None and not options.get("ordered"):
            raise ConfigError("partitions needs ordered: without it, all workers share the events")
        if partitions is not None and single_active:
            raise ConfigError("partitions shares events among workers, which single_active forbids")
        count = 0 if partitions is None else whole_number("partitions", partitions, _MAX_PARTITIONS)
        make = self._handler_maker(patterns, single_active, **options)

        def register(function: F) -> F:
            label = _queue_label("subscription", name or name_of(function))
            if label in self.handlers:
                raise ConfigError(
                    f"{self.name} already has a subscription {label!r}. Give several patterns to "
                    "one on(), or give this one another name="
                )
            self.handlers[label] = replace(make(label, function), partitions=count)
            return function

        return register

    def consume(
        self, queue: str, *patterns: str, **options: Unpack[_SubscriptionOptions]
    ) -> Callable[[F], F]:
        """Handle the messages of a queue that exists, at least once each, declaring nothing on it.

        Several functions can share a queue: a message goes to the first whose ``patterns`` match
        its name. Without any, a function takes every message, or the Celery task of its own name.
        """
        if (
            not isinstance(queue, str)
            or not queue.isprintable()
            or not 0 < len(queue.encode()) < 256
        ):
            raise ConfigError(
                'consume() needs a queue of 1 to 255 bytes, as in @service.consume("orders")'
            )
        make = self._handler_maker(patterns, False, **options)

        def register(function: F) -> F:
            handler, others = make(label_of(queue), function), self.consumers.get(queue, [])
            if not patterns:
                is_task = handler.codec.is_for_tasks
                pattern = f"{function.__module__}.{name_of(function)}" if is_task else "#"
                handler = replace(handler, patterns=(pattern,))
            for other in others:
                _check_sharing(queue, other, handler)
            self.consumers[queue] = [*others, handler]
            return function

        return register

    def every(
        self, seconds: float, *, name: str | None = None, timeout: float | None = None
    ) -> Callable[[F], F]:
        """Run a function at each multiple of ``seconds``, in one of the service's workers.

        No tick runs twice, even if it fails, and a run waits for the end of the one before.
        """
        from moorline._handling.timetable import Interval  # only for those who use it

        return self._scheduled(Interval(seconds), name, timeout)

    def cron(
        self,
        expression: str,
        *,
        tz: "str | ZoneInfo" = "UTC",
        name: str | None = None,
        timeout: float | None = None,
    ) -> Callable[[F], F]:
        """As ``every``, at the times of a five-field cron expression in the zone ``tz``."""
        from moorline._handling.timetable import Cron

        return self._scheduled(Cron(expression, tz), name, timeout)

    def _scheduled(
        self, timetable: "Timetable", name: str | None, timeout: float | None
    ) -> Callable[[F], F]:
        from moorline._handling.timetable import Schedule

        limit = None if timeout is None else seconds("timeout", timeout)

        def register(function: F) -> F:
            label = _queue_label("schedule", name or name_of(function))
            if label in self.schedules:
                raise ConfigError(f"{self.name} already has a schedule {label!r}: give it a name=")
            self.schedules[label] = Schedule(label, Signature(function), timetable, limit)
            return function

        return register

    def _handler_maker(
        self,
        patterns: tuple[str, ...],
        single_active: bool,
        *,
        codec: CodecLike = "json",
        retry: Retry = Retry(),  # noqa: B008, RUF100 (it is frozen)
        concurrency: int | None = None,
        prefetch: int | None = None,
        ordered: bool | Callable[[Any], Hashable] = False,
        consumer_timeout: float | None = None,
        timeout: float | None = None,
        batch: int | None = None,
        batch_wait: float | None = None,
        rate: float | None = None,
    ) -> Callable[[str, Callable[..., Any]], EventHandler]:
        """Checks the options at once, before there is a name and a function."""
        if not isinstance(retry, Retry):
            raise ConfigError("retry takes a moorline.Retry, as in Retry(attempts=5)")
        if not isinstance(ordered, bool) and not _is_key_function(ordered):
            raise ConfigError("ordered takes True, or a plain function from the payload to its key")
        if batch is not None:
            whole_number("batch", batch, _MAX_BATCH)
            if lookup(codec).is_for_tasks:
                raise ConfigError("batch does not go with Celery's tasks: each has its own result")
        elif batch_wait is not None:
            raise ConfigError("batch_wait needs batch=")
        if concurrency is None:
            concurrency = self.limits.concurrency
            if batch is not None:  # as many events at once, but one batch fills while another runs
                concurrency = min(concurrency, max(2, concurrency // batch))
            elif prefetch is None and rate is None:
                prefetch = self.limits.prefetch
        if consumer_timeout is None:
            consumer_timeout = self.limits.consumer_timeout
        wait = BATCH_WAIT if batch_wait is None else batch_wait
        limits = ConsumerLimits(concurrency, prefetch, consumer_timeout, batch, wait, rate)
        limit = None if timeout is None else seconds("timeout", timeout)
        checked, found = tuple(map(check_pattern, patterns)), lookup(codec)
        return lambda name, function: EventHandler(
            name,
            (BatchSignature if batch else Signature)(function, found.converter),
            checked,
            retry,
            limits,
            ordered,
            single_active,
            found,
            limit,
        )


def _queue_label(kind: str, name: str) -> str:
    if "." in check_name(kind, name):  # service a.b with c would share a queue with a with b.c
        raise ConfigError(f"{name!r} cannot be a {kind} name: it has a dot")
    return name


def _is_key_function(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except ValueError:  # one that is built in, such as an itemgetter
        pass
    except TypeError:
        return False
    return not is_async(function)


def label_of(queue: str) -> str:
    """Stands for a foreign queue in the names of others, as a subscription's name does."""
    readable = re.sub(r"[^A-Za-z0-9_]", "_", queue)[:80]
    return f"{readable}-{hashlib.sha256(queue.encode()).hexdigest()[:8]}"


def _check_sharing(queue: str, earlier: EventHandler, later: EventHandler) -> None:
    names = f"{earlier.signature.name} and {later.signature.name} both consume {queue!r}"
    if "#" in earlier.patterns or set(earlier.patterns) & set(later.patterns):
        raise ConfigError(f"{names}, and the first takes the same messages. Give each its patterns")
    if (earlier.codec, earlier.limits, earlier.ordered) != (
        later.codec,
        later.limits,
        later.ordered,
    ):
        raise ConfigError(f"{names}, so of their options only retry and timeout may differ")
