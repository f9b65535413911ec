"""The operators, and the constructors that keep expressions typed, folded and in normal form.

Values follow NumPy: integers wrap, `floordiv` and `floormod` round down and give 0 for a zero integer divisor, `min`
and `max` pass NaN on, `round` goes to even. `select`, `if_then_else`, `and` and `or` evaluate only what they need.
An integer to a negative power, which NumPy refuses, is rounded toward zero.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.expr import Buffer, Const, Expr, Extern, Handle, Load, Op
from sketchtune.ir.index import MEMORY, Digit, Index, Opaque, Symbolic, Var

ARITHMETIC = ("add", "sub", "mul", "div", "floordiv", "floormod", "min", "max", "neg", "abs")
BITWISE = ("bitand", "bitor", "bitxor", "bitnot", "shl", "shr")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LOGIC = ("and", "or", "not")
CHOICES = ("if_then_else", "select")
LOGARITHMS = ("log", "log2", "log10")
# Rare in hot loops, so every target calls its C library for them, under these names.
LIBRARY = ("asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", "hypot")
ROUNDINGS = ("floor", "ceil", "round")
MATH = ("exp", *LOGARITHMS, "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sin", "cos", "pow", *LIBRARY, *ROUNDINGS)
BINARY_MATH = ("pow", "atan2", "hypot")
BIT_COUNTS = ("popcount", "clz")  # of the bits that are set, and of the leading zeros
# The same bits as another type. Each type has an operator, so that `op` can rebuild a node from its name and arguments.
REINTERPRETS = {f"as_{dtype}": dtype for dtype in (*dtypes.INTEGERS, *dtypes.FLOATS)}
# `in_range(i, n)` and `at_most(i, n)` are the index i. It is an error if that is outside `range(n)`, or above n.
CHECKS = ("in_range", "at_most")
# Lowering's name for a `mul` in the term of a sum, which may be fused with the addition and so go unrounded.
PRODUCT = "product"
CHECK = "check"  # what lowering makes of both CHECKS: `in_range`, with a number that identifies the check
OPERATORS = (*ARITHMETIC, *BITWISE, *COMPARISONS, *LOGIC, *CHOICES, *MATH, *BIT_COUNTS, *REINTERPRETS, "cast")

TRUE = Const(True, "bool")
FALSE = Const(False, "bool")

Operand = Expr | bool | int | float
_INDEX_TYPES = ("int32", "int64")  # what TVM computes indices in
_INDEX_OPERATORS = ("add", "sub", "mul", "floordiv", "floormod", "min", "max", "neg")


def const(value: bool | int | float, dtype: str) -> Expr:
    """`value` as the nearest number of that type; integers wrap."""
    if dtypes.is_float(dtype):
        with np.errstate(over="ignore"):
            return Const(float(np.array(value, dtypes.numpy(dtype))), dtype)
    if dtype == "bool":
        return Const(bool(value), dtype)
    if isinstance(value, float) and not np.isfinite(value):
        raise Error(f"{value} is not a value of {dtype}; use a float type, or T.min_value and T.max_value")
    if dtype == "index":
        return Index(int(value))
    lo, hi = dtypes.limits(dtype)
    return Const((int(value) - lo) % (hi - lo + 1) + lo, dtype)


def cast(value: Operand, dtype: str) -> Expr:
    if isinstance(value, bool | int | float):
        return const(value, dtype)
    if value.dtype == dtype:
        return value
    if isinstance(value, Const):
        return const(value.value, dtype)
    if isinstance(value, Index) and not value.terms:
        return const(value.const, dtype)
    if dtype == "index" and (exact := _as_index(value)):
        return exact
    return _node("cast", (value,), dtype)


def index(value: Operand) -> Index:
    """An integer expression as an index."""
    result = cast(value, "index")
    assert isinstance(result, Index)
    return result


def op(name: str, *operands: Operand) -> Expr:
    """Apply an operator. A Python number takes the type of the operand beside it."""
    if name in LOGIC:
        return _logic(name, [cast(operand, "bool") for operand in operands])
    if name in CHOICES:
        condition, dtype = cast(operands[0], "bool"), _common_type(operands[1:])
        then, otherwise = (cast(operand, dtype) for operand in operands[1:])
        if isinstance(condition, Const):
            return then if condition.value else otherwise
        return _node(name, (condition, then, otherwise), then.dtype)
    if name in REINTERPRETS or name in BIT_COUNTS:
        return _on_bits(name, operands[0])
    dtype = _common_type(operands)
    if dtypes.is_float(dtype) and (exact := _without_rounding_integers(name, operands, dtype)):
        return exact
    args = tuple(cast(operand, dtype) for operand in operands)
    if not dtypes.is_float(dtype):
        if name in ROUNDINGS:
            return args[0]
        if (name in MATH or name == "div") and not (name == "pow" and _is_whole_power(*args)):
            return op(name, *(cast(arg, "float32") for arg in args))
        if dtype == "bool" and name not in COMPARISONS and name not in ("bitand", "bitor", "bitxor", "bitnot"):
            return op(name, *(cast(arg, "int32") for arg in args))
    elif name in BITWISE:
        raise Error(f"a bit operation needs integers, not {dtype}; cast its operands")
    if dtype == "index" and (folded := _index_op(name, index(args[0]), index(args[-1]))):
        return folded
    if name == "neg" and isinstance(args[0], Const):
        return const(-args[0].value, dtype)
    return _node(name, args, "bool" if name in COMPARISONS else dtype)


def _on_bits(name: str, operand: Operand) -> Expr:
    """Reinterpret a value, or count its bits. A number without a type has the result's width, or else 32 bits."""
    result = REINTERPRETS.get(name)
    width = dtypes.bits(result) if result else 32
    if isinstance(operand, int | float | Index):
        operand = cast(operand, f"float{max(width, 16)}" if isinstance(operand, float) else f"int{width}")
    source = operand.dtype
    if result is None:
        if source not in dtypes.INTEGERS:
            raise Error(f"{name} needs an integer, not a {source}; cast or reinterpret it")
        return Op(name, (operand,), source)
    if source == "bool" or dtypes.bits(source) != width:
        raise Error(f"a {source} cannot be reinterpreted as a {result}; cast it to a type of {width} bits first")
    if source == result or not (dtypes.is_float(source) or dtypes.is_float(result)):
        return cast(operand, result)  # Integers wrap, which keeps their bits.
    return Op(name, (operand,), result)


