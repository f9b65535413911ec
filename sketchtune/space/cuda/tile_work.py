"""The work of the kernels that `contraction.py` would make for a tiling."""

from collections.abc import Mapping
from functools import lru_cache
from math import gcd, prod

from sketchtune.analysis import warp
from sketchtune.analysis.access import Access
from sketchtune.analysis.dependence import used_vars
from sketchtune.analysis.kernel_work import KernelWork, StoreWork, Transfer, irregularities
from sketchtune.analysis.launch import SECTOR_BYTES
from sketchtune.ir.expr import Buffer
from sketchtune.ir.instructions import WARP
from sketchtune.ir.stmt import Definition
from sketchtune.space import patterns
from sketchtune.space.cuda import work
from sketchtune.space.cuda.split_sums import merge_work
from sketchtune.space.cuda.tiles import WarpProduct, WarpTiling
from sketchtune.space.cuda.work import Copier, Origin, Spread


class TileWork:
    """`stages` are those that make an operand, or take the result, by its buffer."""

    def __init__(self, product: WarpProduct, stages: Mapping[Buffer, Definition]) -> None:
        self.product, output = product, product.output.buffer
        self.operations = work.operations_of(product.definition)
        self.operands = [Copier(Origin.of(a.buffer, stages.get(a.buffer))) for a in product.operands]
        self.result = Copier(Origin.of(output, stages[output]))
        self.written = Copier(Origin.of(output, write=True)) if product.split else self.result
        self.shared_request = lru_cache(work.KEPT)(self._shared_request)

    def kernels(self, tiling: WarpTiling) -> list[KernelWork]:
        kernels, size = [_Tiled(self, tiling).kernel()], self.product.output.buffer.itemsize
        return kernels + [merge_work(self.result, size, tiling.parts, m, tiling.unroll) for m in [tiling.merge] if m]

    def _shared_request(
        self, number: int, strides: tuple[int, ...], spread: Spread, along: int, width: int, is_read: bool
    ) -> warp.Request:
        """That of the threads which fill an operand's box in shared memory, or which read it."""
        access, dims, lanes = self.product.operands[number], self.operands[number].origin.dims, work.lanes_of(spread)
        own = access._replace(indices=tuple(var.index for var in dims))
        lanes = work.indexed(dims, access, lanes) if is_read else lanes
        return warp.request(
            own, strides, {var: values - values[0] for var, values in lanes.items()}, dims[along], width
        )


