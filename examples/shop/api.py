"""What the services and their callers share."""

import os
from dataclasses import dataclass
from secrets import compare_digest

import moorline

TOKEN = os.environ["SHOP_TOKEN"].encode()


class Forbidden(Exception):
    pass


@dataclass
class NotCharged(Exception):
    order: int


@dataclass
class Charged:
    order: int
    item: str


def authenticate(context: moorline.Context, call_next):
    """A middleware. Events come from the shop itself, and carry no token."""
    token = str(context.request_context.get("token", ""))
    if context.kind != "event" and not compare_digest(token.encode(), TOKEN):
        raise Forbidden
    return call_next()


# A stub, so that billing's callers need not set Django up.
billing = moorline.Service("billing")


@billing.method(idempotent=True, raises=[Forbidden, NotCharged])
def receipt(order: int) -> int: ...
