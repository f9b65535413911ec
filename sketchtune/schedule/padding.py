"""Padding a program with ranges to their upper ends, so that primitives and rules only ever see constant extents.

    for i, k in T.grid(n, m):                for i, k in T.grid(512, 64):
        S[i] += A[i, k]                ->        S[i] += A[i, k] if k < m else 0

What the padded program computes beyond the sizes never reaches a result within them, so any legal schedule of it is
right at every size. A parameter keeps its real extents as `sizes`. Lowering clips its accesses to those, and skips the
work that then goes unread.
"""

from dataclasses import replace

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access, accesses, facts_of, view_loads
from sketchtune.analysis.constants import LAYOUT_FREE, layout_free
from sketchtune.analysis.region import least, stays_in_bounds
from sketchtune.analysis.symbolic import implied
from sketchtune.errors import Error
from sketchtune.ir import ops
from sketchtune.ir.edits import branch, redirect
from sketchtune.ir.expr import Buffer, Expr, Load, Op, Region
from sketchtune.ir.index import MEMORY, ZERO, Index, Padded, Symbolic, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import all_expressions, is_fixed, real_shape
from sketchtune.ir.stmt import Block, Body, Definition, For, If, Stmt, Store, definitions, walk
from sketchtune.ir.trips import has_loaded_trips
from sketchtune.language.func import PrimFunc

Sizes = dict[Var, Index]  # for each padded loop or axis, how many of its iterations are real


def padded(func: PrimFunc) -> PrimFunc:
    """Return the padded form of a function whose sizes all have ranges."""
    if (key := (padded, func.buffers)) not in func.root.memo:
        padder = _Padder(func)
        func.root.memo[key] = tuple(map(padder.buffer, func.buffers)), padder.padded_root(func.root)
    buffers, root = func.root.memo[key]
    # A weight with a ranged shape cannot be packed ahead of the call that gives its size.
    marks = [at for at, buffer in enumerate(func.buffers) if buffer in layout_free(func) and not buffers[at].sizes]
    attrs = {**func.attrs, LAYOUT_FREE: marks} if LAYOUT_FREE in func.attrs else func.attrs
    return replace(func, buffers=buffers, root=root, attrs=attrs, scheduled_from=func.original)


