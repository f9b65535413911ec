"""Feed a loop of `wgmma` by TMA, with warp specialisation: one thread of a producer warp fetches, the rest multiply.

    for tile, k:                                    for tile:
        wait until slot is empty                        sums = 0
        S[slot] = box, and arrive at "full"             for k:
                                                            wait until slot is full
                                                            start sums += S[slot]
                                                            wait for the previous wgmma, and arrive at its "empty"
                                                        C = sums

"Full" and "empty" are mbarriers. Blocks are persistent, so the next tile's boxes arrive while this one is written.
A loop that does more than multiply, as attention's does, frees its slot at the end of the same trip.
"""

from dataclasses import replace
from itertools import product, takewhile
from math import prod

from sketchtune.analysis import launch
from sketchtune.analysis.boxes import MAX_BOX, boxed
from sketchtune.analysis.launch import PIPELINE_STAGES, TMA_LOADS, bound_to
from sketchtune.analysis.stores import NestedStore, nested_stores
from sketchtune.builder.cuda import ptx
from sketchtune.builder.cuda.edits import kernel_pass, phase
from sketchtune.builder.cuda.fragments import LINES, REGISTER_BYTES
from sketchtune.builder.cuda.kernels import allocated, count_of, end_of_trips, first_trip, span_bytes, used, written
from sketchtune.builder.cuda.live_blocks import GRID, Grid, clamped
from sketchtune.builder.cuda.place_buffers import moving, with_copies
from sketchtune.builder.cuda.swizzle_tiles import swizzled
from sketchtune.builder.cuda.threads import THREAD
from sketchtune.builder.cuda.tma_stores import slots_of
from sketchtune.builder.cuda.wgmma_fences import accumulator_of
from sketchtune.builder.tree import map_loops
from sketchtune.errors import Error
from sketchtune.ir import ops, polynomials
from sketchtune.ir.edits import branch, guarded, scope
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import ZERO, Index, Var
from sketchtune.ir.instructions import WARP
from sketchtune.ir.rewrite import Rewrite, substitute
from sketchtune.ir.sizes import is_fixed
from sketchtune.ir.stmt import Block, Body, For, If, loops_in
from sketchtune.ir.trips import pinned, trips_of
from sketchtune.target import Target

SPARE_REGISTERS = 40  # that a thread takes beside its sums


@kernel_pass
def load_by_tma(kernel: For, target: Target) -> For:
    loops = [loop for loop in loops_in(kernel.body) if TMA_LOADS in loop.attrs]
    return _WarpSpecialised(kernel, loops[0]).kernel(target) if loops else kernel


