"""The commands' log: lines of text, or one JSON object a line."""

import json
import logging
import os
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime

from moorline._cli.output import complain, printable
from moorline._handling import current

log = logging.getLogger("moorline")

_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class JsonFormatter(logging.Formatter):
    """It reads the ids from context variables, so it must run in the context that logged."""

    in_use = False

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, object] = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname,
            "logger": record.name,
            "message": _message(record),
            "pid": record.process,
        }
        if (handled := current.handled.get()) is not None and handled.message_id is not None:
            fields["message_id"] = handled.message_id
        fields |= _trace_ids()
        if record.exc_info and record.exc_info[0]:
            fields["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            fields["stack"] = record.stack_info
        for name, value in vars(record).items():
            if name not in _NOT_EXTRA:
                fields[f"extra_{name}" if name in fields else str(name)] = _plain(value)
        return json.dumps(fields, separators=(",", ":"))


def start(level: int | str, form: str = "text", *, with_pid: bool = False) -> None:
    """Text gives way to logging that the application has set up. JSON takes over its console."""
    if form == "text":
        name = "%(name)s[%(process)d]" if with_pid else "%(name)s"
        logging.basicConfig(level=level, format=f"%(asctime)s %(levelname)s {name}: %(message)s")
        return
    root = logging.getLogger()
    root.setLevel(level)
    if not _consoles(root):
        root.addHandler(logging.StreamHandler())
    for logger in (root, *root.manager.loggerDict.values()):
        for handler in _consoles(logger):
            handler.setFormatter(JsonFormatter())
    JsonFormatter.in_use = True
    logging.captureWarnings(True)
    sys.excepthook = lambda *error: log.critical("uncaught exception", exc_info=error)
    threading.excepthook = _thread_failed


def last_words(text: str) -> None:
    """Why the process ends, whatever the level, and even if a stuck thread has the log's lock."""
    if JsonFormatter.in_use:
        record = logging.LogRecord(log.name, logging.ERROR, "", 0, text, None, None)
        line = JsonFormatter().format(record)
    else:
        line = f"moorline: {printable(text)}"
    with suppress(OSError):
        os.write(2, f"{line}\n".encode())


def fail(text: str) -> None:
    (last_words if JsonFormatter.in_use else complain)(text)


def _consoles(logger: object) -> list[logging.Handler]:
    return [
        each
        for each in getattr(logger, "handlers", ())
        if isinstance(each, logging.StreamHandler) and each.stream in (sys.stdout, sys.stderr)
    ]


def _thread_failed(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        name = failure.thread and failure.thread.name
        log.error("uncaught exception in thread %s", name, exc_info=failure.exc_value)


def _message(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except Exception:  # logging would print its complaint as several lines of text
        return f"{_plain(record.msg)} % {_plain(record.args)}"


def _trace_ids() -> dict[str, str]:
    # There is no span unless somebody has imported the API, and has finished doing so.
    current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if current_span is None or not (span := current_span().get_span_context()).is_valid:
        return {}
    return {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"}


def _plain(value: object) -> object:
    """``value`` as JSON can hold it. No value may cost the line that it is in."""
    with suppress(Exception):
        return json.loads(json.dumps(value, default=str, allow_nan=False))
    with suppress(Exception):
        return repr(value)
    return object.__repr__(value)
