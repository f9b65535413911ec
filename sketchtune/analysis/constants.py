"""Constant weights: the parameters that `layout_free_buffers` marks, and the work on them that is done only once."""

from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from sketchtune.analysis.access import accesses, view_loads
from sketchtune.analysis.roles import params_of
from sketchtune.errors import Error
from sketchtune.ir.expr import Buffer
from sketchtune.ir.function import Function
from sketchtune.ir.sizes import uses_sizes
from sketchtune.ir.stmt import Body, Stmt, memoised

LAYOUT_FREE = "layout_free_buffers"
F = TypeVar("F", bound=Function)


def layout_free(func: Function) -> tuple[Buffer, ...]:
    """Return the parameters that are marked as constant, in order. A mark that names no input is an error."""
    marks = func.attrs.get(LAYOUT_FREE, [])
    if marks == []:
        return ()
    inputs = {position: param.name for position, param in enumerate(params_of(func)) if param.role == "input"}
    choices = ", ".join(f"{position} for {name}" for position, name in inputs.items()) or "it has none"
    fix = f"give a list of the positions of inputs of {func.name}: {choices}"
    if not isinstance(marks, list) or any(type(mark) is not int for mark in marks):
        raise Error(f"{LAYOUT_FREE} is {marks!r}; {fix}")
    for mark in marks:
        if mark not in range(len(params_of(func))):
            raise Error(f"{LAYOUT_FREE} holds {mark}, and there is no parameter at that position; {fix}")
        if mark not in inputs:
            raise Error(
                f"{LAYOUT_FREE} holds {mark}, but {params_of(func)[mark].name} is written, so not constant; {fix}"
            )
    return tuple(buffer for position, buffer in enumerate(func.buffers) if position in marks)


def prepared(func: Function) -> Body:
    """The top-level statements that depend on the marked parameters alone, and so can run ahead of all calls."""
    marked = layout_free(func)
    if not marked or view_loads(func.root):
        return ()
    varying = set(func.buffers).difference(marked)
    once = tuple(stmt for stmt in func.root.body if not uses_sizes(stmt))
    while True:
        read_so_far: set[Buffer] = set()
        for stmt in func.root.body:
            reads, writes = _touched(stmt)
            if stmt in once:
                varying |= read_so_far.intersection(writes)  # moved ahead, it would change what a call has read
            else:
                varying.update(writes)
                read_so_far.update(reads)
        kept = tuple(stmt for stmt in once if all(map(varying.isdisjoint, _touched(stmt))))
        if kept == once:
            return once
        once = kept


def constant_buffers(func: Function) -> set[Buffer]:
    """The layout-free parameters, and what is computed from them alone. Packing those is free."""
    return {*layout_free(func), *(access.buffer for access in accesses(prepared(func)) if access.write)}


class Phases(NamedTuple, Generic[F]):
    """The part of a program that runs once, and the rest. Both take its parameters, then the packed buffers."""

    prepare: F
    run: F


def phases(func: F) -> Phases[F]:
    """Split a program in two. Pickled kernels hold the packed buffers, so their choice and order must never change."""
    once = prepared(func)
    rest = tuple(stmt for stmt in func.root.body if stmt not in once)
    written = dict.fromkeys(buffer for stmt in once for buffer in _touched(stmt).writes)
    packed = [buffer for buffer in written if any(buffer in _touched(stmt).reads for stmt in rest)]
    allocs = tuple(buffer for buffer in func.root.allocs if buffer not in packed)
    roots = (replace(func.root, body=body, allocs=allocs) for body in (once, rest))
    return Phases(*(replace(func, buffers=(*func.buffers, *packed), root=root) for root in roots))


class _Touched(NamedTuple):
    reads: list[Buffer]
    writes: list[Buffer]


@memoised
def _touched(stmt: Stmt) -> _Touched:
    found = accesses((stmt,))
    return _Touched([a.buffer for a in found if not a.write], [a.buffer for a in found if a.write])
