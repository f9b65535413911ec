"""Loop-carried dependences. Every test is conservative: it reports a dependence that it cannot rule out."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from sketchtune.analysis.access import Access, accesses
from sketchtune.analysis.image import image, injective_in, inverse
from sketchtune.analysis.ragged import has_own_rows
from sketchtune.analysis.region import least, span, touched
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import MEMORY, ZERO, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import For


def by_buffer(found: Iterable[Access]) -> dict[Buffer, list[Access]]:
    grouped: dict[Buffer, list[Access]] = {}
    for access in found:
        grouped.setdefault(access.buffer, []).append(access)
    return grouped


def written_in(loop: For) -> dict[Buffer, list[Access]]:
    """All the accesses in a loop to each buffer that it writes. Only these buffers can carry a dependence."""
    return {buffer: found for buffer, found in by_buffer(accesses((loop,))).items() if any(a.write for a in found)}


def shared_loops(found: Sequence[Access]) -> tuple[Var, ...]:
    """The loops that are around all of these accesses."""
    loops = found[0].loops
    for access in found[1:]:
        while access.loops[: len(loops)] != loops:
            loops = loops[:-1]
    return loops


def covers(write: Access, read: Access) -> bool:
    """Whether, in each iteration of the loops that they share, `write` touches every element that `read` does."""
    if not write.certain or write.only_at_zero:
        return False
    depth = len(shared_loops([write, read]))
    written = image(write.indices, write.facts, set(write.loops[depth:]))
    if written is None:
        return False
    # A shared loop that the write ignores, as a GPU block's threads do, only widens what is read.
    facts, inner = (*read.facts, *_within_buffer(read)), set(read.loops).difference(*(i.vars for i in write.indices))
    return all(
        needed.lo >= 0 or least(needed, facts) >= 0 or least(span(needed, inner, read.facts)[0], facts) >= 0
        for needed in written.conditions(read.indices)
    )


def feeds_later(write: Access, read: Access) -> bool:
    """Whether each element that `read` touches was written in an earlier iteration of their loops, as in a scan."""
    values = inverse(write.indices, write.loops, read.indices) if write.certain and not write.only_at_zero else None
    if values is None or read.loops[: len(write.loops)] != write.loops or MEMORY in used_vars(write) | used_vars(read):
        return False
    earlier = Rewrite(values)
    lags = [lag for var in write.loops if (lag := var.index - values[var]) != ZERO]
    needed = [*(end for var, value in values.items() for end in (value, var.hi - value)), *earlier.indices(write.facts)]
    facts = (*read.facts, *_within_buffer(read))
    is_earlier = bool(lags) and lags[0].lo > 0 and earlier.indices(write.indices) == read.indices
    return is_earlier and all(least(fact, facts) >= 0 for fact in needed)


def used_vars(access: Access) -> frozenset[Var]:
    return frozenset().union(*(index.vars for index in access.indices))


def _within_buffer(access: Access) -> list[Index]:
    return [end for i, extent in zip(access.indices, access.buffer.shape) for end in (i, extent - 1 - i)]


def reduction_loops(init: Access) -> set[Var] | None:
    """Return the reduction loops of an init's write, or None unless it runs exactly in their first iteration."""
    loops = {var for value in init.only_at_zero for var in value.vars if var.extent > 1 or var is MEMORY}
    first = Rewrite(dict.fromkeys(loops, ZERO))
    if (
        not init.certain
        or not loops <= set(init.loops)
        or any(loops & index.vars for index in init.indices)
        or any(value.lo or value.hi for value in first.indices(init.only_at_zero))
        or any(least(fact, init.facts) < 0 for fact in first.indices(init.facts))
    ):
        return None
    return loops