class _Padder(Rewrite):
    def __init__(self, func: PrimFunc) -> None:
        super().__init__(on_load=lambda load: load)  # With no hook, a block that has no padded buffer is skipped.
        self.values: dict[Var, Index] = {}
        self.shapes: dict[Buffer, tuple[Index, ...]] = {}  # the real ones, of the padded buffers
        allocated = [buffer for own in definitions((Block(func.root),)) for buffer in own.allocs]
        for old in (*func.buffers, *allocated):
            if any(isinstance(extent, Symbolic) for extent in old.shape):
                if old.strides:
                    raise Error(f"{old.name} has both strides and a size with a range; leave one of them out")
                sizes = real_shape(old) if old in func.buffers else None
                self.buffers[old] = replace(old, shape=_bounds(old.shape), sizes=sizes)
                self.shapes[self.buffers[old]] = real_shape(old)

    def padded_root(self, root: Definition) -> Definition:
        new = self.definition(root)
        if not (self.values or self.buffers):  # It is padded already, and its schedule may rely on the padding.
            return root
        return replace(new, body=self._masked(self._checked(new.body), {}))

    def _padded(self, var: Var) -> Var:
        if not isinstance(var.extent, Symbolic):
            return var
        new = Padded(var.name, _bounds((var.extent,))[0], var.extent.size)
        self.values[var] = new.index
        return new

    def stmt(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, For):
            return replace(stmt, var=self._padded(stmt.var), body=self.body(stmt.body))
        return super().stmt(stmt)

    def region(self, region: Region) -> Region:
        return replace(super().region(region), sizes=_bounds(region.sizes))

    def definition(self, old: Definition) -> Definition:
        axes = tuple(replace(axis, var=self._padded(axis.var)) for axis in old.axes)
        new = replace(super().definition(old), axes=axes)
        views = {view: replace(view, shape=_bounds(view.shape)) for view in new.views}
        return Rewrite(buffers=views).definition(new) if views else new

    def _checked(self, body: Body) -> Body:
        """Check against the real extent each index that data may take beyond it. Lowering knows only the bound."""

        def is_at_risk(access: Access, dim: int) -> bool:
            index, size = access.indices[dim], self.shapes[access.buffer][dim]
            real = tuple(var.size - 1 - var.index for var in access.loops if isinstance(var, Padded))
            is_steered = MEMORY in index.vars or not access.certain
            return bool(size.terms) and is_steered and least(size - 1 - index, access.facts + real) < 0

        found = [access for access in accesses(body) if access.buffer in self.shapes]
        at_risk = [(a, dim) for a in found for dim in range(len(a.indices)) if is_at_risk(a, dim)]
        risky = {(a.buffer, dim) for a, dim in at_risk}
        # Where only loaded indices are at risk, as a gather's are, the others are spared.
        always = {(a.buffer, dim) for a, dim in at_risk if MEMORY not in a.indices[dim].vars or _binds_data(body)}

        def checked(element: Load) -> Load:
            sizes = self.shapes.get(element.buffer, ())
            indices = [
                ops.index(ops.op("in_range", index, sizes[dim]))
                if (element.buffer, dim) in (risky if MEMORY in index.vars else always)
                else index
                for dim, index in enumerate(element.indices)
            ]
            return Load(element.buffer, tuple(indices))

        return redirect(checked).body(body) if risky else body

    def _masked(self, body: Body, around: Sizes) -> Body:
        """Keep the padding of the loops `around` from doing harm. A block is masked inside, and stays a stage."""
        return tuple(new for stmt in body for new in self._masked_statement(stmt, around))

    def _masked_statement(self, stmt: Stmt, around: Sizes) -> Body:
        if isinstance(stmt, Block) and stmt.definition.axes:
            return (self._masked_block(stmt, around),)
        if isinstance(stmt, For):
            inside = around | {stmt.var: stmt.var.size} if isinstance(stmt.var, Padded) else around
            starts_empty = any(_may_be_empty(each, inside) for each in walk(stmt.body) if isinstance(each, Block))
            if starts_empty or all(isinstance(inner, For | Block) for inner in stmt.body):
                return (replace(stmt, body=self._masked(stmt.body, inside)),)
            guard = _real(self._harmful(stmt.body, inside))
            return (replace(stmt, body=branch(guard, self._masked(stmt.body, {}))),)
        guard = _real(self._harmful((stmt,), around))
        if isinstance(stmt, If):
            stmt = If(stmt.condition, self._masked(stmt.body, {}), self._masked(stmt.orelse, {}))
        elif isinstance(stmt, Block):
            stmt = replace(stmt, definition=replace(stmt.definition, body=self._masked(stmt.definition.body, {})))
        return branch(guard, (stmt,))

    def _masked_block(self, block: Block, around: Sizes) -> Block:
        own = block.definition
        own = replace(own, init=self._masked(own.init, {}), body=self._masked(own.body, {}))
        block = replace(block, definition=own)
        harmful, axes = (
            self._harmful((block,), around),
            {binding.atom: var for var, binding in block.axis_values.items()},
        )
        # The init must run even if there is no term, and a stage must write all its elements.
        store, stray = stage.sole_store(own), self._stray((block,), around)
        reducer = store and stage.is_reduction(own) and stage.reducer(store)
        is_formula = store and stage.is_complete(own) and not any(ops.loaded(each.value) for each in _stores(own.init))
        inner = stage.bound_loops(block)[1].union(harmful.keys() - stray.keys() if is_formula else ()) & axes.keys()
        masks = _real({axes[var]: size for var, size in harmful.items() if var in inner})
        guard = (*_real({var: size for var, size in harmful.items() if var not in inner}), *block.guard)
        if (sizes := _may_be_empty(block, around)) and (lenient := _letting_init_run(block, guard, sizes)) != guard:
            guard, masks = lenient, [*masks, *(ops.op("lt", 0, size) for size in sizes)]
        mask = ops.all_of(masks)
        if store and reducer and stage.element(own) is not None:  # A scatter would still check its index.
            term = ops.op("if_then_else", mask, reducer[1], stage.identity(reducer[0], reducer[1].dtype))
            body: Body = (replace(store, value=ops.op(reducer[0], Load(store.buffer, store.indices), term)),)
        elif store and not stage.is_reduction(own):
            body = (replace(store, value=ops.op("if_then_else", mask, store.value, ops.const(0, store.buffer.dtype))),)
        else:
            body = branch([mask], own.body)
        return Block(own if mask == ops.TRUE else replace(own, body=body), block.bindings, guard)

    def _stray(self, body: Body, around: Sizes) -> Sizes:
        """The loops whose padding may write an element that is real."""
        stores = [access for access in accesses(body) if access.write]

        def stays_in_padding(store: Access, var: Var) -> bool:
            sides = zip(store.indices, self.shapes.get(store.buffer, ()))
            return stays_in_bounds(store) and any((i - size - var.index + around[var]).lo >= 0 for i, size in sides)

        return {var: size for var, size in around.items() if not all(stays_in_padding(each, var) for each in stores)}

    def _harmful(self, body: Body, around: Sizes) -> Sizes:
        """The loops whose padding may not run this body: it could write what is real, fail a check, or never end."""
        has_checks = any(isinstance(expr, Op) and expr.name in ops.CHECKS for expr in all_expressions(body))
        has_views = any(isinstance(stmt, Block) and view_loads(stmt.definition) for stmt in walk(body))
        is_unsafe = has_checks or has_views or has_loaded_trips(body) or not all(map(stays_in_bounds, accesses(body)))
        return around if is_unsafe else self._stray(body, around)


