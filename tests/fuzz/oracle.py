"""A second oracle: the text of a random program, run by Python itself on NumPy's scalars.

It shares nothing with the parser, the IR or the evaluator, so it shows a mistake that those have in common.
"""

import ast
from itertools import product
from types import SimpleNamespace

import numpy as np


class _AsPython(ast.NodeTransformer):
    """Only blocks, and a choice that evaluates one side alone, mean something else in Python."""

    def visit_With(self, node):
        self.generic_visit(node)
        text = [ast.unparse(stmt) for stmt in node.body]
        reduced = [line.partition(" =")[0] for line in text if "T.axis.reduce" in line]
        for stmt in node.body:
            if isinstance(stmt, ast.If):  # the init
                stmt.test = ast.parse(" and ".join(f"{axis} == 0" for axis in reduced), mode="eval").body
        guards = [stmt.value.args[0] for stmt, line in zip(node.body, text) if line.startswith("T.where")]
        body = [stmt for stmt, line in zip(node.body, text) if not line.startswith("T.where")]
        return ast.If(guards[0] if guards else ast.Constant(True), body, [])

    def visit_Call(self, node):
        self.generic_visit(node)
        return ast.IfExp(*node.args) if ast.unparse(node.func) in ("T.if_then_else", "T.Select") else node


T = SimpleNamespace(
    prim_func=lambda function: function,
    Buffer=lambda shape, dtype: None,
    alloc_buffer=np.zeros,
    grid=lambda *extents: product(*map(range, extents)) if len(extents) > 1 else range(*extents),
    axis=SimpleNamespace(spatial=lambda extent, value: value, reduce=lambda extent, value: value),
    Cast=lambda dtype, value: np.asarray(value).astype(dtype)[()],
    parallel=range,
    vectorized=range,
    unroll=range,
    max=max,
    min=min,
    **{name: np.dtype(name).type for name in ("float32", "float64", "int32", "int64")},
)


def run_as_python(script, *arrays):
    names = {"T": T}
    exec(compile(ast.fix_missing_locations(_AsPython().visit(ast.parse(script))), "<program>", "exec"), names)
    names["main"](*arrays)
