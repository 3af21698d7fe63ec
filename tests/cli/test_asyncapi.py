import json
import os
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Annotated

import jsonschema
import msgspec
import pydantic
import pytest
from typer.testing import CliRunner

import moorline
from moorline._cli import make_app


@dataclass
class Order:
    id: int
    size: tuple[int, int]
    parts: "list[Order]"
    items: str = "a field that is named like a keyword"


class Paid(msgspec.Struct, tag=True):
    cents: Annotated[int, msgspec.Meta(gt=0)]


class Refunded(msgspec.Struct, tag=True):
    pass


class Address(pydantic.BaseModel):
    town: str


class Customer(pydantic.BaseModel):
    address: Address


Db = Annotated[object, moorline.Depends(object)]
shop = moorline.Service("shop", version="1.2")


@shop.method(idempotent=True)
def find(id: int, context: moorline.Context, db: Db, like: Customer | None = None) -> Order:
    """Look one up."""


@shop.method(name="find", version="2.0")
def find_other(order: make_dataclass("Order", [("other", bool)]), **more): ...


@shop.on("order.*", "old/order.#")
def ordered(db: Db, order: Order): ...


@shop.on("payment")
def paid(payment: Paid | Refunded): ...


@shop.on("customer")
def joined(customers: list[Customer]): ...


@pytest.fixture(scope="module")
def document():
    return json.loads(
        CliRunner().invoke(make_app(), "asyncapi tests.cli.test_asyncapi:shop").stdout
    )


def accepts(document, schema, value):
    return jsonschema.Draft7Validator({"allOf": [schema], **document}).is_valid(value)


def test_it_is_valid_by_the_official_schema_and_every_reference_resolves(document):
    official = json.loads(Path(os.environ["ASYNCAPI_SCHEMA"]).read_text())  # from scripts/test
    jsonschema.validate(document, official)
    assert not jsonschema.Draft7Validator(official).is_valid(document | {"operations": {"a": {}}})
    references = json.dumps(document).split('"$ref": "#/')[1:]
    assert len(references) > 20
    for reference in references:
        found = document
        for part in reference.partition('"')[0].split("/"):
            found = found[part]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("order._2a", {"id": 1, "size": [1, 2], "parts": []}, {"id": 1, "size": [1], "parts": []}),
        ("payment", {"type": "Paid", "cents": 1}, {"type": "Paid", "cents": 0}),
        ("customer", [{"address": {"town": "t"}}], [{"address": {}}]),
    ],
)
def test_an_events_schema_takes_what_its_handler_takes(document, name, good, bad):
    [message] = document["channels"][f"events.{name}"]["messages"].values()
    assert [accepts(document, message["payload"], each) for each in (good, bad)] == [True, False]


def test_methods_are_described_inside_their_envelope(document):
    def arguments(name):
        envelope = document["channels"]["requests"]["messages"][name]["payload"]
        return envelope["properties"]["oslo.message"]["contentSchema"]["properties"]["args"]

    first, second = arguments("find.v1"), arguments("find.v2")
    assert (first["required"], list(first["properties"])) == (["id"], ["id", "like"])
    assert accepts(document, second, {"order": {"other": True}, "more": 1})
    assert not accepts(document, first, {"id": 1, "more": 1})
    operation = document["operations"]["method.find.v1"]
    assert (operation["description"], operation["x-idempotent"]) == ("Look one up.", True)
