"""Annotations as JSON Schema, in the draft that AsyncAPI takes."""

import re
import sys
from typing import Any

import msgspec

from moorline._json import aliases, models
from moorline._json.shapes import shape_of

Schema = dict[str, Any]

_LOCAL = "#/$defs/"
_NAMED = ("properties", "patternProperties", "$defs")  # whose keys are the user's, not keywords
_DATA = ("default", "const", "enum", "examples")


class Schemas:
    """Collects the named types that the schemas refer to."""

    def __init__(self, prefix: str) -> None:
        self.named: dict[str, Schema] = {}
        self._prefix = prefix

    def taken(self, annotation: Any) -> Schema:
        """What a worker accepts: what Pydantic reads, and what moorline itself sends."""
        shapes = shape_of(annotation).reachable()
        if any(aliases.moved_fields(each) or aliases.unwanted_keys(each) for each in shapes):
            return {"anyOf": [self._of(annotation, "validation"), self.written(annotation)]}
        return self._of(annotation, "validation")

    def written(self, annotation: Any) -> Schema:
        return self._of(annotation, "serialization")

    def _of(self, annotation: Any, mode: str) -> Schema:
        named: dict[str, Schema] = {}

        # Outside a model, Pydantic's dataclasses are written like any other, without aliases.
        classes = (each.cls for each in shape_of(annotation).reachable())
        by_alias = mode == "validation" or any(map(models.is_model, classes))

        def of_model(model: Any) -> Schema:
            if model is object:
                return {}
            schema: Schema = models.adapter(model).json_schema(mode=mode, by_alias=by_alias)
            named.update(schema.pop("$defs", {}))
            return schema

        if models.needs_pydantic(annotation):
            schema = of_model(annotation)
        else:
            schema = msgspec.json.schema(annotation, schema_hook=of_model)
        named.update(schema.pop("$defs", {}))
        # Two modules may each have a type of one name.
        for number in range(1, sys.maxsize):
            suffix = "" if number == 1 else f"_{number}"
            new = {key(name) + suffix: self._adapt(each, suffix) for name, each in named.items()}
            if all(self.named.get(name, each) == each for name, each in new.items()):
                break
        self.named |= new
        adapted: Schema = self._adapt(schema, suffix)
        return adapted

    def _adapt(self, node: Any, suffix: str) -> Any:
        if isinstance(node, list):
            return [self._adapt(each, suffix) for each in node]
        if not isinstance(node, dict):
            return node
        schema: Schema = {}
        for word, value in node.items():
            if word in _NAMED:
                schema[word] = {name: self._adapt(each, suffix) for name, each in value.items()}
            elif word == "$ref":
                schema[word] = self._prefix + key(value.removeprefix(_LOCAL)) + suffix
            elif word != "discriminator":  # OpenAPI's; each alternative has its tag anyway
                schema[word] = value if word in _DATA else self._adapt(value, suffix)
        if "prefixItems" in schema:
            schema["additionalItems"] = schema.get("items", True)
            schema["items"] = schema.pop("prefixItems")
        return schema


def key(name: str) -> str:
    """A name in the few characters that a component's may have."""
    return re.sub(r"[^A-Za-z0-9._-]", lambda found: f"_{ord(found[0]):x}", name)
