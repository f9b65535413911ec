import linecache
import textwrap
from functools import partial

import numpy as np
import pytest

from sketchtune import build, workloads
from sketchtune.errors import Error, ParseError
from sketchtune.ir import limits
from sketchtune.ir.stmt import Block, For, walk
from sketchtune.language import T, te
from sketchtune.language.func import parse, parse_file
from sketchtune.verify.evaluate import evaluate

MATMUL = workloads.einsum("ik,kj->ij", (4, 8), (8, 6))
DIALECTS = {
    "2020": """
import tvm
from tvm import tir
from tvm.script import ty

@tvm.script.tir
def matmul(a: ty.handle, b: ty.handle, c: ty.handle) -> None:
    C = tir.match_buffer(c, [4, 6], elem_offset=0, align=128, offset_factor=1)
    A = tir.match_buffer(a, [4, 8])
    B = tir.match_buffer(b, [8, 6])
    with tir.block([4, 6, tir.reduce_axis(0, 8)], "update") as [vi, vj, vk]:
        with tir.init():
            C[vi, vj] = 0
        C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]
""",
    "2021": """
@tvm.script.ir_module
class Module:
    @T.prim_func
    def main(A: T.Buffer[(4, 8), "float32"], B: T.Buffer[(8, 6), "float32"], C: T.Buffer[(4, 6), "float32"]) -> None:
        T.func_attr({"global_symbol": "main", "tir.noalias": True})
        T.preflattened_buffer(A, [4, 8], dtype="float32", data=A.data)
        with T.block([], "root"):
            T.reads([])
            T.writes([])
            for i in T.serial(0, 4):
                for j, k in T.grid(6, 8):
                    with T.block([4, 6, T.reduce_axis(0, 8)], "C") as [vi, vj, vk]:
                        T.bind(vi, i)
                        T.bind(vj, j)
                        T.bind(vk, k)
                        T.reads([C[vi, vj], A[vi, vk:vk + 1], B[:, vj]])
                        with T.init():
                            C.data[vi * 6 + vj] = T.float32(0)
                        a = T.load("float32", A.data, vi * 8 + vk)
                        T.store(C.data, vi * 6 + vj, C[vi, vj] + a * B[vk, vj], True)
""",
    "2023": """
from tvm.script import tir as Tir
M, N = 4, 2 * 3
K: int = M << 1
dtype = "float32"

def helper():
    raise SystemExit

@I.ir_module
class Module:
    @Tir.prim_func(private=True)
    def matmul(A: T.Buffer((T.int64(M), T.int64(K)), dtype), B: T.Buffer([K, N]), C: T.Buffer((M, N), dtype=dtype)):
        '''A docstring.'''
        T.func_attr({"tir.noalias": T.bool(True), "target": T.target({"kind": "llvm"})})
        for i, j, k in Tir.grid(*C.shape, A.shape[1]):
            with T.block():
                i, j = T.axis.remap("SS", [i, j])
                vk = T.axis.R(T.int64(2) * T.int64(4), k + T.int64(0))
                a: T.float32 = A[T.Cast("int64", i), vk]
                with T.init():
                    C[i, j] = 0.0
                C[i, j] += a * B[vk, j]
    helper()
""",
    "indented": """
# pasted
        @T.prim_func(s_tir=True)
        def main(A: T.Buffer((4, 8), "float32"), B: T.Buffer((8, 6), "float32"), C: T.Buffer((4, 6), "float32")):
            # with T.sblock("root"):
            for i, j, k in T.grid(4, 6, 8):
                with T.sblock("größe"):  # naïve
                    é, v_j, v_k = T.axis.remap("SSR", [i, j, k])
                    with T.init():
                        C[é, v_j] = T.float32(0.0)
                    C[é, v_j] = C[é, v_j] + A[é, v_k] * B[v_k, v_j]
""",
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_same_function(dialect):
    assert parse(DIALECTS[dialect]) == MATMUL


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(("old", "new"), [("\n", "\r\n"), ("\n", "\r"), ("    ", "\t")])
def test_byte_order_marks_line_ends_and_tabs_change_nothing(tmp_path, encoding, old, new):
    data = DIALECTS["indented"].replace(old, new).encode(encoding)
    (tmp_path / "ops.py").write_bytes(data)
    assert parse_file(tmp_path / "ops.py") == parse(data.decode()) == MATMUL


def test_a_name_picks_one_of_several_functions():
    text = "".join(f"@T.prim_func\ndef {name}(A: T.Buffer({n})): pass\n" for name, n in [("a", 1), ("b", 2)])
    assert parse(text, "b").params[0].shape == (2,)
    assert parse(text.replace("def a", "def main")).params[0].shape == (1,)
    for name in (None, "c"):
        with pytest.raises(ParseError, match="name one of a, b"):
            parse(text, name)


def test_a_text_is_never_executed(tmp_path):
    marker = tmp_path / "ran"
    write = f"open({str(marker)!r}, 'w')"
    assert parse(f"x = {write}\n{write}\n@{write}\ndef f(A: T.Buffer(1)): pass").name == "f"
    for call in (write, "T.exp.__globals__", "A.buffer", "(1).real", f"T.sys.modules[{write}]"):
        with pytest.raises(ParseError):
            parse(f"def f(A: T.Buffer(1)):\n A[0] = {call}")
    assert "T.builtins.open(" in parse(f"def f():\n T.builtins.{write}").script()
    assert not marker.exists()


def test_a_decorated_function_sees_closure_constants_and_helpers():
    def make(rows, columns, dtype):
        def transposed(i, j):
            return j, i

        def relu(x):
            return T.max(x, T.float32(0))

        @T.ir_module
        class Module:
            @T.prim_func(private=True)
            def main(A: T.Buffer[(columns, rows), dtype], B: T.Buffer((rows, columns), dtype), scale: T.float32):
                for i, j in T.grid(*B.shape):
                    y, x = transposed(i, j)
                    B[i, j] = relu(A[transposed(i, j)]) * scale + A[y, x] * np.pi

        return Module["main"]

    a = np.arange(-3.0, 3).reshape(3, 2)
    np.testing.assert_array_equal(evaluate(make(2, 3, "float64"), a, 2), np.maximum(a.T, 0) * 2 + a.T * np.pi)


@pytest.mark.parametrize("n", [T.int32(), te.var("size")], ids=["T", "te"])
def test_a_size_variable_may_come_from_the_closure(n):
    @T.prim_func
    def count(A: T.Buffer((n,), "int32")):
        for i in range(n):
            A[i] = n - i

    assert evaluate(count.specialize(n=3)).tolist() == [3, 2, 1]


def test_a_notebook_cell_with_postponed_annotations(monkeypatch):
    cell = """from __future__ import annotations
def make(n):
    @T.prim_func
    def ones(A: T.Buffer((n,), "int32")):
        for i in range(A.shape[0]):
            A[i] = 1
    return ones
"""
    names = {"T": T, "__name__": "__main__"}
    exec(compile(cell, "<cell-1>", "exec"), names)
    with pytest.raises(Error, match="kept no source for ones"):
        names["make"](3)
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(cell), None, cell.splitlines(True), "<cell-1>"))
    assert evaluate(names["make"](3)).tolist() == [1, 1, 1]


