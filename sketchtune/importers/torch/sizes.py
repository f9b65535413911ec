"""PyTorch's symbolic sizes as ranges. Most have no upper bound, and get one that a later call may widen."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import torch
from torch.fx import Graph
from torch.utils._pytree import tree_leaves

from sketchtune.errors import Error
from sketchtune.models import dims

Symbol: TypeAlias = Any  # one of SymPy's

# A range reaches this far, or to `HEADROOM` times the value that was seen. Most sequences are no longer.
REACH, HEADROOM = 512, 4
# It stops short where a tensor would have more elements than this, since kernels are checked at their largest sizes.
ELEMENTS = 1 << 25

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "FloorDiv": lambda a, b: a // b,
    "CleanDiv": lambda a, b: a // b,
    "Mod": lambda a, b: a % b,
    "PythonMod": lambda a, b: a % b,
    "Max": dims.maximum,
    "Min": dims.minimum,
}


class Sizes:
    """A range for each of a graph's symbols that has one."""

    def __init__(self, ranges: Mapping[Symbol, range], names: Mapping[Symbol, str] | None = None) -> None:
        self.ranges = ranges
        self.dims = {each: dims.ranged((names or {}).get(each, each.name), values) for each, values in ranges.items()}

    def of(self, size: int | torch.SymInt) -> Any:
        """Return a size as an int or a `Dim`."""
        return size if isinstance(size, int) else _evaluated(size.node.expr, self.dims)


def _evaluated(expr: Any, values: Mapping[Symbol, Any]) -> Any:
    if expr.is_Integer:
        return int(expr)
    if expr in values:
        return values[expr]
    if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
        return math.prod([_evaluated(expr.base, values)] * int(expr.exp))
    if function := _FUNCTIONS.get(type(expr).__name__):
        return reduce(function, (_evaluated(operand, values) for operand in expr.args))
    raise Error("a size or a number depends on the data" if expr.is_Symbol else f"a size is {expr}")


class Symbols:
    """The symbols of a graph that its arguments give values to."""

    def __init__(self, graph: Graph) -> None:
        self._places: dict[Symbol, tuple[int, int | None]] = {}  # an argument, and its dimension unless it is a number
        self._allowed: dict[Symbol, range] = {}
        for at, node in enumerate(graph.find_nodes(op="placeholder")):
            value = node.meta.get("val")
            for dim, size in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
                if isinstance(size, torch.SymInt) and (symbol := size.node.expr).is_Symbol and size.node.has_hint():
                    self._places.setdefault(symbol, (at, dim))
                    self._allowed[symbol] = _allowed(symbol, size.node.shape_env)
        self._counts = element_counts(graph)

    def values(self, args: Sequence[Any]) -> dict[Symbol, int]:
        return {each: args[at] if dim is None else args[at].shape[dim] for each, (at, dim) in self._places.items()}

    def covering(self, values: Mapping[Symbol, int], old: Sizes | None) -> Sizes:
        """Return `old` if its ranges hold these values, and otherwise wider ones.

        An integer argument that no range can hold, such as a negative one, has none from then on.
        """
        if old and all(values[symbol] in covered for symbol, covered in old.ranges.items()):
            return old
        kept = [symbol for symbol in (old.ranges if old else values) if values[symbol] in self._allowed[symbol]]
        reached = {symbol: covered[-1] for symbol, covered in old.ranges.items()} if old else {}
        return Sizes(ranges_for({symbol: values[symbol] for symbol in kept}, self._allowed, self._counts, reached))


def _allowed(symbol: Symbol, shape_env: Any) -> range:
    """Return the values that Dynamo's guards leave to a symbol, as far as a range can say that."""
    divisors = [each.args[1] for each in shape_env.divisible if each.args[0] == symbol and each.args[1].is_Integer]
    return as_range(shape_env.var_to_range[symbol], 0, math.lcm(*map(int, divisors)))


def as_range(bounds: Any, least: int, step: int = 1) -> range:
    """Return the multiples of `step` within PyTorch's bounds, from `least` up to what 32 bits hold."""
    return range(-(-int(max(bounds.lower, least)) // step) * step, int(min(bounds.upper, (1 << 31) - 2)) + 1, step)


def element_counts(graph: Graph) -> set[Any]:
    """Return the symbolic numbers of elements that a graph's tensors have."""
    tensors = (x for node in graph.nodes for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
    shapes = {
        tuple(n.node.expr if isinstance(n, torch.SymInt) else n for n in x.shape) for x in tensors if not x.is_nested
    }
    return {count for shape in shapes if not isinstance(count := math.prod(shape), int)}


def ranges_for(
    values: Mapping[Symbol, int], allowed: Mapping[Symbol, range], counts: Iterable[Any], reached: Mapping[Symbol, int]
) -> dict[Symbol, range]:
    """Return a range around each value, which ends no sooner than `reached` says.

    All get their headroom first. Then the largest reach further, since a length varies more than a batch does.
    """
    counts = [count for count in counts if count.free_symbols <= values.keys()]

    def largest(ends: Mapping[Symbol, int]) -> int:
        return max((int(count.xreplace(ends)) for count in counts), default=0)

    def within(symbol: Symbol, end: int) -> int:
        return min(end, allowed[symbol][-1])

    ends = {each: within(each, max(1 << (n - 1).bit_length(), reached.get(each, 0))) for each, n in values.items()}
    limit, order = max(ELEMENTS, 2 * largest(values)), sorted(values, key=lambda each: (-values[each], str(each)))

    def double(symbol: Symbol, furthest: int) -> bool:
        wider = within(symbol, 2 * ends[symbol])
        if fits := ends[symbol] < wider <= furthest and largest(ends | {symbol: wider}) <= limit:
            ends[symbol] = wider
        return fits

    while sum(double(symbol, HEADROOM * values[symbol]) for symbol in order):
        pass
    for symbol in order:
        while double(symbol, REACH):
            pass
    return {symbol: range(allowed[symbol].start, end + 1, allowed[symbol].step) for symbol, end in ends.items()}
