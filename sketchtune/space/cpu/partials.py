"""The sites of a reduction that has its vectors along its terms, and the nests that `lanes` then gives it."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from sketchtune.analysis.access import Access, writes
from sketchtune.analysis.nest import Loop, Nest, operations_in, straight_loops
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import ZERO, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Definition
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV
from sketchtune.space import patterns, tiling
from sketchtune.space.cpu import lanes, nests
from sketchtune.space.cpu.loops import MAX_SERIAL_INSTANCES, MIN_PARALLEL_INSTANCES, TILE_ROWS, keep_serial
from sketchtune.space.cpu.nests import Stage
from sketchtune.space.planning import Choose
from sketchtune.target import Target

VECTORS = (1, 2, 4, 8)  # eight hide the latency of two pipelined units; fewer are quicker to add up at the end
ROWS, USUAL_ROWS = (1, 2, 3, 4, 6, 8), 4  # at once; more share more loads, but give the prefetcher more streams
ACCUMULATORS = 0.75  # the share of the registers that partial results may take; operands need the rest
MIN_TERMS_PER_THREAD = 4096  # about a microsecond of work, the cost of waking a thread


class Partials(NamedTuple):
    lanes: int  # the partial results of each row
    rows: int  # that are summed at once, and share the loads of an operand
    prefetch: int
    threads: str = "rows"  # what they share out: "rows" or "terms"; or "one"

    @property
    def family(self) -> Hashable:
        return self.lanes, self.rows


def usual_count(definition: Definition, target: Target, rows: int = 1) -> int:
    """How many partial results to keep: as many vectors as each then gets terms, which balances the two steps."""
    width, terms = patterns.lanes(definition, target), _fewest_terms(definition)
    fitting = [vectors for vectors in VECTORS if vectors * rows * len(writes(definition)) <= VECTORS[-1]]
    return width * max((vectors for vectors in fitting if vectors * vectors * width <= terms), default=1)


def _fewest_terms(definition: Definition) -> int:
    return prod(patterns.shortest(axis.var) for axis in definition.axes if axis.reduce)


class PartialSums:
    def __init__(self, definition: Definition, parameters: Collection[Buffer], target: Target) -> None:
        self._definition, self._target, self.row = definition, target, lanes.sharing_axis(definition)
        whole = Stage.of(definition, parameters, target)
        self._width, self._terms = whole.width, patterns.size(definition, True)
        registers, results = target.vector_registers, len(writes(definition))
        # Beyond its multiply-adds, each operation of a term may hold a register for a value or a constant.
        temporaries = min(len(operations_in(definition.body)) - 2 * results, registers // 2)
        self._room = max(min(int(ACCUMULATORS * registers), registers - temporaries) // results, 1)
        reducing = [axis.var for axis in definition.axes if axis.reduce]
        self._reducing = [whole.axes.index(var) for var in reducing]
        self._streams = any(
            a.buffer in parameters and a.buffer.nbytes > target.l2_bytes for a in whole.work.operands[1:]
        )
        self._row = whole.axes.index(self.row) if self.row else -1

        # Axes that step through memory as one are fused into the last, and a further axis counts the lanes.
        (output, *operands), axes, lane = whole.work.operands, list(whole.axes), Var("lane", self._terms)
        values = {reducing[-1]: reducing[-1].index + lane.index}
        if reducing[1:] and lanes.is_dense(definition):
            for number in self._reducing:
                axes[number] = Var("", self._terms if number == self._reducing[-1] else 1)
            values = dict.fromkeys(reducing, ZERO) | {reducing[-1]: axes[self._reducing[-1]].index + lane.index}
            operands = list(map(_flattened, operands))
        operands = [access._replace(indices=Rewrite(values).indices(access.indices)) for access in operands]
        indices = (self.row.index, lane.index) if self.row else (lane.index,)
        buffer = replace(output.buffer, shape=tuple(index.hi + 1 for index in indices))
        partial = output._replace(buffer=buffer, indices=indices)
        operations = [
            (name, frozenset().union(*(values.get(var, var.index).vars for var in used if var in whole.axes)))
            for name, used in operations_in(definition.body)
        ]
        self._parts = Stage([partial, *operands], [*axes, lane], operations, parameters, target)
        self._parts.work.results = whole.work.results
        self._total = Stage(
            [output, partial._replace(write=False)],
            [*axes, lane],
            [("add", frozenset([*axes, lane]))],
            parameters,
            target,
        )

    def choose(self, choose: Choose, most_rows: int) -> Partials:
        """For a stage among others, which have decided about threads."""
        rows = choose("together", [n for n in ROWS if n <= min(most_rows, self._room)], USUAL_ROWS)
        terms = max(_fewest_terms(self._definition), self._width)
        counts = [self._width * n for n in VECTORS if n * rows <= self._room and n * n * self._width <= 4 * terms]
        count = choose("partials", counts, usual_count(self._definition, self._target, rows))
        return Partials(count, rows, choose("prefetch", nests.PREFETCH_DISTANCES, 0) if self._streams else 0)

    def choose_alone(self, choose: Choose) -> Partials:
        outputs, cores = patterns.size(self._definition, False), self._target.cores
        points, options = outputs * self._terms, []
        if cores > 1 and outputs < 2 * cores and self._terms >= MIN_TERMS_PER_THREAD * cores:
            options.append("terms")
        if cores > 1 and outputs > 1 and points >= MIN_PARALLEL_INSTANCES:
            options.append("rows")
        threads = choose("threads", options if options and points > MAX_SERIAL_INSTANCES else [*options, "one"], None)
        return self.choose(choose, self.row.extent if self.row and threads != "terms" else 1)._replace(threads=threads)

    def nests(
        self,
        plan: Partials,
        sides: Mapping[Var, int] | None = None,
        around: Sequence[Loop] = (),
        shared: int = 0,
        depths: Mapping[Buffer, int] | None = None,
        unroll: int = TILE_ROWS,
    ) -> list[Nest]:
        """Inside the loops `around`, it covers so much of some axes."""
        box = [min(sides.get(var, var.extent) if sides else var.extent, var.extent) for var in self._parts.axes[:-1]]
        if plan.threads == "terms":
            longest = max(self._reducing, key=box.__getitem__)
            box[longest] = -(-box[longest] // self._target.cores)
            around, shared = [Loop(longest, box[longest], self._target.cores)], 1
        count = min(plan.lanes, prod(box[axis] for axis in self._reducing))
        steps = {self._reducing[-1]: count, self._row: plan.rows}
        own = [Loop(axis, step := steps.get(axis, 1), -(-side // step)) for axis, side in enumerate(box)]
        rows = [loop for loop in own if loop.extent > 1 and loop.axis not in self._reducing]
        terms = [loop for loop in own if loop.extent > 1 and loop.axis in self._reducing]
        if sides is None and plan.threads == "rows":
            shared = nests.shared_loops(rows, self._target)
        outer, tile = [*around, *rows], [*[Loop(self._row, 1, plan.rows)] * (plan.rows > 1), Loop(len(box), 1, count)]
        depths = {**(depths or {}), self._parts.buffers[0]: len(outer)}
        straight = straight_loops([loop.extent for loop in terms[::-1]], count, self._width, unroll // plan.rows)
        total = self._total.nest([*outer, *tile], 0, shared, depths)._replace(is_pairwise=True, forks=False)
        parts = self._parts.nest([*outer, *terms, *tile], len(tile) + straight, shared, depths)
        return [parts._replace(prefetch=plan.prefetch), total]

    def apply(self, sch: Schedule, block: BlockRV, plan: Partials) -> None:
        """Post-processing does the rest, once the stage has its place."""
        if plan.threads == "terms":
            reducing = patterns.with_role(sch, sch.get_loops(block), "reduce")
            longest = max(reducing, key=lambda loop: loop.value.extent)
            outermost = tiling.fuse_reduction(sch, block) if lanes.is_dense(self._definition) else longest
            block = sch.rfactor(sch.split(outermost, [self._target.cores, None])[0], -1)
        sch.annotate(block, lanes.LANES, [plan.lanes, plan.rows, plan.prefetch])
        if plan.threads == "one":
            keep_serial(sch, block)


def _flattened(access: Access) -> Access:
    buffer = replace(access.buffer, shape=(prod(access.buffer.shape),))
    return access._replace(buffer=buffer, indices=(patterns.offset(access),))