def clamped(position: Operand, extent: int) -> Index:
    """Keep a position below an extent, and not below 0. That proves to lowering that an access needs no check."""
    return index(op("max", op("min", index(position), extent - 1), 0))


def bounds_checked(indices: Sequence[Index], shape: Sequence[int]) -> tuple[Index, ...]:
    """Add a bounds check to each loaded index, for an access whose buffer is about to be removed or reshaped."""
    sizes = (n.size if isinstance(n, Symbolic) else n for n in shape)
    return tuple(index(op("in_range", i, n)) if MEMORY in i.vars else i for i, n in zip(indices, sizes))


def with_checks(value: Expr, indices: Sequence[Index]) -> Expr:
    """Make `value` depend on each checked index that it does not use already, so that the check still runs."""
    for check in indices:
        match check.atom:
            case Opaque(Op("in_range", (unchecked, _)) as node) if node not in subexpressions(value):
                value = op("if_then_else", op("eq", check, unchecked), value, const(0, value.dtype))
    return value


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = op("and", result, condition)
    return result


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    """The conditions that `all_of` would join into this one."""
    if isinstance(condition, Op) and condition.name == "and":
        return conjuncts(condition.args[0]) + conjuncts(condition.args[1])
    return () if condition == TRUE else (condition,)


def children(expr: Expr) -> tuple[Expr, ...]:
    # Every walk passes through here, and `match` takes three times as long to rule out a class.
    if type(expr) is Index:
        if not (atoms := [atom for atom, _ in expr.terms if not isinstance(atom, Var)]):
            return ()
        return tuple([atom.source if isinstance(atom, Digit) else atom.expr for atom in atoms])
    if type(expr) is Op:
        return expr.args
    if type(expr) is Load:
        return expr.indices
    if type(expr) is Extern:
        return tuple(arg for arg in expr.args if not isinstance(arg, Handle | str))
    return ()


def subexpressions(expr: Expr) -> Iterator[Expr]:
    """`expr` and everything in it, parents first, left to right."""
    stack = [expr]
    while stack:
        yield (node := stack.pop())
        stack += children(node)[::-1]


def loaded(*exprs: Expr) -> tuple[Buffer, ...]:
    """The buffers that expressions load from, in order of first appearance."""
    return tuple(dict.fromkeys(e.buffer for expr in exprs for e in subexpressions(expr) if isinstance(e, Load)))


