"""Give the work on fragments to the lanes that hold them. In the tree a warp is one thread; here it gets threadIdx.x.

    for i, j in grid(16, 16):                   for lane in threadIdx.x(32):
        C[i, j] = sums[i, j] + bias[j]    ->        for piece, within in grid(4, 2):
                                                        C[row, column] = sums[piece * 2 + within] + bias[column]

So an init or an epilogue is ordinary code. Only two kinds of nest become instructions: one that is annotated as such,
and a plain copy from shared memory into an operand, which is `ldmatrix`. A reduction along the rows gets shuffles.
"""

from dataclasses import replace

from sketchtune.analysis import stage
from sketchtune.analysis.dependence import carried
from sketchtune.analysis.launch import STORE_SLOTS, bound_loops, bound_to
from sketchtune.analysis.stores import NestedStore, nested_stores
from sketchtune.builder.cuda import ptx
from sketchtune.builder.cuda.edits import flat_map, in_loops, kernel_pass, map_children, phase, unrolled
from sketchtune.builder.cuda.fragments import LANES_PER_LINE, PIECES, FragmentLayout, layout_of, registers_of
from sketchtune.builder.cuda.kernels import allocated, used
from sketchtune.builder.cuda.row_reductions import reduced_across_lanes
from sketchtune.errors import Error
from sketchtune.ir import ops
from sketchtune.ir.annotations import INSTRUCTION
from sketchtune.ir.edits import branch, redirect, scope
from sketchtune.ir.expr import Buffer, Expr, Extern, Load
from sketchtune.ir.index import MEMORY, ZERO, Index, Var, value_of
from sketchtune.ir.instructions import FRAGMENT_LANES, MATRIX_A, MATRIX_B
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Block, Body, For, If, Stmt, Store, loops_in
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.intrinsics import instruction_operands
from sketchtune.target import Target


def check_instructions(func: PrimFunc, target: Target) -> PrimFunc:
    """Check each tensorized nest against its instruction. This runs while buffers have their declared shapes."""
    for loop in loops_in(func.root.body):
        if INSTRUCTION in loop.attrs:
            instruction_operands(loop, target.features)
            if bound := bound_loops((loop,), ""):
                raise Error(f"loop {bound[0].var} is part of the instruction {loop.attrs[INSTRUCTION]}; do not bind it")
    return func


@kernel_pass
def spread_fragments(kernel: For, target: Target) -> For:
    fragments = [buffer for buffer in allocated(kernel.body) if buffer.scope in FRAGMENT_LANES]
    if not fragments:
        return kernel
    body = flat_map(kernel.body, _Spread(fragments).statement)
    widest = max(bound_loops(body, "threadIdx.x"), key=lambda loop: loop.extent)
    for fragment in fragments:
        if (lanes := FRAGMENT_LANES[fragment.scope]) != widest.extent:
            raise Error(
                f"{fragment.name} lies across {lanes} threads, but the kernel has {widest.extent} along "
                f"threadIdx.x; keep that axis at {lanes}, and bind further warps to threadIdx.y"
            )
    return replace(kernel, body=body)


