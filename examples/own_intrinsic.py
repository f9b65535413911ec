"""Register an outer product as a tensor intrinsic, build a matmul of it by hand, and let `tune` use it."""

import numpy as np

import sketchtune
from sketchtune import T, TensorIntrin, te


@T.prim_func
def description(a: T.handle, b: T.handle, c: T.handle):
    A = T.match_buffer(a, (4, 1), "float32", offset_factor=1)
    B = T.match_buffer(b, (1, 16), "float32", offset_factor=1)
    C = T.match_buffer(c, (4, 16), "float32", offset_factor=1, scope="local")
    for i, j in T.grid(4, 16):
        with T.block("update"):
            vi, vj = T.axis.remap("SS", [i, j])
            C[vi, vj] = C[vi, vj] + A[vi, 0] * B[0, vj]


@T.prim_func
def implementation(a: T.handle, b: T.handle, c: T.handle):
    A = T.match_buffer(a, (4, 1), "float32", offset_factor=1)
    B = T.match_buffer(b, (1, 16), "float32", offset_factor=1)
    C = T.match_buffer(c, (4, 16), "float32", offset_factor=1, scope="local")
    for i in T.unroll(4):
        for j in T.vectorized(16):
            C[i, j] += A[i, 0] * B[0, j]


TensorIntrin.register("outer_4x16", description, implementation)

A, B = te.placeholder((128, 128), name="A"), te.placeholder((128, 128), name="B")
r = te.reduce_axis((0, 128), name="k")
matmul = te.create_prim_func([A, B, te.compute((128, 128), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")])

sch = sketchtune.Schedule(matmul)
i, j, k = sch.get_loops("C")
i_outer, i_inner = sch.split(i, [None, 4])
j_outer, j_inner = sch.split(j, [None, 16])
sch.reorder(i_outer, j_outer, k, i_inner, j_inner)
tile = sch.blockize(i_inner)
write_back = sch.cache_write(tile, 0, "local")
sch.reverse_compute_at(write_back, j_outer)
sch.vectorize(sch.get_loops(write_back)[-1])
sch.decompose_reduction(tile, k)
sch.tensorize(tile, "outer_4x16")
print(sch.func.script())

with sketchtune.Database(None) as database:  # with a path here, any later process can `compile` it
    record = sketchtune.measure(sch, database=database)
    kernel = sketchtune.compile(matmul, database=database, strict=True)

a, b = np.random.default_rng(0).standard_normal((2, 128, 128), dtype="float32")
np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-3)
print(f"with outer products: {record.latency * 1e6:.0f} us")

# The default rules find it by themselves, here in a convolution whose sizes are no multiples of its own.
convolution = sketchtune.workloads.get("C2D", h=15, w=15, ci=10, co=30, kernel=3, stride=1, padding=1)
with sketchtune.Database(None) as database:
    sketchtune.tune(convolution, trials=24, database=database, seed=0, progress=False)
    times = [r.latency for r in database.records(convolution, failed=False) if "outer_4x16" in str(r.trace)]
print(f"{len(times)} of 24 trials of a convolution used it, the best in {min(times) * 1e6:.0f} us")
