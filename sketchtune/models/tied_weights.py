"""Tied embeddings: a table that is gathered from, and that a product also has as its weights, is held once.

A product's kernel would pack a copy of its own. Instead the table is cut into panels here, and both read those:

    table[token, k],  weights[k, n]      ->      panels[token // 64, k, token % 64],  panels[n // 64, k, n % 64]

A quantised table is one of bytes and one of scales. For a product of integers, four bytes of a row stay together, as
a lane of a dot product takes them: `panels[n // 64, k // 4, n % 64, k % 4]`.
"""

from collections.abc import Collection
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from sketchtune.analysis.constants import LAYOUT_FREE
from sketchtune.analysis.quantised import LANE_BYTES
from sketchtune.ir import dtypes
from sketchtune.ir.annotations import STREAMED
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import MEMORY, Var, ravel
from sketchtune.models.formulas import Call, Formula, Program, Step, substituted
from sketchtune.models.graph import derived
from sketchtune.runtime.model.pages import zero_pages

PANEL = 64  # columns: the width of the widest register tile, and a multiple of the usual others
LEAST_BYTES = 1 << 20  # A smaller table is not worth a product that cannot choose its own layout.


class Weights(NamedTuple):
    """A constant as a product reads it."""

    buffer: Buffer
    dim: int  # that the product's columns run along, which are a table's rows
    word: int  # elements of a row that the product takes at once


def share_tables(program: Program) -> tuple[Program, set[Buffer]]:
    """Return the program with each tied table in panels, and the buffers of those."""
    formulas = [step for step in program.steps if isinstance(step, Formula)]
    loads = [(f, load) for f in formulas for load in f.loads if _is_large(load.buffer, program)]
    gathers = (load for _, load in loads if len(load.indices) == 2 and MEMORY in load.indices[0].vars)
    weights = dict.fromkeys(filter(None, (_as_weights(formula, load, program) for formula, load in loads)))
    constants, shared = dict(program.constants), set()
    elements: dict[Buffer, tuple[list[Var], Load]] = {}
    for table in dict.fromkeys(load.buffer for load in gathers):
        if tied := [each for each in weights if _is_tied(each, table, program)]:
            (rows, length), word = table.shape, tied[0].word
            shape = -(-rows // PANEL), length // word, PANEL, word
            panels = Buffer(table.name, shape if word > 1 else shape[:-1], table.dtype)
            constants[panels] = derived(np.reshape, derived(_in_panels, constants[table], shape), panels.shape)
            elements |= {each.buffer: _element(each, panels, word) for each in (Weights(table, 0, word), *tied)}
            shared.add(panels)

    def from_panels(load: Load) -> Expr:
        return substituted(load, load.buffer, *elements[load.buffer]) if load.buffer in elements else load

    steps = [
        step.with_loads(from_panels) if isinstance(step, Formula) and elements.keys() & step.inputs else step
        for step in program.steps
    ]
    return replace(program, steps=steps, constants=constants), shared


def read_in_place(program: Program, shared: Collection[Buffer]) -> Program:
    """Keep the kernels from packing these constants, and let them prefetch from the one copy."""

    def marked(step: Step) -> Step:
        if not isinstance(step, Call) or not (own := [at for at, b in enumerate(step.inputs) if b in shared]):
            return step
        free = [at for at in step.func.attrs[LAYOUT_FREE] if at not in own]
        return replace(step, func=step.func.with_attr(LAYOUT_FREE, free).with_attr(STREAMED, own))

    return replace(program, steps=list(map(marked, program.steps)))


def _is_large(buffer: Buffer, program: Program) -> bool:
    return buffer in program.constants and buffer not in program.exposed and buffer.nbytes >= LEAST_BYTES


def _as_weights(formula: Formula, load: Load, program: Program) -> Weights | None:
    """Describe a load of floats at `[k, n]`, or one of levels or scales at `[n, block of k, ...]`."""
    (first, *rest), buffer, terms = load.indices, load.buffer, formula.reduce_axes
    if [index.atom for index in load.indices] == [*terms, *formula.axes[-1:]] and len(rest) == 1:
        return Weights(buffer, 1, 1) if dtypes.is_float(buffer.dtype) else None
    if rest and first.atom in formula.axes[-1:] and all(index.vars <= {*terms} for index in rest):
        activations = (other for other in formula.inputs if other not in program.constants)
        is_on_bytes = buffer.itemsize == 1 and any(other.itemsize == 1 for other in activations)
        return Weights(buffer, 0, LANE_BYTES if is_on_bytes and buffer.shape[-1] % LANE_BYTES == 0 else 1)
    return None


def _is_tied(weights: Weights, table: Buffer, program: Program) -> bool:
    """Whether the bits are the same. Some exporters write the transpose as a tensor of its own."""
    own, rows = weights.buffer, table.shape[0]
    if (own.shape[weights.dim], own.nbytes, own.dtype) != (rows, table.nbytes, table.dtype):
        return False
    a, b = (program.constants[buffer]().view(f"u{table.itemsize}") for buffer in (own, table))
    a = np.moveaxis(a, weights.dim, 0).reshape(table.shape)
    if a.__array_interface__ == b.__array_interface__:
        return True
    return all(np.array_equal(a[row : row + PANEL], b[row : row + PANEL]) for row in range(0, rows, PANEL))


def _element(weights: Weights, panels: Buffer, word: int) -> tuple[list[Var], Load]:
    """Return a variable for each dimension of a buffer, and where the panels have that element."""
    axes = [Var(f"i{dim}", extent) for dim, extent in enumerate(weights.buffer.shape)]
    row, rest = axes[weights.dim].index, [var for var in axes if var is not axes[weights.dim]]
    column = ravel([var.index for var in rest], tuple(var.extent for var in rest))
    return axes, Load(panels, (row // PANEL, column // word, row % PANEL, column % word)[: len(panels.shape)])


def _in_panels(table: Array, shape: tuple[int, ...]) -> Array:
    panels = zero_pages(prod(shape) * table.itemsize).view(table.dtype).reshape(shape)
    for panel, start in zip(panels, range(0, len(table), PANEL)):
        rows = table[start : start + PANEL]
        panel[:, : len(rows)] = rows.reshape(len(rows), -1, shape[-1]).swapaxes(0, 1)
    return panels