class _Spread:
    def __init__(self, fragments: list[Buffer]) -> None:
        self.registers = {fragment: registers_of(fragment) for fragment in fragments}

    def statement(self, stmt: Stmt) -> Body:
        if isinstance(stmt, Block):
            own = (self.registers.get(buffer, buffer) for buffer in stmt.definition.allocs)
            return scope(own, flat_map(stmt.definition.body, self.statement))
        if not (touched := sorted(buffer.name for buffer in used((stmt,)) & self.registers.keys())):
            return (stmt,)
        if bound_to(stmt, "threadIdx.x"):
            raise Error(
                f"loop {stmt.var} is bound to threadIdx.x, the axis that {touched[0]} lies across; bind warps to "
                "threadIdx.y, and leave the loops over a fragment serial"
            )
        if isinstance(stmt, For) and INSTRUCTION in stmt.attrs:
            return self.multiply(next(nested_stores((stmt,))))
        if isinstance(stmt, For | Store) and _is_perfect(stmt):
            (site,) = nested_stores((stmt,))
            held = [load for load in _elements(site) if load.buffer in self.registers]
            fragment = max(held, key=lambda load: len(load.indices) > 1)
            over = _loops_over(fragment, site)
            if isinstance(stmt, Store) or (over and stmt in over):
                return self.as_ldmatrix(site, over) or self.share_out(site, fragment, over)
        if isinstance(stmt, If) and self.registers.keys() & ops.loaded(stmt.condition):
            raise _uneven(touched[0])
        return map_children(stmt, self.statement)

    def first_register(self, corner: Load, further: int = 0) -> Load:
        """A lane's first register, or a `further` one, of the fragment's tile that starts at `corner`."""
        lane, indices = layout_of(corner.buffer).holder(corner.indices)
        if lane != ZERO or indices[-1] != ZERO:
            raise _uneven(corner.buffer.name)
        return Load(self.registers[corner.buffer], (*indices[:-1], Index(further)))

    def multiply(self, site: NestedStore) -> Body:
        _, columns, _ = site.loops
        corner = Rewrite({loop.var: ZERO for loop in site.loops})
        c, *others = dict.fromkeys(_elements(site))
        a, b = sorted(others[:2], key=lambda load: columns.var in ops.variables(load))
        a, b, c = (Load(load.buffer, corner.indices(load.indices)) for load in (a, b, c))
        layout = layout_of(c.buffer)
        if a.buffer not in self.registers:
            return _in_lanes(layout, _update(self.first_register(c), ptx.WGMMA, Index(columns.extent), a, b))
        if b.buffer not in self.registers:
            operands = Index(columns.extent), self.first_register(a), b
            return _in_lanes(layout, _update(self.first_register(c), ptx.WGMMA_RS, *operands))
        halves = [
            _update(
                self.first_register(c, piece * layout.run),
                ptx.MMA,
                self.first_register(a),
                self.first_register(b, piece * layout_of(b.buffer).run),
            )
            for piece in (0, PIECES // 2)
        ]
        return _in_lanes(layout, *halves)

    def as_ldmatrix(self, site: NestedStore, over: list[For | None] | None) -> Body:
        """The nest as `ldmatrix`; empty unless it copies whole tiles of an operand from aligned shared tiles."""
        fragment, source = site.store.buffer, site.store.value
        if (
            fragment.scope not in (MATRIX_A, MATRIX_B)
            or not isinstance(source, Load)
            or source.buffer.scope != "shared"
        ):
            return ()
        layout, loops = layout_of(fragment), [loop for loop in over or () if loop]
        if (
            site.conditions
            or len(loops) < 2
            or len(site.loops) > 2
            or MEMORY in ops.variables(sum(source.indices, ZERO))
        ):
            return ()
        if any(loop.extent % size for loop, size in zip(loops, layout.tile)) or len(source.indices) < 2:
            return ()
        is_crossed = loops[0].var in source.indices[-1].vars
        order = list(zip(loops, layout.tile))[:: -1 if is_crossed else 1]
        starts = (
            *source.indices[:-2],
            *(index - loop.var.index for index, (loop, _) in zip(source.indices[-2:], order)),
        )
        if any(loop.var in start.vars for loop in loops for start in starts):
            return ()
        if any(start % size != ZERO for start, (_, size) in zip(starts[-2:], order)):
            return ()
        tiles = [Var(loop.var.name, loop.extent // size) for loop, size in zip(loops, layout.tile)]
        corner = Rewrite({loop.var: value_of(tile) * size for loop, tile, size in zip(loops, tiles, layout.tile)})
        target = self.first_register(Load(fragment, corner.indices(site.store.indices)))
        load = Extern(ptx.LDMATRIX, (Index(layout.by_columns), Index(is_crossed), corner.expr(source)), fragment.dtype)
        return _in_lanes(layout, *unrolled(tiles, (Store(target.buffer, target.indices, load),)))

    def share_out(self, site: NestedStore, fragment: Load, over: list[For | None] | None) -> Body:
        """Rewrite a nest over a fragment so that each lane runs the iterations for its own elements."""
        layout = layout_of(fragment.buffer)
        is_matrix, result = len(fragment.indices) > 1, site.store.buffer
        reducer = (
            stage.reducer(site.store) if is_matrix and result in self.registers and len(result.shape) == 1 else None
        )
        if not over or any(carried(loop) for loop in (over[:1] if reducer else over) if loop):
            raise _uneven(fragment.buffer.name)
        lane, piece = Var("lane", layout.lanes), Var("piece", PIECES if is_matrix else 2)
        within = Var("within", layout.run if is_matrix else 1)
        values, inside, tiles = dict[Var, Index](), list[Expr](), list[Var]()
        if len(result.shape) == 1 and result in self.registers:
            if is_matrix and not reducer:  # The copies of a row would differ.
                raise _uneven(result.name)
        elif not is_matrix:
            inside.append(ops.op("eq", lane.index % LANES_PER_LINE, 0))  # One copy of a row writes it out.
        for loop, size, place in zip(over, layout.tile, layout.element(lane.index, piece.index, value_of(within))):
            var = loop.var if loop else Var("only", 1)
            tiles.append(Var(var.name, -(-var.extent // size)))
            values[var] = value_of(tiles[-1]) * size + place
            inside.append(ops.op("lt", values[var], var.extent))

        def held(load: Load) -> Load:
            if load.buffer.scope == "local":
                raise Error(
                    f"{load.buffer.name} is local to one thread, but is used with {fragment.buffer.name}, which lies "
                    'across a warp; inline it, or give it the scope "shared"'
                )
            if load.buffer not in self.registers:
                return load
            # Without a loop, the guard leaves only the lanes at the tile's edge, where this offset is zero.
            offsets = [ZERO if loop else value for loop, value in zip(over, values.values())]
            place = [index + offset for index, offset in zip(load.indices[-2:], offsets)]
            if len(load.indices) == 1:
                holder, indices = layout_of(load.buffer).row_holder(place[0], lane.index % LANES_PER_LINE)
            else:
                holder, indices = layout_of(load.buffer).holder((*load.indices[:-2], *place))
            if holder != lane.index:
                raise _uneven(load.buffer.name)
            return Load(self.registers[load.buffer], indices)

        body = redirect(held, values=values).body(branch(site.conditions, (site.store,)))
        hints = {key: value for loop in over if loop for key, value in loop.attrs.items() if key == STORE_SLOTS}
        if body := unrolled([within], branch(inside, body)):
            body = unrolled(tiles, (For(piece, body, "unroll", attrs=hints),))
        body = in_loops([loop for loop in site.loops if loop not in over], body)
        return phase(lane, reduced_across_lanes(body, self.registers[result], reducer[0]) if reducer else body)


def _is_perfect(stmt: Stmt) -> bool:
    """Whether this is one store, under nothing but unbound loops and guards."""
    match stmt:
        case For(body=(inner,), thread=None) if INSTRUCTION not in stmt.attrs:
            return _is_perfect(inner)
        case If(body=(inner,), orelse=()):
            return _is_perfect(inner)
    return isinstance(stmt, Store)


def _elements(site: NestedStore) -> list[Load]:
    """The element that a store writes, then the elements that it and its conditions load."""
    loads = [expr for expr in all_expressions(branch(site.conditions, (site.store,))) if isinstance(expr, Load)]
    return [Load(site.store.buffer, site.store.indices), *loads]


def _loops_over(fragment: Load, site: NestedStore) -> list[For | None] | None:
    """The loops over a fragment's rows and columns, from a tile's start. None stands for the first row or column."""
    found: list[For | None] = []
    for index, size in zip(fragment.indices[-2:], layout_of(fragment.buffer).tile):
        starts = {loop: index - loop.var.index if loop else index for loop in (None, *site.loops)}
        fitting = [loop for loop, start in starts.items() if start % size == ZERO and not (loop and loop in found)]
        if not fitting:
            return None
        found.append(fitting[0])
    return found


def _uneven(name: str) -> Error:
    return Error(
        f"the threads of a warp cannot share out a use of the fragment {name}; go through its rows and its columns in "
        "two serial loops around one store, from the start of a tile, with each element on its own"
    )


def _update(sums: Load, name: str, *operands: Expr) -> Store:
    """An instruction in the form of a store to its accumulator, so that later passes see what it writes."""
    return Store(sums.buffer, sums.indices, Extern(name, operands, sums.dtype))


def _in_lanes(layout: FragmentLayout, *body: Stmt) -> Body:
    return phase(Var("lane", layout.lanes), body)
