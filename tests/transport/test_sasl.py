"""The login of AMQP 1.0, frame by frame."""

from types import SimpleNamespace

import pytest
from proton import symbol, ubyte

from moorline._transport.amqp10 import values
from moorline._transport.amqp10.sasl import HEADER, Sasl, _frame
from moorline._transport.interface import Fault, Refused

OFFER = _frame(0x40, [symbol(each) for each in ("EXTERNAL", "PLAIN", "ANONYMOUS")])


def sasl(mechanism="plain"):
    login = ("usér", "secret") if mechanism == "plain" else None
    return Sasl(SimpleNamespace(mechanism=mechanism, login=login))


def outcome(code):
    return _frame(0x44, ubyte(code))


@pytest.mark.parametrize(
    ("mechanism", "credentials"),
    [("plain", "\0usér\0secret".encode()), ("external", b""), ("anonymous", b"anonymous")],
)
def test_each_mechanism_logs_in_however_the_bytes_arrive(mechanism, credentials):
    login = sasl(mechanism)
    written = b"".join(login.feed(bytes([each])) for each in HEADER + OFFER)
    assert values.read_sections(written[8:]) == {0x41: [mechanism.upper(), credentials]}
    assert (login.feed(outcome(0) + b"AMQP"), login.succeeded, login.unread) == (b"", True, b"AMQP")


def test_a_challenge_for_the_identity_leaves_it_to_the_certificate():
    (login := sasl("external")).feed(HEADER + _frame(0x40, symbol("EXTERNAL")))
    assert values.read_sections(login.feed(_frame(0x42, b""))[8:]) == {0x43: [b""]}


@pytest.mark.parametrize(
    ("answer", "kind", "reason"),
    [
        (b"AMQP\0\0\x09\x01", Refused, "does not answer in AMQP 1.0"),
        (b"HT", Refused, "does not answer in AMQP 1.0"),
        (HEADER + _frame(0x40, symbol("GSSAPI")), Refused, "does not offer PLAIN"),
        (HEADER + OFFER + outcome(1), Refused, "refused for user 'usér'"),
        (HEADER + OFFER + outcome(4), Fault, "cannot check the login now"),
        (HEADER + bytes(8), Fault, "malformed"),
        (HEADER + b"\xff\xff\xff\xff\2\1\0\0", Fault, "malformed"),
    ],
)
def test_a_failure_says_whether_to_try_again(answer, kind, reason):
    with pytest.raises(Fault, match=reason) as caught:
        sasl().feed(answer)
    assert caught.type is kind
    assert "secret" not in str(caught.value)
