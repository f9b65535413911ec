"""The value of a Python expression in a script, found by walking its syntax tree.

In a text, the only objects within reach are numbers, strings, containers and the names of `T`, so none of it is
executed. Under `@T.prim_func` the closure is within reach as well, and its helpers are called.
"""

import ast
import builtins
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir import limits, ops
from sketchtune.ir.expr import Buffer, Handle, Load
from sketchtune.language import functions
from sketchtune.language.script import names as T
from sketchtune.language.script.buffers import ScriptBuffer, flat_element
from sketchtune.language.script.forms import BufferType, Expansion, Intrinsic, Macro, SizeVariable, Unmatched
from sketchtune.language.script.plain_syntax import let_bindings
from sketchtune.language.script.source import Source
from sketchtune.language.script.variables import Variable
from sketchtune.language.value import Array, Value, apply, as_tuple, describe, infix

_OPERATORS: dict[type, tuple[str, Callable[[Any, Any], Any]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.FloorDiv: ("floordiv", operator.floordiv),
    ast.Mod: ("floormod", operator.mod),
    ast.Pow: ("pow", operator.pow),
    ast.BitAnd: ("bitand", operator.and_),
    ast.BitOr: ("bitor", operator.or_),
    ast.BitXor: ("bitxor", operator.xor),
    ast.LShift: ("shl", operator.lshift),
    ast.RShift: ("shr", operator.rshift),
    ast.Lt: ("lt", operator.lt),
    ast.LtE: ("le", operator.le),
    ast.Gt: ("gt", operator.gt),
    ast.GtE: ("ge", operator.ge),
    ast.Eq: ("eq", operator.eq),
    ast.NotEq: ("ne", operator.ne),
}
_SIGNS: dict[type, Callable[[Any], Any]] = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert}
_MEMBERS = {
    ScriptBuffer: ("shape", "dtype", "data", "strides", "elem_offset", "access_ptr", "vload", "vstore"),
    Value: ("astype", "dtype"),
}

PREFIXES = ("T", "tir", "tirx", "ty")  # the names that TVM releases have given the namespace
_PACKAGE = SimpleNamespace(**dict.fromkeys(PREFIXES, T))
_PACKAGE.script = _PACKAGE
_ALWAYS: dict[str, Any] = {
    **dict.fromkeys(PREFIXES, T),
    **dict.fromkeys(("tvm", "sketchtune"), _PACKAGE),
    "range": T.serial,
    "min": T.min,
    "max": T.max,
    "abs": abs,
    "len": lambda items: items.shape[0] if isinstance(items, Array) and items.ndim else len(items),
    "int": int,
    "float": float,
    "TypeVar": lambda *_: SizeVariable(),
}
_RENAMED = {"int": "int32", "float": "float32", "absolute": "abs", "maximum": "max", "minimum": "min", "power": "pow"}
# The syntax of an index is deeper than its normal form, by one level for each term.
_SYNTAX_DEPTH = limits.EXPRESSION_DEPTH + 40


@dataclass(frozen=True)
class Unknown:
    """Stands for a name that the file defines, but whose value could only be found by executing the file."""

    line: int


@dataclass(frozen=True)
class Unset:
    """Stands for a name that was last assigned in the scopes of a statement that has ended."""

    statement: ast.stmt


