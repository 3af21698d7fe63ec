"""A Django app: the outbox in ``atomic()``, the inbox with the ORM, and ``manage.py moorline``."""

from moorline._errors import MissingExtra

try:
    import sqlalchemy  # noqa: F401
    from django.db.backends.base.base import BaseDatabaseWrapper as Connection
except ImportError as error:
    raise MissingExtra(error.name or "Django", "django") from None

from moorline.django._outbox import apublish, asend, publish, send
from moorline.django._settings import database_url

__all__ = ["Connection", "apublish", "asend", "database_url", "publish", "send"]
