from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._core.url import Host, parse_url

text = st.text(st.characters(codec="utf-8"), min_size=1)


def test_credentials_carry_over_to_later_hosts():
    url = parse_url("amqp://u:p@h1:5673,h2,v:q@[::1]:5674,h4/a%2Fb")
    assert url.vhost == "a/b"
    assert url.hosts == (
        Host("h1", 5673, "u", "p"),
        Host("h2", None, "u", "p"),
        Host("::1", 5674, "v", "q"),
        Host("h4", None, "v", "q"),
    )


@pytest.mark.parametrize(
    ("url", "hosts", "vhost"),
    [
        ("rabbit://u:p@h1,h2/", [Host("h1", None, "u", "p"), Host("h2")], "/"),
        ("rabbit://", [Host("localhost")], "/"),
        ("rabbit://h,,//", [Host("h")], "/"),
        ("rabbit://h//v", [Host("h")], "/v"),
        ("rabbit://h/a/b", [Host("h")], "a/b"),
        ("rabbit://u:a+b@h/%2F", [Host("h", None, "u", "a+b")], "/"),
    ],
)
def test_rabbit_urls_mean_what_they_mean_to_oslo(url, hosts, vhost):
    assert (list(parse_url(url).hosts), parse_url(url).vhost) == (hosts, vhost)


@pytest.mark.parametrize(
    "typed", [" amqp://a,b/\n", "AMQP://a,b", "amqp://a, b/", "amqp://a,b,/%2f"]
)
def test_a_url_as_people_type_it_equals_the_clean_one(typed):
    assert parse_url(typed) == parse_url("amqp://a,b/")


@pytest.mark.parametrize("password", ["sec@ret", "sec:ret"])
def test_an_unambiguous_raw_password_works(password):
    assert parse_url(f"amqp://u:{password}@h/").hosts == (Host("h", None, "u", password),)


@pytest.mark.parametrize(
    "password", ["sec#ret", "sec/ret", "sec,ret", "sec?ret", "123/ret", "12,ret"]
)
def test_an_ambiguous_raw_password_is_refused_without_being_shown(password):
    with pytest.raises(moorline.ConfigError, match="Percent-encode") as caught:
        parse_url(f"amqp://u:{password}@h/")
    assert not any(part in str(caught.value) for part in ("sec", "ret", "12"))


@pytest.mark.parametrize(
    "url", ["", "localhost:5672", "http://h/", "amqp://", "amqp://h:0", "amqp://h:x", "amqp://::1"]
)
def test_what_is_not_a_broker_url_is_refused(url):
    with pytest.raises(moorline.ConfigError, match="broker URL"):
        moorline.connect(url)


@given(text, text, text)
def test_any_encoded_login_and_vhost_come_back(user, password, vhost):
    u, p, v = (quote(part, safe="") for part in (user, password, vhost))
    url = parse_url(f"amqp://{u}:{p}@a:1,[::1]/{v}")
    assert url.vhost == vhost
    assert {(host.username, host.password) for host in url.hosts} == {(user, password)}


@given(st.text("ab1:/@,#?[]%=& ", max_size=8), st.text("ab1:/@,#?[]%=& ", max_size=8))
def test_no_error_quotes_any_password(before, after):
    try:
        moorline.connect(f"amqp://user:{before}SECRET{after}@host/")
    except moorline.ConfigError as error:
        shown = str(error)
    else:
        shown = ""
    assert "SECRET" not in shown
