"""What parses and prints but cannot be built is refused before lowering starts."""

from sketchtune.builder.tree import expressions
from sketchtune.errors import Error
from sketchtune.ir.constants import layout_free
from sketchtune.ir.expr import Extern
from sketchtune.ir.func import PrimFunc
from sketchtune.ir.stmt import Block, For, walk
from sketchtune.ir.validate import check_bounds, require_concrete
from sketchtune.target import Target


def refuse_unbuildable(func: PrimFunc, target: Target) -> None:
    require_concrete(func)
    layout_free(func)
    body = (Block(func.root),)
    for expr in expressions(body):
        if isinstance(expr, Extern):
            raise Error(f"{func.name} calls the unknown intrinsic {expr.name}; write it with loads, stores and math")
    for stmt in walk(body):
        if isinstance(stmt, For) and stmt.kind == "thread_binding" and target.kind == "cpu":
            raise Error(f"loop {stmt.var} is bound to {stmt.thread}, which a CPU lacks; make it parallel or serial")
    check_bounds(func)
