"""The web console. Its pages show what the commands show, through the same code."""

from moorline._errors import MissingExtra

try:
    import aiohttp  # noqa: F401
    import jinja2  # noqa: F401
except ImportError as error:
    raise MissingExtra(error.name or "aiohttp", "console") from None
