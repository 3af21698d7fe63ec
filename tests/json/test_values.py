"""What a handler or caller gets is what was sent, with only the annotated type's fields."""

import gc
import json
import sys
import weakref
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar

import jsonschema
import msgspec
import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, computed_field
from pydantic.alias_generators import to_camel, to_pascal

import moorline
from moorline._cli.asyncapi.document import document
from moorline.testing import eventually
from tests.support.raw import Raw, envelope

T = TypeVar("T")


@pytest.fixture
def service():
    return moorline.Service("s")


def typed(name, function, **annotations):
    function.__name__, function.__annotations__ = name, annotations
    return function


def made(model, **fields):
    return model.model_validate(fields, by_name=True, by_alias=False)


class Read(BaseModel):
    cents: int = Field(0, validation_alias="amountCents")


class Written(BaseModel):
    cents: int = Field(0, serialization_alias="amountCents")


class Paths(BaseModel):
    model_config = ConfigDict(extra="forbid")

    first: str = Field("", validation_alias=AliasPath("names", 0))
    last: str = Field("", validation_alias=AliasPath("names", -1))
    user: int = Field(0, validation_alias=AliasPath("user", "id"))
    town: str = Field("", validation_alias=AliasChoices(AliasPath("at", "town"), "city"))

    @computed_field
    def initial(self) -> str:
        return self.first[:1]


@dataclass
class Inner:
    unit_price: int = 0


class Generated(BaseModel):
    model_config = ConfigDict(
        alias_generator=pydantic.AliasGenerator(
            validation_alias=to_camel, serialization_alias=to_pascal
        )
    )

    the_inner: Inner = Inner()
    next_one: "Generated | None" = None


class Chained(BaseModel):
    id: int = Field(0, validation_alias="_id")
    theirs: int = Field(0, validation_alias="id")


@pydantic.dataclasses.dataclass
class Checked:
    cents: Annotated[int, Field(alias="amountCents", ge=0)] = 0
    data: bytes = b""


@dataclass
class Holder:
    read: dict[str, Read]
    checked: Checked | None


class Reads(pydantic.RootModel[list[Read]]):
    pass


READ, CHECKED = Read(amountCents=7), Checked(amountCents=7, data=b"\xff")
INTACT = {
    "validation alias": (Read, READ),
    "serialization alias": (Written, Written(cents=7)),
    "paths, choices and a computed field": (
        Paths,
        made(Paths, first="a", last="z", user=7, town="t"),
    ),
    "generator": (Generated, Generated(nextOne=Generated(theInner=Inner(7)))),
    "one field's name is another's alias": (Chained, Chained(_id=1, id=2)),
    "pydantic dataclass": (Checked, CHECKED),
    "within a dataclass": (Holder, Holder({"a": READ}, CHECKED)),
    "root model": (Reads, Reads([READ])),
    "union": (list[Paths | Read | None], [READ, None]),
    "bytes beside a model": (Read | bytes, b"abc"),
    "constrained bytes": (Annotated[bytes, Field(max_length=3)], b"\0\xff"),
}


async def arrives(bus, service, annotation, value):
    got = []
    echo = service.method(
        typed("echo", lambda value: value, value=annotation, **{"return": annotation})
    )
    service.on("e")(typed("on", lambda value: got.append(value), value=annotation))
    async with bus.serve(service):
        assert await bus.client("s", timeout=5).call(echo, value) == value
        await bus.publish("e", value)
        await eventually(lambda: got)
    assert got == [value]


@pytest.mark.parametrize("case", INTACT)
async def test_a_value_arrives_as_it_was_sent(moorline_bus, service, case):
    await arrives(moorline_bus, service, *INTACT[case])


async def test_bodies_keep_their_keys_and_the_document_describes_them(moorline_bus, service):
    class Both(BaseModel):
        cents: int = Field(validation_alias="in", serialization_alias="out")

    @service.method
    def echo(value: Both) -> Both:
        return value

    service.on("e")(echo)
    async with moorline_bus.serve(service):
        for value in ({"in": 7}, {"out": 7}, {"in": 7, "out": 8}):
            assert await moorline_bus.client("s").call("echo", value=value) == {"out": 7}
    described = document(service)

    def accepts(schema, value):
        return jsonschema.Draft7Validator({"allOf": [schema], **described}).is_valid(value)

    event = described["channels"]["events.e"]["messages"]["echo"]["payload"]
    reply = described["channels"]["replies"]["messages"]["echo"]["payload"]
    result = reply["properties"]["oslo.message"]["contentSchema"]["properties"]["result"]
    assert [accepts(event, {key: 7}) for key in ("in", "out", "cents")] == [True, True, False]
    assert [accepts(result, {key: 7}) for key in ("in", "out")] == [False, True]


