"""Tiling a reduction around a tile of accumulators in vector registers: the rule, and its planner.

The first site is the axis of the vectors. `tilings` has the others for a spatial axis, and `partials` for the last axis
of the reduction. The planner describes a plan to the cost model, and applies it.
"""

from dataclasses import replace
from functools import cache

from sketchtune.analysis import quantised, stage
from sketchtune.analysis.access import own_accesses, writes
from sketchtune.analysis.constants import constant_buffers
from sketchtune.analysis.dependence import used_vars
from sketchtune.analysis.nest import Loop, Nest, operations_in
from sketchtune.ir import ops
from sketchtune.ir.annotations import PREFETCH_DISTANCE, UNROLL_PRAGMA
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import MEMORY, Var
from sketchtune.ir.stmt import Definition, If
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.schedule.variants import shares_weights
from sketchtune.space import patterns
from sketchtune.space.branching import attempt, pass_over
from sketchtune.space.cpu import lanes, loops, microkernels, neighbours, padding, panels, tilings, widening
from sketchtune.space.cpu.nests import Follower, Stage
from sketchtune.space.cpu.partials import Partials, PartialSums
from sketchtune.space.cpu.tilings import Reduction, Tiling, Tilings
from sketchtune.space.planning import Choose, Member, claim
from sketchtune.target import Target

KIND = "sum"
MAX_LIGHT = 4  # operations in a term; with more, arithmetic hides the loads in any tile


def register_tiles(sch: Schedule, block: BlockRV, target: Target) -> list[Schedule]:
    """Claim a reduction with its epilogue and its producers: once with its padding as a stage, and once without."""
    at = sch.cursor(block)
    if not patterns.is_plain_reduction(at, guarded=True):
        return pass_over(sch, "it is not a reduction, shares its loop nest, or is already scheduled")
    constants = constant_buffers(sch.func)
    if not _vector_axes(at.definition, constants, target):
        return pass_over(sch, "it has one output, and its terms do not lie along memory or must keep their order")
    results = [sch]
    if inlined := padding.inlined(sch, block):
        definition = inlined.get(block).definition
        results += [inlined] * any(
            not patterns.is_tested(definition, v) for v in _vector_axes(definition, constants, target)
        )
    for result in results:
        claim(result, KIND, {block: "reduction"} | neighbours.roles(result, block))
    return results


def _vector_axes(definition: Definition, constants: set[Buffer], target: Target) -> list[Var]:
    """Spatial axes, and the last of the reduction, where those are sensible; the usual one first."""
    axes = tilings.vector_axes(definition, constants, target)
    # A condition that differs from lane to lane can only be a mask.
    untested = [var for var in axes if not patterns.is_tested(definition, var)]
    axes = untested if untested and not tilings.is_gathered(definition, untested[0], constants) else axes
    # Vectors of terms load each operand for each term, which a product cannot afford if all are used many times.
    reuses = [patterns.reuse(definition, access) for access in patterns.inputs(definition)]
    is_light = sum(name != "cast" for name, _ in operations_in(definition.body)) <= MAX_LIGHT
    if not lanes.runs_along_memory(definition, target) or (axes and is_light and min(reuses) >= patterns.MIN_REUSE):
        return axes
    last = [axis.var for axis in definition.axes if axis.reduce][-1]
    axes = [var for var in axes if not tilings.is_gathered(definition, var, constants)]
    return [*axes, last] if axes and 2 * axes[0].extent >= patterns.lanes(definition, target) else [last, *axes]


def _weight_axes(definition: Definition, axes: list[Var], constants: set[Buffer]) -> list[Var]:
    """Those of the axes along which weights can be packed."""
    weights = [used_vars(access) for access in patterns.inputs(definition) if access.buffer in constants]
    spatial = microkernels.long_axes(definition, False)
    return [var for var in axes if var in spatial and any(var in used for used in weights)]