def _may_be_empty(block: Block, around: Sizes) -> list[Index]:
    """The sizes of those reduction loops of a block that may have no iteration. Its init runs all the same."""
    return [size for var, size in around.items() if var in stage.summed_loops(block) and size.lo < 1]


def _letting_init_run(block: Block, guard: tuple[Expr, ...], sizes: list[Index]) -> tuple[Expr, ...]:
    """Weaken the conditions on a reduction's loops, so that its first iteration passes if one of the sizes is 0."""
    loops = sorted(stage.summed_loops(block), key=lambda var: var.name)
    first, is_full = Rewrite(dict.fromkeys(loops, ZERO)), tuple(size - 1 for size in sizes)

    def weakened(condition: Expr) -> Expr:
        if ops.variables(condition).isdisjoint(loops) or first.expr(condition) == ops.TRUE:
            return condition
        match facts_of(condition):
            case (fact,), True if is_fixed(start := first.index(fact)) and implied(start, is_full):
                return ops.op("le", start - fact, ops.op("max", start, 0))
        is_empty = ops.op("not", ops.all_of(ops.op("lt", 0, size) for size in sizes))
        return ops.op("or", ops.all_of([is_empty, *(ops.op("eq", var.index, 0) for var in loops)]), condition)

    return tuple(map(weakened, guard))


def _binds_data(body: Body) -> bool:
    return any(MEMORY in value.vars for stmt in walk(body) if isinstance(stmt, Block) for value in stmt.bindings)


def _stores(body: Body) -> list[Store]:
    return [stmt for stmt in walk(body) if isinstance(stmt, Store)]


def _real(sizes: Sizes) -> list[Expr]:
    return list(ops.conjuncts(ops.all_of(ops.op("lt", var.index, size) for var, size in sizes.items())))


def _bounds(extents: tuple[int, ...]) -> tuple[int, ...]:
    """A size whose range is only 0 is padded to 1, so that a reduction over it still runs its init."""
    return tuple(max(int(extent), 1) if isinstance(extent, Symbolic) else extent for extent in extents)
