"""`PrimFunc`, a program as users hold it, and `parse`, which reads one."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from numbers import Integral
from typing import Any, NoReturn, TypeAlias

from sketchtune.analysis.access import own_accesses, writes
from sketchtune.analysis.constants import LAYOUT_FREE, layout_free
from sketchtune.analysis.key import structural_key
from sketchtune.analysis.roles import Param, params_of
from sketchtune.errors import Error
from sketchtune.forks import cached_property
from sketchtune.ir import limits, ops
from sketchtune.ir.expr import Buffer, Expr
from sketchtune.ir.function import Function
from sketchtune.ir.index import Size, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import has_ranges, ranged_size, real_shape, size_variables, usual_sizes
from sketchtune.language.attrs import attributes, is_dialect
from sketchtune.language.script.parser import read_text
from sketchtune.language.script.printer import script
from sketchtune.language.value import extent_of, operand

Given: TypeAlias = int | float | range  # what `specialize` takes for a size or a scalar
KEPT_SIZES = 16  # more than a check asks for; calls at ever new sizes must not grow the process


class PrimFunc(Function):
    """A tensor program. Two are equal if they differ in names alone."""

    @cached_property
    def params(self) -> tuple[Param, ...]:
        found = params_of(self)
        if not (has_ranges(self) and all(size.has_range for size in size_variables(self.original))):
            return found
        if any(
            not a.write and a.buffer in writes(self.root) for a in own_accesses(self.root) if a.buffer in self.buffers
        ):
            # Whether a parameter is read before it is written is decided element by element.
            found = params_of(at_sizes(self.original, usual_sizes(self)))
        return tuple(replace(own, shape=tuple(map(extent_of, real_shape(b)))) for own, b in zip(found, self.buffers))

    @cached_property
    def key(self) -> str:
        """A hash of the structure, in hexadecimal: the same in every process and release, whatever the names."""
        return structural_key(self)

    def script(self, **_style: Any) -> str:
        """TVMScript that parses back to an equal function. The options of TVM's printer are ignored."""
        return script(self)

    def show(self, *_args: Any, **_style: Any) -> None:
        print(self.script())

    def with_attr(self, key: str | Mapping[str, Any], value: Any = None) -> PrimFunc:
        """Return a copy with more attributes. `global_symbol` renames it, and TVM's other own ones are dropped."""
        if isinstance(key, Mapping):
            return reduce(lambda func, item: func.with_attr(*item), key.items(), self)
        if key == "global_symbol" and isinstance(value, str):
            return replace(self, name=value)
        func = self if is_dialect(key) else replace(self, attrs={**self.attrs, **attributes({key: value})})
        layout_free(func)  # which refuses bad positions
        return func

    with_attrs = with_attr

    def without_attr(self, key: str) -> PrimFunc:
        return replace(self, attrs={name: value for name, value in self.attrs.items() if name != key})

    def specialize(self, param_map: Mapping[Any, Given] | None = None, /, **values: Given) -> PrimFunc:
        """A copy in which symbolic sizes, or scalar parameters, have these values. Keys may be `te.var`s, as in TVM.

        A size, or an integer scalar, that is given a `range` takes any of those values at each call.
        """
        values |= {str(variable): value for variable, value in (param_map or {}).items()}
        variables = size_variables(self.original)  # A schedule may have made a size needless.
        scalars = {buffer.name: buffer for buffer in self.buffers if buffer.scalar}
        known = [*dict.fromkeys(var.name for var in variables), *scalars]
        for name in values:
            if name not in known:
                raise Error(f"{self.name} has no size or scalar named {name}; it has {', '.join(known) or 'none'}")
        sizes: dict[Var, int | range] = {var: _within(var, values[var.name]) for var in variables if var.name in values}
        fixed = {b: _scalar(b, values[name]) for name, b in scalars.items() if name in values}
        root = Rewrite(on_load=lambda load: fixed.get(load.buffer, load)).definition(self.root)
        func = replace(self, buffers=tuple(buffer for buffer in self.buffers if buffer not in fixed), root=root)
        if marked := layout_free(self):
            func = func.with_attr(LAYOUT_FREE, [position for position, b in enumerate(func.buffers) if b in marked])
        # Ranges, and all that was simplified with them, depend on the sizes. Parsing the text again recomputes them.
        return _restore(script(func, sizes=sizes), self.name, [buffer.name for buffer in func.buffers])

    def __call__(self, *_args: object, **_named: object) -> NoReturn:
        raise Error(f"{self.name} is not compiled yet; call what sketchtune.compile gives, or the .kernel of tune")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PrimFunc) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.script()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.script(), self.name, [buffer.name for buffer in self.buffers])


def at_sizes(func: PrimFunc, values: Sequence[int]) -> PrimFunc:
    """Fix each of a function's `size_variables`. Recent results are kept: checks and roles ask for the same ones."""
    if not values:
        return func
    recent: dict[object, PrimFunc] = func.root.memo.setdefault(at_sizes, {})
    if (fixed := recent.get(key := (func.buffers, func.name, repr(func.attrs), tuple(values)))) is None:
        if len(recent) >= KEPT_SIZES:
            recent.clear()
        text = script(func, sizes=dict(zip(size_variables(func.original), values)))
        fixed = recent[key] = _restore(text, func.name, [buffer.name for buffer in func.buffers])
    return fixed


def _within(size: Size, value: Given) -> int | range:
    """Check a size's new value or range. The program may have been simplified for the range that it has."""
    if isinstance(value, range):
        values = value = ranged_size(size.name, value).values
    elif isinstance(value, Integral) and not isinstance(value, bool) and value >= 0:
        values = range(value := int(value), value + 1)
    else:
        raise Error(f"size {size.name} must be a whole number, 0 or more, or a range of them, not {value!r}")
    if size.has_range and not all(each in size.values for each in (*values[:2], values[-1])):
        raise Error(f"size {size.name} is in {size.values}, and cannot be {value}; specialise the program without one")
    return value


def _scalar(buffer: Buffer, value: Given) -> Expr:
    if not isinstance(value, range):
        return ops.cast(operand(value), buffer.dtype)
    if buffer.dtype not in ("int32", "int64"):
        raise Error(f"only an int32 or an int64 can have a range, and {buffer.name} is a {buffer.dtype}")
    return ops.cast(ranged_size(buffer.name, value).index, buffer.dtype)


def parse(text: str | bytes, name: str | None = None, *, filename: str = "<script>") -> PrimFunc:
    """Parse TVMScript without executing it. If the text has several functions, `name` picks one, by default `main`."""
    return PrimFunc(**vars(read_text(text, name, filename)))


def parse_file(path: str | os.PathLike[str], name: str | None = None) -> PrimFunc:
    """Read a file and `parse` its text."""
    try:
        with open(path, "rb") as file:
            text = file.read(limits.SOURCE_BYTES + 1)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    return parse(text, name, filename=os.fspath(path))


def _restore(text: str, name: str, parameters: list[str]) -> PrimFunc:
    """Parse a printed function, and give it and its parameters back the names that the printer may have changed."""
    func = parse(text)
    renamed = {old: replace(old, name=new) for old, new in zip(func.buffers, parameters) if old.name != new}
    root = Rewrite(buffers=renamed).definition(func.root) if renamed else func.root
    return PrimFunc(name, tuple(renamed.get(buffer, buffer) for buffer in func.buffers), root, func.attrs)


_restore.__module__ = "sketchtune.ir.func"  # where pickles look for it