class TilePlanner:
    is_portable = True

    def __init__(self, members: list[Member], sch: Schedule, target: Target) -> None:
        (self._block,) = (block for block, role in members if role == "reduction")
        self._producers = {writes(block.definition)[0]: block for block, role in members if role == "producer"}
        self._epilogue = next((block for block, role in members if role == "epilogue"), None)
        definition = self._block.definition
        constants, parameters = constant_buffers(sch.func), sch.func.buffers
        axes, names = _vector_axes(definition, constants, target), microkernels.axis_names(definition)
        # All variants of a program with ranges read one copy of the weights, so no size may change their panels.
        # Weights that are unpacked need all the usual width, to hide the latency that the estimate does not see.
        has_one_width = shares_weights(sch.func) or quantised.field_axes(definition)
        pinned = _weight_axes(definition, axes, constants)[:1] if has_one_width else []
        self._reduction = reduction = Reduction(definition, self._producers.keys(), constants, target, bool(pinned))
        self._vectors = {names[var]: var for var in pinned or axes}
        self._tilings = cache(lambda name: Tilings(reduction, self._vectors[name]))
        self._partials = cache(lambda: PartialSums(definition, parameters, target))
        self._is_ahead = writes(definition)[0] in constants

        wide = widening.wide_types(definition)
        self._stage = main = Stage.of(definition, parameters, target, wide=wide)
        operands = {access.buffer: access for access in main.work.operands}
        self._copies = cache(lambda buffer: Follower(Stage.copying(buffer, parameters, target), main, operands[buffer]))
        self._followers: dict[Buffer, Follower] = {}
        for buffer, block in [
            *self._producers.items(),
            *([(main.buffers[0], self._epilogue)] if self._epilogue else []),
        ]:
            element = next(access for access in own_accesses(block.definition) if access.buffer is buffer).indices
            axes = [index.atom if isinstance(index.atom, Var) else Var("", 1) for index in element]
            self._followers[buffer] = Follower(
                Stage.of(block.definition, parameters, target, axes), main, operands[buffer]
            )
        self._is_temporary = main.buffers[0] not in parameters
        self._skipping, self._tested = main, frozenset[Var]()
        if (found := stage.zero_factor(definition)) and MEMORY not in (tested := ops.variables(found[0])):
            skipping = replace(definition, body=(If(found[0], (found[1],)),))
            self._skipping, self._tested = Stage.of(skipping, parameters, target, wide=wide), tested

    def plan(self, choose: Choose) -> Tiling | Partials:
        name = choose("vector", list(self._vectors), None)
        return self._partials().choose_alone(choose) if name.startswith("r") else self._tilings(name).choose(choose)

    def nests(self, plan: Tiling | Partials) -> list[Nest]:
        if self._is_ahead:
            return []
        if isinstance(plan, Partials):
            return [*self._partials().nests(plan), *(own.at((), 0, 0) for own in self._followers.values())]
        depths = {copy.buffer: copy.depth for copy in plan.copies}
        packed = [copy.buffer for copy in plan.copies if copy.panels]
        output, found = self._stage.buffers[0], []
        if self._epilogue:
            found.append(self._followers[output].at(plan.loops, plan.done, plan.shared))
            depths[output] = plan.done * self._is_temporary
        for buffer, depth, cut in plan.copies:
            if buffer in self._producers:
                found.append(self._followers[buffer].at(plan.loops, 0 if cut else depth, plan.shared))
            if cut and buffer not in self._reduction.constants:
                found.append(self._copies(buffer).at(plan.loops, depth, plan.shared, dict(cut)))
        main = self._skipping if self._skips(plan) else self._stage
        return [main.nest(plan.loops, plan.tile, plan.shared, depths, packed)._replace(prefetch=plan.prefetch), *found]

    def _skips(self, plan: Tiling) -> bool:
        """Whether terms that the indices make 0 are left out. A condition that differs by lane can only be a mask."""
        vector = self._stage.axes[plan.loops[-1].axis]
        return self._skipping is not self._stage and vector not in self._tested

    def apply(self, sch: Schedule, plan: Tiling | Partials) -> None:
        if isinstance(plan, Partials):
            self._partials().apply(sch, sch.find(self._block), plan)
            return
        block, definition, axes = sch.find(self._block), self._reduction.definition, self._stage.axes
        sch.annotate(block, patterns.TILED, "SRSRS")
        nest, reducing = self._tile(sch, block, plan)
        if self._epilogue and plan.done:
            with attempt(sch):
                sch.reverse_compute_at(sch.find(self._epilogue), nest[plan.done - 1], preserve_unit_loops=True)
        vector = axes[plan.loops[-1].axis]
        packable = panels.packable(definition, vector, self._reduction.constants)
        for buffer, depth, cut in plan.copies:
            with attempt(sch):
                if cut:
                    copy = panels.pack(sch, block, buffer, cut, packable[buffer].order)
                else:
                    copy = sch.find(self._producers[buffer])
                if depth:
                    sch.compute_at(copy, nest[depth - 1], preserve_unit_loops=True)
        widening.convert_ahead(sch, block, vector, self._reduction.constants, self._strip(plan, nest))
        for loop in nest[-plan.tile : -1]:
            sch.unroll(loop)
        sch.vectorize(nest[-1])
        # Unrolled any further, the copies of a tile would share loads, and spill them.
        for loop in reducing[:1]:
            sch.annotate(loop, UNROLL_PRAGMA, 0)
        for loop in reducing[-1:] if plan.prefetch else ():
            sch.annotate(loop, PREFETCH_DISTANCE, plan.prefetch)
        if not plan.shared:
            loops.keep_serial(sch, block)
        if self._skips(plan):
            sch.skip_zero_terms(block)

    def _tile(self, sch: Schedule, block: BlockRV, plan: Tiling) -> tuple[list[LoopRV], list[LoopRV]]:
        """The plan's loops, and those of them over which a tile accumulates."""
        axes, own = self._reduction.definition.axes, sch.get_loops(block)
        made: dict[Loop, LoopRV] = {}
        for loop in reversed(plan.loops):
            if any(outer.axis == loop.axis and outer.step > loop.step for outer in plan.loops):
                own[loop.axis], made[loop] = sch.split(own[loop.axis], [None, loop.extent])
            else:
                made[loop] = own[loop.axis]
        nest = [made[loop] for loop in plan.loops]
        is_reducing = [axes[loop.axis].reduce for loop in plan.loops]
        end = start = len(nest) - plan.tile
        while start and is_reducing[start - 1]:
            start -= 1
        units = [[loop for loop, axis in zip(own, axes) if axis.reduce == kind and loop not in nest] for kind in (0, 1)]
        sch.reorder(*units[0], *nest[:start], *units[1], *nest[start:])
        return nest, nest[start:end]

    def _strip(self, plan: Tiling, nest: list[LoopRV]) -> LoopRV | None:
        """The innermost loop over tiles along which an operand that is broadcast moves."""
        axes, definition = self._stage.axes, self._reduction.definition
        used = map(used_vars, patterns.inputs(definition))
        rows = {var for own in used if axes[plan.loops[-1].axis] not in own for var in own}
        rows.intersection_update(microkernels.long_axes(definition, False))
        depths = [depth for depth, loop in enumerate(plan.loops[: -plan.tile]) if axes[loop.axis] in rows]
        return nest[depths[-1]] if depths and depths[-1] + 1 >= plan.shared else None
