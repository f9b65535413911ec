"""Fourier transforms of short signals, as products with their basis in float64."""

import math
from typing import Any

from sketchtune.errors import Error
from sketchtune.language import te
from sketchtune.models.dims import minimum
from sketchtune.models.operators.operands import Operand, axis_of, only, replaced, stage
from sketchtune.models.operators.registry import operator

MAX_LENGTH = 2048  # the work and the basis grow with its square; audio's frames are no longer


@operator("DFT")
def dft(
    x: Operand, /, dft_length: Any = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> Any:
    """The last dimension holds a real part, and may hold an imaginary one. A one-sided inverse gives only the real."""
    dim = axis_of((1 if opset < 20 else -2) if axis is None else only(axis), x.ndim)
    is_from_half = inverse and onesided
    length = only(dft_length) if dft_length is not None else 2 * x.shape[dim] - 2 if is_from_half else x.shape[dim]
    if not isinstance(length, int) or not 0 < length <= MAX_LENGTH:
        raise Error(f"a length of {length} is not supported, only a fixed one up to {MAX_LENGTH}")
    half = length // 2 + 1
    terms, results = (
        minimum(x.shape[dim], half if is_from_half else length),
        half if onesided and not inverse else length,
    )

    def root(at: tuple[Any, ...]) -> Any:
        angle = at[1].astype("float64") * (2 * math.pi / length * (1 if inverse else -1))
        return te.Select(at[0] == 1, te.cos(angle), te.sin(angle) * (at[0] - 1)) / (length if inverse else 1)

    def factor(at: tuple[Any, ...]) -> Any:
        term, own_part, result, part = at
        value = roots[1 + part - own_part, te.const(term, "int32") * result % length]
        return te.Select(term * 2 % length == 0, value, 2.0 * value) if is_from_half else value

    roots = stage("roots", (3, length), root)  # -sin, cos and sin
    basis = stage("basis", (terms, x.shape[-1], results, 1 if is_from_half else 2), factor)
    k, p = te.reduce_axis((0, terms), "k"), te.reduce_axis((0, x.shape[-1]), "p")
    sums = stage(
        "dft",
        (*replaced(x.shape[:-1], dim, results), basis.shape[3]),
        lambda at: te.sum(x[*replaced(at[:-1], dim, k), p].astype("float64") * basis[k, p, at[dim], at[-1]], [k, p]),
    )
    return stage("narrow", sums.shape, lambda at: sums[at].astype(x.dtype))
