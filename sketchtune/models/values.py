"""Expressions of a model's sizes as the straight-line program of a plan, in which each is computed once."""

from collections.abc import Collection, Iterable, Mapping
from functools import reduce

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.expr import Op
from sketchtune.ir.index import Atom, Digit, Index, Opaque, Size
from sketchtune.ir.sizes import size_of
from sketchtune.ir.tensor_type import TensorType
from sketchtune.runtime.model.plan import OPERATIONS, Definition, InputSize, Value

_NEUTRAL = {"add": 0, "mul": 1, "floordiv": 1}  # as the second operand


class Values:
    def __init__(self, inputs: Mapping[str, TensorType], carried: Collection[Size] = ()) -> None:
        """The `carried` sizes come from the state, and all others from the inputs."""
        self.definitions: list[Definition] = []
        self._numbers: dict[Definition, Value] = {}
        self._sizes = {size: source for size, source in _input_sizes(inputs).items() if size not in carried}
        self._carried: dict[Size, Value] = {}
        self.sizes = list(self._sizes.values())

    def counter(self, number: int) -> Value:
        return self._defined(Definition("counter", number))

    def define(self, size: Size, value: Value) -> None:
        """Give a value to one of the `carried` sizes."""
        self._carried[size] = value

    def constant(self, number: int) -> Value:
        return self._defined(Definition("const", int(number)))

    def apply(self, operation: str, a: Value, b: Value) -> Value:
        first, second = self._known(a), self._known(b)
        if first is not None and second is not None:
            return self.constant(OPERATIONS[operation](first, second))
        if first is not None and operation not in ("floordiv", "floormod"):
            a, b, second = b, a, first
        if second is not None and second == _NEUTRAL.get(operation):
            return a
        return self._defined(Definition(operation, a, b))

    def folded(self, operation: str, values: Iterable[Value], start: int) -> Value:
        """Combine values in an order of their own, so that equal sets give the same value."""
        return reduce(lambda a, b: self.apply(operation, a, b), sorted(values), self.constant(start))

    def of(self, index: Index) -> Value:
        terms = [self.apply("mul", self._atom(atom), self.constant(factor)) for atom, factor in index.terms]
        return self.folded("add", terms, index.const)

    def nbytes(self, shape: Iterable[int], dtype: str) -> Value:
        return self.folded("mul", [self.of(size_of(extent)) for extent in shape], dtypes.itemsize(dtype))

    def rounded_up(self, value: Value, multiple: int) -> Value:
        beyond = self.apply("add", value, self.constant(multiple - 1))
        return self.apply("mul", self.apply("floordiv", beyond, self.constant(multiple)), self.constant(multiple))

    def _atom(self, atom: Atom) -> Value:
        match atom:
            case Size() if atom in self._carried:
                return self._carried[atom]
            case Size() if atom in self._sizes:
                return self._defined(Definition("size", list(self._sizes).index(atom)))
            case Digit(source, divisor, modulus):
                quotient = self.apply("floordiv", self.of(source), self.constant(divisor))
                return self.apply("floormod", quotient, self.constant(modulus)) if modulus else quotient
            case Opaque(Op(name, (Index() as a, Index() as b))) if name in OPERATIONS:
                return self.apply(name, self.of(a), self.of(b))
        raise Error(f"the size {atom} cannot be computed from the shapes of the model's inputs; give it a fixed value")

    def _known(self, value: Value) -> int | None:
        return definition.a if (definition := self.definitions[value]).operation == "const" else None

    def _defined(self, definition: Definition) -> Value:
        if definition not in self._numbers:
            self._numbers[definition] = len(self.definitions)
            self.definitions.append(definition)
        return self._numbers[definition]


def _input_sizes(inputs: Mapping[str, TensorType]) -> dict[Size, InputSize]:
    """Find for each size the first extent of an input that is a multiple of it, plus a constant."""
    found: dict[Size, InputSize] = {}
    for position, kind in enumerate(inputs.values()):
        for axis, extent in enumerate(map(size_of, kind.shape)):
            match extent.terms:
                case [(Size() as size, scale)] if size not in found:
                    found[size] = InputSize(size.name, size.lo, size.hi, size.step, position, axis, scale, extent.const)
    return found
