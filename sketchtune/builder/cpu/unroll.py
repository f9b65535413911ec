"""Decide which loops are unrolled: those marked so, and those small enough for the pragma that they are under.

The emitter makes the copies, which is far cheaper than copying trees. Build time grows with the code, so both kinds
have a limit, past which the outer loop stays a loop.
"""

from dataclasses import replace

from sketchtune.builder.cpu.size import code_size
from sketchtune.builder.tree import STRAIGHT_LINE, map_loops, stores_in, with_body
from sketchtune.ir import ops
from sketchtune.ir.annotations import UNROLL_PRAGMA
from sketchtune.ir.edits import redirect
from sketchtune.ir.expr import Load
from sketchtune.ir.index import MEMORY, ZERO
from sketchtune.ir.sizes import uses_sizes
from sketchtune.ir.stmt import Body, For, If, Store, loops_in, substatements
from sketchtune.ir.trips import pinned_value, trips_of
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

# In the units of size.py. Building takes about 0.3 ms for each multiply-add, which is six of them. Unrolling puts
# accumulators in registers and shares loads between them; in other code it saves only the loop's own instructions.
MAX_REQUESTED = 4096
MAX_ACCUMULATING = 768
MAX_OTHER = 96
MAX_BRANCHES = 512  # LLVM's CFG simplification aborts on a chain of 1,000 tests that each imply the next


def unroll(func: PrimFunc, target: Target) -> PrimFunc:
    has_sizes = any(map(uses_sizes, func.root.body))
    return with_body(func, map_loops(func.root.body, lambda loop: _unrolled(loop, target, has_sizes, func)))


def _unrolled(loop: For, target: Target, has_sizes: bool, func: PrimFunc) -> Body:
    if loop.kind not in ("serial", "unroll") or pinned_value(loop):
        return (loop,)
    inside = {inner.kind for inner in loops_in(loop.body)}
    if loop.kind == "unroll":
        # Each copy of a loop that stays a loop may yet be split into several, and is slow for LLVM.
        wanted, limit = "parallel" not in inside, MAX_ACCUMULATING if "serial" in inside else MAX_REQUESTED
    else:
        pragma = loop.attrs.get(UNROLL_PRAGMA)
        wanted = isinstance(pragma, int) and inside.issubset(STRAIGHT_LINE) and _steps((loop,)) <= pragma
        # The copies of a padded loop would all be tested, however few of them a call needs.
        wanted = wanted and not (has_sizes and trips_of(loop).stops)
        limit = MAX_ACCUMULATING if wanted and _accumulates(loop) else MAX_OTHER
    fits = wanted and loop.extent * code_size(loop.body, target) <= limit
    if wanted and not fits and loop.kind == "unroll" and "serial" not in inside:
        fits = loop.extent * code_size(_with_tile_in_registers(loop, func), target) <= limit
    fits = fits and loop.extent * _branches(loop.body) <= MAX_BRANCHES
    return (replace(loop, kind="unroll" if fits else "serial"),)


def _with_tile_in_registers(loop: For, func: PrimFunc) -> Body:
    """Return a loop's body with its accumulators as `keep_in_registers` leaves them: no longer scattered in memory."""
    around = [each for each in loops_in(func.root.body) if any(own.var is loop.var for own in loops_in(each.body))]
    if not (repeating := [each.var for each in around if each.kind == "serial"]):
        return loop.body
    tiles = {own.buffer for own in stores_in(loop.body) if own.indices[0].vars.isdisjoint((repeating[-1], MEMORY))}
    return redirect(lambda at: Load(at.buffer, (ZERO,)) if at.buffer in tiles else at).body(loop.body)


def _branches(body: Body) -> int:
    """Count the conditions in the code that `body` is written out as."""
    total = 0
    for stmt in body:
        times = stmt.extent if isinstance(stmt, For) and stmt.kind == "unroll" else 1
        total += isinstance(stmt, If) + times * _branches(substatements(stmt))
    return total


def _accumulates(loop: For) -> bool:
    return any(Load(store.buffer, store.indices) in ops.subexpressions(store.value) for store in stores_in(loop.body))


def _steps(body: Body) -> int:
    """Count steps as `pragma_auto_unroll_max_step` does: one for each store, with a vector loop as one iteration."""
    total = 0
    for stmt in body:
        times = stmt.extent if isinstance(stmt, For) and stmt.kind != "vectorized" else 1
        total += 1 if isinstance(stmt, Store) else times * _steps(substatements(stmt))
    return total