def widened(term: Expr) -> Expr:
    """Convert a term of half floats to float32, so that its products are not rounded to 16 bits."""
    match term:
        case Op("mul", factors, dtype) if dtype in dtypes.HALVES:
            return op("mul", *map(widened, factors))
        case Op(name, (condition, *sides), dtype) if dtype in dtypes.HALVES and name in CHOICES:
            return op(name, condition, *map(widened, sides))
    return cast(term, dtypes.widened(term.dtype))


def variables(expr: Expr) -> frozenset[Var]:
    """The variables that `expr` depends on, with `MEMORY` if it loads."""
    if isinstance(expr, Index):
        return expr.vars
    reads_memory = isinstance(expr, (Load, Extern)) or (isinstance(expr, Op) and expr.name == CHECK)
    return (MEMORY.vars if reads_memory else frozenset()).union(*map(variables, children(expr)))


def index_dtype(value: Index) -> str:
    """The type of an index that is used as a value: int32, unless it is known to need more."""
    least, most = dtypes.limits("int64")
    is_known = MEMORY not in value.vars and least < value.lo and value.hi < most
    is_known = is_known and all(var.extent != Symbolic.BOUND for var in value.vars)
    return "int64" if is_known and not dtypes.fits(value.lo, value.hi, "int32") else "int32"


def _common_type(operands: Sequence[Operand]) -> str:
    typed = [operand for operand in operands if not isinstance(operand, bool | int | float)]
    if any(isinstance(operand, Index) for operand in typed):
        # `i + T.int64(1)` is how TVM spells index arithmetic in a program with 64-bit sizes.
        typed = [x for x in typed if not (isinstance(x, Const) and x.dtype in ("int32", "int64"))]
    # A constant index is a bare integer literal, so it takes the other operand's type, as a Python number does.
    typed = [x for x in typed if not (isinstance(x, Index) and not x.terms)]
    dtype = _meeting_type(typed[0], typed[-1]) if typed else "index"
    if any(isinstance(operand, float) for operand in operands) and not dtypes.is_float(dtype):
        return "float32"
    if all(isinstance(x, bool) or getattr(x, "dtype", None) == "bool" for x in operands):
        return "bool"
    if not dtypes.is_float(dtype) and dtype != "index":
        for x in operands:
            if isinstance(x, int) or (isinstance(x, Index) and not x.terms):
                literal = x if isinstance(x, int) else x.const
                able = [each for each in (dtype, "int32", "int64", "uint64") if dtypes.fits(literal, literal, each)]
                dtype = dtypes.promote(dtype, able[0] if able else "float64")
    return dtype


def _meeting_type(a: Expr, b: Expr) -> str:
    """Promote two types as `dtypes.promote` does, but an index or integer scalar takes the other's type if it can."""
    if a.dtype == b.dtype:
        return a.dtype
    for number, other in ((a, b), (b, a)):
        if not dtypes.is_float(number.dtype) and other.dtype in dtypes.HALVES and _is_plain_number(number):
            return other.dtype
        is_count = (
            isinstance(number, Index | Const) and not dtypes.is_float(number.dtype) and value_range(number)[0] >= 0
        )
        if is_count and (other.dtype == "uint64" or (other.dtype, number.dtype) == ("uint32", "index")):
            return other.dtype
    return dtypes.promote(*(index_dtype(x) if isinstance(x, Index) else x.dtype for x in (a, b)))


def _is_plain_number(expr: Expr) -> bool:
    return isinstance(expr, Index) or all(e.buffer.scalar for e in subexpressions(expr) if isinstance(e, Load))


def _without_rounding_integers(name: str, operands: Sequence[Operand], dtype: str) -> Expr | None:
    """Build an operation in another way if its common type, a float, would round an integer operand; else None."""
    integers = [x for x in operands if not isinstance(x, int | float) and not dtypes.is_float(x.dtype)]
    if len(integers) == 2:  # a uint64 and a signed integer
        a, b = integers
        if name in ("shl", "shr"):
            return op(name, a, cast(b, a.dtype))
        return _compare_signs(name, a, b) if name in COMPARISONS else None
    if any(isinstance(x, int) for x in operands) and integers and name in COMPARISONS:  # a literal out of range
        return op(name, *(x if isinstance(x, int) else 0 for x in operands))
    is_rounded = any(max(map(abs, value_range(x))) > dtypes.exact_limit(dtype) for x in integers)
    if dtype in dtypes.HALVES and (is_rounded or any(isinstance(x, int) and _rounds(x, dtype) for x in operands)):
        result = op(name, *(cast(operand, "float32") for operand in operands))
        return result if name in COMPARISONS else cast(result, dtype)
    if is_rounded and name in COMPARISONS and dtype != "float64":
        return op(name, *(cast(operand, "float64") for operand in operands))
    return None


