"""What a worker remembers of the messages that it has finished."""

import hashlib
import math
import struct
import time
from collections import OrderedDict

MAX_ENTRIES = 16_384
MAX_BYTES = 16 * 1024 * 1024
_LONGEST_KEY = 100  # of a longer one, only a digest is kept
_TIMES = struct.Struct("dd")  # its timestamp, and when it was recorded. Objects would take more.


class DedupCache:
    """Their replies, which may be empty, with the oldest forgotten first."""

    def __init__(self, max_entries: int = MAX_ENTRIES, max_bytes: int = MAX_BYTES) -> None:
        self.forgot_at = -math.inf  # when the newest that is forgotten had been recorded
        self._entries: OrderedDict[str, bytes] = OrderedDict()  # the times, then the reply
        self._bytes = 0
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._horizon = -1.0  # the latest timestamp among the forgotten

    def get(self, key: str) -> bytes | None:
        entry = self._entries.get(key if len(key) <= _LONGEST_KEY else _digest(key))
        return None if entry is None else entry[_TIMES.size :]

    def would_know(self, timestamp: int | None) -> bool:
        """Whether a message with this timestamp, had it been here, would be remembered."""
        return float(timestamp or 0) > self._horizon

    def record(self, key: str, reply: bytes | None, timestamp: int | None = None) -> None:
        """With no reply, it is forgotten at once. So is one that would push out too many others."""
        if reply is None or len(reply) > self._max_bytes // 4:
            self._forget(timestamp or 0, time.monotonic())
            return
        entries, key = self._entries, key if len(key) <= _LONGEST_KEY else _digest(key)
        self._bytes += len(reply) - (len(entries[key]) - _TIMES.size if key in entries else 0)
        entries[key] = _TIMES.pack(timestamp or 0, time.monotonic()) + reply
        while len(entries) > self._max_entries or self._bytes > self._max_bytes:
            entry = entries.popitem(False)[1]
            self._bytes -= len(entry) - _TIMES.size
            self._forget(*_TIMES.unpack_from(entry))

    def _forget(self, timestamp: float, recorded_at: float) -> None:
        if timestamp > self._horizon:
            self._horizon = timestamp
        if recorded_at > self.forgot_at:
            self.forgot_at = recorded_at


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
