"""Schedules written by hand, for the tests of CUDA code."""

import numpy as np

import sketchtune
from sketchtune import Schedule, Target, te
from sketchtune.analysis.launch import PIPELINE_STAGES

SM_90 = Target("cuda", arch="sm_90")


def build(program, target=SM_90):
    return sketchtune.build(sketchtune.parse(program) if isinstance(program, str) else program, target)


def sketches_with(func, target, *words):
    """The sketches whose usual schedule has all these words in its trace."""
    traces = {sketch: str(sketch.apply({}).trace) for sketch in sketchtune.design_space(func, target)}
    return [sketch for sketch, trace in traces.items() if all(word in trace for word in words)]


def whole_numbers(func, seed=0):
    """Inputs on which sums of products are exact in any order, and no term is 0."""
    rng = np.random.default_rng(seed)
    return [rng.choice([-3, -2, -1, 1, 2, 3], p.shape).astype(p.dtype) for p in func.params if p.role != "output"]


def matmul(m=64, n=64, k=64, *, depth=8, vector=4, stages=None, padded=False):
    """Blocks of 32 by 32 outputs, with 2 virtual threads in each of 64 threads, which fetch their tiles together."""
    a, b, r = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B"), te.reduce_axis((0, k), name="k")
    c = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], axis=r), name="C")
    sch = Schedule(te.create_prim_func([a, b, c]))
    write = sch.cache_write("C", 0, "local")
    i, j, r = sch.get_loops("C")
    (i0, i1, i2, i3), (j0, j2, j3) = sch.split(i, [None, 2, 8, 2]), sch.split(j, [None, 8, 4])
    r0, r1 = sch.split(r, [None, depth])
    sch.reorder(i0, j0, i1, i2, j2, r0, r1, i3, j3)
    threads = sch.fuse(i2, j2)
    for loop, axis in ((i0, "blockIdx.y"), (j0, "blockIdx.x"), (i1, "vthread.x"), (threads, "threadIdx.x")):
        sch.bind(loop, axis)
    sch.reverse_compute_at(write, threads)
    for position in range(2):
        fetch = sch.cache_read("C", position, "shared")
        sch.compute_at(fetch, r0)
        _, thread, lane = sch.split(sch.fuse(*sch.get_loops(fetch)[5:]), [None, 64, vector])
        sch.bind(thread, "threadIdx.x")
        sch.vectorize(lane)
        if padded:
            sch.storage_align(fetch, 0, 0, 32, 1)
    sch.decompose_reduction("C", r0)
    if stages:
        sch.annotate(r0, PIPELINE_STAGES, stages)
    return sch


def row_reduction(rows, columns, lanes, *, together=1, axes="yx", reducer=te.sum, dtype="float32"):
    """`together` rows a block along the first of `axes`, and `lanes` threads a row along the second."""
    a, k = te.placeholder((rows, columns), dtype, name="A"), te.reduce_axis((0, columns), name="k")
    sch = Schedule(te.create_prim_func([a, te.compute((rows,), lambda i: reducer(a[i, k], axis=k), name="R")]))
    i, k = sch.get_loops("R")
    (block, row), (_, lane) = sch.split(i, [None, together]), sch.split(k, [None, lanes])
    sch.bind(block, "blockIdx.x")
    sch.bind(row, f"threadIdx.{axes[0]}")
    sch.bind(lane, f"threadIdx.{axes[1]}")
    return sch


def doubling(rows, columns):
    a = te.placeholder((te.var("m"), te.var("n")), name="A")
    return te.create_prim_func([a, te.compute(a.shape, lambda i, j: a[i, j] * 2, name="B")]).specialize(
        m=rows, n=columns
    )


def in_tiles(func, threads=8):
    """Blocks of 4 rows, in which each thread has 4 columns."""
    sch = Schedule(func)
    i, j = sch.get_loops("B")
    (i0, i1), (j0, j1, j2) = sch.split(i, [None, 4]), sch.split(j, [None, threads, 4])
    sch.reorder(i0, j0, i1, j1, j2)
    sch.bind(sch.fuse(i0, j0), "blockIdx.x")
    sch.bind(j1, "threadIdx.x")
    sch.vectorize(j2)
    return sch


def on_device(kernel, *arrays):
    import cupy

    results = kernel(*(cupy.asarray(array) if isinstance(array, np.ndarray) else array for array in arrays))
    return tuple(result.get() for result in results) if isinstance(results, tuple) else results.get()
