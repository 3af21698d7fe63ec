"""Users' values to JSON and back: limits, and checks against annotations."""

from moorline._core.failures import Malformed
from moorline._json.convert import SCALARS, Converter, Reread, converter, unchecked
from moorline._json.fields import Declared, declared
from moorline._json.project import Projector, check_text, projector
from moorline._json.text import (
    MAX_DEPTH,
    TOO_DEEP,
    Verbatim,
    check_size,
    decode,
    dumps,
    encode,
    model_as_plain,
    nests_deeper,
    trimmed,
)

__all__ = [
    "MAX_DEPTH",
    "SCALARS",
    "TOO_DEEP",
    "Converter",
    "Declared",
    "Malformed",
    "Projector",
    "Reread",
    "Verbatim",
    "check_size",
    "check_text",
    "converter",
    "declared",
    "decode",
    "dumps",
    "encode",
    "model_as_plain",
    "nests_deeper",
    "projector",
    "trimmed",
    "unchecked",
]
