"""The primitive that cuts a loop into consecutive loops."""

from collections.abc import Sequence
from dataclasses import replace

from sketchtune.ir.index import Index, Symbolic, Var
from sketchtune.ir.resize import Resize
from sketchtune.ir.sizes import extent_of, size_of
from sketchtune.ir.stmt import Block, Definition, For, Stmt
from sketchtune.schedule.primitives.cursor import Cursor, child_blocks
from sketchtune.schedule.primitives.loops import plain_and_bounded


def loop_partition(at: Cursor, factors: Sequence[int | None]) -> tuple[Block, list[Var]]:
    """for i in range(70): f(i)      ->      for i0 in range(2): f(i0)
                                          for i1 in range(64): f(i1 + 2)
                                          for i2 in range(4): f(i2 + 66)

    As in TVM, each new loop is in a block of its own, and one more block holds these.
    """  # fmt: skip
    loop, known = plain_and_bounded(at.loop), [factor for factor in factors if factor is not None]
    if len(factors) - len(known) > 1 or min(known, default=0) <= 0:
        raise at.refusal(f"cannot be cut into {list(factors)}: give positive lengths, and at most one None")
    if sum(known) >= loop.extent:
        raise at.refusal(f"has {loop.extent!r} iterations, and {known} leave none; the last loop takes the rest")
    factors = factors if None in factors else [*factors, None]
    if isinstance(loop.extent, Symbolic) and factors[-1] is not None:
        raise at.refusal(f"runs to {loop.extent!r}, so the loop that takes the rest must be the last; put None there")
    stem = "_".join([*(block.name for block in child_blocks(loop.body)[:1]), loop.var.name])
    parts, blocks, start = list[Var](), list[Block](), 0
    for number, factor in enumerate(factors):
        parts.append(var := Var(f"{loop.var.name}{number}", factor or extent_of(size_of(loop.extent) - sum(known))))
        part = For(var, _Copy(loop.var, var.index + start, var.name).body(loop.body))
        blocks.append(Block(Definition(f"{stem}{number}_partition", (), (part,))))
        start += var.extent
    return at.replace(Block(Definition(f"{stem}_common", (), tuple(blocks)))), parts


class _Copy(Resize):
    """Copies the body of a loop for some of its iterations, with new blocks."""

    def __init__(self, var: Var, value: Index, suffix: str) -> None:
        super().__init__({var: value})
        self.suffix = suffix

    def stmt(self, stmt: Stmt) -> Stmt:
        new = super().stmt(stmt)
        if not isinstance(new, Block):
            return new
        own = new.definition
        is_past_init = any(axis.reduce and binding.lo > 0 for axis, binding in zip(own.axes, new.bindings))
        own = replace(own, name=f"{own.name}_{self.suffix}", init=() if is_past_init else own.init, identity=object())
        return replace(new, definition=own)
