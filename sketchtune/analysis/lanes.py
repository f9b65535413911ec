"""Uniformity: what differs between the iterations of an independent loop, were they the lanes of a vector."""

from sketchtune.analysis.stores import nested_stores
from sketchtune.ir import ops
from sketchtune.ir.edits import guarded
from sketchtune.ir.expr import Buffer, Expr
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.stmt import Body, For, walk

ENDLESS = 1 << 40


class Varying:
    """The written buffers whose values differ between lanes, in a body whose only blocks are scopes."""

    def __init__(self, lane: Var, body: Body) -> None:
        self.lane, self.body, self.buffers = lane, body, set[Buffer]()
        stores, count = list(nested_stores(body)), -1
        while count < len(self.buffers):
            count = len(self.buffers)
            for store, _, conditions in stores:
                if any(map(self.varies, (store.value, *store.indices, *conditions))):
                    self.buffers.add(store.buffer)

    def varies(self, expr: Expr) -> bool:
        return self.lane in ops.variables(expr) or not self.buffers.isdisjoint(ops.loaded(expr))

    @property
    def has_counts(self) -> bool:
        """Whether lanes would differ in how often they run a loop."""
        for loop in (stmt for stmt in walk(self.body) if isinstance(stmt, For)):
            for condition in filter(self.varies, guarded(loop.body)[0]):
                is_count = any(
                    isinstance(side, Index) and side.coefficient(loop.var) for side in ops.children(condition)
                )
                if (is_count and MEMORY in ops.variables(condition)) or loop.extent > ENDLESS:
                    return True
        return False
