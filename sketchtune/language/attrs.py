"""Attributes of functions, blocks and loops. They are JSON data, so that they print, hash and store."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir.expr import Const, Handle
from sketchtune.ir.index import Index
from sketchtune.language.value import Array, Value, as_tuple, describe

_DEPTH = 16  # the deepest nesting of lists and dicts; it also stops a list that holds itself

# Attributes that TVM releases add for their own compiler. They are dropped, since none changes what is computed.
_DIALECT = ("global_symbol", "from_legacy_te_schedule", "target", "op_pattern", "s_tir")
_DIALECT_PREFIXES = ("tir.", "tirx.", "s_tir.")


def attributes(attrs: object) -> dict[str, Any]:
    """A checked copy of `attrs`, with constants as numbers and tuples as lists."""
    if not isinstance(attrs, Mapping):
        raise Error(f"attributes are a dict with string keys, not {describe(attrs)}")
    # An attribute that names buffers is a hint to one of TVM's passes.
    kept = {k: v for k, v in attrs.items() if not any(isinstance(item, Array | Handle) for item in as_tuple(v))}
    result: dict[str, Any] = _data(kept, None, _DEPTH)
    return result


def is_dialect(key: object) -> bool:
    return isinstance(key, str) and (key in _DIALECT or key.startswith(_DIALECT_PREFIXES))


def _data(value: object, key: str | None, depth: int) -> Any:
    match value:
        case Value(expr=Const(number) | Index(const=number, terms=())):
            return _data(number, key, depth)
        case np.generic():
            return _data(value.item(), key, depth)
        case float() if math.isfinite(value):
            return value
        case None | bool() | int() | str():
            return value
        case list() | tuple() if depth:
            return [_data(item, key, depth - 1) for item in value]
        case Mapping() if depth and all(isinstance(name, str) for name in value):
            return {name: _data(item, key or name, depth - 1) for name, item in value.items()}
    if key is None:
        raise Error("the name of an attribute must be a string")
    raise Error(f"attribute {key!r} is not JSON data; use finite numbers, strings, and shallow lists and dicts of them")
