import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline import links
from moorline._transport.interface import Message
from moorline.links import _hops
from tests.support.sites import write

GOOD = {
    "name": "l",
    "upstream": "amqp://u:hunter2@a/",
    "downstream": "amqp://b/",
    "exchange": "x",
    "bindings": ["#"],
}


async def test_passwords_come_from_a_variable_or_a_file_beside_the_list(tmp_path, monkeypatch):
    monkeypatch.setenv("UP", "from env")
    (tmp_path / "down").write_text("from file\n")
    table = GOOD | {"upstream_password_env": "UP", "downstream_password_file": "down"}
    [link] = links.load(write(tmp_path / "links.toml", table))
    ends = [link.settings(end) for end in ("upstream", "downstream")]
    logins = [(await end.endpoint(end.url.hosts[0], "")).login for end in ends]
    assert (logins, repr(link)) == ([("u", "from env"), ("guest", "from file")], "Link('l')")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"max_hop": 2}, "unknown key 'max_hop'; did you mean max_hops"),
        ({"max_hops": "2"}, "Expected `int`.*max_hops"),
        ({"max_hops": 0}, "max_hops must be"),
        ({"bindings": "order.#"}, "Expected `array.*bindings"),
        ({"bindings": []}, "give either bindings"),
        ({"bindings": ["order#"]}, "would match nothing"),
        ({"queue": "q"}, "either exchange or queue"),
        ({"downstream_queue": "q"}, "downstream_queue does not apply"),
        ({"cleanup": "always"}, "cleanup"),
        ({"downstream": "amqp://b,a:5672"}, "onto itself"),
        ({"downstream": "amqp://u:hunter2#@b"}, "downstream: the broker URL is ambiguous"),
        ({"upstream_password_env": "NOT_SET"}, "upstream_password_env is not set"),
    ],
)
def test_a_fault_is_refused_naming_the_link_and_the_key(tmp_path, change, cause):
    with pytest.raises(moorline.ConfigError, match=f"links.toml: link 'l': .*{cause}") as caught:
        links.load(write(tmp_path / "links.toml", GOOD | {"name": "other"}, GOOD | change))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[link]\nname = 'l'", "double brackets"),
        ("", "it has no"),
        ("[[links]]", "unknown key 'links'"),
        ("[[link]]\nname = l", "line 2"),
        ("[[link]]\nupstream = 'amqp://a'", "link number 1: .*missing .*name"),
        ("a = " + "[" * 9999, "nest too deeply"),
        ("#" * 2**21, "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_not_a_list_of_links_is_refused(tmp_path, text, cause):
    (tmp_path / "f").write_text(text)
    with pytest.raises(moorline.ConfigError, match=cause):
        links.load(tmp_path / "f")


def test_a_name_cannot_be_used_twice(tmp_path):
    with pytest.raises(moorline.ConfigError, match="link 'l': another link has the same name"):
        links.load(write(tmp_path / "f", GOOD, GOOD))


@given(st.sets(st.tuples(st.sampled_from("abcd"), st.sampled_from("abcd"))), st.integers(1, 5))
def test_in_any_mesh_messages_and_bindings_stop_and_never_come_back(edges, max_hops):
    sites = {name: _hops.Site(name, "/") for name in "abcd"}
    edges = [(up, down) for up, down in edges if up != down]
    messages, bindings = [("a", Message("x", "k", b""))], [("a", {})]
    for path, message in messages:
        for up, down in edges:
            if up == path[-1] and _hops.should_forward(message, max_hops, sites[down]):
                messages.append(
                    (path + down, _hops.via_exchange(message, sites[up], "x", "x", False))
                )
    for path, arguments in bindings:
        for up, down in edges:
            if down == path[-1] and (
                onward := _hops.propagate(arguments, max_hops, sites[up], sites[down], "x")
            ):
                bindings.append((path + up, onward))
    for path, _ in messages + bindings:
        assert len(set(path)) == len(path) <= max_hops + 1
    assert {path[1] for path, _ in messages if len(path) == 2} == {
        down for up, down in edges if up == "a"
    }
