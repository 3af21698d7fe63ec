"""The service that charges orders, with Django's ORM."""

from api import Charged, Forbidden, NotCharged, authenticate
from django.db.models import Sum

import moorline
import moorline.django
from orders.models import Charge, Order

LIMIT = 100_000

billing = moorline.Service("billing")
billing.middleware(authenticate)


@billing.on(
    "order.placed", timeout=60, retry=moorline.Retry(never=[Order.DoesNotExist], jitter=0.2)
)
def charge(id: int, db: moorline.django.Connection) -> None:
    """Taking ``db`` commits the charge, its event and the inbox's record together."""
    order = Order.objects.get(id=id)
    if order.cents > LIMIT:
        raise moorline.GiveUp(f"order {id} is over the limit, and needs a person's approval")
    Charge.objects.create(order=order, cents=order.cents)
    moorline.django.publish("order.charged", Charged(id, order.item), require_subscriber=True)


@billing.method(idempotent=True, raises=[Forbidden, NotCharged], timeout=5)
def receipt(order: int) -> int:
    cents = Charge.objects.filter(order=order).aggregate(total=Sum("cents"))["total"]
    if cents is None:
        raise NotCharged(order)
    return cents
