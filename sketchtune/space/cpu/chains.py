"""Chains of stages that work row by row, such as a softmax, a norm, attention or an MLP, fused for each tile of rows.

    for tile in parallel(...):
        scores of the tile's rows, in register tiles
        for row in tile: maximum, exponentials, sum
        their product with the values, in register tiles

No intermediate is then larger than one tile's, and each is still in a cache when it is read.
"""

from math import prod

from sketchtune.analysis import stage
from sketchtune.analysis.access import own_accesses, reads, writes
from sketchtune.analysis.dataflow import dataflow
from sketchtune.ir import ops
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Block, Definition
from sketchtune.schedule.primitives.cursor import Cursor, child_blocks, refind
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import inline, masked, patterns
from sketchtune.space.branching import branch, pass_over
from sketchtune.space.cpu import lanes
from sketchtune.space.cpu.chain_plans import KIND, Link, shares_operand
from sketchtune.space.planning import claim
from sketchtune.target import Target

FEW_USES = 8  # too few to pay for transposing an operand into panels
MIN_ROWS_PER_CORE = 4  # with fewer, threads may do better to share each row


def fuse_rows(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Fuse the chain that ends in this block. Its stages are also offered apart, unless that cannot be better."""
    links, results = _chain(sch.cursor(block), target), list[Schedule]()
    if not links:
        return pass_over(sch, "it ends no chain of stages that share their rows and a reduction")
    is_masked = any(masked.is_masked(link.definition) for link in links)
    with branch(sch, results) as fused:
        _claim(fused, links, is_masked)
    has_rows = prod(var.extent for var in links[0].rows) >= MIN_ROWS_PER_CORE * target.cores
    # A product on its own has more ways to be tiled, but then its whole input goes through memory.
    is_large = shares_operand(links) and any(_bytes(link.definition) > target.l3_bytes for link in links[1:])
    is_sure = is_masked or is_large or not any(link.column for link in links)
    return results if results and has_rows and is_sure else [*results, sch]


def _chain(at: Cursor, target: Target) -> list[Link]:
    """The stages, from the last, that share as many leading axes as leaves a reduction to be used by a whole row."""
    if not _is_movable(at):
        return []
    spatial = [axis.var for axis in at.definition.axes if not axis.reduce and axis.var.extent > 1]
    for count in range(len(spatial), 0, -1):
        links = _sharing(at, tuple(spatial[:count]), target)
        outputs = [patterns.size(link.definition, False) for link in links if stage.is_reduction(link.definition)]
        # One reduction that only has an epilogue is no chain.
        if len(outputs) > 1 or (outputs and outputs[0] < patterns.size(at.definition, False)):
            # Tiles are cut along an axis that shares an operand: the queries', even where the heads' comes after it.
            cut = next((n for n in reversed(range(count)) if shares_operand(links, n)), count - 1)
            return [link._replace(rows=(*link.rows[:cut], *link.rows[cut + 1 :], link.rows[cut])) for link in links]
    return []


def _sharing(last: Cursor, rows: tuple[Var, ...], target: Target) -> list[Link]:
    """The stages of which each point of the `rows` axes needs a part of its own, and that nothing else reads."""
    if (link := _link(last.definition, rows, target)) is None:
        return []
    flow = dataflow(last.scope.definition)
    links: dict[Block | None, Link] = {last.block: link}
    for block in reversed(child_blocks(flow.scope.body)):
        outputs = writes(block.definition)
        consumers = {read.block for buffer in outputs for read in flow.reads(buffer)}
        if consumers and consumers <= links.keys() and outputs[0] in flow.scope.allocs:
            found = {axes for consumer in consumers for axes in _matching_axes(block.definition, links[consumer])}
            can_join = (
                len(found) == 1 and len(own := found.pop()) == len(rows) and _is_movable(refind(last.root, block))
            )
            if can_join and (link := _link(block.definition, own, target)):
                links[block] = link
    return list(links.values())


def _matching_axes(producer: Definition, consumer: Link) -> set[tuple[Var, ...]]:
    """For each of a consumer's reads, the producer's axes that its row axes index; without those that index none."""
    element, found = stage.element(producer) or (), set()
    for read in own_accesses(consumer.definition):
        if read.buffer in writes(producer):
            axes = {index.atom: own.atom for index, own in zip(read.indices, element)}
            found.add(tuple(axis for row in consumer.rows if isinstance(axis := axes.get(row), Var)))
    return found


def _link(definition: Definition, rows: tuple[Var, ...], target: Target) -> Link | None:
    """None for a reduction that would run slowly within a tile of rows."""
    if not stage.is_reduction(definition):
        return Link(definition, rows)
    columns = [a.var for a in definition.axes if not a.reduce and a.var.extent > 1 and a.var not in rows]
    # An operand that is used only a few times gains nothing from register tiles, if it lies along the reduction.
    last = [axis.var for axis in definition.axes if axis.reduce][-1]
    once = [access for access in patterns.inputs(definition) if patterns.reuse(definition, access) <= FEW_USES]
    is_streamed = any(patterns.offset(access).coefficient(last) == 1 for access in once)
    if is_streamed and lanes.runs_along_memory(definition, target):
        return Link(definition, rows)
    return Link(definition, rows, columns[0]) if len(columns) == 1 and stage.commutes(definition) else None


def _is_movable(at: Cursor) -> bool:
    is_stage = patterns.is_untouched(at) and stage.is_complete(at.definition)
    return is_stage and "schedule_rule" not in at.definition.attrs


def _claim(sch: Schedule, links: list[Link], is_masked: bool) -> None:
    """Inline what is cheap, and give the planner the stages that remain."""
    blocks = [sch.find(Block(link.definition)) for link in links]
    operands = {buffer for link in links if link.column for buffer in reads(link.definition)}
    for block, link in zip(blocks[1:], links[1:]):
        if _is_cheap(sch.cursor(block)) and operands.isdisjoint(writes(link.definition)):
            inline.try_inline(sch, block)
    claim(sch, KIND, {block: link.as_role(is_masked) for block, link in zip(blocks, links) if sch.has(block)})


def _is_cheap(at: Cursor) -> bool:
    """Whether a stage costs its few readers less to work out again than to store and load."""
    definition = at.definition
    is_slow = stage.is_reduction(definition) or patterns.operators(definition) & {"div", *ops.MATH}
    return not is_slow and len(reads(definition)) <= 2 and inline.uses(at) <= 3 * patterns.size(definition)


def _bytes(definition: Definition) -> int:
    return patterns.size(definition, False) * writes(definition)[0].itemsize
