"""Where the tile size does not divide a loop, give the last, partial tile its own copy of the code.

    for i in unroll(6):               if o < 84:    for i in unroll(6): ...
        if o * 6 + i < 509: ...  ->   else:         for i in unroll(6): if i < 5: ...

Whole tiles then have no test, and the tail has a constant one, which the emitter settles: it is a smaller tile, as fast
as the others. The choice is made as far out as it can be, so accumulators stay in registers on both sides. A window
that slides over an edge cuts a tile in a few ways, and each gets a copy if the tile is small.
"""

from math import gcd

from sketchtune.analysis.access import Facts
from sketchtune.analysis.region import greatest, least
from sketchtune.builder.cpu.keep_in_registers import REGISTER
from sketchtune.builder.cpu.size import code_size
from sketchtune.builder.cpu.tiles import FAILS, HOLDS, Test, assume, is_tile, tests_in, tiles_in
from sketchtune.builder.tree import map_bodies, map_outermost, with_body
from sketchtune.ir import ops
from sketchtune.ir.edits import branch, guarded
from sketchtune.ir.index import Var
from sketchtune.ir.sizes import is_size, size_variables
from sketchtune.ir.stmt import Block, Body, For, Stmt
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

# A tail may have a tail in another loop, and that an edge, but no more. So n guards do not make 2 ** n copies.
MAX_NESTED_TAILS = 3

# In the units of size.py: some 200 and 1000 multiply-adds. Past the first, tails are not split again, and a guard gets
# no more than one copy; past the second, nothing is split.
SMALL_CODE = 1200
MAX_CODE = 6000
FEW_TILES, MAX_HEIGHTS = 3, 7
MAX_CUTS = 4  # a window of 7, padded by 3, at a tail


def split_tails(func: PrimFunc, target: Target) -> PrimFunc:
    def descend(body: Body, known: frozenset[Var], facts: Facts, budget: int) -> Body:
        def statement(stmt: Stmt) -> Body:
            if isinstance(stmt, For) and is_tile(stmt):
                return (stmt,)
            inside = known | {stmt.var} if isinstance(stmt, For) else known
            return map_bodies(stmt, lambda inner: split(inner, inside, facts, budget))

        return map_outermost(body, statement)

    def split(body: Body, known: frozenset[Var], facts: Facts, budget: int) -> Body:
        """Split a body by the guards that the `known` loops around it settle. The facts are those of earlier splits."""
        if not budget:
            return body
        conditions, inside = guarded(body)
        if conditions:  # they stay outside the copies, where they may be a loop's trip count
            return branch(conditions, split(inside, known, facts, budget))
        found = [_settled(stmt, known, facts, target) for stmt in body]
        positions = [position for position, guards in enumerate(found) if guards]
        if not positions:
            return descend(body, known, facts, budget)
        outer, inner, _ = guard = found[positions[0]][0]
        alike = [[test for test in guards if (test.outer, test.inner.lo) == (outer, inner.lo)] for guards in found]
        start, end = positions[0], max(position for position, guards in enumerate(alike) if guards) + 1
        span, same = body[start:end], [test for guards in alike for test in guards]
        if (size := code_size(span, target)) > MAX_CODE:
            return descend(body, known, facts, budget)

        # From the least value of `outer` up: no part of the tile, each cut, and the whole.
        cases: list[tuple[int, Body]] = []
        lowest, cuts = least(outer, facts), _cuts(guard, facts)
        if lowest < -inner.hi:
            cases.append((lowest, assume(span, {test: FAILS for test in same if test.inner.hi <= inner.hi})))
        for cut in cuts:
            tail = assume(span, {test: test.inner + cut for test in same})
            exactly = (*facts, outer - cut, cut - outer)
            cases.append((cut, split(tail, known, exactly, budget - 1 if size <= SMALL_CODE else 0)))
        if greatest(outer, facts) >= -inner.lo:
            whole = assume(span, dict.fromkeys(same, HOLDS))
            first = -inner.lo + (outer.const + inner.lo) % cuts.step
            cases.append((first, split(whole, known, (*facts, outer - first), budget)))
        paths = cases[0][1] if cases else ()
        for value, case in cases[1:]:
            paths = branch([ops.op("ge", outer, value)], case, paths)
        return descend(body[:start], known, facts, budget) + paths + split(body[end:], known, facts, budget)

    return with_body(func, descend(func.root.body, frozenset(size_variables(func)), (), MAX_NESTED_TAILS))


def _settled(stmt: Stmt, known: frozenset[Var], facts: Facts, target: Target) -> list[Test]:
    """Find the guards in `stmt`'s tiles that depend only on the `known` loops, and cut a tile in few enough ways.

    A guard that only some tiles have is left to an inner level, where less is copied, unless `stmt` holds registers.
    """

    def is_worth_copies(test: Test) -> bool:
        if not (test.is_guard and test.outer.terms and test.inner.terms and test.outer.vars <= known):
            return False
        count = len(_cuts(test, facts))
        # A size makes a tail of any height. That is much of the work if there are few tiles, or if it is whole vectors.
        has_few_tiles = max(-test.outer.lo, test.outer.hi) < FEW_TILES * (1 - test.inner.lo)
        if any(map(is_size, test.outer.vars)) and (has_few_tiles or _cuts(test, facts).step > 1):
            return count <= MAX_HEIGHTS and code_size((stmt,), target) <= MAX_CODE
        return count <= 1 or (count <= MAX_CUTS and count * code_size((stmt,), target) <= SMALL_CODE)

    guards = [list(filter(is_worth_copies, tests_in(tile))) for tile in tiles_in((stmt,))]
    holds_registers = isinstance(stmt, Block) and stmt.definition.allocs[0].scope == REGISTER
    outers = [{test.outer for test in tests} for tests in guards]
    return [t for tests in guards for t in tests if holds_registers or all(t.outer in own for own in outers)]


def _cuts(test: Test, facts: Facts) -> range:
    """Return the values of `test.outer` at which the test holds for only a part of the tile."""
    outer, inner, _ = test
    step = gcd(*(coefficient for _, coefficient in outer.terms))
    first = max(least(outer, facts), -inner.hi)
    return range(first + (outer.const - first) % step, min(greatest(outer, facts) + 1, -inner.lo), step)
