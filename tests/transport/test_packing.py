from datetime import UTC

from hypothesis import given
from hypothesis import strategies as st

from moorline._transport.amqp091.tables import Long
from moorline._transport.interface import Message
from moorline._transport.packing import pack, unpack

names = st.text() | st.binary()
integers = st.integers(-(2**63), 2**64 - 1)
times = st.datetimes(timezones=st.just(UTC)).map(lambda time: time.replace(fold=0))
values = st.recursive(
    st.one_of(
        *(st.none(), st.booleans(), names, st.floats(), st.decimals()),
        *(integers, integers.map(Long), times),
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=8,
)


def typed(value):
    if isinstance(value, dict):
        return [(name, typed(each)) for name, each in value.items()]
    return list(map(typed, value)) if isinstance(value, list) else (type(value), repr(value))


@given(st.none() | st.dictionaries(names, values, max_size=4), st.binary(), names)
def test_a_message_comes_back_type_for_type(headers, body, kind):
    message = Message("x", "k", body, "id", headers, type=kind, priority=3)
    found = unpack(pack(message))
    assert (repr(found), typed(found.headers)) == (repr(message), typed(headers))
