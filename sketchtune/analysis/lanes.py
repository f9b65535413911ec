"""Uniformity: what differs between the iterations of an independent loop, were they the lanes of a vector."""

from sketchtune.analysis.stores import nested_stores
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Expr
from sketchtune.ir.index import MEMORY, Var
from sketchtune.ir.stmt import Body, For
from sketchtune.ir.trips import trips_of


class Varying:
    """The written buffers whose values differ between lanes, in a body whose only blocks are scopes."""

    def __init__(self, lane: Var, body: Body) -> None:
        self.lane, self.buffers = lane, set[Buffer]()
        stores, count = list(nested_stores(body)), -1
        while count < len(self.buffers):
            count = len(self.buffers)
            for store, _, conditions in stores:
                if any(map(self.varies, (store.value, *store.indices, *conditions))):
                    self.buffers.add(store.buffer)

    def varies(self, expr: Expr) -> bool:
        return self.lane in ops.variables(expr) or not self.buffers.isdisjoint(ops.loaded(expr))

    def has_own_trips(self, loop: For) -> bool:
        """Whether data decide for each lane how often it runs a loop."""
        _, starts, stops, condition, _ = trips_of(loop)
        return any(MEMORY in ops.variables(each) and self.varies(each) for each in (*starts, *stops, condition))
