"""The planner of a chain of stages that are fused for each tile of rows. `chains` has the rule that finds them."""

from collections.abc import Hashable, Sequence
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

from sketchtune.analysis import stage
from sketchtune.analysis.access import writes
from sketchtune.analysis.constants import constant_buffers
from sketchtune.analysis.dependence import used_vars
from sketchtune.analysis.nest import Loop, Nest
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Padded, Var
from sketchtune.ir.stmt import Block, Definition
from sketchtune.schedule.primitives import finding
from sketchtune.schedule.primitives.cursor import refind
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import BlockRV, LoopRV
from sketchtune.space import masked, patterns
from sketchtune.space.branching import attempt
from sketchtune.space.cpu import loops, nests, panels, widening
from sketchtune.space.cpu.microkernels import RegisterTiles
from sketchtune.space.cpu.nests import Follower, Stage
from sketchtune.space.cpu.partials import Partials, PartialSums
from sketchtune.space.planning import Choose, Member
from sketchtune.space.postprocess import UNROLL
from sketchtune.space.strides import pad_crowded_rows
from sketchtune.target import Target

KIND = "chain"
# Rows in a tile, and the usual number. Without products, a few let one row's last steps overlap the next row's first.
# With them, the rows share each operand's way into the cache; these counts hold most register tiles evenly.
ROWS, USUAL_ROWS = (1, 2, 4, 8, 16), 4
PRODUCT_ROWS, USUAL_PRODUCT_ROWS = (6, 12, 16, 24, 32, 48, 64, 96, 192), 48
TERMS = (32, 64, 128, 256, 512, 1024)  # in a block of a product's sum
UNROLL_STEPS = (16, 64, 512)  # of a chain without products


class Link(NamedTuple):
    """A stage of a chain."""

    definition: Definition
    rows: tuple[Var, ...]  # its axes that all the stages share; the last is cut into tiles
    column: Var | None = None  # of a product: the axis along which its register tiles are vectors

    def as_role(self, is_masked: bool) -> list[Any]:
        axes = [axis.var for axis in self.definition.axes]
        return [list(map(axes.index, self.rows)), axes.index(self.column) if self.column else -1, int(is_masked)]

    @classmethod
    def of(cls, member: Member) -> "Link":
        (rows, column, _), axes = member.role, [axis.var for axis in member.block.definition.axes]
        return cls(member.block.definition, tuple(axes[n] for n in rows), axes[column] if column >= 0 else None)


class ProductPlan(NamedTuple):
    height: int
    width: int
    terms: int  # of the last reduction axis in a block
    packed: tuple[Buffer, ...]


class ChainPlan(NamedTuple):
    rows: int
    links: tuple[ProductPlan | Partials | None, ...]
    is_parallel: bool
    unroll: int

    @property
    def family(self) -> Hashable:
        return self.rows, *(link[:2] for link in self.links if isinstance(link, ProductPlan))


def shares_operand(links: Sequence[Link], position: int = -1) -> bool:
    """Whether the rows along one of the axes all use the same operand of some product."""
    products = [(link.rows[position], patterns.inputs(link.definition)) for link in links if link.column]
    return any(row not in used_vars(access) for row, operands in products for access in operands)


