"""The type of a value in a model."""

from dataclasses import dataclass

from sketchtune.ir import polynomials
from sketchtune.ir.index import Index, Symbolic
from sketchtune.ir.sizes import size_of


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class TensorType:
    """A shape and a dtype. A size that has a range is `Symbolic`, which as a number is its upper end."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def ranges(self) -> tuple[int | range, ...]:
        """The shape with a `range` for each size that varies."""
        return tuple(polynomials.values_of(n.size) if isinstance(n, Symbolic) else n for n in self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorType) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        sizes = [
            f"{polynomials.spelt(size_of(size))} in {values}" if isinstance(values, range) else str(size)
            for size, values in zip(self.shape, self.ranges)
        ]
        return f"TensorType(shape=({', '.join(sizes)}{',' * (len(sizes) == 1)}), dtype={self.dtype!r})"

    def _key(self) -> tuple[str | int | Index, ...]:
        return self.dtype, *(size.size if isinstance(size, Symbolic) else size for size in self.shape)
