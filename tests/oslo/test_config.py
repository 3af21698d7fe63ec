"""Native code in an OpenStack fleet: its configuration file, and notifications."""

import json
import zlib

import pytest

import moorline
from moorline.testing import eventually
from tests.support.fleet import fleet_fixture  # noqa: F401
from tests.support.tools import waiting_dead

NOVA = """\
[DEFAULT]
# transport_url = rabbit://old:old@nowhere/
transport_url = rabbit://first:first@overridden/
my_ip = 10.0.0.7
transport_url = rabbit://nova:p%40ss$$@c1:5671,nova:p%40ss$$@c2/nova?heartbeat_timeout_threshold=9
rpc_response_timeout: 180

[pci]
alias = {"name": "a"}
alias = {"name": "b"}

[oslo_messaging_rabbit]
; switched last spring
rabbit_quorum_queue = "True"

[oslo_messaging_notifications]
transport_url = rabbit://nova:other@c9/
topics = notifications,billing
"""


@pytest.fixture
def nova(tmp_path):
    (tmp_path / "nova.conf").write_text(NOVA)
    return tmp_path / "nova.conf"


def test_a_file_loads_as_oslo_config_loads_it(nova, tmp_path):
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "conf.d/10.conf").write_text("[DEFAULT]\ncontrol_exchange = nova\n")
    bus = moorline.connect(oslo_config=[nova, tmp_path / "conf.d"])
    settings = bus._settings
    assert (repr(bus), settings.url.vhost) == ("Bus('c1:5671,c2:5672')", "nova")
    assert {host.password for host in settings.url.hosts} == {"p@ss$"}
    assert (settings.tuning.timeout, settings.tuning.heartbeat) == (180, 9)
    assert (bus._rpc_format.exchange, bus._rpc_format.fleet.rabbit_quorum_queue) == ("nova", True)
    assert moorline.connect(oslo_config=nova, oslo_exchange="x")._rpc_format.exchange == "x"
    assert (
        repr(moorline.connect(oslo_config=nova, oslo_transport="notifications")) == "Bus('c9:5672')"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "Failed to find"),
        ("[DEFAULT]\n", "sets no transport_url"),
        ("[DEFAULT]\nhunter2\n", "line 2, is not in INI format"),
        ("[DEFAULT]\ntransport_url = rabbit://u:$hunter2@h/", r"write \$\$"),
        ("[DEFAULT]\ntransport_url = rabbit://u:hunter2/x@h/", "Percent-encode"),
        ("[DEFAULT]\ntransport_url = kafka://u:hunter2@h/", "not kafka://"),
        (
            "[DEFAULT]\ntransport_url = rabbit://h/\n[oslo_messaging_rabbit]\nssl = maybe",
            "option ssl",
        ),
    ],
)
def test_a_bad_file_is_refused_without_its_password(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "bad.conf").write_text(text)
    with pytest.raises(moorline.ConfigError, match=cause) as caught:
        moorline.connect(oslo_config=tmp_path / "bad.conf")
    assert "hunter2" not in str(caught.value)


async def test_a_command_says_that_it_needs_the_exchange_which_the_file_leaves_out(
    fleet, processes
):
    (file := fleet.file("native")).write_text(file.read_text().replace("control_exchange", "#"))
    config = "--oslo-config", str(file)
    await processes.start("-m", "moorline", "tail", *config).says("give it as --oslo-exchange")
    for command in (("publish", "e", "--oslo-exchange=nova"), ("doctor",)):
        status, _, errors = await processes.command(*command, *config)
        assert (status, "--oslo-exchange" in errors) == (0, False)


async def test_notifications_for_another_broker_are_not_sent_to_this_one(nova):
    with pytest.raises(moorline.ConfigError, match="oslo_transport='notifications'"):
        await (bus := moorline.connect(oslo_config=nova)).publish("e")
    await bus.close()


async def test_a_subscription_gets_its_notifications_and_sets_bad_ones_aside(fleet, raw):
    service, got = moorline.Service("s"), []

    @service.on("instance.*", retry=moorline.Retry(delay=0.01))
    def handle(payload: int, context: moorline.Context):
        assert context.attempt == 2
        got.append((payload, context.id, context.headers["priority"], context.request_context))

    fields = {
        "event_type": "instance.x",
        "payload": 1,
        "message_id": "m",
        "priority": "ERROR",
        "_context_u": 1,
    }
    async with (
        moorline.connect(oslo_config=fleet.file("native"), max_message_size=9999) as bus,
        bus.serve(service),
    ):
        await bus.publish("volume.x", "not for it")
        bodies = (zlib.compress(body) for body in (b" " * 10**6, json.dumps(fields).encode()))
        await raw.publish(
            "cloud", "notifications.error", *bodies, headers={"compression": "application/x-gzip"}
        )
        await eventually(lambda: got == [(1, "m", "ERROR", {"u": 1})])
        [letter] = await waiting_dead(bus, "s", 1)
    assert "decompresses to more than" in letter.error


async def test_the_commands_call_a_stock_server_and_tail_notifications(fleet, processes):
    config = "--oslo-config", str(fleet.file("native"))
    tail = processes.start("-m", "moorline", "tail", "instance.*", "--count=1", *config)
    await fleet.server("stock", "t")
    await tail.says("watching")
    call = "call", "t", "echo", "value=1", "--version=2.0", "--context=user=u", "--json"
    assert (await processes.command(*call, *config))[:2] == (0, '[1,"u"]\n')
    assert (await processes.command("publish", "instance.made", "7", "--priority=warn", *config))[
        0
    ] == 0
    await tail.says("instance.made 7")
