"""How much rounding can enter each buffer of a program, whatever the schedule, for inputs of a known kind."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from sketchtune.analysis.stores import NestedStore, nested_stores
from sketchtune.analysis.sums import Sum, sums, term_of
from sketchtune.ir import dtypes, ops
from sketchtune.ir.evaluator.plans import is_independent
from sketchtune.ir.expr import Buffer, Const, Expr, Load, Op
from sketchtune.ir.flatten import flatten
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.stmt import Body, For, Store, substatements
from sketchtune.ir.trips import is_unbounded, usual_trips
from sketchtune.language.func import PrimFunc

# Roundings counted for exp, log and the like. Ours and any libm's are within four units in the last place.
LIBRARY_ROUNDINGS = 4
# Passes over the program before a buffer that still changes is taken to feed itself. The first settles all others.
PASSES = 3
# The trips whose roundings are allowed for in a loop without a real bound. Generated inputs make far fewer.
UNBOUNDED_TRIPS = 1 << 12

_STEPS = (*ops.ROUNDINGS, "floordiv", "floormod", *ops.COMPARISONS, *ops.REINTERPRETS)
_WITHIN_ONE = ("tanh", "sigmoid", "erf", "sin", "cos")


class Values(NamedTuple):
    """What holds for all values of an expression or a buffer. Errors are relative to the evaluator's magnitudes."""

    bound: float = 0.0  # the greatest absolute value
    whole: bool = True  # they are whole numbers
    worst: float = 0.0  # the error if every rounding on the way went in one direction; 0 if they are exact
    variance: float = 0.0  # the error's square if the roundings are independent
    jumps: bool = False  # a rounded value met a discontinuity, such as a comparison, so the error is unbounded

    def __or__(self, other: Values) -> Values:
        """Join two descriptions into one that holds for both."""
        return Values(*map(max, self, other))._replace(whole=self.whole and other.whole)  # type: ignore[arg-type]

    def rounded(self, dtype: str, times: float = 1) -> Values:
        if not dtypes.is_float(dtype):
            return self._replace(whole=True, bound=min(self.bound, 2.0 ** dtypes.bits(dtype)))
        eps = epsilon(dtype)
        if self.whole and self.bound <= 2 / eps:
            return self
        return self._replace(whole=False, worst=self.worst + times * eps, variance=self.variance + times * eps**2)