class _Tiled:
    """The first kernel of one tiling."""

    def __init__(self, owner: TileWork, tiling: WarpTiling) -> None:
        self._owner, self._product, self._tiling = owner, (product := owner.product), tiling
        self._sides = sides = dict(zip(product.spatial, tiling.sides))
        depths, held = (dict(zip(product.reducing, sizes)) for sizes in (tiling.depths, tiling.held))
        self._fetched = {var: prod(side) for var, side in sides.items()} | depths
        self._held = {var: side.run for var, side in sides.items()} | held
        self._steps = {var: depths[var] // held[var] for var in depths}
        extents = {var: product.extent(var, tiling.parts) for var in self._fetched}
        self._covered = self._fetched | {var: extents[var] for var in depths}
        self._uneven = {var for var, size in self._fetched.items() if extents[var] % size}
        counts = {var: -(-extents[var] // size) for var, size in self._fetched.items()}
        self._blocks, self._fetches = (prod(map(counts.__getitem__, axes)) for axes in (sides, depths))
        self._threads = prod(side.warps * side.lanes for side in tiling.sides)
        self._sums = prod(side.groups * side.run for side in tiling.sides)
        inward = list(sides.items())[::-1]
        self._spread: Spread = tuple((var, side.run, side.lanes) for var, side in inward if side.lanes > 1)
        if prod(side.lanes for side in tiling.sides) < WARP:
            self._spread += tuple((var, prod(side[1:]), side.warps) for var, side in inward if side.warps > 1)

    def kernel(self) -> KernelWork:
        product, tiling, size = self._product, self._tiling, self._product.output.buffer.itemsize
        stores, loaded = [work.cleared(size, self._sums, self._threads)], list[Transfer]()
        shared_bytes, local_bytes = 0, self._sums * size
        for number, (access, padded) in enumerate(zip(product.operands, tiling.padded)):
            box = patterns.box(access, self._fetched)
            strides, tile_bytes = product.shared_strides(access, box, padded)
            if product.shared:
                stores.append(self._fetch(number, access, box, tuple(strides)))
                shared_bytes += tile_bytes * tiling.stages
            load, values = self._load(number, access, tuple(strides))
            if product.has_tile(access):
                stores.append(load)
                local_bytes += values * access.buffer.itemsize
            loaded += [load.transfers[0]._replace(write=False)] if product.has_tile(access) else load.transfers[1:]
        transfers, groups = (work.in_registers(True, size, self._sums), *loaded), prod(s.groups for s in tiling.sides)
        update = self._in_steps(transfers, self._owner.operations, prod(self._held.values()), groups)
        stores += [update._replace(guards=len(self._uneven), irregularities=sum(map(irregularities, product.operands)))]
        stores = [store._replace(auto_unroll=tiling.unroll) for store in (*stores, self._result())]
        return KernelWork(self._blocks * tiling.parts, self._threads, shared_bytes, local_bytes, tuple(stores), groups)

    def _in_steps(self, transfers: tuple[Transfer, ...], names: tuple[str, ...], each: int, groups: int) -> StoreWork:
        """A store that has so many iterations in each step, for each virtual thread."""
        last, *others = reversed(self._steps.values())
        unrolled, rolled = work.straight(each * last, [*others, self._fetches], self._tiling.unroll)
        return StoreWork(transfers, names, unrolled * groups, rolled, self._threads, stages=self._tiling.stages)

    def _fetch(self, number: int, access: Access, box: list[int], strides: tuple[int, ...]) -> StoreWork:
        """From global into shared memory, as `copies.fetch_cooperatively` shares it out."""
        copier, size, tiling = self._owner.operands[number], access.buffer.itemsize, self._tiling
        sides, sector = dict(zip(copier.origin.dims, box)), SECTOR_BYTES // size
        is_transposed = self._product.row_dim(access) != len(box) - 1
        width = 1 if is_transposed else gcd(box[-1], self._product.lanes(access))
        if is_transposed and box[-1] % sector == 0:
            last = copier.origin.dims[-1]
            spread = (*work.in_turn(sides | {last: sector}, 1), (last, sector, box[-1] // sector))
        else:
            spread = work.in_turn(sides, width)
        moves = -(-prod(box) // (width * self._threads))
        elements = moves * width * self._fetches
        write = Transfer(
            "shared", True, size, elements, self._owner.shared_request(number, strides, spread, -1, width, False)
        )
        reads = copier.transfers(copier.requests(spread, -1, width), elements, patterns.box(access, self._covered))
        return StoreWork(
            (write, *reads),
            copier.origin.operations,
            *work.straight(width, [moves, self._fetches], tiling.unroll),
            self._threads,
            guards=len(self._uneven & used_vars(access)) + bool(prod(box) % (width * self._threads)),
            irregularities=copier.origin.irregularities,
            fetches=self._fetches,
            stages=tiling.stages,
        )

    def _load(self, number: int, access: Access, strides: tuple[int, ...]) -> tuple[StoreWork, int]:
        """Into registers; and the values that a thread then holds."""
        product, copier, used = self._product, self._owner.operands[number], used_vars(access)
        box, row, size = patterns.box(access, self._held), product.row_dim(access), access.buffer.itemsize
        groups = prod(side.groups for var, side in self._sides.items() if var in used)
        times = prod(steps for var, steps in self._steps.items() if var in used)
        elements = prod(box) * groups * times * (1 if used.isdisjoint(self._steps) else self._fetches)
        row = next((dim for dim in (row, *reversed(range(len(box)))) if box[dim] > 1), row)
        width = gcd(box[row], product.lanes(access)) if product.has_tile(access) else 1
        if product.shared:
            request = self._owner.shared_request(number, strides, self._spread, row, width, True)
            reads, names = [Transfer("shared", False, size, elements, request)], tuple[str, ...]()
        else:
            requests, names = copier.requests(self._spread, row, width, access), copier.origin.operations
            reads = copier.transfers(requests, elements, patterns.box(access, self._covered))
        load = self._in_steps((work.in_registers(True, size, elements), *reads), names, prod(box), groups)
        irregular = 0 if product.shared else copier.origin.irregularities
        return load._replace(guards=len(self._uneven & used), irregularities=irregular), prod(box) * groups

    def _result(self) -> StoreWork:
        copier, output, sums = self._owner.written, self._product.output, self._sums
        runs = patterns.box(output, self._held)
        row = next((dim for dim in reversed(range(len(runs))) if runs[dim] > 1), -1)
        requests = copier.requests(self._spread, row, gcd(runs[row], self._product.lanes(output)), output)
        own = patterns.box(output, {var: side.groups * side.run for var, side in self._sides.items()})
        write, *reads = copier.transfers(requests, sums, patterns.box(output, self._fetched), own)
        write = write._replace(all_bytes=write.all_bytes * self._tiling.parts)
        transfers = write, work.in_registers(False, output.buffer.itemsize, sums), *reads
        store = StoreWork(transfers, copier.origin.operations, sums, 1, self._threads)
        return store._replace(
            guards=len(self._uneven & self._sides.keys()), irregularities=copier.origin.irregularities
        )
