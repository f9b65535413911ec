"""What TVM's printers have written over the years, beside the plain spelling of the same thing."""

from textwrap import dedent, indent
from typing import TypeVar

import numpy as np
import pytest

import sketchtune
from sketchtune import Error, T, parse

HEADER = 'def f(A: T.Buffer((4, 6), "float32"), N: T.Buffer((4,), "int32"), B: T.Buffer((4, 6), "float32")):\n'
COPY = "for i, j in T.grid(4, 6):\n    B[i, j] = A[i, j]"
THREADS = 'for i in T.thread_binding(4, thread="threadIdx.x"):\n    B[i, 0] = A[i, 0]'


def read(body, before=""):
    return parse(dedent(before) + "\n@T.prim_func\n" + HEADER + indent(dedent(body), "    "))


@pytest.mark.parametrize(
    ("spelling", "plain"),
    [
        ('T.attr({"pragma_scope": "seq"})\nT.assume(N[0] > 0)\nassert N[0] > 0, "no"\n' + COPY + "\nreturn 0", COPY),
        ('with T.attr(0, "a", 1), T.hint("b"):\n' + indent(COPY, "    "), COPY),
        ('T.func_attr({"weights": [A], "data": B.data})\nT.evaluate(T.assume(True))\n' + COPY, COPY),
        (
            "for i in T.serial(0, 4, step=T.int64(1), dtype='int64'):\n  for j in T.range(6):\n    B[i, j] = A[i, j]",
            COPY,
        ),
        ('i = T.launch_thread("threadIdx.x", 4)\nB[i, 0] = A[i, 0]', THREADS),
        ('i = T.env_thread("threadIdx.x")\nwith T.launch_thread(i, 4):\n    B[i, 0] = A[i, 0]', THREADS),
        ("x = T.float32()\nB[0, 0] = T.Let(x * x, where={x: A[1, 2]})", "B[0, 0] = A[1, 2] * A[1, 2]"),
        ('x = T.var("int32")\nwith T.let(x, N[0] - 9):\n    N[1] = T.max(x, 0)', "N[1] = T.max(N[0] - 9, 0)"),
        ("with T.LetStmt(A[0, 0]) as x:\n    B[0, 0] = T.meta_var(x)", "B[0, 0] = A[0, 0]"),
        ("T.buffer_store(B, T.BufferLoad(A, [1, 2]), [0, 0])", "B[0, 0] = A[1, 2]"),
        ("B.vstore([0, 0], A.vload([1, 2]))", "B[0, 0] = A[1, 2]"),
        ("N[0] = T.Select(T.LE(N[1], 2), T.LShift(N[2], 1), 0)", "N[0] = T.Select(N[1] <= 2, N[2] << 1, 0)"),
        ('B[0, 0] = T.call_pure_extern("float32", "atanf", A[0, 0])', "B[0, 0] = T.atan(A[0, 0])"),
        ('B[0, 0] = T.call_intrin("float32", "tir.exp", A[0, 0])', "B[0, 0] = T.exp(A[0, 0])"),
        ('N[0] = T.reinterpret(A[0, 0], dtype="int32")', 'N[0] = T.reinterpret("int32", A[0, 0])'),
        (
            "n: T.int32\nwhile n < N[0]:\n  n = n + 1\n  T.break_loop()",
            "n = T.int32(0)\nwhile n < N[0]:\n  n += 1\n  break",
        ),
        ("F = T.Buffer((24,), data=A.data)\nfor i, j in T.grid(4, 6):\n    B[i, j] = F[i * 6 + j]", COPY),
        ("F = T.decl_buffer((2, 3), data=B.data, elem_offset=7, strides=(6, 2))\nF[1, 2] = 1", "B[2, 5] = 1"),
        (
            'p = T.allocate([2, 3], "float32")\nC = T.decl_buffer((2, 3), data=p)\nC[1, 1] = 2\nB[0, 0] = p[4]',
            "C = T.alloc_buffer((6,))\nC[4] = 2\nB[0, 0] = C[4]",
        ),
    ],
)
def test_another_spelling_is_the_same_program(spelling, plain):
    assert read(spelling) == read(plain)


