"""The type of a value in a model."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TensorType:
    shape: tuple[int, ...]
    dtype: str
