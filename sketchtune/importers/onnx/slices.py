"""A `Slice` whose bounds come from data. Its shape is known if each end is its start plus a constant or a size."""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from sketchtune.errors import Error
from sketchtune.models.graph import Node
from sketchtune.models.graph_builder import GraphBuilder
from sketchtune.models.operators import OPERATORS
from sketchtune.models.operators.indexing import moving_slice
from sketchtune.models.operators.registry import Implementation
from sketchtune.models.shape_values import as_setting, is_small

_MOVING_SLICE = Implementation(moving_slice)
_KEEP_ELEMENTS = [OPERATORS[name] for name in ("Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze")]


class Bound(NamedTuple):
    """An integer, as an element of some tensor plus a number or a `Dim`."""

    element: tuple[str, int] | None
    offset: Any


def with_moving_bounds(node: Node, builder: GraphBuilder) -> Node:
    """Return a node that finds its starts at each call, or the same node if it has no need to."""
    given = node.inputs[1:3]
    kinds = list(map(builder.types.get, given))
    if len(given) < 2 or builder.is_known(given[0]) or not all(kind and is_small(kind.shape) for kind in kinds):
        return node
    starts, ends = (_bounds(name, builder) for name in given)
    if any(start.element != end.element for start, end in zip(starts, ends)):
        raise Error("its length must be constant, but its ends are not its starts plus a constant or a size")
    settings = {"spans": [b.offset - a.offset if a.element else (a.offset, b.offset) for a, b in zip(starts, ends)]}
    return replace(node, inputs=(*node.inputs[:2], *node.inputs[3:]), implementation=_MOVING_SLICE, settings=settings)


def _bounds(name: str, builder: GraphBuilder) -> list[Bound]:
    """Follow a tensor of integers back through the nodes that only add to its elements, or list them."""
    kind, node = builder.types[name], builder.producer(name)
    known = builder.constants[name]().tolist() if name in builder.constants else as_setting(builder.sizes.get(name))
    if known is not None:
        return [Bound(None, offset) for offset in np.array(known, object).flat]
    own = [Bound((name, position), 0) for position in range(prod(kind.shape))]
    kinds = [builder.types.get(each) for each in node.inputs] if node else [None]
    if not node or not all(each and each.dtype in ("int32", "int64") and is_small(each.shape) for each in kinds):
        return own
    is_listed = node.implementation is OPERATORS["Concat"] and len(kind.shape) == 1
    if (node.implementation in _KEEP_ELEMENTS or is_listed) and kind.dtype in ("int32", "int64"):
        return [bound for each in node.inputs for bound in _bounds(each, builder)]
    if sign := {OPERATORS["Add"]: 1, OPERATORS["Sub"]: -1}.get(node.implementation):
        sides = [_bounds(each, builder) for each in node.inputs]
        if all(len(side) in (1, len(own)) for side in sides):
            return list(map(_sum, *(side * (len(own) // len(side)) for side in sides), [sign] * len(own), own))
    return own


def _sum(a: Bound, b: Bound, sign: int, otherwise: Bound) -> Bound:
    is_one_element = b.element is None or (a.element is None and sign > 0)
    return Bound(a.element or b.element, a.offset + sign * b.offset) if is_one_element else otherwise
