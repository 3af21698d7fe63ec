import pytest

import moorline
from moorline._core.settings import load_settings


async def login(url="amqp://app:old@h/", **options):
    settings = load_settings(url, options)
    return (await settings.endpoint(settings.url.hosts[0], "test")).login


def test_the_url_comes_from_the_environment_and_never_falls_back(monkeypatch):
    monkeypatch.setenv("MOORLINE_URL", "amqps://a,b:1/")
    assert repr(moorline.connect()) == "Bus('a:5671,b:1')"
    monkeypatch.delenv("MOORLINE_URL")
    with pytest.raises(moorline.ConfigError, match="MOORLINE_URL"):
        moorline.connect()


def test_keywords_win_over_the_query():
    tuning = load_settings("amqp://h/?heartbeat=9&timeout=2", {"timeout": 3}).tuning
    assert (tuning.heartbeat, tuning.timeout) == (9, 3)


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        ("amqp://h/?hartbeat=1", {}, "unknown connection option 'hartbeat'"),
        ("amqp://h/?heartbeat=0", {}, "heartbeat must be"),
        ("amqp://h/?timeout=soon", {}, "timeout"),
        ("amqp://h/", {"timeout": float("inf")}, "timeout must be"),
        ("amqp://h/", {"ca_file": "ca.pem"}, "use amqps://"),
        ("amqps://h/", {"ca_file": "missing.pem"}, "cannot load ca_file missing.pem"),
    ],
)
def test_a_bad_option_is_refused_before_any_connection(url, options, cause):
    with pytest.raises(moorline.ConfigError, match=cause):
        moorline.connect(url, **options)


@pytest.mark.parametrize("content", [b"p w", b"p w\n", b"p w\r\n  \r\n", b"\xef\xbb\xbfp w\n\n"])
async def test_a_password_file_is_read_as_editors_write_it(tmp_path, content):
    (tmp_path / "password").write_bytes(content)
    assert await login(password_file=tmp_path / "password") == ("app", "p w")


@pytest.mark.parametrize("content", [b"", b"one\ntwo\n", b"pw \n", "pw".encode("utf-16")])
async def test_a_password_file_that_is_not_one_line_of_text_is_refused(tmp_path, content):
    (tmp_path / "password").write_bytes(content)
    with pytest.raises(moorline.ConfigError, match="password_file"):
        await login(password_file=tmp_path / "password")


async def test_credentials_can_be_a_pair_or_either_kind_of_function():
    async def fetch():
        return "u", "p"

    for credentials in (("u", "p"), lambda: ("u", "p"), fetch):
        assert await login(credentials=credentials) == ("u", "p")


async def test_passwords_stay_out_of_reprs():
    settings = load_settings("amqp://u:hunter2@h/", {"credentials": ("u", "hunter2")})
    endpoint = await settings.endpoint(settings.url.hosts[0], "test")
    assert "hunter2" not in repr((settings, endpoint, moorline.connect("amqp://u:hunter2@h/")))
