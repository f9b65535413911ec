"""Giving the sizes of a model's inputs their numbers and ranges."""

import ast
import operator
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import permutations
from numbers import Integral
from typing import Any

import onnx

from sketchtune.errors import Error
from sketchtune.importers.onnx.dtypes import dtype_of
from sketchtune.ir.index import Index, Size
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.spelling import Namer
from sketchtune.models.dims import Dim, bounds, from_index, index_of, ranged, sizes_in
from sketchtune.models.graph import TensorType

Given = int | range | str  # a text is another size's name, or arithmetic on such names
Declared = list[int | str] | None  # a size is a number or a name; None if even the rank is open
UNNAMED = "?"
MAX_FORMULA = 200  # characters in a size such as "past_length + length"

_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


def input_types(inputs: Sequence[onnx.ValueInfoProto], shapes: Mapping[str, Any]) -> dict[str, TensorType]:
    """Return the inputs' types. A size given for one input holds for the others that call it by the same name."""
    declared = {each.name: _declared(each) for each in inputs}
    given = {
        name: _checked(name, shape, declared[name])
        for name, shape in shapes.items()
        if _is_input(name, shape, declared)
    }
    sizes = _Sizes(_by_name(declared, given, {key: size for key, size in shapes.items() if key not in given}))
    found: dict[str, Any] = {}
    for name, own in declared.items():
        if name in given:
            labels = own or [UNNAMED] * len(given[name])
            found[name] = [
                sizes.stated(size, label, f"{name}_{dim}") for dim, (size, label) in enumerate(zip(given[name], labels))
            ]
        else:
            found[name] = own and [size if isinstance(size, int) else sizes.named(size) for size in own]
    if left := {name: s for name, s in found.items() if s is None or any(isinstance(size, str) for size in s)}:
        raise Error(_how_to_fix(left))
    _require_readable(found)
    return {each.name: TensorType(found[each.name], _dtype(each)) for each in inputs}


