"""Each has a process use one part of the formats, and returns what that process wrote.

``freeze`` runs them on a release to make the literals, and the tests run them on today's code.
"""

import json

import proton
from proton.utils import BlockingConnection

from moorline.testing import Proxy
from tests.formats.broker import BALLAST, plain, resent, wait_for

PLACED = "moorline.events.shop.placed"
SHIPPED = "moorline.events.shop.shipped"
RETRY = "moorline.retry.shop.placed.3600000"
QUARANTINE = "moorline.quarantine.shop"
DEAD = "moorline.dead.shop"

PARKED = "parked" + "." * 1024  # too large for the relay

CALLS = {
    "call": ("charge", {"order": "call-é"}, {}),
    "call with options": (
        "refund",
        {"order": "refund"},
        {"version": "2.0", "namespace": "admin", "context": {"user": "ann"}},
    ),
    "monitored call": ("charge", {"order": "slow-call"}, {"monitor": 60}),
    "failing call": ("charge", {"order": "bad-call"}, {}),
    "unknown method": ("missing", {}, {}),
    "unknown version": ("charge", {"order": "never"}, {"version": "9.0"}),
    "wrong arguments": ("charge", {"order": 7}, {}),
    "wrong result": ("miscount", {}, {}),
    "own error": ("fail_with", {"error": "Undeliverable"}, {}),
}
#: What a caller is given for each of them.
OUTCOMES = {
    "call": {"order": "call-é", "cents": 7},
    "call with options": {"order": "refund", "cents": 7},
    "failing call": ["RemoteError", "ValueError", "builtins"],
    "unknown method": ["NoSuchMethod", "NoSuchMethod", "oslo_messaging.rpc.dispatcher"],
    "unknown version": [*["UnsupportedVersion"] * 2, "oslo_messaging.rpc.dispatcher"],
    "wrong arguments": ["InvalidArguments", "InvalidArguments", "moorline.dispatcher"],
    "wrong result": ["InvalidResult", "InvalidResult", "moorline.dispatcher"],
    "own error": ["RemoteError", "Undeliverable", "moorline._errors"],
}
CASTS = {
    "cast": ("charge", "cast-é"),
    "failing cast": ("charge", "bad-cast"),
    "cast to quarantine": ("look_up", "slow-cast"),
}
EVENTS = {
    "event": (
        "order.placed",
        "event-é",
        {"key": "k", "headers": {"s": "é", "n": 2**40, "b": True}},
    ),
    "event to retry": ("order.placed", "bad-retry", {"key": "k", "headers": {"n": 1}}),
    "event to quarantine": ("order.placed", "slow-event", {}),
    "failing event": ("order.shipped", "bad-event", {"id": "it's é", "headers": {"n": 1}}),
    "transactional event": ("order.paid", "slow-payment", {"id": "payment-1"}),
}


def over(protocol, url):
    return url.replace("amqp", protocol, 1)


def started(app, order):
    return wait_for(lambda: [run for run in app.runs() if run["order"] == order])


def reply_to(broker, request, ending=True):
    id = f'"_msg_id":"{request["message_id"]}"'  # a short one alone can occur in a random id
    return broker.take(request["reply_to"], id, f'"ending":{json.dumps(ending)}')


def sending(process, broker, protocol="amqp"):
    """What a worker, a watcher and a caller declare, and each kind of request and event."""
    with Proxy(broker.node.address) as proxy:
        url = over(protocol, broker.cluster.url_for(proxy.address, vhost=broker.vhost))
        app = process.connect(url, name="till", timeout=600)
        app.serve(server="a")
        app.watch("order.#")
        app.send("call", "charge", {"order": "first"})
        topology = broker.topology()
        app.stop()

        sent = {}
        for name, (method, arguments, options) in CALLS.items():
            app.begin("send", "call", method, arguments, **options)
            sent[name] = broker.take(
                "shop", f'"method":"{method}"', *map(_text, arguments.values())
            )
        for name, (method, order) in CASTS.items():
            app.send("cast", method, {"order": order})
            sent[name] = broker.take("shop", _text(order))
        app.send("cast", "charge", {"order": "for-a"}, server="a")
        sent["cast to a server"] = broker.take("shop.a")
        everyone = broker.add_queue("test.broadcasts", "shop_fanout")
        app.send("broadcast", "charge", {"order": "for-all"})
        sent["broadcast"] = broker.take(everyone)
        events = broker.add_queue("test.events", "moorline.events", "order.#")
        for name, (event, payload, options) in EVENTS.items():
            app.publish(event, payload, **options)
            sent[name] = broker.take(events, _text(payload))

        proxy.stall(to_broker=False)  # so that its confirm is lost
        again = app.begin("send", "cast", "charge", {"order": "again"})
        broker.take("shop", "again")
        proxy.cut()
        proxy.resume()
        app.outcome(again)
        sent["cast sent again"] = broker.take("shop", "again")
        app.close()
    return {"topology": topology, "sent": sent}


