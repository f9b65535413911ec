"""The width of vector loops, and rough measures of code size and of work.

Sizes count operations on one native vector. A multiply-add into memory is six: three loads, two operators and a store.
"""

from math import ceil

from sketchtune.builder.cpu.elementary import FUNCTIONS
from sketchtune.builder.tree import STRAIGHT_LINE, stores_in
from sketchtune.builder.vectors import in_register
from sketchtune.ir import ops
from sketchtune.ir.expr import Expr, Extern, Load, Op
from sketchtune.ir.index import Index, Var
from sketchtune.ir.stmt import Body, For, Store, loops_in, substatements
from sketchtune.ir.trips import usual_trips
from sketchtune.target import Target

FUNCTION_SIZE = 20  # about the instructions of `exp`
DOT_PRODUCT_SIZE = 5  # as a multiply-add with its loads
SCATTERED_LANE_SIZE = 3  # an address, a load or a store, and a move between the lane and a scalar

# Each step of a polynomial, or of a lane's own loop, waits for the last, and the processor looks too few instructions
# ahead to find the next vector's. So those of this many registers are interleaved.
INTERLEAVED = 4
MAX_LANES = 64  # a mask must fit in an integer

WORK_PER_THREAD = 8192  # makes a thread worth starting: about the microsecond that handing over costs


def lanes(loop: For, target: Target) -> int:
    """How many iterations of a vector loop are emitted as one vector, which may be several registers wide."""
    names = {op.name for store in stores_in(loop.body) for op in ops.subexpressions(store.value) if isinstance(op, Op)}
    native = in_register(loop, target)
    is_chain = not names.isdisjoint(FUNCTIONS) or loops_in(loop.body)
    return native if not is_chain else max(min(native * INTERLEAVED, MAX_LANES), native)


def trips(loop: For, target: Target) -> int:
    return -(-loop.extent // lanes(loop, target)) if loop.kind == "vectorized" else loop.extent


def code_size(body: Body, target: Target) -> int:
    return _size(body, target, STRAIGHT_LINE)


def work(body: Body, target: Target) -> int:
    return _size(body, target, (*STRAIGHT_LINE, "serial", "parallel"))


def threads(loop: For, target: Target) -> int:
    """How many threads a parallel loop is worth, at the usual sizes."""
    return max(min(target.cores, loop.extent, work((loop,), target) // WORK_PER_THREAD), 1)


def least_share(loop: For, target: Target) -> int:
    """How many iterations of a parallel loop are worth a thread."""
    return -(-WORK_PER_THREAD // max(work(loop.body, target), 1))


def _size(body: Body, target: Target, repeated: tuple[str, ...], lane: Var | None = None, width: int = 1) -> int:
    emitted: set[Expr] = set()  # the emitter reuses what neighbouring stores have in common

    def access(index: Index) -> int:
        regular = all(lane not in atom.vars or (atom is lane and step == 1) for atom, step in index.terms)
        return 1 if regular else SCATTERED_LANE_SIZE * width

    def operations(expr: Expr) -> int:
        if expr in emitted:
            return 0
        emitted.add(expr)
        if isinstance(expr, Op):
            return (FUNCTION_SIZE if expr.name in ops.MATH else 1) + sum(map(operations, expr.args))
        if isinstance(expr, Extern):
            return DOT_PRODUCT_SIZE
        return access(expr.indices[0]) if isinstance(expr, Load) else 0

    total = 0
    for stmt in body:
        if isinstance(stmt, Store):
            total += access(stmt.indices[0]) + operations(stmt.value)
        elif isinstance(stmt, For) and stmt.kind == "vectorized":
            native = min(in_register(stmt, target), stmt.extent)
            total += -(-stmt.extent // native) * _size(stmt.body, target, repeated, stmt.var, native)
        else:
            times = 1
            if isinstance(stmt, For) and stmt.kind in repeated:
                times = stmt.extent if stmt.kind in STRAIGHT_LINE else ceil(usual_trips(stmt))
            total += times * _size(substatements(stmt), target, repeated, lane, width)
    return total
