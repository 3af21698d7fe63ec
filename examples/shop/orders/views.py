import json

from django.db import transaction
from django.forms import modelform_factory
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.http import require_http_methods

import moorline.django
from orders.models import Order

OrderForm = modelform_factory(Order, fields=["item", "cents"])


@require_http_methods(["PUT"])
@transaction.atomic
def place(request: HttpRequest, id: int) -> JsonResponse:
    """The client chooses the id, so that it can safely ask again after an error."""
    try:
        form = OrderForm(dict(json.loads(request.body)))
    except (TypeError, ValueError):
        return JsonResponse({"error": "expected a JSON object"}, status=400)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    _, is_new = Order.objects.get_or_create(id=id, defaults=form.cleaned_data)
    if is_new:  # require_subscriber holds it back until billing has run for the first time
        moorline.django.publish("order.placed", id, require_subscriber=True)
    return JsonResponse({"id": id}, status=201 if is_new else 200)


urlpatterns = [path("orders/<int:id>", place)]
