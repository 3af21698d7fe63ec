"""What moorline takes from Django's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import sqlalchemy as sa
from django.conf import settings

from moorline._core.numbers import whole_number
from moorline._core.settings import DEFAULT_MESSAGE_SIZE
from moorline._database.django_urls import url_of
from moorline._errors import ConfigError

_DEFAULTS = {"URL": None, "INBOX": None, "MAX_MESSAGE_SIZE": DEFAULT_MESSAGE_SIZE}


@dataclass(frozen=True, slots=True)
class Settings:
    url: str | None = field(repr=False)
    inbox: str | None
    max_message_size: int


def read() -> Settings:
    given = getattr(settings, "MOORLINE", {})
    if not isinstance(given, Mapping) or not given.keys() <= _DEFAULTS.keys():
        raise ConfigError(f"the setting MOORLINE is a dict that may have {', '.join(_DEFAULTS)}")
    url, inbox, size = (given.get(key, default) for key, default in _DEFAULTS.items())
    if not isinstance(url, str | None):
        raise ConfigError(f"MOORLINE['URL'] is the broker's URL, not {type(url).__name__}")
    if inbox not in (None, *settings.DATABASES):
        raise ConfigError(
            f"MOORLINE['INBOX'] is an alias in DATABASES: {', '.join(settings.DATABASES)}"
        )
    return Settings(url, inbox, whole_number("MOORLINE['MAX_MESSAGE_SIZE']", size, 2**29))


def database_url(using: str = "default") -> sa.URL:
    """That of one of Django's databases, for ``bus.serve(inbox=)``, ``Inbox`` and ``Outbox``."""
    return url_of(using)