def test_an_error_in_a_decorated_function_points_into_its_file():
    with pytest.raises(
        ParseError, match=r"test_parser.py:\d+:20: ZeroDivisionError.*\n    A\[0\] = 1 // 0\n {11}\^{6}$"
    ):

        @T.prim_func
        def f(A: T.Buffer(1)):
            A[0] = 1 // 0


def program(body):
    signature = 'A: T.Buffer((4, 4)), I: T.Buffer[5, "int32"], B: T.Buffer(4)'
    return parse(
        f"def f({signature}):\n" + textwrap.indent(textwrap.dedent(body).strip("\n"), "    "), filename="ops.py"
    )


A = np.arange(16, dtype="float32").reshape(4, 4)
STARTS = np.array([0, 3, 3, 4, 9], "int32")
BEHAVIOURS = {
    "a start and a step": ("for i in range(3, 0, -2):\n B[i] = i", [0, 1, 0, 3]),
    "a triangle": ("for i in range(4):\n for j in T.serial(i, 4):\n  B[i] += A[i, j]", np.triu(A).sum(1)),
    "sparse rows": (
        """
        for i in range(4):
            for k in range(I[i], I[i + 1]):
                with T.block("row"):
                    vi, vk = T.axis.remap("SR", [i, k])
                    with T.init():
                        B[vi] = 100
                    B[vi] += A.data[vk]
        """,
        [103, 0, 103, 130],
    ),
    "a bound that the loop overwrites": ("for i in range(T.min(I[1], 4)):\n I[1] = 0\n B[i] = 1", [1, 1, 1, 0]),
    "a swap through a name": ("for i in range(4):\n x = A[i, 0]\n A[i, 0] = A[i, 1]\n B[i] = x - A[i, 0]", [-1] * 4),
    "a name read in a loop that overwrites it": ("x = A[0, 1]\nfor i in range(4):\n B[i] = x\n A[0, 1] = 5", [1] * 4),
    "a name overwritten through a view": (
        "x = A[0, 1]\nwith T.block('b'):\n V = T.match_buffer(A[0, :], 4)\n V[1] = 9\nB[0] = x",
        [1, 0, 0, 0],
    ),
    "a name under a constant condition": (
        "y = A[0, 2]\nif 1 < 2:\n x = A[0, 1]\n A[0, 1] = 5\n x += y\nB[0] = x",
        [3, 0, 0, 0],
    ),
    "a name that doubles": ("x = A[0, 1]\n" + "x = x + x\n" * 60 + "B[0] = x", [2.0**60, 0, 0, 0]),
    "nested blocks and views": (
        """
        for i, j in T.grid(2, 2):
            with T.block("tile"):
                vi, vj = T.axis.remap("SS", [i, j])
                s0, s1, offset = T.int32(), T.int32(), T.var("int32")
                y, x = vi * 2, vj * 2
                V = T.match_buffer(A[y : y + 2, x : x + 2], (2, 2), strides=[s0, s1], elem_offset=offset)
                with T.block("tile"):
                    W = T.match_buffer(V[1, 0:2], (2,))
                    B[vi * 2 + vj] = W[1] + V.data[offset + s0] * 100
        """,
        [405, 607, 1213, 1415],
    ),
    "a guard on an axis": (
        "for i, j in T.grid(2, 3):\n with T.block('b'):\n  v = T.axis.S(4, i * 3 + j)\n  T.where(v < 4)\n  B[v] += 1",
        [1] * 4,
    ),
    "an empty reduction": (
        "for k, i in T.grid(0, 4):\n with T.block('b'):\n  k, i = T.axis.remap('RS', [k, i])\n"
        "  with T.init():\n   B[i] = 7\n  B[i] += A[i, k]",
        [7] * 4,
    ),
    "branches": (
        "for i in range(4):\n if 0 < i < 2:\n  B[i] = 1\n elif not i % 3 == 0 and 1:\n  B[i] = 2\n else:\n  B[i] = 3",
        [3, 1, 2, 3],
    ),
    "rounding down": (
        "for i in range(4):\n B[i] = T.floordiv(i - 3, 2) * 10 + T.floormod(I[i] - 4, -3)",
        [-21, -11, -11, 0],
    ),
    "functions with a dtype": (
        'B[0] = T.sqrt(T.cast(I[3], "float32"), dtype="float32")\nB[1] = T.float32("-inf")\n'
        'B[2] = T.min_value("int8")\n'
        'B[3] = T.if_then_else(I[0] > 0, A[I[4], 0], T.float32(I[1] & 6 | 8), dtype="float32")',
        [2, -np.inf, -128, 10],
    ),
}


