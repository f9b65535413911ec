import math
from copy import deepcopy

import numpy as np
import pytest

from sketchtune import build
from sketchtune.errors import Error
from sketchtune.ir import limits
from sketchtune.ir.stmt import Block, walk
from sketchtune.language import te
from sketchtune.language.func import parse
from sketchtune.verify.evaluate import evaluate

X = np.random.default_rng(0).integers(-9, 10, (5, 7)).astype("float32")


def run(tensors, *inputs):
    func = te.create_prim_func(tensors)
    assert parse(func.script()) == func
    copies = deepcopy(inputs)
    result = evaluate(func, *inputs)
    built = build(func)(*copies)
    for ours, theirs in zip(*(r if isinstance(r, tuple) else (r,) * (r is not None) for r in (built, result))):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    return result


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda x: 1 - x * np.float32(2) / 4, 1 - X / 2),
        (lambda x: x // 4 + x % -4, X // 4 + X % -4),
        (lambda x: x**3 + abs(-x), X**3 + abs(X)),
        (lambda x: te.if_then_else((x > 2) | ~(x > -3), x, 0), np.where((X > 2) | (X <= -3), X, 0)),
        (lambda x: te.Select(te.any(x == 1, te.all(x < 0, x != -2)), 1.0, 2.0), 2 - ((X == 1) | (X < 0) & (X != -2))),
        (lambda x: te.max(x, 0.0) + te.min(2, x), np.maximum(X, 0) + np.minimum(2, X)),
        (
            lambda x: te.exp(x / 9) + te.log(x + 10) + te.rsqrt(x + 10),
            np.exp(X / 9) + np.log(X + 10) + (X + 10) ** -0.5,
        ),
        (lambda x: te.sigmoid(x) + te.tanh(x) + te.tan(x), 1 / (1 + np.exp(-X)) + np.tanh(X) + np.tan(X)),
        (lambda x: te.erf(x / 4), np.vectorize(math.erf)(X / 4)),
        (
            lambda x: te.round(x / 2) + te.trunc(x / 4) + te.ceil(x / 4),
            np.round(X / 2) + np.trunc(X / 4) + np.ceil(X / 4),
        ),
        (lambda x: te.truncdiv(x.astype("int32"), 4), np.trunc(X / 4)),
        (lambda x: te.truncmod(x.astype("int32"), -4), np.fmod(X, -4)),
        (lambda x: (x.astype("int8") << 5) ^ 3, (X.astype("int8") << 5) ^ 3),
    ],
)
def test_operators_and_functions_follow_numpy(formula, expected):
    a = te.placeholder(X.shape)
    result = run([a, te.compute(a.shape, lambda i, j: formula(a[i][j]))], X)
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


def test_reducers_take_ranges_conditions_and_inits():
    a, k = te.placeholder(X.shape), te.reduce_axis((2, 6))
    product = te.comm_reducer(lambda x, y: x * y, lambda t: te.const(1, t))
    stages = [
        te.compute(5, lambda i: te.sum(a[i, k], k, where=k != i, init=100)),
        te.compute(5, lambda i: te.max(a[i, k] - 20, axis=k)),
        te.compute(5, lambda i: te.min(a[i, k].astype("int16"), [k], where=a[i, k] > 99)),
        te.compute(5, lambda i: product(a[i, k], axis=k, where=a[i, k] > 0)),
    ]
    total, top, bottom, positive = run([a, *stages], X)
    np.testing.assert_array_equal(total, (X * (1 - np.eye(5, 7)))[:, 2:6].sum(1) + 100)
    np.testing.assert_array_equal(top, X[:, 2:6].max(1) - 20)
    np.testing.assert_array_equal(bottom, np.full(5, 32767))
    np.testing.assert_array_equal(positive, np.where(X > 0, X, 1)[:, 2:6].prod(1))


def test_a_reduction_over_nothing_gives_its_init():
    a, k, r = te.placeholder((3, 2, 0)), te.reduce_axis((0, 2)), te.reduce_axis((0, 0))
    stages = [
        te.compute(3, lambda i: te.max(a[i, k, r], [k, r])),
        te.compute((), lambda: te.sum(a[0, k, r], [r, k], init=4)),
    ]
    top, total = run([a, *stages], np.zeros((3, 2, 0), "float32"))
    assert top.tolist() == [-np.inf] * 3
    assert total == 4


