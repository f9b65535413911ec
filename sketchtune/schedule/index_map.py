"""Functions from indices to indices, and arithmetic on sampled numbers, held as data so that a trace can store them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from sketchtune.errors import Error, ScheduleError
from sketchtune.ir import limits, ops
from sketchtune.ir.expr import Expr, Op
from sketchtune.ir.index import ZERO, Atom, Digit, Index, Opaque, Symbolic, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.language.value import Value, as_tuple, to_index

# What the index algebra leaves as it is while an operand is a sampled number, and how Python spells it.
_OPERATORS = {"mul": "({}) * ({})", "floordiv": "({}) // ({})", "floormod": "({}) % ({})"}
_OPERATORS |= {"min": "T.min({}, {})", "max": "T.max({}, {})"}

Names = Callable[[Any], str]  # gives the name in a trace of a sampled number's handle


class Sampled(Var):
    """Stands for a sampled number in an expression, which must hold for whatever a replay draws."""

    __slots__ = ("handle",)
    lo = -Symbolic.BOUND

    def __init__(self, handle: Any) -> None:
        super().__init__("sampled", Symbolic.BOUND)
        self.handle = handle


@dataclass(frozen=True, slots=True)
class IndexMap:
    params: tuple[Var, ...]
    indices: tuple[Index, ...]

    @staticmethod
    def of(function: Callable[..., Any], rank: int) -> IndexMap:
        """Record what a function makes of `rank` indices. In `lambda *rest, j`, `j` is the last of them."""
        params = _params(rank)
        values = [Value(var.index) for var in params]
        try:
            last = [p.name for p in inspect.signature(function).parameters.values() if _is_last_index(p)]
            first = max(rank - len(last), 0)
            result = function(*values[:first], **dict(zip(last, values[first:])))
            made = IndexMap(params, tuple(map(to_index, as_tuple(result))))
            if not all(_is_arithmetic(index, params) for index in made.indices):
                raise TypeError(f"it returns {result}")
            return made
        except (TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError, Error) as error:
            raise ScheduleError(
                f"the index map must take {rank} indices and return a tuple of sums of them, "
                f"with *, // and % by non-zero integers only ({error})"
            ) from None

    def __call__(self, indices: Sequence[Index]) -> tuple[Index, ...]:
        return Rewrite(dict(zip(self.params, indices))).indices(self.indices)

    @property
    def sampled(self) -> set[Sampled]:
        return {var for index in self.indices for var in index.vars if isinstance(var, Sampled)}

    def with_numbers(self, number: Callable[[Any], Index]) -> Self:
        """Put `number(handle)` in the place of each sampled number."""
        return replace(self, indices=Rewrite({var: number(var.handle) for var in self.sampled}).indices(self.indices))

    def spelt(self, names: Names) -> str:
        return f"lambda {', '.join(map(repr, self.params))}: [{', '.join(_spelt(i, names) for i in self.indices)}]"

    def as_json(self, names: Names) -> list[Any]:
        def atom(each: Atom) -> list[Any]:
            if isinstance(each, Digit):
                return [encode(each.source), each.divisor, each.modulus]
            if isinstance(each, Opaque):
                return [each.expr.name, *map(encode, each.expr.args)]
            return [names(each.handle) if isinstance(each, Sampled) else self.params.index(each)]

        def encode(index: Index) -> list[Any]:
            return [index.const, *([coefficient, *atom(each)] for each, coefficient in index.terms)]

        return [len(self.params), *map(encode, self.indices)]

    @classmethod
    def from_json(cls, data: list[Any], number: Callable[[str], Index]) -> Self:
        def atom(parts: list[Any]) -> Index:
            match parts:
                case [str(name)]:
                    return number(name)
                case [int(position)]:
                    return params[position].index
                case [str(operator), left, right] if operator in _OPERATORS:
                    return ops.index(ops.op(operator, decode(left), decode(right)))
            source, divisor, modulus = parts
            return Digit(ZERO, _integer(divisor), _integer(modulus or 0)).of(decode(source))

        def decode(index: list[Any]) -> Index:
            return sum((atom(parts) * _integer(times) for times, *parts in index[1:]), Index(_integer(index[0])))

        if max(_integer(data[0]), len(data) - 1) > limits.RANK:
            raise ValueError(f"an index map has at most {limits.RANK} axes")
        params = _params(data[0])
        return cls(params, tuple(map(decode, data[1:])))


class Computed(IndexMap):
    """A number that is computed from sampled ones, such as `v0 * v1`: a map from no indices to one."""

    @staticmethod
    def of_value(value: Value) -> Computed | None:
        index = ops.exact_index(value.expr)
        return Computed((), (index,)) if index and _is_arithmetic(index, ()) else None

    def spelt(self, names: Names) -> str:
        return _spelt(self.indices[0], names)


def _is_last_index(parameter: inspect.Parameter) -> bool:
    return parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty


def _is_arithmetic(expr: Expr, params: tuple[Var, ...]) -> bool:
    """Whether an expression is a sum of these parameters and their digits, once its sampled numbers are known."""

    def is_number(part: Expr) -> bool:
        return all(isinstance(var, Sampled) for var in ops.variables(part))

    def is_allowed(part: Expr) -> bool:
        if isinstance(part, Op) and part.dtype == "index" and part.name in _OPERATORS:
            left, right = map(is_number, part.args)
            return {"mul": left or right, "floordiv": right, "floormod": right}.get(part.name, left and right)
        return isinstance(part, Index) and all(var in params or isinstance(var, Sampled) for var in part.vars)

    return all(map(is_allowed, ops.subexpressions(expr)))


def _spelt(index: Index, names: Names) -> str:
    def atom(each: Atom) -> str:
        if isinstance(each, Digit):
            return f"(({_spelt(each.source, names)}) // {each.divisor}{f' % {each.modulus}' if each.modulus else ''})"
        if isinstance(each, Opaque):
            return f"({_OPERATORS[each.expr.name].format(*(_spelt(arg, names) for arg in each.expr.args))})"
        return names(each.handle) if isinstance(each, Sampled) else each.name

    parts = [atom(each) if times == 1 else f"{atom(each)} * {times}" for each, times in index.terms]
    return " + ".join([*parts, str(index.const)] if index.const or not parts else parts)


def _integer(value: object) -> int:
    if not isinstance(value, int) or value.bit_length() > 63:
        raise ValueError("an index map holds only integers of 64 bits")
    return value


def _params(rank: int) -> tuple[Var, ...]:
    return tuple(Var(f"i{dim}", Symbolic.BOUND) for dim in range(rank))
