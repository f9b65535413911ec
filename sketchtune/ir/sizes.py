"""Walks over a program's expressions, and the symbolic sizes that are left in them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from math import gcd, prod

from sketchtune.errors import Error
from sketchtune.ir import limits, ops
from sketchtune.ir.expr import Buffer, Expr, Extern, Op
from sketchtune.ir.function import Function
from sketchtune.ir.index import Index, Size, Symbolic, Var
from sketchtune.ir.rewrite import substitute
from sketchtune.ir.stmt import Block, Body, Evaluate, For, If, Stmt, Store, memoised, substatements, walk


def size_variables(func: Function) -> list[Size]:
    """A function's sizes, in order of first appearance, which is the same in all functions with its key."""
    if (key := (size_variables, func.buffers)) not in func.root.memo:
        exprs: list[Expr] = [size for buffer in func.buffers for size in _sizes(buffer)]
        exprs += [expr for stmt in walk((Block(func.root),)) for expr in _expressions(stmt)]
        func.root.memo[key] = tuple(dict.fromkeys(size for expr in exprs for size in _sizes_in(expr)))
    return list(func.root.memo[key])


@memoised
def uses_sizes(stmt: Stmt) -> bool:
    in_own = any(is_size(var) for expr in _expressions(stmt) for var in ops.variables(expr))
    return in_own or any(map(uses_sizes, substatements(stmt)))


def _sizes_in(expr: Expr) -> Iterator[Size]:
    if isinstance(expr, Index):
        yield from (atom for atom, _ in expr.terms if isinstance(atom, Size))
    parts = ops.children(expr)
    for part in reversed(parts) if isinstance(expr, Op) and expr.name in ("gt", "ge") else parts:
        yield from _sizes_in(part)


def ranged_size(name: str, values: range) -> Size:
    """Make a size that takes these values."""
    if not values or values.step < 0 or values.start < 0:
        raise Error(f"the range of size {name} must go up from 0 or more and not be empty, unlike {values}")
    limits.require(values[-1], limits.SIZE, f"the upper end of size {name}", "use a shorter range")
    return Size(name, values.start, values[-1], values.step if len(values) > 1 else 1)


def value_at(index: Index, values: Mapping[Size, int]) -> int:
    """The value of an expression of sizes."""
    return substitute(index, {size: Index(value) for size, value in values.items()}).const


def in_steps(index: Index) -> Index:
    """The same value, with each size spelt as a multiple of its range's step plus a constant."""
    sizes = [var for var in index.vars if isinstance(var, Size)]
    return substitute(index, {size: size.index // size.step * size.step + size.lo % size.step for size in sizes})


def _expressions(stmt: Stmt) -> Sequence[Expr]:
    """The expressions of a statement itself, symbolic sizes included."""
    match stmt:
        case Store():
            return (*stmt.indices, stmt.value)
        case If():
            return (stmt.condition,)
        case Evaluate():
            return (stmt.value,)
        case For():
            return (size_of(stmt.extent),)
    own = stmt.definition
    sizes = [size for buffer in (*own.allocs, *own.views) for size in _sizes(buffer)]
    return (*stmt.bindings, *stmt.guard, *sizes, *(size_of(axis.var.extent) for axis in own.axes))


def all_expressions(body: Body) -> Iterator[Expr]:
    """Every expression and subexpression in `body`."""
    return (inner for stmt in walk(body) for expr in _expressions(stmt) for inner in ops.subexpressions(expr))


def has_extern(body: Body) -> bool:
    """Whether `body` calls an unknown intrinsic, and so can be printed but not run."""
    return any(isinstance(expr, Extern) for expr in all_expressions(body))


def _sizes(buffer: Buffer) -> list[Index]:
    starts = buffer.window.starts if buffer.window else ()
    return [*starts, *real_shape(buffer)]


def real_shape(buffer: Buffer) -> tuple[Index, ...]:
    """A buffer's extents at the sizes of a call."""
    return buffer.sizes or tuple(map(size_of, buffer.shape))


def has_ranges(func: Function) -> bool:
    """Whether a function takes sizes at each call."""
    return any(size.has_range for size in size_variables(func.original))


def is_symbolic(func: Function) -> bool:
    """Whether a function has a size without a range. It can be scheduled, but not built."""
    return not all(size.has_range for size in size_variables(func))


def require_bounded(func: Function) -> None:
    """Refuse a function that still has a symbolic size without a range."""
    if names := [size.name for size in size_variables(func) if not size.has_range]:
        fixed, ranged = (", ".join(f"{name}={value}" for name in names) for value in (128, range(1, 513)))
        raise Error(
            f"{func.name} has the symbolic size {', '.join(names)}; fix it first: func.specialize({fixed}), "
            f"or give it a range: func.specialize({ranged})"
        )


def is_size(var: Var) -> bool:
    """Whether a variable is a symbolic size, rather than a loop or an axis."""
    return isinstance(var, Size)


def is_fixed(index: Index) -> bool:
    """Whether an index is made of constants and symbolic sizes alone."""
    return all(map(is_size, index.vars))


def product_of(factors: Iterable[Index]) -> Index:
    """Multiply, and keep constant factors outside, where they show what the product is a multiple of."""
    scales = [(factor, gcd(factor.const, *(c for _, c in factor.terms)) or 1) for factor in factors]
    rests = (factor // scale for factor, scale in scales)
    return reduce(lambda a, b: ops.index(ops.op("mul", a, b)), rests, Index(1)) * prod(scale for _, scale in scales)


def usual_sizes(func: Function) -> tuple[int, ...]:
    return tuple(size.usual for size in size_variables(func.original))


def shape_at(buffer: Buffer, values: Mapping[Size, int]) -> tuple[int, ...]:
    return tuple(value_at(size, values) for size in real_shape(buffer))


def usual(extent: int) -> int:
    """An extent at the sizes that kernels are timed at."""
    if not isinstance(extent, Symbolic) or extent == Symbolic.BOUND:
        return extent
    return value_at(extent.size, {size: size.usual for size in _sizes_in(extent.size)})


def extent_of(size: Index) -> int:
    return Symbolic(size) if size.terms else size.const


def size_of(extent: int) -> Index:
    return extent.size if isinstance(extent, Symbolic) else Index(extent)
