"""The device operations that lowering adds to the tree, as `Extern` calls. A user's own are refused earlier.

Most name a function of prelude.cuh that wraps one PTX instruction. Arguments of type `Index` become template arguments.
"""

from collections.abc import Mapping

from sketchtune.builder.flatten_buffers import real_strides
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr, Extern, Load
from sketchtune.ir.index import ZERO, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import real_shape
from sketchtune.ir.stmt import Body, Evaluate, Stmt, Store, walk

BARRIER, SYNC_WARP = "__syncthreads", "sync_warp"
SHUFFLE = "shuffle_down"  # (value, distance, the threads in the block): the value of a later thread of the warp
SHUFFLE_XOR = "shuffle_xor"  # (value, bit): the value of the lane that differs in this bit; whole warps take part
COMBINE = "combine"  # (operator, value, thread axis, count): a cross-thread reduction, which a later pass writes out
LOAD_VECTOR, STORE_VECTOR, COPY_ASYNC = "load_vector", "store_vector", "copy_async"  # (width, to, from)
COMMIT_COPIES = "commit_copies"  # closes a group of `cp.async` copies
WAIT_FOR_COPIES = "wait_for_copies"  # (n): until no more than the n latest groups are under way
LDMATRIX, MMA, WGMMA = "ldmatrix", "mma_sync", "wgmma_async"
WGMMA_RS = "wgmma_from_registers"  # with A in registers
WGMMA_OPERAND = "wgmma_operand"  # (A): keeps the compiler from making such an A after the fence
WGMMA_FENCE, WGMMA_COMMIT, WGMMA_WAIT = "wgmma_fence", "wgmma_commit", "wgmma_wait"
PROXY_FENCE = "proxy_fence"  # makes a thread's writes to shared memory visible to `wgmma` and TMA
MBARRIER_INIT, MBARRIER_ARRIVE, MBARRIER_WAIT = "mbarrier_init", "mbarrier_arrive", "mbarrier_wait"
MBARRIER_EXPECT = "mbarrier_expect"  # (bytes, mbarrier): arrives, and has the phase wait for so many bytes from TMA
TMA_LOAD = "tma_load"  # (to, mbarrier, map, *start)
TMA_STORE, TMA_COMMIT, TMA_WAIT = "tma_store", "tma_commit", "tma_wait"
TENSOR_MAP = "tensor_map"  # (first element, *shape, *strides, *box), each from the innermost dimension


def call(name: str, *args: Expr) -> Evaluate:
    return Evaluate(Extern(name, args, "int32"))


def is_call(stmt: Stmt, name: str) -> bool:
    return isinstance(stmt, Store | Evaluate) and isinstance(stmt.value, Extern) and stmt.value.name == name


def calls(body: Body, *names: str) -> list[Extern]:
    """The calls of these operations in `body`. Each is a statement's value or, for a tensor map, an argument of one."""
    values = [stmt.value for stmt in walk(body) if isinstance(stmt, Store | Evaluate)]
    found = [expr for value in values if isinstance(value, Extern) for expr in (value, *value.args)]
    return [expr for expr in found if isinstance(expr, Extern) and expr.name in names]


def tma_operands(buffer: Buffer, element: Load, sides: Mapping[Var, int], corner: Rewrite) -> list[Expr]:
    """The tensor map and the start of a box. `element`, in a view of `buffer`, crosses the box along `sides`."""
    view = element.buffer
    box = [next((size for var, size in sides.items() if var in index.vars), 1) for index in element.indices]
    dims = [dim for dim in reversed(range(len(box))) if view.shape[dim] * box[dim] > 1]
    facts = (sizes[dim] for sizes in (real_shape(view), real_strides(view), [*map(Index, box)]) for dim in dims)
    tensor_map = Extern(TENSOR_MAP, (Load(buffer, (ZERO,) * len(buffer.shape)), *facts), "int32")
    return [tensor_map, *(ops.cast(corner.index(element.indices[dim]), "int32") for dim in dims)]