def tied(types: Mapping[str, TensorType], pairs: Iterable[tuple[Any, Any]]) -> dict[str, TensorType] | None:
    """Put one ranged size in terms of others, so that one of these pairs becomes equal; or return None.

    A file often does not say that a mask is as long as its tokens. A call in which they differ is then an error.
    """
    for pair in pairs:
        for own, other in sorted(permutations(pair), key=lambda sides: -bounds(sides[0])[1]):  # the wider range goes
            match index_of(own):
                case Index(const=offset, terms=[(Size() as size, step)]) if isinstance(other, Dim):
                    if size not in other.expr.vars and (other - offset) % step == 0:
                        value = Rewrite({size: index_of((other - offset) // step)}).index
                        return {
                            name: TensorType([from_index(value(index_of(n))) for n in kind.dims], kind.dtype)
                            for name, kind in types.items()
                        }
    return None


def _is_input(key: str, value: object, declared: Mapping[str, Declared]) -> bool:
    """Whether a key of `shapes` names an input. If a size has the same name, the value says which is meant."""
    return key in declared and not (_is_size(value) and any(key in (own or ()) for own in declared.values()))


def _by_name(
    declared: Mapping[str, Declared], given: Mapping[str, Sequence[Given]], stated: Mapping[str, Any]
) -> dict[str, Given]:
    """Return what is said of each named size: under its own name, or else by all the shapes that have it."""
    texts = [size for shape in (*declared.values(), *given.values(), stated.values()) for size in shape or ()]
    known = {word for text in texts if isinstance(text, str) for word in (text, *re.findall(r"\w+", text))} - {UNNAMED}
    for name, size in stated.items():
        if name not in known:
            listing = ", ".join(f"{name!r} {_spelt(sizes)}" for name, sizes in declared.items())
            kind = "input or size" if _is_size(size) else "input"
            raise Error(f"the model has no {kind} {name!r}; it has {listing or 'none'}")
        if not _is_size(size):
            raise Error(f"the size {name!r} must be a whole number or a range, such as range(1, 513), not {size!r}")
    seen: defaultdict[str, set[Given]] = defaultdict(set)
    for name, shape in given.items():
        for label, size in zip(declared[name] or (), shape):
            if isinstance(label, str) and label not in (UNNAMED, size):
                seen[label].add(size)
                if stated.get(label, size) != size:
                    raise Error(f"{label!r} is given as {stated[label]!r}, but as {size!r} in {name!r}; give it once")
    return {label: sizes.pop() for label, sizes in seen.items() if len(sizes) == 1} | dict(stated)


class _Sizes:
    """Turns what is given for a size into a number or a `Dim`. One that is left open stays its name."""

    def __init__(self, given: Mapping[str, Given]) -> None:
        self._given = given
        self._found: dict[str, Any] = {}
        self._names = Namer()

    def named(self, name: str) -> Any:
        if name not in self._found:
            self._found[name] = name  # which leaves a size open that is given in terms of itself
            self._found[name] = self._new(self._given[name], name) if name in self._given else self._computed(name)
        return self._found[name]

    def stated(self, size: Given, label: int | str, hint: str) -> Any:
        """Return a size that stands in a given shape, where the model's file has `label`."""
        if isinstance(label, str) and label != UNNAMED:
            return self.named(label) if self._given.get(label) == size else self._new(size, label)
        return self._new(size, hint)

    def _new(self, size: Given, name: str) -> Any:
        if isinstance(size, range):
            return ranged(self._names.fresh(name), size)
        if isinstance(size, str) and (ends := re.fullmatch(r"(\d+)\.\.(\d+)", size)):
            raise Error(f"{size!r} is for the command line; in Python, write {range(int(ends[1]), int(ends[2]) + 1)}")
        return self.named(size) if isinstance(size, str) else int(size)

    def _computed(self, text: str) -> Any:
        """Work out a name such as "past + length" from the sizes in it."""

        def value(node: ast.expr) -> Any:
            match node:
                case ast.Constant(int(number)):
                    return number
                case ast.Name(name) if not isinstance(size := self.named(name), str):
                    return size
                case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
                    return _ARITHMETIC[type(sign)](value(left), value(right))
            raise ValueError

        try:
            size = value(ast.parse(text.strip(), mode="eval").body) if len(text) <= MAX_FORMULA else text
        except (SyntaxError, ValueError, ZeroDivisionError):
            return text
        if not isinstance(size, str) and bounds(size)[0] < 0:
            raise Error(f"the size {text!r} can be {bounds(size)[0]}, but a size cannot be negative")
        return size


def _require_readable(shapes: Mapping[str, Sequence[Any]]) -> None:
    """Refuse a size with a range that no dimension of an input tells by itself."""
    dims = [size for shape in shapes.values() for size in shape if isinstance(size, Dim)]
    alone = {dim.expr.terms[0][0] for dim in dims if len(dim.expr.terms) == 1}
    if hidden := [size for size in sizes_in(*dims) if size not in alone]:
        raise Error(f"no input has a dimension from which a call could read {hidden[0]}; give one of them the range")


def _is_size(value: object) -> bool:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    return isinstance(value, range | str) or (is_whole and 0 <= int(value) < 1 << 63)  # type: ignore[call-overload]


def _declared(value: onnx.ValueInfoProto) -> Declared:
    if not value.type.HasField("tensor_type"):
        raise Error(f"input {value.name!r} is not a tensor; sequences, maps and optionals are not supported")
    tensor = value.type.tensor_type
    sizes: list[int | str] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or UNNAMED
        for dim in tensor.shape.dim
    ]
    return sizes if tensor.HasField("shape") else None


def _dtype(value: onnx.ValueInfoProto) -> str:
    try:
        return dtype_of(value.type.tensor_type.elem_type)
    except Error as error:
        raise Error(f"input {value.name!r}: {error}") from None


def _checked(name: str, shape: Any, declared: Declared) -> tuple[Given, ...]:
    if _is_size(shape) and not isinstance(shape, str) and (declared is None or len(declared) == 1):
        shape = (shape,)
    if not isinstance(shape, tuple | list) or not all(map(_is_size, shape)):
        example = "(1, 3, 224, 224) or (1, range(1, 513))"
        found = "an array; pass its .shape" if hasattr(shape, "shape") else repr(shape)
        raise Error(f"the shape of {name!r} must be a tuple of sizes, such as {example}, not {found}")
    sizes = tuple(size if isinstance(size, range | str) else int(size) for size in shape)
    if declared is not None and len(sizes) != len(declared):
        raise Error(f"input {name!r} has {len(declared)} dimensions, {_spelt(declared)}, but is given {sizes}")
    if any(isinstance(old, int) and new not in (old, range(old, old + 1)) for old, new in zip(declared or (), sizes)):
        raise Error(
            f"input {name!r} is fixed at {_spelt(declared)} and cannot be {sizes}; "
            "export the model with those sizes, or with dynamic ones"
        )
    return sizes


def _spelt(sizes: Declared) -> str:
    return "(any shape)" if sizes is None else f"({', '.join(map(str, sizes))})"


def _how_to_fix(left: Mapping[str, Declared]) -> str:
    blanks = {name: ["N" if not isinstance(n, int) else str(n) for n in s or ("N", "N")] for name, s in left.items()}
    flags = " ".join(f"--shape {shlex.quote(name + '=' + ','.join(sizes))}" for name, sizes in blanks.items())
    argument = ", ".join(f"{name!r}: ({', '.join(sizes)}{',' * (len(sizes) == 1)})" for name, sizes in blanks.items())
    listing = ", ".join(f"input {name!r} {_spelt(sizes)}" for name, sizes in left.items())
    names = dict.fromkeys(n for sizes in left.values() for n in sizes or () if isinstance(n, str) and n != UNNAMED)
    by_name = f", and a size may be given by its name: shapes={dict.fromkeys(names, range(1, 9))}" * bool(names)
    return (
        f"sizes are left dynamic in {listing}; put numbers for N in {flags}, or in shapes={{{argument}}}. "
        f"A size that varies between calls takes a range, such as range(1, 513){by_name}"
    )
