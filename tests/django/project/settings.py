"""Each test gives the databases' URLs, and any other settings, in the environment."""

import json
import os

import pymysql
import sqlalchemy as sa

pymysql.install_as_MySQLdb()


def database(text):
    url = sa.make_url(text)
    backend = {"sqlite": "sqlite3", "mariadb": "mysql"}.get(url.get_backend_name(), "postgresql")
    parts = {"NAME": url.database, "USER": url.username, "PASSWORD": url.password}
    parts |= {"HOST": url.host, "PORT": url.port, "ENGINE": f"django.db.backends.{backend}"}
    given = {name: value for name, value in parts.items() if value}
    return given | json.loads(os.environ.get("DATABASE_SETTINGS", "{}"))


DATABASES = {alias: database(url) for alias, url in json.loads(os.environ["DATABASES"]).items()}
INSTALLED_APPS = ["moorline.django", "tests.django.project"]
ROOT_URLCONF = "tests.django.project.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
ALLOWED_HOSTS = ["127.0.0.1", "testserver"]
SECRET_KEY = "for tests"
globals().update(json.loads(os.environ.get("SETTINGS", "{}")))
