"""Names that an inner loop, branch or block assigns again. Each becomes a buffer of rank 0.

    acc = 0.0                               acc = T.alloc_buffer((), "float32")
    for k in range(64):            ->       acc[()] = 0.0
        acc += A[k]                         for k in range(64): acc[()] = acc[()] + A[k]

That a name changes, and to which type, shows only after its first uses have been read. So the parser notes both here,
and reads the function again until it learns nothing new.
"""

import ast
from collections.abc import Iterable

from sketchtune.errors import Error
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import ZERO, Index
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Body, For, If, Store
from sketchtune.language.value import Value

Number = Value | bool | int | float


class Variable(Value):
    """The value of a name that can be assigned to."""

    def __init__(self, buffer: Buffer, site: ast.stmt) -> None:
        super().__init__(Load(buffer, ()))
        self.buffer = buffer
        self.site = site


class Variables:
    """The names that change, by site: the statement that changes one, in the scope that the name belongs to."""

    def __init__(self) -> None:
        self.types: dict[ast.stmt, dict[str, str | None]] = {}  # None until something has been assigned
        self.has_learnt = False

    def add(self, site: ast.stmt, name: str) -> None:
        if name not in self.types.setdefault(site, {}):
            self.types[site][name], self.has_learnt = None, True

    def note(self, site: ast.stmt, name: str, value: Number, real: str) -> None:
        """Widen a variable's type to hold a value. `real` is the type for a float that has none of its own."""
        self.add(site, name)
        old = self.types[site][name]
        self._widen(site, name, _own_type(value) or (old if old and _fits(value, old) else _usual_type(value, real)))

    def note_initial(self, site: ast.stmt, name: str, value: Number) -> None:
        """Widen a variable's type for its first value. After `0` or `0.0`, it is wide enough for a sum."""
        if (own := _own_type(value)) or self.types[site][name] != "uint64":
            self._widen(site, name, own or _usual_type(value, "float32"))

    def _widen(self, site: ast.stmt, name: str, dtype: str) -> None:
        old = self.types[site][name]
        if (new := dtypes.promote(old or dtype, dtype)) != old:
            self.types[site][name], self.has_learnt = new, True


def require_assigned(variables: Iterable[Buffer], body: Body) -> None:
    """Refuse a variable that is new in each iteration of a loop, where Python's would keep its last value."""
    for buffer in variables:
        if not _is_assigned(buffer, body, frozenset()):
            raise Error(
                f"{buffer.name} is used after this statement, which may not assign it; give it a value first: before "
                "the loop to keep it between iterations, or else inside"
            )


def _is_assigned(buffer: Buffer, body: Body, true: frozenset[Expr]) -> bool:
    """Whether `body` is sure to store to a variable, given the flags that are true at its start."""
    for stmt in body:
        match stmt:
            case Store():
                flag = Load(stmt.buffer, stmt.indices)
                found, true = stmt.buffer is buffer, true | {flag} if stmt.value == ops.TRUE else true - {flag}
            case If(condition, then, otherwise):
                sides = [then] if true.issuperset(ops.conjuncts(condition)) else [then, otherwise]
                found = all(_is_assigned(buffer, side, true) for side in sides)
            case For():
                found = stmt.extent > 0 and _is_assigned(buffer, Rewrite({stmt.var: ZERO}).body(stmt.body), true)
            case _:
                found = isinstance(stmt, Block) and not stmt.guard and _is_assigned(buffer, stmt.definition.body, true)
        if found:
            return True
        true = true if isinstance(stmt, Store) else frozenset()
    return False


def _own_type(value: Number) -> str | None:
    """The type of a value, unless it is a Python number, an index, or a float that is made of those."""
    if not isinstance(value, Value) or isinstance(value.expr, Index):
        return None
    return None if value.precise is not None and dtypes.is_float(value.dtype) else value.dtype


def _is_real(value: Number) -> bool:
    return dtypes.is_float(value.dtype) if isinstance(value, Value) else isinstance(value, float)


def _usual_type(value: Number, real: str) -> str:
    return real if _is_real(value) else "bool" if isinstance(value, bool) else "int64"


def _fits(value: Number, dtype: str) -> bool:
    """Whether a value without a type of its own can take this one."""
    if dtypes.is_float(dtype) or _is_real(value):
        return dtypes.is_float(dtype)
    lo, hi = ops.value_range(value.expr) if isinstance(value, Value) else (int(value), int(value))
    return dtypes.fits(lo, hi, dtype)
