"""Runs a flattened program on lanes: iterations of independent loops, which take each statement together."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import product
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sketchtune.errors import BoundsError, Error
from sketchtune.ir import dtypes, ops
from sketchtune.ir.evaluator import numbers
from sketchtune.ir.evaluator.magnitudes import Magnitudes, Number, magnitude_of
from sketchtune.ir.evaluator.numbers import UFUNCS, held_as
from sketchtune.ir.evaluator.plans import Reduction, is_independent, reduction
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.flatten import elements, unfuse
from sketchtune.ir.index import MEMORY, Atom, Digit, Index, Var
from sketchtune.ir.stmt import Block, Body, For, If, Stmt, Store, step_count, substatements
from sketchtune.ir.trips import has_loaded_trips, row_pointer, trips_of, usual_trips

# Elements in any one temporary array: 4 MiB of float64. Larger ones fall out of the cache, and run no faster.
TILE = 1 << 19
# A statement takes Python some 60 microseconds, and a reduction three times that. Building a nest takes 30 ms, and a
# store in plain native code, with its magnitude, 3 ns.
REDUCTION_STEPS, STEPS_PER_BUILD, STORES_PER_STEP = 3, 500, 20_000


class Lanes(NamedTuple):
    """The iterations that run together. A value is a scalar, or broadcasts over one array axis for each of `ranges`."""

    fixed: Mapping[Var, int]
    ranges: Mapping[Var, range]
    mask: Any = None  # the lanes that are running; None if all are

    def enter(self, tile: Mapping[Var, range]) -> Lanes:
        wide = {var: values for var, values in tile.items() if len(values) > 1}
        fixed = {**self.fixed, **{var: values.start for var, values in tile.items() if var not in wide}}
        mask = None if self.mask is None else self.mask.reshape(self.mask.shape + (1,) * len(wide))
        return Lanes(fixed, {**self.ranges, **wide}, mask)

    def where(self, condition: Any) -> Lanes | None:
        """The running lanes in which `condition` holds, if there are any."""
        if condition.all():
            return self
        mask = condition & (True if self.mask is None else self.mask)
        return self._replace(mask=mask) if mask.any() else None

    @property
    def size(self) -> int:
        return prod(map(len, self.ranges.values()))


class Cells(NamedTuple):
    """A buffer's elements in row-major order. A buffer allocated inside lanes has one copy per lane."""

    values: NDArray[Any]
    magnitudes: NDArray[Any] | None
    owners: Mapping[Var, range]


class Window(NamedTuple):
    """The elements that an affine access touches, as offset and strides into a buffer."""

    offset: int
    shape: list[int]
    strides: list[int]

    def of(self, flat: NDArray[Any]) -> Any:
        size = flat.itemsize
        return np.ndarray(self.shape, flat.dtype, flat, self.offset * size, [stride * size for stride in self.strides])


