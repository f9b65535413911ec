"""A program from NumPy's `einsum` notation."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import mul
from string import ascii_uppercase
from typing import Any

from sketchtune.errors import Error
from sketchtune.ir.index import Index
from sketchtune.ir.sizes import ranged_size
from sketchtune.language import te
from sketchtune.language.func import PrimFunc
from sketchtune.language.te.reducers import wrapping_sum
from sketchtune.language.value import Value, as_tuple, to_index
from sketchtune.workloads.precision import precision

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"


def einsum(subscripts: str, *shapes: Any, dtype: Any = None, accumulate: Any = None) -> PrimFunc:
    """The program of `numpy.einsum(subscripts, ...)` for operands of these shapes, as one loop nest.

    An array stands for its shape and dtype. A subscript may have the same `range` for its size in all operands.
    The parameters are `A`, `B`, ... and `out`, float32 unless stated.
    With `accumulate`, the operands are converted to that type before they are multiplied, and `out` has it too.
    """
    if not isinstance(subscripts, str) or not re.fullmatch(
        rf"{_TERM}(,{_TERM})*(->{_TERM})?", subscripts.replace(" ", "")
    ):
        raise Error(f"{subscripts!r} is not einsum notation; write it like 'ik,kj->ij'")
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes) or len(terms) > len(ascii_uppercase):
        raise Error(f"{subscripts!r} has {len(terms)} operands (26 at most), but {len(shapes)} shapes were given")
    ranges: dict[tuple[str, range], Value] = {}
    operands = [
        te.placeholder(_shape(term, each, ranges), getattr(each, "dtype", None) if dtype is None else dtype, name)
        for term, each, name in zip(terms, shapes, ascii_uppercase)
    ]
    wide = [each.dtype if accumulate is None else precision(each.dtype, accumulate).accumulate for each in operands]
    labels = [_labels(term, operand) for term, operand in zip(terms, operands)]
    sizes = _sizes(labels, operands)
    broadcast = sorted((label for label in sizes if len(label) > 1), key=lambda label: -int(label[1:]))
    if not arrow:
        right = "..." + "".join(sorted(label for label in sizes if left.count(label) == 1))
    before, dots, after = right.partition("...")
    kept = [*before, *(broadcast if dots else ()), *after]
    if broadcast and not dots:
        raise Error(
            f"the output of {subscripts!r} needs '...' for the dimensions that '...' stands for in its operands"
        )
    for label in kept:
        if label not in sizes or kept.count(label) > 1:
            raise Error(f"output subscript {label} must appear once in the output, and in some operand")
    summed = {label: te.reduce_axis((0, Value(size)), label) for label, size in sizes.items() if label not in kept}

    def element(*indices: Any) -> Any:
        at = dict(zip(kept, indices)) | summed
        factors = [
            operand[[at[label] if to_index(size) == sizes[label] else 0 for label, size in zip(own, operand.shape)]]
            for own, operand in zip(labels, operands)
        ]
        factors = [factor.astype(to) for factor, to in zip(factors, wide)]
        return wrapping_sum(reduce(mul, factors), list(summed.values())) if summed else reduce(mul, factors)

    out = te.compute([Value(sizes[label]) for label in kept], element, "out", varargs_names=kept)
    return replace(te.create_prim_func([*operands, out]), name="einsum")


def _labels(term: str, operand: te.Tensor) -> list[str]:
    """A label for each dimension. Those under the dots count from the right, as they broadcast: `d1`, `d0`."""
    before, dots, after = term.partition("...")
    hidden = operand.ndim - len(before) - len(after)
    if hidden < 0 or (hidden and not dots):
        raise Error(f"subscripts {term!r} do not fit operand {operand.name} of shape {operand.shape}")
    return [*before, *(f"d{position}" for position in reversed(range(hidden))), *after]


def _shape(term: str, given: Any, ranges: dict[tuple[str, range], Value]) -> list[Any]:
    """An operand's shape, in which each range is a size that is named after its subscript."""
    shape, (before, _, after) = list(as_tuple(getattr(given, "shape", given))), term.partition("...")
    hidden = [f"d{position}" for position in reversed(range(len(shape) - len(before) - len(after)))]
    for dim, (label, size) in enumerate(zip([*before, *hidden, *after], shape)):
        if isinstance(size, range):
            shape[dim] = ranges.setdefault((label, size), Value(ranged_size(label, size).index))
        elif isinstance(size, Value):
            raise Error(f"the size of subscript {label} must be a whole number or a range")
    return shape


def _sizes(labels: Sequence[Sequence[str]], operands: Sequence[te.Tensor]) -> dict[str, Index]:
    sizes: dict[str, Index] = {}
    for own, operand in zip(labels, operands):
        shape = list(map(to_index, operand.shape))
        for label, size in zip(own, shape):
            known = sizes.setdefault(label, size)
            if (known != size and Index(1) not in (known, size)) or size != shape[own.index(label)]:
                now, before = (getattr(each.atom, "values", each) for each in (size, known))
                raise Error(f"subscript {label} is {now} long in operand {operand.name}, but {before} long before that")
            sizes[label] = size if known == Index(1) else known
    return sizes
