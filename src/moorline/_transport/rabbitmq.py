"""What RabbitMQ's refusals mean, in either protocol."""

from moorline._transport.interface import Conflict, Forbidden, NotFound, Refused

# RabbitMQ gives one code to several causes, and only its text tells them apart.
_CURES = {
    "inequivalent arg": (
        "It exists with other attributes. Use another name, or drain and delete it; "
        "moorline never deletes what others may share"
    ),
    "delivery acknowledgement": (
        "A message was held for longer than the broker's consumer_timeout. Raise that setting, "
        "a consumer-timeout policy, or consumer_timeout= of the subscription or service"
    ),
    "'#' wildcards": "From RabbitMQ 4.3.5 a pattern may have two # at most",
    "is deprecated": "Stop asking for that feature, or permit it under deprecated_features",
    "refused for user": "Grant the user that permission with rabbitmqctl set_permissions",
}

VHOST_CURE = "Check the virtual host, which is the URL's path, and the user's permissions on it"


def cure_for(text: str) -> str | None:
    return next((cure for sign, cure in _CURES.items() if sign in text), None)


def refusal(text: str, forbidden: bool = False) -> Refused:
    kind = Forbidden if forbidden else Conflict if "inequivalent arg" in text else Refused
    return kind(text, cure_for(text))


def not_found(text: str) -> NotFound:
    fault = NotFound(text)
    fault.is_passing = not text.removeprefix("NOT_FOUND - ").startswith(("no queue", "no exchange"))
    return fault