def _rounds(number: int, dtype: str) -> bool:
    return const(number, dtype) != Const(float(number), dtype)


def _compare_signs(name: str, a: Expr, b: Expr) -> Expr:
    """Compare a uint64 with a signed integer. No type holds both, but a negative number is always the smaller."""
    signed, stand_ins = (b, (0, -1)) if a.dtype == "uint64" else (a, (-1, 0))
    unsigned = op(name, cast(a, "uint64"), cast(b, "uint64"))
    return op("select", op("lt", signed, 0), op(name, *stand_ins), unsigned)


def _is_whole_power(base: Expr, exponent: Expr) -> bool:
    """Whether a power of integers is an integer: not if a static exponent may be negative, or an index overflows."""
    if isinstance(base, Index) and isinstance(exponent, Index):
        return exponent.lo >= 0 and _greatest_power(max(-base.lo, base.hi), exponent.hi) < 1 << 63
    return value_range(exponent)[0] >= 0 or MEMORY in variables(exponent)


def _greatest_power(base: int, exponent: int) -> int:
    """`base ** exponent`, with the exponent capped at 64, where the result has overflowed 64 bits anyway."""
    return int(max(base, 1) ** min(exponent, 64))


def _logic(name: str, args: list[Expr]) -> Expr:
    if name == "not":
        return Const(not args[0].value, "bool") if isinstance(args[0], Const) else Op(name, (args[0],), "bool")
    neutral = TRUE if name == "and" else FALSE
    for arg, other in (args, args[::-1]):
        if isinstance(arg, Const):
            return other if arg == neutral else arg
    return Op(name, tuple(args), "bool")


def _index_op(name: str, a: Index, b: Index) -> Expr | None:
    """Fold an operator on indices, if the index algebra or the operands' ranges give its result."""
    match name:
        case "add":
            return a + b
        case "sub":
            return a - b
        case "neg":
            return -a
        case "bitnot":
            return -a - 1
        case "abs" if a.lo >= 0 or a.hi <= 0:
            return a if a.lo >= 0 else -a
        case "mul" if not a.terms or not b.terms:
            return b * a.const if b.terms else a * b.const
        case "floordiv" | "floormod" if not b.terms:
            return b if b.const == 0 else a // b.const if name == "floordiv" else a % b.const
        case "in_range" if a.lo >= 0 and a.hi < b.lo:
            return a
        case "at_most" if a.hi <= b.lo:
            return a
        case "pow" if not a.terms and not b.terms:
            return Index(a.const**b.const)
        case "shl" | "shr" if not b.terms and 0 <= b.const < 63:
            return a * (1 << b.const) if name == "shl" else a // (1 << b.const)
        case "bitand" | "bitor" | "bitxor" if not a.terms and not b.terms:
            return Index({"bitand": a.const & b.const, "bitor": a.const | b.const, "bitxor": a.const ^ b.const}[name])
        case "min" | "max" if (gap := a - b).lo >= 0 or gap.hi <= 0:
            return a if (gap.hi <= 0) == (name == "min") else b
        case "lt" | "le" | "gt" | "ge":
            slack = (b - a if name in ("lt", "le") else a - b) - (name in ("lt", "gt"))
            # A guard on an empty loop is not folded: unlike others, it lets a reduction's init run.
            return TRUE if slack.lo >= 0 else FALSE if slack.hi < 0 and all(v.extent for v in slack.vars) else None
        case "eq" | "ne" if (gap := a - b).lo == gap.hi or gap.lo > 0 or gap.hi < 0:
            return Const((gap.lo == 0) == (name == "eq"), "bool")
    return None


def _as_index(value: Expr) -> Index | None:
    """Return the index inside a cast to an integer type that is wide enough for it."""
    match value:
        case Op("cast", (Index() as inner,)) if dtypes.fits(inner.lo, inner.hi, value.dtype):
            return inner
    return None


def _node(name: str, args: tuple[Expr, ...], dtype: str) -> Expr:
    node = Op(name, args, dtype)
    if dtype != "index":
        return node
    return Index(0, ((Opaque(node, *value_range(node), variables(node)), 1),))