def private_loops(found: Sequence[Access]) -> tuple[Var, ...]:
    """The loops, outermost first, in which a buffer can be privatised: allocated anew in each iteration.

    `found` is all the buffer's accesses. In such an iteration each element is written before it is read.
    """
    loops = shared_loops(found)
    for position, read in enumerate(found):
        if loops and not read.write:
            depth = 0
            for write in found[:position]:
                if write.write and depth < len(loops):
                    depth = max(depth, _fed_within(write, read) or 0)
            loops = loops[:depth]
    return loops


def reads_are_covered(found: Sequence[Access]) -> bool:
    """Whether an earlier write is proved to cover each read. `found` is all the accesses to one buffer."""
    return all(
        read.write
        or any(write.write and _fed_within(write, read) is not None for write in found[:at])
        or any(write.write and feeds_later(write, read) for write in found[at:])
        for at, read in enumerate(found)
    )


@lru_cache(maxsize=256)  # Most primitives leave most accesses as they were.
def _fed_within(write: Access, read: Access) -> int | None:
    """The number of outer loops within whose every iteration an earlier write covers a read; None if it does not."""
    if not write.only_at_zero:
        return len(shared_loops([write, read])) if covers(write, read) else None
    reduced = reduction_loops(write)
    if reduced is None or not covers(write._replace(only_at_zero=()), read):
        return None
    shared = shared_loops([write, read])
    return next((depth for depth, var in enumerate(shared) if var in reduced), len(shared))


def conflicting(found: Sequence[Access], band: Sequence[Var]) -> list[Var]:
    """The loops of a band that may carry a dependence: two of their iterations may touch one element of a buffer.

    `found` holds the accesses inside the band, as seen from its outermost loop.
    """
    if not band:
        return []
    stores = [access for access in found if access.write]
    found = [access for access in found if not all(_disjoint(access, store) for store in stores)] or found
    shared, first = shared_loops(found), found[0]
    facts = tuple(fact for fact in first.facts if all(fact in access.facts for access in found))
    if all(_moves_alike(access, first, len(shared)) for access in found):
        indices, inner = first.indices, list(dict.fromkeys(var for access in found for var in access.loops))
    else:
        box = touched(found, set(shared))
        offsets = [Var("offset", size) for size in box.sizes]
        indices, inner = tuple(start + var.index for start, var in zip(box.starts, offsets)), [*shared, *offsets]
    apart = injective_in(indices, facts, inner)
    return [var for var in band if var.extent > 1 and var not in apart]


def _moves_alike(access: Access, other: Access, shared: int) -> bool:
    """Whether two accesses have equal indices once their own loops are renamed, as an init and its update do."""
    if access.indices == other.indices:
        return True
    own, theirs = ([v for v in a.loops[shared:] if any(v in i.vars for i in a.indices)] for a in (access, other))
    if [var.extent for var in own] != [var.extent for var in theirs]:
        return False
    return Rewrite({old: new.index for old, new in zip(own, theirs)}).indices(access.indices) == other.indices


def _disjoint(a: Access, b: Access) -> bool:
    """Whether two accesses never overlap in some dimension, however their loops run."""
    for left, right in zip(a.indices, b.indices):
        if left != right:
            (start, size), (other, other_size) = span(left, set(a.loops)), span(right, set(b.loops))
            if (gap := other - start).lo >= size or gap.hi <= -other_size:
                return True
    return False


def carried(loop: For) -> list[Buffer]:
    """The buffers through which `loop` may carry a dependence."""
    return [buffer for buffer, found in written_in(loop).items() if carries(loop, found)]


def carries(loop: For, found: Sequence[Access]) -> bool:
    """Whether a loop may carry a dependence through a buffer. `found` is all the accesses to that in the loop."""
    if not conflicting(found, [loop.var]):
        return False
    return not (all(MEMORY in used_vars(access) for access in found) and has_own_rows(loop, found[0].buffer))


def whole(buffer: Buffer) -> Access:
    """Make an access that reads every element of a buffer, in loops of its own."""
    loops = tuple(Var("element", extent) for extent in buffer.shape)
    return Access(buffer, tuple(var.index for var in loops), False, loops, (), True)
