"""How names, literals and expressions are written, such that the parser reads back exactly the same thing."""

import json
import keyword
import math
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from sketchtune.ir import dtypes
from sketchtune.ir.expr import Buffer, Const, Expr, Extern, Handle, Load, Op, Region
from sketchtune.ir.index import Atom, Digit, Index, Opaque, Var
from sketchtune.ir.ops import REINTERPRETS, as_index
from sketchtune.ir.sizes import size_of

# Python's precedence, loosest first.
_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SIGN, _ATOM = range(8)
_INFIX = {
    "or": ("or", _OR),
    "and": ("and", _AND),
    "lt": ("<", _COMPARISON),
    "le": ("<=", _COMPARISON),
    "gt": (">", _COMPARISON),
    "ge": (">=", _COMPARISON),
    "eq": ("==", _COMPARISON),
    "ne": ("!=", _COMPARISON),
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
    "floordiv": ("//", _PRODUCT),
    "floormod": ("%", _PRODUCT),
}
_CALLS = {
    "select": "Select",
    "bitand": "bitwise_and",
    "bitor": "bitwise_or",
    "bitxor": "bitwise_xor",
    "bitnot": "bitwise_not",
    "shl": "shift_left",
    "shr": "shift_right",
}
_RESERVED = frozenset(["T", "range", "__debug__", *keyword.kwlist])

Spelling = tuple[str, int]  # text, and the precedence of its outermost operator


def identifier(hint: str) -> str:
    """The Python name nearest to `hint`."""
    name = "".join(c if f"_{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", hint))
    name = name if name.isidentifier() else f"v{name}"
    return f"{name}_" if name in _RESERVED else name


def literal(data: object) -> str:
    """JSON data as Python."""
    match data:
        case str() if data.isprintable():
            return json.dumps(data, ensure_ascii=False)
        case list() | tuple():
            return f"[{', '.join(map(literal, data))}]"
        case dict():
            return f"{{{', '.join(f'{literal(key)}: {literal(data[key])}' for key in sorted(data))}}}"
    return repr(data)


