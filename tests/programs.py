"""Small programs that tests schedule, and the check that a schedule computes what NumPy does."""

import numpy as np

import sketchtune
from sketchtune import te


def matmul(m=12, n=10, k=14, relu=False):
    a, b, r = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B"), te.reduce_axis((0, k), name="k")
    c = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], axis=r), name="C")
    return te.create_prim_func([a, b, te.compute((m, n), lambda i, j: te.max(c[i, j], 0), name="D") if relu else c])


def two_stages(n=70, m=None):
    a = te.placeholder((n,), name="A")
    b = te.compute((n,), lambda i: a[i] * 2, name="B")
    return te.create_prim_func([a, te.compute((n if m is None else m,), lambda i: b[i] + 1, name="C")])


def row_sums(m=5, n=70):
    a, k = te.placeholder((m, n), name="A"), te.reduce_axis((0, n), name="k")
    return te.create_prim_func([a, te.compute((m,), lambda i: te.sum(a[i, k], axis=k), name="S")])


def inputs_of(func, seed=0):
    """Small integers, so that sums are exact in any order."""
    rng = np.random.default_rng(seed)
    return [rng.integers(-4, 5, p.shape).astype(p.dtype) for p in func.params if p.role != "output"]


def assert_computes(sch, formula, *inputs):
    """The built kernel and the evaluator both give `formula(*inputs)` for the scheduled program."""
    inputs = inputs or inputs_of(sch.original)
    expected = formula(*inputs)
    np.testing.assert_array_equal(sketchtune.build(sch)(*inputs), expected)
    np.testing.assert_array_equal(sketchtune.evaluate(sch.func, *inputs), expected)


def extents(sch, block):
    return [sch.get(loop).extent for loop in sch.get_loops(block)]


def sized_matmul():
    """A product whose rows and terms are counted by the symbolic sizes m and k."""
    return matmul(te.var("m"), 6, te.var("k"))


def assert_multiplies_at_any_size(sch):
    kernel = sketchtune.build(sch.func.specialize(m=range(20), k=range(20)))
    for m, k in (19, 19), (0, 3), (3, 0), (8, 4), (1, 1), (5, 9):
        a, b = inputs_of(matmul(m, 6, k))
        np.testing.assert_array_equal(kernel(a, b), a @ b)
