"""The programs that are written as loops, each spelt as its user would first write it."""

from benchmarks.operators.formulas import gqa
from sketchtune import T, te

TOP = 8
STATES = 16  # of each channel of a state-space model
FILLED = 300  # places of the attention's cache


def spmm(m=8192, nnz=131072, n=64):
    """A sparse matrix in compressed rows, by a dense one."""

    @T.prim_func
    def spmm(
        PTR: T.Buffer((m + 1,), "int32"),
        COL: T.Buffer((nnz,), "int32"),
        VAL: T.Buffer((nnz,), "float32"),
        B: T.Buffer((m, n), "float32"),
        C: T.Buffer((m, n), "float32"),
    ):
        for i in range(m):
            for j in range(n):
                with T.block("zero"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    C[vi, vj] = 0.0
            for p in range(PTR[i], PTR[i + 1]):
                for j in range(n):
                    with T.block("C"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        vp = T.axis.reduce(nnz, p)
                        C[vi, vj] += VAL[vp] * B[COL[vp], vj]

    return spmm


def matmul_plain_loops(n=512):
    @T.prim_func
    def matmul(A: T.Buffer((n, n), "float32"), B: T.Buffer((n, n), "float32"), C: T.Buffer((n, n), "float32")):
        for i, j in T.grid(n, n):
            C[i, j] = 0.0
            for k in range(n):
                C[i, j] += A[i, k] * B[k, j]

    return matmul


def topk(m=256, n=8192, k=TOP):
    """The greatest values of each row. A new one is inserted by a pass of minima and maxima."""

    @T.prim_func
    def topk(X: T.Buffer((m, n), "float32"), Y: T.Buffer((m, k), "float32")):
        for i in range(m):
            with T.block("row"):
                vi = T.axis.spatial(m, i)
                v = T.alloc_buffer((), "float32")
                for p in range(k):
                    Y[vi, p] = T.float32("-inf")
                for j in range(n):
                    if X[vi, j] > Y[vi, k - 1]:
                        v[()] = X[vi, j]
                        for p in range(k):
                            old = Y[vi, p]
                            Y[vi, p] = T.max(old, v[()])
                            v[()] = T.min(old, v[()])

    return topk


def cumsum(m=1024, n=2048):
    @T.prim_func
    def cumsum(X: T.Buffer((m, n), "float32"), Y: T.Buffer((m, n), "float32")):
        for i, j in T.grid(m, n):
            with T.block("Y"):
                vi = T.axis.spatial(m, i)
                vj = T.axis.scan(n, j)
                Y[vi, vj] = T.if_then_else(vj > 0, Y[vi, vj - 1], 0.0) + X[vi, vj]

    return cumsum


def cumsum_plain_loops(m=1024, n=2048):
    @T.prim_func
    def cumsum(X: T.Buffer((m, n), "float32"), Y: T.Buffer((m, n), "float32")):
        for i in range(m):
            acc = T.alloc_buffer((), "float32")
            acc[()] = 0.0
            for j in range(n):
                acc[()] += X[i, j]
                Y[i, j] = acc[()]

    return cumsum


def histogram(n=1 << 22):
    @T.prim_func
    def histogram(X: T.Buffer((n,), "uint8"), H: T.Buffer((256,), "int32")):
        for b in range(256):
            with T.block("zero"):
                vb = T.axis.spatial(256, b)
                H[vb] = 0
        for i in range(n):
            with T.block("count"):
                vi = T.axis.reduce(n, i)
                H[X[vi]] += 1

    return histogram


def argmax_vocab(m=16, n=128000):
    """Greedy decoding, with a reducer of the user's own."""
    argmax = te.comm_reducer(
        lambda best, new: tuple(te.Select(best[1] >= new[1], a, b) for a, b in zip(best, new)),
        lambda index_type, value_type: (te.const(-1, index_type), te.min_value(value_type)),
    )
    logits, k = te.placeholder((m, n), name="logits"), te.reduce_axis((0, n), "k")
    where, _ = te.compute((m,), lambda i: argmax((k, logits[i, k]), axis=k), name="best")
    return te.create_prim_func([logits, where])


def selective_scan(length=512, channels=1024, states=STATES):
    """The recurrence of a state-space model such as Mamba."""

    @T.prim_func
    def selective_scan(
        U: T.Buffer((length, channels), "float32"),
        DT: T.Buffer((length, channels), "float32"),
        A: T.Buffer((channels, states), "float32"),
        B: T.Buffer((length, states), "float32"),
        C: T.Buffer((length, states), "float32"),
        Y: T.Buffer((length, channels), "float32"),
    ):
        H = T.alloc_buffer((channels, states), "float32")
        for d, n in T.grid(channels, states):
            with T.block("zero"):
                vd, vn = T.axis.remap("SS", [d, n])
                H[vd, vn] = 0.0
        for t in range(length):
            for d, n in T.grid(channels, states):
                with T.block("state"):
                    vt, vd, vn = T.axis.remap("SSS", [t, d, n])
                    H[vd, vn] = T.exp(DT[vt, vd] * A[vd, vn]) * H[vd, vn] + DT[vt, vd] * B[vt, vn] * U[vt, vd]
            for d, n in T.grid(channels, states):
                with T.block("out"):
                    vt, vd, vn = T.axis.remap("SSR", [t, d, n])
                    with T.init():
                        Y[vt, vd] = 0.0
                    Y[vt, vd] += H[vd, vn] * C[vt, vn]

    return selective_scan


LOOPS = {
    "gqa_300_of_4096": gqa,
    **{each.__name__: each for each in (spmm, matmul_plain_loops, topk, cumsum, cumsum_plain_loops, histogram)},
    **{each.__name__: each for each in (argmax_vocab, selective_scan)},
}
