import os

from django.db import transaction
from django.http import JsonResponse
from django.urls import path

import moorline.django
from tests.django.project.models import Entry


@transaction.atomic
def enter(request, number):
    """Odd numbers are rolled back."""
    Entry.objects.create(number=number)
    id = moorline.django.publish("entered", number)
    transaction.set_rollback(number % 2 == 1)
    return JsonResponse({"pid": os.getpid(), "id": id})


async def announce(request, number):
    await moorline.django.apublish("announced", number)
    await moorline.django.asend(number, queue="legacy")
    return JsonResponse({})


urlpatterns = [path("enter/<int:number>", enter), path("announce/<int:number>", announce)]