class Machine:
    def __init__(
        self,
        initial: Mapping[Buffer, NDArray[Any]],
        *,
        wide: bool = False,
        magnitudes: Magnitudes | None = None,
        native: Callable[[Stmt, Machine], None] | None = None,
    ) -> None:
        """`native` runs a top-level statement on the machine's storage, in place of many steps of Python."""
        self.native = native
        self.initial = initial
        self.wide = wide
        self.magnitudes = magnitudes
        self.memory: dict[Buffer, Cells] = {}
        self.written: set[Buffer] = set()
        self._plans: dict[For, Reduction | int] = {}

    def run_program(self, body: Body, keep: Collection[Buffer] | None = None) -> None:
        """Run top-level statements. Buffers that are not in `keep` are freed after their last use."""
        used = [elements((stmt,)) for stmt in body]
        last_use = {element.buffer: position for position, found in enumerate(used) for element in found}
        self.written.update(element.buffer for found in used for element in found if isinstance(element, Store))
        for position, stmt in enumerate(body):
            if self.is_stepped(nest := unfuse(stmt)) and self.native:
                self.native(nest, self)
            else:
                self.run((nest,), Lanes({}, {}))
            for buffer in {element.buffer for element in used[position]}:
                if keep is not None and last_use[buffer] == position and buffer not in keep:
                    self.memory.pop(buffer, None)

    def storage(self, buffer: Buffer) -> Cells:
        """Return a buffer's memory, which is allocated on first use. The caller's arrays are never written."""
        if buffer not in self.memory:
            given = self.initial.get(buffer)
            if given is not None and buffer not in self.written:
                self.memory[buffer] = Cells(np.ravel(given), None, {})
            else:
                self.allocate(buffer, {}, given)
        return self.memory[buffer]

    def allocate(self, buffer: Buffer, owners: Mapping[Var, range], given: NDArray[Any] | None = None) -> None:
        size, dtype = prod(buffer.shape) * prod(map(len, owners.values())), held_as(buffer.dtype, self.wide)
        try:
            values = np.zeros(size, dtype) if given is None else np.array(given, dtype, order="C").ravel()
        except MemoryError:
            raise Error(f"{buffer.name}, of shape {buffer.shape}, does not fit in memory; use smaller sizes") from None
        tracked = self.magnitudes and dtypes.is_float(buffer.dtype)
        self.memory[buffer] = Cells(values, np.abs(values) if tracked else None, owners)

    def contents(self, buffer: Buffer) -> Number:
        self.written.add(buffer)
        return Number(*(None if flat is None else flat.reshape(buffer.shape) for flat in self.storage(buffer)[:2]))

    def run(self, body: Body, lanes: Lanes) -> None:
        for stmt in body:
            match stmt:
                case Store():
                    self.store(stmt, self.value(stmt.value, lanes), lanes)
                case If():
                    holds = np.array(self.value(stmt.condition, lanes).value)  # a copy: the body may overwrite it
                    for branch, condition in ((stmt.body, holds), (stmt.orelse, ~holds)):
                        if branch and (taken := lanes.where(condition)):
                            self.run(branch, taken)
                case Block():
                    for buffer in stmt.definition.allocs:
                        self.allocate(buffer, lanes.ranges)
                    self.run(stmt.definition.body, lanes)
                case For():
                    self.loop(stmt, lanes)

    def loop(self, loop: For, lanes: Lanes) -> None:
        """Run a loop over the trips that any lane takes. Its body still tests which lanes take each one."""
        trips, plan = trips_of(loop), self.plan(loop)
        if not (entering := lanes.where(np.array(self.value(trips.before, lanes).value))):
            return
        starts = [int(_running(entering, self.index(bound, entering))[0].min()) for bound in trips.starts]
        stops = [int(_running(entering, self.index(bound, entering))[0].max()) for bound in trips.stops]
        span = range(max([0, *starts]), min([loop.extent, *stops]))
        if isinstance(plan, Reduction):
            self.reduce(plan, lanes, span)
            return
        for values in _chunks(span, plan // lanes.size):
            inside = entering.enter({loop.var: values})
            if trips.condition != ops.TRUE and not inside.where(self.value(trips.goes_on(loop.var), inside).value):
                break
            self.run(loop.body, inside)

    def plan(self, loop: For) -> Reduction | int:
        """Choose how a loop runs: as a reduction, or on the returned number of lanes. 0 means one at a time."""
        if loop not in self._plans:
            self._plans[loop] = reduction(loop) or (TILE // self.volume(loop.body) if is_independent(loop) else 0)
        return self._plans[loop]

    def is_stepped(self, stmt: Stmt) -> bool:
        """Whether a statement takes Python so many steps that the `native` runner, if there is one, is faster."""
        if not self.native or has_loaded_trips((stmt,)):
            return bool(self.native)
        return self.steps((stmt,), 1) > STEPS_PER_BUILD + step_count((stmt,)) / STORES_PER_STEP

    def steps(self, body: Body, lanes: int) -> int:
        """How many statements Python goes through to run `body` in so many lanes."""
        total = 0
        for stmt in body:
            if not isinstance(stmt, For):
                total += 1 + self.steps(substatements(stmt), lanes)
            elif isinstance(plan := self.plan(stmt), Reduction):
                total += REDUCTION_STEPS
            else:
                width = min(max(plan // lanes, 1), stmt.extent)
                total += -(-stmt.extent // width) * self.steps(stmt.body, lanes * width)
        return total

    def volume(self, body: Body) -> int:
        """The most elements that one lane needs at a time to run `body`."""
        sizes = [1]
        for stmt in body:
            sizes.append(self.volume(substatements(stmt)))
            if isinstance(stmt, For) and (plan := self.plan(stmt)):
                if trips_of(stmt).is_loaded:
                    sizes[-1] *= ceil(usual_trips(stmt))
                elif isinstance(plan, Reduction) and plan.is_matrix_product:  # whose terms are never formed
                    sizes[-1] = prod(var.extent for var in plan.loops if var not in plan.folded)
                else:
                    sizes[-1] *= stmt.extent
            elif isinstance(stmt, Block):
                sizes += [prod(buffer.shape) for buffer in stmt.definition.allocs]
        return max(sizes)

    def reduce(self, plan: Reduction, outer: Lanes, span: range) -> None:
        """Run a reduction, with its outermost loop over `span`."""
        for tiles in self.tiles(plan, outer, span) if span else ():
            first = outer.enter({**tiles[0], **dict.fromkeys(plan.folded, range(1))})
            if plan.init:
                self.run((If(plan.condition, plan.init),), first)
            total, reached = None, np.False_
            for tile in tiles:
                entered = outer.enter(tile)
                if not (lanes := entered.where(self.value(plan.condition, entered).value)):
                    continue
                part, mask = self.fold(plan, lanes)
                lanes = first._replace(mask=mask)
                if plan.collides:
                    self.scatter(plan, part, lanes)
                    continue
                if mask is not None:
                    part = numbers.choose(mask, part, Number(numbers.identity(plan.fold, part.value.dtype)))
                total = part if total is None else numbers.compute(plan.fold, [total, part], self.magnitudes)
                reached = reached | (np.True_ if mask is None else mask)
            if total is not None and (lanes := first.where(reached)):
                self.store(
                    plan.target,
                    numbers.compute(plan.fold, [self.load(plan.target, lanes), total], self.magnitudes),
                    lanes,
                )

    def tiles(self, plan: Reduction, outer: Lanes, span: range) -> Iterator[list[dict[Var, range]]]:
        """Cover a reduction with boxes so small that no factor or target has more than `TILE` elements in all lanes.

        Boxes that differ only along the reduction axes come in one list.
        """

        def footprint(expr: Expr) -> frozenset[Var]:
            owners = (self.memory[buffer].owners for buffer in ops.loaded(expr) if buffer in self.memory)
            used = (ops.variables(expr) | ops.variables(plan.condition)).union(*owners)
            return used if plan.is_matrix_product and outer.mask is None else used.union(outer.ranges)

        def size(used: frozenset[Var]) -> int:
            lanes = prod(len(values) for var, values in outer.ranges.items() if var in used)
            return lanes * prod(step for var, step in steps.items() if var in used)

        spans = {var: range(var.extent) for var in plan.loops} | {plan.loops[0]: span}
        steps = {var: len(values) for var, values in spans.items()}
        arrays = [footprint(expr) for expr in (*plan.factors, plan.target)]
        if plan.collides:
            arrays = [frozenset((*plan.loops, *outer.ranges))]
        while size(largest := max(arrays, key=size)) > max(TILE, outer.size):
            longest = max((var for var in plan.loops if var in largest), key=steps.__getitem__)
            steps[longest] = (steps[longest] + 1) // 2
        parts = list(boxes({var: step for var, step in steps.items() if var in plan.folded}, spans))
        for box in boxes({var: step for var, step in steps.items() if var not in plan.folded}, spans):
            yield [{var: (box | part)[var] for var in plan.loops} for part in parts]

    def fold(self, plan: Reduction, lanes: Lanes) -> tuple[Number, Any]:
        """Reduce one tile along its reduction axes. Return the result, and the mask of lanes that had a term."""
        factors = [self.value(factor, lanes) for factor in plan.factors]
        axes = {axis: len(values) for axis, (var, values) in enumerate(lanes.ranges.items()) if var in plan.folded}
        if lanes.mask is not None and any(lanes.mask.shape[axis] > 1 for axis in axes):
            idle = Number(numbers.identity(plan.fold, factors[0].value.dtype))
            factors = [numbers.choose(lanes.mask, factors[0], idle)]
        total = numbers.fold_axes(plan.fold, factors, axes, len(lanes.ranges), self.magnitudes)
        return total, None if lanes.mask is None else lanes.mask.any(tuple(axes))

    def scatter(self, plan: Reduction, terms: Number, lanes: Lanes) -> None:
        values, magnitudes, _ = self.storage(plan.target.buffer)
        positions = self.positions(plan.target, lanes)
        UFUNCS[plan.fold].at(values, *_running(lanes, positions, terms.value))
        if magnitudes is not None:
            grow = UFUNCS["max" if plan.fold == "min" else plan.fold]
            grow.at(magnitudes, *_running(lanes, positions, magnitude_of(terms)))

    def value(self, expr: Expr, lanes: Lanes) -> Number:
        match expr:
            case Load():
                return self.load(expr, lanes)
            case Index():
                return Number(np.asarray(self.index(expr, lanes), np.int64))
            case Const():
                return Number(held_as(expr.dtype, self.wide).type(expr.value))
            case Op("cast", (arg,)):
                return numbers.convert(self.value(arg, lanes), arg.dtype, expr.dtype, self.wide)
            case Op(name, (arg,)) if name in ops.REINTERPRETS:
                return numbers.reinterpret(self.value(arg, lanes), arg.dtype, expr.dtype, self.wide)
            case Op("eq" | "ne" as name, (a, b)) if a == b:
                # A test for NaN. A sum that is computed on demand a second time may differ in its last bit.
                return numbers.compute(name, [self.value(a, lanes)] * 2, self.magnitudes)
            case Op("and", (a, b)):
                return self.choice(a, b, ops.FALSE, lanes)
            case Op("or", (a, b)):
                return self.choice(a, ops.TRUE, b, lanes)
            case Op(name, (condition, a, b)) if name in ops.CHOICES:
                return self.choice(condition, a, b, lanes)
            case Op(name, (index, Index(const=limit))) if name in ops.CHECKS:
                at = self.value(index, lanes).value
                is_row = name == "at_most" and row_pointer(ops.index(index)) is not None
                wrong = (at < 0) | (at >= limit) if name == "in_range" else (at > limit) | ((at < 0) & is_row)
                if failing := lanes.where(wrong):
                    sources = " and ".join(buffer.name for buffer in ops.loaded(index))
                    what = "an index" if name == "in_range" else "a row's length" if is_row else "a loop's length"
                    raise BoundsError(
                        f"{what} from {sources} is {_running(failing, at)[0][0]}, which is out of bounds for a buffer "
                        f"of length {limit}; correct the data"
                    )
                return Number(np.where(wrong, 0, at))
        assert isinstance(expr, Op)
        return numbers.compute(expr.name, [self.value(arg, lanes) for arg in expr.args], self.magnitudes)

    def choice(self, condition: Expr, a: Expr, b: Expr, lanes: Lanes) -> Number:
        holds = self.value(condition, lanes).value
        then, otherwise = lanes.where(holds), lanes.where(~holds)
        if then and otherwise:
            return numbers.choose(holds, self.value(a, then), self.value(b, otherwise))
        return self.value(a if then else b, lanes)

    def index(self, index: Index, lanes: Lanes) -> Any:
        return sum([self.atom(atom, lanes) * coefficient for atom, coefficient in index.terms], index.const)

    def atom(self, atom: Atom, lanes: Lanes) -> Any:
        if isinstance(atom, Digit):
            return atom.of(self.index(atom.source, lanes))
        if not isinstance(atom, Var):
            return self.value(atom.expr, lanes).value
        if (values := lanes.ranges.get(atom)) is None:
            return lanes.fixed[atom]
        return np.arange(values.start, values.stop).reshape([-1 if var is atom else 1 for var in lanes.ranges])

    def load(self, load: Load, lanes: Lanes) -> Number:
        if window := self.window(load, lanes):
            values, magnitudes, _ = self.storage(load.buffer)
            value = window.of(values).astype(held_as(load.dtype, self.wide), copy=False)
            return Number(value, None if magnitudes is None else window.of(magnitudes))
        return self.gather(load.buffer, self.positions(load, lanes))

    def gather(self, buffer: Buffer, positions: Any) -> Number:
        values, magnitudes, _ = self.storage(buffer)
        value = values[positions].astype(held_as(buffer.dtype, self.wide), copy=False)
        return Number(value, None if magnitudes is None else magnitudes[positions])

    def store(self, target: Load | Store, number: Number, lanes: Lanes) -> None:
        values, magnitudes, _ = self.storage(target.buffer)
        writes = (
            [(values, number.value)]
            if magnitudes is None
            else [(magnitudes, magnitude_of(number)), (values, number.value)]
        )
        window = self.window(target, lanes)
        positions = None if window else self.positions(target, lanes)
        for flat, new in writes:
            if window:
                np.copyto(window.of(flat), new, casting="unsafe", where=True if lanes.mask is None else lanes.mask)
            else:
                where, what = _running(lanes, positions, new)
                flat[where] = what

    def dimensions(self, access: Load | Store) -> Iterator[tuple[Index, int]]:
        if storage := self.memory.get(access.buffer):
            yield from ((var.index - values.start, len(values)) for var, values in storage.owners.items())
        yield from zip(access.indices, access.buffer.shape)

    def window(self, access: Load | Store, lanes: Lanes) -> Window | None:
        """Return an access as a strided view, if it is affine in the lanes and all lanes stay inside the buffer."""
        offset, strides = 0, dict.fromkeys(lanes.ranges, 0)
        for index, extent in self.dimensions(access):
            strides = {var: stride * extent for var, stride in strides.items()}
            first, below, above = index.const, 0, 0
            for atom, coefficient in index.terms:
                if isinstance(atom, Var) and (values := lanes.ranges.get(atom)):
                    strides[atom] += coefficient
                    first += coefficient * values.start
                    reach = coefficient * (len(values) - 1)
                    below, above = below + min(reach, 0), above + max(reach, 0)
                elif MEMORY not in atom.vars and atom.vars.isdisjoint(lanes.ranges):
                    first += coefficient * int(self.atom(atom, lanes))
                else:
                    return None
            if first + below < 0 or first + above >= extent:
                return None
            offset = offset * extent + first
        shape = [len(lanes.ranges[var]) if stride else 1 for var, stride in strides.items()]
        return Window(offset, shape, list(strides.values()))

    def positions(self, access: Load | Store, lanes: Lanes) -> Any:
        """The row-major position that each lane touches. An idle lane gets some position inside the buffer."""
        parts, stride = [], 1
        for at, extent in reversed(list(self.coordinates(access, lanes))):
            parts.append(at * stride)
            stride *= extent
        return sum(sorted(parts, key=np.size), np.int64(0))

    def coordinates(self, access: Load | Store, lanes: Lanes) -> Iterator[tuple[Any, int]]:
        """Yield each dimension's index in every lane, with its extent. An index out of bounds is an error."""
        for index, extent in self.dimensions(access):
            at = np.asarray(self.index(index, lanes))
            if (outside := (at < 0) | (at >= extent)).any():
                if failing := lanes.where(outside):
                    raise BoundsError(
                        f"{access.buffer.name}, of shape {access.buffer.shape}, is accessed out of bounds at index "
                        f"{_running(failing, at)[0][0]}; correct the index, or the data that it is computed from"
                    )
                at = np.where(outside, 0, at)
            yield at, extent


def _running(lanes: Lanes, *arrays: Any) -> list[Any]:
    """The elements of arrays in the running lanes, as vectors of one length."""
    mask, *whole = np.broadcast_arrays(True if lanes.mask is None else lanes.mask, *arrays)
    return [array[mask] for array in whole]


def _chunks(span: range, step: int) -> Iterator[range]:
    return (span[at : at + max(step, 1)] for at in range(0, len(span), max(step, 1)))


def boxes(steps: Mapping[Var, int], spans: Mapping[Var, range] | None = None) -> Iterator[dict[Var, range]]:
    """Cover the iterations of some loops, in order, with boxes that are at most `steps` long along each."""
    chunks = (_chunks(spans[var] if spans else range(var.extent), step) for var, step in steps.items())
    return (dict(zip(steps, box)) for box in product(*chunks))
