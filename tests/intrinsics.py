"""Intrinsics that multiply 4x4 matrices, and a matmul that is tiled for them."""

from sketchtune import Schedule, TensorIntrin, parse
from tests.programs import matmul

DESCRIPTION = """
    with T.block("root"):
        T.reads(C[0:4, 0:4], A[0:4, 0:4], B[0:4, 0:4])
        T.writes(C[0:4, 0:4])
        for i, j, k in T.grid(4, 4, 4):
            with T.block("update"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]
"""
IMPLEMENTATION = """
    row = T.alloc_buffer((4,), "float32", scope="local")
    for i in T.unroll(4):
        with T.block("row"):
            out = T.match_buffer(C[i, 0:4], (4,))
            for j in T.vectorized(4):
                row[j] = out[j]
            for k in range(4):
                for j in T.vectorized(4):
                    row[j] += A[i, k] * B[k, j]
            for j in T.vectorized(4):
                out[j] = row[j]
"""


def side(body, dtype="float32", scopes=("global",) * 3):
    buffers = [
        f'    {name} = T.match_buffer({name.lower()}, (4, 4), "{dtype}", offset_factor=4, scope="{scope}")'
        for name, scope in zip("ABC", scopes)
    ]
    return parse("\n".join(["def f(a: T.handle, b: T.handle, c: T.handle):", *buffers, body]))


def register(desc=DESCRIPTION, impl=IMPLEMENTATION, requires=(), **layout):
    TensorIntrin.register("mma", side(desc, **layout), side(impl, **layout), override=True, requires=requires)
    return "mma"


def tiled(func=None, sizes=(4, 4, 4)):
    """A schedule, the loops over its tiles and the loops in one."""
    sch = Schedule(func or matmul(8, 12, 16))
    outer, inner = zip(*(sch.split(loop, [None, size]) for loop, size in zip(sch.get_loops("C")[-3:], sizes)))
    sch.reorder(*outer, *inner)
    return sch, outer, inner
