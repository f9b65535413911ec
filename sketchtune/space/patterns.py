"""What rules ask about a block. They look at how it accesses memory, never at its name or its sizes as such."""

from collections.abc import Mapping, Sequence
from math import prod

from sketchtune.analysis import masks, stage
from sketchtune.analysis.access import Access, own_accesses, writes
from sketchtune.analysis.dependence import by_buffer, used_vars
from sketchtune.analysis.flops import operations
from sketchtune.ir import ops
from sketchtune.ir.index import SPAN, Digit, Index, Padded, Var, ravel, real_extent
from sketchtune.ir.stmt import Block, Definition, Stmt, Store, definitions, memoised, walk
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.primitives.cursor import Cursor
from sketchtune.schedule.primitives.finding import loop_role
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.target import Target

TILED = "meta_schedule.tiling_structure"
PLANNED = "sketchtune.planned"  # on a block that a planner schedules: see `planning`
MIN_REUSE = 16  # a copy costs about what this many uses of each element gain


def is_root(at: Cursor) -> bool:
    return len(at.path) == 1


def is_kernel(at: Cursor) -> bool:
    """Whether a block has a nest at the top of the program to itself."""
    return not is_root(at) and len(at.nest.path) == 2


def is_claimed(nest: Stmt) -> bool:
    """Whether a nest is left to a planner."""
    return any(PLANNED in definition.attrs for definition in definitions((nest,)))


def has_reduction(func: PrimFunc) -> bool:
    return _has_reduction(func.root)


@memoised
def _has_reduction(root: Definition) -> bool:
    return any(isinstance(stmt, Block) and stage.is_reduction(stmt.definition) for stmt in walk(root.body))


def inputs(definition: Definition) -> list[Access]:
    """A block's loads, but for those of its own outputs and of the lengths in its guard."""
    others = *writes(definition), *ops.loaded(*masks.guard_lengths(definition))
    return [access for access in own_accesses(definition) if access.buffer not in others]


def operators(definition: Definition) -> set[str]:
    return {name for stmt in walk(definition.body) if isinstance(stmt, Store) for name in operations(stmt.value)}


def size(definition: Definition, reduce: bool | None = None) -> int:
    """The number of points of a block's spatial axes, of its reduction axes, or of all."""
    return prod(axis.var.extent for axis in definition.axes if reduce in (None, axis.reduce))


def offset(access: Access) -> Index:
    return ravel(access.indices, access.buffer.shape)


def is_untouched(at: Cursor, guarded: bool = False) -> bool:
    """Whether a block is alone in its nest, under plain loops bound one to one to its axes, and no planner's.

    It may have a guard only if the caller takes a `guarded` one.
    """
    if is_root(at) or (at.block.guard and not guarded) or len(at.nest.path) != len(at.scope.path) + 1:
        return False
    if PLANNED in at.definition.attrs:
        return False
    plain = all(loop.kind == "serial" and not loop.attrs and loop.extent for loop in at.loops)
    return plain and [binding.atom for binding in at.block.bindings] == [loop.var for loop in at.loops]


def is_plain_reduction(at: Cursor, guarded: bool = False) -> bool:
    definition = at.definition
    return is_untouched(at, guarded) and stage.is_reduction(definition) and stage.element(definition) is not None


def has_data_reuse(at: Cursor) -> bool:
    """A reduction with one output, where some input lacks a spatial axis and none is read at two places."""
    if not is_plain_reduction(at) or len(writes(at.definition)) != 1 or not _read_at_one_place(at.definition):
        return False
    return any(reuse(at.definition, access) > 1 for access in inputs(at.definition))


def lanes(definition: Definition, target: Target) -> int:
    """How many of its results a vector holds."""
    return target.vector_bytes // writes(definition)[0].itemsize


def reuse(definition: Definition, access: Access) -> int:
    """How many spatial points of a block share each load."""
    used = used_vars(access)
    return prod(axis.var.extent for axis in definition.axes if not axis.reduce and axis.var not in used)


def box(access: Access, tile: Mapping[Var, int]) -> list[int]:
    """The sides of what an access touches as each variable runs over a tile, if tiles start at round numbers."""
    return [min(_reach(index, tile) + 1, extent) for index, extent in zip(access.indices, access.buffer.shape)]


def _reach(index: Index, tile: Mapping[Var, int]) -> int:
    total = 0
    for atom, coefficient in index.terms:
        if isinstance(atom, Var):
            total += abs(coefficient) * (tile.get(atom, 1) - 1)
        elif isinstance(atom, Digit):
            total += abs(coefficient) * min(_reach(atom.source, tile) // atom.divisor, atom.hi - atom.lo)
        else:
            total += abs(coefficient) * (min(prod(tile.get(var, 1) for var in atom.vars), atom.hi - atom.lo + 1) - 1)
    return total


def is_worth_splitting(at: Cursor, enough_parallelism: int) -> bool:
    """Whether a reduction might gain from running its terms in parallel."""
    if not is_plain_reduction(at) or not at.definition.init or len(writes(at.definition)) != 1:
        return False
    spatial, terms = size(at.definition, False), size(at.definition, True)
    return terms > 1 and (not has_data_reuse(at) or (spatial < terms and spatial <= enough_parallelism))


def reads_in_order(definition: Definition) -> bool:
    """Whether each input is indexed by axes of the one output, shifted at most, each once and in the same order."""
    written = stage.element(definition)
    if written is None or len(writes(definition)) != 1:
        return False
    order = [index.atom for index in written if index.terms]
    for found in by_buffer(inputs(definition)).values():
        unshifted, *others = {tuple(index - index.const for index in access.indices) for access in found}
        axes = [index.atom for index in unshifted if index.terms]
        if (
            others
            or not all(isinstance(axis, Var) for axis in axes + order)
            or axes != [axis for axis in order if axis in axes]
        ):
            return False
    return True


def _read_at_one_place(definition: Definition) -> bool:
    return all(len({access.indices for access in found}) == 1 for found in by_buffer(inputs(definition)).values())


def own_loops(sch: Schedule, block: BlockRV) -> list[LoopRV]:
    """The loops that hold nothing but this block, outermost first."""
    at = sch.cursor(block)
    count = len(at.path) - len(at.nest.path)
    return sch.get_loops(block)[-count:] if count else []


def with_role(sch: Schedule, loops: Sequence[LoopRV], role: str) -> list[LoopRV]:
    return [loop for loop in loops if loop_role(sch.get(loop)) == role]


def are_contiguous(found: Sequence[Access], outer: Var, inner: Var) -> bool:
    """Whether every access steps through two loops as it would through one."""
    for position in (*map(offset, found), *(fact for access in found for fact in access.facts)):
        hidden = any(not isinstance(atom, Var) and atom.vars & {outer, inner} for atom, _ in position.terms)
        if hidden or position.coefficient(outer) != position.coefficient(inner) * inner.extent:
            return False
    return True


def shortest(var: Var) -> int:
    """The least extent of an axis that a schedule should suit. For smaller sizes than this there are variants."""
    return max(real_extent(var).lo, var.extent // SPAN, 1) if isinstance(var, Padded) else var.extent


def is_tested(definition: Definition, var: Var) -> bool:
    """Whether a condition around one of a block's loads depends on this axis."""
    facts = [fact for access in inputs(definition) for fact in access.facts]
    return any(var in index.vars for index in (*facts, *masks.guard_lengths(definition)))
