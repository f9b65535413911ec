"""Expressions as CUDA C, with the meaning that `ir.ops` gives them. What C has no operator for is in prelude.cuh."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import product
from math import isfinite, isnan, prod

from sketchtune.builder.cuda import ptx
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Const, Expr, Extern, Load, Op
from sketchtune.ir.index import MEMORY, Atom, Digit, Index, Size, Var, ravel
from sketchtune.ir.rewrite import Rewrite

TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
    "index": "long long",
    "float16": "Half",
    "bfloat16": "BFloat",
    "float32": "float",
    "float64": "double",
}
INT_LIMIT = 1 << 31
NAME_LENGTH = 24  # a fused loop is named after all its parts
FEWEST_CHOICES, MAX_TABLE = 8, 256  # from a 3 by 3 matrix to one of 16 by 16

_INFIX = {"add": "+", "sub": "-", "mul": "*", ops.PRODUCT: "*", "div": "/", "bitand": "&", "bitor": "|", "bitxor": "^"}
_TESTS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "and": "&&", "or": "||"}
_LIBRARY = {"abs": "fabs", "round": "rint"} | {name: name for name in ops.MATH if name not in ("sigmoid", "round")}
_ANY_TYPE = {"min": "minimum", "max": "maximum"}
_ON_FLOATS = {"floordiv": "float_quotient", "floormod": "float_remainder", "log2": "exact_log2", "log10": "exact_log10"}
_ON_INTEGERS = {"floordiv": "floor_quotient", "floormod": "floor_remainder", "abs": "magnitude"}
_ON_INTEGERS |= {"shl": "shift_left", "shr": "shift_right", "pow": "whole_power"}
_ON_INTEGERS |= {"popcount": "set_bits", "clz": "leading_zeros"}


def identifier(name: str) -> str:
    """Letters and digits of a user's name. A final underscore then keeps it apart from all that C and CUDA define."""
    words = "_".join(re.findall("[A-Za-z0-9]+", name))
    return (words if words[:1].isalpha() else f"v{words}")[:NAME_LENGTH].rstrip("_")