class Interpreter:
    def __init__(self, source: Source, outside: Mapping[str, Any], *, trusted: bool) -> None:
        self.source = source
        self.outside = outside
        self.trusted = trusted
        self.names: ChainMap[str, Any] = ChainMap()
        self.sizes: dict[str, SizeVariable] = {}  # those that the function does not declare itself
        self.unset: tuple[ast.stmt, str] | None = None  # the statement and the name of an `Unset` that was looked up
        self._depth = 0
        self._items = 0

    def value(self, node: ast.expr) -> Any:
        self._depth += 1
        try:
            if self._depth > _SYNTAX_DEPTH:
                limits.require(self._depth, limits.EXPRESSION_DEPTH, "the depth of this expression", "split it up")
            return self._counted(self._value(node))
        except Exception as error:  # a helper may raise anything
            located = self.source.error(node, error)
            raise located from (located.__cause__ if located is error else None if isinstance(error, Error) else error)
        finally:
            self._depth -= 1

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=None | bool() | int() | float() | str()):
                return node.value
            case ast.Name():
                return self._lookup(node.id)
            case ast.Attribute():
                return self._member(self.value(node.value), node.attr)
            case ast.Tuple():
                return tuple(self._elements(node.elts))
            case ast.List():
                return self._elements(node.elts)
            case ast.Dict() if all(node.keys):
                return {self.value(key): self.value(value) for key, value in zip(node.keys, node.values) if key}
            case ast.Slice():
                return slice(*(part and self.value(part) for part in (node.lower, node.upper, node.step)))
            case ast.Subscript():
                return self._subscript(self.value(node.value), self.value(node.slice))
            case ast.Call(ast.Attribute(attr="Let" | "let"), [*_, body]) if pairs := let_bindings(node):
                with self._seeing(self.names.new_child({name.id: self.value(value) for name, value in pairs})):
                    return self.value(body)
            case ast.Call() if all(keyword.arg for keyword in node.keywords):
                function, args = self.value(node.func), self._elements(node.args)
                keywords = {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
                if isinstance(function, Macro):
                    return self._call_macro(function, args, keywords)
                if any(isinstance(arg, Value) for arg in args) and (own := _own_name(function)):
                    raise Error(f"this function takes only constants; for an expression, use T.{own}")
                return function(*args, **keywords)
            case ast.BinOp():
                return self.binary(node.op, self.value(node.left), self.value(node.right))
            case ast.UnaryOp(ast.Not()):
                inner = self.value(node.operand)
                return apply("not", inner) if isinstance(inner, Value | Array) else not inner
            case ast.UnaryOp():
                return _SIGNS[type(node.op)](self.value(node.operand))
            case ast.Compare():
                sides = self._elements([node.left, *node.comparators])
                return _joined("and", [self.binary(*each) for each in zip(node.ops, sides, sides[1:])])
            case ast.BoolOp():
                return _joined("and" if isinstance(node.op, ast.And) else "or", self._elements(node.values))
            case ast.IfExp():
                if isinstance(test := self.value(node.test), Value | Array):
                    return functions.if_then_else(test, self.value(node.body), self.value(node.orelse))
                return self.value(node.body if test else node.orelse)
        raise Error("this kind of expression is not part of TVMScript; under @T.prim_func, move it into a helper")

    @contextmanager
    def _seeing(self, names: ChainMap[str, Any], macro: Macro | None = None) -> Iterator[None]:
        saved = self.names, self.source, self.outside
        self.names, (self.source, self.outside) = names, (macro.source, macro.outside) if macro else saved[1:]
        try:
            yield
        finally:
            self.names, self.source, self.outside = saved

    def inside(self, call: Expansion) -> AbstractContextManager[None]:
        """Look at names as a macro's body does, which sees its arguments and what is around its definition."""
        return self._seeing(ChainMap(dict(call.arguments)), call.macro)

    def _call_macro(self, macro: Macro, args: list[Any], keywords: dict[str, Any]) -> Any:
        """The value of a macro that only returns one. Any other is left to the reader of statements."""
        definition = macro.definition
        self._spend(sum(1 for _ in ast.walk(definition)))
        names = [arg.arg for arg in (*definition.args.posonlyargs, *definition.args.args)]
        with self.inside(Expansion(macro, {})):
            defaults = dict(zip(reversed(names), map(self.value, reversed(definition.args.defaults))))
        given = {**defaults, **dict(zip(names, args)), **keywords}
        if given.keys() != set(names) or len(args) + len(keywords) > len(names):
            raise Error(f"the macro {definition.name} takes the arguments {', '.join(names)}")
        # A variable is passed as its value, which the macro cannot assign to.
        call = Expansion(macro, {k: Value(v.expr) if isinstance(v, Variable) else v for k, v in given.items()})
        match definition.body:
            case [ast.Return(ast.expr() as result)] | [ast.Expr(ast.Constant()), ast.Return(ast.expr() as result)]:
                with self.inside(call):
                    return self.value(result)
        return call

    def quoted_size(self, text: str) -> Any:
        """The value of a size in quotes, such as "n" or "n * 2". A name in it that is no size yet declares one."""
        try:
            tree = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError):
            raise Error(f"a size in quotes is an expression of sizes, such as 'n * 2', not {text!r}") from None
        sizes = {}
        for name in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - {*PREFIXES, "min", "max"}:
            known = self.names.get(name)
            sizes[name] = known if isinstance(known, SizeVariable) else self.sizes.setdefault(name, SizeVariable(name))
        with self._seeing(ChainMap(sizes)):
            return self.value(tree)

    def unpack(self, target: ast.expr, value: Any) -> list[tuple[ast.Name, Any]]:
        """Pair each name on the left of an assignment with its part of the value."""
        if isinstance(target, ast.Name):
            return [(target, value)]
        if not isinstance(target, ast.Tuple | ast.List):
            raise self.source.error(target, "expected a name here; store to one element in each statement")
        items = as_tuple(value)
        if len(items) != len(target.elts):
            raise self.source.error(target, f"there are {len(target.elts)} names here for {len(items)} values")
        return [pair for name, item in zip(target.elts, items) for pair in self.unpack(name, item)]

    def binary(self, op: ast.operator | ast.cmpop, a: Any, b: Any) -> Any:
        if type(op) not in _OPERATORS:
            raise Error("this operator is not part of TVMScript")
        name, function = _OPERATORS[type(op)]
        if isinstance(a, Value | Array) or isinstance(b, Value | Array):
            return infix(name, a, b)
        if isinstance(a, int) and isinstance(b, int) and name in ("pow", "shl"):
            self._require_small(b * (a.bit_length() - 1 if name == "pow" else 1))
        elif name == "mul":
            for items, times in ((a, b), (b, a)):
                if isinstance(items, str | tuple | list) and isinstance(times, int):
                    self._spend(len(items) * max(times, 0))
        elif name == "floormod" and isinstance(a, str):
            raise Error("strings cannot be formatted in a script")
        return function(a, b)

    def knows(self, name: str) -> bool:
        """Whether a name has a value here."""
        if name in self.names:
            return not isinstance(self.names[name], Unset)
        return any(name in names for names in (self.outside, _ALWAYS, self.sizes))

    def _lookup(self, name: str) -> Any:
        if isinstance(marker := self.names.get(name), Unset):
            self.unset = marker.statement, name
            raise Error(f"{name} is not defined")
        if name in self.names:
            return self.names[name]
        match self.outside.get(name, found := _ALWAYS.get(name, self.sizes.get(name))):
            case SizeVariable(values=values):
                return self.sizes.setdefault(name, SizeVariable(name, values))
            case TypeVar() | Value(expr=Load(Buffer(scalar=True, dtype="int32" | "int64"))):  # the second is a te.var
                return self.sizes.setdefault(name, SizeVariable(name))
            case Unknown(line) if found is not T:
                raise Error(
                    f"{name} (line {line}) is not a plain constant, and a text is never executed; "
                    "write its value out, or import the file and use the function that @T.prim_func gives"
                )
            case Value() | Array() as value if not (isinstance(value, Value) and not ops.variables(value.expr)):
                raise Error(f"{name} belongs to another program; pass it as a parameter")
            case None if name not in self.outside:
                if self.trusted and hasattr(builtins, name):
                    return getattr(builtins, name)
                raise Error(f"{name} is not defined")
            case value:
                return T if isinstance(value, Unknown) else value.item() if isinstance(value, np.generic) else value

    def _member(self, owner: Any, name: str) -> Any:
        if owner is T:
            return getattr(T, name) if name in T.__all__ else Intrinsic(name)
        known = next((names for kind, names in _MEMBERS.items() if isinstance(owner, kind)), ())
        known = tuple(vars(owner)) if owner is T.axis or owner is _PACKAGE else known
        if isinstance(owner, Intrinsic):
            return Intrinsic(f"{owner.name}.{name}")
        if name in known or (self.trusted and not known):
            return getattr(owner, name)
        raise Error(f"there is no .{name} here" + (f"; there is {', '.join(known)}" if known else ""))

    def _subscript(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, Handle):
            return flat_element(owner, key)
        if isinstance(owner, Unmatched):
            raise Error('this parameter has no shape; make it a T.Buffer((m, n), "float32"), or use T.match_buffer')
        if isinstance(key, Value) and not isinstance(owner, Array | BufferType):
            raise Error(f"only a buffer can be subscripted by a variable, not {describe(owner)}")
        return owner[key]

    def _elements(self, nodes: list[ast.expr]) -> list[Any]:
        elements: list[Any] = []
        for node in nodes:
            elements += self.value(node.value) if isinstance(node, ast.Starred) else [self.value(node)]
        return elements

    def _counted(self, value: Any) -> Any:
        """Count a constant's full size against the limits, so that a script cannot keep doubling one."""
        stack = [value]
        while stack:
            item = stack.pop()
            if isinstance(item, int):
                self._require_small(item.bit_length())
            elif isinstance(item, str | tuple | list | dict):
                self._spend(len(item))
                stack += () if isinstance(item, str) else item.values() if isinstance(item, dict) else item
        return value

    def _require_small(self, bits: int) -> None:
        limits.require(bits, limits.CONSTANT_BITS, "the number of bits in this integer", "use a smaller one")

    def _spend(self, items: int) -> None:
        self._items += items
        limits.require(self._items, limits.CONSTANT_ITEMS, "the size of all tuples, lists and strings", "use less")


def _own_name(function: object) -> str | None:
    """Return the name in `T` of a function or a type of Python's or NumPy's, which cannot compute on an expression."""
    is_type = isinstance(function, type) and issubclass(function, int | float | np.generic)
    if not (is_type or isinstance(function, np.ufunc) or getattr(function, "__module__", None) == "math"):
        return None
    name = _RENAMED.get(name := getattr(function, "__name__", ""), name)
    return name if name in T.__all__ else None


def _joined(name: str, values: list[Any]) -> Any:
    if any(isinstance(value, Value | Array) for value in values):
        return reduce(lambda a, b: apply(name, a, b), values)
    return reduce((lambda a, b: a and b) if name == "and" else (lambda a, b: a or b), values)