@pytest.mark.parametrize("case", BEHAVIOURS)
def test_statements_mean_what_they_would_in_python(case):
    body, expected = BEHAVIOURS[case]
    func = program(body)
    for run in (partial(evaluate, func), build(func)):
        run(A.copy(), STARTS.copy(), b := np.zeros(4, "float32"))
        np.testing.assert_array_equal(b, expected)
    assert parse(func.script()) == func


def test_a_loaded_extent_is_bounded_by_the_buffer_that_the_loop_walks():
    func = program("for k in range(I[0], I[1]):\n B[0] += A[1, k]")
    assert [stmt.extent for stmt in walk(func.root.body) if isinstance(stmt, For)] == [4]


def test_argmax_written_with_names_stays_a_plain_block():
    func = program("""
        for i, k in T.grid(4, 4):
            with T.block("argmax"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    I[vi] = -1
                    B[vi] = T.min_value("float32")
                index: T.let[T.int32] = T.Select(B[vi] >= A[vi, vk], I[vi], vk)
                value: T.float32 = T.Select(B[vi] >= A[vi, vk], B[vi], A[vi, vk])
                I[vi] = index
                B[vi] = value
    """)
    (block,) = (stmt for stmt in walk(func.root.body) if isinstance(stmt, Block))
    assert not block.definition.allocs
    assert evaluate(func, A % 3)[0][:4].tolist() == (A % 3).argmax(1).tolist()


def test_an_unknown_intrinsic_parses_but_does_not_run():
    func = program('B[0] = T.call_extern("float32", "cbrt", A[0, 0]) + T.ptx.atan(B[1])')
    assert parse(func.script()) == func
    with pytest.raises(Error, match=r"T\.call_extern is not an intrinsic that can be run"):
        evaluate(func, A, STARTS, np.zeros(4, "float32"))