async def test_a_model_whose_keys_are_swapped_on_the_way_is_refused(moorline_bus, service):
    class Swapped(BaseModel):
        a: int = Field(serialization_alias="b")
        b: int = Field(serialization_alias="a")

    service.method(typed("m", lambda value: None, value=Swapped))
    with pytest.raises(moorline.ConfigError, match="reads another from that key"):
        await moorline_bus.serve(service).__aenter__()


class User(BaseModel):
    name: str


U = TypeVar("U", bound=User)


class Admin(User):
    password: pydantic.SecretStr


@dataclass
class Person:
    name: str


@dataclass
class Account(Person):
    password: object


class Packed(msgspec.Struct, rename="upper", omit_defaults=True, tag="t"):
    name: str
    nick: str | None = None


class PackedAdmin(Packed, tag="t"):
    password: str = "hunter2"


class Row(msgspec.Struct, array_like=True):
    name: str


class AdminRow(Row):
    password: str


class Named(TypedDict):
    name: str


class Pair(NamedTuple):
    number: int
    person: Person


@dataclass
class Box(Generic[T]):
    content: T
    more: "list[Box[T]]" = field(default_factory=list)


class PersonBox(Box[Person]):
    pass


class Page(BaseModel, Generic[T]):
    content: T


class Bounded(BaseModel, Generic[U]):
    content: U


class Open(BaseModel, extra="allow"):
    name: str


class OpenAdmin(Open):
    password: str


class Team(BaseModel):
    lead: User | Person


class Cat(BaseModel):
    kind: Literal["cat"]
    password: str


class Dog(BaseModel):
    kind: Literal["dog"]


ADMIN, ACCOUNT = Admin(name="a", password="hunter2"), Account("a", "hunter2")
PUBLIC, PRIVATE = {"name": "a"}, {"name": "a", "password": "hunter2"}
BOXED = {"content": PUBLIC, "more": []}
PROJECTED = {
    "model": (User, ADMIN, PUBLIC),
    "list": (list[User], [ADMIN], [PUBLIC]),
    "dataclass": (Person, Account("a", object()), PUBLIC),
    "struct": (Packed, PackedAdmin("a", None, "x"), {"type": "t", "NAME": "a"}),
    "struct as an array": (Row, AdminRow("a", "hunter2"), ["a"]),
    "typed dict": (Named | None, PRIVATE, PUBLIC),
    "dict for a model": (User, PRIVATE, PUBLIC),
    "unrelated class": (User, ACCOUNT, PUBLIC),
    "union": (Read | User | int, ADMIN, PUBLIC),
    "union of lists": (list[Read] | list[User] | Read, [ADMIN], [PUBLIC]),
    "tagged dict": (Cat | Dog, {"kind": "dog", "password": "hunter2"}, {"kind": "dog"}),
    "containers": (dict[int, tuple[int, Person]], {1: (2, ACCOUNT)}, {"1": [2, PUBLIC]}),
    "named tuple": (Pair, Pair(1, ACCOUNT), [1, PUBLIC]),
    "new type": (Annotated[NewType("Boss", Person), "a note"], ACCOUNT, PUBLIC),
    "generic": (Box[Person], Box(ACCOUNT, [Box(ACCOUNT)]), BOXED | {"more": [BOXED]}),
    "generic base": (PersonBox, PersonBox(ACCOUNT), BOXED),
    "generic model": (Page[User], Page(content=ADMIN), {"content": PUBLIC}),
    "bounded generic": (Bounded, Bounded(content=ADMIN), {"content": PUBLIC}),
    "extras": (Open, OpenAdmin(**PRIVATE, more=1), PUBLIC | {"more": 1}),
    "within a model": (list[Team], [Team(lead=ADMIN), Team(lead=ACCOUNT)], [{"lead": PUBLIC}] * 2),
    "untyped": (dict[str, Any], {"k": ACCOUNT}, {"k": PRIVATE}),
}


@pytest.mark.parametrize("case", PROJECTED)
async def test_only_the_annotated_types_fields_are_sent(moorline_bus, service, case):
    annotation, value, sent = PROJECTED[case]
    got = []
    service.method(typed("give", lambda: value, **{"return": annotation}))
    service.method(lambda value: got.append(value), name="take")
    stub = typed("take", lambda value: None, value=annotation)
    async with moorline_bus.serve(service):
        client = moorline_bus.client("s")
        assert await client.call("give") == sent
        await client.call(stub, value)
        await client.cast(stub, value=value)
        await eventually(lambda: got == [sent, sent])


async def test_a_misspelt_key_is_still_refused_by_a_type_that_forbids_it(moorline_bus, service):
    take = service.method(typed("take", lambda value: None, value=Paths))
    async with moorline_bus.serve(service):
        with pytest.raises(moorline.InvalidArguments, match="frist"):
            await moorline_bus.client("s").call(take, {"frist": "a"})