def value_range(expr: Expr) -> tuple[int, int]:
    """The least and the greatest value that an integer expression can have."""
    if isinstance(expr, Index):
        return expr.lo, expr.hi
    if isinstance(expr, Const) and not dtypes.is_float(expr.dtype):
        return int(expr.value), int(expr.value)
    widest = dtypes.limits("int64" if dtypes.is_float(expr.dtype) else expr.dtype)
    if not isinstance(expr, Op) or dtypes.is_float(expr.dtype):
        return widest
    if expr.name in BIT_COUNTS:
        return 0, dtypes.bits(expr.dtype)
    ranges = [value_range(arg) for arg in (expr.args[1:] if expr.name in CHOICES else expr.args[:2])]
    (a_lo, a_hi), (b_lo, b_hi) = ranges[0], ranges[-1]
    match expr.name:
        case "cast":
            ends = [a_lo, a_hi]
        case "add":
            ends = [a_lo + b_lo, a_hi + b_hi]
        case "sub":
            ends = [a_lo - b_hi, a_hi - b_lo]
        case "mul":
            ends = [a_lo * b_lo, a_lo * b_hi, a_hi * b_lo, a_hi * b_hi]
        case "pow" if b_lo >= 0:
            most = _greatest_power(max(-a_lo, a_hi), b_hi)
            ends = [-most if a_lo < 0 else 0, most]
        case name if name in ("in_range", CHECK):
            ends = [0, b_hi - 1 if b_hi > 1 else 1 - b_hi]  # With no range at all, a test of it must not be folded.
        case "at_most":
            ends = [max(min(a_lo, b_lo), widest[0]), min(a_hi, b_hi)]
        case "min":
            ends = [min(a_lo, b_lo), min(a_hi, b_hi)]
        case "max":
            ends = [max(a_lo, b_lo), max(a_hi, b_hi)]
        case "abs":
            ends = [0, -a_lo, a_hi] if a_lo < 0 < a_hi else [abs(a_lo), abs(a_hi)]
        case "select" | "if_then_else":
            ends = [a_lo, a_hi, b_lo, b_hi]
        case "floormod":
            ends = [min(b_lo + 1, 0), max(b_hi - 1, 0)]
        case "floordiv" | "shr" if b_lo >= 0:
            ends = [a_lo, 0, a_hi]
        case "bitand" if max(a_lo, b_lo) >= 0:
            ends = [0, min(hi for lo, hi in ranges if lo >= 0)]
        case "bitor" | "bitxor" if min(a_lo, b_lo) >= 0:
            ends = [0, (1 << max(a_hi, b_hi).bit_length()) - 1]
        case _:
            return widest
    if max(ends) > widest[1] and min(ends) >= 0 and _counts_sizes(expr):
        return min(ends), widest[1]
    return (min(ends), max(ends)) if widest[0] <= min(ends) and max(ends) <= widest[1] else widest


def _counts_sizes(expr: Expr) -> bool:
    """Whether an index overflows only because its sizes have no range yet."""
    used = variables(expr)
    return expr.dtype == "index" and MEMORY not in used and any(var.extent == Symbolic.BOUND for var in used)


def as_index(expr: Expr) -> Index:
    """An integer expression as an index, with as much of its arithmetic as possible in the index algebra."""
    if exact := exact_index(expr):
        return exact
    if isinstance(expr, Op) and expr.dtype in _INDEX_TYPES and expr.name in ("add", "sub"):
        return index(op(expr.name, *map(as_index, expr.args)))
    return index(expr)


def exact_index(expr: Expr) -> Index | None:
    """Convert int32 or int64 arithmetic on indices to an index, unless it may overflow its type."""
    if isinstance(expr, Index):
        return expr
    if expr.dtype not in _INDEX_TYPES:
        return None
    if isinstance(expr, Const):
        return index(expr)
    if not isinstance(expr, Op) or expr.name not in (*_INDEX_OPERATORS, "cast"):
        return None
    args = [exact for arg in expr.args if (exact := exact_index(arg))]
    if len(args) < len(expr.args):
        return None
    result = args[0] if expr.name == "cast" else index(op(expr.name, *args))
    symbolic = any(var.extent == Symbolic.BOUND for var in result.vars)
    return result if symbolic or dtypes.fits(result.lo, result.hi, expr.dtype) else None
