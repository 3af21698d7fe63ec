"""Gives the turn on a queue, whatever its arguments, to the worker that leads.

Every worker consumes a *lead queue*, whose single active consumer leads. A *token* there tells it
so: the leader holds that, and the broker hands it on, with no publish that an alarm could stop.

If the queue then still counts a consumer, that may be the last leader on a node that is down. The
queue takes its messages back when its own node finds that out. Of a dead node all learn at once,
but of a silent one up to half a minute apart. So the leader also holds a *sign of life*, a token
that expires soon. A successor that gets one knows that there was no long silence.
"""

import math

from moorline._broker import declarations
from moorline._broker.consumer import Consumer
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.session import Session
from moorline._core.waiting import at_most
from moorline._handling.turn import Turn, send_filler
from moorline._handling.turns import Holder, Turns
from moorline._transport import rabbitmq
from moorline._transport.interface import Connection, Delivery, Fault, Topology

_RENEWAL, _RECENT = 5.0, 25.0  # RabbitMQ gives a silent node 45 to 75 s
_AFTER_DEATH, _AFTER_SILENCE = 1.0, 30.0
_HELD_BACK = 60.0  # by RabbitMQ 4.3, in a queue that has no argument against that
_TOKEN_PERIOD = 60.0  # a token is held no longer, and a standby adds one in case it is lost
_POLL, _LONGEST_POLL = 0.02, 0.5
_SIGN_OF_LIFE = "alive"


def lead_queue(name: str) -> QueueSpec:
    queue = declarations.quorum(f"moorline.lead.{name}", {"x-single-active-consumer": True})
    return QueueSpec(queue.name, Topology(queues=(queue,)), exclusive=True)


class Lead(Turns):
    def __init__(
        self, session: Session, holder: Holder, source: QueueSpec, lead: QueueSpec
    ) -> None:
        super().__init__(session, holder, [source], [lead])
        self._source, self._lead = source, lead
        self._consumer: Consumer | None = None
        self._reset()

    def _reset(self) -> None:
        self._token: Delivery | None = None
        self._sign: Delivery | None = None  # of life
        self._leads = self._follows_at_once = False
        self._free_since = math.inf  # when the queue first answered its new leader
        self._leads_since = self._token_at = self._renewed_at = -math.inf
        self._unanswered_since = math.inf  # a sign of life was confirmed, and has not come

    async def _look(self, connection: Connection) -> None:
        if self._consumer is None or self._consumer.ended:
            self._reset()
            self._consumer = self._session.consume(self._lead, self._receive, 16)
            self._consumer.on_lost, self._consumer.resumes = self._lose, self._started.done()
        await self._consumer.wait_started()
        if self._now() > self._token_at + _TOKEN_PERIOD:
            await self._add_token()
        if self._leads and not self.held:
            await self._take(connection)
        if self.held and self._now() > self._renewed_at + _RENEWAL:
            await self._send_sign()

    async def _add_token(self) -> None:
        is_sent = await send_filler(self._session, self._lead.queue)
        if is_sent or self._leads:  # a standby tries again at its next look
            self._token_at = self._now()
        if not is_sent and self._token is not None:  # held longer, it would time the consumer out
            self._token.receiver.requeue(self._token.tag)
            self._token = None

    async def _pause(self) -> None:
        if self._leads and not self.held:
            pause = min(max(_POLL, (self._now() - self._leads_since) / 10), _LONGEST_POLL)
        else:
            pause = _LONGEST_POLL if self._now() > self._token_at + _TOKEN_PERIOD else _RENEWAL
        before = self._situation()
        async with at_most(pause):
            await self._changed.wait_for(lambda: self._situation() != before)

    def _situation(self) -> object:
        return self._leads, bool(self.held), self._consumer and self._consumer.ended

    def leave(self) -> None:
        super().leave()
        if not self.held:
            self._make_way()

    async def _end(self, turn: Turn) -> None:
        await super()._end(turn)
        await self._withdraw()

    async def _withdraw(self) -> None:
        if self._consumer is not None:
            await self._consumer.close()

    async def _take(self, connection: Connection) -> None:
        if (state := await self._state_of(connection, self._source)).is_blank:
            self._free_since = math.inf
            return
        self._free_since = min(self._free_since, self._now())
        wait = _AFTER_DEATH if self._follows_at_once else _AFTER_SILENCE
        wait += _HELD_BACK * rabbitmq.holds_back(self._source.queue)
        if state.consumers and self._now() < self._free_since + wait:
            return
        await self._holder.prepare(connection)
        if self._leads:
            self._free_since = math.inf
            await self._hold(self._source, state.consumers).consumer.wait_started()

    async def _send_sign(self) -> None:
        """A leader whose node was thought dead for a moment has been replaced without notice."""
        self._renewed_at = self._now()
        if self._now() > self._unanswered_since + _RECENT / 2:
            self._make_way()
            raise Fault("the broker has chosen another worker to lead")
        sign = {"expiration": round(_RECENT * 1000), "app_id": _SIGN_OF_LIFE}
        held = self._sign
        if await send_filler(self._session, self._lead.queue, **sign) and self._sign is held:
            self._unanswered_since = min(self._unanswered_since, self._now())

    def _make_way(self) -> None:
        if self._consumer is not None and self._consumer.receiver is not None:
            self._consumer.receiver.abandon()

    def _receive(self, token: Delivery) -> None:
        if token.message.app_id == _SIGN_OF_LIFE:
            earlier, self._sign = self._sign, token
            self._follows_at_once, self._unanswered_since = True, math.inf
        else:
            earlier, self._token = self._token, token
        if earlier is not None:
            earlier.receiver.ack(earlier.tag)
        if not self._leads:
            self._leads, self._leads_since = True, self._now()
        self._changed.notify()

    def _lose(self) -> None:
        self._leads = False
        for turn in list(self.held.values()):
            turn.abandon()
        self._changed.notify()
