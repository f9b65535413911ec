"""Primitives that let two nests, or two reductions, share one pass over their data."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, product

from sketchtune.analysis import stage
from sketchtune.analysis.access import accesses
from sketchtune.analysis.dependence import conflicting
from sketchtune.ir.index import Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import size_of
from sketchtune.ir.stmt import Block, Body, For, If, Stmt, Store, nest, substatements
from sketchtune.schedule.primitives.axes import plain_guard
from sketchtune.schedule.primitives.cursor import Cursor, Refusal, refind
from sketchtune.schedule.primitives.loops import plain_and_bounded
from sketchtune.schedule.primitives.packing import in_new_loops


def merge(cursors: Sequence[Cursor]) -> tuple[Block, Var]:
    """for i in range(8): f(i)       ->      for i_m in range(8):
    for j in range(8): g(j)                   f(i_m); g(i_m)

    The loops around them, up to the statement that they share, are merged too. The result takes the place of the last
    one given, or else of any other to which all can come.
    """  # fmt: skip
    depth = next((n for n, steps in enumerate(zip(*(each.path for each in cursors))) if len({*steps}) > 1), 0)
    chains = [_chain(each, depth, cursors[0]) for each in cursors]
    tops, around = [chain[0] for chain in chains], substatements(cursors[0].path[depth - 1])
    if len({*tops}) < len(tops) or not any({*tops} <= {*body} for body in _bodies(cursors[0].path[depth - 1])):
        raise cursors[0].refusal("and the others are not each in a nest of their own, in one body; merge such loops")
    band = [Var(f"{loop.var.name}_m", loop.extent) for loop in chains[0]]
    bodies = [Rewrite({old.var: new.index for old, new in zip(c, band)}).body(c[-1].body) for c in chains]
    for (top, body), (later, other) in combinations(zip(tops, bodies), 2):
        for a, b in product(accesses(nest(band, body)), accesses(nest(band, other))):
            if a.buffer is b.buffer and (a.write or b.write):
                if around.index(later) < around.index(top):
                    raise Refusal(later, f"uses {a.buffer.name} before the loop that is given ahead of it; swap them")
                if conflicting([a, b], band):
                    raise Refusal(later, f"may meet another iteration in {a.buffer.name}; use compute_at instead")
    for staying in reversed(tops):
        if all(
            _are_independent(top, tuple(s for s in _between(around, top, staying) if s not in tops)) for top in tops
        ):
            root = cursors[0].root
            for top in tops:
                root = refind(root, top).replace(*(nest(band, sum(bodies, ())) if top is staying else ()))
            return root, band[-1]
    raise cursors[0].refusal("and the others cannot pass the statements between them; merge those too")


def _chain(at: Cursor, depth: int, first: Cursor) -> list[For]:
    """The loops from a depth down to this one. Refuse them unless they are a perfect nest, like that of the first."""
    steps, model = at.path[depth:], first.path[depth:]
    chain = [plain_and_bounded(stmt) for stmt in steps if isinstance(stmt, For)]
    if not depth or len(chain) < len(steps) or any(len(loop.body) > 1 for loop in chain[:-1]):
        raise at.refusal("is not in a perfect nest of its own beside the others; merge loops of sibling nests")
    if [size_of(loop.extent) for loop in chain] != [size_of(s.extent) for s in model if isinstance(s, For)]:
        raise at.refusal(f"or a loop around it differs in extent or depth from loop {first.loop.var.name}; split first")
    return chain


def _bodies(stmt: Stmt) -> tuple[Body, ...]:
    if isinstance(stmt, Block):
        return stmt.definition.init, stmt.definition.body
    return (stmt.body, stmt.orelse) if isinstance(stmt, If) else (substatements(stmt),)


def _between(body: Body, one: Stmt, other: Stmt) -> Body:
    low, high = sorted(map(body.index, (one, other)))
    return body[low + 1 : high]


def merge_reductions(at: Cursor, other: Cursor) -> Block:
    """for i, k in grid(8, 64): S[i] += X[i, k]                for i, k in grid(8, 64):
    for i, k in grid(8, 64): Q[i] += X[i, k] * X[i, k]   ->       S[i] += X[i, k]
                                                                  Q[i] += X[i, k] * X[i, k]

    The first block takes in the other. It stays where it is if the other can come there, and else goes to the other.
    """  # fmt: skip
    for each in (at, other):
        own = each.definition
        is_plain = not plain_guard(each) and not own.allocs and all(isinstance(s, Store) for s in own.init + own.body)
        if not (is_plain and stage.commutes(own)):
            raise each.refusal("is not a reduction of updates `x = x op term` without conditions, so it stays apart")
    first, second = at.definition, other.definition
    if at.scope.block is not other.scope.block or first is second:
        raise other.refusal(f'is not another block in the scope of "{first.name}"; choose one that is')
    shapes = [[(axis.var.extent, axis.reduce) for axis in each.axes] for each in (first, second)]
    rename = Rewrite({old.var: new.var.index for old, new in zip(second.axes, first.axes)})
    if shapes[0] != shapes[1] or rename.indices(stage.element(second) or ()) != stage.element(first):
        raise other.refusal(f'does not have the axes of "{first.name}", or writes at other indices, so it stays apart')
    init, body = first.init + rename.body(second.init), first.body + rename.body(second.body)
    merged, _ = in_new_loops(replace(first, init=init, body=body))
    between = _between(at.scope.definition.body, at.nest.path[-1], other.nest.path[-1])
    for staying, moved in ((at, other), (other, at)):
        if _are_independent(moved.nest.path[-1], (*between, staying.nest.path[-1])):
            return refind(moved.remove(), staying).nest.replace(merged)
    raise other.refusal(f'and "{first.name}" cannot run together, since one needs the other or a block between them')


def _are_independent(stmt: Stmt, others: Body) -> bool:
    """Whether neither side writes a buffer that the other uses."""
    own, theirs = accesses((stmt,)), accesses(others)
    return not any(a.buffer is b.buffer and (a.write or b.write) for a in own for b in theirs)