class Namer:
    """Makes unique names, by adding a numeric suffix to a name that is taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._suffix: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self.taken:
            self._suffix[hint] = self._suffix.get(hint, 0) + 1
            name = f"{hint}_{self._suffix[hint]}"
        self.taken.add(name)
        return name


class Speller:
    """Prints expressions. A buffer's name is unique in the whole function, and a variable's within its scope."""

    def __init__(self) -> None:
        self.free: list[Var] = []  # the variables that no scope binds, which are the symbolic sizes
        self._names: dict[Var | Buffer, str] = {}
        self._namer = Namer()  # has seen every name so far
        self._visible: set[str] = set()

    def name(self, thing: Var | Buffer) -> str:
        if thing not in self._names:
            self._names[thing] = self.reserve(thing.name)
            if isinstance(thing, Var):
                self.free.append(thing)
        return self._names[thing]

    def reserve(self, hint: str) -> str:
        self._visible.add(name := self._namer.fresh(identifier(hint)))
        return name

    @contextmanager
    def scope(self, variables: Iterable[Var]) -> Iterator[list[str]]:
        outer: dict[Var, str | None] = {}
        names = []
        for var in variables:
            name = hint = identifier(var.name)
            suffix = 0
            while name in self._visible:
                name = f"{hint}_{(suffix := suffix + 1)}"
            outer.setdefault(var, self._names.get(var))
            self._names[var] = name
            self._visible.add(name)
            self._namer.taken.add(name)
            names.append(name)
        yield names
        self._visible.difference_update(names)
        for var, previous in outer.items():
            del self._names[var]
            if previous:
                self._names[var] = previous

    def expr(self, expr: Expr, context: int = _OR) -> str:
        return _within(self._spell(expr), context)

    def index(self, index: Index) -> str:
        """Print a subscript or a binding. The parser expects an index there, so a cast to one is left out."""
        match index.atom:
            case Opaque(Op("cast", (inner,))) if not dtypes.is_float(inner.dtype) and as_index(inner) == index:
                return self.expr(inner)
        return self.expr(index)

    def extent(self, extent: int) -> str:
        return self.expr(size_of(extent))

    def shape(self, shape: tuple[int, ...]) -> str:
        return f"({', '.join(map(self.extent, shape))}{',' * (len(shape) == 1)})"

    def element(self, buffer: Buffer, indices: tuple[Index, ...]) -> str:
        if buffer.scalar:
            return self.name(buffer)
        return f"{self.name(buffer)}[{', '.join(map(self.index, indices)) or '()'}]"

    def region(self, region: Region) -> str:
        spans = [
            self.index(start) if size == 1 else f"{self.index(start)}:{self.index(start + size_of(size))}"
            for start, size in zip(region.starts, region.sizes)
        ]
        return f"{self.name(region.buffer)}[{', '.join(spans) or '()'}]"

    def _spell(self, expr: Expr) -> Spelling:
        match expr:
            case Index():
                return self._sum(expr)
            case Const():
                return f"T.{expr.dtype}({_number(expr)})", _ATOM
            case Load():
                return self.element(expr.buffer, expr.indices), _ATOM
            case Extern():
                arguments = [*map(self._argument, expr.args), f"dtype={literal(expr.dtype)}"]
                return f"T.{expr.name}({', '.join(arguments)})", _ATOM
        args = list(map(self._spell, expr.args))
        if expr.name in _INFIX:
            symbol, level = _INFIX[expr.name]
            return f"{_within(args[0], level + (level == _COMPARISON))} {symbol} {_within(args[1], level + 1)}", level
        if expr.name == "not":
            return f"not {_within(args[0], _ATOM)}", _NOT
        if expr.name == "neg":
            return f"-{_within(args[0], _ATOM)}", _SIGN
        if expr.name in REINTERPRETS:
            return f'T.reinterpret("{expr.dtype}", {args[0][0]})', _ATOM
        if expr.name == "cast":
            return f'T.Cast("{expr.dtype}", {args[0][0]})', _ATOM
        return f"T.{_CALLS.get(expr.name, expr.name)}({', '.join(text for text, _ in args)})", _ATOM

    def _argument(self, arg: Expr | Handle | str) -> str:
        if isinstance(arg, Handle):
            return f"{self.name(arg.buffer)}.{arg.suffix}"
        return literal(arg) if isinstance(arg, str) else self.expr(arg)

    def _sum(self, index: Index) -> Spelling:
        if not index.terms:
            return str(index.const), _SIGN if index.const < 0 else _ATOM
        parts = [(c < 0, self._term(atom, abs(c))) for atom, c in index.terms]
        if index.const:
            leads = index.const > 0 and parts[0][0]  # `3 - i` reads better than `-i + 3`
            parts.insert(0 if leads else len(parts), (index.const < 0, (str(abs(index.const)), _ATOM)))
        (negative, first), *rest = parts
        if negative:
            first = f"-{_within(first, _ATOM)}", _SIGN
        if not rest:
            return first
        return first[0] + "".join(f" {'-' if minus else '+'} {text}" for minus, (text, _) in rest), _SUM

    def _term(self, atom: Atom, factor: int) -> Spelling:
        if isinstance(atom, Var):
            spelling = self.name(atom), _ATOM
        elif isinstance(atom, Digit):
            quotient = self.expr(atom.source, _PRODUCT) + f" // {atom.divisor}" * (atom.divisor != 1)
            spelling = quotient + f" % {atom.modulus}" * bool(atom.modulus), _PRODUCT
        else:
            spelling = self._spell(atom.expr)
        return spelling if factor == 1 else (f"{_within(spelling, _PRODUCT)} * {factor}", _PRODUCT)


def _within(spelling: Spelling, context: int) -> str:
    text, level = spelling
    return text if level >= context else f"({text})"


def _number(const: Const) -> str:
    if not isinstance(const.value, float):
        return repr(const.value)
    if not math.isfinite(const.value):
        return f'"{const.value}"'
    kind = dtypes.numpy(const.dtype).type
    shortest = float(str(kind(const.value)))
    # The parser rounds twice, to a float64 and then to the type, which in rare cases lands on a neighbour.
    return repr(shortest if float(kind(shortest)) == const.value else const.value)
