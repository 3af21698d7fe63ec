"""Renews an OAuth 2 token on the open connection, which the broker would end at its expiry."""

import asyncio
import base64
import logging
import time
from collections.abc import Awaitable, Callable

import msgspec

from moorline._core.settings import Login
from moorline._errors import ConfigError
from moorline._transport.interface import Connection, Fault, Refused

log = logging.getLogger("moorline")

_SHORTEST, _LONGEST = 1.0, 300.0  # the longest also bounds the harm of a clock that is behind
_ONCE_EXPIRED = 5.0


class _Claims(msgspec.Struct):
    exp: float
    iat: float = 0.0


def pause_for(password: str, now: float) -> float | None:
    """Seconds until a new one is to be asked for. None unless it is a JWT that expires."""
    try:
        _, payload, _ = password.split(".")
        claims = msgspec.json.decode(base64.urlsafe_b64decode(payload + "=="), type=_Claims)
    except (ValueError, msgspec.DecodeError):
        return None
    left = claims.exp - max(now, claims.iat)
    if left <= 0:  # or this host's clock is ahead
        left = min(2 * _ONCE_EXPIRED, claims.exp - claims.iat)
    return min(_LONGEST, max(_SHORTEST, left / 2))


async def keep_renewed(
    connection: Connection,
    token: str,
    fetch: Callable[[], Awaitable[Login | None]],
    timeout: float,
) -> None:
    """Until the connection closes."""
    complained = False
    while (pause := pause_for(token, time.time())) is not None:
        if (await asyncio.wait([connection.closed], timeout=pause))[0]:
            return
        try:
            async with asyncio.timeout(timeout):
                if (login := await fetch()) is not None and login[1] != token:
                    await connection.renew(login[1])
                    token, complained = login[1], False
        except (ConfigError, Fault, TimeoutError) as error:
            if not complained and not connection.closed.done():
                why = error.reason if isinstance(error, Refused) else str(error) or "no answer"
                log.warning("cannot renew the token yet: %s", why)
                complained = True
