"""Matrix products and einsum."""

import math
from collections import Counter
from typing import Any

from sketchtune.ir import dtypes
from sketchtune.language import te
from sketchtune.language.te.reducers import wrapping_sum
from sketchtune.models.dims import Mismatch
from sketchtune.models.operators.operands import (
    InlineTensor,
    Operand,
    broadcast,
    broadcast_to,
    common_shape,
    in_float32,
    stage,
)
from sketchtune.models.operators.registry import operator


@operator("MatMul")
@in_float32
def matmul(a: Operand, b: Operand, /) -> Any:
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()  # a vector has neither
    if len(set(terms := (a.shape[-1], b.shape[-1 - len(columns)]))) > 1:
        raise Mismatch(f"the shapes {a.shape} and {b.shape} cannot be multiplied", terms)
    k = te.reduce_axis((0, a.shape[-1]), "k")

    def element(at: tuple[Any, ...]) -> Any:
        outer, row, column = at[: len(batch)], at[len(batch) :][: len(rows)], at[len(batch) + len(rows) :]
        return te.sum(broadcast(a, (*outer, *row, k)) * broadcast(b, (*outer, k, *column)), k)

    return stage("matmul", (*batch, *rows, *columns), element)


@operator("Gemm")
@in_float32
def gemm(
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    product = matmul(_transposed(a) if transA and a.ndim > 1 else a, _transposed(b) if transB else b)
    bias = None if c is None or beta == 0 else broadcast_to(c, product.shape)

    def element(at: tuple[Any, ...]) -> Any:
        scaled = _times(product[at], alpha)
        return (scaled if bias is None else scaled + _times(bias[at], beta)).astype(a.dtype)

    return product if alpha == 1 and bias is None else stage("bias", product.shape, element)


def _transposed(x: Operand) -> InlineTensor:
    return InlineTensor((*x.shape[:-2], x.shape[-1], x.shape[-2]), x.dtype, lambda at: x[*at[:-2], at[-1], at[-2]])


def _times(value: Any, factor: float) -> Any:
    if factor % 1 == 0:
        return value if factor == 1 else value * int(factor)
    return (value if dtypes.is_float(value.dtype) else value.astype("float64")) * factor


@operator("Einsum")
@in_float32
def einsum(*inputs: Operand, equation: str) -> Any:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.ndim) for term, x in zip(left.split(","), inputs, strict=True)]
    sizes: dict[str | int, Any] = {}
    for term, x in zip(terms, inputs):
        for label, size in zip(term, x.shape, strict=True):
            (sizes[label],) = common_shape([size], [sizes.get(label, 1)])
    if not arrow:
        right = "..." + "".join(sorted(c for c, count in Counter(left).items() if c.isalpha() and count == 1))
    kept = _labels(right, len(right.replace("...", "")) + sum(isinstance(label, int) for label in sizes))
    over = {label: te.reduce_axis((0, size), "k") for label, size in sizes.items() if label not in kept}

    def element(at: tuple[Any, ...]) -> Any:
        indices = dict(zip(kept, at)) | over
        first, *rest = (broadcast(x, [indices[label] for label in term]) for term, x in zip(terms, inputs))
        product = math.prod(rest, start=first)
        return wrapping_sum(product, list(over.values())) if over else product

    return stage("einsum", (sizes[label] for label in kept), element)


def _labels(term: str, rank: int) -> list[str | int]:
    """Return a label for each axis. Those under an ellipsis are numbered from its end, as in broadcasting."""
    before, ellipsis, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank if ellipsis else 0, 0), *after]
