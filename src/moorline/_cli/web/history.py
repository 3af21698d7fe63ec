"""A queue's last hour, and what that says of it. No I/O.

Its backlog includes what workers hold, since an ordered subscription reads thousands ahead.
"""

from collections import deque
from itertools import pairwise

from moorline._cli.web.listing import Figures

HOUR = 3600.0
#: Of a chart, in its own units.
WIDTH, HEIGHT = 120, 24

_STEP = 10.0  # between the points that are kept
_GAP = 90.0  # the line is broken where nothing was sampled for so long
_RECENT = 120.0
_LEAST_SPAN, _LEAST_GROWTH, _LEAST_HEIGHT = 30.0, 20, 10


class History:
    def __init__(self) -> None:
        self._points: deque[tuple[float, int]] = deque()
        self._now = 0.0
        self._unconsumed_since: float | None = None
        self._still_since: float | None = None

    def add(self, queue: Figures, now: float) -> None:
        points, is_continuous, self._now = self._points, now - self._now < _GAP, now
        if not points:
            points.extend(each for each in queue.past if each[0] < now)
        if queue.total is not None:
            if len(points) > 1 and points[-1][0] - points[-2][0] < _STEP:
                points.pop()
            points.append((now, queue.total))
        while points and points[0][0] < now - HOUR:
            points.popleft()

        def since(before: float | None, holds: object) -> float | None:
            return (is_continuous and before) or now if holds else None

        self._unconsumed_since = since(self._unconsumed_since, queue.ready and queue.consumers == 0)
        self._still_since = since(self._still_since, queue.total and queue.rate == 0)

    @property
    def start(self) -> float:
        return self._points[0][0] if self._points else self._now

    @property
    def peak(self) -> int:
        return max((backlog for _, backlog in self._points), default=0)

    @property
    def unconsumed_for(self) -> float:
        """Seconds for which it has had a backlog and no consumer."""
        return self._now - (self._unconsumed_since or self._now)

    @property
    def still_for(self) -> float:
        """Seconds for which it has had a backlog, and nothing was finished."""
        return self._now - (self._still_since or self._now)

    @property
    def growth(self) -> float | None:
        """A minute, if it grew in both halves of the last minutes, as one burst does not."""
        recent = [each for each in self._points if each[0] >= self._now - _RECENT - _STEP]
        if len(recent) < 3 or (span := recent[-1][0] - recent[0][0]) < _LEAST_SPAN:
            return None
        first, middle, last = (recent[at][1] for at in (0, len(recent) // 2, -1))
        is_growing = first < middle < last
        return 60 * (last - first) / span if is_growing and last - first >= _LEAST_GROWTH else None

    def path(self, span: float) -> str:
        """An SVG path of the backlog over the last ``span`` seconds, with each column's highest."""
        columns: dict[int, tuple[float, int]] = {}
        for at, backlog in self._points:
            x = 2 * round(WIDTH / 2 * (1 - (self._now - at) / span))
            columns[x] = at, max(backlog, columns.get(x, (0, 0))[1])
        top, gap = max(self.peak, _LEAST_HEIGHT), _GAP + 2 * span / WIDTH
        steps = pairwise([(0, (-gap, 0)), *columns.items()])
        return "".join(
            f"{'L' if at - before < gap else 'M'}{x} {HEIGHT * (1 - backlog / top):.1f}h0"
            for (_, (before, _)), (x, (at, backlog)) in steps
        )
