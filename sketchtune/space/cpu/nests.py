"""What the planners share in describing their plans: a stage under given loops, as post-processing will finish it.

Loops are listed from the outermost here, as a schedule has them, and a depth counts the loops around a place.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import prod

from sketchtune.analysis import guards
from sketchtune.analysis.access import Access, own_accesses
from sketchtune.analysis.dependence import used_vars
from sketchtune.analysis.nest import NO_AXIS, Loop, Nest, Operation, Work, operations_in, straight_loops
from sketchtune.ir import dtypes
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import MEMORY, Var
from sketchtune.ir.stmt import Definition
from sketchtune.space import patterns
from sketchtune.space.cpu.classic import MAX_VECTOR, TASKS_PER_CORE
from sketchtune.space.cpu.loops import MIN_PARALLEL_INSTANCES, TILE_ROWS
from sketchtune.target import Target
from sketchtune.target.cpu import RATES

PREFETCH_DISTANCES = (0, 2, 8, 32, 64)  # in iterations of an inner loop, each of which takes up to some tens of cycles
MIN_ACTIVE = 0.01  # skipping terms takes time too


class Stage:
    """A store over some axes, whose positions its `Loop`s name."""

    def __init__(
        self,
        accesses: Sequence[Access],
        axes: Sequence[Var],
        operations: Sequence[Operation],
        parameters: Collection[Buffer],
        target: Target,
    ) -> None:
        self.axes, self.target, self.work = list(axes), target, Work(accesses, axes, operations, parameters)
        self.buffers = [access.buffer for access in self.work.operands]
        self.width = target.vector_bytes // self.buffers[0].itemsize
        # The guards on its store: the share of the points that they let through, and the axes that each tests.
        self._share = max(prod(map(guards.share, accesses[0].facts)), MIN_ACTIVE)
        self._guards = [{n for n, var in enumerate(axes) if var in fact.vars} for fact in accesses[0].facts]
        self._extents = [var.extent for var in axes]
        self._steps = [abs(patterns.offset(accesses[0]).coefficient(var)) for var in axes]

    @classmethod
    def of(
        cls,
        definition: Definition,
        parameters: Collection[Buffer],
        target: Target,
        axes: Sequence[Var] | None = None,
        wide: Mapping[Buffer, str] | None = None,
    ) -> "Stage":
        """That of a block. The `wide` operands will have been converted to these types by the time that it runs."""
        found = sorted(own_accesses(replace(definition, init=())), key=lambda access: not access.write)
        wide, operations = wide or {}, operations_in(definition.body)
        for used in (used_vars(access) | MEMORY.vars for access in found if access.buffer in wide):
            operations = [operation for operation in operations if operation != ("cast", used)]
        stage = cls(found, axes or [axis.var for axis in definition.axes], operations, parameters, target)
        for number, buffer in enumerate(stage.buffers):
            stage.work.facts[number, 0] = dtypes.itemsize(wide.get(buffer, buffer.dtype))
        return stage

    @classmethod
    def copying(cls, source: Buffer, parameters: Collection[Buffer], target: Target) -> "Stage":
        """A copy of a buffer, with an axis for each dimension. What it writes is known as `buffers[0]`."""
        axes = [Var("", extent) for extent in source.shape]
        read = Access(source, tuple(var.index for var in axes), False, (), (), True)
        return cls([read._replace(buffer=replace(source), write=True), read], axes, [], parameters, target)

    def nest(
        self,
        loops: Sequence[Loop],
        tile: int,
        shared: int,
        depths: Mapping[Buffer, int],
        packed: Collection[Buffer] = (),
    ) -> Nest:
        """The last loop is a vector loop, and the last `tile` are straight-line code. Threads share the first `shared`.

        `depths` has the buffers that are allocated inside the loops.
        """
        count, tasks, active = len(loops), prod([loop.extent for loop in loops[:shared]]), self._share
        covered: dict[int, tuple[int, bool]] = {}  # by axis: the points that its loops reach, and if the tile cuts it
        for depth in range(count):
            axis, step, extent = loops[depth]
            covered[axis] = covered.get(axis, (step * extent,))[0], depth >= count - tile
        for axis, (points, is_tiled) in covered.items():
            # Only the last thread gains from the tail of the loop that they share.
            if axis != NO_AXIS and points > self._extents[axis] and not (shared and axis == loops[0].axis):
                active *= 1 - (1 - self._extents[axis] / points) * (1 - RATES.cut_share * is_tiled)
        homes = [count - depths.get(buffer, 0) for buffer in self.buffers]
        row = self._steps[loops[0].axis] * self._extents[loops[0].axis] if shared and loops[0].axis != NO_AXIS else 0
        rows = prod(self.buffers[0].shape) / row if row and homes[0] == count else 0
        in_order = [buffer in packed for buffer in self.buffers]
        lanes, run = loops[-1].extent if tile else 1, set()
        for axis, _, _ in reversed(loops[: count - tile]) if self._guards else ():
            if axis == NO_AXIS or self._steps[axis]:
                break
            run.add(axis)
        tested, inside = [axes for axes in self._guards if not run.isdisjoint(axes)], 1.0
        for axes in tested:
            inside *= 1 - 1 / prod(n for axis, _, n in loops[: count - tile] if axis in axes and self._steps[axis])
        return Nest(self.work, loops[::-1], lanes, tile, homes, in_order, tasks, rows, active, len(tested), 1 - inside)

    def over(
        self,
        box: Sequence[int],
        around: Sequence[Loop],
        shared: int,
        depths: Mapping[Buffer, int],
        panels: Mapping[int, int] | None = None,
        unroll: int = TILE_ROWS,
    ) -> Nest:
        """The stage for a box of its axes, inside other loops or on its own. It may write `panels` of some axes."""
        sides = panels or {}
        own = [Loop(axis, side := sides.get(axis, 1), -(-extent // side)) for axis, extent in enumerate(box)]
        own += [Loop(axis, 1, side) for axis, side in sides.items()]
        own = [loop for loop in own if loop.extent > 1]
        if own and own[-1].extent > MAX_VECTOR:
            axis, step, extent = own.pop()
            own += [Loop(axis, step * MAX_VECTOR, -(-extent // MAX_VECTOR)), Loop(axis, step, MAX_VECTOR)]
        rows = [loop.extent for loop in own[-2::-1]]
        tile = own and 1 + straight_loops(rows, own[-1].extent, self.width, unroll)
        if not around and prod(box) >= MIN_PARALLEL_INSTANCES:
            shared = shared_loops(own[:-1], self.target)
            tile = min(tile or 0, len(own) - shared)
        nest = self.nest([*around, *own], tile or 0, shared, depths, self.buffers[:1] if panels else ())
        return nest._replace(forks=False) if around else nest


class Follower:
    """A stage that is computed for what an access of another touches. Its axes are the dimensions of that buffer."""

    def __init__(self, stage: Stage, leader: Stage, access: Access) -> None:
        self.stage, self._leader, self._access = stage, leader, access
        self._moves = {
            number: (dim, max(abs(index.coefficient(var)), 1))
            for dim, index in enumerate(access.indices)
            for number, var in enumerate(leader.axes)
            if var in index.vars
        }
        self._known: dict[object, Nest] = {}  # those that stand on their own, which are the same in many plans

    def at(self, loops: Sequence[Loop], depth: int, shared: int, panels: Mapping[int, int] | None = None) -> Nest:
        """Its nest inside the first `depth` of the leader's loops."""
        if not depth:
            if (key := tuple(panels.items()) if panels else ()) not in self._known:
                self._known[key] = self.stage.over(self._access.buffer.shape, (), 0, {}, panels)
            return self._known[key]
        axes = self._leader.axes
        sides = {axes[axis]: step * extent for axis, step, extent in reversed(loops[depth:])}
        around = []
        for axis, step, extent in loops[:depth]:
            dim, scale = self._moves.get(axis, (NO_AXIS, 1))
            around.append(Loop(dim, step * scale, extent))
        local = self._access.buffer if self._access.write else self.stage.buffers[0]
        return self.stage.over(patterns.box(self._access, sides), around, shared, {local: depth}, panels)


def shared_loops(loops: Sequence[Loop], target: Target) -> int:
    """How many of these outer loops post-processing fuses into the parallel one."""
    tasks = 1
    for count, loop in enumerate(loops):
        if tasks >= TASKS_PER_CORE * target.cores or target.cores == 1:
            return count
        tasks *= loop.extent
    return len(loops)
