"""The values that candidates are checked on: the user's, and random ones that are valid for the program."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import numpy as np

from sketchtune.analysis.access import accesses
from sketchtune.builder.tree import moved_by
from sketchtune.errors import Error
from sketchtune.ir import dtypes, ops
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.flatten import elements, flatten
from sketchtune.ir.index import MEMORY, Index, Opaque, Symbolic, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Block, For, Store, loops_in, walk
from sketchtune.ir.trips import ENDLESS, UNKNOWN_TRIPS, is_unbounded, row_pointer, trips_of
from sketchtune.language.func import PrimFunc
from sketchtune.runtime.arguments import plain_array
from sketchtune.verify.lengths import capacities, usual_lengths

# Copying is much faster than drawing, so a large array repeats itself; after a prime, which no stride or tile divides.
PERIOD = 1_048_573
INTEGER_RANGE = (-128, 255)  # all of an 8-bit type; a product of two fits 32 bits many thousand times over
INDEX_OFFSETS = 64  # how far from 0 the first valid value of an index is looked for: 1 for Fortran, more for padding
SHIFT_RANGE = (0, 7)  # within the narrowest type
FLAT_ROWS = 4  # of harsh inputs, one row in so many is constant
OUTLIERS = 3  # at most, since each hides the other terms of its sums
EXTREME_SHARE = 7 / 8  # two neighbouring terms are then both the largest product in one place of 27


@dataclass(frozen=True, slots=True)
class Whole:
    """Whole numbers from `lo` to `hi`."""

    lo: int
    hi: int
    zero: bool = True  # whether 0 may be drawn; as a factor it would hide a dropped term

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        if self.zero or not self.lo <= 0 <= self.hi:
            return rng.integers(self.lo, self.hi + 1, count)
        values = rng.integers(self.lo, self.hi, count)
        return values + (values >= 0)


@dataclass(frozen=True, slots=True)
class Extremes(Whole):
    """Whole numbers that are mostly `lo` or `hi`. A saturating instruction goes wrong only where several such meet."""

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        ends = rng.choice([self.lo, self.hi], count)
        return np.where(rng.random(count) < EXTREME_SHARE, ends, Whole.draw(self, rng, count))


@dataclass(frozen=True, slots=True)
class Reals:
    """Numbers around `scale` or its negative. None is near zero, so that it is safe to divide by them."""

    scale: float = 1.0
    signed: bool = True

    @property
    def bound(self) -> float:
        return 1.5 * self.scale

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        values = rng.uniform(-1 if self.signed else 0, 1, count)
        return (values + np.copysign(0.5, values)) * self.scale


@dataclass(frozen=True, slots=True)
class Between:
    """Numbers in the middle half of a range."""

    lo: float
    hi: float

    @property
    def bound(self) -> float:
        return max(abs(self.lo), abs(self.hi))

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return self.lo + (self.hi - self.lo) * rng.uniform(0.25, 0.75, count)


@dataclass(frozen=True, slots=True)
class Harsh:
    """Floats that expose careless arithmetic: little contrast on a large offset, some flat rows, and a few outliers."""

    offset: float
    row: int  # the length of a row

    @property
    def bound(self) -> float:
        return self.offset**2

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        noise, rows = rng.random(count, np.float32) * 2 - 1, -(-count // self.row)
        values = np.resize(self.offset + noise, (rows, min(self.row, count)))
        values[1::FLAT_ROWS] = self.offset + noise[1:rows:FLAT_ROWS, None]
        values = values.reshape(-1)[:count]
        values[rng.integers(count, size=min(count // self.row // FLAT_ROWS, OUTLIERS))] = self.bound
        return values


# What a parameter is filled with.
Source: TypeAlias = Whole | Reals | Between | Harsh | Array


def checked_inputs(func: PrimFunc, inputs: Mapping[str, Any] | None) -> dict[int, Array]:
    """Check the user's `inputs`, and return the arrays by the position of their parameter."""
    if inputs is None:
        return {}
    wanted = {param.name: position for position, param in enumerate(func.params) if param.role != "output"}
    names = ", ".join(wanted) or "none"
    if not isinstance(inputs, Mapping):
        raise Error(f"inputs must be a dict of arrays by parameter name, not a {type(inputs).__name__}; names: {names}")
    arrays = {}
    for name, value in inputs.items():
        if name not in wanted:
            raise Error(f"inputs has {name!r}, which is no input of {func.name}; its inputs are: {names}")
        param = func.params[wanted[name]]
        demand = f"inputs[{name!r}] must be {param.dtype} of shape {param.shape}"
        is_number = type(value) in (bool, int) or (type(value) is float and dtypes.is_float(param.dtype))
        try:
            array = plain_array(f"inputs[{name!r}]", value, dtypes.numpy(param.dtype) if is_number else None)
        except (OverflowError, RuntimeError, TypeError, ValueError) as error:
            raise Error(f"{demand}: {error}") from None
        # An array of any size serves for a range: it is cut or repeated for each size that is checked.
        fits = [isinstance(wanted, Symbolic) or wanted == found for wanted, found in zip(param.shape, array.shape)]
        if array.ndim != len(param.shape) or not all(fits) or array.dtype != dtypes.numpy(param.dtype):
            raise Error(f"{demand}, not {array.dtype} of shape {array.shape}")
        arrays[wanted[name]] = array
    return arrays


