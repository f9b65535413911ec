"""Shrink each intermediate to the box that is touched within its scope, and lay it out as `storage_align` asked."""

from dataclasses import replace

from sketchtune.analysis.access import accesses, writes
from sketchtune.analysis.dependence import by_buffer
from sketchtune.analysis.region import aligned_strides, touched
from sketchtune.builder.tree import map_outermost, with_body
from sketchtune.errors import Error
from sketchtune.ir.annotations import ALIGNMENT
from sketchtune.ir.edits import redirect, scope
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import Index
from sketchtune.ir.stmt import Block, Body, Stmt, walk
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

Alignments = dict[tuple[Buffer, int], tuple[int, int]]  # the stride of this axis is `offset` modulo `factor`


def note_alignments(func: PrimFunc, target: Target) -> PrimFunc:
    """Move what `storage_align` asked for to the function: blocks are opened before buffers are shrunk."""
    found: Alignments = {}
    for block in walk(func.root.body):
        if isinstance(block, Block) and (entries := block.definition.attrs.get(ALIGNMENT)):
            written = writes(block.definition)
            for entry in entries if isinstance(entries, list | tuple) else [entries]:
                match entry:
                    case [int(i), int(axis), int(factor), int(offset)] if 0 <= i < len(written) and factor > 0:
                        found[written[i], axis % max(len(written[i].shape), 1)] = factor, offset
                    case _:
                        wanted = "[write buffer index, axis, factor, offset]"
                        raise Error(f"{ALIGNMENT} of block {block.name} holds {entry!r}, which is not {wanted}")
    return replace(func, attrs={**func.attrs, "alignments": found})


def shrink_buffers(func: PrimFunc, target: Target) -> PrimFunc:
    aligned: Alignments = func.attrs["alignments"]
    moved: dict[Buffer, tuple[Buffer, tuple[Index, ...]]] = {}

    def in_box(element: Load) -> Load:
        if element.buffer not in moved:
            return element
        small, starts = moved[element.buffer]
        return Load(small, tuple(index - start for index, start in zip(element.indices, starts)))

    def shrink(block: Stmt) -> Body | None:
        if not isinstance(block, Block):
            return None
        found = by_buffer(accesses(block.definition.body))
        used = [buffer for buffer in block.definition.allocs if buffer in found]
        for buffer in used:
            box = touched(found[buffer], set())
            strides = aligned_strides(buffer, box.sizes, aligned)
            moved[buffer] = Buffer(buffer.name, box.sizes, buffer.dtype, buffer.scope, strides), box.starts
        return scope((moved[buffer][0] for buffer in used), map_outermost(block.definition.body, shrink))

    return with_body(func, redirect(in_box).body(map_outermost(func.root.body, shrink)))
