"""Tied embeddings: a table that is gathered from, and that a product also has as its weights, is held once.

A product's kernel would pack a copy of its own. Instead the table is cut into panels here, and both read those:

    table[token, k],  weights[k, n]      ->      panels[token // 64, k, token % 64],  panels[n // 64, k, n % 64]
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from sketchtune.analysis.constants import LAYOUT_FREE
from sketchtune.ir import dtypes
from sketchtune.ir.annotations import STREAMED
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer, Expr, Load
from sketchtune.ir.index import MEMORY, Var
from sketchtune.models.formulas import Call, Formula, Program, Step, substituted
from sketchtune.models.graph import derived
from sketchtune.runtime.model.pages import zero_pages

PANEL = 64  # columns: the width of the widest register tile, and a multiple of the usual others
LEAST_BYTES = 1 << 20  # A smaller table is not worth a product that cannot choose its own layout.


def share_tables(program: Program) -> tuple[Program, set[Buffer]]:
    """Return the program with each tied table in panels, and the buffers of those."""
    formulas = [step for step in program.steps if isinstance(step, Formula)]
    loads = [(f, load) for f in formulas for load in f.loads if _is_large_matrix(load.buffer, program)]
    tables = dict.fromkeys(load.buffer for _, load in loads if MEMORY in load.indices[0].vars)
    weights = dict.fromkeys(
        load.buffer for f, load in loads if [index.atom for index in load.indices] == [*f.reduce_axes, *f.axes[-1:]]
    )
    constants, shared = dict(program.constants), set()
    elements: dict[Buffer, tuple[tuple[Var, Var], Load]] = {}
    for table in tables:
        if tied := [other for other in weights if _is_transpose(other, table, program)]:
            row, column = Var("row", table.shape[0]), Var("column", table.shape[1])
            panels = Buffer(table.name, (-(-row.extent // PANEL), column.extent, PANEL), table.dtype)
            constants[panels] = derived(_in_panels, constants[table])
            element = Load(panels, (row.index // PANEL, column.index, row.index % PANEL))
            elements |= {table: ((row, column), element)} | dict.fromkeys(tied, ((column, row), element))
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


def _is_large_matrix(buffer: Buffer, program: Program) -> bool:
    is_free = buffer in program.constants and buffer not in program.exposed
    return is_free and len(buffer.shape) == 2 and dtypes.is_float(buffer.dtype) and buffer.nbytes >= LEAST_BYTES


def _is_transpose(weights: Buffer, table: Buffer, program: Program) -> bool:
    """Whether the bits are the same. Some exporters write the transpose as a tensor of its own."""
    if (weights.shape[::-1], weights.dtype) != (table.shape, table.dtype):
        return False
    a, b = (program.constants[buffer]().view(f"u{table.itemsize}") for buffer in (weights, table))
    if a.T.__array_interface__ == b.__array_interface__:
        return True
    return all(np.array_equal(a.T[row : row + PANEL], b[row : row + PANEL]) for row in range(0, len(b), PANEL))


def _in_panels(table: Array) -> Array:
    shape = -(-len(table) // PANEL), table.shape[1], PANEL
    panels = zero_pages(shape[0] * shape[1] * PANEL * table.itemsize).view(table.dtype).reshape(shape)
    for panel, start in zip(panels, range(0, len(table), PANEL)):
        rows = table[start : start + PANEL]
        panel[:, : len(rows)] = rows.T
    return panels
