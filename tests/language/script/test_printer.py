import random
from dataclasses import replace

import pytest

from sketchtune import workloads
from sketchtune.errors import Error
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import Var
from sketchtune.ir.stmt import Block, Definition, For, Store, nest, walk
from sketchtune.language import te
from sketchtune.language.func import PrimFunc, parse
from sketchtune.language.script.printer import script

SCHEDULED = """\
@T.prim_func
def main(A: T.Buffer((70, 8), "float32"), alpha: T.float64, B: T.Buffer((70,), "float16", strides=(2,))):
    T.func_attr({"layout_free_buffers": [0]})
    with T.block("root"):
        T.block_attr({"meta_schedule.parallel": 288})
        S = T.alloc_buffer((70, 8), "float32", scope="shared")
        for i0 in T.thread_binding(3, thread="blockIdx.x", annotations={"pragma_unroll_explicit": 1}):
            for i1, k in T.grid(32, 8):
                with T.block("B"):
                    vi = T.axis.spatial(70, i0 * 32 + i1)
                    vk = T.axis.reduce(8, k)
                    T.where(i0 * 32 + i1 < 70)
                    T.reads(S[0:70, 0:8], A[0:70, 0:8])
                    row = T.match_buffer(A[vi, 0:8], (8,), "float32")
                    with T.init():
                        B[vi] = T.float16("-inf")
                    B[vi] = T.max(B[vi], T.Cast("float16", row[7 - vk] * S[vi, (vi + vk) // 3 % 8]))
        for f in T.vectorized(6):
            with T.block("opaque"):
                T.reads(A[f, 0:4])
                T.writes(S[f, 0])
                T.evaluate(T.tvm_fill(S.data, A.access_ptr("r"), "row_major", f, alpha, dtype="handle"))
"""


def assert_round_trip(func):
    copy = parse(text := func.script())
    assert copy.script() == text
    assert copy == func, text


def test_the_printed_dialect_is_a_fixed_point():
    assert parse(SCHEDULED).script() == SCHEDULED


@pytest.mark.parametrize("name", workloads.names())
def test_workloads_parse_back(name):
    assert_round_trip(workloads.get(name))


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_parse_back(seed):
    rng = random.Random(seed)
    loops = [Var("i", 7), Var("i", 64), Var("j", 1)]
    buffers = [Buffer("A", (9,), dtype) for dtype in dtypes.DTYPES]

    def expr(depth, indices_only):
        kind = rng.random()
        if not depth or kind < 0.1:
            numbers = [ops.const(rng.choice([0, 1, -3, 0.1, 2.5e9]), rng.choice(dtypes.DTYPES))] * (not indices_only)
            return rng.choice([*(var.index for var in loops), ops.index(rng.randint(-5, 9)), *numbers])
        if kind < 0.2:
            load = Load(rng.choice(buffers), (ops.index(expr(depth - 1, rng.random() < 0.5)),))
            return ops.index(load) if indices_only else load
        if kind < 0.3:
            return ops.cast(expr(depth - 1, False), "index" if indices_only else rng.choice(dtypes.DTYPES))
        if indices_only and kind < 0.6:
            return ops.op(rng.choice(["floordiv", "floormod", "mul"]), expr(depth - 1, True), rng.choice([2, 3, 8, -4]))
        name = rng.choice(["add", "add", "sub", "mul", "min", "floordiv"] if indices_only else ops.OPERATORS[:-1])
        unary = name in ("neg", "abs", "bitnot", "not") or (name in ops.MATH and name not in ops.BINARY_MATH)
        unary = unary or name in (*ops.BIT_COUNTS, *ops.REINTERPRETS)
        count = 3 if name in ops.CHOICES else 1 if unary else 2
        return ops.op(name, *(expr(depth - 1, indices_only or rng.random() < 0.3) for _ in range(count)))

    stores = []
    while len(stores) < 250:
        try:
            at, value = ops.index(expr(4, True)), expr(4, False)
            buffer = next((b for b in buffers if b.dtype == value.dtype), buffers[-1])
            stores.append(Store(buffer, (at,), ops.cast(value, buffer.dtype)))
        except Error:  # a bit operation on floats, say
            continue
    assert_round_trip(PrimFunc("f", tuple(buffers), Definition("root", (), nest(loops, tuple(stores)))))


def test_any_name_prints_as_valid_and_distinct_python():
    names = [
        "T",
        "range",
        "for",
        "1x",
        "",
        "a b",
        "a_b",
        "\ufb01",
        "fi",
        "größe",
        '"""\n\\',
        "\ud800\0",
        "v_i",
        "i",
        "root",
    ]
    tensors = [te.placeholder(2, name="None")]
    for name in names:
        k = te.reduce_axis((0, 2), name)
        tensors.append(te.compute(2, lambda i, k=k: te.sum(tensors[-1][k], k), name, attrs={name: name}))
    func = replace(te.create_prim_func(tensors), name="def")
    assert_round_trip(func)
    blocks = [stmt.name for stmt in walk(parse(func.script()).root.body) if isinstance(stmt, Block)]
    assert blocks[9:12] == names[9:12]


def test_a_lone_block_without_axes_is_not_taken_for_the_root():
    a = Buffer("A", ())
    inner = Block(Definition("root", (), (Store(a, (), ops.const(1, "float32")),)))
    assert_round_trip(PrimFunc("f", (a,), Definition("root", (), (inner,))))


def test_an_underlined_loop_leaves_its_grid():
    func = workloads.get("GMM")
    loop = next(stmt for stmt in walk(func.root.body) if isinstance(stmt, For) and stmt.var.name == "j")
    assert script(func, underline=loop).splitlines()[2:6] == [
        "    for b, i in T.grid(1, 128):",
        "        for j in range(128):",
        "        ^^^^^^^^^^^^^^^^^^^^",
        "            for k in range(128):",
    ]
