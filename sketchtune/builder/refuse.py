"""Refuse, before lowering starts, the programs that parse and print but cannot be built."""

from sketchtune.analysis.constants import layout_free
from sketchtune.analysis.runnable import require_runnable
from sketchtune.errors import Error
from sketchtune.ir.annotations import INTRINSIC, REQUIRES
from sketchtune.ir.expr import Extern
from sketchtune.ir.sizes import all_expressions, require_bounded
from sketchtune.ir.stmt import Block, For, walk
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def refuse_unbuildable(func: PrimFunc, target: Target) -> None:
    require_bounded(func.original)
    layout_free(func)
    require_features(func, target)
    body = (Block(func.root),)
    for expr in all_expressions(body):
        if isinstance(expr, Extern):
            raise Error(f"{func.name} calls the unknown intrinsic {expr.name}; write it with loads, stores and math")
    for stmt in walk(body):
        if isinstance(stmt, For) and stmt.kind == "thread_binding" and target.kind == "cpu":
            raise Error(f"loop {stmt.var} is bound to {stmt.thread}, which a CPU lacks; make it parallel or serial")
    require_runnable(func)


def require_features(func: PrimFunc, target: Target) -> None:
    """Refuse a tensor intrinsic that needs what the target lacks."""
    for block in walk((Block(func.root),)):
        if isinstance(block, Block) and (needed := block.definition.attrs.get(REQUIRES)):
            for feature in map(str, needed if isinstance(needed, list) else [needed]):
                if feature not in target.features:
                    raise Error(
                        f"intrinsic {block.definition.attrs.get(INTRINSIC, block.name)!r} needs the feature {feature}, "
                        f"which {target} lacks; choose another intrinsic or target. This one has "
                        + ", ".join(sorted(target.features))
                    )
