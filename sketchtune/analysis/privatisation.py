"""Privatisation: the smallest part of a program in which a temporary can live, and so the loops that do not share it.

A scope is a block with no axes that only allocates. What it allocates carries no dependence in the loops around it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from sketchtune.analysis.access import accesses
from sketchtune.analysis.dependence import by_buffer, reads_are_covered
from sketchtune.analysis.stage import always_stores
from sketchtune.analysis.unwritten import Reads, reads_of
from sketchtune.ir import ops
from sketchtune.ir.edits import scope
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import ZERO
from sketchtune.ir.rewrite import Rewrite, free_vars
from sketchtune.ir.stmt import Block, Body, Definition, For, If, Stmt, memoised, step_count

MAX_ENUMERATED = 1 << 18  # steps that are followed one by one, in some 10 ms, where no proof is found


@memoised
def used_by(stmt: Stmt) -> frozenset[Buffer]:
    return frozenset(access.buffer for access in accesses((stmt,)))


@memoised
def written_by(stmt: Stmt) -> frozenset[Buffer]:
    return frozenset(access.buffer for access in accesses((stmt,)) if access.write)


def is_scope(stmt: Stmt) -> bool:
    if not isinstance(stmt, Block):
        return False
    own = stmt.definition
    return not (own.axes or own.init or own.views or own.attrs or own.declared or stmt.guard)


def is_fresh(body: Body, buffer: Buffer) -> bool:
    """Whether `body` reads only those elements of a buffer that it has written itself."""
    return _live_ranges(body, buffer) is not None


def privatised(body: Body, temporaries: Iterable[Buffer]) -> tuple[Body, tuple[Buffer, ...]]:
    """Move each temporary into a scope in the innermost loop or branch that it can. Return the body, and the others.

    One that is used for several unrelated values, as an accumulator may be, becomes a buffer for each.
    """
    stmts, kept, inner = list(body), list[Buffer](), dict[int, list[Buffer]]()
    for buffer in temporaries:
        ranges = _live_ranges(stmts, buffer)
        kept += [buffer] if ranges is None else []
        for number, positions in enumerate(ranges or ()):
            own = replace(buffer) if number else buffer
            for position in positions if number else ():
                stmts[position] = Rewrite(buffers={buffer: own}).stmt(stmts[position])
            if len(positions) == 1 and _is_fresh_inside(stmts[positions[0]], own):
                inner.setdefault(positions[0], []).append(own)
            else:
                kept.append(own)
    for position, buffers in inner.items():
        stmts[position] = _with_scopes(stmts[position], buffers)
    return tuple(stmts), tuple(kept)


def in_scopes(body: Body, temporaries: Iterable[Buffer]) -> Body:
    """Privatise the temporaries, and put a scope around the body for those that go no further in."""
    body, kept = privatised(body, temporaries)
    return scope(kept, body)


def _with_scopes(stmt: Stmt, buffers: Sequence[Buffer]) -> Stmt:
    if isinstance(stmt, For):
        return replace(stmt, body=in_scopes(stmt.body, buffers))
    assert isinstance(stmt, If)
    twins = {buffer: replace(buffer) for buffer in buffers}
    orelse = in_scopes(Rewrite(buffers=twins).body(stmt.orelse), twins.values())
    return If(stmt.condition, in_scopes(stmt.body, buffers), orelse)


def _live_ranges(body: Sequence[Stmt], buffer: Buffer) -> list[list[int]] | None:
    """Group the positions of a buffer's users so that no value passes between groups. None if one enters the body."""
    ranges, current = list[list[int]](), list[int]()
    for position in reversed([position for position, stmt in enumerate(body) if buffer in used_by(stmt)]):
        current = [position, *current]
        if buffer in written_by(body[position]) and _feeds_itself(tuple(body[each] for each in current), buffer):
            ranges, current = [current, *ranges], []
    return None if current else ranges


def _feeds_itself(users: Body, buffer: Buffer) -> bool:
    found = by_buffer(accesses(users))[buffer]
    if reads_are_covered(found):
        return True
    is_first_enough = len(users) == 1 or (not buffer.shape and always_stores(users[:1], buffer))
    if is_first_enough and _is_fresh_inside(users[0], buffer):
        return True
    # A scan reads what an earlier iteration wrote, which takes an enumeration to show.
    is_static = all(a.certain and all(i.vars <= set(a.loops) for i in a.indices + a.facts) for a in found)
    if not buffer.shape or not is_static or step_count(users) > MAX_ENUMERATED:
        return False
    alone = Rewrite(dict.fromkeys(free_vars(Definition("root", (), users)), ZERO)).body(users)
    return reads_of(found, Definition("root", (), alone)) is Reads.WRITTEN


def _is_fresh_inside(stmt: Stmt, buffer: Buffer) -> bool:
    """Whether each iteration of a loop, or each branch of a condition, starts the buffer afresh."""
    if isinstance(stmt, If):
        branches = stmt.body, stmt.orelse
        return buffer not in ops.loaded(stmt.condition) and all(is_fresh(branch, buffer) for branch in branches)
    return isinstance(stmt, For) and is_fresh(stmt.body, buffer)