def serving(process, broker, frozen):
    """A worker's replies to frozen requests, and what it moves to other queues."""
    sent = frozen["sent"]
    broker.declare(frozen["topology"])
    broker.add_queue(sent["call"]["reply_to"])
    broker.publish(sent["event to quarantine"], sent["cast to quarantine"])
    broker.make_suspect(PLACED)
    broker.make_suspect("shop")
    app = process.connect(broker.url)
    app.serve(server="a", grace=0)

    replies, moved = {}, {}
    broker.publish(*(sent[name] for name in CALLS if name != "monitored call"))
    for name in CALLS:
        if name != "monitored call":
            replies[name] = reply_to(broker, sent[name])
    broker.publish(_renamed(sent["monitored call"], ('_timeout\\":60', '_timeout\\":0.3')))
    replies["sign of life"] = reply_to(broker, sent["monitored call"], ending=False)
    broker.publish(doubtful := resent(_renamed(sent["call"], (sent["call"]["message_id"], "d1"))))
    replies["note"] = reply_to(broker, doubtful, ending=False)

    broker.publish(*(sent[name] for name in ("cast", "cast to a server", "broadcast", "event")))
    for name, request, queue, text in (
        ("retry", "event to retry", RETRY, "bad-retry"),
        ("dead cast", "failing cast", DEAD, "bad-cast"),
        ("dead event", "failing event", DEAD, "bad-event"),
        ("cast not run", "cast sent again", DEAD, "again"),
    ):
        broker.publish(sent[request])
        moved[name] = broker.take(queue, text)
    for order in ("cast-é", "for-a", "for-all", "event-é"):
        started(app, order)
    wait_for(lambda: broker.count(QUARANTINE) == 1)  # and the worker has the other
    with broker.listen("shop"):
        app.stop()
        ballast = broker.take("shop", BALLAST)
    moved["suspect event"] = broker.take(QUARANTINE, "slow-event")
    moved["suspect cast"] = broker.take(QUARANTINE, "slow-cast")

    broker.publish(moved["dead cast"], moved["dead event"])
    wait_for(lambda: broker.count(DEAD) == 2)
    app.replay()
    moved["replayed cast"] = broker.take("shop", "bad-cast")
    moved["replayed event"] = broker.take(SHIPPED, "bad-event")
    return {
        "topology": {"queues": {RETRY: broker.topology()["queues"][RETRY]}},
        "runs": {run["order"]: run for run in app.runs() if "slow" not in run["order"]},
        "replies": replies,
        "moved": moved,
        "ballast": ballast,
    }


def fill_outbox(process, broker, database):
    """One event each that waits for a subscriber, is parked, and is queued."""
    app = process.connect(broker.url, name="relay", max_message_size=1024)
    app.open_outbox(database.url)
    app.outbox("add", "stock.low", "waiting", id="o1", key="w", require_subscriber=True)
    app.outbox("add", "order.placed", PARKED, id="o2")
    app.outbox("add", "parcel.sent", "relayed", id="o3", key="k", headers={"s": "é", "n": 1})
    app.relay()
    wait_for(lambda: (s := app.outbox("status"))["backlog"] == s["waiting"] == s["parked"] == 1)
    app.stop_relay()
    app.outbox("add", "order.placed", "queued-é", id="o4", key="k", headers={"s": "é", "b": True})


def storing(process, broker, database, frozen):
    """The tables, with an outbox's rows and an inbox's records of frozen messages."""
    sent = frozen["sent"]
    app = process.connect(broker.url)
    found = {"ddl": app.create_tables(database.url)}
    app.serve(inbox=database.url, transactional=True, grace=0)
    broker.add_queue(sent["call"]["reply_to"])
    for name in ("call", "failing call"):
        broker.publish(sent[name])
        reply_to(broker, sent[name])
    for request in (sent["failing cast"], frozen["moved"]["replayed cast"]):
        broker.publish(request)
        broker.take(DEAD, "bad-cast")
    broker.publish(sent["cast"], sent["event"], odd_event(sent), sent["monitored call"])
    started(app, "slow-call")
    events = broker.add_queue("test.events", "moorline.events", "parcel.sent")
    fill_outbox(process, broker, database)
    found["relayed"] = broker.take(events)
    wait_for(lambda: len(stored := outcomes(database)) == 9 and stored.count(None) == 1)
    found["rows"] = database.rows()
    if database.kind == "postgresql":
        broker.publish(sent["transactional event"])
        started(app, "slow-payment")
        found["advisory locks"] = {str(key): True for key in database.advisory_locks()}
    return found


def outcomes(database):
    """Of the inbox's records. None is for a handler that is running."""
    return [row["outcome"] for row in database.rows()["moorline_inbox"].values()]


def odd_event(sent):
    """Its id has characters that repr() treats specially, and an inbox's key is made by repr()."""
    return sent["failing event"] | {"body": '"odd-id"'}


def abandoning(process, broker, database, frozen):
    """The reply to a call whose worker died, which only a worker with an inbox can give."""
    database.execute(*frozen["ddl"])
    database.insert(frozen["rows"] | {"moorline_inbox_workers": {}})
    call = frozen["sent"]["monitored call"]
    broker.add_queue(call["reply_to"])
    process.connect(broker.url).serve(inbox=database.url)
    broker.publish(resent(call))
    return {"reply": reply_to(broker, call)}


