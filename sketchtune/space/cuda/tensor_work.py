"""The work of the kernels that `tensor_cores.py` would make for a tiling."""

from math import prod

from sketchtune.analysis import launch, warp
from sketchtune.analysis.access import reads, writes
from sketchtune.analysis.boxes import BOX_ALIGNMENT
from sketchtune.analysis.kernel_work import FRAGMENT_RUN, KernelWork, StoreWork, Transfer
from sketchtune.ir.instructions import WARP
from sketchtune.space.cuda import work
from sketchtune.space.cuda.split_sums import merge_work
from sketchtune.space.cuda.tensor_tiles import TensorProduct, TensorTiling
from sketchtune.space.cuda.work import Copier, Origin

PACK_THREADS = 256


class TensorWork:
    def __init__(self, product: TensorProduct) -> None:
        self._product, ((a, b, c), update, _) = product, product.packing
        self._operands = [Copier(Origin.of(writes(copy)[0], copy)) for copy in (a, b)]
        (sums,) = set(reads(c)).intersection(writes(update))
        self._result, self._operations = Copier(Origin.of(sums, c)), work.operations_of(update)
        self._vector = BOX_ALIGNMENT // product.itemsize

    def kernels(self, tiling: TensorTiling) -> list[KernelWork]:
        product, sources = self._product, self._product.packing.sources
        packs = [self._pack(side, tiling) for side in range(2) if tiling.packed[side] and not sources[side].is_constant]
        kernels = [*packs, self._kernel(tiling)]
        if tiling.merge:
            kernels.append(merge_work(self._result, product.sum_bytes, tiling.parts, tiling.merge, tiling.unroll))
        return kernels

    def _kernel(self, tiling: TensorTiling) -> KernelWork:
        product, warps, lanes = self._product, tiling.across * tiling.down, self._product.lanes
        fit, fetches = product.fit(tiling.columns), product.fetches(tiling.parts, tiling.depth)
        own = tiling.rows // tiling.down, tiling.columns // tiling.across  # a warp's tile
        stores = [work.cleared(product.sum_bytes, prod(own), warps, lanes), *(self._fetch(n, tiling) for n in (0, 1))]
        local_bytes, operands = prod(own) * product.sum_bytes // lanes, []
        for side, length in enumerate(own):
            elements = length * tiling.depth * fetches / lanes
            if lanes == WARP:
                stores.append(self._fragment(side, tiling, length))
                local_bytes += length * fit.pattern.size("k") * product.itemsize // lanes
                operands.append(work.in_registers(False, product.itemsize, elements))
            else:
                request = warp.of_fragment(self._vector, product.itemsize)
                operands.append(Transfer("shared", False, product.itemsize, elements, request))
        update = StoreWork(
            (work.in_registers(True, product.sum_bytes, prod(own) / lanes), *operands),
            self._operations,
            *work.straight(prod(own) * tiling.depth, [fetches], tiling.unroll, lanes),
            warps,
            lanes,
            fetches=fetches,
            stages=tiling.stages,
            by_tma=product.by_tma,
            instruction=fit.name,
        )
        stores = [store._replace(auto_unroll=tiling.unroll) for store in (*stores, update, self._write(tiling, own))]
        ring = (tiling.rows * product.stored_bytes(0) + tiling.columns * product.stored_bytes(1)) * tiling.depth
        blocks = (
            product.extents["b"] * self._padded(0, tiling) * self._padded(1, tiling) // (tiling.rows * tiling.columns)
        )
        return KernelWork(blocks * tiling.parts, warps * lanes, int(ring * tiling.stages), local_bytes, tuple(stores))

    def _padded(self, side: int, tiling: TensorTiling) -> int:
        """The rows (0) or the columns (1) of all tiles."""
        length = (tiling.rows, tiling.columns)[side]
        return -(-self._product.extents["mn"[side]] // length) * length

    def _box(self, side: int, length: int, depth: int) -> list[int]:
        return [1] * (len(self._operands[side].origin.dims) - 2) + [[length, depth], [depth, length]][side]

    def _fetch(self, side: int, tiling: TensorTiling) -> StoreWork:
        """Into shared memory: from the operand, from its packed copy, or from the integers that it is made of."""
        product, copier, source = self._product, self._operands[side], self._product.packing.sources[side]
        length, fetches = (tiling.rows, tiling.columns)[side], product.fetches(tiling.parts, tiling.depth)
        narrow, warps = source.narrow if product.unpacks else None, tiling.across * tiling.down
        size = narrow.itemsize if narrow else product.itemsize
        width, count = BOX_ALIGNMENT // size, length * tiling.depth * product.stored_bytes(side) / size
        threads = warps * product.lanes
        loops = (width, [-(-int(count) // (width * threads)), fetches])
        loops = (1, [tiling.depth, length, fetches]) if product.by_tma else loops
        elements, names = loops[0] * prod(loops[1]), tuple[str, ...]()
        write = Transfer("shared", True, size, elements, work.side_by_side(width, size))
        if narrow or tiling.packed[side]:
            whole = product.extents["b"] * self._padded(side, tiling) * product.extents["k"] * size
            touched = int(count * fetches * size), narrow.nbytes if narrow else whole
            loads = [Transfer("global", False, size, elements, write.request, *touched)]
        else:
            sides = list(zip(copier.origin.dims, self._box(side, length, tiling.depth)))[-2:]
            along = -1 if source.along_depth != bool(side) else -2
            requests = copier.requests(work.in_turn(dict(sides[:: 1 if along == -1 else -1]), width), along, width)
            loads = copier.transfers(requests, elements, self._box(side, length, tiling.depth * fetches))
            names = copier.origin.operations
        return StoreWork(
            (write, *loads),
            names,
            *work.straight(*loops, tiling.unroll),
            warps if product.by_tma else threads,
            guards=not product.by_tma and bool(count % (width * threads)),
            irregularities=copier.origin.irregularities if names else 0,
            fetches=fetches * (not product.by_tma),
            stages=tiling.stages,
            by_tma=product.by_tma,
        )

    def _fragment(self, side: int, tiling: TensorTiling, length: int) -> StoreWork:
        """From shared memory into a warp's fragment, which is where a quantised operand is unpacked."""
        product, copier, narrow = self._product, self._operands[side], self._product.packing.sources[side].narrow
        fetches, size = product.fetches(tiling.parts, tiling.depth), product.itemsize
        elements, names, others = length * tiling.depth * fetches / WARP, tuple[str, ...](), []
        if product.unpacks and narrow:
            block = self._box(side, (tiling.rows, tiling.columns)[side], tiling.depth * fetches)
            loads = zip(copier.origin.accesses, copier.transfers(_by_fragments(copier), elements, block))
            others = [load for access, load in loads if access.buffer is not narrow]
            size, names = narrow.itemsize, copier.origin.operations
        read = Transfer("shared", False, size, elements, warp.of_fragment(BOX_ALIGNMENT // size, size))
        transfers = work.in_registers(True, product.itemsize, elements), read, *others
        loops = work.straight(length * tiling.depth, [fetches], tiling.unroll, WARP)
        sharing = (tiling.across, tiling.down)[side]
        return StoreWork(transfers, names, *loops, tiling.across * tiling.down, WARP, sharing, stages=tiling.stages)

    def _write(self, tiling: TensorTiling, own: tuple[int, int]) -> StoreWork:
        product, origin, size = self._product, self._result.origin, self._product.sum_bytes
        elements, outer = prod(own) / product.lanes, [1] * (len(origin.dims) - 2)
        if tiling.merge:
            touched = tiling.rows * tiling.columns * size, prod(product.extents[x] for x in "bmn") * tiling.parts * size
            write, others = Transfer("global", True, size, elements, warp.of_fragment(FRAGMENT_RUN, size), *touched), []
        else:
            block = [*outer, tiling.rows, tiling.columns]
            write, *others = self._result.transfers(_by_fragments(self._result), elements, block, [*outer, *own])
        return StoreWork(
            (write, work.in_registers(False, size, elements), *others),
            () if tiling.merge else origin.operations,
            *work.straight(1, own[::-1], tiling.unroll, product.lanes),
            tiling.across * tiling.down,
            product.lanes,
            guards=sum(self._padded(side, tiling) > product.extents[x] for side, x in enumerate("mn"))
            * (not tiling.merge),
            irregularities=origin.irregularities * (not tiling.merge),
            slots=tiling.slots,
        )

    def _pack(self, side: int, tiling: TensorTiling) -> KernelWork:
        """A kernel in which each thread packs one vector. In a transpose, pairs of threads write a sector."""
        product, copier, source = self._product, self._operands[side], self._product.packing.sources[side]
        width, size, dims = self._vector, product.itemsize, copier.origin.dims
        along = -1 if (source.along_depth or size == 1) != bool(side) else -2
        row, column = dims[-3 - along], dims[along]
        run = launch.SECTOR_BYTES // size if size == 1 and not source.along_depth else column.extent
        spread, box = work.in_turn({row: row.extent, column: run}, width), [1] * len(dims)
        box[along], box[-3 - along] = min(run, PACK_THREADS * width), -(-PACK_THREADS * width // run)
        depth = product.fetches(tiling.parts, tiling.depth) * tiling.parts * tiling.depth
        count = product.extents["b"] * self._padded(side, tiling) * depth
        request = work.side_by_side(width, size)
        request = request._replace(lines=max(request.lines, WARP * width // run))
        write = Transfer("global", True, size, width, request, PACK_THREADS * BOX_ALIGNMENT, count * size)
        loads = copier.transfers(copier.requests(spread, along, width), width, box)
        store = StoreWork((write, *loads), copier.origin.operations, width, 1, PACK_THREADS, auto_unroll=tiling.unroll)
        return KernelWork(-(-count // (PACK_THREADS * width)), PACK_THREADS, 0, 0, (store,))


def _by_fragments(copier: Copier) -> list[warp.Request]:
    return [warp.of_fragment(FRAGMENT_RUN, access.buffer.itemsize) for access in copier.origin.accesses]