class Expressions:
    """Spells the expressions of one kernel. Each result is an operand as it stands: it needs no more brackets."""

    def __init__(self, scalars: set[Buffer], names: Mapping[Size, str] | None = None) -> None:
        self.scalars = scalars  # passed by value
        self.tables: list[str] = []  # the declarations of the constant tables that the expressions so far read
        self._names = dict[Var | Buffer, str]((names or {}).items())
        self._taken: Counter[str] = Counter()

    def name(self, named: Var | Buffer) -> str:
        if named not in self._names:
            stem = name = identifier(named.name)
            while self._taken[name]:
                self._taken[stem] += 1
                name = f"{stem}_{self._taken[stem]}"
            self._taken[name] = 1
            self._names[named] = f"{name}_"
        return self._names[named]

    def bare(self, expr: Expr) -> str:
        """Spell an expression without its outer brackets."""
        text = self.expr(expr)
        return text[1:-1] if text.startswith("(") else text

    def expr(self, expr: Expr) -> str:
        match expr:
            case Index():
                return self._index(expr)
            case Const():
                return _constant(expr)
            case Load(buffer, (index,)):
                return self.name(buffer) if buffer in self.scalars else f"{self.name(buffer)}[{self.bare(index)}]"
            case Op("cast", (value,)):
                return _cast(self.expr(value), value.dtype, expr.dtype)
            case Op(name, (value,)) if name in ops.REINTERPRETS:
                return f"reinterpret<{TYPES[expr.dtype]}, {TYPES[value.dtype]}>({self.bare(value)})"
            case Op(ops.CHECK, args):
                return f"in_range({', '.join(map(self.bare, args))}, status)"
            case Op("pow", (Const(2.0), exponent), "float32"):
                return f"exp2f({self.bare(exponent)})"
            case Op() if table := self._table(expr):
                return table
            case Op(name, args):
                return _apply(name, [self.expr(arg) for arg in args], args[-1].dtype)
            case Extern(ptx.SHUFFLE | ptx.SHUFFLE_XOR as name, (Load() as value, Index() as distance, *threads)):
                wide = value.dtype if dtypes.bits(value.dtype) >= 32 else "float32"  # which holds them all exactly
                given = _cast(self.expr(value), value.dtype, wide)
                shuffled = f"{name}<{', '.join([TYPES[wide], *map(str, threads)])}>({given}, {distance.const})"
                return _cast(shuffled, wide, value.dtype)
        raise AssertionError(f"lowering left {expr}")

    def _table(self, expr: Op) -> str | None:
        """A long choice among constants, such as an inlined matrix, as a look-up. NVRTC takes seconds to fold it."""
        parts = list(ops.subexpressions(expr)) if expr.name in ops.CHOICES else []
        if sum(isinstance(part, Op) and part.name in ops.CHOICES for part in parts) < FEWEST_CHOICES:
            return None
        variables = sorted(ops.variables(expr), key=lambda var: "" if var is MEMORY else self.name(var))
        extents = [var.extent for var in variables]
        if MEMORY in variables or prod(extents) > MAX_TABLE or expr.dtype in dtypes.HALVES:
            return None
        points = product(*(map(Index, range(extent)) for extent in extents))
        values = [Rewrite(dict(zip(variables, point))).expr(expr) for point in points]
        if not all(isinstance(value, Const) and isfinite(value.value) for value in values):
            return None
        name, listed = self.name(Buffer("table", ())), ", ".join(map(self.bare, values))
        self.tables.append(f"static const {TYPES[expr.dtype]} {name}[] = {{{listed}}};")
        return f"{name}[{self.bare(ravel([var.index for var in variables], extents))}]"

    def _index(self, index: Index) -> str:
        """Spell an index in 32 bits, unless a partial sum may need more."""
        wide = abs(index.const) + sum(abs(c) * max(-atom.lo, atom.hi, 1) for atom, c in index.terms) >= INT_LIMIT
        suffix, parts = "LL" if wide else "", []
        for atom, coefficient in index.terms:
            factor = f" * {abs(coefficient)}{suffix}" if abs(coefficient) != 1 or wide else ""
            parts.append(f"{'-' if coefficient < 0 else '+'} {self._atom(atom)}{factor}")
        if index.const or not parts:
            parts.append(f"{'-' if index.const < 0 else '+'} {abs(index.const)}{suffix}")
        text = " ".join(parts)
        text = text[2:] if text[0] == "+" else f"-{text[2:]}"
        return text if (index.atom and not wide) or text.isdecimal() else f"({text})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self.name(atom)
        if not isinstance(atom, Digit):
            match atom.expr:
                case Op("bitxor", (Index() as a, Index() as b)) if index_type(a.lo, a.hi, b.lo, b.hi) == "int":
                    return f"({self._index(a)} ^ {self._index(b)})"
                case Op("floordiv" | "floormod" as name, (Index() as a, Index() as b)) if a.lo >= 0 < b.lo:
                    return f"({self._index(a)} {'/' if name == 'floordiv' else '%'} {self._index(b)})"
            text = self.expr(atom.expr)
        else:
            text = self._index(atom.source)
            kind = index_type(atom.source.lo, atom.source.hi, atom.divisor, atom.modulus or 0)
            if atom.source.lo >= 0:
                text += f" / {atom.divisor}" * (atom.divisor > 1) + f" % {atom.modulus}" * bool(atom.modulus)
                text = f"({text})"
            else:
                text = f"floor_quotient<{kind}>({text}, {atom.divisor})" if atom.divisor > 1 else text
                text = f"floor_remainder<{kind}>({text}, {atom.modulus})" if atom.modulus else text
            if kind == "int":
                return text
        return f"(({index_type(atom.lo, atom.hi)}){text})"


