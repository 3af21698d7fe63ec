"""Which of a connection's sessions each sender, receiver or job is on.

Proton gives a session's channel number to the next as soon as it has sent the end, and RabbitMQ
loses a begin that comes before its own end. So a session is ended only after the broker has shown,
by answering its begin and detaching its links, that it is awake, and none begins while one is
ending.

If the last reference to a link is also the last to its freed session, Proton frees the link twice.
So a session is freed only after every owner that had links on it has been garbage collected.
"""

import asyncio
import weakref
from collections import Counter, deque
from typing import Any

import proton

_MOST = 1024


class Sessions:
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._users: dict[Any, set[object]] = {}  # owners, and links until they are detached
        self._ending: set[Any] = set()
        self._ended = asyncio.Event()
        self._references: Counter[Any] = Counter()  # one for each owner, and one until it ends
        self._released: deque[Any] = deque()  # the garbage collector runs in any thread

    async def wait_none_ending(self) -> None:
        while self._ending:
            self._ended.clear()
            await self._ended.wait()

    def join(self, owner: object) -> Any:
        self.add(session := self._choose(), owner)
        self._references[session] += 1
        weakref.finalize(owner, self._released.append, session)
        return session

    def free_unused(self) -> None:
        while self._released:
            self._references[session := self._released.popleft()] -= 1
            if not self._references[session]:
                del self._references[session]
                session.free()

    def add(self, session: Any, user: object) -> None:
        self._users[session].add(user)

    def remove(self, session: Any, user: object) -> None:
        if user in (users := self._users.get(session, set())):
            users.remove(user)
            self.end_if_unused(session)

    def end_if_unused(self, session: Any) -> None:
        if self._users.get(session) == set() and session.state & proton.Endpoint.REMOTE_ACTIVE:
            self._ending.add(session)
            session.close()

    def forget(self, session: Any) -> set[object]:
        """The broker has ended it. Returns those that were still using it."""
        self._ending.discard(session)
        self._ended.set()
        users = self._users.pop(session, set())
        session.close()
        self._released.append(session)
        return users

    def forget_all(self) -> set[object]:
        users, self._users = self._users, {}
        self._ending.clear()
        self._ended.set()
        return set().union(*users.values())

    def _choose(self) -> Any:
        """A new one, so that its trouble holds up nobody, for as long as the broker has any."""
        if len(self._users) > min(self._connection.transport.remote_channel_max, _MOST):
            return min(self._users, key=lambda each: len(self._users[each]))
        self._users[session := self._connection.session()] = set()
        self._references[session] = 1
        session.open()
        return session
