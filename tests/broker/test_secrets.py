"""A password that cannot be used is refused at once, and shows nowhere."""

import asyncio
import sys
from urllib.parse import quote

import oslo_messaging
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oslo_config import cfg

import moorline
from moorline import _cli
from moorline._core.settings import load_settings
from tests.support.raw import over_amqp10

BAD = {"hunter2\udcff": "not UTF-8", "hunter2\0x": "NUL", "hunter2" * 10_000: "longer than"}
bad_texts = pytest.mark.parametrize(("text", "cause"), BAD.items(), ids=BAD.values())


def all_of(error):
    """What an error tracker records, which follows a suppressed context too."""
    if error is None:
        return ""
    return f"{error} {error!r} {error.args} {all_of(error.__cause__)} {all_of(error.__context__)}"


async def refusal(url=None, **options):
    with pytest.raises(moorline.ConfigError) as caught:
        async with asyncio.timeout(10), moorline.connect(url, **options):
            pass
    assert "hunter2" not in all_of(caught.value)
    return str(caught.value)


@bad_texts
@pytest.mark.parametrize("scheme", ["amqp", "amqp10"])
async def test_text_that_cannot_be_sent_is_refused(proxy, proxy_url, scheme, text, cause, caplog):
    caplog.set_level("DEBUG")
    url, encoded = proxy_url.replace("amqp", scheme, 1), quote(text, errors="surrogateescape")
    for spelling in (text, encoded):
        assert cause in await refusal(url.replace(":guest@", f":{spelling}@"))
        assert cause in await refusal(url.replace("guest:", f"{spelling}:"))
        assert cause in await refusal(url + spelling)
        assert cause in await refusal(f"{url}?name={spelling}")
    assert cause in await refusal(url, credentials=("guest", text))
    assert cause in await refusal(url, credentials=lambda: ("guest", text))
    assert (proxy.accepted, "hunter2" in caplog.text) == (0, False)


@given(st.binary())
def test_a_percent_encoded_password_is_exact_or_refused(password):
    try:
        settings = load_settings(f"amqp://u:{quote(password, safe='')}@h/", {})
    except moorline.ConfigError:
        assert b"\0" in password or password.decode(errors="ignore").encode() != password
    else:
        assert settings.url.hosts[0].password.encode() == password


@pytest.mark.parametrize("over", [str, pytest.param(over_amqp10, marks=pytest.mark.amqp10)])
@pytest.mark.parametrize("password", ["hunter2é", "hunter2" * 200, "hunter2" * 3000], ids=len)
async def test_a_wrong_password_of_any_length_is_refused_and_not_logged(
    url, over, password, caplog
):
    caplog.set_level("DEBUG")
    assert "login" in await refusal(over(url), credentials=("guest", password), wait=1)
    assert "hunter2" not in caplog.text


async def test_no_error_has_a_secret_in_its_context(tmp_path, monkeypatch):
    monkeypatch.setattr("moorline._broker.connector._REPLACING", 0, raising=False)
    (file := tmp_path / "file").write_bytes(b"hunter2\xff")
    assert "not UTF-8" in await refusal("memory://", password_file=file)
    assert "KeyError" in await refusal("memory://", credentials=lambda: {}["hunter2"])
    for line in (b"hunter2", b"transport_url = rabbit://u:hunter2\xff@h/"):
        file.write_bytes(b"[DEFAULT]\n" + line)
        await refusal(oslo_config=file)


@pytest.mark.parametrize("password", ["hunter2%FF", "hunter2\udcff", "hunter2%00"])
def test_the_oslo_driver_refuses_it_too(password):
    with pytest.raises(oslo_messaging.DriverLoadFailure, match=r"UTF-8|NUL") as caught:
        oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), f"moorline://u:{password}@127.0.0.1:1/")
    assert "hunter2" not in all_of(caught.value)


@pytest.mark.parametrize("password", ["hunter2", "hunter2\udcff'\"/@ x"])
@pytest.mark.parametrize(
    "command",
    [
        "{}",
        "doctor {}",
        "run {}",
        "run --grace {} a:b",
        "publish --url=memory:// e 1 {}",
        "dead list --url=memory:// {}",
        "link status {}",
    ],
)
def test_the_command_line_does_not_echo_a_misplaced_url(command, password, monkeypatch, capsys):
    url = f"amqp://u:{password}@127.0.0.1:1/"
    monkeypatch.setattr(sys, "argv", ["moorline", *(each.format(url) for each in command.split())])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which typer replaces
    with pytest.raises(SystemExit, match="2"):
        _cli.main()
    output = capsys.readouterr()
    assert output.err
    assert "hunter2" not in output.out + output.err


async def test_the_environment_and_the_command_line_can_hold_such_a_byte(processes, url):
    bad = url.replace(":guest@", ":hunter2\udcff@")
    for arguments, env in ((["--url", bad], {}), ([], {"MOORLINE_URL": bad})):
        done = await processes.command("publish", "e", "1", *arguments, **env)
        assert done == (2, "", "moorline: the password is not UTF-8 text\n")
