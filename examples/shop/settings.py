import os

INSTALLED_APPS = ["moorline.django", "orders"]
MOORLINE = {"URL": os.environ["MOORLINE_URL"], "INBOX": "default"}

# PostgreSQL's client reads PGHOST, PGPORT, PGUSER and PGPASSWORD by itself.
DATABASES = {
    "default": {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
}
ROOT_URLCONF = "orders.views"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