class Rounding:
    """Propagates bounds on values and errors from `inputs` to all `buffers`, for sums chained up to `longest_chain`."""

    def __init__(self, func: PrimFunc, inputs: Mapping[Buffer, Values], longest_chain: int) -> None:
        body = flatten(func.root.body)
        writes = list(nested_stores(body))
        # How many stores one call executes, and how many of those are terms of a matrix product.
        self.stores = sum(map(_executions, writes))
        self.product_terms = sum(map(_executions, filter(_is_matrix_product, writes)))
        self.buffers = dict(inputs)
        self.overflows = False  # some exponential or sum may pass the range of its type
        self.selects = False  # it compares data, or keeps an extreme: with few distinct values, ties would hide a fault
        self._inputs = inputs
        # By how much each sum's chain of additions is shorter than its terms are many, since it is added in blocks.
        self._blocked = {found.site.store: max(_length(found) / longest_chain, 1) for found in sums(body)}
        self._sums: dict[Buffer, dict[Store, tuple[Values, int]]] = {}
        self._plain: dict[Buffer, Values] = {}
        for _ in range(PASSES):
            before = dict(self.buffers)
            for write in writes:
                self._run(write)
            if not (unsettled := [buffer for buffer, values in self.buffers.items() if before.get(buffer) != values]):
                break
        for buffer in unsettled:
            # A recurrence. Each step of the program may add its roundings.
            values = self.buffers[buffer]._replace(bound=math.inf)
            floats = [b.dtype for b in unsettled if dtypes.is_float(b.dtype)]
            narrowest = max(floats, key=epsilon, default=None)
            self.buffers[buffer] = values.rounded(narrowest, _steps(body)) if narrowest else values
        self.has_recurrence = bool(unsettled)
        self.has_sums = bool(self._sums)
        self.jumps = any(values.jumps for values in self.buffers.values())
        self.exact_sums = sum(dtypes.is_float(b.dtype) and not self.buffers[b].worst for b in self._sums)

    def _run(self, write: NestedStore) -> None:
        buffer, target = write.store.buffer, Load(write.store.buffer, write.store.indices)
        jumps = Values(jumps=any(self._of(expr).jumps for expr in (*write.conditions, *target.indices)))
        match write.store.value:
            case Op("add" | "sub", (a, b)) if target in (a, b) or write.store in self._blocked:
                term = self._of(term_of(write.store) or (b if a == target else a)) | jumps
                self._sums.setdefault(buffer, {})[write.store] = term, _terms_per_element(write)
            case value:
                self.selects |= isinstance(value, Op) and value.name in ("min", "max") and target in value.args
                self._plain[buffer] = self._plain.get(buffer, Values()) | self._of(value) | jumps
        values = self._inputs.get(buffer, Values()) | self._plain.get(buffer, Values())
        for store, (term, count) in self._sums.get(buffer, {}).items():
            values = (values | term)._replace(bound=values.bound + count * term.bound)
            if store in self._blocked:  # A half float is rounded when it is complete, and as a part of an `rfactor`.
                values = values.rounded(dtypes.widened(buffer.dtype), count / self._blocked[store])
                values = values.rounded(buffer.dtype, 2) if buffer.dtype in dtypes.HALVES else values
            else:
                values = values.rounded(buffer.dtype, count)
        self.overflows |= dtypes.is_float(buffer.dtype) and _largest(buffer.dtype) < values.bound < math.inf
        self.buffers[buffer] = values

    def _of(self, expr: Expr) -> Values:
        args = [self._of(child) for child in ops.children(expr)]
        jumps = any(arg.jumps for arg in args)
        match expr:
            case Const(value) if math.isfinite(value):
                return Values(abs(value), float(value).is_integer())
            case Index():
                return Values(max(-expr.lo, expr.hi), jumps=jumps)
            case Load():
                return self.buffers.get(expr.buffer, Values()) | Values(jumps=jumps)
            case Op():
                return self._operation(expr, args) | Values(jumps=jumps)
        return Values()  # an infinity is exact, and so is all that is computed from it

    def _operation(self, op: Op, args: list[Values]) -> Values:
        a, b = args[-2:] if len(args) > 1 else (args[0], Values())
        either = a | b
        if op.name in _STEPS or (op.name == "cast" and not dtypes.is_float(op.dtype)):
            self.selects |= op.name in ops.COMPARISONS and MEMORY in ops.variables(op)
            either = either._replace(jumps=either.worst > 0)
        match op.name:
            case "neg" | "abs" | "min" | "max" | "select" | "if_then_else":
                return either
            case "add" | "sub":
                return either._replace(bound=a.bound + b.bound).rounded(op.dtype)
            case "mul":
                bound = a.bound and b.bound and a.bound * b.bound
                return Values(bound, either.whole, a.worst + b.worst, a.variance + b.variance).rounded(op.dtype)
            case _ if op.dtype == "bool":
                return Values(1, jumps=either.jumps)
            case "floor" | "ceil" | "round":
                return Values(a.bound + 1, jumps=either.jumps)
            case "cast" if op.dtype in dtypes.HALVES and not a.worst:
                # The reference makes this cast too, and from the very same value.
                return a._replace(bound=a.bound * (1 + epsilon(op.dtype)))
            case "cast":
                return either.rounded(op.dtype)
            case name if name in ops.REINTERPRETS:  # It is exact, and may be any value of its type.
                whole = not dtypes.is_float(op.dtype)
                return Values(2.0 ** dtypes.bits(op.dtype) if whole else math.inf, whole, jumps=either.jumps)
            case "exp" | "sinh" | "cosh":
                fits = a.bound < math.log(_largest(op.dtype))
                self.overflows |= not fits
                bound = math.exp(a.bound) if fits else math.inf
            case "sqrt":
                bound = math.sqrt(a.bound)
            case "div" if isinstance(divisor := op.args[1], Const) and divisor.value:
                bound = a.bound / abs(divisor.value)
            case name:
                bound = 1 if name in _WITHIN_ONE else math.inf
        times = 1 if op.name in ("div", "sqrt") else LIBRARY_ROUNDINGS
        return either._replace(bound=bound, whole=False).rounded(op.dtype, times)


def epsilon(dtype: str) -> float:
    return float(dtypes.finfo(dtype).eps)


def _largest(dtype: str) -> float:
    return float(dtypes.finfo(dtype).max)


def _executions(write: NestedStore) -> int:
    """Estimate how often a store runs. An init runs only where the reduction's loops are all at 0."""
    held: set[Var] = set()
    for condition in write.conditions:
        match condition:
            case Op("eq", (Index(lo=0) as iteration, zero)) if zero == ZERO:
                held.update(atom for atom, _ in iteration.terms if isinstance(atom, Var))
    return math.ceil(math.prod(usual_trips(loop) for loop in write.loops if loop.var not in held))


def _is_matrix_product(write: NestedStore) -> bool:
    match write.store.value:
        case Op("add", (Load(), Op("mul", factors)) | (Op("mul", factors), Load())):
            return not any(all(loop.var in ops.variables(factor) for loop in write.loops) for factor in factors)
    return False


def _steps(body: Body) -> int:
    """Bound the length of the longest chain of dependent operations in `body`."""
    steps = 0
    for stmt in body:
        if isinstance(stmt, Store):
            steps += sum(isinstance(expr, Op) for expr in ops.subexpressions(stmt.value))
        repeats = _most_trips(stmt) if isinstance(stmt, For) and not is_independent(stmt) else 1
        steps += repeats * _steps(substatements(stmt))
    return steps


def _terms_per_element(write: NestedStore) -> int:
    """Estimate how often a store updates one element: its executions, divided by the elements that it reaches."""
    indices = [index for index in write.store.indices if MEMORY not in index.vars]
    used = frozenset().union(*(index.vars for index in indices))
    trips = {loop.var: _most_trips(loop) for loop in write.loops}
    places = min(math.prod(trips[var] for var in used), math.prod(index.hi - index.lo + 1 for index in indices))
    return -(-math.prod(trips.values()) // places)


def _length(found: Sum) -> int:
    return math.prod(_most_trips(loop) for loop in found.loops if loop.var in found.reduction)


def _most_trips(loop: For) -> int:
    return UNBOUNDED_TRIPS if is_unbounded(loop) else loop.extent