async def test_a_field_gives_a_parameter_its_default_and_constraints(moorline_bus, service):
    got = []

    @service.method
    def page(
        query: str = Field(min_length=1),
        size: int = Field(default=20, gt=0),
        seen: list[int] = Field(default=[]),  # noqa: B008
        tags: list[str] = msgspec.field(default_factory=list),  # noqa: B008
        start: int = field(default=1),
        *,
        limit: Annotated[int, Field(default=5)],
    ):
        seen.append(size)
        return seen, tags, start, limit

    @service.on("e")
    def handle(payload: int, size: int = Field(20)):
        got.append(size)

    async with moorline_bus.serve(service):
        client = moorline_bus.client("s")
        for _ in range(2):
            assert await client.call("page", query="q") == [[20], [], 1, 5]
        with pytest.raises(moorline.InvalidArguments, match=r"'size'.*greater than 0"):
            await client.call("page", query="q", size=-1)
        with pytest.raises(moorline.InvalidArguments, match="missing argument 'query'"):
            await client.call("page")
        await moorline_bus.publish("e", 1)
        await eventually(lambda: got == [20])


async def test_pydantics_constraints_hold_within_other_records(moorline_bus, service):
    @dataclass
    class Line:
        count: pydantic.PositiveInt

    @service.method
    def take(line: Line | None = None, checked: Checked | None = None): ...

    async with moorline_bus.serve(service):
        for arguments in ({"line": {"count": -1}}, {"checked": {"cents": -1}}):
            with pytest.raises(moorline.InvalidArguments, match="greater than"):
                await moorline_bus.client("s").call("take", **arguments)


DIGITS = "12345678901234567.890"


@dataclass
class Payment:
    amount: Decimal
    rest: Any


class PaymentModel(BaseModel):
    amount: Decimal | None = Field(validation_alias=AliasChoices("sum", "amount"))
    rest: Any


@pytest.mark.parametrize("kind", [Payment, PaymentModel, PaymentModel | Read])
async def test_a_number_reaches_a_decimal_with_every_digit(
    moorline_bus, moorline_broker, service, kind
):
    got, raw = [], Raw(moorline_broker.url)
    payment = f'{{"amount": {DIGITS}, "rest": [0.10]}}'
    take = typed("take", lambda value: got.append(value), value=kind)
    service.on("e")(service.method(take))
    service.method(lambda: msgspec.Raw(payment), name="give")
    async with moorline_bus.serve(service):
        await raw.publish("moorline.events", "e", payment.encode())
        request = envelope(method="take", args={"value": 0}).replace(
            b"0}", json.dumps(payment)[1:-1].encode() + b"}"
        )
        await raw.publish("", "s", request)
        stub = typed("give", lambda: None, **{"return": kind})
        got.append(await moorline_bus.client("s").call(stub))
        await eventually(lambda: len(got) == 3)
    assert [(str(each.amount), each.rest, type(each.rest[0])) for each in got] == [
        (DIGITS, [0.1], float)
    ] * 3


async def test_aliases_digits_and_fields_hold_on_a_real_broker(bus, raw, service):
    got = []

    @service.method
    def find(read: Read, size: int = Field(20)) -> list[User]:
        return [Admin(name=f"{read.cents} {size}", password="hunter2")]

    service.on("e")(typed("on", lambda value: got.append(str(value)), value=Decimal))
    async with bus.serve(service):
        assert await bus.client("s").call("find", read=READ) == [{"name": "7 20"}]
        await raw.publish("moorline.events", "e", DIGITS.encode())
        await eventually(lambda: got == [DIGITS])


async def test_the_commands_change_no_digit(bus, processes, service):
    @service.method
    def echo(amount: Decimal):
        return msgspec.Raw(str(amount))

    tail = processes.start("-m", "moorline", "tail", "--count=1")
    async with bus.serve(service):
        _, out, _ = await processes.command("call", "s", "echo", f"amount={DIGITS}")
    assert out == f"{DIGITS}\n"
    await tail.says("watching")
    await processes.command("publish", "e", f"[{DIGITS}, null]")
    assert (await tail.exit_code(), tail.output.splitlines()[-1]) == (0, f"e [{DIGITS},null]")


async def test_nan_in_a_models_untyped_field_is_refused(moorline_bus):
    with pytest.raises(moorline.InvalidMessage, match="float"):
        await moorline_bus.publish("e", Page(content=[float("nan")]))


class Till:
    def __init__(self, rate):
        self.rate = rate

    def charge(self, cents: int) -> Person:
        return Person(str(cents * self.rate))