@pytest.mark.parametrize("index_first", [True, False])
def test_argmax_gives_the_first_of_equal_values(index_first):
    def ordered(index, value):
        return (index, value) if index_first else (value, index)

    def combine(x, y):
        return [te.Select(ordered(*x)[1] >= ordered(*y)[1], a, b) for a, b in zip(x, y)]

    argmax = te.comm_reducer(combine, lambda *_: ordered(-1, te.min_value("float32")))
    a, k = te.placeholder(X.shape), te.reduce_axis((0, 7))
    outputs = te.compute(5, lambda i: argmax(ordered(k.var, a[i, k]), axis=k), name="best")
    assert [t.name for t in outputs] == ["best_v0", "best_v1"]
    where, value = run([a, *ordered(*outputs)], X // 5)
    np.testing.assert_array_equal(where, (X // 5).argmax(1))
    np.testing.assert_array_equal(value, (X // 5).max(1))


def test_outputs_that_read_each_other_all_see_the_old_values():
    times = te.comm_reducer(lambda x, y: (x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]), lambda *_: (1, 0))
    a, k = te.placeholder(X.shape), te.reduce_axis((0, 3))
    real, imaginary = run([a, *te.compute(5, lambda i: times((a[i, k], a[i, k + 3]), k))], X)
    np.testing.assert_array_equal(real + 1j * imaginary, (X[:, :3] + 1j * X[:, 3:6]).prod(1))


def test_blocks_and_buffers_are_named_as_in_tvm():
    a, b = te.placeholder(4), te.placeholder(4)
    both = te.compute(4, lambda i: (a[i], b[i]), name="pair")
    first = te.compute(4, lambda i: both[0][i] + both[1][i], attrs={"schedule_rule": "None"})
    func = te.create_prim_func([a, b, te.compute(4, lambda i: -first[i])])
    assert [p.name for p in func.params] == ["placeholder", "placeholder_1", "compute"]
    blocks = [stmt for stmt in walk(func.root.body) if isinstance(stmt, Block)]
    assert [block.name for block in blocks] == ["pair_v0", "pair_v1", "compute", "compute_1"]
    assert blocks[2].definition.attrs == {"schedule_rule": "None"}


def test_a_var_is_a_size_in_a_shape_and_else_a_scalar_argument():
    def program(n):
        a, alpha, shift = te.placeholder((n, 7), name="A"), te.var("alpha", "float32"), te.var("shift")
        k = te.reduce_axis((0, n))
        b = te.compute(n + 1, lambda i: te.sum(te.if_then_else(i < n, a[n - 1 - k, 0] * alpha, shift), k))
        return te.create_prim_func([a, alpha, shift, b])

    symbolic = program(te.var("n"))
    assert parse(symbolic.script()) == symbolic
    with pytest.raises(Error, match=r"specialize\(n=128\)"):
        evaluate(symbolic, X, 2.0, -3)
    assert symbolic.specialize(n=5) == program(5)
    assert evaluate(symbolic.specialize(n=5), X, 2.0, -3).tolist() == [X[:, 0].sum() * 2] * 5 + [-15]


def test_a_long_chain_of_stages_does_not_recurse():
    last = a = te.placeholder(2)
    for _ in range(1200):
        last = te.compute(2, lambda i, last=last: last[i] + 1)
    assert evaluate(te.create_prim_func([a, last]), np.zeros(2, "float32")).tolist() == [1200, 1200]


def script(parameters, *statements):
    signature = ", ".join(f"{name}: T.Buffer((5, 7))" for name in parameters)
    return parse(f"def f({signature}):\n for i, j in T.grid(5, 7):\n  with T.block('b'):\n"
                 "   i, j = T.axis.remap('SS', [i, j])\n" + "".join(f"   {s}\n" for s in statements))  # fmt: skip


def test_extern_primfunc_matches_inputs_wherever_they_stand_and_can_be_used_twice():
    subtract = script("AOB", "O[i, j] = A[i, j] - B[i, j]")
    a, b = te.placeholder(X.shape), te.placeholder(X.shape)
    twice = te.extern_primfunc([te.extern_primfunc([a, b], subtract), b], subtract)
    np.testing.assert_array_equal(
        run([a, b, te.compute(a.shape, lambda *i: twice[i] * 3)], X, X * X), 3 * (X - 2 * X * X)
    )


def test_extern_primfunc_updates_in_place_in_the_order_written():
    bump = script("AO", "A[i, j] += 1", "O[i, j] = A[i, j] * 2")
    a = te.placeholder(X.shape)
    before = te.compute(a.shape, lambda *i: a[i])
    doubled = te.extern_primfunc([a], bump)
    result = run([a, te.compute(a.shape, lambda *i: doubled[i] + before[i])], x := X.copy())
    np.testing.assert_array_equal(x, X + 1)
    np.testing.assert_array_equal(result, 2 * (X + 1) + X)


def test_extern_primfunc_that_reads_all_it_writes_returns_the_last():
    a = te.placeholder(X.shape)
    run([a, te.extern_primfunc([a], script("AC", "C[i, j] += A[i, j]"))], X, c := np.ones_like(X))
    np.testing.assert_array_equal(c, X + 1)


def grow(step, times):
    value = A[0]
    for _ in range(times):
        value = step(value)


A, K = te.placeholder(4, name="A"), te.reduce_axis((0, 4), "k")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: te.placeholder((-1,)), "negative"),
        (lambda: te.placeholder((2.0,)), "must be an integer"),
        (lambda: te.placeholder(4, "A"), "unknown dtype 'A'"),
        (lambda: te.reduce_axis(4), "is a pair"),
        (lambda: te.compute((4, 4), lambda i: A[i]), "2 dimensions, but its formula takes 1"),
        (lambda: te.compute(4, lambda i: A[i, i]), "A has 1 dimensions"),
        (lambda: te.compute(4, lambda i: A[i / 2]), "divide with //"),
        (lambda: te.compute(4, lambda i: A[i] + A), "whole tensor"),
        (lambda: te.compute(4, lambda i: None), "not None"),
        (lambda: te.compute(4, lambda i: A[i] if i < 2 else 0), "use if_then_else"),
        (lambda: te.compute(4, lambda i: te.sum(A[K], K) / 4), "whole formula"),
        (lambda: te.compute(4, lambda i: te.sqrt(te.sum(A[K], K))), "whole formula"),
        (lambda: te.compute(4, lambda i: A[K]), "axis k outside a reduction"),
        (lambda: te.compute(4, lambda i: te.sum(A[i], i)), "te.reduce_axis"),
        (lambda: te.compute(4, lambda i: te.sum(A[K], [K, K])), "twice"),
        (lambda: te.compute(4, lambda i: A[i], attrs={"f": print}), "not JSON"),
        (lambda: te.create_prim_func([te.compute(4, lambda i: A[i])]), "A is read but is not a parameter"),
        (lambda: te.create_prim_func([A, A]), "listed twice"),
        (lambda: te.create_prim_func(A), "takes a list"),
        (lambda: te.compute(4, lambda i: math.exp(A[i])), "functions of `math` cannot take an expression"),
        (lambda: te.compute(4, lambda i: te.sum(A[K], axis=0)), "not an int"),
        (lambda: te.placeholder((range(1, 9), 4)), r"te.var.*specialize\(n=range"),
        (lambda: te.placeholder((None, 4)), r"te.var.*specialize\(n=range"),
        (lambda: te.extern_primfunc([A], script("AO", "O[i, j] = A[i, j]")), r"\(5, 7\), but it is given A"),
        (lambda: te.extern_primfunc([], script("AO", "O[i, j] = A[i, j]")), "takes 1 inputs"),
        (lambda: grow(lambda x: x + 1, limits.EXPRESSION_DEPTH), "depth of this expression"),
        (lambda: grow(lambda x: x * x, 40), "size of this expression"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(Error, match=message):
        mistake()