def links_between(up, down):
    ends = {"upstream": up.url, "downstream": down.url}
    management = f"http://127.0.0.1:{down.node.management_port}"
    return {
        "orders": ends | {"name": "orders", "exchange": "orders", "bindings": ["eu.#"]},
        "jobs": ends | {"name": "jobs", "queue": "test.jobs"},
        "news": ends
        | {"name": "news", "exchange": "news", "follow": management}
        | {"expires": 3600, "message_ttl": 600, "max_hops": 2},
    }


def open_downstream(down, exchange, key):
    down.channel.exchange_declare(exchange, "topic", durable=True)
    return down.add_queue(f"test.{exchange}", exchange, key)


def fill_link(app, up, down):
    """The link "orders" forwards one message, parks one, stops, and has one in its buffer."""
    open_downstream(down, "orders", "eu.wanted")
    app.run_links(links_between(up, down)["orders"])
    wait_for(lambda: app.link_states() == ["running"])
    up.publish(plain("orders", "eu.wanted", "forwarded"), plain("orders", "eu.other", "parked"))
    wait_for(lambda: down.count("test.orders") and up.count("moorline.dead.link.orders"))
    app.stop_links()
    up.publish(plain("orders", "eu.wanted", "buffered"))


def linking(process, up, down):
    """The queues and records of each kind of link, and the hops that they write."""
    links = links_between(up, down)
    for broker in (up, down):
        broker.add_queue("test.jobs")
    open_downstream(down, "news", "sport.#")
    app = process.connect(up.url)
    up.publish(plain("", "test.jobs", "job", headers={"n": 1}))
    with down.listen("test.jobs"):
        app.run_links(links["jobs"], links["news"])
        job = down.take("test.jobs")
        wait_for(lambda: any(each.startswith("news |") for each in up.topology()["bindings"]))
    stopping = app.begin("stop_links")
    fill_link(process.connect(up.url), up, down)
    app.outcome(stopping)
    found = {
        "topology": up.topology(),
        "forwarded": {"orders": down.take("test.orders"), "jobs": job},
        "parked": up.take("moorline.dead.link.orders"),
        "buffered": up.take("moorline.link.orders"),
        "records": {name: up.take(f"moorline.link.{name}.record", '"stopped"') for name in links},
    }
    return _anonymous(found, up, down)


def bridging(process, up, down):
    """What each protocol has no place for, across links from AMQP 1.0 and to it."""
    for broker in (up, down):
        for exchange in ("in", "out"):
            broker.channel.exchange_declare(exchange, "topic", durable=True)
    app = process.connect(up.url)
    app.run_links(
        {"name": "in", "exchange": "in", "bindings": ["#"]}
        | {"upstream": over("amqp10", up.url), "downstream": down.url},
        {"name": "out", "exchange": "out", "bindings": ["#"]}
        | {"upstream": down.url, "downstream": over("amqp10", up.url)},
    )
    down.add_queue("test.in", "in", "#")
    up.add_queue("test.out", "out", "#")
    wait_for(lambda: app.link_states() == ["running"])

    fields = {"id": 7, "subject": "s", "group_sequence": 3, "reply_to_group_id": "g"}
    nested = {proton.symbol("x-moorline-nested"): {"tags": ["a", "b"]}}
    message = proton.Message(b"{}", inferred=True, annotations=nested, **fields)
    host, port = up.node.address
    connection = BlockingConnection(
        f"amqp://guest:guest@{host}:{port}", timeout=30, virtual_host=f"vhost:{up.vhost}"
    )
    try:
        connection.create_sender("/exchanges/in/k").send(message)
        arrived = down.take("test.in")
        del arrived["headers"]["x-received-from"]  # or it would not go back
        down.publish(arrived | {"exchange": "out", "type": "t", "app_id": "a"})
        back = connection.create_receiver("/queues/test.out").receive()
    finally:
        connection.close()
    returned = {field: getattr(back, field) for field in (*fields, "group_id")}
    returned["annotations"] = back.annotations
    return _anonymous({"over 0-9-1": arrived, "over 1.0": returned}, up, down)


def _anonymous(found, up, down):
    """Without the names that differ from one test broker to the next."""
    text = json.dumps(found)
    for name, stand_in in {
        up.vhost: "up",
        down.vhost: "down",
        up.cluster.api("GET", "cluster-name")["name"]: "site",
        f"127.0.0.1:{up.node.port}": "broker:5672",
    }.items():
        text = text.replace(name, stand_in)
    return json.loads(text)


def _renamed(message, change):
    assert change[0] in message["body"]
    return {key: _replace(value, *change) for key, value in message.items()}


def _replace(value, old, new):
    return value.replace(old, new) if isinstance(value, str) else value


def _text(value):
    """How a value shows in a message, short of what may be escaped."""
    return str(value).removesuffix("é")