class ChainPlanner:
    is_portable = True

    def __init__(self, members: list[Member], sch: Schedule, target: Target) -> None:
        self._links, self._is_masked, self._target = list(map(Link.of, members))[::-1], members[0].role[-1], target
        *batch, row = self._links[0].rows
        self._batch, is_shared = (
            prod(var.extent for var in batch if not isinstance(var, Padded)),
            shares_operand(self._links),
        )
        # Tiles should be mostly full, and enough for all cores.
        counts = [n for n in (PRODUCT_ROWS if is_shared else ROWS) if n < 2 * row.extent]
        fewest = counts[:1] if isinstance(row, Padded) else []
        self._counts = (
            [n for n in counts if self._batch * -(-patterns.shortest(row) // n) >= target.cores]
            or fewest
            or [min(row.extent, 6)]
        )
        self._usual_count = USUAL_PRODUCT_ROWS if is_shared else USUAL_ROWS
        self._most_points = max(patterns.size(link.definition) for link in self._links)
        self._local = [buffer for link in self._links[1:] for buffer in writes(link.definition)]
        self._stages = [
            _Product(link, sch, target) if link.column else _Rowwise(link, sch, target) for link in self._links
        ]

    def plan(self, choose: Choose) -> ChainPlan:
        count = choose("rows", self._counts, self._usual_count)
        links = tuple(own.plan(partial(_within, choose, n), count) for n, own in enumerate(self._stages))
        is_short = self._target.cores > 1 and self._most_points <= loops.MAX_SERIAL_INSTANCES
        is_parallel = not is_short or choose("threads", ("all", "one"), None) == "all"
        has_products = any(link.column for link in self._links)
        return ChainPlan(count, links, is_parallel, choose("unroll", UNROLL_STEPS[: 1 if has_products else None], 64))

    def nests(self, plan: ChainPlan) -> list[Nest]:
        found, batch = [], sum(var.extent > 1 for var in self._links[0].rows[:-1]) * self._is_even
        # A copy that is made for each batch stands between the loops that threads could otherwise share.
        has_copies = batch and any(own.copies_for_each_batch(decided) for own, decided in zip(self._stages, plan.links))
        for link, own, decided in zip(self._links, self._stages, plan.links):
            steps = [*[1] * len(link.rows[:-1]), plan.rows]
            outer = [Loop(own.stage.axes.index(var), n, -(-var.extent // n)) for var, n in zip(link.rows, steps)]
            outer = [loop for loop in outer if loop.extent > 1]
            shared = nests.shared_loops(outer[:batch] if has_copies else outer, self._target) * plan.is_parallel
            found += own.nests(decided, outer, shared, dict.fromkeys(self._local, len(outer)), plan, batch)
        return [nest._replace(forks=number == 0) for number, nest in enumerate(found)]

    @property
    def _is_even(self) -> bool:
        """Whether the loops outside the tiles give the threads even shares."""
        return self._batch % self._target.cores == 0

    def apply(self, sch: Schedule, plan: ChainPlan) -> None:
        placed = {sch.find(Block(link.definition)): link for link in self._links}
        last, has_products = next(iter(placed)), any(link.column for link in self._links)
        batch, tile, row = self._cut_rows(sch, last, plan.rows)
        whole = {
            block for block, own in zip(placed, plan.links) if isinstance(own, ProductPlan) or (own and own.rows > 1)
        }
        _place(sch, placed, whole, tile, row if has_products else None)
        for (block, link), own, decided in zip(placed.items(), self._stages, plan.links):
            own.apply(sch, block, decided, batch if self._is_even else [])
            if has_products and block is not last:
                _pad_rows(sch, block, link)
        if not plan.is_parallel:
            loops.keep_serial(sch, last)
        if not has_products:
            sch.annotate(sch.get_block("root", position=0), UNROLL, plan.unroll)

    def _cut_rows(self, sch: Schedule, block: BlockRV, count: int) -> tuple[list[LoopRV], LoopRV, LoopRV]:
        """The loops outside the tiles, the loop over tiles, and that within one."""
        link = self._links[0]
        own = dict(zip((axis.var for axis in link.definition.axes), sch.get_loops(block)))
        *batch, rows = (own.pop(var) for var in link.rows)
        tile, row = sch.split(rows, [None, count])
        tiles = [tile]
        if self._is_masked and not self._is_even:  # some tiles have more work, so they are dealt to the threads in turn
            tiles = sch.split(tile, [None, self._target.cores])[::-1]
        units = [loop for var, loop in own.items() if var.extent == 1]
        sch.reorder(*units, *batch, *tiles, row, *(loop for loop in own.values() if loop not in units))
        return batch, tiles[-1], row


class _Rowwise:
    """A stage that is element-wise, or reduces along memory."""

    def __init__(self, link: Link, sch: Schedule, target: Target) -> None:
        definition = link.definition
        self._link, self.stage = link, Stage.of(definition, sch.func.buffers, target)
        self._sums = PartialSums(definition, sch.func.buffers, target) if stage.is_reduction(definition) else None

    def plan(self, choose: Choose, rows: int) -> Any:
        if not self._sums:
            return None
        row = self._sums.row
        return self._sums.choose(choose, min(self._sides(rows).get(row, row.extent), row.extent) if row else 1)

    def _sides(self, rows: int) -> dict[Var, int]:
        return dict.fromkeys(self._link.rows, 1) | {self._link.rows[-1]: rows}

    def nests(
        self, own: Any, outer: list[Loop], shared: int, depths: dict[Buffer, int], plan: ChainPlan, batch: int
    ) -> list[Nest]:
        sides = self._sides(plan.rows)
        if self._sums:
            return self._sums.nests(own, sides, outer, shared, depths, plan.unroll)
        box = [min(sides.get(var, var.extent), var.extent) for var in self.stage.axes]
        return [self.stage.over(box, outer, shared, depths, unroll=plan.unroll)]

    def copies_for_each_batch(self, own: Any) -> bool:
        return False

    def apply(self, sch: Schedule, block: BlockRV, own: Any, batch: list[LoopRV]) -> None:
        if self._sums:
            self._sums.apply(sch, block, own)


class _Product:
    """A panel of the operand that the rows share stays in L1 while all of the tile's rows pass it."""

    def __init__(self, link: Link, sch: Schedule, target: Target) -> None:
        definition, row, column, parameters = link.definition, link.rows[-1], link.column, sch.func.buffers
        assert column
        self._link, self._row, self._column, self._target = link, row, column, target
        self.stage = Stage.of(definition, parameters, target, wide=widening.wide_types(definition))
        self._tiles = RegisterTiles(definition, column, [row], target)
        self._terms = [axis.var for axis in definition.axes if axis.reduce]
        depths = () if masked.is_uneven(definition, [row]) else TERMS
        self._depths = [*(n for n in depths if n < self._terms[-1].extent), self._terms[-1].extent]
        self._constants, self._shared = constant_buffers(sch.func), {}
        for access in patterns.inputs(definition):
            dim = panels.panel_dim(definition, access, column, self._constants)
            if dim is not None and row not in used_vars(access):
                self._shared[access.buffer] = access, dim
        self._copies = cache(
            lambda buffer: Follower(Stage.copying(buffer, parameters, target), self.stage, self._shared[buffer][0])
        )

    def plan(self, choose: Choose, rows: int) -> Any:
        def evenly(name: str, options: Sequence[Any], usual: Any) -> Any:
            if name.startswith("height"):
                options = [n for n in options if rows % n == 0 or n == self._row.extent < rows]
                return choose(name, options, options[-1])
            return "loop" if name == "window" else choose(name, options, usual)

        tile = self._tiles.choose(evenly)
        width, itemsize = tile[self._column], self.stage.buffers[0].itemsize
        terms = choose("terms", self._depths, self._target.l1_bytes / (width * itemsize))
        packed = [
            buffer
            for number, buffer in enumerate(self._shared)
            if buffer in self._constants or choose(f"pack.{number}", ("panels", "none"), None) == "panels"
        ]
        return ProductPlan(tile.get(self._row, 1), width, terms, tuple(packed))

    def nests(
        self, own: Any, outer: list[Loop], shared: int, depths: dict[Buffer, int], plan: ChainPlan, batch: int
    ) -> list[Nest]:
        position, (*leading, last) = self.stage.axes.index, self._terms
        row, column, rows = position(self._row), position(self._column), min(plan.rows, self._row.extent)
        between = [
            Loop(position(last), own.terms, -(-last.extent // own.terms)),
            Loop(column, own.width, -(-self._column.extent // own.width)),
            Loop(row, own.height, -(-rows // own.height)),
            *(Loop(position(var), 1, var.extent) for var in leading),
            Loop(position(last), 1, own.terms),
        ]
        tile = [*[Loop(row, 1, own.height)] * (own.height > 1), Loop(column, 1, own.width)]
        nest, found = [*outer, *(loop for loop in between if loop.extent > 1), *tile], []
        for buffer in own.packed:
            if buffer not in self._constants:
                depth = batch * self._is_for_each_batch(buffer)
                depths = depths | {buffer: depth}
                panel = {self._shared[buffer][1]: own.width}
                found.append(self._copies(buffer).at(nest, depth, min(shared, depth), panel))
        return [self.stage.nest(nest, len(tile), shared, depths, own.packed), *found]

    def copies_for_each_batch(self, plan: Any) -> bool:
        return any(map(self._is_for_each_batch, plan.packed))

    def _is_for_each_batch(self, buffer: Buffer) -> bool:
        return buffer not in self._constants and used_vars(self._shared[buffer][0]) >= {*self._link.rows[:-1]}

    def apply(self, sch: Schedule, block: BlockRV, plan: Any, batch: list[LoopRV]) -> None:
        own = _own_loops(sch, block)
        rows, row_in_tile = sch.split(own[self._row], [None, plan.height])
        columns, lane = sch.split(own[self._column], [None, plan.width])
        terms, blocks = [own[var] for var in self._terms], list[LoopRV]()
        if plan.terms < self._terms[-1].extent:
            *blocks, terms[-1] = sch.split(terms[-1], [None, plan.terms])
        sch.reorder(*blocks, columns, rows, *terms, row_in_tile, lane)
        sch.annotate(block, patterns.TILED, "SRSRS")
        for buffer in plan.packed:
            access, dim = self._shared[buffer]
            with attempt(sch):
                copy = panels.pack(
                    sch, block, buffer, [(dim, plan.width)], panels.reading_order(self._link.definition, access)
                )
                if batch and self._is_for_each_batch(buffer):
                    sch.compute_at(copy, batch[-1], preserve_unit_loops=True)
        widening.convert_ahead(sch, block, self._column, ())
        sch.unroll(row_in_tile)
        sch.vectorize(lane)


def _within(choose: Choose, link: int, name: str, options: Sequence[Any], usual: Any) -> Any:
    return choose(f"{link}.{name}", options, usual)


def _place(sch: Schedule, links: dict[BlockRV, Link], whole: set[BlockRV], tile: LoopRV, row: LoopRV | None) -> None:
    """Compute each stage for the tile. Given its `row` loop, all but the `whole` ones run one row at a time."""
    (last, _), *producers = links.items()
    by_row, row = row is not None, None if last in whole else row
    for block, link in producers:
        consumers = [refind(sch.cursor(block).root, other) for other in finding.consumers(sch.cursor(block))]
        if row and block not in whole and all(sch.get(row) in consumer.loops for consumer in consumers):
            sch.compute_at(block, row, preserve_unit_loops=True)
            continue
        sch.compute_at(block, tile, preserve_unit_loops=True)
        if by_row and block not in whole:
            row = _own_loops(sch, block)[link.rows[-1]]


def _own_loops(sch: Schedule, block: BlockRV) -> dict[Var, LoopRV]:
    """For each axis of a placed stage, the innermost loop that moves it."""
    values, around = sch.get(block).axis_values, sch.get_loops(block)
    return {var: loop for loop in around for var, value in values.items() if loop.value in value.vars}


def _pad_rows(sch: Schedule, block: BlockRV, link: Link) -> None:
    element = stage.element(link.definition) or ()
    if len(element) > 1 and element[-2].atom is link.rows[-1]:
        pad_crowded_rows(sch, block)
