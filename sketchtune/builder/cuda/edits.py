"""The tree edits that the CUDA passes are made of, beside those of `builder/tree.py`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps

from sketchtune.builder.cuda.kernels import kernels_of
from sketchtune.builder.tree import Pass, map_bodies, with_body
from sketchtune.ir.edits import scope
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Body, For, Stmt
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target


def kernel_pass(change: Callable[[For, Target], For]) -> Pass:
    """Turn a function that rewrites one kernel into a pass over a program. Kernels that end up empty are dropped."""

    @wraps(change)
    def run(func: PrimFunc, target: Target) -> PrimFunc:
        workspace, kernels = kernels_of(func)
        return with_body(func, scope(workspace, tuple(new for old in kernels if (new := change(old, target)).body)))

    return run


def flat_map(body: Body, change: Callable[[Stmt], Body]) -> Body:
    return tuple(new for stmt in body for new in change(stmt))


def map_children(stmt: Stmt, change: Callable[[Stmt], Body]) -> Body:
    """Replace each statement directly in `stmt`. A top-down rewrite calls this for what it leaves alone."""
    return map_bodies(stmt, lambda body: flat_map(body, change))


def serial(loop: For) -> For:
    return replace(loop, kind="serial", thread=None)


def in_loops(loops: Sequence[For], body: Body) -> Body:
    """`body` inside copies of these loops, the first outermost. An empty body gets none."""
    for loop in reversed(loops) if body else ():
        body = (replace(loop, body=body),)
    return body


def unrolled(variables: Sequence[Var], body: Body) -> Body:
    """`body` inside unrolled loops, the first outermost. A variable of extent 1 gets no loop."""
    return in_loops([For(var, (), "unroll") for var in variables if var.extent > 1], body)


def phase(thread: Var, body: Body, **attrs: bool) -> Body:
    """A loop over the threads of a block, in which none needs anything from another."""
    return (For(thread, body, "thread_binding", "threadIdx.x", attrs),) if body else ()