def index_type(*values: int) -> str:
    return "int" if max(map(abs, values)) < INT_LIMIT else "long long"


def _constant(const: Const) -> str:
    value, dtype = const.value, const.dtype
    if dtype == "bool":
        return "true" if value else "false"
    if not dtypes.is_float(dtype):
        if dtype == "int32" and 0 <= value < INT_LIMIT:
            return str(value)
        return (
            f"(({TYPES[dtype]}){value}{'U' * (value >= 1 << 63)}LL)" if value > -(1 << 63) else f"({value + 1}LL - 1)"
        )
    if not isfinite(value):
        bits = "0x7fc00000" if isnan(value) else "0x7f800000" if value > 0 else "(int)0xff800000"
        return _cast(f"__int_as_float({bits})", "float32", dtype)
    if dtype in dtypes.HALVES:
        return _cast(f"{value!r}f", "float32", dtype)
    text = f"{value!r}{'f' * (dtype == 'float32')}"
    return f"({text})" if text[0] == "-" else text


def _cast(text: str, source: str, dtype: str) -> str:
    if source == dtype:
        return text
    if source == "float16":
        return _cast(f"to_float({text})", "float32", dtype)
    if source == "bfloat16":
        return _cast(f"from_bfloat({text})", "float32", dtype)
    if dtype == "bfloat16":
        return f"to_bfloat({text})" if source == "float32" else f"double_to_bfloat({_cast(text, source, 'float64')})"
    if dtype == "float16":
        # An integer that a float32 would round is infinite here either way. A float64 must not be rounded twice.
        return f"double_to_half({text})" if source == "float64" else f"to_half({_cast(text, source, 'float32')})"
    if dtypes.is_float(source) and dtype in ("int8", "uint8", "int16", "uint16", "uint32"):
        text = f"({'long long' if dtype == 'uint32' else 'int'}){text}"  # so that it wraps, and does not saturate
    return f"(({TYPES[dtype]}){text})"


def _apply(name: str, args: list[str], dtype: str) -> str:
    """Spell an operator on arguments of this type."""
    kind, listed = TYPES[dtype], ", ".join(args)
    if name in ops.CHOICES:
        return "({} ? {} : {})".format(*args)
    if dtype in dtypes.HALVES:  # computed in float32 and rounded, as NumPy does
        result = _apply(name, [_cast(arg, dtype, "float32") for arg in args], "float32")
        return result if name in _TESTS else _cast(result, "float32", dtype)
    if name in _TESTS:
        return f"({args[0]} {_TESTS[name]} {args[1]})"
    if name == "not" or (name, dtype) == ("bitnot", "bool"):
        return f"(!{args[0]})"
    if name in _ANY_TYPE:
        return f"{_ANY_TYPE[name]}<{kind}>({listed})"
    if not dtypes.is_float(dtype):
        if name in _ON_INTEGERS:
            return f"{_ON_INTEGERS[name]}<{kind}>({listed})"
        # Only unsigned arithmetic wraps in C.
        first, *rest = (f"({'unsigned long long' if dtypes.bits(dtype) > 32 else 'unsigned'}){arg}" for arg in args)
        text = f"{first} {_INFIX[name]} {rest[0]}" if rest else f"{'-' if name == 'neg' else '~'}{first}"
        return f"(({kind})({text}))"
    suffix = "f" * (dtype == "float32")
    if name == "mul":  # The compiler fuses a plain `*` with any addition, and these with none.
        return f"__{suffix or 'd'}mul_rn({listed})"
    if name in _INFIX:
        return f"({args[0]} {_INFIX[name]} {args[1]})"
    if name in _ON_FLOATS:
        return f"{_ON_FLOATS[name]}<{kind}>({listed})"
    if name in _LIBRARY:
        return f"{_LIBRARY[name]}{suffix}({listed})"
    return f"(-{args[0]})" if name == "neg" else f"(1.0{suffix} / (1.0{suffix} + exp{suffix}(-{args[0]})))"
