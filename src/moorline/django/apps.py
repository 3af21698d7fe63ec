from django.apps import AppConfig

from moorline.django import _settings


class MoorlineConfig(AppConfig):
    name = "moorline.django"
    label = verbose_name = "moorline"

    def ready(self) -> None:
        _settings.read()  # so that a mistake shows at the start, and not in a request