def fill(array: Array, source: Source, rng: np.random.Generator) -> None:
    if isinstance(source, np.ndarray):
        array[...] = source
        return
    if not (flat := array.reshape(-1)).size:
        return
    flat[:PERIOD] = source.draw(rng, min(flat.size, PERIOD))
    for start in range(PERIOD, flat.size, PERIOD):
        flat[start : start + PERIOD] = flat[: min(flat.size - start, PERIOD)]


class Uses:
    """What a program does with its inputs, as far as that limits their values."""

    def __init__(self, func: PrimFunc) -> None:
        body = flatten(func.root.body)
        self._feeds: dict[Buffer, set[Buffer]] = {}
        for stmt in walk(body):
            if isinstance(stmt, Store):
                self._feeds.setdefault(stmt.buffer, set()).update(_loaded(stmt.value))
        expressions = list(all_expressions(body))
        operations = [expr for expr in expressions if isinstance(expr, Op)]

        self.need_positive = self._origins(
            op.args[0] for op in operations if op.name in (*ops.LOGARITHMS, "sqrt", "rsqrt", "pow", "acosh")
        )
        # The buffers that serve as an index or as a shift, and the values that are safe there.
        self.ranges: dict[Buffer, tuple[int, int]] = {}
        self._limit(self._origins(op.args[1] for op in operations if op.name in ("shl", "shr")), *SHIFT_RANGE)
        limited = [pair for access in elements(body) for pair in zip(access.indices, access.buffer.shape)]
        for op in operations:
            if op.name == "in_range":
                limited.append((ops.index(op.args[0]), ops.index(op.args[1]).const))
            elif op.name == "at_most":
                self._limit(self._origins(op.args[:1]), 0, ops.index(op.args[1]).const)
            elif op.name in ("lt", "le", "gt", "ge"):
                self._limit_length(*op.args)
                self._limit_length(*op.args[::-1])
        for index, extent in limited:
            if MEMORY in index.vars:
                self._limit(self._origins([index]), *_safe_range(index, extent))
        self.pointers: dict[Buffer, Array] = {}  # the row pointers, with contents for them
        loops = loops_in(func.root.body)
        for loop in loops:
            for stop in trips_of(loop).stops:
                self._limit_trips(loop, stop)
        # The lengths that only mask work, with their capacities. One that is an index too stops short of the end.
        self.lengths: dict[Buffer, int] = {}
        for buffer, capacity in capacities(func, operations).items():
            lo, hi = self.ranges.setdefault(buffer, (0, capacity))
            if lo <= 1 and hi >= capacity - 1 and buffer not in self.pointers:
                self.lengths[buffer] = min(hi, capacity)
        # Many `while` loops end only on positive numbers, as one that halves or doubles them does.
        self.has_while = any(loop.extent == ENDLESS and not trips_of(loop).stops for loop in loops)
        floats = {abs(expr.value) for expr in expressions if isinstance(expr, Const) and isinstance(expr.value, float)}
        self.constants = sorted(value for value in floats if 0 < value < 1e30)

    def whole(self, buffer: Buffer) -> Source:
        """Return whole numbers that are valid contents of a buffer."""
        if buffer in self.pointers:
            return self.pointers[buffer]
        if buffer in self.lengths:
            return usual_lengths(self.lengths)[buffer]
        least, most = dtypes.limits("int16" if dtypes.is_float(buffer.dtype) else buffer.dtype)
        lo, hi = self.ranges.get(buffer, (1, INTEGER_RANGE[1]) if self.has_while else INTEGER_RANGE)
        hi = min(most, hi)
        return Whole(min(hi, max(least, lo)), hi, zero=buffer in self.ranges or buffer.dtype == "bool")

    def _origins(self, exprs: Iterable[Expr]) -> set[Buffer]:
        """Find the buffers whose values reach these expressions, directly or through other buffers."""
        found: set[Buffer] = set()
        stack = [buffer for expr in exprs for buffer in _loaded(expr)]
        while stack:
            if (buffer := stack.pop()) not in found:
                found.add(buffer)
                stack += self._feeds.get(buffer, ())
        return found

    def _limit_length(self, position: Expr, length: Expr) -> None:
        """Let an integer that a loop's position is compared with, as in a mask `t < n`, range over that loop."""
        index = ops.exact_index(position)
        if index and index.terms and MEMORY not in index.vars and isinstance(length, Load):
            self._limit({length.buffer}, index.lo + 1, index.hi + 1)

    def _limit_trips(self, loop: For, stop: Index) -> None:
        """Keep a loaded trip count as small as in real use, where the rows share out the buffers that they walk."""
        if MEMORY not in stop.vars:
            return
        entries = min(_entries(loop), default=None)
        match stop.atom:
            case Opaque(Op("at_most", (Index() as length, _))) if row := row_pointer(length):
                buffer, dim = row[0].buffer, row[1]
                total = min(stop.hi, buffer.shape[dim] * UNKNOWN_TRIPS if entries is None else entries)
                if buffer not in self.pointers or total < self.pointers[buffer].max():
                    self.pointers[buffer] = _row_pointers(buffer, dim, total)
                return
        for buffer in self._origins([stop]):
            if entries is not None:
                self._limit({buffer}, 0, max(min(2 * entries // max(prod(buffer.shape), 1), entries), 1))
            elif is_unbounded(loop):
                self._limit({buffer}, 1, 2 * UNKNOWN_TRIPS)

    def _limit(self, buffers: set[Buffer], lo: int, hi: int) -> None:
        for buffer in buffers:
            old_lo, old_hi = self.ranges.get(buffer, (lo, hi))
            self.ranges[buffer] = max(lo, old_lo), min(hi, old_hi)


def _loaded(expr: Expr) -> Iterator[Buffer]:
    """The buffers whose values flow into `expr`. One that only picks the element of another is not among them."""
    if isinstance(expr, Load):
        yield expr.buffer
    else:
        for child in ops.children(expr):
            yield from _loaded(child)


def _entries(loop: For) -> Iterator[int]:
    """For each axis or dimension that a loop is sure to walk from a loaded start, yield the steps it has room for."""
    body = trips_of(loop).body
    walked = [pair for a in accesses(body) if a.certain for pair in zip(a.indices, a.buffer.shape)]
    walked += [(i, var.extent) for s in walk(body) if isinstance(s, Block) for var, i in s.axis_values.items()]
    for index, extent in walked:
        if (step := index.coefficient(loop.var)) > 0 and MEMORY in index.vars:
            rest = index - moved_by([loop.var, MEMORY], index)
            yield max((extent - 1 - rest.hi) // step + 1, 0)


def _row_pointers(buffer: Buffer, dim: int, total: int) -> Array:
    """Make pointers along a dimension that cut `total` entries into rows of random lengths, some of them empty."""
    total = min(total, dtypes.limits(buffer.dtype)[1])
    pointers = np.sort(np.random.default_rng(0).integers(max(total, 1), size=buffer.shape), axis=dim)
    np.moveaxis(pointers, dim, 0)[0], np.moveaxis(pointers, dim, 0)[-1] = 0, total
    return pointers.astype(buffer.dtype)


def _safe_range(index: Index, extent: int) -> tuple[int, int]:
    """Find a range of loaded values with which `index` stays in `range(extent)` in every iteration."""

    def leaves(lo: int, hi: int) -> bool:
        bounded = Rewrite(on_load=lambda load: Var("loaded", hi - lo + 1).index + lo).index(index)
        return bounded.lo < 0 or bounded.hi >= extent

    lo = next((value for value in (*range(INDEX_OFFSETS), -index.const) if not leaves(value, value)), None)
    if lo is None:
        return 0, max(extent - 1, 0)
    # An index that is clamped or wrapped takes anything. It gets as many values beyond its range as within.
    return lo, lo + bisect_left(range(lo + 1, lo + 2 * extent), True, key=lambda hi: leaves(lo, hi))
