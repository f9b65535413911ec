"""Bring vector loops into the form that the emitter needs: innermost, and short enough for straight-line code.

An innermost loop that writes consecutive elements independently is vectorised even if the schedule did not ask, which
changes no result. A long one becomes a serial loop over chunks, with a guard if they do not divide it.
"""

from dataclasses import replace
from itertools import groupby

from sketchtune.analysis.dependence import carried
from sketchtune.builder.cpu.size import code_size, lanes, trips
from sketchtune.builder.tree import map_loops, strip_mine, under_vector_loops, with_body
from sketchtune.ir import ops
from sketchtune.ir.edits import branch, guarded
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Block, Body, For, LoopKind, Stmt, Store, walk
from sketchtune.ir.trips import entry_conditions
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

# Vectors per iteration of a long loop: enough to hide the loop's own instructions behind a plain copy.
CHUNK_VECTORS = 4

# A loop that the schedule vectorised is written out up to this many vectors: 64 floats on the narrowest target.
MAX_VECTORS = 16

# In the units of size.py: the most that is written out for one vector loop (eight vectors with an `exp` each), and the
# size from which a chunk needs no more vectors.
MAX_SIZE = 256
CHUNK_SIZE = 32


def vectorize(func: PrimFunc, target: Target) -> PrimFunc:
    def visit(loop: For) -> Body:
        if loop.kind == "vectorized":
            return _in_chunks(loop, "serial", MAX_VECTORS, target)
        if is_dense(loop) and not carried(loop):
            kind: LoopKind = "parallel" if loop.kind == "parallel" else "serial"
            return _in_chunks(loop, kind, MAX_VECTORS if loop.kind == "unroll" else 2 * CHUNK_VECTORS, target)
        return (loop,)

    body = map_loops(func.root.body, lambda loop: _sink(loop) if loop.kind == "vectorized" else (loop,))
    in_lanes = under_vector_loops(body)
    return with_body(func, map_loops(body, lambda loop: (loop,) if loop.var in in_lanes else visit(loop)))


def is_dense(loop: For) -> bool:
    """Whether a loop is innermost, stores consecutive elements, and takes a constant step in every other index."""
    for stmt in walk(loop.body):
        if isinstance(stmt, For | Block) or (isinstance(stmt, Store) and stmt.indices[0].coefficient(loop.var) != 1):
            return False
    atoms = [atom for expr in all_expressions(loop.body) if isinstance(expr, Index) for atom, _ in expr.terms]
    return all(atom is loop.var or loop.var not in atom.vars for atom in atoms)


def _sink(loop: For) -> Body:
    """Move a vector loop inside the loops that it holds. Its iterations are independent, so any order will do."""
    conditions, body = guarded(loop.body)
    if any(MEMORY in ops.variables(condition) for condition in conditions):
        return (loop,)
    result: list[Stmt] = []
    for are_loops, stmts in groupby(body, key=lambda stmt: isinstance(stmt, For) and not _is_per_lane(stmt, loop.var)):
        if not are_loops:
            result.append(replace(loop, body=branch(conditions, tuple(stmts))))
            continue
        for inner in stmts:
            assert isinstance(inner, For)
            result.append(replace(inner, body=_sink(replace(loop, body=branch(conditions, inner.body)))))
    return tuple(result)


def _is_per_lane(inner: For, lane: Var) -> bool:
    """Whether each lane loads its own trip count for a loop. Only inside the vector loop can that one end early."""
    return any({lane, MEMORY} <= ops.variables(condition) for condition in entry_conditions(inner.body))


def _in_chunks(loop: For, kind: LoopKind, max_vectors: int, target: Target) -> Body:
    width = lanes(loop, target)
    whole = replace(loop, kind="vectorized")
    vectors, size = trips(whole, target), code_size((whole,), target)
    if vectors == 1 or (vectors <= max_vectors and size <= MAX_SIZE):
        return (whole,)
    lane = Var("lane", width * min(max(CHUNK_SIZE * vectors // size, 1), CHUNK_VECTORS))
    outer, body = strip_mine(loop.var, lane, loop.body)
    return (For(outer, (For(lane, body, "vectorized"),), kind),)
