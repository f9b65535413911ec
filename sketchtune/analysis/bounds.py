"""Static bounds checks: a program is refused if an access leaves its buffer whatever the data."""

from dataclasses import replace

from sketchtune.analysis.access import Access, accesses
from sketchtune.analysis.region import may_leave, stays_in_bounds, value_outside
from sketchtune.analysis.uses import instances, uses
from sketchtune.errors import BoundsError
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Op
from sketchtune.ir.flatten import flatten
from sketchtune.ir.function import Function
from sketchtune.ir.index import ZERO
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Block, Definition, For, If, Stmt, definitions


def check_bounds(func: Function) -> None:
    """Refuse a function with an access that is certain to happen and to leave its buffer."""
    undecided = set()
    for access in every_access(func):
        for dim, (index, extent) in enumerate(zip(access.indices, access.buffer.shape)):
            if not may_leave(index, extent, access.facts):
                continue
            if not access.certain or any(isinstance(part, Op) for part in ops.subexpressions(index)):
                undecided.add((access.buffer, dim))
            elif (value := value_outside(index, extent, access.facts)) is not None:
                raise _out_of_bounds(access, dim, value)
    for use in uses(flatten(func.root.body)) if undecided else ():
        for dim, (index, extent) in enumerate(zip(use.indices, use.buffer.shape)):
            if (use.buffer, dim) in undecided and use.is_static and may_leave(index, extent, use.access().facts):
                for (values,), _ in instances(
                    use._replace(time=ZERO), [index]
                ):  # After a while loop it would overflow.
                    if (outside := values[(values < 0) | (values >= extent)]).size:
                        raise _out_of_bounds(use.access(), dim, outside[0])


def may_overrun(func: Function) -> Buffer | None:
    """Return a buffer or view with an access that cannot be proved in bounds, if there is one."""
    return next((access.buffer for access in every_access(func) if not stays_in_bounds(access)), None)


def every_access(func: Function) -> list[Access]:
    """The accesses to parameters, allocations and views, each with what is known where it happens."""
    found = accesses(_Exposed(detach_views=False).body(func.root.body))
    if any(each.views for each in (func.root, *definitions(func.root.body))):
        found += accesses(_Exposed(detach_views=True).definition(func.root).body)
    return [a._replace(facts=(*a.facts, *(side for zero in a.only_at_zero for side in (zero, -zero)))) for a in found]


def _out_of_bounds(access: Access, dim: int, value: int) -> BoundsError:
    culprit = f"block {access.block.name}" if access.block else "the program"
    return BoundsError(
        f"{culprit} {'writes' if access.write else 'reads'} {access.buffer.name} out of bounds: index {dim} reaches "
        f"{value}, but the shape is {access.buffer.shape}; correct the index or the shape, or guard the access with "
        "if_then_else"
    )


class _Exposed(Rewrite):
    """Drops blocks' allocations, whose accesses `accesses` would leave out. May make each view a buffer of its own."""

    def __init__(self, detach_views: bool) -> None:
        super().__init__()
        self.detach_views = detach_views

    def stmt(self, stmt: Stmt) -> Stmt:
        return super().stmt(stmt) if self.buffers or isinstance(stmt, For | If | Block) else stmt

    def definition(self, old: Definition) -> Definition:
        self.buffers |= {view: replace(view, window=None) for view in old.views if self.detach_views}
        init, body = self.body(old.init), self.body(old.body)
        changed = old.allocs or (init, body) != (old.init, old.body)
        return replace(old, init=init, body=body, allocs=()) if changed else old
