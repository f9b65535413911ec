"""Variants: schedules for the smaller sizes of a range, which ride along in the trace of the one for the whole range.

A variant is a schedule of the same program with lower upper ends. A call takes the first variant that holds its sizes.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from sketchtune.analysis.access import writes
from sketchtune.analysis.constants import layout_free, phases
from sketchtune.analysis.key import structural_key
from sketchtune.errors import Error
from sketchtune.ir.annotations import GROWING
from sketchtune.ir.function import Function
from sketchtune.ir.index import SPAN, ZERO, Size, Symbolic
from sketchtune.ir.sizes import real_shape, size_variables, usual_sizes
from sketchtune.ir.stmt import Block, Body, Definition, For, definitions
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.schedule import replayed
from sketchtune.schedule.trace import Trace

VARIANTS = "sketchtune.variants"  # on the root: as JSON text, the upper ends and the trace of each, the smallest first
WHOLE = "sketchtune.variant_of"  # on a variant with weights: the usual sizes of the program for the whole range

MAX_VARIANTS = 5  # with the one for the whole range. Of a longer range, the largest sizes share a schedule.
MANY_ROWS = 32  # a few tiles for each of a few cores

Ends = tuple[int, ...]  # an upper end for each of a function's `size_variables`


class Variant(NamedTuple):
    func: PrimFunc  # as it is scheduled
    ends: Ends
    positions: dict[Size, int]  # of its own sizes among those of the whole program
    trace: Trace | None = None  # None for the whole program


def variant_ends(func: Function) -> list[Ends]:
    """The upper ends that a program is tuned for, the lowest first, without its own.

    The sizes with the longest ranges shrink first: a batch of up to 8 needs no schedule of its own while lengths vary.
    Short ranges have a variant only if the program is so small at their lower ends that its tiles must change.
    """
    ranges, found = [size.values for size in size_variables(func.original)], list[Ends]()

    def ratios() -> list[float]:
        return [1 if at in func.attrs.get(GROWING, ()) else _ratio(values) for at, values in enumerate(ranges)]

    while (longest := max(ratios(), default=1)) >= SPAN / 2:
        if longest <= SPAN and _fewest_rows(func.original) >= MANY_ROWS:
            break
        ranges = [_shortened(values) if ratio > longest / 2 else values for values, ratio in zip(ranges, ratios())]
        found.append(tuple(values[-1] for values in ranges))
    return found[::-1][: MAX_VARIANTS - 1]


def _ratio(values: range) -> float:
    return values[-1] / next(filter(None, values), 1)


def _fewest_rows(func: Function) -> int:
    """How many rows a function's outputs have at least, if their length is the same in every call; otherwise 0."""
    shapes = [real_shape(buffer) for buffer in writes(func.root)]
    reduced = [axis.var for own in definitions(func.root.body) for axis in own.axes if axis.reduce]
    if any(isinstance(var.extent, Symbolic) for var in reduced) or any(n.terms for shape in shapes for n in shape[-1:]):
        return 0
    return min((prod(size.lo for size in shape[:-1]) for shape in shapes), default=0)


def _shortened(values: range) -> range:
    """Cut a range at a power of `SPAN` times its first value above 0, so that unequal ranges share their variants."""
    end = next(filter(None, values))
    while 2 * end * SPAN <= values[-1]:
        end *= SPAN
    return range(values.start, end + 1, values.step)


def edge_sizes(func: Function) -> list[tuple[int, ...]]:
    """Both ends of the ranges, 1, each 0, and the least sizes that the next smaller variant leaves to this one."""
    ranges = [size.values for size in size_variables(func.original)]
    found = [tuple(values[-1] for values in ranges), tuple(values[0] for values in ranges)]
    found.append(tuple(1 if 1 in values else values[0] for values in ranges))
    # With all sizes at 0, there would be no result to show whether a reduction without terms runs its init.
    found += [(*found[2][:at], 0, *found[2][at + 1 :]) for at, values in enumerate(ranges) if 0 in values]
    return list(dict.fromkeys(found + first_sizes(func))) if ranges else []


def first_sizes(func: Function) -> list[tuple[int, ...]]:
    sizes = size_variables(func.original)
    return [tuple(min(end + size.step, size.hi) for size, end in zip(sizes, ends)) for ends in variant_ends(func)[-1:]]


def up_to(func: PrimFunc, ends: Ends) -> PrimFunc:
    """The program with these upper ends."""
    sizes = zip(size_variables(func), ends, strict=True)
    own = func.specialize({size.name: range(size.lo, end + 1, size.step) for size, end in sizes})
    usual = {size.name: value for size, value in zip(size_variables(func), _whole_usual(func))}
    return own.with_attr(WHOLE, [usual[size.name] for size in size_variables(own)]) if layout_free(func) else own


def shares_weights(func: Function) -> bool:
    """Whether a program has variants, or is one, and so must pack its weights as they all do."""
    return bool(layout_free(func) and (WHOLE in func.attrs or variant_ends(func)))


def deciding_sizes(func: Function) -> list[dict[Size, int]]:
    """The sizes to choose an algorithm for, alike in all variants that share weights: the least, and the usual."""
    sizes = size_variables(func.original)
    return [{size: size.lo for size in sizes}, dict(zip(sizes, _whole_usual(func)))]


def _whole_usual(func: Function) -> list[int]:
    return list(func.attrs.get(WHOLE) or usual_sizes(func))


def joined(func: PrimFunc, trace: Trace, variants: Sequence[tuple[Ends, Trace]]) -> Trace:
    """Add variants to a trace. One that packs the weights in another layout is left out, as there is one copy."""
    packing = _packing((sch := replayed(func, trace)).func)
    kept = [(ends, own) for ends, own in variants if _packing(replayed(up_to(func, ends), own).func) == packing]
    if kept:
        sch.annotate("root", VARIANTS, json.dumps([[ends, own.as_json()] for ends, own in kept]))
    return sch.trace


def variants_of(func: PrimFunc) -> list[Variant]:
    """The variants that a scheduled program has, in the order in which a call tries them, and then the program."""
    original, found = func.original, []
    positions = {size.name: position for position, size in enumerate(size_variables(original))}
    for ends, steps in json.loads(func.root.attrs.get(VARIANTS, "[]")):
        own = replayed(up_to(original, ends), trace := Trace.from_json(steps)).func
        if _packing(own) != _packing(func):
            raise Error(f"the variants of {func.name} pack their weights in different layouts; tune it again")
        found.append(
            Variant(own, tuple(ends), {size: positions[size.name] for size in size_variables(own.original)}, trace)
        )
    sizes = size_variables(original)
    return [*found, Variant(func, tuple(size.hi for size in sizes), {size: at for at, size in enumerate(sizes)})]


def _packing(func: PrimFunc) -> str:
    """A key that is equal for schedules which pack the same elements in the same places, in whatever order."""

    def stages(body: Body) -> Body:
        def bare(block: Block) -> Block:
            return Block(replace(block.definition, attrs={}), (ZERO,) * len(block.bindings))

        return tuple(
            new
            for stmt in body
            for new in (
                stages(stmt.body) if isinstance(stmt, For) else (bare(stmt) if isinstance(stmt, Block) else stmt,)
            )
        )

    prepare = phases(func).prepare
    buffers = (*layout_free(func), *prepare.buffers[len(func.buffers) :])
    return structural_key(Function("", buffers, Definition("", (), stages(prepare.root.body))))
