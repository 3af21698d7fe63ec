"""Changes to the code, for ``--reload``."""

import logging
from collections.abc import AsyncIterator, Collection
from pathlib import Path

from moorline._errors import ConfigError, MissingExtra

try:
    import watchfiles
except ModuleNotFoundError:
    raise MissingExtra("watchfiles", "reload") from None

_TICK = 200  # milliseconds for which its thread may hold up the exit


async def changes(folders: Collection[Path]) -> AsyncIterator[str]:
    """The name of a Python file, for each burst of changes."""
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    python = watchfiles.PythonFilter()

    def is_code(change: watchfiles.Change, path: str) -> bool:
        # A project may itself lie in a folder that the filter passes over, such as site-packages.
        inside = (Path(path).relative_to(f) for f in folders if Path(path).is_relative_to(f))
        return any(python(change, str(each)) for each in inside)

    try:
        async for burst in watchfiles.awatch(
            *folders, watch_filter=is_code, ignore_permission_denied=True, rust_timeout=_TICK
        ):
            yield min(path for _, path in burst)
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"cannot watch {', '.join(map(str, folders))}: {error}") from None