def test_an_error_has_file_line_and_caret():
    with pytest.raises(ParseError) as raised:
        program("for é in range(4):\n\tB[é] = A[é, é] + bais[é]")
    assert str(raised.value) == "ops.py:3:23: bais is not defined\n    B[é] = A[é, é] + bais[é]\n" + " " * 21 + "^^^^"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("B[0] = (1", "2:12: '\\(' was never closed"),
        ("B[0] = A[0]", "A has 2 dimensions"),
        ("B[0.5] = 1", "must be an integer"),
        ("B[0:2] = 1", "only one element"),
        ("B[0] = A", "whole tensor"),
        ("B[0] = 'one'", "expected a number"),
        ("B[0] = T.exp(1, 2)", "exp takes 1 argument"),
        ("B[0] = A[0, 0] << 1", "needs integers"),
        ("B[0] == 1", "no effect"),
        ("while I[0]: pass\nelse: pass", "not supported"),
        ("for i in range(4):\n with T.block('b'):\n  v = T.axis.S(4, i)\nB[v] = 0", "v is not defined"),
        ("if 1 > 2: x = 1\nB[0] = x", "x is not defined"),
        ("break", "belong inside a loop"),
        ("for i in T.gird(4): pass", "a loop runs over range"),
        ("for i in T.grid(4, 4): pass", "2 loops need as many"),
        ("for i, j, k in T.grid(4, 4): pass", "3 names here for 2"),
        ("B[i] = 0\nfor i in range(4): pass", "i is not defined"),
        ("x = 0.0\nfor i in range(4):\n x = A", "x is a number outside this loop"),
        ("with T.block('b'):\n x = I[0]\n T.where(x > 0)\n I[0] = 0\n B[0] = x", "write its value out"),
        ("T.where(True)", "belongs directly inside"),
        ("v = T.axis.S(4, 0)", "belongs directly inside"),
        ("for i in range(5):\n with T.block('b'):\n  v = T.axis.S(4, i)", "from 0 up to 4, but is given 4"),
        ("for i in range(4):\n with T.block('b'):\n  v = T.axis.remap('SS', [i])", "one letter"),
        ("for i in range(4):\n with T.block([4, 4]) as [x, y]: pass", "axis x has no value"),
        ("C = T.alloc_buffer(4, 'float8')", "unknown dtype 'float8'.*float32"),
        ("C = T.alloc_buffer((4, 4), strides=[2, 1])", "no elements overlap"),
        ("C = T.alloc_buffer(I[0])", "made of constants"),
        ("V = T.match_buffer(A[0, 0:3], 4)", r"shape \(4,\), but its region"),
        ("T.func_attr({'a': A[0, 0]})", "not JSON"),
        ("B[0] = 9 ** 9 ** 9", "bits in this integer"),
        ("B[0] = 1 << 10 ** 12", "bits in this integer"),
        ("x = (0,) * 10 ** 12", "size of all tuples"),
        ("x = (0,)\n" + "x = (x, x)\n" * 99, "size of all tuples"),
        ("B[0] = B[1]" + " + B[1]" * 500, "depth of this expression"),
        ("B[0] = B[1]" + " + B[1]" * 50_000, "nested too deeply"),
        ("B[0] = " + "(" * 999 + "1" + ")" * 999, "too many nested"),
        ("if I[0]: pass\n" + "elif I[0]: pass\n" * 200, "the nesting of loops"),
        ("C = T.alloc_buffer((1 << 40, 1 << 40))", "number of elements"),
        ("#" * limits.SOURCE_BYTES, "bytes"),
        ("B[0] = \0", "null bytes"),
    ],
    ids=lambda text: text[:40],
)
def test_mistakes_and_excess_are_parse_errors(body, message):
    with pytest.raises(ParseError, match=f"(?s)^ops.py.*{message}"):
        program(body)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there is no function"),
        (b"\xff\xfed\x00", "not UTF-8"),
        ("def f(a: T.handle): pass", "a has no shape"),
        ("def f(A: T.Buffer(1), A: T.Buffer(1)): pass", "two parameters are named A"),
        ("def f(A: 3): pass", "a parameter is a T.Buffer"),
        ("N = 4\nN = input()\ndef f(A: T.Buffer(N)): pass", r"N \(line 2\) is not a plain constant"),
        ("N = 4\ndef make(N):\n @T.prim_func\n def f(A: T.Buffer(N)): pass", "not a plain constant"),
        ("S = [4]\nS.append(2)\ndef f(A: T.Buffer(S)): pass", "not a plain constant"),
    ],
)
def test_mistakes_around_the_body_are_parse_errors(text, message):
    with pytest.raises(ParseError, match=message):
        parse(text)


def test_a_program_at_the_limits_parses_prints_and_runs():
    depth, terms = limits.NESTING, limits.EXPRESSION_DEPTH - 3
    headers = ["for i in T.unroll(1):", "with T.block('b'):", "if I[1] > 0:"]
    lines = [" " * level + headers[level % 3] for level in range(depth)]
    func = program("\n".join([*lines, " " * depth + "B[0] = " + "T.max(A[0, 1], " * terms + "0" + ")" * terms]))
    assert parse(func.script()) == func
    assert evaluate(func, A, STARTS)[0] == build(func)(A, STARTS)[0] == 1