def test_a_name_keeps_its_value_when_an_alias_or_a_macro_overwrites_what_it_loaded():
    macro = "@T.macro\ndef fill(X, value=5):\n    for j in range(6):\n        X[0, j] = value"
    for change in ("F = T.Buffer((24,), data=B.data)\nx = B[0, 0]\nF[0] = 5", "x = B[0, 0]\nfill(B)"):
        b = np.ones((4, 6), "float32")
        sketchtune.evaluate(read(change + "\nB[1, 0] = x + B[0, 0]", macro), b.copy(), np.zeros(4, "int32"), b)
        assert b[1, 0] == 6


def test_macros_see_their_own_surroundings():
    scale = 3

    @T.macro
    def scaled(x):
        return x * scale

    @T.macro
    def put(X, i, value):
        X[i] = scaled(value)

    @T.prim_func
    def f(A: T.Buffer((4,), "int32"), B: T.Buffer((4,), "int32")):
        for scale in range(4):
            put(B, scale, value=A[scale])

    assert list(sketchtune.evaluate(f, np.arange(4, dtype="int32"))) == [0, 3, 6, 9]


def test_a_constant_table_is_looked_up_and_its_index_is_checked():
    body = """
    for i in range(4):
        data = T.allocate_const([0.5, -1.0, 2.0, 8.0, 3.0], "float32", [5])
        table = T.decl_buffer((5,), data=data)
        for j in range(6):
            B[i, j] = table[N[i]] * A[i, j]
    """
    func, a = read(body), np.ones((4, 6), "float32")
    kernel = sketchtune.build(sketchtune.design_space(func)[0].sample(0))
    assert parse(func.script()) == func and list(kernel(a, np.array([4, 0, 3, 1], "int32"))[:, 0]) == [3, 0.5, 8, -1]
    with pytest.raises(Error, match="out of"):
        kernel(a, np.full(4, 5, "int32"))


def test_sizes_may_be_type_variables_and_stand_in_quotes():
    rest = '(A: T.Buffer(("n * T.int64(2)",)), B: T.Buffer((n,))):\n    for i in range(n):\n        B[i] = A[2 * i]'
    n = TypeVar("n")

    @T.prim_func
    def f(A: T.Buffer(("n * 2",)), B: T.Buffer((n,))):
        for i in range(n):
            B[i] = A[2 * i]

    assert parse(f'n = TypeVar("n")\ndef f{rest}') == parse(f"def f[n]{rest}") == f
    assert [param.shape for param in f.specialize(n=3).params] == [(6,), (3,)]


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("with T.cta():\n    pass", "not T.cta"),
        ("for i in T.thread_id([4]):\n    pass", "T.thread_id is not supported"),
        ("C = T.alloc_buffer((4,), layout=T.TileLayout(T.S[4]))", "T.S is not supported"),
        ("B[0, 0] = T.masked_load(A, [0, 0], mask=True)", "T.masked_load is not supported"),
        ("B[0, T.Ramp(0, 1, 4)] = 0", "Ramp"),
        ('T.tvm_storage_sync("shared")', "tvm_storage_sync"),
        ('C = T.alloc_buffer((4,), "float32x4")', "float32x4"),
        ('T.attr(0, "thread_extent", 4)', "thread_extent"),
        ('F = T.decl_buffer((24,), "int32", data=A.data)', "T.reinterpret"),
        ("F = T.decl_buffer((25,), data=A.data)\nB[0, 0] = F[24]", "out of bounds"),
        ("assert 1 > 2", "never holds"),
        ('p = T.allocate_const([0] * 2000, "int32", [2000])', "length of this table"),
    ],
)
def test_what_is_not_supported_is_refused_by_its_name(body, name):
    with pytest.raises(Error, match=name):
        sketchtune.build(read(body))


def test_a_macro_that_calls_itself_is_refused():
    with pytest.raises(Error, match="limit"):
        read("again()", "@T.macro\ndef again():\n    again()\n    again()")