class _WarpSpecialised:
    def __init__(self, kernel: For, loop: For) -> None:
        self.old, self.loop, self.thread = kernel, loop, kernel.attrs[THREAD]
        self.stages = max(count_of(loop, PIPELINE_STAGES, 1), 2)  # A slot is freed only once the next is in use.
        match kernel.body:
            case (Block(outer),) if loop in outer.body:
                self.sums, at = outer.allocs, outer.body.index(loop)
                self.before, self.after = outer.body[:at], outer.body[at + 1 :]
            case _:
                raise self.refusal("it must stand directly in its kernel's thread loops, beside the sums' init")
        self.guard, body = guarded(loop.body)
        if self.guard and not (trips_of(loop).body == body and trips_of(loop).condition == ops.TRUE):
            raise self.refusal("its trips must be one run, which is known before it starts")
        self.start, self.trips = first_trip(loop), end_of_trips(loop) - first_trip(loop)
        match body:
            case (Block(inner),) if ptx.calls(inner.body, ptx.WGMMA, ptx.WGMMA_RS):
                self.tiles = inner.allocs
                copies = tuple(takewhile(lambda stmt: not written((stmt,)).isdisjoint(self.tiles), inner.body))
                self.fetches, self.work = list(nested_stores(copies)), inner.body[len(copies) :]
            case _:
                raise self.refusal("it must hold copies into shared memory, and then wgmma")
        if any(buffer.scope != "local" for buffer in (*written(self.work), *allocated(self.work))):
            raise self.refusal("it must hold copies into shared memory, and then write only registers")
        if sorted(map(id, self.tiles)) != sorted(id(site.store.buffer) for site in self.fetches):
            raise self.refusal("each of its shared buffers must be filled by one copy")
        # The fetching warp would not reach a barrier, so no thread may need what another writes.
        results = {buffer for buffer in written(self.before + self.after) if buffer.scope != "local"}
        if (
            any(buffer.scope != "local" for buffer in (*self.sums, *allocated(self.before + self.after)))
            or not results.isdisjoint(used((*self.before, loop, *self.after[:-1])))
            or not all(bound_to(stmt, "threadIdx") for stmt in self.before + self.after)
        ):
            raise self.refusal("the rest of its kernel must be the sums' init and one nest that writes them out")
        self.mbarriers = Buffer("signals", (2, self.stages), "uint64", "shared")
        self.slot = Var("slot", self.stages)
        self.ring = {tile: (with_copies(tile, [self.slot]), [self.slot]) for tile in self.tiles}

    def refusal(self, reason: str) -> Error:
        return Error(f"TMA cannot feed loop {self.loop.var}: {reason}; or remove {TMA_LOADS}")

    def kernel(self, target: Target) -> For:
        multipliers, tiles = self.thread.extent, self.old.extent
        thread, rings = Var("thread", multipliers + WARP), [ring for ring, _ in self.ring.values()]
        if thread.extent > (most := target.limits.max_threads):
            raise self.refusal(f"its block must leave room for one more warp, within {most:,} threads")
        registers = sum(map(span_bytes, (*self.sums, *allocated(self.work)))) // REGISTER_BYTES + SPARE_REGISTERS
        slots = slots_of(loops_in(self.after)) * multipliers // WARP
        shared = sum(map(span_bytes, rings)) + slots * launch.SLOT_BYTES + launch.SPARE_SHARED_BYTES
        resident = launch.resident_blocks(thread.extent, registers, shared, target)
        # Where the trips differ between tiles, a block would not know at which slot its next tile starts.
        block = Var("block", min(tiles, target.cores * max(resident, 1)) if is_fixed(self.trips) else tiles)
        turn = Var("turn", -(-tiles // block.extent))
        tile = turn.index * block.extent + block.index
        first = (polynomials.product(turn.index, self.trips) if is_fixed(self.trips) else ZERO) - self.start
        attrs = {**self.old.attrs, THREAD: thread, TMA_LOADS: multipliers}
        if grid := attrs.get(GRID):
            attrs[GRID] = Grid(clamped(grid.blocks, 0, block.extent), block, block.index, ops.TRUE)

        def each_tile(body: Body) -> Body:
            body = map_loops(body, lambda loop: (replace(loop, var=thread) if loop.thread else loop,))
            body = Rewrite({self.thread: thread.index % multipliers}).body(body)
            if not grid:
                return (For(turn, branch([ops.op("lt", tile, tiles)], Rewrite({self.old.var: tile}).body(body))),)
            # The grid's guard is not tested: every tile must take its turn at the mbarriers.
            live = pinned(self.old.var, clamped(substitute(grid.block, {grid.launched: tile}), 0, tiles - 1), body)
            return (For(turn, branch([ops.op("lt", tile, grid.blocks)], (live,))),)

        full, empty = self.mbarriers_of(self.slot.index)
        inits = (
            ptx.call(ptx.MBARRIER_INIT, Index(1), full),
            ptx.call(ptx.MBARRIER_INIT, Index(multipliers // WARP), empty),
        )
        start = phase(thread, branch([ops.op("eq", thread.index, 0)], (For(self.slot, inits, "unroll"),)))
        fetching = branch([ops.op("eq", thread.index, multipliers)], each_tile(self.fetching(first)))
        roles = If(ops.op("lt", thread.index, multipliers), each_tile(self.multiplying(first)), fetching)
        body = scope((*rings, self.mbarriers), (*start, ptx.call(ptx.BARRIER), roles))
        return replace(self.old, var=block, body=body, attrs=attrs)

    def mbarriers_of(self, step: Index) -> tuple[Load, Load]:
        """The mbarriers that say that this step's slot is full, and that it is empty."""
        return Load(self.mbarriers, (ZERO, step % self.stages)), Load(self.mbarriers, (Index(1), step % self.stages))

    def in_slot(self, step: Index, body: Body) -> Body:
        body = Rewrite({self.slot: step % self.stages}).body(moving(self.ring).body(body))
        return (For(self.loop.var, branch(self.guard, body)),)

    def fetching(self, first: Index) -> Body:
        step = first + self.loop.var.index
        full, empty = self.mbarriers_of(step)
        # A new mbarrier counts as having ended the phase before its first.
        wait = ptx.call(ptx.MBARRIER_WAIT, empty, ops.cast((step // self.stages + 1) % 2, "int32"))
        expect = ptx.call(ptx.MBARRIER_EXPECT, Index(sum(map(span_bytes, self.tiles))), full)
        return self.in_slot(step, (wait, expect, *(copy for site in self.fetches for copy in self.copies(site, full))))

    def multiplying(self, first: Index) -> Body:
        step, leads = first + self.loop.var.index, ops.op("eq", self.thread.index % WARP, 0)

        def release(done: Index, *conditions: Expr) -> Body:
            return branch([*conditions, leads], (ptx.call(ptx.MBARRIER_ARRIVE, self.mbarriers_of(done)[1]),))

        wait = ptx.call(ptx.MBARRIER_WAIT, self.mbarriers_of(step)[0], ops.cast(step // self.stages % 2, "int32"))
        # A loop of nothing but one run of `wgmma`, between its fence, its commit and its wait, never lets that drain.
        if len(self.work) == 4 and (sums := accumulator_of(self.work[1])) and self.trips.lo > 0:
            previous, last = (ptx.call(ptx.WGMMA_WAIT, Index(under_way), sums) for under_way in (1, 0))
            earlier = release(step + self.stages - 1, ops.op("gt", self.loop.var.index, self.start))
            loop = self.in_slot(step, (wait, *self.work[:-1], previous, *earlier))
            loop += (last, *release(first + self.start + self.trips - 1))
        else:
            loop = self.in_slot(step, (wait, *self.work, *release(step)))
        return scope(self.sums, (*self.before, *loop, *self.after))

    def copies(self, site: NestedStore, full: Load) -> Body:
        """The TMA loads that fill a tile: one for each panel, or several where a panel is taller than a box can be."""
        tile, loops = site.store.buffer, [loop.var for loop in site.loops if not loop.thread]
        *leading, panels, rows, width = (1, 1, 1, *tile.shape)
        is_whole = [var.extent for var in loops] == [rows, panels * width] and prod(leading) == 1
        if (
            not is_whole
            or site.store.indices[-3:] != swizzled(tile, *(var.index for var in loops))
            or any(ops.variables(condition) != {self.thread} for condition in site.conditions)
        ):
            raise self.refusal(f"{tile.name} must be filled whole, by two serial loops")
        if not (source := boxed(site.store.value, *loops)):
            raise self.refusal(
                f"{tile.name} must be a plain box of a global buffer, with rows a multiple of 16 bytes apart and "
                "zeros past its edges"
            )
        (row, column), copies = loops, []
        height = max(n for n in range(LINES, MAX_BOX + 1, LINES) if rows % n == 0)
        for left, top in product(range(0, panels * width, width), range(0, rows, height)):
            corner = Rewrite({row: Index(top), column: Index(left)})
            place = ptx.tma_operands(source.buffer, source, {row: height, column: width}, corner)
            copies.append(ptx.call(ptx.TMA_LOAD, Load(tile, corner.indices(site.store.indices)), full, *place))
        return tuple(copies)
