"""Split a loop where its tile crosses a diagonal, such as that of a causal mask, or the end of a length.

    for k in range(512):                            for k in range(o * 6 + 1):
        for i in unroll(6):                 ->          for i in unroll(6): ...
            if k <= o * 6 + i: ...                  for k in range(o * 6 + 1, o * 6 + 6): the tile as it was

The long loop then has no test. Between two diagonals, as in a sliding window, the loop is only shortened. A loop that
runs beside a diagonal, as the sum of a triangular result does, takes all its trips in one of the copies, or in neither.
"""

from dataclasses import replace

from sketchtune.builder.cpu.tiles import HOLDS, Test, assume, is_tile, tests_in
from sketchtune.builder.tree import loop_pass, slack
from sketchtune.ir import ops
from sketchtune.ir.edits import branch, guarded
from sketchtune.ir.expr import Expr
from sketchtune.ir.index import Index, Var
from sketchtune.ir.sizes import is_size
from sketchtune.ir.stmt import Body, For
from sketchtune.ir.trips import pinned_value
from sketchtune.target import Target

MIN_EXTENT = 16  # a shorter loop, such as one over a convolution's taps, has too little to skip


@loop_pass
def split_diagonals(loop: For, target: Target) -> Body:
    conditions, body = guarded(loop.body)
    match body:
        case (For() as tile,) if loop.kind == "serial" and not pinned_value(loop) and _is_a_few_tiles(tile):
            crossed = [test for test in _whole_guards(tile) if _meets(loop.var, test)]
        case _:
            return (loop,)
    anywhere = [*conditions, *(ops.op("ge", test.outer + test.inner.hi, 0) for test in crossed)]
    parts = [branch(anywhere, body)]
    if len(crossed) == 1:
        (test,), least = crossed, crossed[0].outer + crossed[0].inner.lo
        inside = branch([*conditions, ops.op("ge", least, 0)], assume(body, {test: HOLDS}))
        edge = branch([*anywhere, ops.op("lt", least, 0)], body)
        parts = [inside, edge] if test.outer.coefficient(loop.var) < 0 else [edge, inside]
    return tuple(replace(loop, body=part) for part in parts if part)


def is_diagonal(test: Test) -> bool:
    """Whether a test compares two long indices, unlike that of a tail or of padding."""
    terms = (test.outer + test.inner).terms
    sides = [Index(0, tuple(term for term in terms if (term[1] > 0) == side)) for side in (False, True)]
    return all(side.hi - side.lo + 1 >= MIN_EXTENT for side in sides)


def _meets(var: Var, test: Test) -> bool:
    """Whether a test is a diagonal that a long loop crosses in even steps, or runs beside. A size's tail is not."""
    if var not in test.outer.vars and any(map(is_size, test.outer.vars)):
        return False
    is_even = [atom for atom, _ in test.outer.terms if var in atom.vars] in ([], [var])
    return is_even and is_diagonal(test) and max(abs(test.outer.coefficient(var)), 1) * var.extent >= MIN_EXTENT


def _is_a_few_tiles(loop: For) -> bool:
    """Whether a loop is a tile, or a short loop over one, which is what a tile too large to unroll becomes."""
    match guarded(loop.body)[1]:
        case (For() as inner,) if loop.kind == "serial" and loop.extent < MIN_EXTENT:
            return is_tile(inner) and not pinned_value(loop)
    return is_tile(loop)


def _whole_guards(tile: For) -> list[Test]:
    """Return the guards that enclose all statements of a tile."""
    conditions, loop = list[Expr](), tile
    while True:
        own, body = guarded(loop.body)
        conditions += own
        if len(body) > 1 or not isinstance(body[0], For):
            break
        loop = body[0]
    slacks = set(map(slack, conditions))
    tests = dict.fromkeys(tests_in(tile)) if conditions else {}
    return [test for test in tests if test.is_guard and test.outer + test.inner in slacks]
