"""Primitives that change how an intermediate buffer is stored."""

from dataclasses import replace

from sketchtune.ir import dtypes, ops
from sketchtune.ir.annotations import ALIGNMENT
from sketchtune.ir.expr import Buffer, Expr, Load, Op
from sketchtune.ir.index import Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Store, definitions
from sketchtune.schedule.index_map import IndexMap
from sketchtune.schedule.primitives import caches, marks, moving
from sketchtune.schedule.primitives.cursor import Cursor, refind


def set_scope(at: Cursor, position: int, scope: str) -> Block:
    buffer = _intermediate(at, position)
    return _everywhere(at.root, Rewrite(buffers={buffer: replace(buffer, scope=scope)}))


def unsafe_set_dtype(at: Cursor, position: int, dtype: str) -> Block:
    """B[i] = x;  y = B[i]  ->  B[i] = float16(x);  y = float32(B[i])"""
    buffer = _intermediate(at, position)
    return _everywhere(at.root, Rewrite(buffers={buffer: _retyped(at, buffer, dtype)}))


def hoist_cast(at: Cursor, position: int, dtype: str) -> Block:
    """B[i] = x;  y = float32(B[i])  ->  B[i] = float32(x);  y = B[i]"""
    buffer = _intermediate(at, position)
    rewrite = _WithoutCasts(at, buffer, _retyped(at, buffer, dtype))
    if _has_region(at.root, buffer):
        raise at.refusal(f"writes {buffer.name}, whose type a view or an intrinsic relies on")
    return _everywhere(at.root, rewrite)


class _WithoutCasts(Rewrite):
    def __init__(self, at: Cursor, old: Buffer, new: Buffer) -> None:
        super().__init__(buffers={old: new})
        self.at, self.old, self.new = at, old, new

    def expr(self, expr: Expr) -> Expr:
        dtype = self.new.dtype
        match expr:
            case Op("cast", (Load(self.old, indices),), self.new.dtype):
                return Load(self.new, self.indices(indices))
            case Op("cast", (Op(name, (test, *sides), self.old.dtype),), self.new.dtype) if name in ops.CHOICES:
                return ops.op(name, self.expr(test), *(self.expr(ops.cast(side, dtype)) for side in sides))
            case Load(self.old):
                raise self.at.refusal(
                    f"writes {self.old.name}, which is also read without a cast to {dtype}; "
                    "give the readers that cast it a copy with cache_read"
                )
        return super().expr(expr)


def storage_align(at: Cursor, position: int, axis: int, factor: int, offset: int) -> Block:
    """Ask lowering for a stride of `k * factor + offset` along an axis, once the buffer has been shrunk."""
    rank = len(_intermediate(at, position).shape)
    if not -rank <= axis < rank or factor <= 0 or offset < 0:
        raise at.refusal(f"writes {rank} axes; give one of them, a positive factor and an offset of at least 0")
    kept = [entry for entry in at.definition.attrs.get(ALIGNMENT, []) if entry[:2] != [position, axis % rank]]
    return marks.annotate(at, ALIGNMENT, [*kept, [position, axis % rank, factor, offset % factor]])


def transform_layout(at: Cursor, side: str, position: int, index_map: IndexMap) -> tuple[Block, Block | None]:
    """B[i, j]  ->  B[j // 16, i, j % 16], everywhere. Callers keep a parameter's layout, so it gets a copy first."""
    buffer, root, copy = caches.buffer_at(at, side, position), at.root, None
    axes = [Var("axis", extent) for extent in buffer.shape]
    shape = moving.layout_shape(at, index_map([var.index for var in axes]), axes)
    if _owner(at, buffer) is None:
        root, copy = (caches.cache_read if side == "read" else caches.cache_write)(at, position, buffer.scope, ())
        buffer = caches.buffer_at(refind(root, copy), "write" if side == "read" else "read", 0)
    if _has_region(root, buffer):
        raise at.refusal(f"{side}s {buffer.name}, whose layout a view or an intrinsic relies on")
    new = replace(buffer, shape=shape, strides=None)

    def moved(indices: tuple[Index, ...]) -> tuple[Index, ...]:
        return index_map(ops.bounds_checked(indices, buffer.shape))

    rewrite = Rewrite(
        buffers={buffer: new},
        on_load=lambda load: Load(new, moved(load.indices)) if load.buffer is new else load,
        on_store=lambda store: Store(new, moved(store.indices), store.value) if store.buffer is new else store,
    )
    return _everywhere(root, rewrite), copy


def _owner(at: Cursor, buffer: Buffer) -> Block | None:
    return next((stmt for stmt in at.path if isinstance(stmt, Block) and buffer in stmt.definition.allocs), None)


def _intermediate(at: Cursor, position: int) -> Buffer:
    buffer = caches.buffer_at(at, "write", position)
    if _owner(at, buffer) is None:
        raise at.refusal(f"writes {buffer.name}, a parameter, which stays as the caller has it; cache_write it first")
    return buffer


def _retyped(at: Cursor, buffer: Buffer, dtype: str) -> Buffer:
    if dtype not in dtypes.DTYPES:
        raise at.refusal(f"cannot write {dtype!r}; the types are {', '.join(dtypes.DTYPES)}")
    return replace(buffer, dtype=dtype)


def _has_region(root: Block, buffer: Buffer) -> bool:
    return any(region.buffer is buffer for each in definitions((root,)) for region in each.regions)


def _everywhere(root: Block, rewrite: Rewrite) -> Block:
    return Block(rewrite.definition(root.definition))
