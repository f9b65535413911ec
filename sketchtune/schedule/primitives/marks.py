"""Primitives that mark a loop or block, and the check that no other primitive makes a mark unsafe."""

import json
from dataclasses import replace
from typing import Any

from sketchtune.analysis import stage
from sketchtune.analysis.access import Access
from sketchtune.analysis.dataflow import dataflow
from sketchtune.analysis.dependence import carries, written_in
from sketchtune.ir.expr import Buffer
from sketchtune.ir.stmt import Attrs, Block, For, LoopKind, walk
from sketchtune.schedule.primitives.cursor import Cursor, find
from sketchtune.schedule.primitives.loops import reduce_freely

THREADS = (*(f"{name}.{axis}" for name in ("blockIdx", "threadIdx", "vthread") for axis in "xyz"), "vthread")
CONCURRENT = ("parallel", "vectorized", "thread_binding")


def mark(at: Cursor, kind: LoopKind, thread: str | None = None) -> Block:
    """for i in range(8)  ->  for i in parallel(8), or vectorized, unroll or thread_binding."""
    if kind == "thread_binding" and thread not in THREADS:
        raise at.refusal(f"cannot be bound to {thread!r}; the thread axes are {', '.join(THREADS)}")
    if kind in CONCURRENT and (buffer := _carrier(at, thread)):
        raise at.refusal(
            f"has iterations that may meet at an element of {buffer.name}, so they cannot run at once; "
            "choose a spatial loop, or rfactor a reduction first"
        )
    return at.replace(replace(at.loop, kind=kind, thread=thread))


def _carrier(at: Cursor, thread: str | None, before: Cursor | None = None) -> Buffer | None:
    """Return a buffer through which a loop carries a dependence. A reduction across `threadIdx` does not count.

    Buffers whose accesses are the same as they were `before` are skipped.
    """
    var = at.loop.var
    if var.extent == 1:
        return None
    for buffer, found in written_in(at.loop).items():
        if before and _uses(before, buffer) == _uses(at, buffer):
            continue
        # A cache is private to most loops, and that is the quicker proof.
        if dataflow(at.scope.definition).is_private(buffer, var) or not carries(at.loop, found):
            continue
        is_stage = (block := found[0].block) and stage.commutes(block.definition)  # Threads cannot share a tile's sum.
        if not (thread and thread.startswith("threadIdx") and is_stage and reduce_freely(at, found, [var])):
            return buffer
    return None


def _uses(at: Cursor, buffer: Buffer) -> list[Access]:
    return [access._replace(block=None) for access in dataflow(at.scope.definition).accesses(buffer)]


def check_marks(before: Block, after: Block) -> None:
    """Refuse a change that gives a dependence to a loop whose iterations run at once."""
    unchanged = set(before.definition.body)
    for loop in walk(tuple(stmt for stmt in after.definition.body if stmt not in unchanged)):
        if isinstance(loop, For) and loop.kind in CONCURRENT:
            old, new = find(before, loop.var), find(after, loop.var)
            if not (old and new) or old.loop is loop:
                continue
            if (buffer := _carrier(new, loop.thread, old)) and not _carrier(old, loop.thread):
                raise old.refusal(f"runs its iterations at once, and they would meet in {buffer.name}; mark it later")


def annotate(at: Cursor, key: str, value: Any) -> Block:
    try:
        value = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        raise at.refusal(f"cannot hold {value!r}; an annotation is a number, a string or a list of them") from None
    return _with_attrs(at, {**attrs_of(at), key: value})


def unannotate(at: Cursor, key: str) -> Block:
    if key not in attrs_of(at):
        raise at.refusal(f"has no annotation {key!r}; it has {list(attrs_of(at))}")
    return _with_attrs(at, {name: value for name, value in attrs_of(at).items() if name != key})


def attrs_of(at: Cursor) -> Attrs:
    return at.loop.attrs if isinstance(at.path[-1], For) else at.definition.attrs


def _with_attrs(at: Cursor, attrs: Attrs) -> Block:
    if isinstance(at.path[-1], For):
        return at.replace(replace(at.loop, attrs=attrs))
    return at.redefine(replace(at.definition, attrs=attrs))