@pytest.mark.parametrize("options", [{"name": "pay"}, {"version": "2.1"}, {"namespace": "n"}])
async def test_a_bound_method_is_called_as_it_was_registered(moorline_bus, service, options):
    class OwnTill(Till):
        def charge(self, cents: int) -> Person:
            return super().charge(cents)

    service.method((till := OwnTill(1)).charge, **options)
    async with moorline_bus.serve(service):
        for each in (till, OwnTill(5)):
            assert await moorline_bus.client("s").call(each.charge, 7) == Person("7")


async def test_a_function_with_several_registrations_is_called_by_the_right_one(
    moorline_bus, service
):
    def name(context: moorline.Context) -> str:
        return context.name

    one, two, double = Till(1), Till(2), partial(Till(2).charge)
    service.method(one.charge, name="one")
    service.method(two.charge, name="two")
    service.method(double, name="double")
    service.method(name, name="old")
    service.method(name, name="new", version="2.0")
    moorline.Service("other").method(name, name="elsewhere")
    async with moorline_bus.serve(service):
        client = moorline_bus.client("s")
        results = [await client.call(each, 7) for each in (one.charge, two.charge, double)]
        assert [each.name for each in results] == ["7", "14", "14"]
        assert await client.call(name) == "new"
        assert await moorline_bus.client("s", version="1.0").call(name) == "old"


def test_registering_a_bound_method_does_not_keep_its_instance():
    moorline.Service("gone").method((till := Till(1)).charge)
    reference = weakref.ref(till)
    del till
    gc.collect()
    assert reference() is None


class Failing(BaseModel):
    exits: bool = False

    @computed_field
    def total(self) -> int:
        return sys.exit(1) if self.exits else {}["missing"]


async def test_a_result_that_raises_while_it_is_encoded_runs_once(bus, service):
    runs = []

    @service.method(idempotent=True)
    def give(exits: bool):
        runs.append(exits)
        return Failing(exits=exits)

    @service.method(idempotent=True)
    def fail():
        runs.append("fail")
        raise ValueError(Failing())

    async with bus.serve(service):
        client = bus.client("s", timeout=3)
        with pytest.raises(moorline.InvalidResult, match="KeyError"):
            await client.call(give, False)
        with pytest.raises(moorline.InvalidResult, match="SystemExit"):
            await client.call(give, True)
        with pytest.raises(moorline.RemoteError, match="ValueError"):
            await client.call(fail)
    assert runs == [False, True, "fail"]


async def test_whatever_cannot_be_encoded_is_not_sent(moorline_bus):
    with pytest.raises(moorline.InvalidMessage, match="KeyError"):
        await moorline_bus.publish("e", Failing())
    with pytest.raises(moorline.InvalidMessage, match="KeyError"):
        await moorline_bus.client("s").cast("m", value=Failing())
    with pytest.raises(moorline.InvalidMessage, match="Unicode"):
        await moorline_bus.client("s").cast("\ud800")


async def test_errors_quote_no_refused_value(moorline_bus, service):
    secret = {"password": "hunter2"}
    service.method(typed("take", lambda value: None, value=User))
    service.method(typed("give", lambda: secret, **{"return": Paths | User}))
    service.method(lambda: User(**secret), name="build")
    service.method(lambda: secret["password"].join("\xe9\xe9").encode("ascii"), name="encode")
    async with moorline_bus.serve(service):
        client = moorline_bus.client("s")
        for method in ("take", "give", "build", "encode"):
            with pytest.raises(moorline.RemoteError, match=r"name|ascii") as caught:
                await client.call(method, **{"value": secret} if method == "take" else {})
            assert "hunter2" not in repr(vars(caught.value)), method


async def test_a_handler_can_send_on_the_headers_that_it_got(bus):
    async with bus.watch("e") as events:
        await bus.publish("e", headers={"n": 2**40, "yes": True})
        await bus.publish("e", (await anext(events)).headers)
        assert (await anext(events)).payload == {"n": 2**40, "yes": True}


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(Cat | Dog, Dog(name="x")), (list[Cat | Dog], [Dog(name="x")]), (bytes, "abcd"), (str, b"ab")],
)
async def test_a_value_that_would_arrive_as_another_is_refused(
    moorline_bus, service, annotation, value
):
    take = service.method(typed("take", lambda x: None, x=annotation))
    give = service.method(typed("give", lambda: value, **{"return": annotation}))
    either = service.method(typed("either", lambda x: x, x=Cat | Dog, **{"return": Cat | Dog}))
    async with moorline_bus.serve(service):
        client = moorline_bus.client("s")
        with pytest.raises(moorline.InvalidMessage, match="would arrive as"):
            await client.call(take, value)
        with pytest.raises(moorline.InvalidResult, match="would arrive as"):
            await client.call(give)
        assert await client.call(either, Cat(name="x")) == Cat(name="x")
