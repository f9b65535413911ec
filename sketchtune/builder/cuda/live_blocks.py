"""Launch only the blocks that have work at a call's sizes.

    for block in range(32):                                 grid: min((n + 63) // 64, 8) * 4
        if block // 4 * 64 + row < n: C[...] = ...    ->    block = blockIdx.x

A block's number is made of digits, one for each side of its tile. A size limits some of them, and the grid holds only
their live values. A block whose digits are each live, but not together, returns at once.
"""

from dataclasses import replace
from typing import NamedTuple

from sketchtune.analysis.access import condition_of
from sketchtune.analysis.region import span
from sketchtune.analysis.stores import nested_stores
from sketchtune.builder.cuda.edits import kernel_pass
from sketchtune.builder.tree import moved_by, slack
from sketchtune.ir import ops, polynomials
from sketchtune.ir.expr import Expr
from sketchtune.ir.index import ZERO, Digit, Index, Var
from sketchtune.ir.sizes import is_size
from sketchtune.ir.stmt import For, If
from sketchtune.ir.trips import trips_of
from sketchtune.target import Target

GRID = "grid"  # an attribute of a kernel whose sizes have ranges


class Grid(NamedTuple):
    """The blocks that a call launches."""

    blocks: Index  # how many, in terms of the call's sizes
    launched: Var  # `blockIdx.x`
    block: Index  # the iteration of the kernel's loop that it stands for
    guard: Expr  # on that iteration: a block has no work where it fails


class _LiveDigit(NamedTuple):
    divisor: int
    extent: int
    live: Index  # how many of its values, from 0, may have work


@kernel_pass
def find_live_blocks(kernel: For, target: Target) -> For:
    if not (facts := _facts_of_all_results(kernel)):
        return kernel
    launched = Var("launched", kernel.extent)
    count, block, rest, done = Index(1), ZERO, launched.index, 1
    for divisor, extent, live in sorted((digit for fact in facts for digit in _digits(kernel, fact)), key=_by_place):
        if divisor % done == 0 and kernel.extent % (divisor * extent) == 0:
            live, between = clamped(live, 0, extent), divisor // done
            block, rest, done = block + rest % between * done, rest // between, divisor * extent
            base = ops.op("max", live, 1)  # If none is live, nothing is launched.
            block += ops.index(ops.op("floormod", rest, base) if done < kernel.extent else rest) * divisor
            count, rest = polynomials.product(count * between, live), ops.index(ops.op("floordiv", rest, base))
    block += rest * done if done < kernel.extent else ZERO
    grid = Grid(count * (kernel.extent // done), launched, block, ops.all_of(map(condition_of, facts)))
    return replace(kernel, attrs={**kernel.attrs, GRID: grid})


def clamped(index: Index, least: int, most: int) -> Index:
    return ops.index(ops.op("min", ops.op("max", index, least), most))


def at_best(fact: Index, inner: set[Var]) -> Index:
    """Return a fact without the `inner` variables, which holds wherever `fact` does for some value of theirs."""
    start, size = span(fact, inner)
    return start + size - 1


def stop_of(loop: For, fact: Index) -> Index | None:
    """Return the iteration from which on a fact fails, if it fails for good."""
    return next(iter(trips_of(For(loop.var, (If(condition_of(fact), ()),))).stops), None)


def _facts_of_all_results(kernel: For) -> list[Index]:
    """The facts on the block and the sizes without which a block writes no global memory."""
    each = [
        [
            at_best(fact, {loop.var for loop in site.loops})
            for fact in map(slack, site.conditions)
            if fact and any(map(is_size, fact.vars))
        ]
        for site in nested_stores(kernel.body)
        if site.store.buffer.scope == "global"
    ]
    facts = dict.fromkeys(fact for own in each for fact in own if fact.lo < 0)
    return [fact for fact in facts if all(any((fact - known).lo >= 0 for known in own) for own in each)]


def _digits(kernel: For, fact: Index) -> list[_LiveDigit]:
    """The digits of the block's number that a fact limits, each where the others are at their best."""
    moving, stop = moved_by([kernel.var], fact), stop_of(kernel, fact)
    digits = [
        _LiveDigit(atom.divisor, atom.hi + 1, (fact - moving + moving.hi) // -step + 1)
        for atom, step in moving.terms
        if isinstance(atom, Digit) and atom.source == kernel.var.index and step < 0
    ]
    return [_LiveDigit(1, kernel.extent, stop)] if stop and not digits else digits


def _by_place(digit: _LiveDigit) -> tuple[int, int]:
    """Lower digits come first, and a limit on the whole number last, since it would shut out all others."""
    return digit.divisor * digit.extent, -digit.divisor
